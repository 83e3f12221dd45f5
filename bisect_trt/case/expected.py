"""The outputs that a model is expected to give: those of the model it was made from, or else its own in
fp32 and without its quantizers.
"""

from collections.abc import Callable

from bisect_trt.backends.reference import Program
from bisect_trt.case.case import Case
from bisect_trt.case.criterion import Criterion
from bisect_trt.case.repairs import all_removed
from bisect_trt.compare import OUTPUT_BOUND, distance
from bisect_trt.errors import InputError
from bisect_trt.graph.cast import widen
from bisect_trt.graph.cut import downstream
from bisect_trt.graph.load import Model
from bisect_trt.graph.model import Graph
from bisect_trt.graph.ops import random_tensors
from bisect_trt.graph.quantizers import find_quantizers
from bisect_trt.result import Tolerance
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Tensors

# Outputs this far apart have little in common.
_UNRELATED = 0.7


def criterion_for(
    case: Case, feeds: Tensors, original: Model | None, tolerance: Tolerance | None
) -> Criterion:
    graph = _in_float(case)
    raised = case.expected if graph is case.graph else Program(widen(graph), graph.outputs).run(case.feeds)
    # Weights that stay quantized move the outputs too, though far less than other weights would.
    bound = _UNRELATED if find_quantizers(graph) else OUTPUT_BOUND
    names, from_original = _sources(case, feeds, original)
    expected = {name: raised[name] for name in names} | (from_original.run(feeds) if from_original else {})
    for name, array in expected.items():
        own = raised[name]
        if is_float(own.dtype) and array is not own and (gap := distance(own, array).error) > bound:
            raise InputError(f"The reference is another model: even in fp32, {name!r} is off by {gap:.2g}.")
    return Criterion.of(case, expected, tolerance)


def expecting(case: Case, feeds: Tensors, original: Model | None) -> Callable[[Tensors], Tensors]:
    """The fp32 outputs of any sample that has the shapes of `feeds`."""
    names, from_original = _sources(case, feeds, original)
    program = Program(
        widen(_in_float(case)), set(names).difference(from_original.wanted if from_original else ())
    )

    def expected(sample: Tensors) -> Tensors:
        found = program.run(case.feeds | sample) | (from_original.run(sample) if from_original else {})
        return {name: found[name] for name in names}

    return expected


def _in_float(case: Case) -> Graph:
    return all_removed(case.graph).of_graph(case.graph)


def _sources(case: Case, feeds: Tensors, original: Model | None) -> tuple[list[str], Program | None]:
    """The outputs that can be expected, and what computes those of them that the original answers for."""
    given, unsteady = case.as_given.graph, random_tensors(case.graph)
    names = [name for name in case.graph.outputs if name not in unsteady]
    if not original:
        return names, None
    # The original would draw and choose for itself.
    fed = [name for node in (*case.draws, *case.ties) for name in given.node(node).writes]
    shared = set(names).intersection(given.outputs) - downstream(given, fed)
    return names, _original_program(original, feeds, [name for name in names if name in shared])


def _original_program(original: Model, feeds: Tensors, outputs: list[str]) -> Program:
    missing = [spec.name for spec in original.specs if not spec.optional and spec.name not in feeds]
    missing += [name for name in outputs if name not in original.graph.producer and name not in feeds]
    if missing:
        raise InputError(f"{missing[0]!r} is an input or output of only one of the model and its reference.")
    return Program(widen(original.fitted(feeds)), outputs)
