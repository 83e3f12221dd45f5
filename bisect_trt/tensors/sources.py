"""Splits whatever the caller passed, paths or objects, into samples."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from numbers import Number
from pathlib import Path
from typing import Any

from bisect_trt.errors import InputError
from bisect_trt.tensors.arrays import is_array
from bisect_trt.tensors.json_file import choose_runner
from bisect_trt.tensors.loader_script import loaded_data, script_call
from bisect_trt.tensors.paths import Role, find_in_path
from bisect_trt.tensors.refusal import located, refused_as
from bisect_trt.tensors.sample import Found, Sample

# More than any validation set that could be run, and few enough to reach in seconds.
MAX_ITERATED_SAMPLES = 100_000


def find_samples(source: Any, role: Role) -> Iterator[Found]:
    if isinstance(source, str | os.PathLike):
        call = script_call(Path(source))
        yield from _from_script(*call, role) if call else find_in_path(Path(source), role)
    elif _is_polygraphy(source, "RunResults"):
        yield from find_samples(choose_runner([[name, list(runs)] for name, runs in source.items()]), role)
    elif _is_named(source):
        yield Found.in_hand(Sample({str(name): value for name, value in source.items()}))
    elif isinstance(source, list) and all(map(_is_sample, source)):
        for item in source:
            yield from find_samples(item, role)
    # Torch-TensorRT takes its positional inputs as a list.
    elif isinstance(source, tuple) or (isinstance(source, list) and all(map(is_array, source))):
        yield Found.in_hand(Sample.unnamed(source))
    elif _is_one_value(source):
        yield Found.in_hand(Sample.unnamed([source]))
    else:
        yield from _from_iterable(source, role)


def _from_iterable(source: Any, role: Role) -> Iterator[Found]:
    """Even one that can start again is read once: it may shuffle or augment."""
    with refused_as(f"the source of {role}s failed"):
        items = source if isinstance(source, Iterable) else (source[index] for index in range(len(source)))
        for count, item in enumerate(items, start=1):
            if count > MAX_ITERATED_SAMPLES:
                raise InputError(
                    f"the {role}s go on past {MAX_ITERATED_SAMPLES:,} samples; end them with itertools.islice"
                )
            for found in find_samples(item, role):
                # A generator may refill the arrays that it gave, but a file stays as it is.
                yield found if found.origin else replace(found, can_wait=False)


def _from_script(script: Path, function: str, role: Role) -> Iterator[Found]:
    with located(str(script)), loaded_data(script, function) as data:
        for found in find_samples(data, role):
            yield found if found.origin else replace(found, origin=str(script), can_wait=False)


def _is_polygraphy(value: object, kind: str) -> bool:
    """Told without importing Polygraphy."""
    return any(
        base.__name__ == kind and base.__module__.startswith("polygraphy.") for base in type(value).__mro__
    )


def _is_named(value: object) -> bool:
    return isinstance(value, Mapping) or _is_polygraphy(value, "IterationResult")


def _is_sample(item: object) -> bool:
    """Whether an item of a list is a sample, and not a row of a nested list."""
    if isinstance(item, tuple | list):
        return all(map(is_array, item)) and any(getattr(value, "ndim", 1) for value in item)
    return isinstance(item, str | os.PathLike) or _is_named(item)


def _is_one_value(source: Any) -> bool:
    if is_array(source) or isinstance(source, list):
        return True
    if isinstance(source, Sequence) and len(source) and isinstance(source[0], Number):
        return True
    is_dataset = isinstance(source, Sized) and hasattr(source, "__getitem__")
    return not (isinstance(source, Iterable) or is_dataset)
