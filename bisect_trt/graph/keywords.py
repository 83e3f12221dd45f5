"""The keywords that a torch compiler is called with, as Python source. Workers and scripts use the same."""

from collections.abc import Iterable

from bisect_trt.graph.aten import count_calls, operator_of
from bisect_trt.graph.model import Graph
from bisect_trt.settings import Settings

_TYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16", None: "torch.float32"}


def keywords_for(settings: Settings, graph: Graph, keep_fp32: Iterable[str] = ()) -> dict[str, str]:
    """The user's own, and those that the settings add."""
    if not (compilation := settings.compilation):
        return {}
    keywords = dict(option.split("=", 1) for option in compilation.options)
    in_torch, in_fp32 = set(compilation.torch_executed_ops), set(compilation.autocast_excluded_ops)
    if not compilation.function:
        # By default a part of fewer than five operators would not reach TensorRT at all.
        if count_calls(graph) < compilation.calls:
            keywords["min_block_size"] = "1"
        if not settings.tf32:
            keywords["disable_tf32"] = "True"
        if settings.optimization_level is not None:
            keywords["optimization_level"] = str(settings.optimization_level)
        if settings.workspace_mib:
            keywords["workspace_size"] = str(settings.workspace_mib << 20)
    # The compiler itself takes an fp32 module to 16 bits, and makes exceptions only by operator.
    if settings.typing == "weak":
        kept = {operator_of(graph.node(name)) for name in keep_fp32}
        if keywords.get("enable_autocast") != "True":
            keywords["enabled_precisions"] = f"{{{_TYPES[settings.weak_precision]}}}"
            in_torch |= kept
        elif settings.weak_precision:
            keywords["autocast_low_precision_type"] = _TYPES[settings.weak_precision]
            in_fp32 |= kept
        else:
            keywords["enable_autocast"] = "False"
    for key, operators in ("torch_executed_ops", in_torch), ("autocast_excluded_ops", in_fp32):
        if operators:
            keywords[key] = "{" + ", ".join(repr(f"torch.ops.{name}") for name in sorted(operators)) + "}"
    return keywords


def as_arguments(keywords: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in keywords.items())
