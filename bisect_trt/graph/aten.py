"""Writes a graph of torch's operators as Python. This file does not import torch.

A node of this domain has a `call`, such as `torch.ops.aten.add.Tensor({x0}, {number0})`, and PyTorch gives it
its meaning. Its `op` names the ONNX operator that rounds as it does, so that one judge serves both kinds.
Casts, and the moves that spell out lengths, are plain ONNX nodes, whose lengths the reducer can change.
"""

import keyword
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto, helper

from bisect_trt.graph.model import Graph, Node, unused_name
from bisect_trt.graph.ops import shape_operands
from bisect_trt.tensors.spec import Array

DOMAIN = "aten"
CALL = "call"
# The attribute that `{dtype}` in a call stands for. It is the one that follows a change of type.
RESULT_TYPE = "output_dtype"
# Numbers are attributes of their own, so that the user's can be replaced by made-up ones.
NUMBER = "number"

_PLAIN = {
    "Cast": "torch.ops.aten._to_copy.default({x0}, dtype={dtype})",
    "Expand": "torch.ops.aten.expand.default({x0}, {x1})",
    # Unlike view, it takes an operand of any layout, as a cut may give it.
    "Reshape": "torch.ops.aten.reshape.default({x0}, {x1})",
    "Slice": "torch.ops.aten.slice.Tensor({x0}, {x3}, {x1}, {x2}, {x4})",
    "Tile": "torch.ops.aten.repeat.default({x0}, {x1})",
}


def count_calls(graph: Graph) -> int:
    """Without Casts, which a change of type adds."""
    return sum(node.op != "Cast" for node in graph.nodes)


def operator_of(node: Node) -> str:
    """Such as `aten.linear.default`."""
    return _called(_call(node))


def shown_operator(node: NodeProto) -> str:
    """For a node of any model."""
    calls = [each.s for each in node.attribute if node.domain == DOMAIN and each.name == CALL]
    return _called(calls[0].decode(errors="replace")) if calls else node.op_type


def expression(node: Node, operands: Sequence[str], device: str) -> str:
    result_type = node.attribute(RESULT_TYPE) or node.attribute("to")
    return _call(node).format(
        xs=f"[{', '.join(operands)}]",
        dtype=result_type and f"torch.{helper.tensor_dtype_to_np_dtype(result_type).name}",
        device=f"torch.device({device!r})",
        **{f"x{slot}": operand for slot, operand in enumerate(operands)},
        **{key: literal(_as_typed(node.attribute(key))) for key in node.attributes if key.startswith(NUMBER)},
    )


def literal(value: object) -> str:
    """Of a number, or of lists of them."""
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return re.sub("inf|nan", r"torch.\g<0>", repr(value))


def weights_of(graph: Graph) -> dict[str, str]:
    """For each constant that the module is given, its name there. Lengths are written into the calls."""
    lengths, names = _lengths(graph), _identifiers(graph)
    return {name: f"const_{names[name]}" for name in graph.constants if name not in lengths}


def module_source(graph: Graph, name: str, device: str) -> str:
    """A class that is made from a dict of `weights_of`. It takes the inputs in order, and returns a tuple."""
    names = _identifiers(graph) | {own: f"self.{weight}" for own, weight in weights_of(graph).items()}
    lengths, lines = _lengths(graph), []
    for node in graph.nodes:
        operands = [
            names[each] if each not in lengths else literal(_listed(node, lengths[each]))
            for each in node.inputs
        ]
        results = ", ".join(names.get(each, "_") for each in node.outputs)
        lines.append(f"{results} = {expression(node, operands, device)}")
    lines.append(f"return ({', '.join(names[each] for each in graph.outputs)},)")
    return "\n".join(
        [
            *["import torchvision\n\n"] * any("torch.ops.torchvision." in line for line in lines),
            f"class {name}(torch.nn.Module):",
            "    def __init__(self, weights):",
            "        super().__init__()",
            "        for name, value in weights.items():",
            "            self.register_parameter(name, torch.nn.Parameter(value, requires_grad=False))",
            "",
            f"    def forward({', '.join(['self', *(names[each] for each in graph.inputs)])}):",
            *(f"        {line}" for line in lines),
        ]
    )


def _call(node: Node) -> str:
    return str(node.attribute(CALL).decode()) if node.domain else _PLAIN[node.op]


def _called(call: str) -> str:
    return call.partition("(")[0].removeprefix("torch.ops.")


def _as_typed(number: float) -> float:
    """An attribute holds 1e-05 as 9.999999747e-06. The ends of a type's range have to stay exact."""
    is_inexact = isinstance(number, float) and math.isfinite(number) and abs(number) < 1e30
    return float(str(np.float32(number))) if is_inexact else number


def _lengths(graph: Graph) -> Mapping[str, Array]:
    plain = (node for node in graph.nodes if not node.domain)
    return {name: graph.constants[name] for node in plain for name in shape_operands(node)}


def _listed(node: Node, lengths: Array) -> object:
    """A Slice here has one axis, for which torch takes bare numbers."""
    return lengths.item() if node.op == "Slice" else lengths.tolist()


def _identifiers(graph: Graph) -> dict[str, str]:
    taken, names = {*keyword.kwlist, "_", "operator", "self", "torch"}, {}
    for name in (*graph.inputs, *graph.producer, *graph.constants):
        # Python would rename one that starts with two underscores.
        wish = re.sub(r"^(?=[\d_]|$)", "t", re.sub(r"\W", "_", name, flags=re.ASCII))
        names[name] = unused_name(wish, taken)
        taken.add(names[name])
    return names
