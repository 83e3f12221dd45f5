"""Looks inside If, Loop and Scan, through a copy of the model that has them unrolled."""

from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from bisect_trt.backends.protocol import Run
from bisect_trt.case.case import Case
from bisect_trt.case.emulated import emulated_run
from bisect_trt.case.flatten import flattened
from bisect_trt.graph.bodies import holders, is_glue, iterations, outermost, own_name, users_node
from bisect_trt.graph.cut import ancestors, downstream
from bisect_trt.graph.model import Graph, all_nodes
from bisect_trt.judge.faults import WrongTensor
from bisect_trt.judge.judge import Deviation, judge_run
from bisect_trt.judge.observation import MarkedRun, Observation
from bisect_trt.locate.marked import run_marked
from bisect_trt.locate.suspects import Suspect, failed
from bisect_trt.result import Enclosure, Finding
from bisect_trt.state import RunState

# A copy that is larger by more nodes than this is too slow to build. The reducer looks inside then.
_MOST_ADDED_NODES = 2000


@dataclass(frozen=True)
class Unrolled:
    case: Case
    is_built: bool
    marked: MarkedRun


def run_unrolled(case: Case, state: RunState, builds: bool) -> Unrolled | None:
    if not (flat := flattened(case)):
        return None
    added = len(flat.graph.nodes) - len(case.graph.at_any_depth)
    is_built = builds and state.engine.can.build and added <= _MOST_ADDED_NODES
    if not (is_built and state.engine.can.miscompile):
        return Unrolled(flat, is_built, MarkedRun())
    unmarked = Future[Run]()
    unmarked.set_result(Run())
    return Unrolled(flat, is_built, run_marked(flat, state, unmarked))


def with_views(own: Observation, flat: Unrolled | None, state: RunState) -> Observation:
    """What the copy accounts for goes to its view. The rest needs the control flow, or lies outside it."""
    if not flat:
        return own
    emulated = emulated_run(flat.case)
    inside = replace(
        own, case=flat.case, emulated=emulated, deviations=[], marked=MarkedRun(), inspection=None
    )
    if failure := own.run.failure:
        [fault] = failed(own.case, failure).faults
        run = state.engine.run(flat.case.build) if flat.is_built else Run()
        return replace(own, parts=(replace(inside, run=run),)) if fault.evidence(flat.case, run) else own
    inside, outside = _share_deviations(own, inside, flat, state)
    # Damage that the copy does not have comes from a branch or a count that rounding changed.
    is_emulated = own.criterion.damage(emulated.outputs) > 1
    is_inside = is_emulated | (
        (own.emulated_damage <= 1) & (not (own.is_miscompiled or inside.is_miscompiled))
    )
    is_outside = ~is_inside & (own.emulated_damage > 1)
    inside = replace(inside, damage=np.where(is_inside, own.damage, 0))
    return replace(own, parts=(inside, replace(outside, damage=np.where(is_outside, own.damage, 0))))


def _share_deviations(
    own: Observation, inside: Observation, flat: Unrolled, state: RunState
) -> tuple[Observation, Observation]:
    graph, copy = own.case.graph, flat.case.graph

    def is_in_a_body(deviation: Deviation) -> bool:
        name = copy.producer[deviation.tensor].name
        return name not in graph.position and not is_glue(name)

    inner = list(filter(is_in_a_body, flat.marked.deviations))
    accounted = {outermost(graph, users_node(copy.producer[each.tensor].name)) for each in inner}
    reached = downstream(copy, [each.tensor for each in inner])
    wrong = [each for each in own.deviations if each.tensor in reached]
    marked = [each for each in own.marked.deviations if graph.producer[each.tensor].name not in accounted]
    plain = [each for each in marked if not graph.producer[each.tensor].bodies]
    explained = reached | downstream(graph, [each.tensor for each in plain])
    left = [each.tensor for each in own.deviations if each.tensor not in explained]
    if flat.is_built and any(node.bodies for node in ancestors(graph, left)):
        # Marking may have hidden it in the copy.
        run = state.engine.run(flat.case.build, thorough=True)
        if hidden := [each for each in judge_run(flat.case, run)[1] if each.tensor in left]:
            before = {node.name for node in ancestors(graph, [each.tensor for each in hidden]) if node.bodies}
            wrong += hidden
            marked = [each for each in marked if graph.producer[each.tensor].name not in before]
    others = [each for each in own.deviations if all(each.tensor != other.tensor for other in wrong)]
    return (
        replace(inside, deviations=wrong, marked=replace(flat.marked, deviations=inner)),
        replace(own, deviations=others, marked=replace(own.marked, deviations=marked)),
    )


def free_to_go_inside(suspect: Suspect) -> Suspect:
    """A node with bodies that fails its replay is only where to start. The reduction finds what is wrong."""
    fault = suspect.faults[0] if suspect.is_located else None
    if (
        not isinstance(fault, WrongTensor)
        or not (node := suspect.wholes[0].graph.node(fault.nodes[0])).bodies
    ):
        return suspect
    tensors = tuple(name for inner in all_nodes([node]) for name in inner.writes)
    return replace(suspect, faults=[replace(fault, tensors=tensors, nodes=(), near=fault.nodes)])


def in_own_names(finding: Finding, graph: Graph) -> Finding:
    """With the names of the user's model, which is `graph`, in place of those of an unrolled copy."""
    if not any(node.bodies for node in graph.nodes):
        return finding
    node, turns = graph.node(users_node(finding.node)), iterations(finding.node)
    kept = set(map(users_node, (name for name in finding.nodes if not is_glue(name))))
    within = tuple(
        Enclosure(holder.name, holder.op, branch=key)
        if holder.op == "If"
        else Enclosure(
            holder.name, holder.op, iteration=None if holder.name in kept else turns.get(holder.name, 0)
        )
        for holder, key in holders(graph, node.name)
    )
    sites = ({own_name(name): own_name(twin) for name, twin in site.items()} for site in finding.sites)
    mismatch = finding.mismatch
    return replace(
        finding,
        node=node.name,
        op_type=node.op,
        within=within,
        tensor=own_name(finding.tensor),
        symptom=users_node(finding.symptom),
        explanation=own_name(finding.explanation),
        nodes=graph.in_order(kept),
        repeats=graph.in_order(
            {users_node(name) for name in finding.repeats if not is_glue(name)} - {node.name}
        ),
        sites=tuple(
            site
            for site in sites
            if site.get(node.name, node.name) != node.name and not any(map(is_glue, site))
        ),
        # No engine can return a tensor of a body.
        hidden_by=tuple(name for name in finding.hidden_by if name in graph.producer),
        mismatch=mismatch and replace(mismatch, tensor=own_name(mismatch.tensor)),
    )
