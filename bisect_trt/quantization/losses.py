"""What each quantizer does by itself to the float model's values. One run of that model shows it for all."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.case.criterion import Criterion
from bisect_trt.case.emulated import emulated_run
from bisect_trt.case.repairs import Repairs, all_removed, new_scales
from bisect_trt.case.scales import Scales
from bisect_trt.compare import distance
from bisect_trt.graph.bodies import own_name
from bisect_trt.graph.cast import widen
from bisect_trt.graph.model import FLOAT_TYPES, Graph
from bisect_trt.graph.quantizers import LAYOUT, Quantizer, find_quantizers, readers_of, removable
from bisect_trt.grouping import grouped
from bisect_trt.judge.observation import Observation
from bisect_trt.judge.replay import Replay, groups
from bisect_trt.parallel import Stopped, checkpoint
from bisect_trt.quantization.flaws import Flaw, flaw_of
from bisect_trt.result import QuantizerRow, Rescale, TensorRow
from bisect_trt.state import RunState
from bisect_trt.tensors.spec import Array, Tensors

# A new scale is worth trying if it cuts the quantizer's own error by this factor.
_WORTH = 1.5


@dataclass(frozen=True)
class OwnLoss:
    quantizer: Quantizer
    # Relative L2 of the whole tensor, and the size of the error in its worst part. None if not known.
    error: float | None = None
    size: float | None = None
    flaw: Flaw | None = None

    @property
    def name(self) -> str:
        return own_name(self.quantizer.name)


def own_losses(case: Case, state: RunState) -> list[OwnLoss]:
    """The largest first."""

    def measured() -> list[OwnLoss]:
        quantizers = find_quantizers(case.graph)
        return _ranked([*measure(case, case.graph, quantizers), *map(OwnLoss, quantizers)])

    return state.cache.answer(("quantizer losses", case.key), measured)


def rescaled_losses(observation: Observation, state: RunState) -> dict[Rescale, OwnLoss]:
    """The new scales that are worth trying, with what each leaves. Those that gain most come first."""
    case = observation.case

    def measured() -> dict[Rescale, OwnLoss]:
        before = {each.name: each for each in own_losses(case, state) if each.size}
        over_all = partial(_ranges, case.as_given, observation.all_feeds)
        ranges = state.cache.answer(("quantizer ranges", frozenset(before)), over_all)
        new = {each.node: each for each in _rescales(case.graph, before, ranges)}
        graph = Repairs(tuple(new.values())).of_graph(case.graph)
        changed = [each for each in find_quantizers(graph) if own_name(each.name) in new]
        after = _ranked(measure(case, graph, changed))
        gains = sorted(((_gain(before[each.name], each), each) for each in after), key=lambda pair: -pair[0])
        return {new[each.name]: each for gain, each in gains if gain}

    return state.cache.answer(("rescaled losses", case.key), measured)


def quantizer_rows(case: Case, state: RunState) -> Iterator[QuantizerRow]:
    for loss in own_losses(case, state):
        each, flaw = loss.quantizer, loss.flaw
        readers = {own_name(node.name): 0 for node in readers_of(case.graph, each) if node.op not in LAYOUT}
        shares = (flaw.clipped, flaw.zeroed) if flaw else (None, None)
        yield QuantizerRow(
            loss.name, own_name(each.source), each.format, each.is_weight, tuple(readers), loss.size, *shares
        )


def rows_against_float(observation: Observation) -> dict[str, TensorRow]:
    """The emulator's rows, with errors from the float model. Codes get that of the values they stand for."""
    case, rows = observation.case, dict(observation.emulated.rows)
    with suppress(Stopped):
        if quantizers := removable(case.graph, find_quantizers(case.graph)):
            floats = emulated_run(replace(case, reference=in_float(case).reference)).rows
            results = {name: e.result for e in quantizers for n in e.nodes for name in n.writes[:1]}
            for name in rows.keys() & floats.keys():
                is_codes = case.graph.dtype(name) not in FLOAT_TYPES and results.get(name) in floats
                error = floats[results[name] if is_codes else name].emulator_error
                rows[name] = replace(rows[name], emulator_error=error)
    return rows


def measure(case: Case, graph: Graph, quantizers: Sequence[Quantizer]) -> Iterator[OwnLoss]:
    """Of those quantizers of `graph`, a variant of the case's, whose float values can be had."""
    seen = {each.result: each for each in removable(graph, quantizers) if each.result in graph.producer}
    if not seen:
        return
    floats = in_float(case)
    for group in groups(graph, seen):
        sources = {seen[name].source for name in group if seen[name].quantize} & graph.producer.keys()
        values = floats.reference.fetch({*sources, *group})
        given = {name: values[name] for name in sources}
        results = Replay(graph, case.feeds, given, group).runner(widen)()
        for name in group:
            each, actual, expected = seen[name], results[name], values[name]
            if each.is_weight:
                criterion = Criterion({name: expected})
            else:
                criterion = Criterion.of(replace(floats, ties=()), {name: expected}, None)
            flaw = flaw_of(Scales.of(graph, each), actual, criterion)
            yield OwnLoss(each, distance(actual, expected).error, criterion.size(name, actual), flaw)


def in_float(case: Case) -> Case:
    return all_removed(case.graph).with_reference(case)


def _ranked(losses: Iterable[OwnLoss]) -> list[OwnLoss]:
    """The worst iteration stands for a quantizer in a loop."""
    ordered = sorted(losses, key=lambda loss: -(loss.size or 0))
    return [worst for worst, *_ in grouped(ordered, lambda loss: loss.name).values()]


def _gain(before: OwnLoss, after: OwnLoss) -> float:
    pairs = (before.error or 0, after.error or 0), (before.size or 0, after.size or 0)
    return max((old - new for old, new in pairs if old > _WORTH * new), default=0)


def _rescales(graph: Graph, losses: dict[str, OwnLoss], ranges: Tensors) -> Iterator[Rescale]:
    for name, loss in losses.items():
        quantizer = loss.quantizer
        if (old := Scales.of(graph, quantizer)) and (quantizer.is_weight or name in ranges):
            is_one = old.values.size == 1 and not quantizer.is_weight
            fitting = old.fitting(ranges[name]).values.item() if is_one else 0
            if new := new_scales(graph, quantizer, fitting):
                yield Rescale(name, float(np.abs(old.values).max()), float(new.values.max()))


def _ranges(case: Case, samples: Sequence[Tensors]) -> Tensors:
    """The least and the largest value of each quantized activation in the float model, over all samples."""
    graph, found = case.graph, dict[str, Array]()
    names = {each.result: own_name(each.name) for each in find_quantizers(graph) if not each.is_weight}
    program = Program(widen(all_removed(graph).of_graph(graph)), graph.producer.keys() & names)
    for feeds in samples if names else ():
        checkpoint()
        with suppress(ReferenceFailure):
            for name, array in program.stream(case.feeds | feeds):
                low, high = found.get(names[name], (0, 0))
                found[names[name]] = np.array([array.min(initial=low), array.max(initial=high)])
    # The fewer the samples, the further other inputs may reach past them.
    return {name: ends * (1 + 0.5 / len(samples) ** 0.5) for name, ends in found.items()}
