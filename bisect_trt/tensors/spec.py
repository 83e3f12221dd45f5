"""What a model asks of its inputs, and the check of a shape against that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from bisect_trt.errors import InputError

Array = NDArray[Any]
Tensors = dict[str, Array]


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype[Any]
    # A string is a named dynamic axis and None an unnamed one. No shape at all means any rank.
    shape: tuple[int | str | None, ...] | None
    # The model holds a default for it: an initializer listed as an input.
    optional: bool = False
    # The model looks this input up in a table with so many rows.
    index_limit: int | None = None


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
