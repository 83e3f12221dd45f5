"""Gives a reproducer to the same TensorRT through ONNX. That tells a converter's bug from TensorRT's own."""

from contextlib import suppress

from bisect_trt.backends.choose import start_workers
from bisect_trt.case.prepare import prepare
from bisect_trt.errors import BisectError
from bisect_trt.graph.convert import to_graph
from bisect_trt.graph.examples import as_tensor
from bisect_trt.graph.tracing import as_module
from bisect_trt.graph.weights import WeightReader
from bisect_trt.judge.judge import judge_run
from bisect_trt.options import Options
from bisect_trt.parallel import Stopped
from bisect_trt.result import Finding, Result
from bisect_trt.settings import TENSORRTS
from bisect_trt.state import RunState


def shows_through_onnx(result: Result, finding: Finding, state: RunState) -> bool | None:
    """None where it cannot be told, as when the export fails, or TensorRT goes wrong in another way."""
    backend = next(
        (name for each in result.runtime.libraries if (name := each.split()[0]) in TENSORRTS), None
    )
    reproducer, settings = finding.reproducer, result.settings
    if (
        not (backend and reproducer and finding.verified)
        or finding.verdict == "precision"
        or state.is_stopped
    ):
        return None
    options = Options(
        precision=settings.weak_precision,
        backend=backend,
        jobs=1,
        allow_tf32=settings.tf32,
        optimization_level=settings.optimization_level,
        workspace=settings.workspace_mib,
        device=settings.device,
        timeout=state.options.timeout,
    )
    graph = to_graph(reproducer.model, WeightReader(None))
    inputs = tuple(as_tensor(reproducer.inputs[name]) for name in graph.inputs)
    with suppress(BisectError, Stopped):
        other = RunState.open(options, start_workers(options))
        try:
            workload = prepare(as_module(graph, "cpu"), inputs, options)
            case = workload.case(workload.samples[0], options.precision, other.engine.can_type_weakly)
            run = other.engine.run(case.build, thorough=True)
        finally:
            other.close()
        if run.failure:
            return run.failure.verdict == finding.verdict or None
        return (finding.verdict == "miscompile" or None) if judge_run(case, run)[1] else False
    return None
