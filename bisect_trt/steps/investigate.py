"""Step 6: from a suspect to a finding with a verified reproducer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from bisect_trt.backends.engine import Engine
from bisect_trt.backends.pool import Stopped
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.model import Node
from bisect_trt.reduce.ending import Ending
from bisect_trt.reduce.experiments import Experiments
from bisect_trt.reduce.faults import Evidence
from bisect_trt.reduce.probes import ProbeLog
from bisect_trt.reduce.reproducer import Publication, make_reproducer
from bisect_trt.reduce.search import Search
from bisect_trt.reduce.shrink import shrink, start
from bisect_trt.reduce.verify import Verification
from bisect_trt.result import Finding
from bisect_trt.steps.suspects import Suspect


@dataclass(frozen=True)
class Investigation:
    finding: Finding
    # Tensors whose marking made the fault go in the reproducer.
    hiding: tuple[str, ...] = ()
    is_unsteady: bool = False


def investigate(
    suspect: Suspect, engine: Engine, log: ProbeLog, anonymize: bool, foresee: Callable[[Investigation], None]
) -> Investigation:
    """Ctrl-C and the time limit stop the engine, and leave the best reproducer so far.

    Before the end, `foresee` may be told likely outcomes, which have no Reproducer yet.
    """

    def foresee_outcome(likely: Search, found: Experiments) -> None:
        if evidence := likely.steps[-1].evidence:
            foresee(Investigation(_placed(suspect, likely, evidence, found), found.hiding, evidence.is_race))

    search: Search | None = None
    verification, experiments = Verification(), None
    try:
        engine.tracker.begin("reduce")
        if search := _first_to_start(suspect, (Search(engine, fault, log) for fault in suspect.faults)):
            ending = Ending(search, suspect.finding.verdict, foresee_outcome)
            shrink(search, ending.anticipate)
            start_again = partial(start, search, suspect.wholes, suspect.hints)
            verification, experiments = ending.conclude(start_again, anonymize)
    except (Stopped, KeyboardInterrupt):
        engine.stop()
    if not search:
        return Investigation(suspect.finding)
    while search.steps and not (verification.evidence or search.steps[-1].evidence):
        search.steps.pop()
    if not search.steps or not (evidence := verification.evidence or search.steps[-1].evidence):
        return Investigation(suspect.finding)
    finding = _placed(suspect, search, evidence, experiments or Experiments())
    public = Publication(search.best, anonymize)
    reproducer = make_reproducer(search, public, finding.node, evidence, verification, experiments)
    finding = replace(finding, verified=verification.failures > 0, reproducer=reproducer)
    is_unsteady = verification.is_race or verification.failures < verification.runs
    return Investigation(finding, experiments.hiding if experiments else (), is_unsteady)


def rehearse(suspects: Iterable[Suspect], engine: Engine, log: ProbeLog) -> None:
    """Reduces faults that are not yet certain, so that the real search can recall the probes."""
    for suspect in suspects:
        scouts = (Search(engine, fault, log).scout() for fault in suspect.faults)
        if scout := _first_to_start(suspect, scouts):
            shrink(scout)


def _first_to_start(suspect: Suspect, searches: Iterable[Search]) -> Search | None:
    return next((search for search in searches if start(search, suspect.wholes, suspect.hints)), None)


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
