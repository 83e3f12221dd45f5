"""How often to try again, given that some faults come and go. Workers import this, so it stays light."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

# Runs from which a rate is taken, and which a cure has to pass if its fault has one.
RUNS_FOR_A_RATE = 8
# Runs in warm workers are cheap, and these catch all but 2% of faults that show half the time.
WARM_RUNS = 5
# For a probe. Each attempt is a build, so a rarer fault than this is not worth reducing.
MOST_ATTEMPTS = 12
_CHANCE_TO_MISS = 1 / 500
# A rate from few runs may be too high, so only this share of it is counted on.
_TRUSTED_SHARE = 0.7

# The conditions under which one engine can steadily give different results. That is no race.
FALLBACK, SPECIALISED = "with fallback kernels", "with specialised kernels"
AFTER_OTHER_INPUTS = "after a call with other inputs"


@dataclass(frozen=True)
class Effort:
    """Repeats until the count or the time is used up."""

    most: int
    seconds: float
    # Whatever the clock says, since one stall of a shared GPU can use up all the time.
    fewest: int

    def turns(self) -> Iterator[int]:
        """The first turn loads kernels, so the clock starts after it."""
        yield 0
        deadline = time.perf_counter() + self.seconds
        for turn in range(1, self.most):
            if turn >= self.fewest and time.perf_counter() > deadline:
                return
            yield turn


# Another execution of a built engine costs little. The verdict rests on one run, which gets longer.
PROBE_EXECUTIONS = Effort(most=64, seconds=0.05, fewest=4)
VERDICT_EXECUTIONS = Effort(most=384, seconds=0.3, fewest=24)
# For a backend that can only build and run in one go.
VERDICT_BUILDS = Effort(most=8, seconds=1, fewest=1)


def attempts_for(rate: float, most: int = MOST_ATTEMPTS) -> int:
    """Enough to show a fault that was measured at this rate."""
    return min(math.ceil(math.log(_CHANCE_TO_MISS, 1 - _TRUSTED_SHARE * rate)), most)
