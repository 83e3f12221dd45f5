"""Step 5: from what an examination showed to the faults that are to be reduced."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from bisect_trt.backends.protocol import Failure
from bisect_trt.diagnose.bound import OUTPUT_BOUND
from bisect_trt.diagnose.causes import Loss
from bisect_trt.diagnose.examine import Examination
from bisect_trt.diagnose.judge import Deviation
from bisect_trt.diagnose.subject import Subject
from bisect_trt.graph.cut import ancestors, between, downstream
from bisect_trt.grouping import grouped
from bisect_trt.reduce.faults import Fault, LostPrecision, NoResult, WrongTensor, without_names
from bisect_trt.result import Finding

# Is told of suspects before the engines have all answered, and drops them if the guess was wrong.
Rehearse = Callable[[Iterable["Suspect"]], object]

# A reproducer's error stays this many times what rounding allows, if the model's was twice that.
_PLAIN_TO_SEE = 3


@dataclass(frozen=True)
class Suspect:
    # As far as it is known before the reduction.
    finding: Finding
    # Each is tried in turn until one shows.
    faults: Sequence[Fault] = ()
    # The whole model, in the ways that it may show the fault.
    wholes: Sequence[Subject] = ()
    hints: Sequence[Collection[str]] = field(default=())

    @property
    def is_located(self) -> bool:
        return any(fault.nodes for fault in self.faults)

    @property
    def upstream(self) -> set[str]:
        return {node.name for node in ancestors(self.wholes[0].graph, [self.finding.tensor])}


def failed(subject: Subject, failure: Failure) -> Suspect:
    graph, built = subject.graph, subject.build.graph
    names = frozenset((*built.position, *built.producer, *built.inputs, *built.constants))
    named = [name for name in graph.position if without_names(failure.message, [name], "") != failure.message]
    node = graph.node(named[0]) if named else graph.nodes[0]
    explanation = next(
        (line for line in failure.message.splitlines() if line.strip()), "No reason was given."
    )
    finding = Finding(
        failure.verdict, failure.verdict, node.name, node.op, node.writes[0], node.name, explanation
    )
    return Suspect(finding, [NoResult(failure=failure, names=names, near=tuple(named))], [subject])


def of_engine(examination: Examination) -> list[Suspect]:
    subject, inside = examination.subject, examination.inside
    explained = downstream(subject.graph, [deviation.tensor for deviation in inside.deviations])
    found = list(_located(examination))
    if unexplained := [each for each in examination.deviations if each.tensor not in explained]:
        found.append(hidden(subject, unexplained, was_marked=bool(inside.errors)))
    return found


def _located(examination: Examination) -> Iterator[Suspect]:
    """Nodes that fail their replay, with those of one operator and cause taken together."""
    subject, inside = examination.subject, examination.inside
    graph = subject.graph
    wrong_outputs = {deviation.tensor for deviation in examination.deviations}
    alike = grouped(inside.deviations, lambda d: (graph.producer[d.tensor].op, d.cause))
    for deviation, *others in alike.values():
        tensor, node = deviation.tensor, graph.producer[deviation.tensor]
        repeats = dict.fromkeys(graph.producer[other.tensor].name for other in others)
        reaches_output = not wrong_outputs.isdisjoint(downstream(graph, [tensor]))
        finding = miscompiled(subject, deviation, "always" if reaches_output else "marked")
        # The other wrong tensors are marked too, so that their errors are not taken for this node's.
        marks = tuple(found.tensor for found in inside.deviations)
        fault = _wrong(deviation, tensors=(tensor,), nodes=(node.name,), marks=marks)
        wholes = [subject.marking([tensor]), subject.marking(inside.marks[tensor])]
        yield Suspect(
            replace(finding, repeats=tuple(name for name in repeats if name != node.name)), [fault], wholes
        )


def hidden(subject: Subject, deviations: Sequence[Deviation], was_marked: bool) -> Suspect:
    """Outputs that are wrong though no node failed its replay. The reduction has to locate these."""
    graph, first = subject.graph, deviations[0]
    tensors = tuple(name for node in ancestors(graph, [d.tensor for d in deviations]) for name in node.writes)
    fault = _wrong(first, tensors=tensors, near=(graph.producer[first.tensor].name,))
    return Suspect(miscompiled(subject, first, "unmarked" if was_marked else "always"), [fault], [subject])


def imprecise(
    examination: Examination, losses: Sequence[Loss], own_errors: dict[str, float]
) -> Iterator[Suspect]:
    subject = examination.subject
    graph = subject.graph

    def pattern(loss: Loss) -> tuple[str, ...]:
        return loss.cause, graph.node(loss.source).op, graph.node(loss.symptom).op

    for loss, *others in grouped(losses, pattern).values():
        source, symptom = graph.node(loss.source), graph.node(loss.symptom)
        finding = Finding(
            "precision", loss.cause, source.name, source.op, source.writes[0], symptom.name, loss.explanation
        )
        fault = LostPrecision(
            cause=loss.cause,
            threshold=min(OUTPUT_BOUND, own_errors.get(symptom.name, 0) / 2),
            nodes=graph.in_order(between(graph, source.name, symptom.name)),
            marks=tuple(name for name in symptom.writes if name in subject.reference.types),
        )
        faults = [fault, replace(fault, spared_inputs=graph.inputs)] if fault.threshold else []
        mismatch = examination.bound.worst_output(examination.run.outputs, downstream(graph, source.writes))
        finding = replace(finding, repeats=tuple(other.source for other in others), mismatch=mismatch)
        yield Suspect(finding, faults, [subject.marking(fault.marks)], [loss.nodes])


def miscompiled(
    subject: Subject, deviation: Deviation, seen: Literal["always", "marked", "unmarked"]
) -> Finding:
    node, mismatch = subject.graph.producer[deviation.tensor], deviation.mismatch
    return Finding(
        "miscompile", deviation.cause, node.name, node.op, deviation.tensor, node.name,
        explain(deviation), seen=seen, mismatch=mismatch,
    )  # fmt: skip


def explain(deviation: Deviation) -> str:
    name, actual, expected = repr(deviation.tensor), deviation.actual, deviation.expected
    if deviation.cause == "wrong_shape":
        return f"{name} has shape {list(actual.shape)} instead of {list(expected.shape)}."
    if deviation.cause == "wrong_type":
        return f"{name} is {actual.dtype.name} instead of {expected.dtype.name}."
    if deviation.cause == "inf_or_nan":
        return f"{name} holds inf or NaN where rounding leaves it finite."
    times = f"{deviation.excess:,.0f}" if deviation.excess >= 10 else f"{deviation.excess:.1f}"
    if deviation.excess >= 1e6:
        return f"{name} is wrong, and rounding cannot be the cause."
    return f"{name} is off by up to {times} times what rounding allows."


def _wrong(
    deviation: Deviation,
    tensors: tuple[str, ...],
    nodes: tuple[str, ...] = (),
    near: tuple[str, ...] = (),
    marks: tuple[str, ...] = (),
) -> WrongTensor:
    margin = round(max(1, min(_PLAIN_TO_SEE, deviation.excess / 2)), 1)
    return WrongTensor(
        tensors=tensors, cause=deviation.cause, margin=margin, nodes=nodes, near=near, marks=marks
    )
