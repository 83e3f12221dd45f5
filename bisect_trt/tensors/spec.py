"""What a model asks of its inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype[Any]
    # A string is a named dynamic axis and None an unnamed one. No shape at all means any rank.
    shape: tuple[int | str | None, ...] | None
    # The model holds a default for it: an initializer listed as an input.
    optional: bool = False
    # The model looks this input up in a table with so many rows.
    index_limit: int | None = None
