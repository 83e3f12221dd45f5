"""The outputs that a model is expected to give: its own in fp32, or those of the model it was made from."""

from collections.abc import Callable

from bisect_trt.backends.reference import Program
from bisect_trt.case.case import Case
from bisect_trt.case.criterion import Criterion
from bisect_trt.compare import OUTPUT_BOUND, distance
from bisect_trt.errors import InputError
from bisect_trt.graph.cast import widen
from bisect_trt.graph.cut import downstream
from bisect_trt.graph.load import Model
from bisect_trt.graph.ops import random_tensors
from bisect_trt.result import Tolerance
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Tensors


def criterion_for(
    case: Case, feeds: Tensors, original: Model | None, tolerance: Tolerance | None
) -> Criterion:
    raised = case.expected
    expected = _with_originals(case, feeds, original)(feeds, raised)
    for name, array in expected.items():
        own = raised[name]
        if is_float(own.dtype) and array is not own and (gap := distance(own, array).error) > OUTPUT_BOUND:
            raise InputError(f"The reference is another model: even in fp32, {name!r} is off by {gap:.2g}.")
    return Criterion.of(case, expected, tolerance)


def expecting(case: Case, feeds: Tensors, original: Model | None) -> Callable[[Tensors], Tensors]:
    """The fp32 outputs of any sample that has the shapes of `feeds`."""
    program = Program(widen(case.graph), case.graph.outputs)
    expected = _with_originals(case, feeds, original)
    return lambda sample: expected(sample, program.run(case.feeds | sample))


def _with_originals(
    case: Case, feeds: Tensors, original: Model | None
) -> Callable[[Tensors, Tensors], Tensors]:
    """Takes a sample and the case's own outputs, and gives those that are expected."""
    given, unsteady = case.as_given.graph, random_tensors(case.graph)
    names = [name for name in case.graph.outputs if name not in unsteady]
    if not original:
        return lambda _, own: {name: own[name] for name in names}
    # The original would draw and choose for itself.
    fed = [name for node in (*case.draws, *case.ties) for name in given.node(node).writes]
    shared = set(names).intersection(given.outputs) - downstream(given, fed)
    program = _original_program(original, feeds, [name for name in names if name in shared])
    return lambda sample, own: {name: own[name] for name in names} | program.run(sample)


def _original_program(original: Model, feeds: Tensors, outputs: list[str]) -> Program:
    missing = [spec.name for spec in original.specs if not spec.optional and spec.name not in feeds]
    missing += [name for name in outputs if name not in original.graph.producer and name not in feeds]
    if missing:
        raise InputError(f"{missing[0]!r} is an input or output of only one of the model and its reference.")
    return Program(widen(original.fitted(feeds)), outputs)
