"""What rounding alone does to a graph: fp32 arithmetic, with each result rounded to the type it is held in.

onnxruntime's own fp16 mode is no use for this, as it computes in fp32 and skips the rounding.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime

from bisect_trt.backends.protocol import Failure, Run
from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.errors import BuildError
from bisect_trt.graph.additions import Additions
from bisect_trt.graph.arrays import as_type, derived, stored
from bisect_trt.graph.cast import widen, with_boundary_casts
from bisect_trt.graph.load import load_model
from bisect_trt.graph.model import FLOAT, LOW_TYPES, Body, Graph, Node, all_nodes
from bisect_trt.graph.ops import MOVES, PRODUCTS
from bisect_trt.graph.retype import cast_node, mixed_types
from bisect_trt.parallel import checkpoint
from bisect_trt.tensors.spec import Array, Tensors

# The relative size of the random noise to put on a node's operand in a given slot. Often 0.
Noise = Callable[[Node, int], float]


class Emulator:
    """A backend that rounds after every node. It has none of TensorRT's fusions, and none of its faults."""

    version = f"onnxruntime {onnxruntime.__version__}"

    def __init__(self, tf32: bool = False) -> None:
        self.tf32 = tf32

    def run(self, model: onnx.ModelProto, feeds: Tensors) -> Tensors:
        graph = load_model(model).fitted(feeds)
        if refusal := mixed_types(graph):
            raise BuildError(refusal)
        try:
            return run_emulated(graph, feeds, self.tf32)
        except ReferenceFailure as error:
            raise BuildError(str(error)) from None


def run_emulated(graph: Graph, feeds: Tensors, tf32: bool) -> Tensors:
    """The graph's outputs in the graph's own types, as an engine would return them."""
    return emulating(graph, tf32)(feeds)


def emulating(graph: Graph, tf32: bool) -> Callable[[Tensors], Tensors]:
    """`run_emulated`, for many sets of inputs."""
    program = Program(emulate(graph, tf32), graph.outputs)
    low = {name: graph.types[name].numpy for name in graph.outputs if graph.dtype(name) in LOW_TYPES}
    return lambda feeds: {
        name: as_type(array, low[name]) if name in low else array
        for name, array in program.run(feeds).items()
    }


def run_each_emulated(emulation: Callable[[Tensors], Tensors], feeds: Iterable[Tensors]) -> list[Run]:
    runs: list[Run] = []
    for inputs in feeds:
        # A run that was stopped still needs single emulations, to write down what it found.
        if runs:
            checkpoint()
        try:
            runs.append(Run(emulation(inputs)))
        except ReferenceFailure as error:
            runs.append(Run(failure=Failure("crash", str(error))))
    return runs


def emulate(graph: Graph, tf32: bool, noise: Noise | None = None) -> Graph:
    """An fp32 graph that rounds as `graph` would. Its tensors have the same names."""
    typed = with_boundary_casts(replace(graph, declared={}, originals={}), outputs=())
    wide = widen(typed)
    held = {
        name: derived(array, ("rounded", dtype), partial(_as_stored, array, dtype))
        for name, array in wide.constants.items()
        if typed.dtype(name) in LOW_TYPES and array.dtype != (dtype := typed.types[name].numpy)
    }
    emulation = _Emulation(typed, replace(wide, constants={**wide.constants, **held}), tf32, noise)
    return emulation.additions.graph_of(emulation.convert(wide.nodes))


def _as_stored(constant: Array, dtype: np.dtype[Any]) -> Array:
    return stored(constant, dtype).astype(np.float32)


class _Emulation:
    def __init__(self, typed: Graph, wide: Graph, tf32: bool, noise: Noise | None) -> None:
        self._typed, self._tf32, self._noise = typed, tf32, noise
        self._typed_nodes = {node.name: node for node in all_nodes(typed.nodes)}
        self._node_names = {node.name for node in all_nodes(wide.nodes)}
        self._wide, self.additions = wide, Additions(wide, "emulated")

    def convert(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        done: list[Node] = []
        perturbed: dict[tuple[str, float], str] = {}
        for node in nodes:
            node = node.with_bodies(lambda body: Body(self.convert(body.nodes), body.inputs, body.outputs))
            operands = list(node.inputs)
            for slot, name in enumerate(node.inputs if node.name in self._typed_nodes else ()):
                original = self._typed_nodes[node.name]
                if self._noise and (size := self._noise(original, slot)):
                    if (name, size) not in perturbed:
                        perturbed[name, size] = self._perturb(name, size, done)
                    operands[slot] = perturbed[name, size]
                if self._tf32 and node.op in PRODUCTS and slot < 2 and self._typed.dtype(name) == FLOAT:
                    operands[slot] = self._round_to_tf32(operands[slot], done)
            if tuple(operands) != node.inputs:
                node = replace(node, inputs=tuple(operands))
            done += self._rounding(node)
        return tuple(done)

    def _rounding(self, node: Node) -> Iterator[Node]:
        is_exact = node.op in MOVES or node.op == "BitCast" or node.bodies
        if is_exact or not any(self._typed.dtype(name) in LOW_TYPES for name in node.writes):
            yield node
            return
        # Even results that need no rounding, such as TopK's indices, so that all keep their order.
        new_name = self.additions.new_name
        unrounded = {name: new_name(like=name) for name in node.writes}
        yield node.writing(unrounded)
        for name, source in unrounded.items():
            if (dtype := self._typed.dtype(name)) in LOW_TYPES:
                source = new_name(like=name, dtype=dtype)
                yield cast_node(unrounded[name], source, dtype, self._node_names)
            yield cast_node(source, name, self._wide.dtype(name), self._node_names)

    def _perturb(self, name: str, size: float, done: list[Node]) -> str:
        add = partial(self.additions.append, done, like=name)
        return add("Mul", name, add("RandomUniformLike", name, low=1 - size, high=1 + size))

    def _round_to_tf32(self, name: str, done: list[Node]) -> str:
        add = partial(self.additions.append, done, like=name)
        # Veltkamp's splitting keeps the top 11 bits, and unlike fp16 it keeps the range.
        scaled = add("Mul", name, self.additions.constant(2**13 + 1))
        return add("Sub", scaled, add("Sub", scaled, name))
