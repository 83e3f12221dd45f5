"""Makes up the bounds of a Slice. Its result keeps its shape, which the reproducer shows anyway."""

from collections.abc import Container

import numpy as np

from bisect_trt.case.case import Case
from bisect_trt.reduce.passes.private import Holder
from bisect_trt.tensors.spec import Array


def moved_windows(case: Case, real: Container[Holder], offset: int) -> dict[Holder, Array]:
    """New starts and ends for each Slice with one in `real`, as near `offset` as there is room for."""
    graph = case.graph
    arrays = {**graph.constants, **case.feeds}
    moved: dict[Holder, Array] = {}
    for node in graph.nodes:
        if node.op != "Slice" or not any(name in real for name in node.inputs[1:3]):
            continue
        data, starts, ends, axes, steps = (*node.inputs, "", "")[:5]
        is_known = all(name in arrays for name in (starts, ends, axes, steps) if name)
        if not is_known or any(len(graph.consumers[name]) > 1 for name in (starts, ends)):
            continue
        places = arrays[axes] if axes else np.arange(arrays[starts].size)
        step = arrays[steps] if steps else 1
        before, after = (np.array(graph.types[name].shape)[places] for name in (data, node.writes[0]))
        span = np.maximum((after - 1) * np.abs(step) + 1, 0)
        low = np.minimum(offset, before - span)
        # Backwards it is counted from the end, since an end of -1 would mean the last element.
        first = np.where(step > 0, low, -1 - low)
        moved[starts] = first.astype(arrays[starts].dtype)
        moved[ends] = (first + np.sign(step) * span).astype(arrays[ends].dtype)
    return moved
