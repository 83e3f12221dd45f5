"""Exports a torch module, or opens an exported program, and reads its samples of inputs."""

import copy
import io
import logging
import operator
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from bisect_trt.errors import BisectError, InputError, MachineError
from bisect_trt.graph.aten import module_source, weights_of
from bisect_trt.graph.examples import (
    Arguments,
    as_tensor,
    examples_for,
    named_tensors,
    tensors_in,
    tensors_like,
)
from bisect_trt.graph.model import Graph
from bisect_trt.tensors.feeds import load_feeds
from bisect_trt.tensors.made_up import make_up_feeds
from bisect_trt.tensors.spec import InputSpec, Tensors


@dataclass(frozen=True)
class Traced:
    name: str
    program: Any
    # The names of the tensors that go in and come out, in the program's order.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    samples: Sequence[Tensors]
    inputs_made_up: bool = False


def is_torch(source: object) -> bool:
    """A module, an exported program or the path of one, told without importing torch."""
    return hasattr(source, "named_parameters") or _is_saved_program(source)


def trace(
    source: Any,
    inputs: Any,
    trusted: bool = False,
    shapes: Mapping[str, Sequence[int]] | None = None,
    float_type: str | None = None,
) -> Traced:
    """A module is exported in evaluation mode, and with `float_type` a copy of it in that type.

    Arguments that are not tensors, and Python's branches, are fixed as the first sample has them.
    """
    if _is_saved_program(source) and not trusted:
        raise InputError(
            f"Loading a .pt2 file can run any code that it holds. If you trust {source}, pass --trust-pt2."
        )
    require("torch")
    with silenced():
        import torch

        if _is_saved_program(source):
            with explained(f"Cannot load {source}"), Path(source).open("rb") as file:
                program = torch.export.load(file)
            return _of_program(Path(source).stem, program, inputs, shapes or {})
        if isinstance(source, torch.export.ExportedProgram):
            return _of_program("program", source, inputs, shapes or {})
        if not isinstance(source, torch.nn.Module):
            raise InputError(f"Expected a torch.nn.Module, not {type(source).__name__}.")
        # torch.compile's wrapper would put its own name in every path.
        return _of_module(getattr(source, "_orig_mod", source), inputs, float_type)


def require(package: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"Exporting a module needs {package}. Run: pip install 'bisect-trt[torch]'")


def input_nodes(program: Any) -> list[Any]:
    import torch

    given = program.graph_signature.user_inputs
    nodes = (node for node in program.graph.find_nodes(op="placeholder") if node.name in given)
    return [node for node in nodes if torch.is_tensor(node.meta.get("val"))]


def input_specs(program: Any) -> list[InputSpec]:
    values = {node.name: node.meta["val"] for node in input_nodes(program)}
    if complex_ones := [name for name, value in values.items() if value.is_complex()]:
        raise InputError(f"{complex_ones[0]!r} holds complex numbers, which TensorRT has no type for.")
    return [
        InputSpec(name, numpy_type(value.dtype), tuple(n if type(n) is int else None for n in value.shape))
        for name, value in values.items()
    ]


