"""The figures and notes that go with a verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bisect_trt.diagnose.bound import tolerance_for
from bisect_trt.diagnose.compare import distance, is_float
from bisect_trt.diagnose.examine import Examination
from bisect_trt.diagnose.formats import FP32, TF32_UNIT
from bisect_trt.diagnose.yardstick import MARGIN
from bisect_trt.graph.cast import left_in_fp32
from bisect_trt.graph.ops import is_random
from bisect_trt.result import OutputRow, TensorRow

# Two fp32 implementations differ by about 2e-5, and TF32 adds ten times that.
_BEYOND_FP32 = 5e-5


def output_rows(examinations: Sequence[Examination], is_faulty: bool) -> Iterator[OutputRow]:
    ran = [examination for examination in examinations if not examination.run.failure]
    for name in ran[0].bound.expected if ran else ():
        target = ran[0].subject.target
        unit = TF32_UNIT if target.format is FP32 and target.settings.tf32 else target.format.unit
        errors, predicted, tolerances = [], [], []
        for examination in ran:
            expected = examination.bound.expected[name]
            actual, emulated = examination.run.outputs.get(name), examination.survey.outputs.get(name)
            errors.append(distance(actual, expected))
            predicted.append(distance(emulated, expected).error)
            results = [result for result in (actual, emulated) if result is not None]
            tolerances.append(tolerance_for(expected, results, MARGIN * unit))
        tolerance = None if is_faulty else max(tolerances, key=lambda tolerance: tolerance.atol)
        worst = max(error.error for error in errors)
        yield OutputRow(name, worst, max(predicted), max(error.max_abs for error in errors), tolerance)


def tensor_rows(examination: Examination) -> Iterator[TensorRow]:
    inside = examination.inside
    for name, row in examination.survey.rows.items():
        yield replace(row, engine_error=inside.errors.get(name), replay_excess=inside.excess.get(name))


def nodes_left_in_fp32(examination: Examination) -> dict[str, str]:
    subject, target = examination.subject, examination.subject.target
    if target.format is FP32:
        return {}
    reasons = (
        dict.fromkeys(subject.graph.position, "the model has it so")
        if target.is_typed
        else dict(target.pinned)
    )
    reasons |= dict.fromkeys(target.keep_fp32, "it was asked for")
    return left_in_fp32(subject.graph, subject.typed, target.format.dtype, reasons)


def notes(examination: Examination, is_faulty: bool) -> Iterator[str]:
    subject, bound, inside = examination.subject, examination.bound, examination.inside
    graph, held = subject.graph, subject.target.format
    if random := [node.name for node in graph.nodes if is_random(node, graph)]:
        yield f"Random nodes are not blamed, and outputs that depend on them are not compared: {_few(random)}."
    if varying := [name for name in inside.unseen if name not in subject.static]:
        yield f"No engine could be built that returns {_few(varying)}, so these were judged only through later tensors."
    if spoiled := [
        name for name, array in bound.expected.items() if is_float(array) and not np.isfinite(array).all()
    ]:
        yield f"Even in fp32, {_few(spoiled)} holds inf or NaN. Those elements were not judged."
    if is_faulty or not bound.expected:
        return
    emulated, actual = bound.damage(examination.survey.outputs), bound.damage(examination.run.outputs)
    if ((emulated > 1) & (actual <= 1)).any():
        too_large = [row for row in examination.survey.rows.values() if row.max_abs > held.largest]
        where = (
            f" {too_large[0].node!r} reaches {too_large[0].max_abs:.3g}, past {held.name}'s range."
            if too_large
            else ""
        )
        yield f"Risk: rounding after every node spoils the outputs. This engine avoids that, and another may not.{where}"
    elif (actual > 1).any():
        yield "An output is far off, but no one node causes it: the error builds up evenly, or a near tie flips."
    error = max(
        distance(examination.run.outputs.get(name), array).error for name, array in bound.expected.items()
    )
    predicted = max(
        distance(examination.survey.outputs.get(name), array).error for name, array in bound.expected.items()
    )
    if held is FP32 and subject.target.settings.tf32 and min(error, predicted) > _BEYOND_FP32:
        yield f"TF32 explains the gap: the outputs are off by {error:.2g}, and its rounding alone gives {predicted:.2g}."


def _few(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:3]))
    return f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown
