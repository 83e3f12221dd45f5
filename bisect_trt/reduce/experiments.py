"""Small changes to a reproducer, which tell what the fault depends on."""

from dataclasses import dataclass

import numpy as np
import onnx.reference

from bisect_trt.case.case import Case
from bisect_trt.compare import distance
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.cast import widen
from bisect_trt.graph.export import to_model
from bisect_trt.graph.formats import FP32
from bisect_trt.judge.judge import judge_run
from bisect_trt.parallel import in_parallel
from bisect_trt.result import Verdict
from bisect_trt.state import RunState

# Each is a build, and a reproducer with more tensors than this is past explaining anyway.
_MOST_MARKS = 16
# onnx's evaluator loops in Python.
_MOST_EVALUATED = 200_000
# Two fp32 implementations differ by far less.
_SAME = 1e-3


@dataclass(frozen=True)
class Experiments:
    vanishes_in_fp32: bool = False
    # Tensors whose marking makes the fault go, and those that came out right when marked while it stayed.
    hiding: tuple[str, ...] = ()
    cleared: tuple[str, ...] = ()
    references_agree: bool | None = None


def experiment(case: Case, verdict: Verdict, attempts: int, state: RunState) -> Experiments:
    if verdict == "precision":
        return Experiments()
    inner = [name for name in case.graph.tensors if name not in case.graph.outputs][:_MOST_MARKS]

    def wrong_tensors(changed: Case) -> set[str] | None:
        """None if the engine gave no result."""
        for _ in range(attempts):
            run = state.engine.run(changed.build, impatient=True)
            if run.failure:
                return None
            if wrong := {deviation.tensor for deviation in judge_run(changed, run)[1]}:
                return wrong
        return set()

    changes = [case.marking([name]) for name in inner]
    changes += [] if case.target.format is FP32 else [case.in_fp32()]
    outcomes = in_parallel(wrong_tensors, changes, state.jobs)
    marked = dict(zip(inner, outcomes, strict=False))
    return Experiments(
        vanishes_in_fp32=outcomes[len(inner) :] == [set()],
        hiding=tuple(name for name, wrong in marked.items() if wrong == set()),
        cleared=tuple(name for name, wrong in marked.items() if wrong and name not in wrong),
        references_agree=_references_agree(case) if verdict == "miscompile" else None,
    )


def _references_agree(case: Case) -> bool | None:
    graph = widen(case.graph)
    if (
        sum(graph.type_of(name).size for name in (*graph.inputs, *graph.constants, *graph.producer))
        > _MOST_EVALUATED
    ):
        return None
    feeds = {name: as_type(array, graph.types[name].numpy) for name, array in case.feeds.items()}
    try:
        with np.errstate(all="ignore"):
            results = onnx.reference.ReferenceEvaluator(to_model(graph)).run(None, feeds)
    except Exception:  # It lacks some operators, and raises whatever numpy does.
        return None
    pairs = zip(results, case.expected.values(), strict=True)
    return all(distance(np.asarray(result), expected).error < _SAME for result, expected in pairs)
