"""The figures and notes that go with a verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bisect_trt.diagnose.bound import OUTPUT_BOUND, Bound, tolerance_for
from bisect_trt.diagnose.compare import distance, is_float
from bisect_trt.diagnose.examine import Examination
from bisect_trt.diagnose.keeping import Keeping
from bisect_trt.diagnose.survey import emulated_outputs
from bisect_trt.diagnose.yardstick import MARGIN
from bisect_trt.graph.cast import left_in_fp32
from bisect_trt.graph.formats import FP32, TF32_UNIT
from bisect_trt.graph.ops import is_random
from bisect_trt.report.text import some
from bisect_trt.result import Cure, OutputRow, TensorRow
from bisect_trt.steps.intake import Intake
from bisect_trt.steps.locate import Located
from bisect_trt.tensors.spec import Tensors

# Two fp32 implementations differ by about 2e-5, and TF32 adds ten times that.
_BEYOND_FP32 = 5e-5


def output_rows(examinations: Sequence[Examination], is_faulty: bool) -> Iterator[OutputRow]:
    ran = [examination for examination in examinations if not examination.run.failure]
    for name in dict.fromkeys(name for examination in ran for name in examination.bound.expected):
        target = ran[0].subject.target
        unit = TF32_UNIT if target.format is FP32 and target.settings.tf32 else target.format.unit
        errors, predicted, tolerances = [], [], []
        for examination in (each for each in ran if name in each.bound.expected):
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
    subject, target = examination.subject.as_given, examination.subject.target
    if target.format is FP32:
        return {}
    reasons = (
        dict.fromkeys(subject.graph.position, "the model has it so")
        if target.is_typed
        else dict(target.pinned)
    )
    reasons |= dict.fromkeys(target.keep_fp32, "it was asked for")
    return left_in_fp32(subject.graph, subject.typed, target.format.dtype, reasons)


def run_notes(intake: Intake, located: Located, cure: Cure | None) -> Iterator[str]:
    if intake.inputs_made_up:
        yield "The inputs were made up. Real ones may reach values that these do not."
    if intake.unobserved:
        yield f"These outputs were not saved, so they were not judged: {_few(intake.unobserved)}."
    if cure and not cure.minimal:
        yield "So many nodes have to stay in fp32 that they were tried in runs. A few may not need to."
    if cure and cure.error > OUTPUT_BOUND and not located.examination.bound.tolerance:
        yield "No one node causes the error that the cure leaves: it builds up, or a near tie flips."
    if cure and cure.keep_fp32 and located.examination.subject.target.is_weak:
        yield "With weak typing the cure lies in the build options, and fixed.onnx is still fp32."
    if intake.is_from_torch and not intake.observed:
        yield "Torch-TensorRT's own converters were not exercised. To judge its outputs, pass observed=."


def why_no_cure(intake: Intake, examination: Examination, keeping: Keeping) -> Iterator[str]:
    subject = examination.subject

    def is_within_bound(force_tf32: bool) -> bool:
        return not (examination.bound.damage(emulated_outputs(subject.in_fp32(), force_tf32)) > 1).any()

    kept = keeping.cure()
    intake.engine.raise_if_stopped()
    if kept and intake.observed:
        yield f"On the emulator, keeping these in fp32 cures it. No engine ran it: {', '.join(kept.nodes)}."
    elif kept:
        yield f"Keeping {_few(kept.nodes)} in fp32 should cure this sample, but it failed the check."
    else:
        if keeping.nearby:
            yield f"Keeping {_few(keeping.nearby)} in fp32 lessens the error, but leaves a fault."
        if subject.target.settings.tf32 and not is_within_bound(True) and is_within_bound(False):
            yield "With every node in fp32, TF32 still puts the outputs past the bound. --fp32 turns it off."


def notes(examination: Examination, is_faulty: bool) -> Iterator[str]:
    subject, bound, inside = examination.subject, examination.bound, examination.inside
    graph, held = subject.as_given.graph, subject.target.format
    if random := [node.name for node in graph.nodes if is_random(node, graph)]:
        handling = "every run was fed the same draws in their place"
        if not subject.whole:
            handling = "outputs computed from them were not compared"
        yield f"Random nodes are not blamed, and {handling}: {_few(random)}."
    if ties := [name for name in subject.fed if name not in random]:
        yield f"A near tie changes an output's shape, so every run was fed fp32's choices: {_few(ties)}."
    if varying := [name for name in inside.unseen if name not in subject.static]:
        yield f"No engine would return {_few(varying)}, so these were judged only through later tensors."
    if spoiled := [
        name for name, array in bound.expected.items() if is_float(array) and not np.isfinite(array).all()
    ]:
        yield f"Even in fp32, {_few(spoiled)} holds inf or NaN. Those elements were not judged."
    if examination.is_miscompiled or not bound.expected:
        return
    emulated, actual = examination.emulated_damage, examination.damage
    if ((emulated > 1) & (actual <= 1)).any() and not is_faulty:
        where = _harmful_overflow(examination, bound.past(emulated))
        yield f"Risk: rounding after every node spoils the outputs, so another engine may be wrong.{where}"
    elif (actual > 1).any() and not is_faulty:
        yield (
            "An output is far off, but no one node is at fault: error builds up, or a near tie flips. "
            "With --atol, you get the nodes to keep in fp32 for a bound of your own."
        )
    if held is FP32 and (error := _worst_error(bound, examination.run.outputs)) > _BEYOND_FP32:
        predicted = _worst_error(bound, emulated_outputs(subject, force_tf32=True))
        unasked = "" if subject.target.settings.tf32 else ", though it was not asked for"
        if error < MARGIN * predicted:
            yield f"TF32 explains the gap{unasked}: the error is {error:.2g}, and TF32 gives {predicted:.2g}."


def _harmful_overflow(examination: Examination, outputs: Sequence[str]) -> str:
    """The first overflow whose error is not absorbed on its way to `outputs`, as an attention mask's is."""
    rows, held = examination.survey.rows, examination.subject.target.format
    for node in examination.survey.ruined_path(examination.subject.graph, outputs):
        largest = max((rows[name].max_abs for name in node.writes if name in rows), default=0)
        if largest > held.largest:
            return f" {node.name!r} reaches {largest:.3g}, past {held.name}'s range."
    return ""


def _worst_error(bound: Bound, outputs: Tensors) -> float:
    return max(distance(outputs.get(name), array).error for name, array in bound.expected.items())


def _few(names: Sequence[str]) -> str:
    return some(list(map(repr, names)), 3)
