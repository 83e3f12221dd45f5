"""Reads plain JSON and Polygraphy's JSON. Polygraphy's own loader is avoided: it unpickles torch payloads."""

import base64
import json
import re
from dataclasses import dataclass
from typing import Any

from bisect_trt.errors import InputError
from bisect_trt.tensors.numpy_file import decode_npy
from bisect_trt.tensors.refusal import quoted, refused_as
from bisect_trt.tensors.sample import Sample

_PICKLE_MAGIC = b"\x80"
_OLD_POLYGRAPHY_KEY = "__polygraphy_encoded_"
_TENSORRT_RUNNER = re.compile("trt|tensorrt", re.IGNORECASE)


@dataclass(frozen=True)
class _RunResults:
    iterations: object


def read_json(data: bytes) -> list[Sample]:
    if data.startswith(_PICKLE_MAGIC):
        raise InputError("is a pickle, which is never read; save the tensors as .npz or JSON")
    with refused_as("not valid JSON"):
        try:
            document = json.loads(data, object_hook=_decode_object)
        except RecursionError:
            raise InputError("its JSON is nested too deeply") from None
    if isinstance(document, _RunResults):
        document = document.iterations
    if isinstance(document, dict):
        return [Sample(document)]
    if isinstance(document, list) and all(isinstance(item, dict) for item in document):
        return [Sample(item) for item in document]
    return [Sample.unnamed([document])]


def _decode_object(fields: dict[str, Any]) -> object:
    if any(key.startswith(_OLD_POLYGRAPHY_KEY) for key in fields):
        raise InputError("written by Polygraphy before 0.30; save it again with a newer version")
    match fields:
        case {"polygraphy_class": "ndarray", "array": str(encoded)}:
            with refused_as("a Polygraphy array in it is not base64"):
                data = base64.b64decode(encoded, validate=True)
            return decode_npy(data)
        case {"polygraphy_class": "LazyArray" | "LazyNumpyArray", "values": values}:
            return values
        case {"polygraphy_class": "IterationResult", "outputs": dict(outputs)}:
            return outputs
        case {"polygraphy_class": "RunResults", "lst": list(runners)}:
            return _RunResults(choose_runner(runners))
        case {"polygraphy_class": "Tensor"}:
            raise InputError("holds a torch tensor, which is a pickle and is never read; save numpy arrays")
        case {"polygraphy_class": "FormattedArray"}:
            raise InputError("holds a raw buffer in an engine's own layout; save it in the linear format")
        case {"polygraphy_class": str(kind)}:
            raise InputError(f"holds a damaged or unsupported Polygraphy object, {quoted(kind)}")
    return fields


def choose_runner(runners: list[object]) -> object:
    """The iterations of the only runner, or else of the first TensorRT runner."""
    iterations_by_name: dict[str, object] = {}
    for runner in runners:
        match runner:
            case [str(name), list(iterations)]:
                iterations_by_name.setdefault(name, iterations)
            case _:
                raise InputError("its list of Polygraphy runners is damaged")
    for name, chosen in iterations_by_name.items():
        if len(runners) == 1 or _TENSORRT_RUNNER.search(name):
            return chosen
    raise InputError(f"none of its runners is TensorRT: {quoted(list(iterations_by_name))}")
