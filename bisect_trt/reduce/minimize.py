"""From a suspect to a finding with a verified reproducer."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from bisect_trt.case.case import Case
from bisect_trt.graph.bodies import is_glue
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.model import Graph, Node
from bisect_trt.graph.ops import RESHAPES
from bisect_trt.judge.faults import Evidence
from bisect_trt.judge.judge import Deviation
from bisect_trt.locate.suspects import Suspect, likeliest
from bisect_trt.parallel import Stopped, in_background
from bisect_trt.reduce.experiments import Experiments, experiment
from bisect_trt.reduce.repeats import find_repeats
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
    finding, verification, experiments = suspect.finding, Verification(), None
    with suppress(Stopped):
        finding, verification, experiments = _conclude(suspect, search)
    while search.steps and not (verification.evidence or search.steps[-1].evidence):
        search.steps.pop()
    if not search.steps or not (evidence := verification.evidence or search.steps[-1].evidence):
        return suspect.finding
    finding = finding if experiments else _placed(suspect, search, evidence, Experiments())
    public = AnonymizedBuild(search.best, state.options.anonymize)
    return replace(
        finding,
        verified=verification.failures > 0,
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


def _conclude(suspect: Suspect, search: Search) -> tuple[Finding, Verification, Experiments]:
    state, reduced = search.state, search.best
    state.progress.begin("verify")
    # Nearly always the first verification holds, so this need not wait for it.
    explained = in_background(partial(explain, suspect, search.copy()))
    verification = settle(
        search, first_verification(search), partial(start, search, suspect.wholes, suspect.hints)
    )
    if (public := AnonymizedBuild(search.best, state.options.anonymize)).is_changed:
        verification = verify(search, partial(public.trial, search))
    has_held = search.best is reduced and search.attempts == 1
    finding, experiments = explained.result() if has_held else explain(suspect, search)
    return finding, verification, experiments


def first_verification(search: Search) -> Verification:
    return search.state.cache.answer(("verification", search.digest(search.best)), partial(verify, search))


def explain(suspect: Suspect, search: Search) -> tuple[Finding, Experiments]:
    """What the fault depends on, which node is to blame, and where else it is."""
    state, verdict = search.state, suspect.finding.verdict
    work = partial(experiment, search.best, verdict, search.attempts, state)
    experiments = state.cache.answer(("experiments", search.digest(search.best)), work)
    evidence = search.steps[-1].evidence or search.trial(search.best)
    finding = replace(_placed(suspect, search, evidence, experiments), hidden_by=experiments.hiding)
    if finding.verdict != "precision":
        sites = find_repeats(search, suspect.wholes[0], finding.node)
        finding = with_sites(finding, sites, suspect.wholes[0].graph)
    return finding, experiments


def with_sites(finding: Finding, sites: Iterable[Mapping[str, str]], graph: Graph) -> Finding:
    """Each site gives its nodes by the finding's own."""
    own = {finding.node, *finding.nodes}
    added = ({name: twin for name, twin in site.items() if name in own} for site in sites)
    by_node = {
        site[finding.node]: site for site in (*finding.sites, *added) if site[finding.node] != finding.node
    }
    repeats = graph.in_order({*finding.repeats, *by_node} & graph.position.keys())
    earlier = tuple(name for name in finding.repeats if name not in graph.position)
    return replace(finding, repeats=earlier + repeats, sites=tuple(by_node.values()))


def _placed(suspect: Suspect, search: Search, evidence: Evidence | None, experiments: Experiments) -> Finding:
    finding = replace(suspect.finding, nodes=tuple(search.best.graph.at_any_depth))
    if suspect.is_located:
        return finding
    deviation = evidence.deviation if evidence else None
    node = _innermost(search.best, _blame(search, deviation, experiments, finding))
    symptom = search.best.graph.producer[deviation.tensor] if deviation else node
    return replace(finding, node=node.name, op_type=node.op, tensor=node.writes[0], symptom=symptom.name)


def _innermost(case: Case, node: Node) -> Node:
    """What is left in the bodies of a reduced node is what the fault needs, unless that only reshapes."""
    inner = (each for body in node.bodies.values() for each in body.nodes)
    left = [each for each in inner if not is_glue(each.name) and each.op not in RESHAPES]
    return _innermost(case, likeliest(case, left)) if left else node


def _blame(search: Search, deviation: Deviation | None, experiments: Experiments, finding: Finding) -> Node:
    """The first node of the reproducer that leads to the fault and was not seen to be right."""
    case, graph = search.best, search.best.graph
    if not deviation:
        is_named = search.fault.near == (finding.node,) and finding.node in graph.position
        return graph.node(finding.node) if is_named else likeliest(case, graph.nodes)
    return likeliest(case, ancestors(graph, [deviation.tensor], stop={*experiments.cleared, *graph.outputs}))
