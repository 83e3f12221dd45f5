"""Makes up inputs for a model that came without any."""

import math
import zlib
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from bisect_trt.tensors.axes import Shape, choose_shapes
from bisect_trt.tensors.dtypes import DType, is_float, is_text
from bisect_trt.tensors.refusal import check_expanded_size, located, quoted, refused_as
from bisect_trt.tensors.spec import Array, InputSpec, Tensors


def make_up_feeds(specs: Sequence[InputSpec], shapes: Mapping[str, Sequence[int]]) -> Tensors:
    """Valid values for each required input, the same on every call. `shapes` sets dynamic axes."""
    chosen = choose_shapes(specs, shapes)
    required = [spec for spec in specs if spec.name in chosen]
    size = sum(math.prod(chosen[spec.name]) * spec.dtype.itemsize for spec in required)
    check_expanded_size(size, "the made-up inputs")
    feeds = {}
    for spec in required:
        with located(f"input {quoted(spec.name)}"), refused_as("cannot be made up"):
            feeds[spec.name] = np.asarray(_values(spec, chosen[spec.name]), dtype=spec.dtype, order="C")
    return feeds


def _values(spec: InputSpec, shape: Shape) -> Array:
    # Seeded by name, so that resizing one input leaves the others as they were.
    random = np.random.default_rng(zlib.crc32(spec.name.encode()))
    name = spec.name.lower()
    if is_text(spec.dtype):
        return np.full(shape, "text")
    if "mask" in name and "masked" not in name and spec.index_limit != 1:
        return np.ones(shape, spec.dtype)
    if spec.dtype.kind == "b":
        return random.integers(2, size=shape)
    if spec.index_limit is None and (is_float(spec.dtype) or spec.dtype.kind == "c"):
        return random.standard_normal(shape, dtype=np.float32)
    end = _end_of_whole_numbers(spec.dtype)
    if spec.index_limit is not None:
        end = max(1, min(end, spec.index_limit))
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % end, shape).copy()
    if "token_type" in name or "segment" in name:
        return np.zeros(shape, spec.dtype)
    if spec.index_limit is not None or spec.dtype.itemsize == 1:  # Bytes are pixels or quantised values.
        return random.integers(end, size=shape)
    # Nothing is known of its use, and 1 is valid as a size, a count, a divisor and nearly any index.
    return np.ones(shape, spec.dtype)


def _end_of_whole_numbers(dtype: DType) -> int:
    """The type holds every whole number from 0 up to this one."""
    if is_float(dtype):
        return 2 << int(ml_dtypes.finfo(dtype).nmant)  # type: ignore[no-untyped-call]
    return min(int(ml_dtypes.iinfo(dtype).max), np.iinfo(np.int64).max)  # type: ignore[no-untyped-call]
