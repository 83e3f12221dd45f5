"""How each way of ending maps to an exit status. Only a finding may give 1."""

from typing import TYPE_CHECKING

from bisect_trt.errors import BisectError, InputError, MachineError

if TYPE_CHECKING:
    from bisect_trt.result import Result

HEALTHY, FAULT, BAD_INPUT, NO_ANSWER = range(4)


def exit_status(*outcomes: "Result | BisectError") -> int:
    """Of several, a fault comes first, then bad input, then no answer."""
    return min(filter(None, map(_status, outcomes)), default=HEALTHY)


def as_error(error: BaseException) -> BisectError:
    """Whatever was raised, as an error whose message needs no traceback."""
    if isinstance(error, BisectError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return MachineError("Interrupted before there was a result.")
    if isinstance(error, MemoryError):
        return MachineError("The machine ran out of memory.")
    return MachineError(f"Internal error (--verbose on this model alone shows where): {error!r}")


def _status(outcome: "Result | BisectError") -> int:
    if isinstance(outcome, BisectError):
        return BAD_INPUT if isinstance(outcome, InputError) else NO_ANSWER
    return {"healthy": HEALTHY, "untested": NO_ANSWER}.get(outcome.verdict, FAULT)
