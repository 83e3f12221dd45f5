"""The library's entry points."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any

from bisect_trt.advice.environments import other_pythons, with_other_runs
from bisect_trt.backends.choose import start_workers
from bisect_trt.backends.protocol import Backend
from bisect_trt.batch import check_in_turn
from bisect_trt.errors import InputError
from bisect_trt.options import Options, with_keywords
from bisect_trt.progress import Tracker
from bisect_trt.report.live import show_progress
from bisect_trt.result import Result
from bisect_trt.settings import Precision
from bisect_trt.trtexec.call import read_call

if TYPE_CHECKING:
    from bisect_trt.report.checklist import Checklist


def bisect(
    model: Any = None,
    inputs: Any = None,
    precision: Precision | None = None,
    backend: str | Backend | None = None,
    jobs: int | None = None,
    *,
    trtexec: str | None = None,
    **options: Any,
) -> Result:
    """Find out whether an engine is wrong, where, why, and how to fix it.

    `model` is a path, an onnx.ModelProto or a torch module. `inputs` is a dict of arrays, a file, a
    folder or a pattern, or any iterable of samples. The keywords mirror the command's flags. Nothing is
    written until `Result.save`, except the probes that `resume` names a file for.
    """
    return run(*read_call(model, inputs, trtexec, precision=precision, backend=backend, jobs=jobs, **options))


# So that help() and a notebook list the keywords, which are declared only in Options.
bisect.__signature__ = with_keywords(signature(bisect))  # type: ignore[attr-defined]


def bisect_each(
    cases: Mapping[str, tuple[Any, Any]], precision: Precision | None = None, **options: Any
) -> "Checklist":
    """Check a model and its inputs for each label, with the same workers and the keywords of `bisect`."""
    from bisect_trt.report.checklist import Checklist

    if not isinstance(cases, Mapping) or not all(type(c) is tuple and len(c) == 2 for c in cases.values()):
        raise InputError("cases must be a dict that maps each label to a (model, inputs) tuple.")
    keywords: dict[str, Any] = {"precision": precision, **options}
    checks = [(label, partial(run, *read_call(*case, **keywords))) for label, case in cases.items()]
    shared = read_call(None, None, **keywords).options
    return Checklist(zip(cases, check_in_turn(checks, shared), strict=True))


def assert_healthy(
    model: Any = None, inputs: Any = None, precision: Precision | None = None, **options: Any
) -> Result:
    """An accuracy test with no tolerance to tune. It also fails if TensorRT was wanted and is not there."""
    __tracebackhide__ = True  # pytest then shows the caller's line.
    result = bisect(model, inputs, precision, **{"progress": False, **options})
    if result.verdict != "healthy":
        raise AssertionError(str(result))
    return result


def run(model: Any, inputs: Any, options: Options) -> Result:
    """What the library and the command both call."""
    # Saved outputs are judged with no engine, but where they are wrong one is built to compare.
    workers = start_workers(replace(options, observed=None))
    pythons = other_pythons(options)
    progress = options.progress
    with show_progress(options.verbose) if progress is True else nullcontext(progress or None) as listener:
        tracker = Tracker(listener)
        tracker.begin("load")
        # Imported only now, so that onnx loads while the workers do.
        from bisect_trt.outside.run import run_outside
        from bisect_trt.pipeline import run_pipeline
        from bisect_trt.state import RunState
        from bisect_trt.tensors.paths import paths_among

        if options.is_compiled:
            from bisect_trt.torch_route import run_compiled

            result = run_compiled(model, inputs, options, workers, tracker)
        elif options.observed is None and options.engine is None:
            result = run_pipeline(model, inputs, RunState.open(options, workers, tracker))
        else:
            result = run_outside(model, inputs, options, workers, tracker)
        result = with_other_runs(result, pythons, options)
        sources = [model, inputs, options.reference, options.observed, options.engine]
        return replace(result, paths_read=paths_among(sources))
