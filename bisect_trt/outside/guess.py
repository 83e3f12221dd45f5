"""The precision of an engine that was built elsewhere, where the user does not give it."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bisect_trt.case.prepare import Workload
from bisect_trt.errors import InputError
from bisect_trt.graph.formats import format_named
from bisect_trt.outside.call import Call
from bisect_trt.outside.memory import holds
from bisect_trt.outside.saved import judge_outputs
from bisect_trt.result import Result
from bisect_trt.settings import Precision
from bisect_trt.state import RunState
from bisect_trt.tensors.dtypes import is_float

_UNSAID = "No precision was given"
# The finest first.
_COARSER: tuple[Precision, ...] = ("tf32", "fp16", "bf16")
# So many values do not all fit a 16-bit type by chance.
_FEWEST_VALUES = 4


def in_its_precision(workload: Workload, state: RunState) -> tuple[Workload, Result, list[str]]:
    """An engine's file does not say how it was built. Unless the user does, its outputs have to."""
    if not (first := Call(workload, 0)).is_precision_unknown:
        return workload, judge_outputs(workload, state), []
    precision = shown = next((each for each in _COARSER[1:] if _is_stored_in(each, first)), None)
    while True:
        workload = replace(workload, options=replace(workload.options, precision=precision))
        result = judge_outputs(workload, state)
        wrong = [each.sample for each in result.faults if each.verdict == "miscompile"]
        if shown or not wrong or not (coarser := _finest_that_fits(Call(workload, wrong[0]))):
            break
        # bf16 allows for errors of several percent, which is too much to take on a guess.
        if (precision := coarser) == "bf16":
            raise InputError(
                "Rounding explains this engine's outputs only if it was built in bf16. Say how it was built, "
                "with --bf16, --fp16, --tf32 or --fp32."
            )
    if precision:
        reason = (
            f"all values that the engine returns are {precision}'s" if shown else "nothing finer explains it"
        )
        note = (
            f"{_UNSAID}. The engine is taken to be {precision}, since {reason}. If it is not, add its flag."
        )
        return workload, result, [note]
    note = f"{_UNSAID}, so the engine is taken to be fp32. If it is not, add its flag, such as --fp16."
    return workload, result, [note] * bool(result.faults)


def precision_hints(call: Call) -> list[str]:
    """For wrong outputs that were saved with no word of the precision."""
    if not call.is_precision_unknown or not (precision := _finest_that_fits(call)):
        return []
    return [f"{_UNSAID}, but rounding in {precision} explains this. If you built in it, add --{precision}."]


def _is_stored_in(precision: Precision, call: Call) -> bool:
    """Whether an output has been rounded to the type, though the true one does not fit it."""
    dtype, expected = format_named(precision).numpy, call.case.expected
    # Small bf16 values fit fp16 as well.
    others = [format_named("bf16").numpy] * (precision == "fp16")
    return any(
        call.saved[name].dtype == dtype
        or (
            holds(dtype, array)
            and not any(holds(other, array) for other in others)
            and not holds(dtype, expected[name])
            and np.unique(array[np.isfinite(array)]).size >= _FEWEST_VALUES
        )
        for name, array in call.outputs.items()
        if is_float(array.dtype)
    )


def _finest_that_fits(call: Call) -> Precision | None:
    """Among those that are coarser than the call's own."""
    workload, own = call.workload, call.workload.options.precision
    for precision in _COARSER[_COARSER.index(own) + 1 if own in _COARSER else 0 :] if call.wrong else ():
        # Not every model can be cast to bf16.
        with suppress(InputError):
            if not Call(
                replace(workload, options=replace(workload.options, precision=precision)), call.index
            ).wrong:
                return precision
    return None
