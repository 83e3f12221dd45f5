"""Loads a model's inputs, and tensors that were observed elsewhere."""

from collections.abc import Sequence

from bisect_trt.errors import InputError
from bisect_trt.tensors.arrays import is_array
from bisect_trt.tensors.convert import to_own_type, to_type
from bisect_trt.tensors.dtypes import type_name
from bisect_trt.tensors.refusal import closest_name_hint, located, quoted
from bisect_trt.tensors.sample import Sample
from bisect_trt.tensors.sources import read_samples
from bisect_trt.tensors.spec import Array, InputSpec, Tensors, check_shape, is_fixed, shape_text


def load_feeds(source: object, specs: Sequence[InputSpec]) -> list[Tensors]:
    """One dict per sample, holding just the model's inputs, each in the type that its spec names.

    `source` is a path, a mapping from name to value, a list of those, a bare array or a tuple of arrays.
    """
    return [_feeds(sample, specs) for sample in read_samples(source, "input")]


def load_observed(source: object, output_names: Sequence[str] = ()) -> list[Tensors]:
    """One dict per sample, with every tensor in the type it was saved in.

    `output_names`, the model's outputs in order, names tensors that come without: a bare array or a tuple.
    """
    return [_observed(sample, output_names) for sample in read_samples(source, "output")]


def _feeds(sample: Sample, specs: Sequence[InputSpec]) -> Tensors:
    with located(sample.origin):
        values = sample.values
        if _goes_by_position(sample, [spec.name for spec in specs]):
            takes_all = len(values) == len(specs)
            names = [spec.name for spec in specs if takes_all or not spec.optional]
            values = _name_in_order(sample, names, "inputs")
        for spec in specs:
            if spec.name not in values and not spec.optional:
                raise _missing(spec, values.keys() - {other.name for other in specs})
        return {spec.name: _feed(values[spec.name], spec) for spec in specs if spec.name in values}


def _observed(sample: Sample, output_names: Sequence[str]) -> Tensors:
    with located(sample.origin):
        values = sample.values
        if not values:
            raise InputError("the observed sample holds no tensors")
        if output_names and _goes_by_position(sample, output_names):
            values = _name_in_order(sample, output_names, "outputs")
        elif sample.is_unnamed:
            raise InputError("observed tensors need names; pass a mapping or an .npz file")
        tensors = {}
        for name, value in values.items():
            with located(f"tensor {quoted(name)}"):
                tensors[name] = to_own_type(value)
        return tensors


def _goes_by_position(sample: Sample, names: Sequence[str]) -> bool:
    return sample.positional and sample.values.keys().isdisjoint(names)


def _name_in_order(sample: Sample, names: Sequence[str], what: str) -> dict[str, object]:
    if len(sample.values) != len(names):
        raise InputError(
            f"the model's {what} are {quoted(list(names))}, "
            f"but the number of tensors given by position is {len(sample.values)}"
        )
    return dict(zip(names, sample.values.values(), strict=True))


def _missing(spec: InputSpec, unused_names: set[str]) -> InputError:
    shape = "any shape" if spec.shape is None else f"shape {shape_text(spec.shape)}"
    return InputError(
        f"input {quoted(spec.name)} is missing: expected {type_name(spec.dtype)} of {shape}"
        f"{closest_name_hint(spec.name, unused_names)}"
    )


def _feed(value: object, spec: InputSpec) -> Array:
    with located(f"input {quoted(spec.name)}"):
        array = to_type(value, spec.dtype)
        if spec.shape == () and array.size == 1:
            # onnxruntime takes [1] for a scalar, and np.ascontiguousarray makes one of every scalar.
            array = array.reshape(())
        elif spec.shape and array.size == 0 and not is_array(value):
            # Nested lists cannot spell the axes that follow an empty one.
            rest = [axis if is_fixed(axis) else 0 for axis in spec.shape[array.ndim :]]
            array = array.reshape(*array.shape, *rest)
        check_shape(array.shape, spec)
        return array
