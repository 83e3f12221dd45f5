"""One call of an exported program as the text of a node, and PyTorch as that node's reference."""

import math
import operator
import re
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.fx.node import _get_qualified_name

from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.errors import InputError
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.aten import NUMBER, expression, operator_of
from bisect_trt.graph.examples import as_tensor
from bisect_trt.graph.model import Graph
from bisect_trt.tensors.arrays import typed_array
from bisect_trt.tensors.spec import Array, Tensors

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What these hold at first is undefined, so it may as well be zeros, which can be compared.
_UNFILLED = {
    "torch.ops.aten.empty.memory_format": "torch.ops.aten.zeros.default",
    "torch.ops.aten.empty_like.default": "torch.ops.aten.zeros_like.default",
    "torch.ops.aten.new_empty.default": "torch.ops.aten.new_zeros.default",
}
_FLOAT32 = np.finfo(np.float32)
# All threads share torch's generator.
_DRAWING = threading.Lock()


def in_torch(graph: Graph, known: Mapping[str, Array]) -> Tensors:
    """The Oracle of every call."""
    (node,) = graph.nodes
    arrays = (
        as_type(graph.constants[name], graph.types[name].numpy) if name in graph.constants else known[name]
        for name in node.inputs
    )
    call = _compiled(expression(node, [f"x[{slot}]" for slot in range(len(node.inputs))], "cpu"))
    try:
        operands = list(map(as_tensor, arrays))
        if node.op == "RandomUniformLike":
            with _DRAWING, torch.random.fork_rng([]):
                torch.default_generator.manual_seed(int(node.attribute("seed", graph.position[node.name])))
                results = call(operands)
        else:
            results = call(operands)
    except Exception as error:  # torch's errors share no narrower base.
        reason = str(error).partition("\n")[0]
        raise ReferenceFailure(
            f"PyTorch cannot run node {node.name!r} ({operator_of(node)}) in fp32 on the CPU: {reason}"
        ) from None
    pairs = zip(node.outputs, results if len(node.outputs) > 1 else [results], strict=False)
    found = {name: typed_array(result) for name, result in pairs if name in graph.outputs}
    if len(found) < len(graph.outputs):
        raise ReferenceFailure(f"Node {node.name!r} gives fewer tensors for these shapes.")
    return found


@lru_cache(maxsize=4096)
def _compiled(text: str) -> Callable[[list[Any]], Any]:
    function: Callable[[list[Any]], Any] = eval(f"lambda x: {text}", {"torch": torch, "operator": operator})
    return function


def named_arguments(node: Any) -> dict[str, Any]:
    formals = node.target._schema.arguments
    given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | node.kwargs
    return {formal.name: given.get(formal.name, formal.default_value) for formal in formals}


class Call:
    """Sizes, scalars and complex tensors are no tensors of a Graph, so the text computes them."""

    def __init__(self, tensors: Mapping[Any, str], known: Callable[[Any], Any], result_type: Any) -> None:
        self._tensors, self._known, self._result_type = tensors, known, result_type
        self.operands: list[str] = []
        self.numbers: dict[str, float] = {}
        self.reads_sizes = False

    def text(self, node: Any) -> str:
        _refuse_unknown(node)
        target, name = node.target, _get_qualified_name(node.target).removeprefix("_")
        formals = target._schema.arguments if isinstance(target, torch._ops.OpOverload) else []
        holds_data = {each.name for each in formals if re.search("Tensor|number", str(each.real_type))}
        keys = [formal.name for formal in formals] or [""] * len(node.args)
        # The judge looks for a product's factors in the first two slots.
        order = sorted(
            range(len(node.args)), key=lambda at: at == 0 and bool(re.search(r"\.b?addb?mm\.", name))
        )
        texts = {at: self._text(node.args[at], keys[at] in holds_data) for at in order}
        parts = [_following(node, keys[at]) or texts[at] for at in range(len(node.args))]
        parts += (
            f"{key}={self._text(value, key in holds_data)}"
            for key, value in node.kwargs.items()
            if name not in _UNFILLED or key != "memory_format"
        )
        if (
            parts[:1] == [f"[{', '.join(f'{{x{slot}}}' for slot in range(len(self.operands)))}]"]
            and self.operands
        ):
            parts[0] = "{xs}"  # So that operands can be dropped.
        return f"{_UNFILLED.get(name, name)}({', '.join(parts)})"

    def _text(self, value: Any, is_data: bool = False) -> str:
        if isinstance(value, torch.fx.Node):
            return self._reading(value)
        if isinstance(value, tuple | list):
            return f"[{', '.join(self._text(item) for item in value)}]"
        if isinstance(value, torch.device):
            return "{device}"
        if value is self._result_type and value.is_floating_point:
            return "{dtype}"
        is_float32 = type(value) is float and (
            not (value and math.isfinite(value)) or float(_FLOAT32.tiny) <= abs(value) <= float(_FLOAT32.max)
        )
        if is_float32 or (type(value) is int and is_data):
            self.numbers[name := f"{NUMBER}{len(self.numbers)}"] = value
            return f"{{{name}}}"
        return repr(value).replace("{", "{{").replace("}", "}}")

    def _reading(self, node: Any) -> str:
        value = node.meta.get("val")
        if node in self._tensors:
            self.operands.append(self._tensors[node])
            operand = f"{{x{len(self.operands) - 1}}}"
            return f"torch.ops.aten.view_as_complex.default({operand})" if value.is_complex() else operand
        if isinstance(value, (*SYMBOLIC, int, float)) and (known := self._known(value)) is not None:
            return self._text(known)
        if node.op != "call_function":
            raise InputError(f"The exported program reads {node.name!r}, which is no tensor and no number.")
        self.reads_sizes = True
        return self.text(node)


def _following(node: Any, key: str) -> str | None:
    """An argument that repeats a length of the first operand is read from it, so that axes can shrink."""
    if key == "normalized_shape":
        return f"{{x0}}.shape[-{len(named_arguments(node)[key])}:]"
    is_depthwise = key == "groups" and 1 < named_arguments(node)[key] == node.args[0].meta["val"].shape[1]
    return (
        "{x0}.shape[1]"
        if is_depthwise and node.args[0].meta["val"].ndim == node.args[1].meta["val"].ndim
        else None
    )


def _refuse_unknown(node: Any) -> None:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        raise InputError(
            f"Node {node.name!r} is a {node.target.__name__}, whose inner graphs cannot be bisected. "
            "Pass the submodule that holds the part in doubt."
        )
    if node.target is torch.ops.aten.as_strided.default and not node.args[0].meta["val"].is_contiguous():
        raise InputError(f"Node {node.name!r} depends on how its operand is laid out in memory.")
