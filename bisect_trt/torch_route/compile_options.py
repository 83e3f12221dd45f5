"""Reads the user's keywords for the compiler. They are kept as Python source, which a script can repeat."""

import ast
import enum
import keyword
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from bisect_trt.backends.compiled import compile_function, function_name
from bisect_trt.errors import InputError
from bisect_trt.graph.aten import literal
from bisect_trt.options import Options
from bisect_trt.settings import Compilation, Precision

_BY_OPERATOR = ("torch_executed_ops", "autocast_excluded_ops")
# Torch-TensorRT's keywords that cannot be passed on, each with what to do.
_REFUSED = {
    **dict.fromkeys(("inputs", "arg_inputs", "kwarg_inputs"), "Give the inputs to bisect-trt itself."),
    "device": "Give the GPU's index as bisect-trt's own device option.",
    "dryrun": "A dry run builds no engine to test.",
    "autocast_excluded_nodes": "The parts that are built have no modules, so use autocast_excluded_ops.",
}
_LOW_TYPES: dict[str, Precision] = {
    **dict.fromkeys(("float16", "half", "f16", "fp16"), "fp16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bf16"),
}


def compilation_of(options: Options) -> Compilation:
    """Its device and its number of calls are yet to be set."""
    function, given = compile_function(options), options.compile_options
    values = dict(given) if isinstance(given, Mapping) else dict(map(_read, given))
    for key in values:
        if not (isinstance(key, str) and key.isidentifier()) or keyword.iskeyword(key):
            raise InputError(f"{key!r} cannot be a keyword of a compiler.")
        if not function and key in _REFUSED:
            raise InputError(f"The compile option {key} cannot be used here. {_REFUSED[key]}")
    # Workers use folders of their own for these, and a script for upstream must not name the user's.
    for key in () if function else ("timing_cache_path", "engine_cache_dir"):
        values.pop(key, None)
    in_torch, in_fp32 = (_operators(key, values.pop(key, None) or ()) for key in _BY_OPERATOR)
    sources = tuple(f"{key}={_source(key, value)}" for key, value in values.items())
    compilation = Compilation(function_name(function) if function else "", "", 0, sources)
    return replace(compilation, torch_executed_ops=in_torch, autocast_excluded_ops=in_fp32)


def lowered_by_compiler(compilation: Compilation) -> Precision | None:
    """The 16-bit type to which the keywords have an fp32 module taken."""
    keywords = dict(option.split("=", 1) for option in compilation.options)
    is_autocast = keywords.get("enable_autocast") == "True"
    named = keywords.get("autocast_low_precision_type" if is_autocast else "enabled_precisions", "")
    # With both, bf16's rounding is the one to allow for.
    return min((_LOW_TYPES[word] for word in re.findall(r"\w+", named) if word in _LOW_TYPES), default=None)


class _Name(str):
    """A name from the command line, such as torch.float16."""


def _read(text: str) -> tuple[str, Any]:
    """KEY=VALUE. A value that is not Python is text."""

    def value_of(node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute) and ast.unparse(node).startswith(("torch.", "torch_tensorrt.")):
            return _Name(ast.unparse(node))
        if isinstance(node, ast.Set | ast.List | ast.Tuple):
            return {ast.Set: set, ast.List: list, ast.Tuple: tuple}[type(node)](map(value_of, node.elts))
        return ast.literal_eval(node)

    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--compile-option {text!r} is not like min_block_size=1.")
    with suppress(SyntaxError, ValueError, TypeError):
        return key, value_of(
            ast.parse({"true": "True", "false": "False"}.get(value, value), mode="eval").body
        )
    return key, value


def _operators(key: str, given: Any) -> tuple[str, ...]:
    """Without the `torch.ops.` in front."""
    listed = given if isinstance(given, set | frozenset | list | tuple) else [given]
    if not all(
        isinstance(each, str | torch._ops.OperatorBase | torch._ops.OpOverloadPacket) for each in listed
    ):
        raise InputError(f"{key} must hold operators, such as torch.ops.aten.add.Tensor, not {given!r}.")
    return tuple(sorted({str(each).removeprefix("torch.ops.") for each in listed}))


def _source(key: str, value: Any) -> str:
    if isinstance(value, _Name | torch.dtype):
        return str(value)
    if isinstance(value, enum.Enum) and type(value).__module__.startswith("torch_tensorrt"):
        return f"torch_tensorrt.{type(value).__name__}.{value.name}"
    if type(value) is float:
        return literal(value)
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_source(key, k)}: {_source(key, v)}" for k, v in value.items()) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(_source(key, item) for item in value)) + "}" if value else "set()"
    if isinstance(value, list | tuple):
        items = "".join(f"{_source(key, item)}, " for item in value).rstrip()
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    raise InputError(
        f"The compile option {key} is a {type(value).__name__}, which a reproducer's script cannot repeat. "
        "Pass it inside a function of your own, as compile=."
    )
