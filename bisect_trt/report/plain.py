"""Converts the result's dataclasses to strict JSON values, and back with their types checked."""

import math
from collections.abc import Collection
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
import onnx

# JSON has no such numbers. Python's float() and JavaScript's Number() both read these words.
_NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def to_plain(value: Any, omit: Collection[str] = ()) -> Any:
    """`omit` names dataclass fields to leave out, at any depth."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else _NON_FINITE[str(value)]
    if isinstance(value, tuple | list):
        return [to_plain(item, omit) for item in value]
    if isinstance(value, dict):
        return {key: to_plain(item, omit) for key, item in value.items()}
    if is_dataclass(value):
        return {f.name: to_plain(getattr(value, f.name), omit) for f in fields(value) if f.name not in omit}
    return value


def from_plain(kind: Any, value: Any) -> Any:
    """Unknown keys are ignored and missing ones take their defaults, so that fields can be added."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return None if value is None else from_plain(arguments[0], value)
    if origin is Literal and value in arguments:
        return value
    if origin is tuple and isinstance(value, list):
        return tuple(from_plain(arguments[0], item) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: from_plain(arguments[1], item) for key, item in value.items()}
    if isinstance(value, dict) and hasattr(kind, "__dataclass_fields__"):
        hints = _field_types(kind)
        return kind(**{name: from_plain(hints[name], value[name]) for name in hints if name in value})
    if kind is float and (isinstance(value, int) or value in _NON_FINITE.values()):
        return float(value) if isinstance(value, str) else value
    # Arrays and models come from files of their own, and arrive ready.
    if isinstance(value, np.ndarray) or type(value) is kind:
        return value
    raise ValueError(f"{value!r} is not a valid {getattr(kind, '__name__', kind)}")


@cache
def _field_types(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, localns={"onnx": onnx})
