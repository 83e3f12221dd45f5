"""An engine that the user saved: loading it, and checking that the samples fit it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bisect_trt.backends.tensorrt.bindings import Binding, feed_for, feed_name, io_names
from bisect_trt.backends.tensorrt.library import OUT_OF_MEMORY, Library
from bisect_trt.errors import GpuMemoryError, InputError
from bisect_trt.settings import TENSORRTS, Profile, ShapeRange
from bisect_trt.tensors.dtypes import is_float, is_text
from bisect_trt.tensors.spec import Tensors


def read_plan(path: str) -> memoryview:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the engine {path}: {error.strerror}.") from None
    # Ultralytics saves the length of some JSON, that JSON, and then the engine.
    end = 4 + int.from_bytes(content[:4], "little")
    has_header = content[4:5] == b"{" and content[end - 1 : end] == b"}"
    return memoryview(content)[end if has_header else 0 :]


def load_engine(library: Library, plan: memoryview, path: str) -> Any:
    # Its own host code is not allowed, so the file runs nothing on the CPU.
    if plan.nbytes and (engine := library.runtime.deserialize_cuda_engine(plan)) is not None:
        return engine
    reason = " ".join(library.log.errors().split())
    if OUT_OF_MEMORY.search(reason):
        raise GpuMemoryError(f"The engine {path} does not fit in the GPU's memory: {reason}")
    # Each product and version has four letters of its own, and these end them all.
    if bytes(plan[1:4]) != b"trt":
        raise InputError(f"{path} is not a TensorRT engine.")
    raise InputError(
        f"{TENSORRTS[library.name].title} {library.trt.__version__} cannot load {path}. An engine needs the "
        f"TensorRT version and the kind of GPU that built it, and its plugins. {reason}".strip()
    )


def check_fit(trt: Any, engine: Any, samples: Sequence[Tensors]) -> Profile:
    """The engine's profile for the first sample. Raises InputError unless all samples fit."""
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        if (layout := engine.get_tensor_format(name)) != trt.TensorFormat.LINEAR:
            raise InputError(f"The engine holds '{name}' in the format {layout.name}. Only LINEAR is read.")
    for name in io_names(engine, trt.TensorIOMode.INPUT):
        shape = tuple(engine.get_tensor_shape(name))
        dtype = Binding(name, engine.get_tensor_dtype(name).name, shape, on_host=False).dtype
        for feed in (feed_for(name, shape, feeds) for feeds in samples):
            with np.errstate(all="ignore"):
                if is_text(feed.dtype) or not (is_float(dtype) or np.array_equal(feed.astype(dtype), feed)):
                    raise InputError(
                        f"The engine takes '{name}' as {dtype.name}, which cannot hold its values."
                    )
    indices = [fitting_profile(trt, engine, feeds) for feeds in samples]
    return profile_at(trt, engine, indices[0])


def profile_at(trt: Any, engine: Any, index: int) -> Profile:
    return tuple(
        ShapeRange(name, *map(tuple, engine.get_tensor_profile_shape(name, index)))
        for name in io_names(engine, trt.TensorIOMode.INPUT)
        if -1 in tuple(engine.get_tensor_shape(name))
    )


def input_ranges(trt: Any, engine: Any) -> Profile:
    """Of every input, under the first profile."""
    ranged = {each.input: each for each in profile_at(trt, engine, 0)}
    shapes = {name: tuple(engine.get_tensor_shape(name)) for name in io_names(engine, trt.TensorIOMode.INPUT)}
    return tuple(ranged.get(name) or ShapeRange(name, shape, shape, shape) for name, shape in shapes.items())


def fitting_profile(trt: Any, engine: Any, feeds: Tensors) -> int:
    """The index of the first of the engine's profiles that takes these inputs."""
    misfits = []
    for index in range(engine.num_optimization_profiles):
        problems = []
        for each in profile_at(trt, engine, index):
            shape = feeds[feed_name(each.input, feeds)].shape
            problems += _outside(f"'{each.input}' has the shape", shape, each.min, each.max)
        for name in filter(engine.is_shape_inference_io, io_names(engine, trt.TensorIOMode.INPUT)):
            low, _, high = engine.get_tensor_profile_values(index, name)
            problems += _outside(f"'{name}' holds", feeds[feed_name(name, feeds)].ravel().tolist(), low, high)
        if not problems:
            return index
        misfits.append(problems[0])
    raise InputError(f"The input {misfits[0]}.")


def _outside(what: str, given: Sequence[int], low: Sequence[int], high: Sequence[int]) -> list[str]:
    if all(least <= value <= most for least, value, most in zip(low, given, high, strict=True)):
        return []
    return [f"{what} {list(given)}, and the engine was built for {list(low)} to {list(high)}"]
