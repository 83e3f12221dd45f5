"""Step 7: the smallest change that makes the whole model right, checked on the backend under test."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Literal

import numpy as np
import onnx

from bisect_trt.backends.engine import Engine
from bisect_trt.diagnose.bound import Bound
from bisect_trt.diagnose.compare import distance
from bisect_trt.diagnose.delta import drop_chunks, first
from bisect_trt.diagnose.formats import FP32
from bisect_trt.diagnose.judge import judge
from bisect_trt.diagnose.subject import Subject
from bisect_trt.graph.cut import children, parents
from bisect_trt.graph.export import to_model
from bisect_trt.graph.model import TensorType
from bisect_trt.result import Cure, Finding
from bisect_trt.tensors.spec import Array, Tensors

Change = tuple[Literal["keep", "mark"], str]
# For a fault that comes and goes, one good run proves little.
_RUNS_IF_UNSTEADY = 8


class Curer:
    def __init__(self, engine: Engine, samples: Sequence[tuple[Subject, Bound]], limits: Array) -> None:
        """The first sample is the one that failed, and `limits` bounds its damage."""
        self._engine, self._samples, self._limits = engine, samples, np.maximum(limits, 1)

    def cure(
        self,
        keep: Sequence[str],
        faults: Sequence[tuple[Finding, Sequence[str]]],
        metadata: Mapping[str, str],
    ) -> Cure | None:
        """`keep` cures the precision faults. Each other fault comes with the tensors whose marking hid it."""
        subject, bound = self._samples[0]
        base: list[Change] = [("keep", name) for name in keep]
        findings = [finding for finding, _ in faults]
        results: dict[tuple[Change, ...], Tensors] = {}

        def accept_first(candidates: Iterable[list[Change]]) -> list[Change] | None:
            found = first(
                lambda changes: self._outputs_if_cured(base + changes, findings),
                candidates,
                self._engine.jobs,
            )
            if found:
                results[tuple(found[0])] = found[1]
            return found[0] if found else None

        changes = accept_first(_remedies(subject, faults) if faults else [[]])
        if changes is None:
            return None
        if len(changes) > 1:
            changes = drop_chunks(changes, lambda candidates: accept_first(filter(None, candidates)))
        cured = _changed(subject, base + changes)
        outputs = results[tuple(changes)]
        return Cure(
            keep_fp32=cured.graph.in_order(cured.target.keep_fp32),
            mark_outputs=tuple(name for kind, name in changes if kind == "mark"),
            error=max(
                (distance(outputs[name], array).error for name, array in bound.expected.items()), default=0
            ),
            model=_fixed_model(cured, metadata),
        )

    def _outputs_if_cured(self, changes: list[Change], findings: Sequence[Finding]) -> Tensors | None:
        # What the outputs never showed has to be looked at directly.
        watched = [finding.tensor for finding in findings if finding.seen == "marked"]
        is_unsteady = any(f.reproducer and f.reproducer.failures < f.reproducer.runs for f in findings)
        results = []
        for subject, bound in self._samples:
            cured = _changed(subject, changes)
            for variant in [cured, *[cured.marking(watched)] * bool(watched)] * (
                _RUNS_IF_UNSTEADY if is_unsteady else 1
            ):
                run = self._engine.run(variant.build)
                if run.failure or (bound.damage(run.outputs) > self._limits).any():
                    return None
                if not self._engine.is_emulator and judge(variant, run.outputs).deviations:
                    return None
                results.append(run.outputs)
        return results[0]


def _remedies(subject: Subject, faults: Sequence[tuple[Finding, Sequence[str]]]) -> Iterator[list[Change]]:
    """For all faults at once, the least intrusive first."""
    options = [_options(subject, finding, hiding) for finding, hiding in faults]
    if all(options):
        for level in zip_longest(*options):
            chosen = (option or fallback[-1] for option, fallback in zip(level, options, strict=True))
            yield list(dict.fromkeys(change for option in chosen for change in option))


def _options(subject: Subject, finding: Finding, hiding: Sequence[str]) -> list[list[Change]]:
    graph = subject.graph
    marks: list[list[Change]] = [[("mark", name)] for name in hiding[:3] if name not in graph.outputs]
    if subject.target.format is FP32:
        return marks
    blamed = [finding.node, *finding.repeats]
    around = [
        other.name
        for name in blamed
        for step in (parents, children)
        for other in step(graph, graph.node(name))
    ]
    sets = (blamed, [*blamed, *finding.nodes], [*blamed, *finding.nodes, *around])
    keeps: list[list[Change]] = [
        [("keep", name) for name in nodes] for nodes in dict.fromkeys(graph.in_order(set(s)) for s in sets)
    ]
    return marks + keeps


def _changed(subject: Subject, changes: Sequence[Change]) -> Subject:
    kept = subject.keeping(name for kind, name in changes if kind == "keep")
    return kept.marking([name for kind, name in changes if kind == "mark"])


def _fixed_model(subject: Subject, metadata: Mapping[str, str]) -> onnx.ModelProto:
    """The graph that ran, with the dynamic axes that the user's model has."""
    graph = subject.build.graph
    types = dict(graph.types)
    for name, kind in graph.types.items():
        if name not in graph.constants and not kind.container:
            declared = graph.declared.get(name, TensorType()).shape
            types[name] = TensorType(kind.dtype, declared or (kind.shape and (None,) * len(kind.shape)))
    model = to_model(replace(graph, types=types))
    onnx.helper.set_model_props(model, dict(metadata))
    return model
