"""From a torch module to an ONNX model, and from the model's nodes back to the module's parts."""

import dataclasses
import io
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib.util import find_spec
from typing import Any

import onnx

from bisect_trt.errors import InputError, MachineError
from bisect_trt.graph.convert import all_graphs
from bisect_trt.tensors.arrays import typed_array
from bisect_trt.tensors.spec import Tensors

# The first opset in which a bf16 Conv, pool, Sin or Cos is legal.
_OPSET = 22
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_FLOAT, _BFLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16
# The last module in "['', 'encoder', 'encoder.fc1', 'linear']". The item after it is the operation.
_INNERMOST_MODULE = re.compile(r"'([^']+)', '[^']*'\]$")
_COUNTER = re.compile(r"_\d+$")


def export_module(module: Any, example_inputs: Any) -> tuple[onnx.ModelProto, Tensors]:
    """The module in evaluation mode as a graph in its own types, and the feeds by input name.

    `example_inputs` is a tensor, a tuple or list of positional arguments, or a dict of keyword arguments.
    Shapes, arguments that are not tensors, and Python branches are fixed as the example has them.
    """
    for package in ("torch", "onnxscript"):
        if find_spec(package) is None:
            raise InputError(f"Exporting a module needs {package}. Run: pip install 'bisect-trt[torch]'")
    with _silenced():
        import torch

        if not isinstance(module, torch.nn.Module):
            raise InputError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
        # torch.compile's wrapper would put its own name in every path.
        module = getattr(module, "_orig_mod", module)
        args, kwargs = _as_arguments(example_inputs)
        name = type(module).__name__
        try:
            return _export(module, args, kwargs)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise MachineError(f"Ran out of memory while exporting {name}.") from error
        except Exception as error:  # The module's own code runs here, and may raise anything.
            raise InputError(f"Could not export {name} to ONNX: {_one_line(error)}") from error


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


def _as_arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not _named_tensors(example_inputs):
        raise InputError(
            "A module needs example inputs that hold a torch tensor: one tensor, "
            "a tuple of positional arguments or a dict of keyword arguments."
        )
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    return (example_inputs,), {}


def _export(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[onnx.ModelProto, Tensors]:
    import torch
    from torch.utils._pytree import tree_leaves

    with _set_up_for_export(module), torch.no_grad():
        program = _trace(module, args, kwargs)
        exported = torch.onnx.export(
            program, dynamo=True, opset_version=_OPSET, output_names=_output_names(program), verbose=False
        )
    model: onnx.ModelProto = exported.model_proto
    _drop_source_details(model)
    for graph in all_graphs(model.graph):
        _narrow_folded_weights(graph)
    examples = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    inputs = zip(model.graph.input, examples, strict=True)
    return model, {value.name: typed_array(tensor).copy() for value, tensor in inputs}


def _trace(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    import torch
    from torch._functorch import config
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    # The first try computes nothing, so it is quick and needs no copy of the weights.
    with suppress(GuardOnDataDependentSymNode):
        return torch.export.export(module, args, kwargs, strict=False)
    # The module branches on a value, as BART does in fp16, so follow the branch that the example takes.
    # torch.export.draft_export sets the same switch, but leaves log files behind.
    with config.patch(fake_tensor_propagate_real_tensors=True):
        return torch.export.export(module, args, kwargs, strict=False)


def _output_names(program: Any) -> list[str]:
    names = program.call_spec.out_spec.context
    if not names:
        raise InputError("it returns no tensor.")
    # On a clash the exporter would rename the input, which the caller knows by name.
    return [f"{name}_output" if name in program.graph_signature.user_inputs else name for name in names]


@contextmanager
def _set_up_for_export(module: Any) -> Iterator[None]:
    """Puts the module in evaluation mode and has it return a flat dict, then undoes both."""
    # Flags are set directly: an overridden eval() may change weights, and an exported module's raises.
    in_training = [part for part in module.modules() if part.training]
    # A hook, because a wrapper module would put its own name in every path.
    hook = module.register_forward_hook(lambda _module, _args, result: _named_tensors(result))
    try:
        for part in in_training:
            part.training = False
        yield
    finally:
        hook.remove()
        for part in in_training:
            part.training = True


def _named_tensors(value: Any, name: str = "") -> dict[str, Any]:
    """The tensors in nested containers, named by their place. Other things, such as a cache, are left out."""
    import torch

    if torch.is_tensor(value):
        return {name or "output": value}
    if isinstance(value, Mapping):
        fields = dict(value)
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple | list):
        name, fields = name or "output", dict(enumerate(value))
    else:
        return {}
    tensors = {}
    for key, item in fields.items():
        tensors.update(_named_tensors(item, f"{name}_{key}" if name else str(key)))
    return tensors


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


@contextmanager
def _silenced() -> Iterator[None]:
    disabled_level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled_level)


def _one_line(error: BaseException) -> str:
    # The exporter wraps the cause in pages of advice.
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
