"""Other inputs to run between two calls, and the results that then differ."""

from dataclasses import replace

import numpy as np

from bisect_trt.backends.protocol import Run
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array, Tensors


def other_feeds(feeds: Tensors, varied: tuple[str, ...]) -> Tensors:
    return feeds | {name: _other_values(feeds[name]) for name in varied}


@np.errstate(all="ignore")
def _other_values(array: Array) -> Array:
    moved = np.roll(array, 1)
    return np.where(np.isfinite(moved + moved), moved + moved, moved) if is_float(moved.dtype) else moved


def joined(run: Run, other: Run) -> Run:
    """With the same engine's results under another condition, unless they add nothing."""
    known = [each.outputs for each in run.executions]
    if all(any(are_same(each.outputs, outputs) for outputs in known) for each in other.executions):
        return run
    return replace(run, otherwise=(*run.otherwise, other))


def are_same(one: Tensors, other: Tensors) -> bool:
    return all(
        array.shape == other[name].shape and array.tobytes() == other[name].tobytes()
        for name, array in one.items()
    )
