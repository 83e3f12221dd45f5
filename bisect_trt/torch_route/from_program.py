"""From an exported program to a Graph with one node for each call of an operator."""

import operator
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import sympy  # type: ignore[import-not-found, import-untyped, unused-ignore]
import torch
from onnx import helper
from torch.fx.node import map_arg

from bisect_trt.errors import InputError
from bisect_trt.graph.aten import CALL, DOMAIN, RESULT_TYPE
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.model import Graph, Node, TensorType, unused_name
from bisect_trt.graph.ops import MOVES, shape_slots
from bisect_trt.graph.tracing import Traced, input_nodes, numpy_type
from bisect_trt.tensors.arrays import typed_array
from bisect_trt.tensors.spec import Array
from bisect_trt.torch_route.calls import SYMBOLIC, Call, in_torch, named_arguments
from bisect_trt.torch_route.kinds import kind_of

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n(?: {4}(.*))?')
_LAST = np.iinfo(np.int64).max


class Program:
    """The exported program with nothing done in place, and its operators otherwise as they were written."""

    def __init__(self, traced: Traced) -> None:
        self.traced, self.exported = traced, traced.program.run_decompositions({})
        signature = self.exported.graph_signature
        held = {**self.exported.state_dict, **self.exported.constants}
        # By the name of its placeholder, each weight's own name and its value.
        self.weights = {
            spec.arg.name: (spec.target, _real_array(held[spec.target]))
            for spec in signature.input_specs
            if torch.is_tensor(held.get(spec.target))
        }

    @property
    def modules(self) -> dict[str, str]:
        stacks = {node.name: node.meta.get("nn_module_stack") for node in self.exported.graph.nodes}
        paths = {name: [*stack.values()][-1][0] for name, stack in stacks.items() if stack}
        return {name: path for name, path in paths.items() if path}

    @property
    def sources(self) -> dict[str, str]:
        """For each node, the innermost line outside torch itself."""
        own, found = str(Path(torch.__file__).parent), {}
        for node in self.exported.graph.nodes:
            frames = _FRAME.findall(node.meta.get("stack_trace") or "")
            outside = [frame for frame in frames if not Path(frame[0]).is_relative_to(own)]
            for file, line, code in (outside or frames)[-1:]:
                found[node.name] = f"{file}:{line}: {code.strip()}".removesuffix(": ")
        return found

    def graph(self, feeds: Mapping[str, Array]) -> Graph:
        """With each size that follows from the shapes of `feeds` written as a number."""
        return _Converter(self, feeds).graph()


