"""Tells TensorRT's documented limits from its bugs. A limit calls for a change to the model, not a report."""

import re
from collections.abc import Sequence
from dataclasses import replace

from bisect_trt.graph.bodies import holders
from bisect_trt.graph.model import Graph, Node, all_nodes
from bisect_trt.messages import without_names
from bisect_trt.result import Finding
from bisect_trt.text import sentence

_BRANCHES = (
    "TensorRT needs both branches of an If to fit every shape of the profile, and to give the same rank. "
    "Fix the axis that the condition depends on, or export the model without this If."
)
_INTEGER_OPERATOR = "QLinear\\w+|\\w+Integer|DynamicQuantize\\w+"
# By the operator and what TensorRT says of it. The first that fits is taken, and {op} is the operator.
_LIMITS = {
    r"shiftIsAllZeros|[Nn]on-zero zero point": (
        "TensorRT takes only a zero point of 0. Quantize the model symmetrically, to int8."
    ),
    r"Quantized constant .* is only allowed before": (
        "Only DequantizeLinear may read a quantized constant. Dequantize it before the {op} that reads it."
    ),
    r"Scale coefficients must all be positive": (
        "TensorRT takes only positive scales. Quantize the model with a floor on each scale."
    ),
    rf"operator: ({_INTEGER_OPERATOR}) .*(: false|not supported in|Plugin not found)": (
        "TensorRT has no {op}. Quantize the model statically, with QuantizeLinear and DequantizeLinear nodes."
    ),
    r"training[_ ]mode|than 1 outputs for BatchNormalization": (
        "TensorRT does not run {op} in training mode. Call model.eval() before you export the model."
    ),
    r"Plugin not found|not found in plugin registry|Op type \S+ is not supported|UNSUPPORTED_NODE: false\b"
    r"|^NonMaxSuppression: .*has no runners": (
        "This TensorRT has no {op}. Write it with other operators, or load a plugin for it with --plugin."
    ),
    r"Unsupported (ONNX )?data type|convertDtype|legalUINT8|(unsupported|invalid) input type"
    r"|requires inputs with type": (
        "TensorRT does not take a type that this {op} reads or writes. Cast it to float32 or int32."
    ),
    r"convertOnnxDims|rank greater than Dims::MAX_DIMS": (
        "TensorRT's tensors have at most 8 axes. Merge some axes."
    ),
    r"K exceeds the maximum value": "TensorRT's TopK gives at most 3840 elements. Lower k.",
    r"IConditionalOutputLayer.*(equal ranks|same (shape|rank)|shapes? )": _BRANCHES,
    r"IRecurrenceLayer.*same shape": (
        "TensorRT needs what a Loop carries to keep its shape. Write into a buffer of the final size."
    ),
    r"UNSUPPORTED_\w+: .*must (be|resolve to) an? (initializer|(build-time )?constant)": (
        "TensorRT needs an operand of this {op} when it builds the engine. Make that operand a constant."
    ),
}
# The parser gives the same codes where one of its own calls fails, and that is no limit.
_REFUSAL = re.compile(r"UNSUPPORTED_\w+: (?!.*\bnull)(.*(?:support|must|only|cannot).*)", re.IGNORECASE)
_PARSED_NODE = re.compile(r"with name: (.+?) and operator: ")
_SHAPE_CHECK = re.compile(r"API Usage Error \(.*(reshape|volume|dimension|broadcast|squeeze)", re.IGNORECASE)


def with_limits(findings: Sequence[Finding], graph: Graph) -> list[Finding]:
    """Each limit is one finding, at the first node that meets it. The other nodes are its repeats."""
    found: list[Finding] = []
    for finding in (_explained(each, graph) for each in findings):
        same = (i for i, other in enumerate(found) if _are_one(other, finding, graph))
        if (index := next(same, None)) is None:
            found.append(finding)
        elif finding.explanation in (first := found[index]).explanation:
            repeats = dict.fromkeys((*first.repeats, finding.node, *finding.repeats))
            found[index] = replace(first, repeats=tuple(name for name in repeats if name != first.node))
        else:
            found[index] = replace(first, explanation=f"{first.explanation} {finding.explanation}")
    return found


def limit_of(message: str, op: str) -> str | None:
    """The limit that a build's error message tells of, and what to change."""
    for pattern, text in _LIMITS.items():
        if re.search(pattern, f"{op}: {message}"):
            return text.format(op=op)
    if refusal := _REFUSAL.search(message):
        # What follows the condition that failed is written for people.
        reason = re.split(r'&& "|: ', refusal[1])[-1].strip('"! ')
        return f"TensorRT's parser refuses this {op}: {sentence(reason)} Write the node in another way."
    return None


def _are_one(first: Finding, later: Finding, graph: Graph) -> bool:
    """The same limit, or one that the same quantized tensor meets on its way to being dequantized."""
    if not first.cause == later.cause == "unsupported":
        return False
    readers = (node.name for node in graph.consumers.get(later.tensor, ()) if node.op == "DequantizeLinear")
    return later.explanation in first.explanation or first.node in readers


def _explained(finding: Finding, graph: Graph) -> Finding:
    if finding.verdict != "build_failure":
        return finding
    # The explanation is the first line of what the whole model's build said, in the user's names.
    message = finding.explanation
    nodes = graph.at_any_depth
    parsed = _PARSED_NODE.search(message)
    node = nodes.get(parsed[1] if parsed and parsed[1] in nodes else finding.node)
    op, reduced = node.op if node else finding.op_type, finding.reproducer and finding.reproducer.message
    limit = limit_of(message, op) or limit_of(reduced or "", op)
    if (not limit or limit == _BRANCHES) and (branching := _failing_if(message, graph)):
        node, limit = branching, _BRANCHES
    if not limit:
        return finding
    if node and node.name != finding.node:
        finding = replace(finding, node=node.name, op_type=node.op, tensor=node.writes[0], symptom=node.name)
        finding = replace(finding, within=finding.within[: len(holders(graph, node.name))])
    repeats = tuple(name for name in finding.repeats if name != finding.node)
    return replace(finding, cause="unsupported", explanation=limit, repeats=repeats)


def _failing_if(message: str, graph: Graph) -> Node | None:
    """The builder checks shapes in the branch that is not taken too, and names the layer that it is at."""
    if not _SHAPE_CHECK.search(message):
        return None
    layer = message.partition("API Usage Error (")[2].partition(": ")[0]
    holding = (
        node
        for node in all_nodes(graph.nodes)
        if node.op == "If" and without_names(layer, (each.name for each in all_nodes([node])), "") != layer
    )
    return next(holding, None)
