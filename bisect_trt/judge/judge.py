"""Decides whether rounding can explain the tensors that an engine returned.

Each tensor is replayed from the nearest returned tensors above it. With every tensor marked that is one node,
and with none it is the whole graph, so one judge serves both, and every candidate of the reducer.

A tensor is a suspect until its `Allowance` covers it. Each further emulation only widens that, so the costly
ones run for suspects alone, and what is accepted stays so. All noise is seeded: equal tensors get equal
verdicts. To allow for another way in which right engines differ, add it to `noise.perturbed`.
"""

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from bisect_trt.backends.emulator import emulate
from bisect_trt.backends.protocol import Run
from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.case.order import has_any_order, reordered
from bisect_trt.case.parts import parts_of, pieces_of
from bisect_trt.compare import as_numbers, describe
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.cast import IS_QUANTIZED, widen
from bisect_trt.graph.cut import ancestors, downstream, strictly_downstream
from bisect_trt.graph.formats import format_of
from bisect_trt.graph.model import FLOAT, FLOAT_TYPES, LOW_TYPES, Graph, Node, all_nodes
from bisect_trt.graph.ops import QUANTIZES, RESHAPES, is_step, random_tensors, shape_operands
from bisect_trt.judge.allowance import Allowance, CodeAllowance, IndexAllowance
from bisect_trt.judge.noise import exact_tensors, perturbed
from bisect_trt.judge.replay import Replay
from bisect_trt.parallel import in_parallel
from bisect_trt.result import Cause, Mismatch
from bisect_trt.tensors.dtypes import is_float, is_text
from bisect_trt.tensors.spec import Array, Tensors

# Noise is drawn in rounds, and only for tensors that are still suspect.
_DRAWS, _LANES = (2, 4, 10), 2
# The noise is exaggerated by this much and its effect scaled back, so that near ties flip in a few draws.
_GAIN = 3
# More draws do not widen a smooth graph's allowance by this much.
_CLEARLY_WRONG = 12
# A near tie does not make a length this many times longer.
_MOST_GROWTH = 4
# Tensors of this many elements are compared in threads, each of which holds several copies of one.
_LARGE, _THREADS = 1 << 18, 4
# A reference holds no more elements than this.
_MOST_HELD = 1 << 29


@dataclass(frozen=True, eq=False)
class Deviation:
    tensor: str
    cause: Cause
    actual: Array
    expected: Array
    # The worst element's error as a multiple of what rounding allows.
    excess: float = np.inf
    # For each element in flat order. None where the shape or type is what is wrong.
    wrong: Array | None = None
    allowed: Array | None = None
    part: str | None = None

    @property
    def mismatch(self) -> Mismatch:
        return replace(describe(self.tensor, self.actual, self.expected, self.wrong), part=self.part)


@dataclass(frozen=True)
class Judgement:
    # In the order of the graph.
    deviations: list[Deviation] = field(default_factory=list)
    excess: dict[str, float] = field(default_factory=dict)


def judge(case: Case, returned: Tensors, only: Collection[str] | None = None) -> Judgement:
    """`returned` holds outputs of the case's engine. `only` picks those to judge."""
    return _Judge(_unconstrained(case), returned).verdict(returned if only is None else only)


def judge_run(case: Case, run: Run) -> tuple[Run, list[Deviation]]:
    """The first of the engine's executions that is wrong, and how. Or else the run as it is."""
    for execution in run.executions:
        if deviations := judge(case, execution.outputs).deviations:
            return execution, deviations
    return run, []


def _unconstrained(case: Case) -> Case:
    """A weakly typed engine picks the types around quantizers itself, and those in a kept node's bodies."""
    target = case.target
    if not target.is_weak:
        return case
    pinned = {name: reason for name, reason in target.pinned.items() if reason != IS_QUANTIZED}
    kept = target.keep_fp32.difference(node.name for node in all_nodes(case.graph.nodes) if node.bodies)
    loosest = replace(target, pinned=pinned, keep_fp32=kept)
    return case if loosest == target else replace(case, target=loosest)


def _is_narrowed(case: Case, name: str) -> bool:
    """Whether the tensor is returned in a coarser type than later nodes read it in."""
    return case.typed.dtype(name) == FLOAT and case.build.graph.dtype(name) in LOW_TYPES


def _with_all_values(case: Case) -> Case:
    """Without the values that its reference has let go of, a mask would get noise like any other tensor."""
    graph, reference = case.graph, case.reference
    names = [name for name in graph.tensors if name in reference.types]
    if reference.held.keys() >= set(names) or sum(graph.type_of(name).size for name in names) > _MOST_HELD:
        return case
    return case.with_graph(graph)


