"""Checks a shape against what the model declares."""

from collections.abc import Sequence
from typing import TypeGuard

from bisect_trt.errors import InputError
from bisect_trt.tensors.spec import InputSpec

Axis = int | str | None


def is_fixed(axis: Axis) -> TypeGuard[int]:
    """Some exporters write -1 for a dynamic axis."""
    return isinstance(axis, int) and axis >= 0


def check_shape(shape: Sequence[int], spec: InputSpec) -> None:
    """Like onnxruntime, lets axes of the same name differ: exporters reuse names carelessly."""
    if spec.shape is None:
        return
    if len(shape) != len(spec.shape) or any(
        is_fixed(axis) and axis != size for axis, size in zip(spec.shape, shape, strict=True)
    ):
        raise InputError(f"expected shape {shape_text(spec.shape)}, got {shape_text(shape)}")


def shape_text(shape: Sequence[Axis]) -> str:
    return f"[{', '.join('?' if axis is None else str(axis) for axis in shape)}]"
