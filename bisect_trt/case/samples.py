"""Runs a validation set: one build for each shape or profile, and only a few samples in memory at a time."""

import threading
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from bisect_trt.backends.protocol import Run
from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.case.criterion import Criterion
from bisect_trt.case.emulated import Runner, Vary
from bisect_trt.case.metrics import Metric
from bisect_trt.case.prepare import Workload
from bisect_trt.case.profile import Point, shapes_at
from bisect_trt.case.ranges import at_points, given_shapes, likely_profiles
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.ops import MEASURES, shape_operands
from bisect_trt.parallel import checkpoint, in_background
from bisect_trt.result import Mismatch, Score
from bisect_trt.settings import Profile
from bisect_trt.tensors.spec import Array, Tensors

# Inputs and outputs that go to a worker together. Each trip has a cost, and each sample takes memory.
_CHUNK_BYTES, _CHUNK_SAMPLES = 16 << 20, 256
# A search often needs only the first few samples, so its chunks start this short, and double.
_FIRST_CHUNK = 4
# TensorRT takes no longer tensor as a shape.
_LONGEST_SHAPE = 64
# Each holds an onnxruntime session.
_MOST_SHAPES_KEPT = 4
# A search runs the set many times, so it keeps fp32's outputs up to this size.
_MOST_BYTES_KEPT = 256 << 20


