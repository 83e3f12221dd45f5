"""Engines that are built for a range of shapes."""

from dataclasses import replace

from bisect_trt.settings import Profile
from bisect_trt.tensors.spec import Tensors


def with_other_opts(profile: Profile, feeds: Tensors) -> list[Profile]:
    """The same range, tuned for the shapes that are fed or for one of its ends."""
    fed = tuple(replace(each, opt=feeds[each.input].shape) for each in profile)
    ends = (tuple(replace(each, opt=getattr(each, end)) for each in profile) for end in ("max", "min"))
    return [other for other in dict.fromkeys((fed, *ends)) if other != profile]
