"""Runs an fp32 graph in onnxruntime, a stretch at a time, so that time and memory grow only with its size."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime

from bisect_trt.errors import InputError, MachineError
from bisect_trt.graph.arrays import as_type, derived
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.export import to_skeleton
from bisect_trt.graph.model import Graph, Node, TensorType, all_nodes
from bisect_trt.tensors.spec import Array, Tensors

# onnxruntime takes more than linear time to load a graph, and holds all of a run's outputs at once.
_STRETCH_NODES = 1000
_STRETCH_BYTES = 256 << 20
# Under this many elements, starting threads costs more than they save.
_THREADED_SIZE = 1 << 18


class ReferenceFailure(InputError):
    """onnxruntime cannot run the graph on these inputs."""


class Program:
    """Computes the `wanted` tensors of a graph. It can be run many times."""

    def __init__(self, graph: Graph, wanted: Collection[str]) -> None:
        self._graph, self._wanted = graph, set(wanted)
        nodes = ancestors(graph, wanted)
        last_read = {name: index for index, node in enumerate(nodes) for name in node.reads}
        self._stretches: list[tuple[Graph, set[str]]] = []
        start = size = 0
        for end, node in enumerate(nodes, 1):
            size += sum(4 * graph.type_of(name).size for name in node.writes if name in self._wanted)
            if end - start >= _STRETCH_NODES or size >= _STRETCH_BYTES or end == len(nodes):
                written = (name for node in nodes[start:end] for name in node.writes)
                outputs = [name for name in written if name in self._wanted or last_read.get(name, 0) >= end]
                stretch = part(graph, nodes[start:end], outputs)
                done = {name for name in (*stretch.inputs, *outputs) if last_read.get(name, 0) < end}
                self._stretches.append((stretch, done))
                start, size = end, 0
        self._sessions: dict[int, _Session] = {}

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        return dict(self.stream(feeds))

    def stream(self, feeds: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """Each wanted tensor, in the order of the graph."""
        graph = self._graph
        live = {name: as_type(feeds[name], graph.types[name].numpy) for name in graph.inputs if name in feeds}
        yield from ((name, array) for name, array in live.items() if name in self._wanted)
        for index, (stretch, done) in enumerate(self._stretches):
            try:
                if index not in self._sessions:
                    self._sessions[index] = _Session(stretch, live)
                results = self._sessions[index].run(live)
            except MemoryError:
                raise MachineError("onnxruntime ran out of memory.") from None
            except Exception as error:  # onnxruntime's errors share no narrower base
                raise _failure(stretch, live, error) from None
            live = {name: value for name, value in (live | results).items() if name not in done}
            yield from ((name, value) for name, value in results.items() if name in self._wanted)


class _Session:
    def __init__(self, graph: Graph, known: Mapping[str, Any]) -> None:
        # Shapes are left open, so that a value with an unforeseen shape is no error.
        types = {name: graph.types[name] for name in graph.constants}
        for name in graph.inputs:
            is_array = isinstance(known[name], np.ndarray)
            types[name] = TensorType(TensorType.of(known[name]).dtype) if is_array else graph.types[name]
        for name in graph.outputs:
            types[name] = TensorType()
        skeleton, weights = to_skeleton(replace(graph, types={**_body_types(graph), **types}))
        # Fed as inputs, weights are read where they lie. Initializers would be copied by every session.
        self._weights = {name: _in_type(graph.constants[name], graph.types[name].numpy) for name in weights}
        self._graph = graph
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        sizes = (graph.type_of(name).size for node in graph.nodes for name in (*node.reads, *node.writes))
        options.intra_op_num_threads = 0 if max(sizes, default=0) >= _THREADED_SIZE else 1
        self._session = onnxruntime.InferenceSession(
            skeleton.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )

    def run(self, known: Mapping[str, Any]) -> Tensors:
        feeds = {name: known[name] for name in self._graph.inputs} | self._weights
        return dict(zip(self._graph.outputs, self._session.run(None, feeds), strict=True))


def _body_types(graph: Graph) -> dict[str, TensorType]:
    bodies = (body for node in all_nodes(graph.nodes) for body in node.bodies.values())
    return {name: graph.type_of(name) for body in bodies for name in (*body.inputs, *body.outputs)}


def _in_type(array: Array, dtype: np.dtype[Any]) -> Array:
    return array if array.dtype == dtype else derived(array, dtype, lambda: as_type(array, dtype))


def _failure(graph: Graph, known: Mapping[str, Any], error: Exception) -> Exception:
    """Find the node at fault by halving, since onnxruntime often names none."""
    if "bad_alloc" in str(error) or "Failed to allocate memory" in str(error):
        return MachineError("onnxruntime ran out of memory.")

    def runs(nodes: tuple[Node, ...]) -> bool:
        try:
            _Session(part(graph, nodes, nodes[-1].writes), known).run(known)
        except Exception:
            return False
        return True

    good, bad = 0, len(graph.nodes)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if runs(graph.nodes[:middle]) else (good, middle)
    node = graph.nodes[bad - 1]
    reason = " ".join(str(error).split())
    # Drop the status code, and the C++ source lines and signatures.
    reason = re.sub(
        r"^\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:cc|h):\d+ (?:[^()]*\(.*?\)(?: const)? )?", "", reason
    )
    return ReferenceFailure(f"onnxruntime cannot run node {node.name!r} ({node.op}): {reason[:400]}")
