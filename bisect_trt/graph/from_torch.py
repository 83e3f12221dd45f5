"""From a torch module to an ONNX model, and from the model's nodes back to the module's parts."""

import re

import onnx

from bisect_trt.graph.convert import all_graphs
from bisect_trt.graph.tracing import Traced, explained, require, silenced

# The first opset in which a bf16 Conv, pool, Sin or Cos is legal.
_OPSET = 22
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_FLOAT, _BFLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16
# The last module in "['', 'encoder', 'encoder.fc1', 'linear']". The item after it is the operation.
_INNERMOST_MODULE = re.compile(r"'([^']+)', '[^']*'\]$")
_COUNTER = re.compile(r"_\d+$")


def to_onnx(traced: Traced) -> onnx.ModelProto:
    """A graph in the module's own types."""
    import torch

    require("onnxscript")
    with silenced(), explained(f"Could not export {traced.name} to ONNX"), torch.no_grad():
        exported = torch.onnx.export(
            traced.program, dynamo=True, opset_version=_OPSET, output_names=traced.outputs, verbose=False
        )
        model: onnx.ModelProto = exported.model_proto
    _drop_source_details(model)
    for graph in all_graphs(model.graph):
        _narrow_folded_weights(graph)
    return model


def module_paths(model: onnx.ModelProto) -> dict[str, str]:
    """The path of the torch module, such as `encoder.layers.0.fc1`, that each node came from, by node name.

    Nodes of the root module are left out, and so is every node of a model that torch did not export.
    """
    paths: dict[str, str] = {}
    seen: set[str] = set()
    weight_owners = {weight.name.rpartition(".")[0] for weight in model.graph.initializer}
    for graph in all_graphs(model.graph):
        for node in graph.node:
            if innermost := _INNERMOST_MODULE.search(_exported_scopes(node)):
                paths[node.name] = innermost[1]
            elif path := _path_in_name(node):
                # The TorchScript exporter calls the second use of `relu` `relu_1`.
                first_use = _COUNTER.sub("", path)
                paths[node.name] = first_use if first_use in seen and path not in weight_owners else path
                seen.add(path)
    return paths


def _exported_scopes(node: onnx.NodeProto) -> str:
    return next((entry.value for entry in node.metadata_props if entry.key == _SCOPES_KEY), "")


def _path_in_name(node: onnx.NodeProto) -> str:
    """Reads the TorchScript exporter's names, such as `/encoder/layers.0/fc1/Gemm_2`."""
    root, *scopes = node.name.split("/")
    if root or not scopes or _COUNTER.sub("", scopes.pop()) != node.op_type:
        return ""
    parts: list[str] = []
    for scope in scopes:
        # A Sequential's child repeats its parent: /layer1/layer1.0/conv1.
        if parts and scope.startswith(parts[-1] + "."):
            parts.pop()
        parts.append(scope)
    return ".".join(parts)


def _drop_source_details(model: onnx.ModelProto) -> None:
    """Stack traces hold the user's file paths and source lines, which must not reach a reproducer."""
    del model.graph.metadata_props[:]
    for graph in all_graphs(model.graph):
        for node in graph.node:
            scopes = _exported_scopes(node)
            del node.metadata_props[:]
            if scopes:
                node.metadata_props.add(key=_SCOPES_KEY, value=scopes)


def _narrow_folded_weights(graph: onnx.GraphProto) -> None:
    """Before ml_dtypes 0.7, folding a batch norm into a bf16 layer leaves that layer's weights in fp32."""
    values = (*graph.input, *graph.value_info)
    bf16 = {value.name for value in values if value.type.tensor_type.elem_type == _BFLOAT16}
    layers = (node for node in graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm"))
    operands = {name for node in layers if node.input[0] in bf16 for name in node.input[1:]}
    for weight in graph.initializer:
        if weight.name in operands and weight.data_type == _FLOAT:
            narrow = onnx.numpy_helper.to_array(weight).astype(
                onnx.helper.tensor_dtype_to_np_dtype(_BFLOAT16)
            )
            weight.CopyFrom(onnx.numpy_helper.from_array(narrow, weight.name))
    for value in graph.value_info:
        if value.name in operands:
            value.type.tensor_type.elem_type = _BFLOAT16
