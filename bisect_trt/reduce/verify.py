"""Checks a reproducer in fresh processes, and measures how often it shows the fault."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bisect_trt.judge.faults import Evidence
from bisect_trt.parallel import first, in_parallel
from bisect_trt.races import RUNS_FOR_A_RATE, WARM_RUNS
from bisect_trt.reduce.search import Search

# Runs the reproducer, in a fresh process or not.
Trial = Callable[[bool], Evidence | None]


@dataclass(frozen=True)
class Verification:
    # From a fresh process.
    evidence: Evidence | None = None
    runs: int = 0
    failures: int = 0
    # The share of runs in warm workers that showed the fault.
    warm_rate: float = 0
    is_race: bool = False

    @property
    def is_steady(self) -> bool:
        return self.failures == self.runs and self.warm_rate == 1


def prepare_for_a_race(search: Search) -> None:
    """Its rate takes several fresh processes, which can start while the search ends."""
    if (evidence := search.steps[-1].evidence) and evidence.is_race:
        search.state.engine.warm_up(search.best.target.settings, fresh=RUNS_FOR_A_RATE)


def verify(search: Search, trial: Trial | None = None) -> Verification:
    """Of the best candidate, unless `trial` runs it in another form."""
    trial = trial or partial(search.trial, search.best)
    jobs = search.state.jobs
    warm_runs = WARM_RUNS if search.state.engine.can.miscompile else 0
    evidence, *warm = in_parallel(trial, [True] + [False] * warm_runs, jobs)
    fresh = [evidence]
    is_race = any(run and run.is_race for run in warm)
    if not (evidence and all(warm)) or is_race or search.attempts > 1:
        fresh += in_parallel(trial, [True] * (RUNS_FOR_A_RATE - 1), jobs)
    if not any(fresh) and is_race:
        fresh += in_parallel(trial, [True] * 2 * RUNS_FOR_A_RATE, jobs)
    shown = [found for found in fresh if found]
    warm_rate = sum(map(bool, warm)) / len(warm) if warm else 1
    return Verification(shown[0] if shown else None, len(fresh), len(shown), warm_rate, is_race)


def go_back(search: Search) -> bool:
    """Return to the last candidate that shows the fault in a fresh process, if any does."""
    steps = search.steps
    found = first(
        lambda at: search.trial(steps[at].case, fresh=True),
        range(len(steps) - 2, -1, -1),
        search.state.jobs,
    )
    if found:
        del steps[found[0] + 1 :]
    return bool(found)
