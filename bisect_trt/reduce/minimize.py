"""From a suspect to a finding with a verified reproducer."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.model import Node
from bisect_trt.judge.faults import Evidence
from bisect_trt.locate.suspects import Suspect
from bisect_trt.parallel import Stopped, in_background
from bisect_trt.reduce.experiments import Experiments, experiment
from bisect_trt.reduce.reproducer import AnonymizedBuild, make_reproducer
from bisect_trt.reduce.search import Search
from bisect_trt.reduce.shrink import settle, shrink, start
from bisect_trt.reduce.verify import Verification, verify
from bisect_trt.result import Finding
from bisect_trt.state import RunState


def minimize(suspect: Suspect, state: RunState) -> Finding:
    """If the run is stopped, the reproducer is the best so far, and not verified."""
    state.progress.begin("reduce")
    state.engine.warm_up(suspect.wholes[0].target.settings)
    if not (search := search_for(suspect, state)):
        return suspect.finding
    verification, experiments = Verification(), None
    with suppress(Stopped):
        verification, experiments = _conclude(suspect, search)
    while search.steps and not (verification.evidence or search.steps[-1].evidence):
        search.steps.pop()
    if not search.steps or not (evidence := verification.evidence or search.steps[-1].evidence):
        return suspect.finding
    finding = _placed(suspect, search, evidence, experiments or Experiments())
    public = AnonymizedBuild(search.best, state.options.anonymize)
    return replace(
        finding,
        verified=verification.failures > 0,
        hidden_by=experiments.hiding if experiments else (),
        intermittent=verification.is_race or verification.failures < verification.runs,
        reproducer=make_reproducer(search, public, finding.node, evidence, verification, experiments),
    )


def search_for(suspect: Suspect, state: RunState) -> Search | None:
    """The search for the first of the suspect's faults that shows, run to its end or until it is stopped."""
    for fault in suspect.faults:
        search = Search(state, fault)
        with suppress(Stopped):
            if start(search, suspect.wholes, suspect.hints):
                shrink(search)
        if search.steps:
            return search
    return None


def _conclude(suspect: Suspect, search: Search) -> tuple[Verification, Experiments]:
    state, reduced, verdict = search.state, search.best, suspect.finding.verdict
    state.progress.begin("verify")
    # Nearly always the first verification holds, so these need not wait for it.
    experiments = in_background(partial(experiment, reduced, verdict, 1, state))
    verification = settle(search, verify(search), partial(start, search, suspect.wholes, suspect.hints))
    if state.options.anonymize:
        verification = verify(search, partial(AnonymizedBuild(search.best, True).trial, search))
    if search.best is reduced and search.attempts == 1:
        return verification, experiments.result()
    return verification, experiment(search.best, verdict, search.attempts, state)


def _placed(suspect: Suspect, search: Search, evidence: Evidence, experiments: Experiments) -> Finding:
    finding = replace(suspect.finding, nodes=search.best.node_names)
    if suspect.is_located:
        return finding
    node = _blame(search, evidence, experiments, finding)
    symptom = search.best.graph.producer[evidence.deviation.tensor] if evidence.deviation else node
    return replace(finding, node=node.name, op_type=node.op, tensor=node.writes[0], symptom=symptom.name)


def _blame(search: Search, evidence: Evidence, experiments: Experiments, finding: Finding) -> Node:
    """The first node of the reproducer that leads to the fault and was not seen to be right."""
    graph = search.best.graph
    if not evidence.deviation:
        is_named = finding.node in search.fault.near and finding.node in graph.position
        return graph.node(finding.node) if is_named and len(search.fault.near) == 1 else graph.nodes[0]
    right = {*experiments.cleared, *graph.outputs}
    return ancestors(graph, [evidence.deviation.tensor], stop=right)[0]
