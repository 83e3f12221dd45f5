"""Writes Polygraphy's files. Its own writer is avoided: it imports torch wherever torch is installed."""

import base64
import io
import json

import numpy as np

from bisect_trt.tensors.dtypes import widened
from bisect_trt.tensors.spec import Array, Tensors


def inputs_json(feeds: Tensors) -> bytes:
    """A file for `polygraphy run --load-inputs`."""
    return _compact([{name: _encoded(array) for name, array in feeds.items()}])


def outputs_json(outputs: Tensors, runner: str) -> bytes:
    """A file for `polygraphy run --load-outputs`."""
    arrays = {name: _tagged("LazyArray", values=_encoded(array)) for name, array in outputs.items()}
    iteration = _tagged("IterationResult", outputs=arrays, runtime=None, runner_name=runner)
    return _compact(_tagged("RunResults", lst=[[runner, [iteration]]]))


def _encoded(array: Array) -> dict[str, object]:
    # Polygraphy has no bf16, and saving an object array would pickle it.
    plain = array.astype(str) if array.dtype.kind == "O" else widened(array)
    npy = io.BytesIO()
    np.save(npy, np.asarray(plain, order="C"), allow_pickle=False)
    return _tagged("ndarray", array=base64.b64encode(npy.getbuffer()).decode())


def _tagged(kind: str, **fields: object) -> dict[str, object]:
    return {**fields, "polygraphy_class": kind}


def _compact(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"
