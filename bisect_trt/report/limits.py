"""The range of each number format, and the tensors that come near its end."""

from dataclasses import dataclass

from bisect_trt.result import Result, TensorRow
from bisect_trt.settings import Precision


@dataclass(frozen=True)
class Limits:
    largest: float
    smallest_normal: float
    smallest: float


LIMITS: dict[Precision, Limits] = {
    "fp16": Limits((2 - 2**-10) * 2**15, 2**-14, 2**-24),
    "bf16": Limits((2 - 2**-7) * 2**127, 2**-126, 2**-133),
    "tf32": Limits((2 - 2**-10) * 2**127, 2**-126, 2**-136),
    "fp32": Limits((2 - 2**-23) * 2**127, 2**-126, 2**-149),
}


def is_bound_by_format(result: Result, row: TensorRow) -> bool:
    """Integers are not, nor is a tensor that a 16-bit graph keeps in fp32."""
    if row.dtype == "float32":
        return result.precision in ("fp32", "tf32") or result.settings.typing == "weak"
    return row.dtype in ("float16", "bfloat16")


def largest_first(result: Result) -> list[TensorRow]:
    rows = [row for row in result.tensors if row.max_abs and is_bound_by_format(result, row)]
    return sorted(rows, key=lambda row: -row.max_abs)
