"""The mistakes that the code around an engine can make.

A mistake says what the engine was really fed, or what it really returned. Masked elements are unknown. To add
one, yield it below: `explain.py` tests them all alike.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, pairwise

import numpy as np

from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.compare import distance
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.cast import widen
from bisect_trt.graph.cut import ancestors, downstream
from bisect_trt.graph.formats import BF16, FP16
from bisect_trt.graph.model import Node
from bisect_trt.graph.ops import MEASURES, shape_operands
from bisect_trt.grouping import grouped
from bisect_trt.locate.suspects import likeliest
from bisect_trt.outside import memory
from bisect_trt.outside.call import Call
from bisect_trt.result import Cause
from bisect_trt.settings import Precision
from bisect_trt.tensors.dtypes import DType, is_float
from bisect_trt.tensors.spec import Array, Tensors
from bisect_trt.text import few_names

_INT32, _INT64, _FLOAT32, _FLOAT64, _UINT8 = map(np.dtype, ("i4", "i8", "f4", "f8", "u1"))
_PRECISIONS: dict[DType, Precision] = {FP16.numpy: "fp16", BF16.numpy: "bf16"}
# Among more inputs of one shape than this, as in a key-value cache, only neighbours are swapped.
_MOST_IN_ALL_PAIRS = 4
# An engine may fuse so many into one layer, whose fault then looks like a buffer that was not written.
_FEW_NODES = 4
_FIXES: dict[Cause, str] = {
    "layout": "Engines read and write memory in the plain order of the model's axes. Transpose to or from "
    "that order, and copy only contiguous arrays, as from np.ascontiguousarray or tensor.contiguous().",
    "swapped_channels": "Put the channels in the model's order. OpenCV reads and writes images as BGR.",
    "data_type": "Give each host buffer the type that engine.get_tensor_dtype(name) returns, and convert the "
    "values to or from it.",
    "swapped_buffers": "Bind and read each buffer by its name, with context.set_tensor_address(name, ...). "
    "The engine's order need not be yours.",
    "first_item_only": "Size each buffer and each copy by context.get_tensor_shape(name), batch included, "
    "after context.set_input_shape.",
    "unwritten_buffer": "Check that execute_async_v3 returns True, that each copy uses the address that was "
    "bound, and that the stream is synchronised before the outputs are read. To be sure, first fill the "
    "buffer with another value: if zeros still come back, they are the engine's.",
    "stale_buffer": "For every sample, on one stream: copy all inputs, execute, copy all outputs, and "
    "synchronise. Copy the results out of a host buffer before it is used again.",
}


@dataclass(frozen=True)
class Mistake:
    cause: Cause
    tensors: tuple[str, ...]
    # A sentence, in which {} stands for the tensors.
    template: str
    # The inputs and outputs that differ from the user's. `fed` gives None where any outputs could come of it.
    fed: Callable[[Call], Tensors | None] = lambda call: {}
    returned: Callable[[Call], Tensors] = lambda call: {}
    # The 16-bit type that the engine must have been built in.
    precision: Precision | None = None
    # For one that comes down to zeros: whether a node that wrongly gives zeros is ruled out.
    is_evident: bool | None = None

    @property
    def happened(self) -> str:
        template = self.template
        if len(self.tensors) > 1:
            template = template.replace("the input {}", "each of {}").replace("The input {}", "Each of {}")
        return template.replace("{}", few_names(self.tensors))

    @property
    def fix(self) -> str:
        return _FIXES[self.cause]


def mistakes(calls: Sequence[Call]) -> Iterator[Mistake]:
    """Those that could apply to the first call. The ones that need no run of the reference come first."""
    yield from _of_outputs(calls[0])
    if any(call.index for call in calls):
        yield from _stale(calls[0])
    yield from _of_inputs(calls[0])


def _of_outputs(call: Call) -> Iterator[Mistake]:
    names, case = tuple(call.wrong), call.case

    def undone_by(cause: Cause, template: str, undo: Callable[[Array], Array | None]) -> Mistake:
        def returned(call: Call) -> Tensors:
            # The shape that an array was given changes nothing in its memory.
            shapes = {name: array.shape for name, array in call.case.expected.items()}
            fitting = (name for name in names if call.outputs[name].size == np.prod(shapes[name]))
            undone = {name: undo(call.outputs[name].reshape(shapes[name])) for name in fitting}
            return {name: array for name, array in undone.items() if array is not None}

        return Mistake(cause, names, template, returned=returned)

    blank = undone_by("unwritten_buffer", "The buffer of {} was never written: it holds only zeros.", _blank)
    yield replace(blank, is_evident=any(_is_never_zeros(case, name) for name in names))
    template = "Only the first item of the batch was copied out of {}. The rest is zeros."
    yield replace(undone_by("first_item_only", template, _first_item_and_zeros), is_evident=True)
    if len(names) > 1:
        template = "The outputs {} were taken for each other."
        yield Mistake("swapped_buffers", names, template, returned=partial(_by_their_values, names))
    for words, order in memory.ORDERS.items():
        template = f"The values of {{}} are right, but lie in memory {words}."
        yield undone_by("layout", template, partial(memory.read_in, order))
        template = f"The values of {{}} are right, but were read as if they lay in memory {words}."
        yield undone_by("layout", template, partial(memory.written_in, order))
    for axis in 1, -1, 0:
        template = f"The channels of {{}} are swapped along axis {axis}, as in BGR for RGB."
        yield undone_by("swapped_channels", template, partial(memory.red_for_blue, axis))
    owns = [case.graph.types[name].numpy for name in names]
    for bound in dict.fromkeys(each for own in owns for each in (own, *_kin(own, case))):
        for host in dict.fromkeys(
            (*(call.saved[name].dtype for name in names), _FLOAT32, FP16.numpy, _INT32)
        ):
            if host != bound:
                template = f"The engine wrote {{}} as {bound.name}, and its bytes were read as {host.name}."
                returned = partial(_as_written, names, bound, host)
                yield Mistake(
                    "data_type", names, template, returned=returned, precision=_PRECISIONS.get(bound)
                )


def _stale(call: Call) -> Iterator[Mistake]:
    inputs, wrong = call.case.graph.inputs, tuple(call.wrong)

    def earlier(names: Sequence[str], lags: bool, call: Call) -> Tensors | None:
        if not call.index:
            return None if lags else {}
        feeds = call.workload.samples[call.index - 1 if lags else 0]
        is_alike = all(name in feeds and feeds[name].shape == call.case.feeds[name].shape for name in names)
        return {name: feeds[name] for name in names if is_alike}

    def only_the_wrong(call: Call) -> Tensors:
        return {
            name: np.ma.array(array, mask=True) for name, array in call.outputs.items() if name not in wrong
        }

    for lags, sample in (True, "the sample before"), (False, "the first sample"):
        template = (
            f"What was read from {{}} is the result of {sample}: a buffer still held that one's values."
        )
        yield Mistake("stale_buffer", wrong, template, partial(earlier, inputs, lags), only_the_wrong)
        for name in inputs if len(inputs) > 1 else ():
            template = f"The engine's buffer for the input {{}} still held the values of {sample}."
            yield Mistake("stale_buffer", (name,), template, partial(earlier, [name], lags))


def _of_inputs(call: Call) -> Iterator[Mistake]:
    case, graph = call.case, call.case.graph
    # Any value there could make the reference ask for any amount of memory or time.
    sizes = {name for node in graph.nodes for name in shape_operands(node)}
    sizes |= {node.inputs[0] for node in graph.nodes if node.op == "Loop" and node.inputs[0]}
    measures = {name for node in graph.nodes if node.op in MEASURES for name in node.writes}
    feeds = {
        name: array
        for name, array in case.feeds.items()
        if sizes.isdisjoint(downstream(graph, [name], stop=measures) - measures)
    }

    def made_by(
        cause: Cause,
        template: str,
        change: Callable[[Array], Array | None],
        among: Mapping[str, Array] = feeds,
    ) -> Iterator[Mistake]:
        """In all inputs that it can happen to, and in each alone."""

        def fed(names: Sequence[str], call: Call) -> Tensors:
            changed = {name: change(call.case.feeds[name]) for name in names if name in call.case.feeds}
            return {name: array for name, array in changed.items() if array is not None}

        names = tuple(
            name
            for name, array in fed(list(among), call).items()
            if np.ma.is_masked(array) or not np.array_equal(array, among[name])
        )
        for some in dict.fromkeys([names, *((name,) for name in names)] if names else []):
            yield Mistake(cause, some, template, partial(fed, some))

    template = "The engine's buffer for the input {} was never written: it held only zeros."
    for mistake in made_by("unwritten_buffer", template, np.zeros_like, case.feeds):
        readers = ((node, name) for name in mistake.tensors for node in graph.consumers.get(name, ()))
        is_evident = any(
            node.op not in MEASURES and _fills_zeros(case, node, [name]) for node, name in readers
        )
        yield replace(mistake, is_evident=is_evident)
    template = "Only the first item of the batch was copied into {}."
    yield from made_by("first_item_only", template, memory.first_item)
    for axis in 1, -1, 0:
        template = f"The channels of the input {{}} were swapped along axis {axis}, as in BGR for RGB."
        yield from made_by("swapped_channels", template, partial(memory.red_for_blue, axis))
    for words, order in memory.ORDERS.items():
        template = f"The input {{}} lay in memory {words}, and the engine read it in the model's order."
        yield from made_by("layout", template, partial(memory.written_in, order))
    for words, order in list(memory.ORDERS.items())[:2]:
        template = f"The input {{}} reached the engine as if its memory had been read {words}."
        yield from made_by("layout", template, partial(memory.read_in, order))
    for alike in grouped(feeds, lambda name: (feeds[name].size, feeds[name].dtype)).values():
        for pair in combinations(alike, 2) if len(alike) <= _MOST_IN_ALL_PAIRS else pairwise(alike):
            template = "The inputs {} were bound to each other's buffers."
            yield Mistake("swapped_buffers", pair, template, partial(_swapped, *pair))
    for own, names in grouped(feeds, lambda name: feeds[name].dtype).items():
        for host, bound, used in _mistypings(own, case):
            template = f"The input {{}} was copied as {host.name}, and the engine reads {bound.name}."
            change = partial(_as_read, host, bound, used)
            for mistake in made_by("data_type", template, change, {name: feeds[name] for name in names}):
                yield replace(mistake, precision=_PRECISIONS.get(bound))


def _kin(own: DType, case: Case) -> list[DType]:
    """The types that an engine or its caller may use in place of the model's."""
    if is_float(own):
        family = [FP16.numpy, _FLOAT32, _FLOAT64, *[BF16.numpy] * (case.target.format is BF16)]
    else:
        family = [_INT32, _INT64]
    return [each for each in family if each != own]


