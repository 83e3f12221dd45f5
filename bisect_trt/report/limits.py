"""The tensors that come near the end of the format's range."""

from bisect_trt.graph.formats import FP32, Format, format_named
from bisect_trt.result import Result, TensorRow


def format_used(result: Result) -> Format:
    return format_named(result.precision)


def is_bound_by_format(result: Result, row: TensorRow) -> bool:
    """Integers are not, nor is a tensor that a 16-bit graph keeps in fp32."""
    if row.dtype == "float32":
        return format_used(result) is FP32 or result.settings.typing == "weak"
    return row.dtype in ("float16", "bfloat16")


def largest_first(result: Result) -> list[TensorRow]:
    rows = [row for row in result.tensors if row.max_abs and is_bound_by_format(result, row)]
    return sorted(rows, key=lambda row: -row.max_abs)