class _Judge:
    def __init__(self, case: Case, returned: Tensors) -> None:
        self._case, self._graph, self._returned = case, case.typed, returned
        self._given = {
            name: array
            for name, array in returned.items()
            if name in case.graph.producer and case.may_hold(name, array) and not _is_narrowed(case, name)
        }
        self._suspects: dict[str, Allowance] = {}
        self._found: dict[str, Deviation] = {}
        self._excess: dict[str, float] = {}

    def verdict(self, names: Collection[str]) -> Judgement:
        chosen = set(names) - random_tensors(self._graph, self._given) - self._oversized()
        order = [name for name in self._case.graph.tensors if name in chosen]
        exact = self._exact_replay(order)
        self._returned = self._in_order_of(exact, self._returned)
        self._for_each(exact, self._compare)
        self._suspects = {name: self._suspects[name] for name in order if name in self._suspects}
        if self._suspects:
            rounding = partial(emulate, tf32=self._case.target.may_use_tf32)
            self._widen_all(self._replay(list(self._suspects), rounding))
            self._accept_all()
        if self._suspects:
            self._perturb()
        return Judgement([self._found[name] for name in order if name in self._found], self._excess)

    @staticmethod
    def _for_each(tensors: Tensors, work: Callable[[str, Array], None]) -> None:
        if any(array.size > _LARGE for array in tensors.values()):
            in_parallel(lambda item: work(*item), tensors.items(), _THREADS)
        else:
            for name, array in tensors.items():
                work(name, array)

    def _oversized(self) -> set[str]:
        """Tensors whose shape is computed from a wrong value, so that a replay could ask for any memory."""
        graph = self._case.graph
        operands = [
            (node, name) for node in graph.nodes for name in shape_operands(node) if name in self._given
        ]
        true = self._case.reference.fetch({name for _, name in operands})

        def is_far_off(name: str) -> bool:
            given, wanted = (np.abs(as_numbers(arrays[name])) for arrays in (self._given, true))
            return given.shape != wanted.shape or bool((given > _MOST_GROWTH * (wanted + 1)).any())

        sized = [result for node, name in operands if is_far_off(name) for result in node.writes]
        return downstream(graph, sized, stop=self._given)

    def _exact_replay(self, names: list[str]) -> Tensors:
        held = self._case.reference.held
        read = (name for name in self._given if name in self._graph.consumers)
        off = [name for name in read if not np.array_equal(self._given[name], held.get(name, ()))]
        moved = strictly_downstream(self._graph, off)
        known = self._case.reference.fetch([name for name in names if name not in moved])
        return known | self._replay([name for name in names if name in moved], widen)

    def _replay(self, names: list[str], convert: Callable[[Graph], Graph]) -> Tensors:
        """Leaves out what cannot be replayed, as when a wrong tensor is used as an index."""
        if not names:
            return {}
        try:
            return Replay(self._graph, self._case.feeds, self._given, names).runner(convert)()
        except ReferenceFailure:
            if len(names) == 1:
                self._suspects.pop(names[0], None)
                return {}
            half = len(names) // 2
            return self._replay(names[:half], convert) | self._replay(names[half:], convert)

    def _compare(self, name: str, expected: Array) -> None:
        actual, binding = self._returned[name], self._case.build.graph.types[name].numpy
        # TensorRT has no double, and says so.
        if actual.dtype != binding and (binding.name, actual.dtype.name) != ("float64", "float32"):
            self._found[name] = Deviation(name, "wrong_type", actual, as_type(expected, binding))
        elif np.array_equal(actual, expected):
            self._excess[name] = 0
        elif not is_text(expected.dtype):
            self._suspects[name] = self._allowance(name, expected)
            self._accept(name, actual)

    def _allowance(self, name: str, expected: Array) -> Allowance:
        case = self._case
        # An output that is kept in fp32 is still returned in the type that the model declares.
        formats = (format_of(graph.dtype(name)) for graph in (self._graph, case.build.graph))
        held = max(formats, key=lambda each: each.unit)
        if not is_float(expected.dtype):
            if case.graph.producer[name].op in QUANTIZES:
                return CodeAllowance(expected, held)
            is_quantity = case.graph.producer[name].op == "Cast" and expected.dtype.kind != "b"
            return self._index_allowance(name, expected) or Allowance(expected, held, is_quantity)
        if name in case.marked:
            return Allowance(expected, held)
        is_as_traced = expected.shape == case.graph.type_of(name).shape
        parts = list(parts_of(expected, pieces_of(case, name), finely=True)) if is_as_traced else []
        return Allowance(expected, held, parts=parts, is_result=True)

    def _index_allowance(self, name: str, expected: Array) -> Allowance | None:
        graph = self._case.graph
        node = graph.producer[name]
        while node.op in RESHAPES and node.inputs[0] in graph.producer and node.inputs[0] not in self._given:
            name, node = node.inputs[0], graph.producer[node.inputs[0]]
        if (
            node.op not in ("ArgMax", "ArgMin", "TopK")
            or name != node.outputs[-1]
            or expected.dtype.kind == "b"
        ):
            return None
        operand = node.inputs[0]
        if graph.dtype(operand) not in FLOAT_TYPES or not expected.size:
            return None
        if operand in self._given:
            candidates = self._given[operand]
        elif operand in graph.producer:
            candidates = self._exact_replay([operand]).get(operand, np.zeros(0))
        else:
            candidates = self._case.values([operand])[operand]
        held = max(
            format_of(self._graph.dtype(operand)), self._case.target.format, key=lambda each: each.unit
        )
        axis = node.attribute("axis", -1 if node.op == "TopK" else 0)
        fits = candidates.size and candidates.shape[axis] - 1 <= np.iinfo(expected.dtype).max
        return IndexAllowance(expected, held, candidates.astype(np.float32), axis) if fits else None

    def _in_order_of(self, expected: Tensors, tensors: Tensors) -> Tensors:
        return reordered(self._case.graph, tensors, expected, has_any_order, stop=self._given)

    def _widen_all(self, emulated: Tensors, gain: float = 1, behind: Container[str] = ()) -> None:
        emulated = self._in_order_of({name: self._suspects[name].expected for name in emulated}, emulated)
        self._for_each(
            emulated, lambda name, array: self._suspects[name].widen(array, 1 if name in behind else gain)
        )

    def _accept_all(self) -> None:
        self._for_each({name: self._returned[name] for name in self._suspects}, self._accept)

    def _accept(self, name: str, actual: Array) -> None:
        allowance = self._suspects[name]
        if actual.shape == allowance.expected.shape:
            self._excess[name] = float(allowance.excess(actual).max(initial=0))
        else:
            self._excess[name] = 0 if allowance.explains_shape(actual) else np.inf
        if self._excess[name] <= 1:
            del self._suspects[name]

    def _perturb(self) -> None:
        self._case = _with_all_values(self._case)
        exact = exact_tensors(self._case, self._given)
        for name in exact.intersection(self._suspects):
            self._reject(name, has_steps=False)
        # A small change can move these by a whole step.
        stepped = self._after(partial(is_step, self._graph))
        for draws in _DRAWS:
            if self._suspects:
                self._draw(exact, draws)
            self._accept_all()
            for name in list(self._suspects):
                is_clearly_wrong = name not in stepped and _CLEARLY_WRONG < self._excess[name] < np.inf
                if is_clearly_wrong or draws == _DRAWS[-1]:
                    self._reject(name, name in stepped)

    def _draw(self, exact: set[str], draws: int) -> None:
        replay = Replay(self._graph, self._case.feeds, self._given, list(self._suspects))
        # onnxruntime draws on one core. The number of lanes decides the values, so it is not the machine's.
        is_large = any(replay.graph.type_of(name).size > _LARGE for name in replay.graph.tensors)
        seeds = range(draws, draws + (_LANES if is_large else 1))
        lanes = [replay.runner(partial(perturbed, self._case, exact, _GAIN, seed)) for seed in seeds]

        def draw(lane: Callable[[], Tensors]) -> Tensors:
            try:
                return lane()
            except ReferenceFailure:
                return {}

        # Stronger noise flips more codes, but moves none further, so what follows is not scaled back.
        behind = self._after(lambda node: node.op in QUANTIZES)
        for _ in range(draws // len(lanes)):
            for emulated in in_parallel(draw, lanes, len(lanes)):
                self._widen_all(emulated, _GAIN, behind)

    def _after(self, is_wanted: Callable[[Node], bool]) -> set[str]:
        """The tensors whose replay passes through such a node."""
        graph = self._graph
        steps = [
            name
            for outer in ancestors(graph, self._suspects, stop=self._given)
            if any(map(is_wanted, all_nodes([outer])))
            for name in outer.writes
        ]
        return downstream(graph, steps, stop=self._given)

    def _reject(self, name: str, has_steps: bool) -> None:
        actual, allowance = self._returned[name], self._suspects.pop(name)
        if actual.shape != allowance.expected.shape:
            self._found[name] = Deviation(name, "wrong_shape", actual, allowance.expected)
            return
        wrong = allowance.excess(actual) > 1
        if has_steps and allowance.are_flips(actual, wrong, _GAIN):
            self._excess[name] = 1
            return
        is_finite = not is_float(actual.dtype) or np.isfinite(as_numbers(actual)[wrong]).all()
        cause: Cause = "wrong_values" if is_finite else "inf_or_nan"
        excess, allowed = self._excess[name], allowance.allowed()
        holding = [part for part in allowance.parts if wrong[part.places].sum() == wrong.sum()]
        part = min(holding, key=lambda part: part.places.size).name(actual.shape) if holding else None
        self._found[name] = Deviation(name, cause, actual, allowance.expected, excess, wrong, allowed, part)