def _mistypings(own: DType, case: Case) -> Iterator[tuple[DType, DType, DType]]:
    """The caller's type, the type of the engine's buffer, and the type that the engine computes with."""
    for other in _kin(own, case):
        yield other, own, own
        # TensorRT has no double, and binds a bool or a byte as it is.
        if other != _FLOAT64 and own.itemsize > 1:
            yield own, other, other
    if own == _INT64:
        yield _INT32, own, _INT32
    if is_float(own):
        yield _UINT8, own, own


def _as_read(host: DType, bound: DType, used: DType, array: Array) -> Array | None:
    if not is_float(host) and not memory.holds(host, array):
        return None
    return as_type(as_type(memory.reinterpreted(array, host, bound, array.shape), used), array.dtype)


def _as_written(names: Sequence[str], bound: DType, host: DType, call: Call) -> Tensors:
    """Whatever saved an output may have widened it since."""
    expected = call.case.expected
    return {
        name: memory.reinterpreted(call.saved[name], host, bound, expected[name].shape)
        for name in names
        if is_float(bound) == is_float(expected[name].dtype) and memory.holds(host, call.saved[name])
    }


def _swapped(one: str, other: str, call: Call) -> Tensors:
    feeds = call.case.feeds
    if one not in feeds or other not in feeds or feeds[one].size != feeds[other].size:
        return {}
    return {one: feeds[other].reshape(feeds[one].shape), other: feeds[one].reshape(feeds[other].shape)}


