"""What the caller asked for, checked before any work starts."""

import math
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Signature, signature
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self, get_args

from bisect_trt.errors import InputError
from bisect_trt.progress import Listener
from bisect_trt.settings import TORCH_TENSORRT, Precision
from bisect_trt.tensors.refusal import closest_name_hint, quoted

# More workers than this rarely have a probe to run, and each holds a CUDA context.
_DEFAULT_JOBS = 8
# Each job is a process, and more than this is a slip of the hand.
_MOST_JOBS = 256
_SIZES = re.compile(r"(\d{1,18}(\s*[x,]\s*\d{1,18})*)?", re.IGNORECASE)
# One shape of a list. Commas inside quotes or brackets, or between sizes, do not end it.
_LISTED_SHAPE = re.compile(r"(?:'[^']*'|\[[^]]*\]|,(?=\s*\d+\s*(?:,|$))|[^,])+")


@dataclass(frozen=True)
class Options:
    precision: Precision | None = None
    backend: Any = None
    jobs: int | None = None
    reference: Any = None
    observed: Any = None
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    min_shapes: Any = None
    opt_shapes: Any = None
    max_shapes: Any = None
    outputs: Sequence[str] = ()
    engine: str | os.PathLike[str] | None = None
    also_python: Sequence[str | os.PathLike[str]] = ()
    compile: Any = None
    # The command gives a list of KEY=VALUE.
    compile_options: Mapping[str, Any] | Sequence[str] = ()
    trust_pt2: bool = False
    keep_fp32: Sequence[str] = ()
    atol: float | None = None
    rtol: float | None = None
    metric: Any = ()
    anonymize: bool = False
    include_data: bool = False
    strongly_typed: bool = False
    # None leaves it to the precision.
    allow_tf32: bool | None = None
    plugins: Sequence[str | os.PathLike[str]] = ()
    optimization_level: int | None = None
    workspace: int | None = None
    device: int = 0
    time_limit: float | None = None
    timeout: float | None = None
    resume: str | os.PathLike[str] | None = None
    progress: bool | Listener = True
    verbose: bool = False

    @classmethod
    def named(cls, **given: Any) -> Self:
        """None stands for the default."""
        names = cls.__dataclass_fields__
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"There is no option {unknown[0]!r}{closest_name_hint(unknown[0], names)}.")
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        if self.precision is not None and self.precision not in get_args(Precision):
            raise InputError(
                f"precision must be one of {', '.join(get_args(Precision))}, not {self.precision!r}."
            )
        if self.observed is not None and self.engine is not None:
            raise InputError("Give a saved engine or observed tensors, not both.")
        self._check_compiler()
        for name in "min_shapes", "opt_shapes", "max_shapes":
            object.__setattr__(self, name, listed_shapes(getattr(self, name), f"--{name.replace('_', '-')}"))
        if not isinstance(self.shapes, Mapping):
            raise InputError(f"shapes must be a dict, such as {{'x': (1, 3)}}, not {self.shapes!r}.")
        if not isinstance(self.progress, bool) and not callable(self.progress):
            raise InputError(f"progress must be True, False or a function, not {self.progress!r}.")
        paths: Any = (str, os.PathLike)
        for name, kind in ("keep_fp32", str), ("outputs", str), ("plugins", paths), ("also_python", paths):
            value = getattr(self, name)
            items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
            if not all(isinstance(item, kind) for item in items):
                raise InputError(f"{name} must be a string or a list of them, not {value!r}.")
            object.__setattr__(self, name, items)
        names = (name.strip() for listed in self.outputs for name in listed.split(","))
        object.__setattr__(self, "outputs", tuple(dict.fromkeys(filter(None, names))))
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
    def is_auto(self) -> bool:
        return self.backend in (None, "auto") and self.compile is None

    @property
    def is_compiled(self) -> bool:
        """A torch module goes to a compiler of its own, and not through ONNX."""
        return self.compile is not None or self.backend == TORCH_TENSORRT

    @property
    def plugin_paths(self) -> tuple[str, ...]:
        return tuple(str(Path(plugin).resolve()) for plugin in self.plugins)

    @property
    def workers(self) -> int:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.jobs or min(usable, _DEFAULT_JOBS)

    def _check_compiler(self) -> None:
        function, keywords = self.compile, self.compile_options
        if not (function is None or callable(function) or (isinstance(function, str) and ":" in function)):
            raise InputError(f"compile must be a function or its name as module:function, not {function!r}.")
        if function is not None and self.backend not in (None, "auto", TORCH_TENSORRT):
            raise InputError("compile takes the place of a backend, so give only one of the two.")
        if not isinstance(keywords, Mapping | list | tuple) or not all(isinstance(k, str) for k in keywords):
            raise InputError(f"compile_options must be a dict of keywords, not {keywords!r}.")
        if keywords and not self.is_compiled:
            raise InputError(f"Compile options need the backend {TORCH_TENSORRT}, or a compile function.")

    def _check(self, name: str, kind: type, low: float, high: float = math.inf) -> None:
        value: Any = getattr(self, name)
        is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
        if value is not None and not (is_number and low <= value <= high and math.isfinite(value)):
            span = f"of {low:g} or more" if high == math.inf else f"from {low:g} to {high:.0f}"
            noun = "a whole number" if kind is int else "a number"
            raise InputError(f"{name.replace('_', '-')} must be {noun} {span}, not {value!r}.")


