"""The steps of a run, top to bottom."""

import threading
from functools import partial
from typing import Any

from bisect_trt.backends.choose import Choice
from bisect_trt.backends.engine import Engine
from bisect_trt.backends.pool import Stopped
from bisect_trt.cure import find_cure
from bisect_trt.errors import MachineError
from bisect_trt.options import Options
from bisect_trt.parallel import Foresight, Guesses
from bisect_trt.progress import Tracker
from bisect_trt.reduce.probes import ProbeLog
from bisect_trt.result import Cure, Result
from bisect_trt.steps.docket import Docket, EngineFaults
from bisect_trt.steps.intake import take_in
from bisect_trt.steps.investigate import rehearse
from bisect_trt.steps.locate import examine_samples
from bisect_trt.steps.remarks import why_no_cure
from bisect_trt.steps.summarize import summarize


def run_pipeline(model: Any, inputs: Any, options: Options, choice: Choice, tracker: Tracker) -> Result:
    engine = Engine(choice, options, tracker)
    alarm = threading.Timer(options.time_limit or 0, engine.stop)
    if options.time_limit:
        alarm.start()
    try:
        return _run(model, inputs, options, engine)
    except Stopped:
        raise MachineError("The time limit ran out before there was a verdict.") from None
    finally:
        alarm.cancel()
        engine.close()


def _run(model: Any, inputs: Any, options: Options, engine: Engine) -> Result:
    intake = take_in(model, inputs, options, engine)
    log = ProbeLog(options.resume)
    with Guesses() as rehearsals:
        # Cast, run, judge and locate.
        located = examine_samples(
            intake, lambda likely: rehearsals.start(partial(rehearse, likely, engine, log))
        )
        cures = Foresight(
            partial(find_cure, engine, located.failing_first, located.precision, intake.model.metadata)
        )
        docket = Docket(located, engine, log, options.anonymize, cures.start)
    cure, notes = None, []
    try:
        if located.suspects and not intake.observed:
            cure = _reduce_and_cure(engine, docket, cures)
            notes = located.other_type.result() if located.other_type else []
            # Here, so that Ctrl-C during the wait keeps the findings.
            located.examination.inspected()
        if located.precision and not cure:
            notes = [*why_no_cure(intake, located.examination, located.precision.keeping), *notes]
    except (Stopped, KeyboardInterrupt):
        engine.stop()
    return summarize(intake, located, docket.findings, cure, notes)


def _reduce_and_cure(
    engine: Engine, docket: Docket, cures: Foresight[EngineFaults, Cure | None]
) -> Cure | None:
    if not docket.engine_faults:
        # The cure of a precision fault is known already, so its build need not wait for the reduction.
        cures.start(())
    docket.reduce_all()
    while True:
        engine.tracker.begin("cure")
        if (cure := cures.result(docket.engine_faults)) or not docket.look_further():
            return cure
