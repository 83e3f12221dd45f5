"""Checks several models in turn. A bad one does not stop the rest, and Ctrl-C stops them all."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from bisect_trt.errors import BisectError
from bisect_trt.options import Options
from bisect_trt.result import Result
from bisect_trt.status import as_error
from bisect_trt.streams import tell


def check_in_turn(
    checks: Sequence[tuple[str, Callable[[], Result]]], options: Options
) -> list[Result | BisectError]:
    """Each check comes with its model's label, and gives one outcome."""
    outcomes: list[Result | BisectError] = []
    announce = tell if options.progress is True else lambda line: None
    with suppress(KeyboardInterrupt):
        for number, (label, check) in enumerate(checks, start=1):
            announce(f"Model {number} of {len(checks)}: {label}")
            outcomes.append(outcome := _outcome(check))
            if isinstance(outcome, BisectError):
                announce(outcome)
            # A run that has a verdict returns it on Ctrl-C, just as it does at its time limit.
            elif outcome.stopped and outcome.seconds["total"] < (options.time_limit or math.inf):
                break
    return outcomes + [as_error(KeyboardInterrupt())] * (len(checks) - len(outcomes))


def _outcome(check: Callable[[], Result]) -> Result | BisectError:
    try:
        return check()
    except Exception as error:
        # Its frames would keep the model's weights alive.
        return as_error(error).with_traceback(None)
