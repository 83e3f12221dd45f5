"""Follows a profile through a graph, so that a part of it can be built for the same range of shapes."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.graph.cast import widen
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.model import FLOAT, LOW_TYPES, Graph, Node, TensorType
from bisect_trt.graph.ops import MEASURES, static_tensors
from bisect_trt.settings import Profile, ShapeRange
from bisect_trt.tensors.resize import resized
from bisect_trt.tensors.spec import Tensors

type Point = Literal["min", "opt", "max"]
POINTS: tuple[Point, ...] = ("min", "opt", "max")
# The least, the best and the greatest length of one axis.
type Span = tuple[int, int, int]


def shapes_at(profile: Profile, point: Point) -> dict[str, tuple[int, ...]]:
    return {each.input: getattr(each, point) for each in profile}


def spans(shapes: ShapeRange) -> list[Span]:
    return list(zip(shapes.min, shapes.opt, shapes.max, strict=True))


def profile_of(axes: Iterable[tuple[str, Iterable[Span]]]) -> Profile:
    """From each input's spans. One whose shape does not vary is left out."""
    ranges = ((name, list(zip(*each, strict=True))) for name, each in axes)
    return tuple(ShapeRange(name, *shapes) for name, shapes in ranges if shapes and shapes[0] != shapes[-1])


def fitted(profile: Profile, feeds: Tensors) -> Profile:
    """For inputs that the reducer has dropped or shortened."""

    def axes(shapes: ShapeRange) -> Iterator[Span]:
        for (least, best, most), fed in zip(spans(shapes), feeds[shapes.input].shape, strict=True):
            yield (fed, fed, fed) if least == most else (min(least, fed), best, max(most, fed))

    kept = (each for each in profile if each.input in feeds and feeds[each.input].ndim == len(each.min))
    return profile_of((each.input, axes(each)) for each in kept)


def with_other_opts(profile: Profile, feeds: Tensors) -> list[Profile]:
    """The same range, tuned for the shapes that are fed or for one of its ends."""
    fed = tuple(replace(each, opt=feeds[each.input].shape) for each in profile)
    ends = (tuple(replace(each, opt=getattr(each, end)) for each in profile) for end in ("max", "min"))
    return [other for other in dict.fromkeys((fed, *ends)) if other != profile]


@dataclass(frozen=True)
class _Trace:
    shapes: dict[str, tuple[int, ...]]
    # Of the tensors that are computed from shapes and constants alone.
    values: dict[str, int]


class Extents:
    """What the reference makes of every tensor at each point of a profile. It runs when first asked."""

    def __init__(self, graph: Graph, feeds: Tensors, profile: Profile) -> None:
        self._graph, self._feeds, self._profile = graph, feeds, profile
        self._tracing = threading.Lock()
        self._traced: list[_Trace] | None = None

    @property
    def is_valid(self) -> bool:
        return not self._profile or bool(self._traces())

    def profile_for(self, feeds: Tensors) -> Profile:
        """For a cut that is fed these tensors. Empty where the reference cannot run the whole range."""
        if not (traces := self._traces()):
            return ()

        def axes(name: str) -> Iterator[Span]:
            shapes = [trace.shapes[name] for trace in traces]
            if all(len(shape) == feeds[name].ndim for shape in shapes):
                # A length may fall as an input's grows, or depend on the values.
                for fed, *lengths in zip(feeds[name].shape, *shapes, strict=True):
                    yield min(fed, *lengths), lengths[1], max(fed, *lengths)

        return profile_of((name, axes(name)) for name in feeds)

    def named_axes(self, profile: Profile) -> dict[str, TensorType]:
        """For a cut's inputs: each axis with the name of the model's own that spans the same lengths."""
        names: dict[Span, int | str | None] = {}
        for each in self._profile:
            declared = self._graph.declared.get(each.input, TensorType()).shape or ()
            names |= zip(spans(each), declared, strict=False)
        return {
            each.input: TensorType(FLOAT, tuple(map(names.get, spans(each))))
            for each in profile
            if self._graph.dtype(each.input) in (FLOAT, *LOW_TYPES)
        }

    def measuring(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes that work out the shapes which these read, where those vary. No constant can stand in."""
        if not (traces := self._traces()):
            return []
        graph, (least, *others) = self._graph, traces
        varying = {
            name for name, value in least.values.items() if any(each.values[name] != value for each in others)
        }
        read = (name for node in nodes if node.op not in MEASURES for name in node.reads if name in varying)
        return ancestors(graph, read, stop=graph.producer.keys() - varying)

    def _traces(self) -> list[_Trace]:
        with self._tracing:
            if self._traced is None:
                try:
                    self._traced = self._trace() if self._profile else []
                except ReferenceFailure:
                    self._traced = []
            return self._traced

    def _trace(self) -> list[_Trace]:
        graph, traces = self._graph, []
        program, static = Program(widen(graph), [*graph.inputs, *graph.tensors]), static_tensors(graph)
        for point in POINTS:
            traces.append(trace := _Trace({}, {}))
            for name, array in program.stream(resized(self._feeds, shapes_at(self._profile, point))):
                trace.shapes[name] = np.shape(array)
                if name in static:
                    trace.values[name] = hash((np.shape(array), np.asarray(array).tobytes()))
        return traces