def imported(name: str, what: str) -> Any:
    """What `module:name` stands for. As with `python -m`, the module may be in the working folder."""
    if os.getcwd() not in sys.path:  # noqa: PTH109
        sys.path.append(os.getcwd())  # noqa: PTH109
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(f"Cannot load the {what} {name!r}: {type(error).__name__}: {error}") from None


def with_keywords(function: Signature) -> Signature:
    """With each option spelled out in place of the function's last parameter, which takes them all."""
    *own, rest = function.parameters.values()
    options = (
        each for each in signature(Options).parameters.values() if each.name not in function.parameters
    )
    return function.replace(parameters=[*own, *(each.replace(kind=rest.KEYWORD_ONLY) for each in options)])


def parse_shape(text: str, flag: str = "--shape") -> tuple[str, tuple[int, ...]]:
    """Reads `name:1x3x224x224` or `name:[1,3,224,224]`. The name may hold colons, and be in quotes."""
    name, _, shape = text.rpartition(":")
    sizes = shape.strip().removeprefix("[").removesuffix("]").strip()
    if not name or not shape.strip() or not (sizes == "scalar" or _SIZES.fullmatch(sizes)):
        raise InputError(f"{flag} {quoted(text)} is not like name:1x3x224x224 or name:[1,3,224,224]")
    return unquoted(name), tuple(int(size) for size in re.findall(r"\d+", sizes))


def parse_shapes(texts: Iterable[str], flag: str) -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    for name, shape in (parse_shape(text, flag) for text in texts):
        if found.setdefault(name, shape) != shape:
            raise InputError(f"{flag} gives {name!r} two shapes. A run has one for each input.")
    return found


def listed_shapes(given: Any, flag: str) -> dict[str, tuple[int, ...]]:
    """Reads a dict, or one or more of trtexec's lists, such as `x:1x3x224x224,mask:1x8`."""
    if isinstance(given, Mapping):
        return parse_shapes((f"'{name}':{_shape_text(shape)}" for name, shape in given.items()), flag)
    lists = given if isinstance(given, list | tuple) else () if given is None else [given]
    items = (item.strip() for listed in lists for item in _LISTED_SHAPE.findall(str(listed).strip()) or [""])
    return parse_shapes(items, flag)


def unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] == "'" else name


def _shape_text(shape: Any) -> str:
    is_sizes = isinstance(shape, Iterable) and not isinstance(shape, str)
    return f"[{','.join(map(str, shape))}]" if is_sizes else str(shape)
