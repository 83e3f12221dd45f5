"""Chooses sizes for the dynamic axes of made-up inputs."""

import re
from collections.abc import Mapping, Sequence

from bisect_trt.errors import InputError
from bisect_trt.tensors.refusal import closest_name_hint, located, quoted
from bisect_trt.tensors.spec import InputSpec, check_shape, is_fixed, shape_text

Shape = tuple[int, ...]

_BATCH, _CHANNELS, _IMAGE_SIDE, _LENGTH = 1, 3, 224, 16
_SIZE_BY_NAME = {
    "batch": _BATCH,
    "channel": _CHANNELS,
    "height|width": _IMAGE_SIDE,
    "seq|len|token": _LENGTH,
}
_IMAGE_SHAPE = (_BATCH, _CHANNELS, _IMAGE_SIDE, _IMAGE_SIDE)
# Decoders give their mask one axis that spans the cache and the new tokens.
_TOTAL_LENGTH, _TOTAL_LENGTH_TERMS = "total_sequence_length", ("past_sequence_length", "sequence_length")


def choose_shapes(specs: Sequence[InputSpec], given: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    """A shape for each required input: the one given, or else one that agrees with those given."""
    check_given(specs, given)
    shapes = {name: tuple(shape) for name, shape in given.items()}
    for spec in specs:
        # With no names to go by, inputs declared alike, such as ids and their mask, are best kept alike.
        twins = (other for other in specs if other.name in given and other.shape == spec.shape)
        if spec.shape and (twin := next(twins, None)):
            shapes.setdefault(spec.name, shapes[twin.name])
    sizes = _named_sizes(specs, shapes)
    required = [spec for spec in specs if not spec.optional]
    return {spec.name: shapes[spec.name] if spec.name in shapes else _fill(spec, sizes) for spec in required}


def check_given(specs: Sequence[InputSpec], given: Mapping[str, Sequence[int]]) -> None:
    by_name = {spec.name: spec for spec in specs}
    for name, shape in given.items():
        if name not in by_name:
            raise InputError(f"the model has no input {quoted(name)}{closest_name_hint(name, by_name)}")
        with located(f"input {quoted(name)}"):
            if min(shape, default=0) < 0:
                raise InputError(f"shape {shape_text(shape)} has a negative size")
            check_shape(shape, by_name[name])


def _named_sizes(specs: Sequence[InputSpec], shapes: Mapping[str, Shape]) -> dict[str, int]:
    uses = [
        (axis, spec, position)
        for spec in specs
        for position, axis in enumerate(spec.shape or ())
        if isinstance(axis, str)
    ]
    given = {axis: shapes[spec.name][position] for axis, spec, position in uses if spec.name in shapes}
    sizes = dict(given)
    for axis, spec, position in uses:
        sizes.setdefault(axis, _default_size(spec, position))
    for axis in [axis for axis in sizes if axis not in given]:
        terms = _TOTAL_LENGTH_TERMS if axis == _TOTAL_LENGTH else [term.strip() for term in axis.split("+")]
        if all(term in sizes or term.isdecimal() for term in terms):
            sizes[axis] = sum(sizes[term] if term in sizes else int(term) for term in terms)
    return sizes


def _fill(spec: InputSpec, sizes: Mapping[str, int]) -> Shape:
    if spec.shape is None:
        raise InputError(
            f"input {quoted(spec.name)} has no declared rank; pass its values, or --shape {spec.name}:1x16"
        )
    return tuple(
        sizes[axis] if isinstance(axis, str) else axis if is_fixed(axis) else _default_size(spec, position)
        for position, axis in enumerate(spec.shape)
    )


def is_batch(spec: InputSpec, position: int) -> bool:
    """By its name, or else by its place."""
    shape = spec.shape or ()
    axis = str(shape[position]) if shape else ""
    named = next((pattern for pattern in _SIZE_BY_NAME if re.search(pattern, axis, re.IGNORECASE)), None)
    return named == "batch" if named else position == 0 and len(shape) != 1


def _default_size(spec: InputSpec, position: int) -> int:
    shape = spec.shape or ()
    for pattern, size in _SIZE_BY_NAME.items():
        if re.search(pattern, str(shape[position]), re.IGNORECASE):
            return size
    if is_batch(spec, position):
        return _BATCH
    if len(shape) == len(_IMAGE_SHAPE):
        channels_last = shape[-1] in (1, _CHANNELS)
        return _IMAGE_SIDE if channels_last else _IMAGE_SHAPE[position]
    return _LENGTH
