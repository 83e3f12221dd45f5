"""Bisects what a compiler makes of a torch module, with no ONNX in between."""

from typing import Any

from bisect_trt.backends.pool import Pool
from bisect_trt.errors import InputError
from bisect_trt.graph.tracing import is_torch, require
from bisect_trt.options import Options
from bisect_trt.progress import Tracker
from bisect_trt.result import Result

_FOR_ONNX = ("observed", "engine", "reference", "plugins", "min_shapes", "opt_shapes", "max_shapes")


def run_compiled(
    source: Any, inputs: Any, options: Options, workers: Pool | None, tracker: Tracker
) -> Result:
    if not is_torch(source):
        raise InputError("A torch compiler takes a torch module, an exported program or a .pt2 file.")
    if unfit := [name for name in _FOR_ONNX if getattr(options, name) not in (None, (), {})]:
        raise InputError(f"{unfit[0].replace('_', '-')} cannot be used with torch-tensorrt or compile.")
    require("torch")
    # The package's other files import torch.
    from bisect_trt.torch_route.run import run_on_operators

    return run_on_operators(source, inputs, options, workers, tracker)
