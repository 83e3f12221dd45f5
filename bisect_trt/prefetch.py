"""Runs later steps ahead of time, while the run waits for an engine.

This only warms `RunState.cache`: it calls the ordinary steps at low priority and throws their results away.
So a run without it gives the same result, and a wrong guess costs only time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from bisect_trt.case.prepare import Workload
from bisect_trt.cure import find_cure
from bisect_trt.judge.observation import Observation
from bisect_trt.locate.observe import Preview
from bisect_trt.locate.suspects import Located, Suspect, of_engine, of_precision
from bisect_trt.notes import other_type_notes
from bisect_trt.parallel import Guesses
from bisect_trt.reduce.minimize import search_for
from bisect_trt.state import RunState

# The plain engine and the marked one each take a worker. With no third, a guess would only delay them.
_FEWEST_JOBS = 3


@contextmanager
def prefetching(workload: Workload, state: RunState) -> Iterator[Callable[[object], None]]:
    """Yields the listener for `RunState.emit`."""
    state = state.quiet()

    def reduce(suspects: list[Suspect]) -> None:
        for suspect in suspects:
            search_for(suspect, state)

    def finish(observations: list[Observation], suspects: list[Suspect], guesses: Guesses) -> None:
        """Neither the cure of a precision fault nor the other type has to wait for the reduction."""
        if suspects and all(suspect.finding.verdict == "precision" for suspect in suspects):
            findings = [suspect.finding for suspect in suspects]
            guesses.start(partial(find_cure, observations, findings, workload, state))
            guesses.start(partial(other_type_notes, observations, workload, state))

    def look_into(preview: Observation) -> None:
        if preview.is_miscompiled:
            reduce(of_engine(preview))
        elif preview.is_damaged:
            # An engine nearly always has the emulator's precision faults.
            suspects = of_precision(preview, state)
            finish([preview], suspects, from_previews)
            reduce(suspects)

    def hear(event: object) -> None:
        match event:
            case Preview(observation) if state.jobs >= _FEWEST_JOBS and len(workload.samples) == 1:
                from_previews.start(partial(look_into, observation))
            case Located(observations, suspects):
                from_previews.abandon()
                finish(observations, suspects, from_suspects)

    with Guesses() as from_previews, Guesses() as from_suspects:
        yield hear