@dataclass(frozen=True, eq=False)
class Series:
    """What all samples of one shape share."""

    case: Case
    criterion: Criterion
    expected: Callable[[Tensors], Tensors]

    @cached_property
    def chunk_length(self) -> int:
        size = sum(array.nbytes for array in (*self.case.feeds.values(), *self.criterion.expected.values()))
        return min(_CHUNK_BYTES // (size + 1) + 1, _CHUNK_SAMPLES)


@dataclass(frozen=True)
class SampleRun:
    index: int
    feeds: Tensors
    series: Series
    # None where the reference cannot run the sample on its series' graph.
    criterion: Criterion | None
    run: Run


class SampleSet:
    def __init__(self, workload: Workload, can_type_weakly: bool) -> None:
        self.workload, self._can_type_weakly = workload, can_type_weakly
        self._series: dict[Hashable, Series] = {}
        self._changing = threading.Lock()
        # The first sample at the other shapes of a profile. They are numbered after the user's own.
        self._resized: list[Tensors] = []
        self.profile: Profile = ()
        # The points of the user's profile at which there is no sample, and none could be made.
        self.missed_points: list[Point] = []
        self._kept: dict[int, Tensors] = {}
        self._room = _MOST_BYTES_KEPT
        graph = workload.model.graph
        shapes = [name for node in graph.nodes for name in shape_operands(node)]
        floats = {name for name, kind in graph.types.items() if kind.dtype and kind.numpy.kind not in "iu"}
        measured = {name for node in graph.nodes if node.op in MEASURES for name in node.reads}
        shaping = (node for node in ancestors(graph, shapes, floats | measured) if node.op not in MEASURES)
        # An engine is built for the values of these, as it is for the shapes of all inputs.
        self._shape_inputs = set(shapes).union(*(node.reads for node in shaping)) - floats

    def __len__(self) -> int:
        return len(self.workload.samples) + len(self._resized)

    def is_users(self, index: int) -> bool:
        return index < len(self.workload.samples)

    def feeds(self, index: int) -> Tensors:
        samples = self.workload.samples
        return samples[index] if self.is_users(index) else self._resized[index - len(samples)]

    def case(self, index: int, feeds: Tensors | None = None) -> Case:
        """`feeds` are the sample's, if they are at hand."""
        feeds = self.feeds(index) if feeds is None else feeds
        workload = self.workload if self.is_users(index) else replace(self.workload, profile=self.profile)
        return workload.case(feeds, workload.options.precision, self._can_type_weakly)

    def add_range(self, first: Case, may_choose: bool) -> range:
        """Adds samples at the points of the user's profile, or of one that is valid, and numbers them."""
        workload, feeds = self.workload, self.feeds(0)
        specs = workload.model.specs
        if any(given_shapes(workload.options)):
            points = at_points(first, specs, feeds, workload.profile) if workload.profile else {}
            self.profile, self._resized = workload.profile, [each for each in points.values() if each]
            self.missed_points = [point for point, made in points.items() if not (made or self._has(point))]
        elif may_choose:
            for profile in likely_profiles(first, specs, feeds):
                if None not in (points := at_points(first, specs, feeds, profile)).values():
                    self.profile, self._resized = profile, [feeds, *filter(None, points.values())]
                    break
        return range(len(workload.samples), len(self))

    def series(self, index: int, feeds: Tensors, case: Case | None = None) -> Series:
        """`case` is the sample's, if that is at hand."""
        shapes = tuple((name, array.shape) for name, array in feeds.items())
        key = self.is_users(index), shapes, self._shape_values(feeds)
        with self._changing:
            if key not in self._series:
                own = case or self.case(index, feeds)
                criterion = self.workload.criterion(own, feeds)
                if not case:
                    own.reference.release()
                self._series[key] = Series(own, criterion, self.workload.expecting(own, feeds))
                if len(self._series) > _MOST_SHAPES_KEPT:
                    del self._series[next(iter(self._series))]
            return self._series[key]

    def runs(
        self, indices: Iterable[int], vary: Vary, runner: Runner, keep: bool = False
    ) -> Iterator[SampleRun]:
        """With `keep`, fp32's outputs are held for the next time."""
        running: tuple[Hashable, Callable[[Sequence[Tensors]], list[Run]]] | None = None
        last = None
        for series, chunk in self._chunks(indices, short=keep):
            if not running or series is not last:
                last, case = series, vary(series.case)
                engine = self._engine_key(case) if case.profile and not case.whole else series
                running = running if running and running[0] == engine else (engine, runner(case))
            while chunk:
                runs = in_background(partial(running[1], list(chunk.values())))
                criteria = [self._criterion(series, index, feeds, keep) for index, feeds in chunk.items()]
                for index, criterion, run in zip(list(chunk), criteria, runs.result(), strict=False):
                    yield SampleRun(index, chunk.pop(index), series, criterion, run)
                    # The rest would likely fail too, each at the cost of a new process.
                    if run.failure and not keep:
                        return

    def _has(self, point: Point) -> bool:
        shapes = shapes_at(self.profile, point).items()
        return any(
            all(feeds[name].shape == shape for name, shape in shapes) for feeds in self.workload.samples
        )

    def _shape_values(self, feeds: Tensors) -> tuple[bytes, ...]:
        fed = (array for name, array in feeds.items() if name in self._shape_inputs)
        return tuple(array.tobytes() for array in fed if array.size <= _LONGEST_SHAPE)

    def _engine_key(self, case: Case) -> Hashable:
        """One engine takes all shapes of a profile."""
        ranged = {each.input for each in case.profile}
        pinned = [(name, array.shape) for name, array in case.feeds.items() if name not in ranged]
        return case.profile, tuple(pinned), self._shape_values(case.feeds)

    def _chunks(self, indices: Iterable[int], short: bool) -> Iterator[tuple[Series, dict[int, Tensors]]]:
        last, chunk, length = None, dict[int, Tensors](), _FIRST_CHUNK if short else _CHUNK_SAMPLES
        for index in indices:
            checkpoint()
            series = self.series(index, feeds := self.feeds(index))
            if last and (series is not last or len(chunk) >= min(last.chunk_length, length)):
                yield last, chunk
                chunk, length = {}, 2 * length
            last, chunk[index] = series, feeds
        if last:
            yield last, chunk

    def _criterion(self, series: Series, index: int, feeds: Tensors, keep: bool) -> Criterion | None:
        checkpoint()
        try:
            expected = self._kept.get(index) or series.expected(feeds)
        except ReferenceFailure:
            return None
        if (
            keep
            and index not in self._kept
            and (size := sum(a.nbytes for a in expected.values())) < self._room
        ):
            self._kept[index], self._room = expected, self._room - size
        return series.criterion.of_another(expected)


class Totals:
    """Each metric's sums over the samples so far, by output."""

    def __init__(self, metrics: Mapping[str, Sequence[Metric]]) -> None:
        self.metrics = metrics
        self.sums = {name: np.zeros((len(each), 2)) for name, each in metrics.items()}

    def add(self, outputs: Tensors, expected: Tensors) -> float:
        """Returns the sample's own damage."""
        worst = 0.0
        for name in self.metrics.keys() & expected.keys():
            for sums, metric in zip(self.sums[name], self.metrics[name], strict=True):
                terms = metric.of(outputs.get(name), expected[name])
                sums += terms
                worst = max(worst, metric.damage(*terms))
        return worst

    def damage(self, name: str, weighed_as: "Totals | None" = None) -> float:
        """With the weights of the whole set, it is the least that the damage can still become."""
        pairs = zip(self.metrics[name], self.sums[name], (weighed_as or self).sums[name], strict=True)
        return max(
            0 if weighed_as and not metric.only_grows else metric.damage(own[0], whole[1])
            for metric, own, whole in pairs
        )

    def scores(self, name: str) -> tuple[Score, ...]:
        pairs = zip(self.metrics.get(name, ()), self.sums.get(name, ()), strict=True)
        return tuple(
            Score(m.name, float(m.value(*sums)), m.bound, bool(m.damage(*sums) <= 1)) for m, sums in pairs
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class SetCriterion(Criterion):
    """Metrics over all samples. `expected` is the worst sample's, for the outputs that have one."""

    samples: SampleSet
    # Of the model as it is. The samples that did worst there come first.
    totals: Totals
    order: Sequence[int] = field(repr=False)

    @property
    def is_users(self) -> bool:
        return True

    def measure(self, case: Case, vary: Vary, runner: Runner, enough: float = np.inf) -> Array:
        return self.damage_of(self.totals_with(vary, runner, enough))

    def totals_with(self, vary: Vary, runner: Runner, enough: float = np.inf) -> Totals:
        totals = Totals(self.totals.metrics)
        for each in self.samples.runs(self.order, vary, runner, keep=True):
            totals.add(each.run.outputs, each.criterion.expected if each.criterion else {})
            if any(totals.damage(name, self.totals) > enough for name in self.expected):
                break
        return totals

    def damage_of(self, totals: Totals) -> Array:
        return np.array([totals.damage(name) for name in self.expected])

    def worst_output(self, outputs: Tensors, among: Container[str]) -> Mismatch | None:
        return Criterion(self.expected, pieces=self.pieces).worst_output(outputs, among)
