"""Takes the suspects in turn. Reducing one can show that another is the same, or that there is one more."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from bisect_trt.backends.emulator import emulate
from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.bodies import outermost, own_name
from bisect_trt.graph.cut import downstream
from bisect_trt.graph.ops import shape_operands
from bisect_trt.judge.faults import Fault
from bisect_trt.judge.judge import Deviation, judge, judge_run
from bisect_trt.judge.observation import Observation, Observations
from bisect_trt.judge.replay import Replay
from bisect_trt.locate.bodies import free_to_go_inside, in_own_names
from bisect_trt.locate.layers import first_wrong_layer
from bisect_trt.locate.screen import observe_uncured
from bisect_trt.locate.suspects import Suspect, failed, hidden, locate
from bisect_trt.parallel import Stopped, checkpoint, first
from bisect_trt.precision.faults import precision_faults
from bisect_trt.reduce.minimize import minimize, with_sites
from bisect_trt.reduce.passes.nodes import with_nodes
from bisect_trt.reduce.shrink import LARGE_MODEL
from bisect_trt.remedies import Remedy
from bisect_trt.result import Cure, Finding
from bisect_trt.state import RunState

# Further faults are reported too, but without a reproducer.
_MOST_REDUCED = 8
# An output that would be this many times further off than allowed could not have passed by luck.
_PLAINLY = 2


def minimize_each(
    suspects: Sequence[Suspect], earlier: Sequence[Finding], observations: Observations, state: RunState
) -> list[Finding]:
    """The earlier findings, and one for each new fault. Those that there was no time for are not reduced."""
    findings = list(earlier)
    for suspect in suspects:
        observation = observations.of(suspect.finding.sample)
        graph, suspect = observation.case.as_given.graph, free_to_go_inside(suspect)
        finding = in_own_names(suspect.finding, graph)
        if suspect.is_located and any(map(replace(suspect, finding=finding).is_like, findings)):
            continue
        if state.engine.can.build and len(findings) < _MOST_REDUCED:
            with suppress(Stopped):
                if _is_knock_on(suspect, findings, state):
                    continue
                finding = minimize(_with_layer_hint(suspect, observation), state)
                finding = in_own_names(replace(finding, harmless=_is_harmless(finding, observation)), graph)
        if not _merge(finding, findings, observation.case):
            findings.append(finding)
            if not suspect.is_located and finding.reproducer:
                state.progress.news(finding.headline)
    return findings


def left_by(cure: Cure, observations: Observations, state: RunState) -> list[Suspect] | None:
    """The faults of the other samples that the cure leaves wrong. None if it holds for them all."""
    try:
        uncured = observe_uncured(observations, Remedy.of(cure), state)
        return None if uncured is None else locate([view for each in uncured for view in each.views], state)
    except Stopped:
        return []


def hidden_behind(findings: Sequence[Finding], observations: Observations, state: RunState) -> list[Suspect]:
    """One fault hides another that spoils the same outputs, so judge the model without those known."""
    engine, observation = state.engine, observations.of(findings[0].sample)
    faults = [finding for finding in findings if finding.verdict != "precision"]
    can_fail = engine.can.miscompile or (engine.can.refuse and bool(faults))
    can_tell = engine.can.build and can_fail and all(finding.reproducer for finding in faults)
    if not can_tell or len(findings) >= _MOST_REDUCED or all(finding.harmless for finding in findings):
        return []
    with suppress(Stopped):
        views = observation.views if len(faults) < len(findings) else ()
        precision = next(filter(None, (precision_faults(view, state) for view in views)), None)
        cured = observation.case.keeping(precision.search.nearby if precision else ())
        blamed = {name for finding in faults for name in (finding.node, *finding.repeats)}
        if observation.parts and all(finding.within for finding in faults):
            cured = observation.parts[0].case.keeping(cured.target.keep_fp32)
        blamed = {outermost(cured.graph, name) for name in blamed}
        rest = with_nodes(cured, Fault(), [name for name in cured.node_names if own_name(name) not in blamed])
        # Where nothing failed to build or run, a failure now would be one of our own making.
        if not rest or ((run := engine.run(rest.build)).failure and not observation.run.failure):
            return []
        if run.failure:
            return [failed(rest, run.failure).of_sample(observation)]
        if deviations := judge_run(rest, run)[1]:
            return [hidden(rest, deviations, bool(observation.marked.errors)).of_sample(observation)]
    return []


def _merge(finding: Finding, findings: list[Finding], case: Case) -> bool:
    """A fault that reduces to the same nodes as an earlier one is a repeat of that, in other surroundings."""
    if finding.verdict == "precision" or not finding.reproducer:
        return False
    for index, other in enumerate(findings):
        is_alike = (other.verdict, other.harmless) == (finding.verdict, finding.harmless)
        if (
            is_alike
            and other.reproducer
            and case.sites.labels(other.nodes) == case.sites.labels(finding.nodes)
        ):
            twins = dict(zip(other.nodes, finding.nodes, strict=True))
            sites = [twins, *({name: site[twin] for name, twin in twins.items()} for site in finding.sites)]
            other = replace(other, repeats=tuple({*other.repeats, *finding.repeats} - {other.node}))
            findings[index] = with_sites(other, sites, case.graph)
            return True
    return False


def _is_harmless(finding: Finding, observation: Observation) -> bool:
    """Whether the unmarked engine is shown not to have a fault: each wrong tensor would spoil its outputs."""
    if finding.seen != "marked" or not finding.verified or finding.intermittent or observation.deviations:
        return False
    if not (
        view := next((each for each in observation.views if finding.node in each.case.graph.position), None)
    ):
        return False
    case, nodes = view.case, {finding.node, *finding.repeats}
    outputs = [name for name in case.graph.outputs if name in case.graph.producer]
    shapes = {name for node in case.graph.nodes for name in shape_operands(node)}

    def would_show(deviation: Deviation) -> bool:
        checkpoint()
        reached = downstream(case.graph, [deviation.tensor])
        # A wrong size could make the replay ask for any amount of memory.
        if not shapes.isdisjoint(reached if deviation.tensor in case.static else reached - case.static):
            return False
        replay = Replay(case.typed, case.feeds, {deviation.tensor: deviation.actual}, outputs)
        try:
            spoiled = replay.runner(partial(emulate, tf32=False))()
        except ReferenceFailure:
            return False
        spoiled |= {deviation.tensor: deviation.actual} if deviation.tensor in spoiled else {}
        bound = {name: as_type(array, case.build.graph.types[name].numpy) for name, array in spoiled.items()}
        return any(each.excess >= _PLAINLY for each in judge(case, bound).deviations)

    wrong = [each for each in view.marked.deviations if case.graph.producer[each.tensor].name in nodes]
    return bool(wrong) and all(map(would_show, wrong))


def _with_layer_hint(suspect: Suspect, observation: Observation) -> Suspect:
    """Where marking hides the fault, the engine's own debug tensors may still point to its layer."""
    case = observation.case
    # In a small model the search is quicker than the wait for them.
    if suspect.is_located or len(case.graph.nodes) <= LARGE_MODEL:
        return suspect
    if not (layer := first_wrong_layer(case, observation.emulated, observation.inspected())):
        return suspect
    return replace(
        suspect, hints=[[name for name in layer.nodes if name in suspect.wholes[0].graph.position]]
    )


def _is_knock_on(suspect: Suspect, known: Sequence[Finding], state: RunState) -> bool:
    """Engines compute some tensors twice, so an operand that looks right can pass on an error."""
    earlier = {finding.node for finding in known if finding.verdict == "miscompile"}
    if suspect.finding.verdict != "miscompile" or not suspect.is_located or suspect.finding.repeats:
        return False
    if not earlier or earlier.isdisjoint(suspect.upstream):
        return False
    whole, fault = suspect.wholes[-1], suspect.faults[0]

    def shows(nodes: Sequence[str]) -> bool:
        part = with_nodes(whole, fault, nodes)
        return not part or bool(fault.evidence(part, state.engine.run(part.build)))

    return not first(shows, [[], [name for name in whole.node_names if name not in earlier]], state.jobs)
