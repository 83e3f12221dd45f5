"""The library's entry points."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from bisect_trt.backends.choose import choose_backend
from bisect_trt.backends.protocol import Backend
from bisect_trt.batch import check_in_turn
from bisect_trt.errors import InputError
from bisect_trt.options import Options
from bisect_trt.progress import Listener, Tracker
from bisect_trt.report.live import show_progress
from bisect_trt.result import Result
from bisect_trt.settings import Precision

if TYPE_CHECKING:
    from bisect_trt.report.checklist import Checklist


def bisect(
    model: Any,
    inputs: Any = None,
    precision: Precision | None = None,
    backend: str | Backend | None = None,
    jobs: int | None = None,
    *,
    reference: Any = None,
    observed: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    keep_fp32: Sequence[str] = (),
    atol: float | None = None,
    rtol: float | None = None,
    anonymize: bool = False,
    include_data: bool = False,
    strongly_typed: bool = False,
    plugins: Sequence[str | os.PathLike[str]] = (),
    optimization_level: int | None = None,
    workspace: int | None = None,
    device: int = 0,
    time_limit: float | None = None,
    timeout: float | None = None,
    resume: str | os.PathLike[str] | None = None,
    progress: bool | Listener = True,
    verbose: bool = False,
) -> Result:
    """Find out whether an engine is wrong, where, why, and how to fix it.

    `model` is a path, an onnx.ModelProto or a torch module. `inputs` is a path, a dict of arrays, or a list
    of either for several samples. The keywords mirror the command's flags. Nothing is written until
    `Result.save`, except the probes that `resume` names a file for.
    """
    return run(model, inputs, Options.among(locals()))


def bisect_each(
    cases: Mapping[str, tuple[Any, Any]], precision: Precision | None = None, **options: Any
) -> "Checklist":
    """Check a model and its inputs for each label, with the same workers and the keywords of `bisect`."""
    from bisect_trt.report.checklist import Checklist

    if not isinstance(cases, Mapping) or not all(type(c) is tuple and len(c) == 2 for c in cases.values()):
        raise InputError("cases must be a dict that maps each label to a (model, inputs) tuple.")
    shared = Options(precision, **options)
    checks = [(label, partial(run, model, inputs, shared)) for label, (model, inputs) in cases.items()]
    return Checklist(zip(cases, check_in_turn(checks, shared), strict=True))


def assert_healthy(
    model: Any, inputs: Any = None, precision: Precision | None = None, **options: Any
) -> Result:
    """An accuracy test with no tolerance to tune. It also fails if TensorRT was wanted and is not there."""
    __tracebackhide__ = True  # pytest then shows the caller's line.
    result = bisect(model, inputs, precision, **{"progress": False, **options})
    if result.verdict != "healthy":
        raise AssertionError(str(result))
    return result


def run(model: Any, inputs: Any, options: Options) -> Result:
    """What the library and the command both call."""
    choice = choose_backend(options)
    progress = options.progress
    with show_progress(options.verbose) if progress is True else nullcontext(progress or None) as listener:
        tracker = Tracker(listener)
        tracker.begin("load")
        # Imported only now, so that onnx loads while the workers do.
        from bisect_trt.pipeline import run_pipeline

        return run_pipeline(model, inputs, options, choice, tracker)
