"""The range of shapes to build for: the user's, or else one that the reference can run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.case.profile import POINTS, Point, Span, profile_of, shapes_at, spans
from bisect_trt.errors import InputError
from bisect_trt.graph.cast import widen
from bisect_trt.options import Options
from bisect_trt.settings import Profile, ShapeRange
from bisect_trt.tensors.axes import check_given, is_batch
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.refusal import check_expanded_size, located, quoted
from bisect_trt.tensors.resize import resized
from bisect_trt.tensors.spec import InputSpec, Tensors, is_fixed, shape_text

_BATCHES: Span = (1, 4, 8)
# Of all tensors at the greatest batch. A larger model is tried with a batch of two.
_MOST_ELEMENTS = 1 << 25


def given_shapes(options: Options) -> list[Mapping[str, Sequence[int]]]:
    return [options.min_shapes or {}, options.opt_shapes or {}, options.max_shapes or {}]


def given_profile(options: Options, specs: Sequence[InputSpec], feeds: Tensors) -> Profile:
    """As in trtexec, an end that is left out is the opt shape. Without that, the fed one stands in."""
    least, best, most = given = given_shapes(options)
    for point, shapes in zip(POINTS, given, strict=True):
        with located(f"--{point}-shapes"):
            check_given(specs, shapes)
    profile = []
    for name in (name for name in feeds if any(name in shapes for shapes in given)):
        opt = tuple(best.get(name, feeds[name].shape))
        each = ShapeRange(name, tuple(least.get(name, opt)), opt, tuple(most.get(name, opt)))
        if not (_is_within(each.opt, each) and len(each.min) == len(each.max)):
            source = "opt shape" if name in best else "shape that is fed"
            raise InputError(f"For {quoted(name)}, the {source} {shape_text(opt)} is not {_ends(each)}.")
        profile.append(each)
    check_within(tuple(profile), feeds)
    size = sum(np.prod(each.max, dtype=object) * feeds[each.input].itemsize for each in profile)
    check_expanded_size(size, "the inputs at --max-shapes")
    return profile_of((each.input, spans(each)) for each in profile)


def check_within(profile: Profile, feeds: Tensors) -> None:
    for each in profile:
        if each.input in feeds and not _is_within(shape := feeds[each.input].shape, each):
            raise InputError(
                f"The input {quoted(each.input)} has the shape {shape_text(shape)}, "
                f"and the profile takes shapes {_ends(each)}."
            )


def _is_within(shape: tuple[int, ...], shapes: ShapeRange) -> bool:
    is_alike = len(shape) == len(shapes.min) == len(shapes.max)
    return is_alike and all(a <= n <= b for a, n, b in zip(shapes.min, shape, shapes.max, strict=True))


def _ends(shapes: ShapeRange) -> str:
    return f"from {shape_text(shapes.min)} to {shape_text(shapes.max)}"


def at_points(
    case: Case, specs: Sequence[InputSpec], feeds: Tensors, profile: Profile
) -> dict[Point, Tensors | None]:
    """The sample at each other shape that the profile names. None where the reference cannot run that."""
    graph = case.as_given.graph
    program = Program(widen(graph), graph.outputs)
    ids = {spec.name for spec in specs if spec.index_limit}

    def is_finite(outputs: Tensors) -> bool:
        return all(np.isfinite(array).all() for array in outputs.values() if is_float(array.dtype))

    def at(shapes: dict[str, tuple[int, ...]]) -> Tensors | None:
        sample = resized(feeds, shapes, ids)
        with suppress(ReferenceFailure):
            if is_finite(program.run(sample)) or not is_finite(case.expected):
                return sample
        return None

    found: dict[Point, Tensors | None] = {}
    seen = [{each.input: feeds[each.input].shape for each in profile}]
    for point in POINTS:
        if (shapes := shapes_at(profile, point)) not in seen:
            seen.append(shapes)
            found[point] = at(shapes)
    return found


def likely_profiles(case: Case, specs: Sequence[InputSpec], feeds: Tensors) -> Iterator[Profile]:
    """Ranges that the model may take, the widest first. Only a batch grows, unless nothing else works."""
    graph = case.as_given.graph
    elements = sum(graph.type_of(name).size for name in graph.tensors)

    def batches(fed: int) -> Span:
        least, best, most = _BATCHES
        if elements * most > _MOST_ELEMENTS * fed:
            return min(least, fed), max(fed, 2), max(fed, 2)
        return min(least, fed), best if fed <= most else fed, max(most, fed)

    def axes(spec: InputSpec, varies_batch: bool, scale: float) -> Iterator[Span]:
        shape = feeds[spec.name].shape
        for position, (axis, fed) in enumerate(zip(spec.shape or (None,) * len(shape), shape, strict=True)):
            other = fed if is_fixed(axis) or is_batch(spec, position) else -int(-fed * scale // 1)
            is_open_batch = varies_batch and not is_fixed(axis) and is_batch(spec, position)
            yield batches(fed) if is_open_batch else (min(fed, other), fed, max(fed, other))

    ways = [(True, 0.5), (True, 1), (False, 0.5), (False, 2)]
    fed = [spec for spec in specs if spec.name in feeds]
    profiles = (profile_of((spec.name, axes(spec, *way)) for spec in fed) for way in ways)
    return filter(None, dict.fromkeys(profiles))
