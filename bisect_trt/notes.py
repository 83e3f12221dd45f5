"""The sentences that go with a verdict."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from bisect_trt.case.case import Case
from bisect_trt.case.choices import is_tie
from bisect_trt.case.emulated import emulated_outputs, on_emulator
from bisect_trt.case.order import lists_rows, reordered
from bisect_trt.case.prepare import Workload
from bisect_trt.case.samples import SampleSet
from bisect_trt.errors import BisectError
from bisect_trt.graph.bodies import is_glue, own_name
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.formats import FP16, FP32
from bisect_trt.graph.model import all_nodes
from bisect_trt.graph.ops import RESHAPES, is_random
from bisect_trt.graph.quantizers import quantizer_names
from bisect_trt.judge.allowance import MARGIN
from bisect_trt.judge.observation import Observation, Observations
from bisect_trt.locate.screen import is_healthy_throughout
from bisect_trt.opaque.report import opaque_notes, other_domain_notes
from bisect_trt.parallel import Stopped, checkpoint
from bisect_trt.precision.faults import precision_faults
from bisect_trt.precision.search import Fp32Search
from bisect_trt.quantization.notes import quantization_notes
from bisect_trt.report.wording import ranges
from bisect_trt.result import Cure, Finding
from bisect_trt.settings import Precision
from bisect_trt.state import RunState
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.text import count, few_names, number, some

# Two fp32 implementations differ by about 2e-5, and TF32 adds ten times that.
_BEYOND_FP32 = 5e-5
# Rounding the weights to a second type takes as much memory again.
_MOST_BYTES_TWICE = 1 << 30
# Each gets a note of its own.
_MOST_CHOICES = 3


def all_notes(
    observations: Observations,
    shown: Observation,
    findings: Sequence[Finding],
    cure: Cure | None,
    state: RunState,
) -> Iterator[str]:
    """`shown` is the observation that the result's tensors are from."""
    is_faulty = any(not finding.harmless for finding in findings)
    yield from _run_notes(observations.samples.workload, shown, cure)
    yield from _profile_notes(observations)
    yield from _branch_notes(observations)
    yield from quantization_notes(observations.samples.workload, shown.case)
    if opaque := observations.samples.workload.opaque:
        yield from opaque_notes(opaque, has_cure=bool(cure))
    if not observations.samples.workload.is_from_torch:
        yield from other_domain_notes(shown.case)
    if any(finding.verdict == "precision" and finding.cause != "quantization" for finding in findings):
        with suppress(Stopped):
            faults = ((each, precision_faults(each, state)) for each in observations.views)
            if not cure and (first := next(((each, found) for each, found in faults if found), None)):
                yield from _why_no_cure(first[0], first[1].search, state)
            yield from other_type_notes(observations, state)
    yield from _sample_notes(shown, is_faulty)
    if steady := next((each for each in observations if each.case.ties), None):
        yield from _choice_notes(observations.of(steady.sample), steady, is_faulty)


def other_type_notes(observations: Observations, state: RunState) -> list[str]:
    """Says so if the other 16-bit type has no precision fault."""
    case, engine, workload = observations.of(0).case, state.engine, observations.samples.workload
    size = sum(array.nbytes for array in case.graph.constants.values())
    if case.target.is_typed or case.target.format is FP32 or size > _MOST_BYTES_TWICE or not engine.can.build:
        return []
    if workload.opaque and workload.opaque.unjudged:
        return []
    other: Precision = "bf16" if case.target.format is FP16 else "fp16"

    def is_healthy() -> bool:
        try:
            recast = replace(workload, options=replace(workload.options, precision=other))
            return is_healthy_throughout(SampleSet(recast, engine.can_type_weakly), state)
        except BisectError:  # Such as a GPU without bf16.
            return False

    is_advised = state.cache.answer(("healthy in", other), is_healthy)
    return [f"In {other} the outputs are healthy, with no cure needed."] * is_advised


def _run_notes(workload: Workload, observation: Observation, cure: Cure | None) -> Iterator[str]:
    if workload.inputs_made_up:
        yield "The inputs were made up. Real ones may reach values that these do not."
    if workload.unobserved:
        yield f"These outputs were not saved, so they were not judged: {few_names(workload.unobserved)}."
    if cure and cure.keep_fp32 and observation.case.target.is_weak:
        yield "With weak typing the cure lies in the build options, and fixed.onnx is still fp32."
    if workload.is_from_torch and not workload.observed:
        yield "The module went through ONNX. To test Torch-TensorRT itself, use the backend torch-tensorrt."


def _profile_notes(observations: Observations) -> Iterator[str]:
    samples = observations.samples
    if samples.profile and not samples.workload.profile:
        yield (
            f"Two engines were built: one pinned to the inputs' shapes, and one for "
            f"{ranges(samples.profile)}. To test your own range, pass --min-shapes, --opt-shapes "
            "and --max-shapes."
        )
    if samples.missed_points:
        yield (
            "onnxruntime cannot run the inputs when they are resized to the "
            f"{' and '.join(samples.missed_points)} shapes. Give samples of those shapes."
        )


