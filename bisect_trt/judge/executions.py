"""One engine can give several results for the same inputs. A fault in any of them counts."""

from collections.abc import Callable
from dataclasses import replace

from bisect_trt.backends.protocol import Run
from bisect_trt.judge.faults import Evidence


def evidence_in(run: Run, shows: Callable[[Run], Evidence | None]) -> Evidence | None:
    """From the first execution that shows the fault. Its run keeps a condition only if the fault needs it."""
    shown = [(execution.condition, shows(execution)) for execution in run.executions]
    if not (evidence := next((found for _, found in shown if found), None)):
        return None
    if not (without := {condition for condition, found in shown if not found}):
        return replace(evidence, run=replace(evidence.run, condition=""))
    return replace(evidence, is_race=evidence.run.condition in without)