def _by_their_values(names: Sequence[str], call: Call) -> Tensors:
    """For each output, the nearest of those that were saved under another name. None may be left over."""
    expected, left, found = call.case.expected, {name: call.saved[name] for name in names}, {}
    for name in names:
        wanted = expected[name]
        fitting = {
            other: array.reshape(wanted.shape)
            for other, array in left.items()
            if other != name and array.size == wanted.size
        }
        if not fitting:
            return {}
        nearest = min(fitting, key=lambda other: distance(fitting[other], wanted).error)
        found[name] = fitting[nearest]
        del left[nearest]
    return found


def _blank(array: Array) -> Array | None:
    return None if array.any() else np.ma.array(array, mask=True)


def _first_item_and_zeros(array: Array) -> Array | None:
    return memory.first_item(array) if array.ndim and array[:1].any() and not array[1:].any() else None


def _is_never_zeros(case: Case, output: str) -> bool:
    """Whether the output would not be zeros if any of its many nodes but the last gave zeros."""
    nodes = ancestors(case.graph, [output])
    if len(nodes) <= _FEW_NODES:
        return False
    last = likeliest(case, nodes[::-1])
    return _fills_zeros(case, last, last.reads)


def _fills_zeros(case: Case, node: Node, operands: Sequence[str]) -> bool:
    """Whether the node makes other values of zeros, as one with a bias does."""
    if not (alone := case.cut([node], node.writes)):
        return False
    zeros = {name: np.zeros_like(array) for name, array in alone.feeds.items() if name in operands}
    try:
        results = Program(widen(alone.graph), alone.graph.outputs).run(alone.feeds | zeros)
    except ReferenceFailure:
        return False
    return any(np.nan_to_num(array, posinf=0, neginf=0).any() for array in results.values())
