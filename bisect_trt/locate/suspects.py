"""From what an observation showed to the faults that are to be reduced."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bisect_trt.backends.protocol import Failure
from bisect_trt.case.case import Case
from bisect_trt.compare import OUTPUT_BOUND
from bisect_trt.errors import InputError
from bisect_trt.graph.cut import ancestors, between, downstream
from bisect_trt.graph.model import Node
from bisect_trt.graph.ops import RESHAPES
from bisect_trt.graph.retype import mixed_types
from bisect_trt.grouping import grouped
from bisect_trt.judge.faults import Fault, LostPrecision, NoResult, WrongTensor, names_in
from bisect_trt.judge.judge import Deviation
from bisect_trt.judge.observation import Observation
from bisect_trt.messages import without_names
from bisect_trt.parallel import Stopped
from bisect_trt.precision.causes import Loss, first_nonfinite
from bisect_trt.precision.faults import precision_faults
from bisect_trt.quantization.faults import quantization_faults
from bisect_trt.result import Finding
from bisect_trt.state import RunState
from bisect_trt.tensors.dtypes import is_text
from bisect_trt.text import number

# A reproducer's error stays this many times what rounding allows, if the model's was twice that.
_PLAIN_TO_SEE = 3
_PASSING = RESHAPES - {"Cast"} | {"Transpose"}
# The nodes from where a value is lost to where that shows all stay in a reproducer, if they are this few.
_LONGEST_PATH = 6
# A ratio this large says only that next to no error was allowed.
_PAST_COUNTING = 1e6


@dataclass(frozen=True)
class Suspect:
    # As far as it is known before the reduction.
    finding: Finding
    # Each is tried in turn until one shows.
    faults: Sequence[Fault] = ()
    # The whole model, in the ways that it may show the fault.
    wholes: Sequence[Case] = ()
    hints: Sequence[Collection[str]] = ()

    @property
    def is_located(self) -> bool:
        return any(fault.nodes for fault in self.faults)

    @property
    def upstream(self) -> set[str]:
        return {node.name for node in ancestors(self.wholes[0].graph, [self.finding.tensor])}

    def is_like(self, finding: Finding) -> bool:
        """Whether that finding accounts for this suspect."""
        own = self.finding
        is_there = (
            own.node in (finding.node, *finding.repeats) or own.cause == finding.cause == "accumulation"
        )
        is_of_a_kind = (own.cause == "quantization") == (finding.cause == "quantization")
        return own.verdict == finding.verdict and is_of_a_kind and is_there

    def of_sample(self, observation: Observation) -> "Suspect":
        return replace(self, finding=replace(self.finding, sample=observation.sample))


@dataclass(frozen=True)
class Located:
    suspects: list[Suspect]


def locate(observations: Iterable[Observation], state: RunState) -> list[Suspect]:
    """The faults of each observation, the gravest first. One that several show is there once."""
    state.progress.begin("locate")
    suspects: list[Suspect] = []
    try:
        for observation in observations:
            for suspect in _of_sample(observation, state):
                if not any(suspect.is_like(other.finding) for other in suspects):
                    suspects.append(suspect.of_sample(observation))
                    if suspect.is_located:
                        state.progress.news(suspect.finding.headline)
    except Stopped:
        if not suspects:
            raise
    state.emit(Located(suspects))
    return suspects


def _of_sample(observation: Observation, state: RunState) -> Iterator[Suspect]:
    if observation.run.failure:
        yield failed(observation.case, observation.run.failure)
    elif not state.engine.can.miscompile and (refusal := mixed_types(observation.case.as_given.graph)):
        # The emulator computes everything in fp32, where the types agree.
        raise InputError(f"The model is not valid, and TensorRT's parser would refuse it. {refusal}")
    else:
        yield from of_engine(observation)
        yield from of_precision(observation, state)


def of_precision(observation: Observation, state: RunState) -> list[Suspect]:
    case = observation.case
    if loss := first_nonfinite(case):
        if case.target.is_typed and state.options.reference is None:
            return list(_imprecise(observation, [loss], {}))
        floats = (array for array in observation.criterion.expected.values() if not is_text(array.dtype))
        if not any(np.isfinite(array).any() for array in floats):
            raise InputError(
                f"Even in fp32 the model gives only inf or NaN, starting at node {loss.source!r}."
            )
    if observation.is_damaged and state.engine.can.build:
        state.engine.warm_up(case.target.settings)
    precision = precision_faults(observation, state)
    rounding: tuple[Suspect, ...] = ()
    if precision:
        # Of a quantized model, the search may have looked at the float one.
        searched = replace(observation, case=precision.search.case)
        rounding = tuple(_imprecise(searched, precision.losses, precision.search.own_errors))
    quantizing = quantization_faults(observation, state)
    return [
        *rounding,
        *(Suspect(each, faults, [case.marking(_marks(faults))]) for each, faults in quantizing),
    ]


def _marks(faults: Sequence[Fault]) -> list[str]:
    return [name for fault in faults for name in fault.marks]


def failed(case: Case, failure: Failure) -> Suspect:
    graph, names = case.graph, names_in(case.build.graph)
    named = [name for name in graph.position if without_names(failure.message, [name], "") != failure.message]
    node = graph.node(named[0]) if named else likeliest(case, graph.nodes)
    explanation = next(
        (line for line in failure.message.splitlines() if line.strip()), "No reason was given."
    )
    finding = Finding(
        failure.verdict, failure.verdict, node.name, node.op, node.writes[0], node.name, explanation
    )
    return Suspect(finding, [NoResult(failure=failure, names=names, near=tuple(named))], [case])


def of_engine(observation: Observation) -> list[Suspect]:
    case, marked = observation.case, observation.marked
    explained = downstream(case.graph, [deviation.tensor for deviation in marked.deviations])
    found = list(_located(observation))
    if unexplained := [each for each in observation.deviations if each.tensor not in explained]:
        found.append(hidden(case, unexplained, was_marked=bool(marked.errors)))
    return found


def _located(observation: Observation) -> Iterator[Suspect]:
    """Nodes that fail their replay, with those of one operator and cause taken together."""
    case, marked = observation.case, observation.marked
    graph = case.graph
    wrong_outputs = {deviation.tensor for deviation in observation.deviations}
    alike = grouped(marked.deviations, lambda d: (graph.producer[d.tensor].op, d.cause))
    for deviation, *others in alike.values():
        tensor, node = deviation.tensor, graph.producer[deviation.tensor]
        repeats = dict.fromkeys(graph.producer[other.tensor].name for other in others)
        reaches_output = not wrong_outputs.isdisjoint(downstream(graph, [tensor]))
        finding = _miscompiled(case, deviation, "always" if reaches_output else "marked")
        # The other wrong tensors are marked too, so that their errors are not taken for this node's.
        marks = tuple(found.tensor for found in marked.deviations)
        fault = _wrong(deviation, tensors=(tensor,), nodes=(node.name,), marks=marks)
        wholes = [case.marking([tensor]), case.marking(marked.marks[tensor])]
        yield Suspect(
            replace(finding, repeats=tuple(name for name in repeats if name != node.name)), [fault], wholes
        )


def hidden(case: Case, deviations: Sequence[Deviation], was_marked: bool) -> Suspect:
    """Outputs that are wrong though no node failed its replay. The reduction has to locate these."""
    graph, first = case.graph, deviations[0]
    tensors = tuple(name for node in ancestors(graph, [d.tensor for d in deviations]) for name in node.writes)
    fault = _wrong(first, tensors=tensors, near=(graph.producer[first.tensor].name,))
    finding = _miscompiled(case, first, "unmarked" if was_marked else "always")
    node = likeliest(case, ancestors(graph, [first.tensor])[::-1])
    return Suspect(replace(finding, node=node.name, op_type=node.op), [fault], [case])


def likeliest(case: Case, nodes: Sequence[Node]) -> Node:
    """The first that computes something. An Identity, a constant or a reshape only passes a fault on."""
    computing = (
        node for node in nodes if node.op not in _PASSING and not case.static.issuperset(node.writes)
    )
    return next(computing, nodes[0])


def _imprecise(
    observation: Observation, losses: Sequence[Loss], own_errors: dict[str, float]
) -> Iterator[Suspect]:
    case = observation.case
    graph = case.graph

    sources = {loss.source for loss in losses}

    def pattern(loss: Loss) -> tuple[str, ...]:
        return loss.cause, graph.node(loss.source).op, graph.node(loss.symptom).op

    for loss, *others in grouped(losses, pattern).values():
        source, symptom = graph.node(loss.source), graph.node(loss.symptom)
        finding = Finding(
            "precision", loss.cause, source.name, source.op, source.writes[0], symptom.name, loss.explanation
        )
        path, is_choice = between(graph, source.name, symptom.name), symptom.name in case.ties
        fault = LostPrecision(
            cause=loss.cause,
            threshold=min(OUTPUT_BOUND, own_errors.get(symptom.name, 0) / 2),
            nodes=graph.in_order(path if len(path) <= _LONGEST_PATH else {source.name, symptom.name}),
            marks=tuple(
                name
                for name in (symptom.writes[-1:] if is_choice else symptom.writes)
                if name in case.reference.types
            ),
            counts_flips=is_choice,
        )
        faults = [fault, replace(fault, spared_inputs=graph.inputs)] if fault.threshold else []
        repeats = {other.source for other in others}
        # One cluster of nodes can span many blocks, as when a residual stream has to stay in fp32.
        if own_errors.get(source.name) == np.inf:
            like = case.sites.with_their_like([source.name]) - {source.name} - sources
            repeats |= {name for name in like if own_errors.get(name) == np.inf}
        mismatch = observation.criterion.worst_output(
            observation.run.outputs, downstream(graph, source.writes)
        )
        finding = replace(finding, repeats=graph.in_order(repeats), mismatch=mismatch)
        yield Suspect(
            finding, faults, [case.marking(fault.marks)], [loss.nodes, *[path] * (len(path) > _LONGEST_PATH)]
        )


def _miscompiled(case: Case, deviation: Deviation, seen: Literal["always", "marked", "unmarked"]) -> Finding:
    node, mismatch = case.graph.producer[deviation.tensor], deviation.mismatch
    return Finding(
        "miscompile", deviation.cause, node.name, node.op, deviation.tensor, node.name,
        _explain(deviation), seen=seen, mismatch=mismatch,
    )  # fmt: skip


def _explain(deviation: Deviation) -> str:
    name, actual, expected = repr(deviation.tensor), deviation.actual, deviation.expected
    name += f", in {deviation.part}," if deviation.part else ""
    if deviation.cause == "wrong_shape":
        return f"{name} has shape {list(actual.shape)} instead of {list(expected.shape)}."
    if deviation.cause == "wrong_type":
        return f"{name} is {actual.dtype.name} instead of {expected.dtype.name}."
    if deviation.cause == "inf_or_nan":
        return f"{name} holds inf or NaN where rounding leaves it finite."
    if deviation.excess >= _PAST_COUNTING:
        return f"{name} is wrong, and rounding cannot be the cause."
    return f"{name} is off by up to {number(deviation.excess, 2)} times what rounding allows."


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
