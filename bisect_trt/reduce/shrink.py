"""One whole reduction: where it starts, its passes, and what is done when the result does not hold."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from bisect_trt.case.case import Case
from bisect_trt.races import MOST_ATTEMPTS, attempts_for
from bisect_trt.reduce.passes.bodies import empty_bodies, shorten_loops, unroll_inner_nodes, unroll_nodes
from bisect_trt.reduce.passes.dimensions import shrink_dimensions
from bisect_trt.reduce.passes.nodes import (
    WINDOW,
    drop_nodes,
    drop_outputs,
    drop_readers,
    guesses,
    thin_out,
    windows,
    with_nodes,
)
from bisect_trt.reduce.passes.profile import narrow_profile
from bisect_trt.reduce.passes.rewire import bypass_nodes, drop_operands
from bisect_trt.reduce.passes.values import replace_values
from bisect_trt.reduce.search import Search
from bisect_trt.reduce.verify import Verification, go_back, prepare_for_a_race, verify

_STRUCTURE: list[Callable[[Search], None]] = [
    narrow_profile,
    drop_nodes,
    unroll_nodes,
    drop_outputs,
    bypass_nodes,
    drop_operands,
    drop_readers,
    shorten_loops,
    empty_bodies,
    unroll_inner_nodes,
]
# Made-up values are spread evenly, so they survive the shrinking of axes better than real ones.
_CONTENT: list[Callable[[Search], None]] = [replace_values, shrink_dimensions]
# A smaller model is cheap enough to build that all guesses can be tried at once.
LARGE_MODEL = 4 * WINDOW


@dataclass(frozen=True)
class Settled:
    """The best candidate's nodes are likely to be final, and perhaps its values too."""

    search: Search
    with_values: bool


def start(search: Search, wholes: Sequence[Case], hints: Sequence[Collection[str]] = ()) -> bool:
    """Find a first candidate: a guess if one shows the fault, or else all of one of `wholes`."""
    fault, search.from_model = search.fault, wholes[0].reference.from_model
    # Most faults need no dynamic axis, and a cut is simpler without one.
    wholes = [*(whole.with_profile(()) for whole in wholes if whole.profile), *wholes]
    near = sorted([*hints, *guesses(wholes[0].graph, (*fault.nodes, *fault.near))], key=len)
    small, large = (
        [nodes for nodes in near if (len(nodes) <= WINDOW) == is_small] for is_small in (True, False)
    )
    # Large builds are what cost, so none starts before the small ones have failed. A fault that is not
    # located may be anywhere, and is likelier to fit in a window than to need all that lies behind it.
    by_window = [] if fault.nodes else windows(wholes[0])
    stages: list[Sequence[Collection[str]]] = [small, by_window, [*large, ()]]
    for stage in stages if len(wholes[0].graph.nodes) > LARGE_MODEL else [[*near, ()]]:
        places = [(whole, nodes or whole.node_names) for whole in wholes for nodes in stage]
        if search.adopt_first("guess", places, lambda place: with_nodes(place[0], fault, place[1])):
            if stage is by_window:
                thin_out(search)
            return True
    # The fault was seen in one of these, so it comes and goes, or needs the model's own inputs and outputs.
    search.attempts = MOST_ATTEMPTS if search.state.engine.can.miscompile and not search.fresh else 1
    return bool(search.adopt_first("guess", wholes, lambda whole: whole))


def shrink(search: Search) -> None:
    """Run the passes until none finds anything."""
    # A candidate that was tried before is recalled, so a round that finds nothing costs few probes.
    while True:
        while _changes(search, _STRUCTURE):
            prepare_for_a_race(search)
        search.state.emit(Settled(search.copy(), with_values=False))
        if not _changes(search, _CONTENT):
            return
        prepare_for_a_race(search)
        search.state.emit(Settled(search.copy(), with_values=True))


def settle(search: Search, verification: Verification, start_again: Callable[[], bool]) -> Verification:
    """Given the best candidate's verification, search again if the fault turns out to be unsteady."""

    def verify_best() -> Verification:
        search.state.progress.begin("verify")
        return verify(search)

    if verification.is_steady:
        return verification
    if not verification.failures:
        # The fault needs something that a warm worker had left behind.
        search.fresh = True
        if not go_back(search):
            warm_steps, search.steps = search.steps, []
            if not start_again():
                search.steps = warm_steps
                return verification
    elif verification.warm_rate == 1:
        # The probes were reliable, so the search stands.
        return verification
    else:
        search.attempts = attempts_for(verification.warm_rate or verification.failures / verification.runs)
    steps = len(search.steps)
    search.state.progress.begin("reduce")
    shrink(search)
    if verification.failures and len(search.steps) == steps:
        return verification
    verification = verify_best()
    return verify_best() if not verification.failures and go_back(search) else verification


def _changes(search: Search, passes: list[Callable[[Search], None]]) -> bool:
    before = search.steps[-1].size
    for step in passes:
        step(search)
    return search.steps[-1].size < before
