"""Finds the part of a model in standard operators that does the work of an opaque node.

The two models need share no name but those of their inputs, so tensors are matched by value.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.compare import distance
from bisect_trt.graph.cut import ancestors, downstream, strictly_downstream
from bisect_trt.graph.model import Graph, Node, Oracle
from bisect_trt.graph.ops import MEASURES, RESHAPES
from bisect_trt.judge.replay import Replay
from bisect_trt.tensors.spec import Array, Tensors

# The two may differ by weights that were rounded to 16 bits.
_SAME = 0.01


def oracle_in(standard: Case, graph: Graph, node: Node, known: Tensors) -> Oracle | None:
    """`known` has the node's operands, and what else the fp32 `graph` has given so far."""
    theirs = standard.graph
    twins = {
        slot: twin
        for slot, name in enumerate(node.inputs)
        if name in known and (twin := _twin(standard, known[name], (*theirs.inputs, *theirs.tensors)))
    }
    after = strictly_downstream(theirs, twins.values())
    for results in _candidates(standard, graph, node, known, after):
        stop = {*twins.values(), *(standard.static - after)}
        cut = standard.cut(ancestors(theirs, results, stop), results)
        if cut and set(twins.values()).issuperset(cut.graph.inputs):
            return _oracle(Program(cut.graph, results), twins, results)
    return None


def _oracle(program: Program, twins: Mapping[int, str], results: list[str]) -> Oracle:
    def oracle(graph: Graph, known: Mapping[str, Array]) -> Tensors:
        node, values = graph.nodes[0], {**graph.constants, **known}
        found = program.run({twin: values[node.inputs[slot]] for slot, twin in twins.items()})
        return {name: found[result] for name, result in zip(node.writes, results, strict=True)}

    return oracle


def _candidates(
    standard: Case, graph: Graph, node: Node, known: Tensors, after: set[str]
) -> Iterator[list[str]]:
    """The tensors of the same names. Or else one that our next node turns into another of theirs."""
    if after.issuperset(node.writes):
        yield list(node.writes)
    reached = downstream(graph, node.writes)
    readers = (each for each in graph.nodes if reached.intersection(each.reads))
    reader = next((each for each in readers if each.op not in RESHAPES | MEASURES), None)
    for name in standard.graph.tensors if reader and len(node.writes) == 1 else ():
        if name in after and reader:
            given = known | {node.writes[0]: standard.values([name])[name]}
            with suppress(ReferenceFailure):
                [result] = Replay(graph, known, given, reader.writes[:1]).runner(lambda each: each)().values()
                if _twin(standard, result, strictly_downstream(standard.graph, [name])):
                    yield [name]


def _twin(standard: Case, array: Array, among: Collection[str]) -> str | None:
    """The closest, and of several the first."""
    graph = standard.graph
    alike = [name for name in among if graph.type_of(name).shape == array.shape]
    errors = {name: distance(array, other).error for name, other in standard.values(alike).items()}
    return min((name for name in alike if errors[name] < _SAME), key=errors.__getitem__, default=None)
