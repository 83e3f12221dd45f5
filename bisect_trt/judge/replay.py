"""Computes tensors again from other tensors that are given, which sets a node's own error apart."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from bisect_trt.backends.reference import Program
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.model import Graph, unused_name
from bisect_trt.tensors.spec import Tensors

# How much is held at once, on the GPU and again for each replay.
_GROUP_BYTES = 512 << 20


class Replay:
    """The nodes that lie between the `given` tensors and the `wanted` ones. A tensor may be both."""

    def __init__(self, graph: Graph, feeds: Tensors, given: Tensors, wanted: Collection[str]) -> None:
        nodes = ancestors(graph, wanted, stop=given)
        read = (name for node in nodes for name in node.reads if name in given)
        copies = {name: unused_name(f"{name}_given", graph.types) for name in read}
        types = {**graph.types, **{copy: graph.types[name] for name, copy in copies.items()}}
        self.graph = part(replace(graph, types=types), [node.reading(copies) for node in nodes], wanted)
        self._feeds = feeds | {copy: given[name] for name, copy in copies.items()}

    def runner(self, convert: Callable[[Graph], Graph]) -> Callable[[], Tensors]:
        """`convert` makes an fp32 graph of the typed one."""
        program = Program(convert(self.graph), self.graph.outputs)
        return lambda: program.run(self._feeds)


def groups(graph: Graph, tensors: Collection[str]) -> Iterator[list[str]]:
    """Runs of tensors that fit in memory together."""
    group: list[str] = []
    size = 0
    for name in tensors:
        group.append(name)
        size += 4 * graph.type_of(name).size
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def with_operands(graph: Graph, tensors: Collection[str], among: Collection[str]) -> list[str]:
    """`tensors`, and those of `among` that their nodes read."""
    operands = (name for tensor in tensors for name in graph.producer[tensor].reads if name in among)
    return list(dict.fromkeys((*operands, *tensors)))
