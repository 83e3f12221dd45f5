"""Loads a model's inputs, and tensors that were observed elsewhere."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from bisect_trt.errors import InputError
from bisect_trt.tensors.arrays import is_array
from bisect_trt.tensors.axes import check_given
from bisect_trt.tensors.convert import to_own_type, to_type
from bisect_trt.tensors.dtypes import DType, type_name
from bisect_trt.tensors.misspelling import misspelling
from bisect_trt.tensors.paths import Role
from bisect_trt.tensors.raw_file import RawBytes, decode_raw
from bisect_trt.tensors.refusal import closest_name_hint, located, quoted
from bisect_trt.tensors.sample import Sample
from bisect_trt.tensors.sequence import Convert, gathered
from bisect_trt.tensors.sources import find_samples
from bisect_trt.tensors.spec import Array, InputSpec, Tensors, check_shape, is_fixed, shape_text
from bisect_trt.tensors.trtexec_file import Printed


def load_feeds(
    source: object,
    specs: Sequence[InputSpec],
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    round_floats: bool = False,
    inner_tensors: Container[str] = (),
) -> Sequence[Tensors]:
    """One dict per sample, holding just the model's inputs, each in the type that its spec names.

    Samples are read when asked for, so any but the first may raise `InputError` then. `shapes` are those of
    raw files. `round_floats` lets wider floats be rounded to their input's type. `inner_tensors` are the
    model's other names, which are no misspellings of an input.
    """
    check_given(specs, shapes or {})
    return _load(source, "input", _Matcher(specs, shapes or {}, round_floats, inner_tensors).feeds)


def load_observed(
    source: object, output_names: Sequence[str] = (), dtypes: Mapping[str, DType] | None = None
) -> Sequence[Tensors]:
    """One dict per sample, read when asked for, with every tensor in the type it was saved in.

    `output_names`, the model's outputs in order, names tensors that come without: a bare array or a tuple.
    `dtypes`, their types, are for trtexec's files, which tell none.
    """
    return _load(source, "output", partial(_observed, output_names=output_names, dtypes=dtypes or {}))


def _load(source: object, role: Role, convert: Convert) -> Sequence[Tensors]:
    if samples := gathered(find_samples(source, role), convert):
        return samples
    if isinstance(source, list):
        raise InputError(f"the list of {role}s holds no samples")
    raise InputError(f"the source of {role}s gave no samples; a generator can be read only once")


@dataclass(frozen=True)
class _Matcher:
    specs: Sequence[InputSpec]
    shapes: Mapping[str, Sequence[int]]
    round_floats: bool
    inner_tensors: Container[str]

    def feeds(self, sample: Sample) -> Tensors:
        values, specs = sample.values, self.specs
        if _goes_by_position(sample, [spec.name for spec in specs]):
            takes_all = len(values) == len(specs)
            names = [spec.name for spec in specs if takes_all or not spec.optional]
            values = _name_in_order(sample, names, "inputs")
        self._check_names(values)
        return {spec.name: self._feed(values[spec.name], spec) for spec in specs if spec.name in values}

    def _check_names(self, values: Mapping[str, object]) -> None:
        unfed = [spec for spec in self.specs if spec.name not in values]
        unused = values.keys() - {spec.name for spec in self.specs}
        for spec in unfed:
            if not spec.optional:
                raise _missing(spec, unused)
        unknown = tuple(sorted(name for name in unused if name not in self.inner_tensors))
        if unknown and (slip := misspelling(unknown, tuple(spec.name for spec in unfed))):
            raise InputError(
                f"the model has no input {quoted(slip[0])}, and its input {quoted(slip[1])} would keep "
                "its default; correct the name, or leave that tensor out"
            )

    def _feed(self, value: object, spec: InputSpec) -> Array:
        with located(f"input {quoted(spec.name)}"):
            if isinstance(value, RawBytes):
                return decode_raw(value, spec, self.shapes.get(spec.name))
            if spec.name in self.shapes:
                raise InputError("has a shape of its own; shapes are for made-up inputs and raw files")
            value = value.held_in(spec.dtype) if isinstance(value, Printed) else value
            array = to_type(value, spec.dtype, self.round_floats)
            if spec.shape == () and array.size == 1:
                # onnxruntime takes [1] for a scalar, and np.ascontiguousarray makes one of every scalar.
                array = array.reshape(())
            elif spec.shape and array.size == 0 and not is_array(value):
                # Nested lists cannot spell the axes that follow an empty one.
                rest = [axis if is_fixed(axis) else 0 for axis in spec.shape[array.ndim :]]
                array = array.reshape(*array.shape, *rest)
            check_shape(array.shape, spec)
            return array


def _observed(sample: Sample, output_names: Sequence[str], dtypes: Mapping[str, DType]) -> Tensors:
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
            if isinstance(value, RawBytes):
                raise InputError("raw files are taken only as inputs; use trtexec's --exportOutput")
            tensors[name] = (
                value.held_in(dtypes.get(name)) if isinstance(value, Printed) else to_own_type(value)
            )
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
