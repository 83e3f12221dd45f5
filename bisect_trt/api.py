"""The library's entry points."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from bisect_trt.backends.choose import choose_backend
from bisect_trt.backends.protocol import Backend
from bisect_trt.options import Options
from bisect_trt.progress import Listener, Tracker
from bisect_trt.report.live import show_progress
from bisect_trt.result import Result
from bisect_trt.settings import Precision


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
    arguments = {**locals(), "shapes": shapes or {}}
    options = Options(**{name: arguments[name] for name in Options.__dataclass_fields__})
    choice = choose_backend(options)
    with show_progress(verbose) if progress is True else nullcontext(progress or None) as listener:
        tracker = Tracker(listener)
        # Imported only now, so that onnx loads while the workers do.
        from bisect_trt.pipeline import run_pipeline

        return run_pipeline(model, inputs, options, choice, tracker)


def assert_healthy(
    model: Any, inputs: Any = None, precision: Precision | None = None, **options: Any
) -> Result:
    """An accuracy test with no tolerance to tune. It also fails if TensorRT was wanted and is not there."""
    result = bisect(model, inputs, precision, **{"progress": False, **options})
    if result.verdict != "healthy":
        raise AssertionError(str(result))
    return result
