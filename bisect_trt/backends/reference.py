"""Runs an fp32 graph in onnxruntime, a stretch at a time, so that time and memory grow only with its size.

A node that onnxruntime has no code for runs in onnx's own evaluator, which is slow but complete.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime

from bisect_trt.backends.quantized import in_plain_arithmetic
from bisect_trt.errors import InputError, MachineError
from bisect_trt.graph.arrays import as_type, derived
from bisect_trt.graph.convert import with_written_outputs
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.export import to_skeleton
from bisect_trt.graph.model import Graph, Node, TensorType, all_nodes
from bisect_trt.graph.ops import QUANTIZERS, seeded
from bisect_trt.tensors.spec import Array, Tensors

# onnxruntime takes more than linear time to load a graph, and holds all of a run's outputs at once.
_STRETCH_NODES = 1000
_STRETCH_BYTES = 256 << 20
# Under this many elements, starting threads costs more than they save.
_THREADED_SIZE = 1 << 18
# This opset only let operators take bf16, and onnxruntime has not followed it for all of them.
_BF16_ONLY_OPSET = 22
# How onnxruntime says that the lack is its own. Any other error is the model's or its inputs'.
_LACK = re.compile(
    r"NOT_IMPLEMENTED|not a registered|under development|not supported|unsupported|must have the shape set",
    re.IGNORECASE,
)

_Runner = Callable[[Mapping[str, Any]], Tensors]


class ReferenceFailure(InputError):
    """onnxruntime cannot run the graph on these inputs."""


class Program:
    """Computes the `wanted` tensors of a graph. It can be run many times."""

    def __init__(self, graph: Graph, wanted: Collection[str]) -> None:
        self._graph, self.wanted = graph, set(wanted)
        nodes = ancestors(graph, wanted)
        ends, start, size = [], 0, 0
        for end, node in enumerate(nodes[:-1], 1):
            size += sum(4 * graph.type_of(name).size for name in node.writes if name in self.wanted)
            is_full = end - start >= _STRETCH_NODES or size >= _STRETCH_BYTES
            if (is_full and _can_pass(graph, node.writes)) or node.oracle or nodes[end].oracle:
                ends.append(end)
                start, size = end, 0
        self._stretches = _stretches(graph, nodes, ends, self.wanted) if nodes else []

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        return dict(self.stream(feeds))

    def stream(self, feeds: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """Each wanted tensor, in the order of the graph."""
        graph = self._graph
        live = {name: as_type(feeds[name], graph.types[name].numpy) for name in graph.inputs if name in feeds}
        yield from ((name, array) for name, array in live.items() if name in self.wanted)
        yield from _stream(self._stretches, live, self.wanted)


class _Stretch:
    """Some nodes in one session. If that fails they are halved, down to the one node at fault."""

    def __init__(self, graph: Graph, done: set[str]) -> None:
        # No later stretch reads the tensors in `done`.
        self._graph, self.done = graph, done
        self._runner: _Runner | None = None
        self._halves: list[_Stretch] = []

    def run(self, known: Mapping[str, Any]) -> Tensors:
        graph = self._graph
        if oracle := graph.nodes[0].oracle:
            return oracle(graph, known)
        if not self._halves:
            try:
                self._runner = self._runner or _in_onnxruntime(graph, known)
                return self._runner(known)
            except Exception as error:  # onnxruntime's errors share no narrower base
                if isinstance(error, MemoryError) or re.search("bad_alloc|Failed to allocate", str(error)):
                    raise MachineError("onnxruntime ran out of memory.") from None
                self._runner = None
                if len(graph.nodes) == 1:
                    return self._evaluate(known, error)
            self._halves = _stretches(graph, graph.nodes, [_middle(graph)], set(graph.outputs))
        return dict(_stream(self._halves, {name: known[name] for name in graph.inputs}, set(graph.outputs)))

    def _evaluate(self, known: Mapping[str, Any], refusal: Exception) -> Tensors:
        if _LACK.search(str(refusal)):
            try:
                self._runner = _in_evaluator(self._graph, known)
                return self._runner(known)
            except Exception:  # The evaluator is plain Python, and onnxruntime's words say more.
                self._runner = None
        # Drop the status code, and the C++ source lines and signatures.
        noise = r"^\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:cc|h):\d+ (?:[^()]*\(.*?\)(?: const)? )?"
        node, reason = self._graph.nodes[0], re.sub(noise, "", " ".join(str(refusal).split()))
        message = f"onnxruntime cannot run node {node.name!r} ({node.op}): {reason[:400]}"
        raise ReferenceFailure(message) from None


def _stretches(graph: Graph, nodes: Sequence[Node], ends: list[int], wanted: set[str]) -> list[_Stretch]:
    last_read = {name: index for index, node in enumerate(nodes) for name in node.reads}
    stretches = []
    for start, end in zip([0, *ends], [*ends, len(nodes)], strict=True):
        written = (name for node in nodes[start:end] for name in node.writes)
        outputs = [name for name in written if name in wanted or last_read.get(name, 0) >= end]
        stretch = part(graph, nodes[start:end], outputs)
        done = {name for name in (*stretch.inputs, *outputs) if last_read.get(name, 0) < end}
        stretches.append(_Stretch(stretch, done))
    return stretches


def _stream(stretches: list[_Stretch], live: Tensors, wanted: set[str]) -> Iterator[tuple[str, Array]]:
    for stretch in stretches:
        results = stretch.run(live)
        live = {name: value for name, value in (live | results).items() if name not in stretch.done}
        yield from ((name, value) for name, value in results.items() if name in wanted)


def _middle(graph: Graph) -> int:
    ends = range(1, len(graph.nodes))
    good = [end for end in ends if _can_pass(graph, graph.nodes[end - 1].writes)] or ends
    return good[len(good) // 2]


def _can_pass(graph: Graph, names: Sequence[str]) -> bool:
    """onnxruntime neither takes nor returns the types that numpy lacks, such as bf16, fp8 and int4."""
    return all(graph.types[name].numpy.isbuiltin != 2 for name in names if graph.dtype(name))


def _in_onnxruntime(graph: Graph, known: Mapping[str, Any]) -> _Runner:
    return _with_codes_as_floats(_with_weights_dequantized(graph), known)


def _with_weights_dequantized(graph: Graph) -> Graph:
    """Once for each weight, and not in every run."""
    constants, types, nodes = dict(graph.constants), dict(graph.types), list[Node]()
    for node in graph.nodes:
        if node.op not in QUANTIZERS or len(node.writes) > 1 or not all(n in constants for n in node.reads):
            nodes.append(node)
            continue
        data, (name,) = constants[node.inputs[0]], node.writes
        attributes = tuple(each.SerializeToString() for each in node.attributes.values())
        others = tuple((a.dtype, a.shape, a.tobytes()) for a in map(constants.__getitem__, node.reads[1:]))
        alone = replace(graph, nodes=(node,), inputs=node.reads, outputs=(name,), constants={})
        work = partial(_computed, alone, {read: constants[read] for read in node.reads})
        constants[name] = derived(data, (node.op, attributes, others), work)
        types[name] = TensorType.of(constants[name])
    if len(nodes) == len(graph.nodes):
        return graph
    return with_written_outputs(_with_only(replace(graph, constants=constants, types=types), nodes))


def _with_only(graph: Graph, nodes: list[Node]) -> Graph:
    needed = {*graph.outputs, *(name for node in nodes for name in node.reads)}
    return replace(
        graph, nodes=tuple(nodes), constants={n: a for n, a in graph.constants.items() if n in needed}
    )


def _computed(graph: Graph, operands: Tensors) -> Array:
    feeds = {name: as_type(array, graph.types[name].numpy) for name, array in operands.items()}
    return _with_codes_as_floats(graph, feeds)(feeds)[graph.outputs[0]]


def _with_codes_as_floats(graph: Graph, known: Mapping[str, Any]) -> _Runner:
    if (plain := in_plain_arithmetic(graph)) is graph:
        return _in_a_session(graph, known)

    def converted(tensors: Mapping[str, Any], names: Sequence[str], to: Graph) -> Tensors:
        changed = (name for name in names if plain.dtype(name) != graph.dtype(name))
        return {**tensors, **{name: as_type(tensors[name], to.types[name].numpy) for name in changed}}

    run = _in_a_session(plain, converted(known, graph.inputs, plain))
    return lambda known: converted(run(converted(known, graph.inputs, plain)), graph.outputs, graph)


def _in_a_session(graph: Graph, known: Mapping[str, Any]) -> _Runner:
    graph = replace(graph, nodes=tuple(_with_pads(graph, node) for node in graph.nodes))
    if any(map(_is_mispooled, graph.nodes)) or not _can_pass(graph, (*graph.inputs, *graph.outputs)):
        raise NotImplementedError("its types or attributes are not supported.")
    model, weights = _open_model(replace(graph, opsets=_oldest_opsets(graph)), known)
    if not _can_pass(graph, list(weights)):
        raise NotImplementedError("the type of its weights is not supported.")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    sizes = (graph.type_of(name).size for node in graph.nodes for name in (*node.reads, *node.writes))
    options.intra_op_num_threads = 0 if max(sizes, default=0) >= _THREADED_SIZE else 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )
    return _runner(graph, session, weights)


def _in_evaluator(graph: Graph, known: Mapping[str, Any]) -> _Runner:
    from onnx.reference import ReferenceEvaluator

    model, weights = _open_model(graph, known)
    run = np.errstate(all="ignore")(_runner(graph, ReferenceEvaluator(model), weights))
    # The evaluator lets numpy promote types, and returns scalars bare.
    return lambda known: {
        name: np.asarray(value, graph.types[name].numpy) if graph.dtype(name) else value
        for name, value in run(known).items()
    }


def _runner(graph: Graph, session: Any, weights: Tensors) -> _Runner:
    def run(known: Mapping[str, Any]) -> Tensors:
        feeds = {name: known[name] for name in graph.inputs} | weights
        return dict(zip(graph.outputs, session.run(None, feeds), strict=True))

    return run


def _open_model(graph: Graph, known: Mapping[str, Any]) -> tuple[onnx.ModelProto, Tensors]:
    """Shapes are left open, so that a value with an unforeseen shape is no error."""
    bodies = (body for node in all_nodes(graph.nodes) for body in node.bodies.values())
    types = {name: graph.type_of(name) for body in bodies for name in (*body.inputs, *body.outputs)}
    # A loop's counter and condition have to keep theirs, which hold one element.
    types |= {
        n: replace(k, shape=(None,) * len(k.shape)) for n, k in types.items() if k.shape and k.shape != (1,)
    }
    types |= {name: graph.types[name] for name in graph.constants}
    for name in graph.inputs:
        is_array = isinstance(known[name], np.ndarray)
        types[name] = TensorType(TensorType.of(known[name]).dtype) if is_array else graph.types[name]
    # Fed as inputs, weights are read where they lie. Initializers would be copied by every session.
    skeleton, weights = to_skeleton(replace(graph, nodes=tuple(map(seeded, graph.nodes)), types=types))
    return skeleton, {name: _in_type(graph.constants[name], types[name].numpy) for name in weights}


def _in_type(array: Array, dtype: np.dtype[Any]) -> Array:
    return array if array.dtype == dtype else derived(array, dtype, lambda: as_type(array, dtype))


def _oldest_opsets(graph: Graph) -> Mapping[str, int]:
    """onnxruntime lags behind onnx, so claim no newer opset than these operators need."""
    opset = graph.opsets[""]
    if opset < _BF16_ONLY_OPSET:
        return graph.opsets
    ops = {node.op for node in all_nodes(graph.nodes) if not node.domain}
    versions = (onnx.defs.get_schema(op, opset).since_version for op in ops if onnx.defs.has(op, opset))
    needed = max(versions, default=0)
    return {**graph.opsets, "": needed if needed > _BF16_ONLY_OPSET else _BF16_ONLY_OPSET - 1}


def _with_pads(graph: Graph, node: Node) -> Node:
    """A dilated pool with its padding spelled out, since older evaluators get that wrong too."""
    mode = node.op.endswith("Pool") and node.attribute("auto_pad")
    if mode not in (b"SAME_UPPER", b"SAME_LOWER") or not _is_mispooled(node):
        return node
    lengths = [n for n in (graph.type_of(node.inputs[0]).shape or ())[2:] if isinstance(n, int)]
    kernel = np.array(node.attribute("kernel_shape"))
    strides = np.array(node.attribute("strides", [1] * len(kernel)))
    if len(lengths) != len(kernel):
        return node
    reach = (kernel - 1) * node.attribute("dilations") + 1
    total = np.maximum((np.array(lengths) - 1) // strides * strides + reach - lengths, 0)
    before = (total + (mode == b"SAME_LOWER")) // 2
    # onnxruntime refuses a pad that is not smaller than the undilated kernel.
    if (total - total // 2 >= kernel).any():
        return node
    return node.with_attributes(
        auto_pad="NOTSET", ceil_mode=0, pads=[*before.tolist(), *(total - before).tolist()]
    )


def _is_mispooled(node: Node) -> bool:
    """onnxruntime forgets a pool's dilations where it works out the padding itself."""
    if not node.op.endswith("Pool") or max(node.attribute("dilations", [1]), default=1) == 1:
        return False
    counts_overhang = node.attribute("ceil_mode") and node.attribute("count_include_pad")
    return bool(counts_overhang or node.attribute("auto_pad", b"").startswith(b"SAME"))
