"""Opens the user's model, and fits it to one sample of inputs."""

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import Error as ProtobufError
from google.protobuf.message import Message

from bisect_trt.errors import InputError
from bisect_trt.graph.convert import all_graphs, tensor_type, to_graph, with_written_outputs
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.from_torch import module_paths
from bisect_trt.graph.infer import infer_types
from bisect_trt.graph.model import Graph, TensorType
from bisect_trt.graph.ops import MOVES
from bisect_trt.graph.weights import WeightReader
from bisect_trt.tensors.dtypes import DType
from bisect_trt.tensors.refusal import refused_as
from bisect_trt.tensors.spec import Array, InputSpec

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto
_UNHELD: dict[int, str] = {
    onnx.TensorProto.STRING: "strings",
    **dict.fromkeys((onnx.TensorProto.COMPLEX64, onnx.TensorProto.COMPLEX128), "complex numbers"),
}


@dataclass(frozen=True)
class Model:
    name: str
    graph: Graph
    specs: tuple[InputSpec, ...]
    # The torch module that each node came from, where the exporter recorded it.
    modules: Mapping[str, str]
    # What the author says of the model, for `fixed.MergeFrom(header)`. It has no nodes and no tensors.
    header: onnx.ModelProto
    path: Path | None = None

    @property
    def output_dtypes(self) -> dict[str, DType]:
        """Of the outputs whose type the model declares."""
        declared, known = self.graph.declared, onnx.helper.get_all_tensor_dtypes()
        return {name: declared[name].numpy for name in self.graph.outputs if declared[name].dtype in known}

    def fitted(self, feeds: Mapping[str, Array]) -> Graph:
        """The graph with the shapes of `feeds`, and the type of every tensor worked out."""
        graph = self.graph
        inputs = tuple(spec.name for spec in self.specs if spec.name in feeds)
        constants = {name: array for name, array in graph.constants.items() if name not in feeds}
        types = {
            **graph.types,
            **{name: replace(graph.types[name], shape=feeds[name].shape) for name in inputs},
        }
        graph = infer_types(replace(graph, inputs=inputs, constants=constants, types=types))
        _refuse_unheld_types({name: graph.type_of(name) for name in (*graph.constants, *graph.producer)})
        return graph


def load_model(source: ModelSource) -> Model:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    proto = _read(source, path)
    whole = with_written_outputs(to_graph(proto, WeightReader(path)))
    declared = {info.name: tensor_type(info.type) for info in (*proto.graph.output, *proto.graph.input)}
    for name, kind in declared.items():
        if kind.container:
            raise InputError(f"{name!r} is not a tensor. TensorRT takes and returns tensors only.")
    _refuse_unheld_types(declared)
    # Engines drop what no output needs, so a fault there is of no concern to anyone.
    live = part(whole, ancestors(whole, whole.outputs), whole.outputs)
    if not live.nodes:
        raise InputError("The model has no node that an output depends on.")
    graph = replace(live, inputs=whole.inputs, declared=declared)
    names = [info.name for info in proto.graph.input if info.name in (*graph.inputs, *graph.constants)]
    specs = tuple(_spec(graph, name, declared[name]) for name in names)
    return Model(path.stem if path else "model", graph, specs, module_paths(proto), _header(proto), path)


def _header(proto: onnx.ModelProto) -> onnx.ModelProto:
    def given(message: Message, *names: str) -> dict[str, Any]:
        # protobuf hands over text that is not UTF-8 as bytes, and refuses to take it back.
        values = {name: getattr(message, name) for name in (*names, "doc_string", "metadata_props")}
        return {name: value for name, value in values.items() if value and not isinstance(value, bytes)}

    graph = onnx.GraphProto(**given(proto.graph, "name"))
    return onnx.ModelProto(graph=graph, **given(proto, "domain", "model_version"))


def _read(source: ModelSource, path: Path | None) -> onnx.ModelProto:
    label = str(path or "The model")
    try:
        if path:
            proto = _read_file(path)
        elif isinstance(source, bytes):
            proto = onnx.load_from_string(source)
        elif isinstance(source, onnx.ModelProto):
            proto = source
        elif any(kind.__module__ == "onnx_graphsurgeon.ir.graph" for kind in type(source).__mro__):
            with refused_as("onnx-graphsurgeon cannot export the graph"):
                proto = import_module("onnx_graphsurgeon").export_onnx(source)
        else:
            raise InputError(
                f"Expected a path, an onnx.ModelProto or a torch module, not {type(source).__name__}."
            )
    except OSError as error:
        raise InputError(f"Cannot read {label}: {error.strerror}.") from None
    except ProtobufError:
        raise InputError(f"{label} is not an ONNX model, or it is cut short.") from None
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{label} is not an ONNX model, or it is cut short: it has no outputs or no opset.")
    proto = _inlined(proto)
    # protobuf hands over such a name as bytes, and refuses to take it back.
    if any(isinstance(name, bytes) for name in _names(proto)):
        raise InputError(f"{label} is damaged: it holds a name that is not UTF-8.")
    return proto


def _read_file(path: Path) -> onnx.ModelProto:
    data = path.read_bytes()
    form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"
    if form == "protobuf":
        return onnx.load_from_string(data)
    with refused_as(f"{path} is not an ONNX model in {form} form"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # onnx calls its text format experimental.
        return onnx.load_from_string(data, form)


def _names(proto: onnx.ModelProto) -> Iterator[object]:
    yield from (entry.domain for entry in proto.opset_import)
    for graph in all_graphs(proto.graph):
        for info in (*graph.input, *graph.output, *graph.value_info):
            yield from (info.name, *(axis.dim_param for axis in info.type.tensor_type.shape.dim))
        yield from (weight.name for weight in graph.initializer)
        for node in graph.node:
            yield from (node.name, node.op_type, node.domain, *node.output)
            yield from (attribute.name for attribute in node.attribute)


def _inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    if not proto.functions:
        return proto
    try:
        return onnx.inliner.inline_local_functions(proto, convert_version=True)
    except (RuntimeError, ValueError, ProtobufError, onnx.checker.ValidationError) as error:
        raise InputError(f"Cannot inline the model's local functions: {error}") from None


def _refuse_unheld_types(types: Mapping[str, TensorType]) -> None:
    for name, kind in types.items():
        if kind.dtype in _UNHELD:
            raise InputError(f"{name!r} holds {_UNHELD[kind.dtype]}, which TensorRT has no type for.")


def _spec(graph: Graph, name: str, kind: TensorType) -> InputSpec:
    if kind.dtype not in onnx.helper.get_all_tensor_dtypes():
        raise InputError(f"The model does not give the type of its input {name!r}.")
    return InputSpec(name, kind.numpy, kind.shape, name in graph.constants, _index_limit(graph, name))


def _index_limit(graph: Graph, name: str) -> int | None:
    """The fewest rows in any table that this input is looked up in."""
    limits, pending = [], [name]
    for tensor in pending:
        for node in graph.consumers.get(tensor, ()):
            if node.op == "Gather" and node.inputs[1] == tensor:
                shape, axis = graph.type_of(node.inputs[0]).shape or (), node.attribute("axis", 0)
                if -len(shape) <= axis < len(shape) and isinstance(rows := shape[axis], int):
                    limits.append(rows)
            elif (node.op in MOVES or node.op == "Cast") and node.inputs[0] == tensor:
                pending += node.writes
    return min(limits, default=None)
