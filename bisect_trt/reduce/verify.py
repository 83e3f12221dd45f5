"""Checks a reproducer in fresh processes, and measures how often it shows the fault."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bisect_trt.parallel import first, in_parallel
from bisect_trt.reduce.faults import Evidence
from bisect_trt.reduce.search import Search

# Warm runs are cheap, and these catch all but 2% of faults that show half the time.
_WARM_RUNS = 5
_RUNS_FOR_A_RATE = 8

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
    # A scout may run during the first builds, whose timeouts this would shorten.
    if (evidence := search.steps[-1].evidence) and evidence.is_race and not search.is_scout:
        search.engine.expect_probes(search.best.target.settings, fresh=_RUNS_FOR_A_RATE)


def verify(search: Search, trial: Trial | None = None) -> Verification:
    """Of the best candidate, unless `trial` runs it in another form."""
    trial = trial or partial(search.trial, search.best)
    jobs = search.engine.jobs
    warm_runs = 0 if search.engine.is_emulator else _WARM_RUNS
    evidence, *warm = in_parallel(trial, [True] + [False] * warm_runs, jobs)
    fresh = [evidence]
    is_race = any(run and run.is_race for run in warm)
    if not (evidence and all(warm)) or is_race or search.attempts > 1:
        fresh += in_parallel(trial, [True] * (_RUNS_FOR_A_RATE - 1), jobs)
    if not any(fresh) and is_race:
        fresh += in_parallel(trial, [True] * 2 * _RUNS_FOR_A_RATE, jobs)
    shown = [found for found in fresh if found]
    warm_rate = sum(map(bool, warm)) / len(warm) if warm else 1
    return Verification(shown[0] if shown else None, len(fresh), len(shown), warm_rate, is_race)


def go_back(search: Search) -> bool:
    """Return to the last candidate that shows the fault in a fresh process, if any does."""
    steps = search.steps
    found = first(
        lambda at: search.trial(steps[at].subject, fresh=True),
        range(len(steps) - 2, -1, -1),
        search.engine.jobs,
    )
    if found:
        del steps[found[0] + 1 :]
    return bool(found)
