"""Random valid graphs on small integers. Every float type computes them exactly, so any error is a fault."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from bisect_trt.tensors.spec import Array, Tensors

OPSET = 22
# bf16 holds every integer up to this.
LARGEST = 256
_MOST_ELEMENTS = 4096
_BATCH = 3
_LENGTHS = (1, 1, 2, 2, 3, 4, 5, 8, 16)
_SUMS = ("Add", "Conv", "CumSum", "MatMul", "ReduceSum", "Sub")


def random_graph(seed: int, nodes: int = 50, batched: bool = False) -> tuple[onnx.ModelProto, Tensors]:
    """A model of exactly `nodes` nodes whose sinks are its outputs, and its inputs.

    If `batched`, each tensor has a dynamic first axis, whose items are computed apart from one another.
    """
    builder = _Builder(np.random.default_rng([seed, nodes]), batched)
    while len(builder.nodes) < nodes:
        builder.grow()
    return builder.finished()


@dataclass(frozen=True)
class _Draft:
    op: str
    # A tensor by its name, or a new constant.
    operands: list[str | Array]
    attributes: dict[str, Any] = field(default_factory=dict)


class _Builder:
    def __init__(self, random: np.random.Generator, batched: bool = False) -> None:
        self.random, self.batched = random, batched
        self.nodes: list[onnx.NodeProto] = []
        self.constants: Tensors = {}
        shapes = ([self.pick(_LENGTHS) for _ in range(rank)] for rank in (self.between(2, 3), 3, 4))
        self.feeds = {
            f"input_{index}": self.numbers([_BATCH, *shape[1:]] if batched else shape)
            for index, shape in enumerate(shapes)
        }
        self.values = dict(self.feeds)

    def pick(self, options: Any) -> Any:
        return options[self.random.integers(len(options))]

    def between(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def numbers(self, shape: Any, largest: int = 3) -> Array:
        return self.random.integers(-largest, largest + 1, shape).astype(np.float32)

    def partner(self, fits: Callable[[tuple[int, ...]], bool], shape: Any) -> str | Array:
        """Mostly a tensor that the graph has, so that paths part and meet. Or else a constant of `shape`."""
        names = [name for name, array in self.values.items() if fits(array.shape)]
        return self.pick(names[-8:]) if names and self.random.random() < 0.75 else self.numbers(shape, 2)

    def grow(self) -> None:
        """Try to add a node. Engines fuse chains, so it mostly reads a recent tensor."""
        names = list(self.values)
        source = self.pick(names[-3:] if self.random.random() < 0.7 else names)
        shape = self.values[source].shape
        draft = self.pick(_DRAFTERS)(self, source, shape, self.between(0, len(shape) - 1))
        if not draft:
            return
        if self.batched and draft.op in ("Expand", "Reshape"):
            # Each has its own way to say that the first axis stays as it is.
            draft.operands[1][0] = draft.op == "Expand"
        name = f"{draft.op.lower()}_{len(self.nodes)}"
        inputs = [
            operand if isinstance(operand, str) else f"{name}.{slot}"
            for slot, operand in enumerate(draft.operands)
        ]
        constants = {key: a for key, a in zip(inputs, draft.operands, strict=True) if not isinstance(a, str)}
        node = helper.make_node(draft.op, inputs, [f"{name}:0"], name, **draft.attributes)
        operands = {key: constants[key] if key in constants else self.values[key] for key in inputs}
        try:
            result = _evaluate(node, operands)
        except ValueError:  # The batch axis does not fit the rest of a shape.
            return
        # A result of one value hides most faults from everything after it.
        is_dull = result.size > 1 and np.ptp(result) == 0 and self.random.random() < 0.8
        if (
            result.ndim
            and result.size <= _MOST_ELEMENTS
            and not is_dull
            and _is_exact(node, operands, result)
            and (not self.batched or _keeps_items_apart(node, operands, constants, result))
        ):
            self.nodes.append(node)
            self.constants |= constants
            self.values[node.output[0]] = result

    def finished(self) -> tuple[onnx.ModelProto, Tensors]:
        def info(name: str) -> onnx.ValueInfoProto:
            first, *rest = self.values[name].shape
            return helper.make_tensor_value_info(
                name, onnx.TensorProto.FLOAT, ["batch" if self.batched else first, *rest]
            )

        read = {name for node in self.nodes for name in node.input}
        feeds = {name: array for name, array in self.feeds.items() if name in read}
        graph = helper.make_graph(
            self.nodes,
            "random",
            [info(name) for name in feeds],
            [info(node.output[0]) for node in self.nodes if node.output[0] not in read],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10), feeds


def _evaluate(node: onnx.NodeProto, operands: Tensors) -> Array:
    if node.op_type == "GatherElements":  # onnx's evaluator fails on long axes.
        return np.take_along_axis(*operands.values(), node.attribute[0].i)
    return np.asarray(ReferenceEvaluator(node, opsets={"": OPSET}).run(None, operands)[0], np.float32)


def _is_exact(node: onnx.NodeProto, operands: Tensors, result: Array) -> bool:
    """In whatever order the terms are added."""
    if node.op_type in _SUMS:
        sizes = {name: np.abs(a) if a.dtype.kind == "f" else a for name, a in operands.items()}
        is_sub = node.op_type == "Sub"
        result = _evaluate(helper.make_node("Add", node.input, node.output) if is_sub else node, sizes)
    return bool(np.abs(result).max() <= LARGEST)


def _keeps_items_apart(node: onnx.NodeProto, operands: Tensors, constants: Tensors, result: Array) -> bool:
    """Whether a batch of other items gives their results, and so stays exact."""
    for items in [0], [2, 0], [1, 2, 0, 0, 2, 1, 1, 0]:
        picked = {name: array if name in constants else array[items] for name, array in operands.items()}
        try:
            if len(result) != _BATCH or not np.array_equal(_evaluate(node, picked), result[items]):
                return False
        except (ValueError, IndexError):
            return False
    return True


def _integers(*values: Any) -> Array:
    return np.array(values, np.int64)


Shape = tuple[int, ...]


def _unary(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    return _Draft(b.pick(("Abs", "Neg", "Relu")), [x])


def _binary(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    def broadcasts(other: Shape) -> bool:
        return all(1 in pair or pair[0] == pair[1] for pair in zip(shape[::-1], other[::-1], strict=False))

    other = b.partner(broadcasts, [b.pick((1, length)) for length in shape[axis:]])
    return _Draft(b.pick(("Add", "Max", "Min", "Mul", "Sub")), [x, other])


def _clip(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    return _Draft("Clip", [x, np.array(-b.between(0, 4), np.float32), np.array(b.between(1, 4), np.float32)])


def _slice(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    start = b.between(0, shape[axis] - 1)
    end, step = b.between(start + 1, shape[axis]), b.pick((1, 1, 1, 2, 3, -1))
    if step < 0:
        start, end = end - 1, start - 1 - shape[axis]
    return _Draft("Slice", [x, *map(_integers, (start, end, axis, step))])


def _reduce(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    op = b.pick(("ReduceMax", "ReduceMin", "ReduceSum", "ReduceSum"))
    return _Draft(op, [x, _integers(axis)], {"keepdims": b.between(0, 1)})


def _cumsum(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    flags = {"exclusive": b.pick((0, 0, 1)), "reverse": b.pick((0, 0, 1))}
    return _Draft("CumSum", [x, np.array(axis, np.int64)], flags)


def _matmul(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft | None:
    def fits(other: Shape) -> bool:
        return len(other) > 1 and other[-2] == shape[-1] and other[:-2] in ((), (1,), shape[:-2])

    return _Draft("MatMul", [x, b.partner(fits, (shape[-1], b.pick(_LENGTHS)))]) if len(shape) > 1 else None


def _conv(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft | None:
    if len(shape) < 3:
        return None
    group = b.pick((1, 1, shape[1]))
    pads = [b.between(0, 1) for _ in shape[2:]]
    kernel = [b.between(1, min(3, length + 2 * pad)) for length, pad in zip(shape[2:], pads, strict=True)]
    filters = group * b.pick((1, 2) if group > 1 else _LENGTHS)
    operands = [b.numbers((filters, shape[1] // group, *kernel), 1), b.numbers(filters)][: b.between(1, 2)]
    strides = [b.pick((1, 1, 2)) for _ in kernel]
    return _Draft("Conv", [x, *operands], {"group": group, "pads": pads * 2, "strides": strides})


def _concat(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    def fits(other: Shape) -> bool:
        return len(other) == len(shape) and (other[:axis], other[axis + 1 :]) == (before, after)

    before, after = shape[:axis], shape[axis + 1 :]
    operands = [b.partner(fits, shape) for _ in range(b.between(1, 3))]
    operands.insert(b.between(0, len(operands)), x)
    return _Draft("Concat", operands, {"axis": axis})


def _pad(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    return _Draft("Pad", [x, _integers(*(b.pick((0, 0, 0, 1, 2)) for _ in shape * 2))])


def _gather(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    return _Draft("Gather", [x, b.random.integers(shape[axis], size=b.between(1, 4))], {"axis": axis})


def _gather_elements(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    picked = (*shape[:axis], b.between(1, 4), *shape[axis + 1 :])
    return _Draft("GatherElements", [x, b.random.integers(shape[axis], size=picked)], {"axis": axis})


def _expand(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    batch = [b.between(1, 3)] * (len(shape) < 4) * b.between(0, 1)
    return _Draft("Expand", [x, _integers(*batch, *(n if n > 1 else b.between(1, 4) for n in shape))])


def _tile(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    return _Draft("Tile", [x, _integers(*(b.pick((1, 1, 2, 3)) for _ in shape))])


def _transpose(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    return _Draft("Transpose", [x], {"perm": b.random.permutation(len(shape)).tolist()})


def _reshape(b: _Builder, x: str, shape: Shape, axis: int) -> _Draft:
    rest, lengths = math.prod(shape), []
    for _ in range(b.between(0, 3)):
        lengths.append(b.pick([length for length in range(1, 17) if rest % length == 0]))
        rest //= lengths[-1]
    return _Draft("Reshape", [x, b.random.permutation(_integers(*lengths, rest))])


_DRAFTERS = [
    *(_unary, _clip, _cumsum, _pad, _gather, _gather_elements, _expand, _tile, _transpose, _reshape),
    *(_binary, _concat, _conv) * 2,
    *(_reduce, _matmul) * 4,
    *(_slice,) * 6,
]
