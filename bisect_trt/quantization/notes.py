"""What was not judged in a quantized model."""

from collections.abc import Iterator

from bisect_trt.case.case import Case
from bisect_trt.case.prepare import Workload
from bisect_trt.compare import OUTPUT_BOUND
from bisect_trt.graph.model import all_nodes
from bisect_trt.graph.ops import QUANTIZES
from bisect_trt.graph.quantizers import find_quantizers, removable
from bisect_trt.text import count, few_names, number

# onnxruntime's other form of a quantized model, which computes on the codes themselves.
_ON_CODES = (
    "QLinear",
    "QGemm",
    "QAttention",
    "ConvInteger",
    "MatMulInteger",
    "MatMulNBits",
    "DynamicQuantize",
)


def quantization_notes(workload: Workload, case: Case) -> Iterator[str]:
    graph = case.graph
    quantizers = find_quantizers(graph)
    stored = len(quantizers) - len(removable(graph, quantizers))
    if quantizers and not workload.original:
        if stored:
            yield (
                f"With no --reference, the float model is this graph with {count(stored, 'weight')} still "
                "quantized, so the weights' own loss was not judged. Pass the float model to judge it."
            )
        else:
            yield (
                "With no --reference, the float model is this graph without its quantizers. Any loss that "
                "the weights had before they were stored in it was not judged."
            )
    elif stored:
        yield (
            f"The reference lacks the floats of {count(stored, 'quantized weight')}. Their loss counts in "
            "the outputs, but they cannot be ranked or put back."
        )
    for name, bound in workload.bounds.items():
        yield (
            f"Sound quantizers make so much noise in {name!r} that its bound is {number(bound, 2)}, and not "
            f"{OUTPUT_BOUND}. To hold it to your own task, pass --metric."
        )
    if workload.inputs_made_up and any(not each.is_weight for each in quantizers):
        yield "Scales fit the data that they were calibrated on, so confirm this verdict with real inputs."
    parts = {node.name for each in quantizers for node in each.nodes}
    others = (node for node in all_nodes(graph.nodes) if node.name not in parts)
    names = [node.name for node in others if node.op.startswith(_ON_CODES) or node.op in QUANTIZES]
    if names and not workload.original:
        yield f"These use codes without a Q/DQ pair, so what they lose was not judged: {few_names(names)}."
