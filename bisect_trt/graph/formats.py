"""The float formats: how far they reach, and how finely."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from bisect_trt.graph.model import BFLOAT16, FLOAT, FLOAT16


@dataclass(frozen=True)
class Format:
    name: str
    dtype: int
    # The largest relative error of one operation.
    unit: float
    largest: float
    smallest_normal: float
    # Results below this may come out as 0.
    smallest: float

    @property
    def numpy(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.dtype)

    def spacing(self, value: float) -> float:
        """The gap between neighbouring values of this size."""
        return float(2.0 ** math.floor(math.log2(max(value, self.smallest_normal))) * 2 * self.unit)


FP16 = Format("fp16", FLOAT16, 2**-11, 65504, 2**-14, 2**-24)
BF16 = Format("bf16", BFLOAT16, 2**-8, 3.3895e38, 2**-126, 2**-126)
# fp32 itself rounds at 2**-24, but implementations approximate functions and order sums in their own ways.
FP32 = Format("fp32", FLOAT, 2**-17, 3.4028e38, 2**-126, 2**-126)
TF32_UNIT = 2**-11


def format_of(dtype: int) -> Format:
    return FP16 if dtype == FLOAT16 else BF16 if dtype == BFLOAT16 else FP32


def format_named(precision: str | None) -> Format:
    return FP16 if precision == FP16.name else BF16 if precision == BF16.name else FP32
