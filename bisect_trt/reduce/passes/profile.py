"""Pins the axes that a fault does not need dynamic, and narrows the range of the others."""

from collections.abc import Iterator

from bisect_trt.case.case import Case
from bisect_trt.case.profile import Span, profile_of, spans
from bisect_trt.reduce.search import Search
from bisect_trt.settings import Profile


def narrow_profile(search: Search) -> None:
    while search.best.profile:
        if (
            search.adopt_first("profile", dict.fromkeys(_narrower(search.best)), search.best.with_profile)
            is None
        ):
            return


def _narrower(case: Case) -> Iterator[Profile]:
    """Axes that span the same lengths are most likely the same one, so they change together."""
    axes = {
        each.input: list(zip(spans(each), case.feeds[each.input].shape, strict=True)) for each in case.profile
    }

    def changed(axis: tuple[Span, int], new: Span) -> Profile:
        return profile_of(
            (name, (new if each == axis else each[0] for each in own)) for name, own in axes.items()
        )

    yield ()
    for axis in dict.fromkeys(axis for own in axes.values() for axis in own):
        (least, best, most), fed = axis
        for low, high in (
            (fed, fed),
            (fed, most),
            (least, fed),
            (least, max(best, fed)),
            (min(best, fed), most),
        ):
            if high - low < most - least:
                yield changed(axis, (low, min(max(best, low), high), high))
