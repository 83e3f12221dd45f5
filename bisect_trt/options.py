"""What the caller asked for, checked before any work starts."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from bisect_trt.errors import InputError
from bisect_trt.settings import Precision

# More workers than this rarely have a probe to run, and each holds a CUDA context.
_DEFAULT_JOBS = 8
_MOST_JOBS = 256


@dataclass(frozen=True)
class Options:
    precision: Precision | None = None
    backend: Any = None
    jobs: int | None = None
    reference: Any = None
    observed: Any = None
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    keep_fp32: Sequence[str] = ()
    atol: float | None = None
    rtol: float | None = None
    anonymize: bool = False
    include_data: bool = False
    strongly_typed: bool = False
    plugins: Sequence[str | os.PathLike[str]] = ()
    optimization_level: int | None = None
    workspace: int | None = None
    device: int = 0
    time_limit: float | None = None
    timeout: float | None = None
    resume: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.precision is not None and self.precision not in get_args(Precision):
            raise InputError(
                f"precision must be one of {', '.join(get_args(Precision))}, not {self.precision!r}."
            )
        for name in ("keep_fp32", "plugins"):
            if isinstance(value := getattr(self, name), str | os.PathLike):
                object.__setattr__(self, name, (value,))
        self._check("jobs", int, 1, _MOST_JOBS)
        self._check("optimization_level", int, 0, 5)
        self._check("workspace", int, 1)
        self._check("device", int, 0)
        for name in ("atol", "rtol"):
            self._check(name, float, 0)
        for name in ("time_limit", "timeout"):
            self._check(name, float, 0.001, 1e6)
        for plugin in self.plugins:
            if not os.path.isfile(plugin):  # noqa: PTH113
                raise InputError(f"There is no plugin library at {plugin}.")

    @property
    def workers(self) -> int:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.jobs or min(usable, _DEFAULT_JOBS)

    def _check(self, name: str, kind: type, low: float, high: float = math.inf) -> None:
        value = getattr(self, name)
        is_number = hasattr(value, "__index__" if kind is int else "__float__")
        if value is not None and not (is_number and low <= value <= high and math.isfinite(value)):
            span = f"of {low:g} or more" if high == math.inf else f"from {low:g} to {high:.0f}"
            noun = "a whole number" if kind is int else "a number"
            raise InputError(f"{name.replace('_', '-')} must be {noun} {span}, not {value!r}.")
