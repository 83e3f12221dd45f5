"""The sentences that go with a verdict."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from bisect_trt.case.bound import OUTPUT_BOUND
from bisect_trt.case.emulated import emulated_outputs
from bisect_trt.case.prepare import Workload
from bisect_trt.errors import BisectError
from bisect_trt.graph.formats import FP16, FP32
from bisect_trt.graph.ops import is_random
from bisect_trt.judge.allowance import MARGIN
from bisect_trt.judge.judge import judge
from bisect_trt.judge.observation import Observation
from bisect_trt.parallel import Stopped, checkpoint
from bisect_trt.precision.faults import precision_faults
from bisect_trt.precision.search import Fp32Search
from bisect_trt.result import Cure, Finding
from bisect_trt.settings import Precision
from bisect_trt.state import RunState
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.text import few_names

# Two fp32 implementations differ by about 2e-5, and TF32 adds ten times that.
_BEYOND_FP32 = 5e-5
# Rounding the weights to a second type takes as much memory again.
_MOST_BYTES_TWICE = 1 << 30


def all_notes(
    observations: Sequence[Observation],
    findings: Sequence[Finding],
    cure: Cure | None,
    workload: Workload,
    state: RunState,
) -> Iterator[str]:
    observation = observations[findings[0].sample if findings else 0]
    yield from _run_notes(workload, observation, cure)
    with suppress(Stopped):
        is_imprecise = any(finding.verdict == "precision" for finding in findings)
        if is_imprecise and (precision := precision_faults(observation, state)):
            yield from () if cure else _why_no_cure(observation, precision.search, state)
            yield from other_type_notes(observations, workload, state)
    yield from _sample_notes(observation, bool(findings))


def other_type_notes(observations: Sequence[Observation], workload: Workload, state: RunState) -> list[str]:
    """Says so if the other 16-bit type has no precision fault."""
    case, engine = observations[0].case, state.engine
    size = sum(array.nbytes for array in case.graph.constants.values())
    if case.target.is_typed or case.target.format is FP32 or size > _MOST_BYTES_TWICE or not engine.can.build:
        return []
    other: Precision = "bf16" if case.target.format is FP16 else "fp16"

    def is_healthy(observation: Observation) -> bool:
        checkpoint()
        try:
            recast = workload.case(workload.samples[observation.sample], other, engine.can_type_weakly)
            if (observation.bound.damage(emulated_outputs(recast)) > 1).any():
                return False
            outputs = engine.run(recast.build).outputs
        except BisectError:  # Such as a GPU without bf16.
            return False
        return not ((observation.bound.damage(outputs) > 1).any() or judge(recast, outputs).deviations)

    if all(state.cache.answer((other, each.case.key), partial(is_healthy, each)) for each in observations):
        return [f"In {other} the outputs are healthy, with no cure needed."]
    return []


def _run_notes(workload: Workload, observation: Observation, cure: Cure | None) -> Iterator[str]:
    if workload.inputs_made_up:
        yield "The inputs were made up. Real ones may reach values that these do not."
    if workload.unobserved:
        yield f"These outputs were not saved, so they were not judged: {few_names(workload.unobserved)}."
    if cure and not cure.minimal:
        yield "So many nodes have to stay in fp32 that they were tried in runs. A few may not need to."
    if cure and cure.error > OUTPUT_BOUND and not observation.bound.tolerance:
        yield "No one node causes the error that the cure leaves: it builds up, or a near tie flips."
    if cure and cure.keep_fp32 and observation.case.target.is_weak:
        yield "With weak typing the cure lies in the build options, and fixed.onnx is still fp32."
    if workload.is_from_torch and not workload.observed:
        yield "Torch-TensorRT's own converters were not exercised. To judge its outputs, pass observed=."


def _why_no_cure(observation: Observation, search: Fp32Search, state: RunState) -> Iterator[str]:
    case = observation.case

    def is_within_bound(force_tf32: bool) -> bool:
        return not (observation.bound.damage(emulated_outputs(case.in_fp32(), force_tf32)) > 1).any()

    kept = search.cure
    checkpoint()
    if kept and not state.engine.can.build:
        yield f"On the emulator, keeping these in fp32 cures it. No engine ran it: {', '.join(kept.nodes)}."
    elif kept:
        yield f"Fp32Search {few_names(kept.nodes)} in fp32 should cure this sample, but it failed the check."
    else:
        if search.nearby:
            yield f"Fp32Search {few_names(search.nearby)} in fp32 lessens the error, but leaves a fault."
        if case.target.settings.tf32 and not is_within_bound(True) and is_within_bound(False):
            yield "With every node in fp32, TF32 still puts the outputs past the bound. --fp32 turns it off."


def _sample_notes(observation: Observation, is_faulty: bool) -> Iterator[str]:
    case, bound = observation.case, observation.bound
    graph, held = case.as_given.graph, case.target.format
    if random := [node.name for node in graph.nodes if is_random(node, graph)]:
        handling = "every run was fed the same draws in their place"
        if not case.whole:
            handling = "outputs computed from them were not compared"
        yield f"Random nodes are not blamed, and {handling}: {few_names(random)}."
    if ties := [name for name in case.fed if name not in random]:
        yield f"A near tie changes an output's shape, so every run was fed fp32's choices: {few_names(ties)}."
    if varying := [name for name in observation.marked.unseen if name not in case.static]:
        yield f"No engine would return {few_names(varying)}, so these were judged only through later tensors."
    if spoiled := [
        name
        for name, array in bound.expected.items()
        if is_float(array.dtype) and not np.isfinite(array).all()
    ]:
        yield f"Even in fp32, {few_names(spoiled)} holds inf or NaN. Those elements were not judged."
    if observation.is_miscompiled or not bound.expected:
        return
    emulated, actual = observation.emulated_damage, observation.damage
    if ((emulated > 1) & (actual <= 1)).any() and not is_faulty:
        where = _harmful_overflow(observation, bound.past(emulated))
        yield f"Risk: rounding after every node spoils the outputs, so another engine may be wrong.{where}"
    elif (actual > 1).any() and not is_faulty:
        yield (
            "An output is far off, but no one node is at fault: error builds up, or a near tie flips. "
            "With --atol, you get the nodes to keep in fp32 for a bound of your own."
        )
    if held is FP32 and (error := bound.worst_error(observation.run.outputs)) > _BEYOND_FP32:
        predicted = bound.worst_error(emulated_outputs(case, force_tf32=True))
        unasked = "" if case.target.settings.tf32 else ", though it was not asked for"
        if error < MARGIN * predicted:
            yield f"TF32 explains the gap{unasked}: the error is {error:.2g}, and TF32 gives {predicted:.2g}."


def _harmful_overflow(observation: Observation, outputs: Sequence[str]) -> str:
    """The first overflow whose error is not absorbed on its way to `outputs`, as an attention mask's is."""
    rows, held = observation.emulated.rows, observation.case.target.format
    for node in observation.emulated.ruined_path(observation.case.graph, outputs):
        largest = max((rows[name].max_abs for name in node.writes if name in rows), default=0)
        if largest > held.largest:
            return f" {node.name!r} reaches {largest:.3g}, past {held.name}'s range."
    return ""
