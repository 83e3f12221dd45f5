"""Takes the suspects in turn. Reducing one can show that another is the same, or that there is one more."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from bisect_trt.judge.faults import Fault
from bisect_trt.judge.judge import judge_run
from bisect_trt.judge.observation import Observation
from bisect_trt.locate.layers import first_wrong_layer
from bisect_trt.locate.suspects import Suspect, failed, hidden
from bisect_trt.parallel import Stopped, first
from bisect_trt.precision.faults import precision_faults
from bisect_trt.reduce.minimize import minimize
from bisect_trt.reduce.passes.nodes import with_nodes
from bisect_trt.result import Finding
from bisect_trt.state import RunState

# Further faults are reported too, but without a reproducer.
_MOST_REDUCED = 8


def minimize_each(
    suspects: Sequence[Suspect],
    earlier: Sequence[Finding],
    observations: Sequence[Observation],
    state: RunState,
) -> list[Finding]:
    """A finding for each suspect but the knock-on ones. Those that there was no time for are not reduced."""
    found: list[Finding] = []
    for suspect in suspects:
        finding, known = suspect.finding, [*earlier, *found]
        if state.engine.can.build and len(known) < _MOST_REDUCED:
            with suppress(Stopped):
                if _is_knock_on(suspect, known, state):
                    continue
                finding = minimize(_with_layer_hint(suspect, observations[finding.sample]), state)
        if not suspect.is_located and finding.reproducer:
            state.progress.news(finding.headline)
        found.append(finding)
    return found


def hidden_behind(
    findings: Sequence[Finding], observations: Sequence[Observation], state: RunState
) -> list[Suspect]:
    """One fault hides another that spoils the same outputs, so judge the model without those known."""
    engine, observation = state.engine, observations[findings[0].sample]
    faults = [finding for finding in findings if finding.verdict != "precision"]
    can_tell = engine.can.build and engine.can.miscompile and all(finding.reproducer for finding in faults)
    if not can_tell or len(findings) >= _MOST_REDUCED:
        return []
    with suppress(Stopped):
        precision = precision_faults(observation, state) if len(faults) < len(findings) else None
        cured = observation.case.keeping(precision.search.nearby if precision else ())
        blamed = {name for finding in faults for name in (finding.node, *finding.repeats)}
        rest = with_nodes(cured, Fault(), [name for name in cured.node_names if name not in blamed])
        # Where nothing failed to build or run, a failure now would be one of our own making.
        if not rest or ((run := engine.run(rest.build)).failure and not observation.run.failure):
            return []
        if run.failure:
            return [failed(rest, run.failure).of_sample(observation)]
        if deviations := judge_run(rest, run)[1]:
            return [hidden(rest, deviations, bool(observation.marked.errors)).of_sample(observation)]
    return []


def _with_layer_hint(suspect: Suspect, observation: Observation) -> Suspect:
    """Where marking hides the fault, the engine's own debug tensors may still point to its layer."""
    case = observation.case
    if suspect.is_located or not (
        layer := first_wrong_layer(case, observation.emulated, observation.inspected())
    ):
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
