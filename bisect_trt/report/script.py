"""Writes repro.py, with only the parts that its fault needs."""

import math
import re
from pprint import pformat

import numpy as np

from bisect_trt.report import layout
from bisect_trt.report.bindings import binding_types, output_types, spare_tolerance
from bisect_trt.report.commands import plugin_files
from bisect_trt.report.messages import steady_parts
from bisect_trt.report.templating import render_text
from bisect_trt.result import Reproducer, Result, Tolerance, Verdict
from bisect_trt.tensors.dtypes import widened

_MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
_CHANCE_TO_MISS = 0.01
_MAX_ATTEMPTS = 100
_UNVERIFIED_ATTEMPTS = 10
_PATIENCE_SECONDS = 600
_HANG_SECONDS = 120

# What the parser and the builder log. A failure with none of these may come later, on the GPU.
_BUILDER_ERROR = re.compile(r"IBuilder|INetworkDefinition|In node|While parsing|Importer")
_CRASH_KIND = re.compile(r"\bSIG[A-Z]+\b|\bCUDA_ERROR_[A-Z_]+")


def repro_script(result: Result, verdict: Verdict, reproducer: Reproducer) -> str:
    graph, message = reproducer.model.graph, reproducer.message or ""
    seconds = re.search(r"(\d+(?:\.\d+)?) ?s(?:econds?)?\b", message)
    hang_seconds = math.ceil(float(seconds[1])) if seconds else _HANG_SECONDS
    saved_types = {name: widened(array).dtype.name for name, array in reproducer.expected.items()}
    constants = {
        "tolerances": {name: _pair(tolerance) for name, tolerance in reproducer.tolerances.items()},
        "spare_tolerance": _pair(spare_tolerance(result)),
        "types": {
            name: kind for name, kind in output_types(reproducer).items() if kind != saved_types.get(name)
        },
        "keep_fp32": list(reproducer.keep_fp32),
        "plugins": plugin_files(result.settings),
        "error_parts": _crash_parts(reproducer) if verdict == "crash" else steady_parts(reproducer),
    }
    return render_text(
        layout.SCRIPT_FILE,
        verdict=verdict,
        module=_MODULES.get(result.backend),
        settings=result.settings,
        compares=verdict in ("miscompile", "precision"),
        runs=not (verdict == "build_failure" and _BUILDER_ERROR.search(message)),
        has_bf16="bfloat16"
        in [dtype.name for dtype in binding_types([*graph.input, *graph.output]).values()],
        attempts=_attempts(reproducer),
        timeout=hang_seconds if verdict == "hang" else _PATIENCE_SECONDS,
        # As Python literals, so that any name stays text.
        **{
            name: pformat(value, width=90, compact=True, sort_dicts=False) if value else None
            for name, value in constants.items()
        },
    )


def _crash_parts(reproducer: Reproducer) -> list[str]:
    """The signal or the CUDA error, or else what TensorRT logged. With none of these, any crash will do."""
    message = reproducer.message or ""
    return _CRASH_KIND.findall(message)[:1] or (steady_parts(reproducer) if "Error Code" in message else [])


def _attempts(reproducer: Reproducer) -> int:
    """Enough fresh processes to show a fault that comes and goes."""
    if reproducer.failures >= reproducer.runs:
        return 1
    if not reproducer.failures:
        return _UNVERIFIED_ATTEMPTS
    # One more run than was made, since a rate from few runs may be too high.
    rate = reproducer.failures / (reproducer.runs + 1)
    return min(math.ceil(math.log(_CHANCE_TO_MISS, 1 - rate)), _MAX_ATTEMPTS)


def _pair(tolerance: Tolerance) -> tuple[float, ...]:
    """Finite, since inf is no Python literal."""
    return tuple(np.nan_to_num([tolerance.atol, tolerance.rtol]).tolist())
