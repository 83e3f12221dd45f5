"""Which operators to leave to PyTorch, so that a compiler never meets a fault."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, product

from bisect_trt.backends.engine import Engine
from bisect_trt.case.case import Case
from bisect_trt.graph.aten import operator_of
from bisect_trt.graph.cut import sinks
from bisect_trt.result import Finding
from bisect_trt.settings import Settings

# Each is a build of the whole module.
_MOST_TRIED = 6
# These gain most from being compiled, so others are tried first.
_COSTLY = re.compile(r"mm\.|matmul|linear|conv|attention")


def leaving_to_torch(case: Case, faults: Sequence[Finding], engine: Engine) -> Iterator[Settings]:
    """One operator for each fault, the fewest in all first. Then every operator that the faults have."""
    settings = case.target.settings
    if not (compilation := settings.compilation) or not faults:
        return
    options = [_operators(case, fault, engine) for fault in faults]
    singles = dict.fromkeys(map(frozenset, product(*(each[:_MOST_TRIED] for each in options))))
    every = frozenset[str]().union(*options)
    for chosen in dict.fromkeys((*islice(sorted(singles, key=len), _MOST_TRIED), every)):
        left = tuple(sorted(chosen.union(compilation.torch_executed_ops)))
        yield replace(settings, compilation=replace(compilation, torch_executed_ops=left))


def _operators(case: Case, fault: Finding, engine: Engine) -> list[str]:
    """Torch-TensorRT knows them by their names once lowered, such as `convolution` for `conv2d`."""
    graph = case.graph
    nodes = list(map(graph.node, graph.in_order({fault.node, *fault.nodes})))
    cut = case.cut(nodes, sinks(graph, nodes))
    lowered = cut and engine.run(cut.build, inspect=True, execute=False).partition
    names = lowered.left_to_torch if lowered else dict.fromkeys(map(operator_of, nodes))
    return sorted(names, key=lambda name: bool(_COSTLY.search(name)))