def numpy_type(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def as_module(graph: Graph, device: str) -> Any:
    """The very module that a reproducer's script defines."""
    import torch

    names: dict[str, Any] = {"torch": torch, "operator": operator}
    exec(module_source(graph, "Part", device), names)
    weights = {key: as_tensor(graph.constants[name]).to(device) for name, key in weights_of(graph).items()}
    return names["Part"](weights).eval()


def _is_saved_program(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".pt2"


def _of_program(name: str, program: Any, inputs: Any, shapes: Mapping[str, Sequence[int]]) -> Traced:
    specs = input_specs(program)
    names = tuple(spec.name for spec in specs)
    given = program.example_inputs if inputs is None and not shapes else inputs
    if given is None:
        return Traced(
            name, program, names, _output_names(name, program), [make_up_feeds(specs, shapes)], True
        )
    if len(leaves := tensors_in(given)) == len(names) and not isinstance(given, list | Mapping):
        given = dict(zip(names, leaves, strict=True))
    return Traced(name, program, names, _output_names(name, program), load_feeds(given, specs, shapes=shapes))


def _of_module(module: Any, inputs: Any, float_type: str | None) -> Traced:
    import torch
    from torch.utils._pytree import tree_map_only

    name, examples = type(module).__name__, examples_for(module, inputs)
    if (first := next(examples, None)) is None:
        raise InputError("The source of inputs gave no samples; a generator can be read only once.")
    if float_type:
        dtype = getattr(torch, float_type)
        with explained(f"Could not make a copy of {name} in {float_type}"):
            module = copy.deepcopy(module).to(dtype)
        examples = (
            tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, x)
            for x in chain([first], examples)
        )
        first = next(examples)
    program = _export(module, first)
    specs = input_specs(program)
    names = tuple(spec.name for spec in specs)
    flat = (dict(zip(names, tensors_like(first, each), strict=True)) for each in chain([first], examples))
    samples = load_feeds(flat, [replace(spec, shape=(None,) * len(spec.shape or ())) for spec in specs])
    shapes = [[array.shape for array in sample.values()] for sample in samples]
    if any(each != shapes[0] for each in shapes):
        # An axis of length 1 would be taken for a fixed one.
        largest = samples[max(range(len(shapes)), key=lambda at: sum(map(sum, shapes[at])))]
        arrays = iter(largest.values())
        example = tree_map_only(torch.Tensor, lambda each: as_tensor(next(arrays)).to(each.device), first)
        open_axes = torch.export.ShapesCollection()
        for tensor, seen in zip(tensors_in(example), zip(*shapes, strict=True), strict=True):
            varying = (axis for axis, lengths in enumerate(zip(*seen, strict=True)) if len({*lengths}) > 1)
            open_axes[tensor] = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
        program = _export(module, example, open_axes)
    return Traced(name, program, names, _output_names(name, program), samples)


def _export(module: Any, example: Arguments, open_axes: Any = None) -> Any:
    import torch
    from torch._functorch import config
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    with explained(f"Could not export {type(module).__name__}"), _set_up_for_export(module), torch.no_grad():
        # The first try computes nothing, so it is quick and needs no copy of the weights.
        with suppress(GuardOnDataDependentSymNode):
            return torch.export.export(module, *example, dynamic_shapes=open_axes, strict=False)
        # The module branches on a value, as BART does in fp16, so follow the branch that the example takes.
        # torch.export.draft_export sets the same switch, but leaves log files behind.
        with config.patch(fake_tensor_propagate_real_tensors=True):
            return torch.export.export(module, *example, dynamic_shapes=open_axes, strict=False)


def _output_names(title: str, program: Any) -> tuple[str, ...]:
    import torch
    from torch.utils._pytree import tree_unflatten

    specs = (spec for spec in program.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT")
    leaves = [torch.empty(0) if type(spec.arg).__name__ == "TensorArgument" else None for spec in specs]
    named = named_tensors(tree_unflatten(leaves, program.call_spec.out_spec))
    by_id = {id(tensor): name for name, tensor in named.items()}
    names = [by_id.get(id(leaf), f"output_{at}") for at, leaf in enumerate(leaves) if leaf is not None]
    if not names:
        raise InputError(f"Could not export {title}: it returns no tensor.")
    # On a clash the exporter would rename the input, which the caller knows by name.
    return tuple(f"{name}_output" if name in program.graph_signature.user_inputs else name for name in names)


@contextmanager
def _set_up_for_export(module: Any) -> Iterator[None]:
    """Puts the module in evaluation mode and has it return a flat dict, then undoes both."""
    # Flags are set directly: an overridden eval() may change weights, and an exported module's raises.
    in_training = [part for part in module.modules() if part.training]
    # A hook, because a wrapper module would put its own name in every path.
    hook = module.register_forward_hook(lambda _module, _args, result: named_tensors(result))
    try:
        for part in in_training:
            part.training = False
        yield
    finally:
        hook.remove()
        for part in in_training:
            part.training = True


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """The module's own code runs in here, and may raise anything."""
    import torch

    try:
        yield
    except BisectError:
        raise
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise MachineError(f"{failure}: it ran out of memory.") from error
    except Exception as error:
        cause: BaseException = error
        # The exporter wraps the cause in pages of advice.
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        raise InputError(f"{failure}: {reason}") from error


@contextmanager
def silenced() -> Iterator[None]:
    disabled_level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled_level)
