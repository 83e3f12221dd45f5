"""TensorRT 10 and 11 pick tactics by timing, so a fault of one tactic may not show in another's build."""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from bisect_trt.parallel import Stopped
from bisect_trt.reduce.search import Search

if TYPE_CHECKING:
    from bisect_trt.reduce.reproducer import AnonymizedBuild

# Each is a fresh process and a whole build.
_RETIMED_BUILDS = 3


def needed_tactics(search: Search, public: "AnonymizedBuild") -> bytes | None:
    """The timing cache that showed the fault, unless builds that time their own show it each time."""
    if not (tactics := search.state.engine.tactics(public.build.settings)):
        return None
    retimed = copy.copy(public)
    retimed.build = replace(public.build, retimed=True)
    with suppress(Stopped):
        if all(retimed.trial(search, fresh=True) for _ in range(_RETIMED_BUILDS)):
            return None
    return tactics
