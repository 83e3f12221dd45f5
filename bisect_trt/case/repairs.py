"""Changes to a model's quantizers: other scales for some, and others taken out."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from onnx import TensorProto

from bisect_trt.case.case import Case, Reference
from bisect_trt.case.scales import Scales, constant_values
from bisect_trt.graph.additions import Additions
from bisect_trt.graph.arrays import as_type, derived
from bisect_trt.graph.bodies import own_name
from bisect_trt.graph.cast import IS_QUANTIZED, pinned_to_fp32
from bisect_trt.graph.model import Graph, Node
from bisect_trt.graph.quantizers import (
    Quantizer,
    find_quantizers,
    removable,
    with_nodes_replaced,
    without_quantizers,
)
from bisect_trt.result import Rescale
from bisect_trt.tensors.spec import Array


@dataclass(frozen=True)
class Repairs:
    """Making them twice changes nothing more. A weight's new scales are fitted to its own values."""

    rescaled: tuple[Rescale, ...] = ()
    unquantized: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return *(each.node for each in self.rescaled), *self.unquantized

    def __bool__(self) -> bool:
        return bool(self.names)

    def __or__(self, other: "Repairs") -> "Repairs":
        gone = tuple(dict.fromkeys((*self.unquantized, *other.unquantized)))
        rescaled = {each.node: each for each in (*self.rescaled, *other.rescaled) if each.node not in gone}
        return Repairs(tuple(rescaled.values()), gone)

    def only(self, names: set[str]) -> "Repairs":
        return Repairs(
            tuple(each for each in self.rescaled if each.node in names),
            tuple(name for name in self.unquantized if name in names),
        )

    def __call__(self, case: Case) -> Case:
        """Its reference is still that of `case`, so it can be run but not judged."""
        if not self:
            return case
        graph = self.of_graph(case.graph)
        still = pinned_to_fp32(graph)
        pinned = {n: why for n, why in case.target.pinned.items() if why != IS_QUANTIZED or n in still}
        return replace(case, graph=graph, target=replace(case.target, pinned=pinned))

    def with_reference(self, case: Case) -> Case:
        changed = self(case)
        return replace(changed, reference=_LateReference(changed)) if self else case

    def of_graph(self, graph: Graph) -> Graph:
        if not self:
            return graph
        quantizers, wanted = find_quantizers(graph), {each.node: each.new for each in self.rescaled}
        additions, changed, codes = Additions(graph, "scale"), dict[str, Node](), dict[str, Array]()
        for quantizer in quantizers:
            if (own := own_name(quantizer.name)) in wanted and (
                scales := new_scales(graph, quantizer, wanted[own])
            ):
                held = graph.types[scales.node.inputs[1]].numpy
                name = additions.constant(scales.values, held)
                for node in {quantizer.node, *quantizer.dequantizes}:
                    changed[node.name] = replace(node, inputs=(node.inputs[0], name, *node.inputs[2:]))
                if not quantizer.quantize:
                    floats = graph.originals[quantizer.source]
                    work = partial(scales.codes_of, floats)
                    codes[quantizer.source] = derived(floats, ("codes", own), work)
        graph, gone = additions.graph_of(graph.nodes), set(self.unquantized)
        graph = with_nodes_replaced(replace(graph, constants={**graph.constants, **codes}), changed)
        return without_quantizers(graph, [each for each in quantizers if own_name(each.name) in gone])


NO_REPAIRS = Repairs()


class _LateReference(Reference):
    """Computed when it is first read, since most repaired models are only run."""

    def __init__(self, case: Case) -> None:
        self._case = case

    @cached_property
    def _computed(self) -> Reference:
        return Reference(self._case.graph, self._case.feeds)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._computed, name)


def all_removed(graph: Graph) -> Repairs:
    """These make the float model of a quantized one."""
    names = (own_name(each.name) for each in removable(graph, find_quantizers(graph)))
    return Repairs(unquantized=tuple(dict.fromkeys(names)))


def new_scales(graph: Graph, quantizer: Quantizer, of_activations: float) -> Scales | None:
    """As the graph would store them. None where this quantizer cannot be given others."""
    scales = Scales.of(graph, quantizer)
    # The others get their scales from further quantizers, or from the products that they are the bias of.
    is_plain = quantizer.format not in ("NVFP4", "MXFP8") and quantizer.dtype != TensorProto.INT32
    if not scales or not is_plain or (scales.values.size > 1 and quantizer.carriers):
        return None
    if not quantizer.is_weight:
        values = np.full(scales.values.shape, of_activations) if scales.values.size == 1 else None
    else:
        known = constant_values(graph, [quantizer.source]) if quantizer.quantize else graph.originals
        floats = (known or {}).get(quantizer.source)
        values = None if floats is None else _fitting(scales, floats)
    if values is None:
        return None
    held = graph.types[scales.node.inputs[1]].numpy
    # 0 is no scale, and a narrow type may round one to that.
    least = np.finfo(held if held == np.float16 else np.float32).smallest_subnormal
    return replace(scales, values=as_type(np.asarray(np.maximum(np.abs(values), least)), held).astype("f"))


def _fitting(scales: Scales, floats: Array) -> Array:
    return derived(floats, ("scales", scales.node.name), lambda: scales.fitting(floats.astype("f")).values)
