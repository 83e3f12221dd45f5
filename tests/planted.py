"""Backends with a fault planted in the emulator, and graphs to plant them in."""

import json
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from bisect_trt import BuildError
from bisect_trt.backends.emulator import run_emulated
from bisect_trt.graph.cut import ancestors, downstream, part
from bisect_trt.graph.load import load_model
from bisect_trt.graph.model import BFLOAT16, Node

CASES = Path(__file__).parents[1] / "fixtures" / "cases"


def case(name):
    """A fixture's model, inputs and case.json."""
    folder = CASES / name
    return folder / "graph.onnx", folder / "inputs.json", json.loads((folder / "case.json").read_text())


def run_spoiled(graph, feeds, nodes, change):
    """The emulator's outputs, with `change` applied to the first result of each of `nodes`."""
    for node in nodes:
        tensor = node.writes[0]
        right = run_emulated(part(graph, ancestors(graph, [tensor]), [tensor]), feeds, False)[tensor]
        wrong = np.asarray(change(right)).astype(right.dtype)
        stand_in = Node(f"{node.name} spoiled", "Identity", (f"{tensor} spoiled",), (tensor,))
        rewritten = [
            new
            for old in graph.nodes
            for new in (
                [old.writing({tensor: f"{tensor} right"}), stand_in] if old.name == node.name else [old]
            )
        ]
        kind = graph.types[tensor]
        graph = replace(
            graph,
            nodes=tuple(rewritten),
            constants={**graph.constants, f"{tensor} spoiled": wrong},
            types={**graph.types, f"{tensor} spoiled": kind, f"{tensor} right": kind},
        )
    return run_emulated(graph, feeds, False)


def is_marked(graph, node):
    """Whether the node's result is an output, as it is or through a boundary Cast."""
    tensor = node.writes[0]
    casts = (cast.writes[0] for cast in graph.consumers.get(tensor, ()) if cast.op == "Cast")
    return any(name in graph.outputs for name in (tensor, *casts))


class Planted:
    """Spoils `node` while every node of `needs` is in the graph too."""

    def __init__(self, node, needs=(), change=lambda array: array * -2 + 7, marking_hides=False):
        self.node, self.needs, self.change, self.marking_hides = node, needs, change, marking_hides

    def victims(self, graph):
        if not graph.position.keys() >= {self.node, *self.needs}:
            return []
        node = graph.node(self.node)
        return [] if self.marking_hides and is_marked(graph, node) else [node]

    def strike(self, graph, feeds, victims):
        return run_spoiled(graph, feeds, victims, self.change)

    def run(self, model, feeds):
        graph = load_model(model).fitted(feeds)
        victims = self.victims(graph)
        return self.strike(graph, feeds, victims) if victims else run_emulated(graph, feeds, False)


class ZeroSlices(Planted):
    """Reported of TensorRT 10.14: in bf16, Slices give 0, but only with a Concat somewhere after them."""

    def __init__(self, marking_hides=False):
        super().__init__(None, change=np.zeros_like, marking_hides=marking_hides)

    def victims(self, graph):
        def feeds_concat(node):
            after = downstream(graph, node.writes)
            return any(other.op == "Concat" and after.intersection(other.reads) for other in graph.nodes)

        return [
            node
            for node in graph.nodes
            if node.op == "Slice"
            and "slice_tile_num" in node.name
            and graph.dtype(node.writes[0]) == BFLOAT16
            if feeds_concat(node) and not (self.marking_hides and is_marked(graph, node))
        ]


class Crashes(Planted):
    def strike(self, graph, feeds, victims):
        os.kill(os.getpid(), signal.SIGTERM)


class Hangs(Planted):
    def strike(self, graph, feeds, victims):
        time.sleep(3600)


class FailsToBuild(Planted):
    """Most small graphs fail too, for another reason, which a careless search would slide to."""

    def run(self, model, feeds):
        graph = load_model(model).fitted(feeds)
        if self.victims(graph):
            raise BuildError(
                f"Error 10: no tactic for {self.node} at {hex(id(graph))} in {len(graph.nodes)} nodes"
            )
        if len(graph.nodes) < 8:
            raise BuildError(f"Error 4: no tactic for {graph.nodes[0].name} at {hex(id(graph))} in 3 nodes")
        return run_emulated(graph, feeds, False)


class GraphBuilder:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants, self.feeds = [], [], {}

    def input(self, name, array):
        self.feeds[name] = array
        return name

    def constant(self, values, dtype=np.float32):
        self.constants.append(
            numpy_helper.from_array(np.asarray(values, dtype), f"const_{len(self.constants)}")
        )
        return self.constants[-1].name

    def weight(self, *shape):
        return self.constant(self.random.standard_normal(shape) / np.sqrt(shape[0]))

    def add(self, name, op, *operands, **attributes):
        self.nodes.append(helper.make_node(op, operands, [f"{name}:0"], name, **attributes))
        return f"{name}:0"

    def dense(self, scope, tensor, width, new_width):
        tensor = self.add(f"{scope}/MatMul", "MatMul", tensor, self.weight(width, new_width))
        tensor = self.add(f"{scope}/BiasAdd", "Add", tensor, self.weight(new_width))
        return self.add(f"{scope}/Tanh", "Tanh", tensor)

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feeds.items()
        ]
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "planted", inputs, results, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8), self.feeds


