"""Finds, among a float model's constants, the weights that a quantized model stores as codes."""

from dataclasses import replace

import numpy as np

from bisect_trt.case.scales import Scales
from bisect_trt.graph.arrays import stored
from bisect_trt.graph.model import FLOAT_TYPES, Graph
from bisect_trt.graph.quantizers import find_quantizers
from bisect_trt.grouping import grouped
from bisect_trt.tensors.spec import Array

# So many elements tell one weight from another.
_SAMPLED = 1024
# Floats are taken for the source of some codes if this share lies within so many steps of them.
_MOST, _NEAR = 0.9, 0.75


def with_float_weights(graph: Graph, source: Graph) -> Graph:
    """Quantizers rename weights and may transpose them, so they are told by their values."""
    if not (quantizers := find_quantizers(graph)):
        return graph
    # Some quantizers also move a factor from one tensor to another, and leave the names as they were.
    originals = {
        name: array for name, array in graph.originals.items() if _is_cast_from(graph.constants[name], array)
    }
    floats = (name for name in source.constants if source.dtype(name) in FLOAT_TYPES)
    by_size = grouped(floats, lambda name: source.constants[name].size)
    weights = [each for each in quantizers if not each.quantize and graph.constants[each.source].size]
    taken = set[str]()
    # Codes that are nearly all 0 fit many weights, so they choose last.
    for each in sorted(weights, key=lambda each: -np.mean(_sample(graph.constants[each.source]) != 0)):
        codes, scales = graph.constants[each.source], Scales.of(graph, each)
        if not scales or (each.carriers and scales.values.size > 1):
            continue
        own, steps = _sampled(scales, codes.shape), _sample(codes)
        fits = [
            (
                _share_near(own, steps, _sample(view)),
                name not in taken,
                each.source.startswith(name),
                name,
                view,
            )
            for name in by_size.get(codes.size, ())
            for view in _views(source.constants[name])
        ]
        if fits and (best := max(fits, key=lambda fit: fit[:3]))[0] >= _MOST:
            taken.add(best[3])
            originals[each.source] = np.asarray(best[4].reshape(codes.shape), np.float32, order="C")
    return replace(graph, originals=originals)


@np.errstate(all="ignore")
def stray_factor(scales: Scales, codes: Array, floats: Array) -> float:
    """How many times too large the codes come back, as when a scale was changed after they were made."""
    return _factor(_sampled(scales, codes.shape), _sample(codes), _sample(floats))


def _is_cast_from(constant: Array, floats: Array) -> bool:
    return np.allclose(stored(_sample(floats), constant.dtype).astype("f"), _sample(constant), 0.01, 1e-6)


def _views(array: Array) -> list[Array]:
    return [array, array.T] if array.ndim == 2 else [array]


def _factor(scales: Scales, codes: Array, floats: Array) -> float:
    within = (scales.code.low + 1 < codes) & (codes < scales.code.high) & (codes != scales.zeros)
    wanted, got = (floats / scales.values)[within], (codes - scales.zeros)[within]
    factor = float(np.dot(got, got) / np.dot(got, wanted))
    is_better = _is_near(scales, codes, floats * factor).mean() > _is_near(scales, codes, floats).mean()
    return factor if 0 < factor < np.inf and is_better else 1


@np.errstate(all="ignore")
def _share_near(scales: Scales, codes: Array, floats: Array) -> float:
    return float(_is_near(scales, codes, floats * _factor(scales, codes, floats)).mean())


def _is_near(scales: Scales, codes: Array, floats: Array) -> Array:
    # Some quantizers leave the lowest integer unused.
    ends = max(scales.code.low, -scales.code.high), scales.code.high
    steps, codes = (floats / scales.values + scales.zeros).clip(*ends), codes.clip(*ends)
    # A 32-bit bias has finer steps than fp32.
    return np.isclose(steps, codes, 1e-3, _NEAR * scales.code.step_at(codes))


def _sampled(scales: Scales, shape: tuple[int, ...]) -> Scales:
    """With a scale and a zero point for each element of a sample."""
    values, zeros = (np.broadcast_to(scales.spread(a, shape), shape) for a in (scales.values, scales.zeros))
    return replace(scales, values=_sample(values), zeros=_sample(zeros))


def _sample(array: Array) -> Array:
    return np.asarray(array.flat[:: array.size // _SAMPLED | 1], np.float32)
