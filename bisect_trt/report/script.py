"""Writes repro.py, with only the parts that its fault needs."""

from pprint import pformat

import numpy as np

from bisect_trt.graph.bodies import with_their_bodies
from bisect_trt.graph.convert import to_graph
from bisect_trt.graph.other_inputs import inputs_to_vary
from bisect_trt.graph.weights import WeightReader
from bisect_trt.messages import steady_parts
from bisect_trt.races import AFTER_OTHER_INPUTS, attempts_for
from bisect_trt.report import layout
from bisect_trt.report.bindings import binding_types, output_types, spare_tolerance
from bisect_trt.report.commands import plugin_files
from bisect_trt.report.templating import render_text
from bisect_trt.result import Reproducer, Result, Tolerance, Verdict
from bisect_trt.settings import TENSORRTS
from bisect_trt.tensors.dtypes import widened

# Each attempt is a fresh process, and takes seconds.
_MOST_ATTEMPTS = 100
_UNVERIFIED_ATTEMPTS = 10
# Upstream's machine may be far slower, and only a hang has a time of its own.
_PATIENCE_SECONDS = 600


def repro_script(result: Result, verdict: Verdict, reproducer: Reproducer) -> str:
    graph = reproducer.model.graph
    converted = to_graph(reproducer.model, WeightReader(None))
    saved_types = {name: widened(array).dtype.name for name, array in reproducer.expected.items()}
    compares = verdict in ("miscompile", "precision")
    # Only a steady wrong result is known to show in the first execution.
    is_plain = (
        compares and reproducer.failures == reproducer.runs and reproducer.condition != AFTER_OTHER_INPUTS
    )
    runs_again = result.runtime.is_tensorrt and not is_plain
    constants = {
        "profile": {each.input: (each.min, each.opt, each.max) for each in reproducer.profile},
        "varied": runs_again and list(inputs_to_vary(converted)),
        "tolerances": {name: _pair(tolerance) for name, tolerance in reproducer.tolerances.items()},
        "spare_tolerance": _pair(spare_tolerance(result)),
        "types": {
            name: kind for name, kind in output_types(reproducer).items() if kind != saved_types.get(name)
        },
        "keep_fp32": sorted(with_their_bodies(converted, reproducer.keep_fp32)),
        "plugins": plugin_files(result.settings),
        "error_parts": _crash_parts(reproducer) if verdict == "crash" else _error_parts(reproducer),
    }
    return render_text(
        layout.SCRIPT_FILE,
        verdict=verdict,
        module=TENSORRTS[result.backend].module if result.runtime.is_tensorrt else None,
        settings=result.settings,
        compares=compares,
        runs_again=runs_again,
        has_fallbacks=result.backend == "tensorrt-rtx" and bool(reproducer.profile),
        has_tactics=bool(reproducer.tactics),
        runs=not reproducer.from_builder,
        has_bf16="bfloat16"
        in [dtype.name for dtype in binding_types([*graph.input, *graph.output]).values()],
        attempts=_attempts(reproducer),
        timeout=reproducer.timeout or _PATIENCE_SECONDS,
        # As Python literals, so that any name stays text.
        **{
            name: pformat(value, width=90, compact=True, sort_dicts=False) if value else None
            for name, value in constants.items()
        },
    )


def _crash_parts(reproducer: Reproducer) -> list[str]:
    """The signal or the CUDA error, or else what TensorRT logged. With none of these, any crash will do."""
    if reproducer.crash_code:
        return [reproducer.crash_code]
    return _error_parts(reproducer) if "Error Code" in (reproducer.message or "") else []


def _error_parts(reproducer: Reproducer) -> list[str]:
    nodes = reproducer.model.graph.node
    names = (name for node in nodes for name in (node.name, *node.input, *node.output))
    return steady_parts(reproducer.message or "", names)


def _attempts(reproducer: Reproducer) -> int:
    """Enough fresh processes to show a fault that comes and goes."""
    if reproducer.failures >= reproducer.runs:
        return 1
    if not reproducer.failures:
        return _UNVERIFIED_ATTEMPTS
    return attempts_for(reproducer.failures / reproducer.runs, _MOST_ATTEMPTS)


def _pair(tolerance: Tolerance) -> tuple[float, ...]:
    """Finite, since inf is no Python literal."""
    return tuple(np.nan_to_num([tolerance.atol, tolerance.rtol]).tolist())
