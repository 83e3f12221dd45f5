"""One whole reduction: where it starts, its passes, and what is done when the result does not hold."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

from bisect_trt.diagnose.subject import Subject
from bisect_trt.parallel import Guesses
from bisect_trt.reduce.dimensions import shrink_dimensions
from bisect_trt.reduce.nodes import drop_nodes, drop_outputs, drop_readers, guesses, with_nodes
from bisect_trt.reduce.rewire import bypass_nodes, drop_operands
from bisect_trt.reduce.search import Search
from bisect_trt.reduce.values import replace_values
from bisect_trt.reduce.verify import Verification, go_back, prepare_for_a_race, verify

_STRUCTURE: list[Callable[[Search], None]] = [
    drop_nodes,
    drop_outputs,
    bypass_nodes,
    drop_operands,
    drop_readers,
]
# Made-up values are spread evenly, so they survive the shrinking of axes better than real ones.
_CONTENT: list[Callable[[Search], None]] = [replace_values, shrink_dimensions]
_MOST_ATTEMPTS = 12
# The median reproducer has this many nodes.
_LIKELY_FEWEST = 2


def start(search: Search, wholes: Sequence[Subject], hints: Sequence[Collection[str]] = ()) -> bool:
    """Find a first candidate: a guess if one shows the fault, or else all of one of `wholes`."""
    fault = search.fault
    near = [*hints, *guesses(wholes[0].graph, (*fault.nodes, *fault.near))]
    places = [(whole, nodes) for whole in wholes for nodes in (*sorted(near, key=len), whole.node_names)]
    if search.adopt_first("guess", places, lambda place: with_nodes(place[0], fault, place[1])):
        return True
    # The fault was seen in one of these, so it comes and goes, or needs the model's own inputs and outputs.
    search.attempts = 1 if search.engine.is_emulator or search.fresh else _MOST_ATTEMPTS
    return bool(search.adopt_first("guess", wholes, lambda whole: whole))


def shrink(search: Search, on_pause: Callable[[bool], None] = lambda _: None) -> None:
    """Run the passes until none finds anything.

    `on_pause` is called when the nodes are likely final, and with True when the values are too.
    """
    # A candidate that was tried before is recalled, so a round that finds nothing costs few probes.
    while True:
        while _changes_structure(search, on_pause):
            pass
        on_pause(False)
        if not _changes(search, _CONTENT):
            return
        on_pause(True)


def settle(search: Search, verification: Verification, start_again: Callable[[], bool]) -> Verification:
    """Given the best candidate's verification, search again if the fault turns out to be unsteady."""

    def verify_best() -> Verification:
        search.engine.tracker.begin("verify")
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
        search.attempts = _attempts(verification.warm_rate or verification.failures / verification.runs)
    steps = len(search.steps)
    search.engine.tracker.begin("reduce")
    shrink(search)
    if verification.failures and len(search.steps) == steps:
        return verification
    verification = verify_best()
    return verify_best() if not verification.failures and go_back(search) else verification


def _attempts(rate: float) -> int:
    """Enough to miss the fault once in 500 probes, allowing for a rate measured on few runs."""
    return min(math.ceil(math.log(1 / 500) / math.log(1 - 0.7 * rate)), _MOST_ATTEMPTS)


def _changes_structure(search: Search, on_pause: Callable[[bool], None]) -> bool:
    """On a small graph most passes find nothing, so idle workers probe ahead for the later ones."""
    before, passes = search.steps[-1].size, list(_STRUCTURE)
    while passes:
        best = search.best
        if len(best.graph.nodes) <= _LIKELY_FEWEST:
            on_pause(False)
        with Guesses() as scouts:
            if search.leaves_workers_idle:
                prepare_for_a_race(search)
                for later in (_CONTENT, *([step] for step in _STRUCTURE if step is not passes[0])):
                    scouts.start(partial(_changes, search.scout(), later))
            while passes and search.best is best:
                passes.pop(0)(search)
    return search.steps[-1].size < before


def _changes(search: Search, passes: list[Callable[[Search], None]]) -> bool:
    before = search.steps[-1].size
    for step in passes:
        step(search)
    return search.steps[-1].size < before