def _real_array(tensor: Any) -> Array:
    return typed_array(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


def _is_real(value: Any) -> bool:
    return torch.is_tensor(value) and not value.is_complex()


class _Converter:
    def __init__(self, program: Program, feeds: Mapping[str, Array]) -> None:
        self._program, self._fx = program, program.exported.graph
        self._inputs = dict(zip(program.traced.inputs, input_nodes(program.exported), strict=True))
        self._sizes = self._solved(feeds)
        # The tensor that stands for each of the program's nodes. The others are spelled out in their readers.
        self._tensors: dict[Any, str] = {node: name for name, node in self._inputs.items()}
        self._types = {name: self._type(node.meta["val"]) for name, node in self._inputs.items()}
        self._taken = {*self._inputs, *program.traced.outputs}
        self._constants: dict[str, Array] = {}

    def graph(self) -> Graph:
        exported, outputs = self._program.exported, self._program.traced.outputs
        returned = zip(exported.graph_signature.output_specs, self._fx.output_node().args[0], strict=True)
        results = [
            node
            for spec, node in returned
            if spec.kind.name == "USER_OUTPUT" and type(spec.arg).__name__ == "TensorArgument"
        ]
        wishes = {node: name for name, node in reversed(list(zip(outputs, results, strict=True)))}
        nodes = []
        for node in self._fx.nodes:
            if node.name in self._program.weights:
                name, array = self._program.weights[node.name]
                self._constants[self._claim(node, name, TensorType.of(array))] = array
            elif node.op == "call_function" and node not in self._tensors and self._results(node):
                nodes.append(self._node(node, wishes))
        for name, node in zip(outputs, results, strict=True):
            if self._tensors.get(node) != name:
                nodes.append(self._copy(node, name))
        declared = {name: self._types[name] for name in (*self._inputs, *outputs)}
        whole = Graph(tuple(nodes), (), outputs, self._constants, self._types, {"": 22, DOMAIN: 1})
        return replace(
            part(whole, ancestors(whole, outputs), outputs), inputs=(*self._inputs,), declared=declared
        )

    def _solved(self, feeds: Mapping[str, Array]) -> dict[Any, Any]:
        """The value of each symbol in the inputs' shapes."""
        equations = [
            size.node.expr - length
            for name, node in self._inputs.items()
            for size, length in zip(node.meta["val"].shape, feeds[name].shape, strict=True)
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        ]
        solutions = sympy.solve(equations, dict=True) if equations else [{}]
        ranges = self._program.exported.range_constraints
        for sizes in solutions:
            # torch.export takes a range that starts at 2 to cover 1 as well.
            if all(max(size, 2) in ranges[symbol] for symbol, size in sizes.items() if symbol in ranges):
                return dict(sizes)
        shapes = ", ".join(f"{name} {list(feeds[name].shape)}" for name in self._inputs)
        raise InputError(f"The exported program does not take these shapes: {shapes}.")

    def _known(self, value: Any) -> Any:
        """None for a size or a number that depends on what the inputs hold."""
        if not isinstance(value, SYMBOLIC):
            return value
        result = value.node.expr.subs(self._sizes)
        return None if result.free_symbols else value.node.pytype(result)

    def _type(self, value: Any) -> TensorType:
        shape = tuple(map(self._known, value.shape))
        return TensorType(helper.np_dtype_to_tensor_dtype(numpy_type(value.dtype)), shape)

    def _claim(self, node: Any, wish: str, kind: TensorType, is_reserved: bool = False) -> str:
        name = self._tensors[node] = wish if is_reserved else unused_name(wish, self._taken)
        self._taken.add(name)
        self._types[name] = kind
        return name

    @staticmethod
    def _results(node: Any) -> dict[int, Any]:
        """By their places, the nodes that stand for its real tensors."""
        value = node.meta.get("val")
        if not isinstance(value, tuple | list):
            return {0: node} if _is_real(value) else {}
        items = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        return items if all(_is_real(value[place]) for place in items) else {}

    def _node(self, node: Any, wishes: Mapping[Any, str]) -> Node:
        value, results = node.meta["val"], self._results(node)
        values = list(value) if isinstance(value, tuple | list) else [value]
        call = Call(self._tensors, self._known, values[min(results)].dtype)
        text = call.text(node) + "[0]" * (len(values) == 1 and isinstance(value, tuple | list))
        kind, attributes = _kind(node, gives_indices=1 in results)
        if kind == "TopK":  # The judge needs its indices, whether or not the module does.
            results = {place: results.get(place, (node, place)) for place in range(len(values))}
        outputs = [""] * len(values)
        for place, item in results.items():
            wish = wishes.get(item) or (f"{node.name}_{place}" if len(results) > 1 else node.name)
            outputs[place] = self._claim(item, wish, self._type(values[place]), item in wishes)
        first = self._types[outputs[min(results)]]
        if not call.reads_sizes and (plain := self._plain(node, call.operands, outputs[0])):
            return plain
        if None in (first.shape or ()) and all(
            None not in (self._types[x].shape or ()) for x in call.operands
        ):
            kind, attributes = "Compress", {}
        attributes |= call.numbers | {CALL: text} | ({RESULT_TYPE: first.dtype} if "{dtype}" in text else {})
        made = Node(node.name, kind, tuple(call.operands), tuple(outputs), domain=DOMAIN, oracle=in_torch)
        # Its further operands would be taken for the lengths that the ONNX operator has there.
        if (kind == "Concat" and call.reads_sizes) or (shape_slots(made) and len(made.inputs) > 1):
            made = replace(made, op="Where" if kind in MOVES else "AveragePool")
        return made.with_attributes(**attributes)

    def _plain(self, node: Any, operands: list[str], result: str) -> Node | None:
        """The ONNX node that means the same, for the calls that `aten.py` writes back."""
        name, kind = str(node.target), self._types.get(result)
        if not kind or len(operands) != 1 or node.args[:1] != (*node.all_input_nodes[:1],):
            return None
        if not name.startswith("aten.") or not _is_real(node.args[0].meta["val"]):
            return None
        if name == "aten._to_copy.default":
            return Node(node.name, "Cast", (*operands,), (result,)).with_attributes(to=kind.dtype)
        given = map_arg(named_arguments(node), lambda each: self._known(each.meta["val"]))
        shapes = [self._types[each].shape or () for each in (*operands, result)]
        # ONNX gives a length of 0 another meaning.
        if not all(map(all, shapes)):
            return None
        match name:
            case "aten.view.default" | "aten._unsafe_view.default":
                op, lengths = "Reshape", [given["size"]]
            case "aten.expand.default":
                op, lengths = "Expand", [shapes[1]]
            case "aten.repeat.default" if len(shapes[0]) == len(shapes[1]):
                op, lengths = "Tile", [given["repeats"]]
            case "aten.slice.Tensor":
                bounds = given["start"] or 0, _LAST if given["end"] is None else given["end"]
                op, lengths = "Slice", [[each] for each in (*bounds, given["dim"], given["step"])]
            case _:
                return None
        for slot, values in enumerate(lengths, 1):
            array = np.array(values, np.int64)
            operands = [*operands, self._claim((node, -slot), f"{node.name}.{slot}", TensorType.of(array))]
            self._constants[operands[-1]] = array
        return Node(node.name, op, (*operands,), (result,))

    def _copy(self, source: Any, output: str) -> Node:
        """For an output that is an input, a weight or another output."""
        if not _is_real(source.meta["val"]):
            raise InputError(f"{output!r} holds complex numbers, which TensorRT has no type for.")
        self._types[output] = self._types[self._tensors[source]]
        name = unused_name(f"clone_{output}", {node.name for node in self._fx.nodes})
        made = Node(name, "Identity", (self._tensors[source],), (output,), domain=DOMAIN, oracle=in_torch)
        return made.with_attributes(**{CALL: "torch.ops.aten.clone.default({x0})"})


def _kind(node: Any, gives_indices: bool) -> tuple[str, dict[str, Any]]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target.__name__, {}
    return kind_of(node.target.overloadpacket.__name__, named_arguments(node), gives_indices)
