"""Looks for a reduced fault in the rest of the model, with one small probe for each place like its own."""

from dataclasses import replace
from itertools import compress, takewhile

from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.judge.faults import WrongTensor
from bisect_trt.parallel import in_parallel
from bisect_trt.reduce.search import Search

# The steps whose candidates are still parts of the model, wired as they are there.
_CUTS = ("guess", "profile", "nodes", "outputs")
# If none of so many places, spread over the model, has the fault, it is not one that comes with the pattern.
_FIRST_TRIED = 8


def find_repeats(search: Search, model: Case, blamed: str) -> list[dict[str, str]]:
    """For each other place that shows the fault, its nodes by those of the place that was reduced."""
    *_, last = takewhile(lambda step: step.shrink.step in _CUTS, search.steps)
    pattern, graph = last.case.graph, model.graph
    if blamed not in pattern.position:
        return []
    model = model if last.case.profile else model.with_profile(())

    def shows(site: dict[str, str]) -> bool:
        nodes = list(map(graph.node, graph.in_order(set(site.values()))))
        tensors = {
            own: twin
            for node in pattern.nodes
            for own, twin in zip(node.outputs, graph.node(site[node.name]).outputs, strict=False)
        }
        outputs = tuple(filter(None, map(tensors.get, pattern.outputs)))
        fault = search.fault
        if isinstance(fault, WrongTensor):
            wrong = (tensors[name] for name in fault.tensors if name in tensors)
            fault = replace(fault, tensors=tuple(wrong), margin=1)
        probing = Search(search.state, replace(fault, nodes=(), near=(), marks=()))
        probing.attempts, probing.fresh = search.attempts, search.fresh
        try:
            return bool((cut := model.cut(nodes, outputs)) and probing.probe(cut))
        except ReferenceFailure:
            return False

    def showing(sites: list[dict[str, str]]) -> list[dict[str, str]]:
        return list(compress(sites, in_parallel(shows, sites, search.state.jobs)))

    sites = list(model.sites.matches(pattern.position, blamed))
    return showing(sites) if showing(sites[:: len(sites) // _FIRST_TRIED + 1]) else []