def recommender(distance=3, influence=0.05):
    """About 400 nodes. Two Slices give 23 and 34, `distance` nodes before a Concat."""
    build, batch, width = GraphBuilder(), 4, 8
    features = []
    for field in range(40):
        scope = f"field_{field}"
        ids = build.input(f"{scope}/ids:0", build.random.integers(0, 50, (batch, 3)))
        tensor = build.add(
            f"{scope}/lookup", "Gather", build.constant(build.random.standard_normal((50, width))), ids
        )
        tensor = build.add(f"{scope}/pool", "ReduceMean", tensor, build.constant([1], np.int64), keepdims=0)
        features.append(
            build.dense(f"{scope}/b", build.dense(f"{scope}/a", tensor, width, width), width, width)
        )
    counts = build.input("tile_counts:0", np.tile(np.float32([23, 34, 5]), (batch, 1)))
    for column, scope in enumerate(("user", "item")):
        bounds = (build.constant([value], np.int64) for value in (column, column + 1, 1))
        tensor = build.add(f"{scope}/slice_tile_num", "Slice", counts, *bounds)
        tensor = build.add(f"{scope}/scale", "Mul", tensor, build.constant(influence))
        for step in range(distance - 1):
            tensor = build.add(f"{scope}/step_{step}", ("Abs", "Neg", "Neg", "Relu")[step % 4], tensor)
        features.append(tensor)
    tensor = build.add("interaction/concat", "Concat", *features, axis=1)
    tensor = build.dense("tower/in", tensor, 40 * width + 2, 32)
    for layer in range(12):
        tensor = build.add(
            f"tower/{layer}/residual", "Add", tensor, build.dense(f"tower/{layer}", tensor, 32, 32)
        )
    return build.model(build.add("scores", "MatMul", tensor, build.weight(32, 16)))


def chain(length, width=8):
    """Nodes n0, n1 and so on. They round little, so a fault anywhere reaches the output."""
    build = GraphBuilder()
    tensor = build.input("x", build.random.integers(1, 9, (2, width)).astype(np.float32))
    one = build.constant(1)
    for index in range(length):
        op = ("Add", "Neg", "Identity", "Add", "Neg")[index % 5]
        tensor = build.add(f"n{index}", op, tensor, *[one] * (op == "Add"))
    return build.model(tensor)


def deployed(name):
    folder = CASES.parent / "deployed" / name
    return folder / "graph.onnx", folder / "inputs.npz", json.loads((folder / "case.json").read_text())


def blocks(count, width=8):
    """Residual blocks, each with a Transpose behind its first product. Names say nothing of the place."""
    build = GraphBuilder()
    names = iter(f"op{number}" for number in build.random.permutation(10 * count))
    tensor = build.input("x", build.random.standard_normal((width, width)).astype(np.float32))
    for _ in range(count):
        inner = build.add(next(names), "LayerNormalization", tensor, build.constant(np.ones(width)))
        inner = build.add(next(names), "MatMul", inner, build.weight(width, width))
        inner = build.add(next(names), "Transpose", inner)
        inner = build.add(next(names), "Clip", inner, build.constant(-1))
        inner = build.add(next(names), "MatMul", inner, build.weight(width, width))
        inner = build.add(next(names), "Mul", inner, build.constant(0.25))
        tensor = build.add(next(names), "Add", tensor, inner)
    return build.model(tensor)


class BadFusion(Planted):
    """Each MatMul that feeds a Transpose is wrong, unless its result is marked."""

    def __init__(self):
        super().__init__(None)

    def victims(self, graph):
        transposed = {node.inputs[0] for node in graph.nodes if node.op == "Transpose"}
        fused = (node for node in graph.nodes if node.op == "MatMul" and node.writes[0] in transposed)
        return [node for node in fused if not is_marked(graph, node)]

    def strike(self, graph, feeds, victims):
        """In one run, however many there are."""
        nodes = []
        for node in graph.nodes:
            right = f"{node.writes[0]} right"
            wrong = Node(f"{node.name} spoiled", "Neg", (right,), node.outputs)
            nodes += [node.writing({node.writes[0]: right}), wrong] if node in victims else [node]
        types = {
            **graph.types,
            **{f"{node.writes[0]} right": graph.types[node.writes[0]] for node in victims},
        }
        return run_emulated(replace(graph, nodes=tuple(nodes), types=types), feeds, False)
