"""Made-up scales and zero points that a quantizer can take, and that are alike in both of its halves."""

from collections.abc import Mapping

import numpy as np

from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.model import Graph, all_nodes
from bisect_trt.graph.ops import DEQUANTIZES, QUANTIZES
from bisect_trt.graph.quantizers import EXPONENT_BIAS, zero_point
from bisect_trt.reduce.passes.private import Holder
from bisect_trt.reduce.passes.recipes import PLAIN_RECIPES, power_of_two
from bisect_trt.tensors.spec import Array


def made_up_scales(graph: Graph, real: Mapping[Holder, Array], recipe: int) -> dict[Holder, Array]:
    """For those of `real` that are one or the other. Nothing is drawn, so equal arrays stay equal."""
    nodes = [node for node in all_nodes(graph.nodes) if node.op in QUANTIZES | DEQUANTIZES]

    def behind(names: list[str]) -> set[str]:
        """An exporter may put a Cast in between, and NVFP4's scales are themselves dequantized."""
        computing = ancestors(graph, names, {node.inputs[0] for node in nodes if node.op in QUANTIZES})
        return {*names, *(node.inputs[0] for node in computing if node.op not in QUANTIZES)}

    scales = behind([name for node in nodes for name in node.inputs[1:2]]) & real.keys()
    zeros = behind(list(map(zero_point, nodes))) & real.keys()
    made: dict[Holder, Array] = {name: _scale(real[name], recipe) for name in scales}
    # Whether it is 0 is what an engine cares about.
    return made | {name: np.full_like(real[name], real[name].astype("f").any()) for name in zeros}


def _scale(real: Array, recipe: int) -> Array:
    # Neighbouring channels differ, or an engine that mixes them up would be right.
    exponents = np.indices(real.shape).sum(axis=0) % 2
    is_plain, usual = recipe < PLAIN_RECIPES, float(np.median(np.abs(real.astype("f"))))
    if real.dtype == np.uint8:
        return np.asarray((EXPONENT_BIAS if is_plain else usual) - exponents, np.uint8)
    # Dividing by a power of two is exact, which can hide a fault.
    size = 1 if is_plain else power_of_two(usual) * (1 if recipe % 2 else 1.5)
    return as_type(np.asarray(size / 2.0**exponents, np.float32), real.dtype)