def _branch_notes(observations: Observations) -> Iterator[str]:
    """Only where every sample was looked into."""
    if len({each.sample for each in observations}) < len(observations.samples.workload.samples):
        return
    ran = {own_name(name) for view in observations.views for name in view.case.graph.position}
    graph = observations.of(0).case.graph
    untaken = [
        f"the {key.removesuffix('_branch')} branch of {node.name}"
        for node in graph.at_any_depth.values()
        for key, body in node.bodies.items()
        if node.op == "If"
        and observations.of(0).parts
        and ran.isdisjoint(n.name for n in all_nodes(body.nodes))
        if any(inner.op not in RESHAPES for inner in body.nodes)
    ]
    if untaken:
        yield f"No sample takes {some(untaken, _MOST_CHOICES)}, so the verdict says nothing of that."


def _why_no_cure(observation: Observation, search: Fp32Search, state: RunState) -> Iterator[str]:
    case = observation.case

    def is_within_bound(force_tf32: bool) -> bool:
        damage = observation.criterion.measure(case, partial(Case.in_fp32, tf32=force_tf32), on_emulator)
        return not (damage > 1).any()

    kept = list(dict.fromkeys(own_name(name) for name in search.cure or () if not is_glue(name)))
    checkpoint()
    if kept and not state.engine.can.build:
        yield f"On the emulator, keeping these in fp32 cures it. No engine ran it: {', '.join(kept)}."
    elif kept:
        yield f"Keeping {few_names(kept)} in fp32 should cure this sample, but it failed the check."
    else:
        if search.nearby:
            yield f"Keeping {few_names(search.nearby)} in fp32 lessens the error, but leaves a fault."
        if case.target.settings.tf32 and not is_within_bound(True) and is_within_bound(False):
            yield "With every node in fp32, TF32 still puts the outputs past the bound. --fp32 turns it off."


def _sample_notes(observation: Observation, is_faulty: bool) -> Iterator[str]:
    case, criterion = observation.case, observation.criterion
    graph, held = case.as_given.graph, case.target.format
    if random := [node.name for node in graph.nodes if is_random(node, graph)]:
        handling = "every run was fed the same draws in their place"
        if not case.whole:
            handling = "outputs computed from them were not compared"
        yield f"Random nodes are not blamed, and {handling}: {few_names(random)}."
    if varying := [name for name in observation.marked.unseen if name not in case.static]:
        yield f"No engine would return {few_names(varying)}, so these were judged only through later tensors."
    if spoiled := [
        name
        for name, array in criterion.expected.items()
        if is_float(array.dtype) and not np.isfinite(array).all()
    ]:
        yield f"Even in fp32, {few_names(spoiled)} holds inf or NaN. Those elements only have to stay so."
    if observation.is_miscompiled or not criterion.expected:
        return
    risky = criterion.past(np.where(observation.damage <= 1, observation.emulated_damage, 0))
    # A near tie that only the emulator flips is no risk.
    if risky and not is_faulty and not any(is_tie(case, node) for node in ancestors(case.graph, risky)):
        where = _harmful_overflow(observation, risky)
        yield f"Risk: rounding after every node spoils the outputs, so another engine may be wrong.{where}"
    is_tf32_possible = held is FP32 and case.target.may_use_tf32 and not quantizer_names(graph)
    if is_tf32_possible and (error := criterion.worst_error(observation.run.outputs)) > _BEYOND_FP32:
        predicted = criterion.worst_error(emulated_outputs(case, force_tf32=True))
        unasked = "" if case.target.settings.tf32 else ", though it was not asked for"
        if error < MARGIN * predicted:
            yield f"TF32 explains the gap{unasked}: the error is {error:.2g}, and TF32 gives {predicted:.2g}."


def _choice_notes(own: Observation, steady: Observation, is_faulty: bool) -> Iterator[str]:
    """`own` is the model as it is, and `steady` its copy with fixed choices."""
    flipped = {
        name: each for name, each in steady.criterion.flips(steady.run.outputs).items() if each.changed
    }
    for name, each in islice(flipped.items(), _MOST_CHOICES):
        verdict = "" if is_faulty else " Each is a near tie, and all else is within the bound."
        share = f"{each.changed:,} of {count(each.of, 'choice')} ({number(100 * each.share, 2)}%)"
        yield f"Rounding changes {share} at {name!r}.{verdict}"
    criterion = replace(own.criterion, deferred=frozenset())
    ordered = reordered(own.case.graph, own.run.outputs, criterion.expected, lists_rows)
    if mended := sorted(
        set(criterion.past(criterion.damage(own.run.outputs))).difference(
            criterion.past(criterion.damage(ordered))
        )
    ):
        yield f"The same rows come back in another order in {few_names(mended)}. Sort them to compare."


def _harmful_overflow(observation: Observation, outputs: Sequence[str]) -> str:
    """The first overflow whose error is not absorbed on its way to `outputs`, as an attention mask's is."""
    rows, held = observation.emulated.rows, observation.case.target.format
    for node in observation.emulated.ruined_path(observation.case.graph, outputs):
        largest = max((rows[name].max_abs for name in node.writes if name in rows), default=0)
        if largest > held.largest:
            return f" {node.name!r} reaches {largest:.3g}, past {held.name}'s range."
    return ""
