"""What the command does with its flags: one call for each model, its folder, and the exit status."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bisect_trt.api import bisect
from bisect_trt.backends.choose import choose_backend
from bisect_trt.errors import BisectError, InputError, MachineError
from bisect_trt.options import Options
from bisect_trt.result import Result

_STATUS = {"healthy": 0, "untested": 3}


def run_command(
    models: Sequence[Path],
    inputs: Sequence[Path],
    shapes: Sequence[str],
    out: Path | None,
    as_json: bool,
    options: dict[str, Any],
) -> int:
    # The workers start here, and load while the rest is imported. Each call to `bisect` finds them running.
    choose_backend(Options(**{name: value for name, value in options.items() if name != "verbose"}))
    from bisect_trt.report.record import result_json
    from bisect_trt.report.terminal import print_summary
    from bisect_trt.tensors.made_up import parse_shape

    options = {**options, "shapes": dict(map(parse_shape, shapes))}
    if len(models) > 1:
        return _check_several(models, inputs, out or Path("bisect-models"), as_json, options)
    folder = out or Path(f"bisect-{models[0].stem}")
    result = _check(models[0], inputs, folder, options)
    if as_json:
        print(result_json(result))
    else:
        print_summary(result, folder)
    return _STATUS.get(result.verdict, 1)


def _check(model: Path, inputs: Sequence[Path], folder: Path, options: dict[str, Any]) -> Result:
    from bisect_trt.report.folder import PROBES_FILE, check_folder

    check_folder(folder, filter(None, (model, *inputs, options["reference"], options["observed"])))
    try:
        result = bisect(model, list(inputs) or None, resume=folder / PROBES_FILE, **options)
    except KeyboardInterrupt:
        raise MachineError("Interrupted before there was a verdict.") from None
    result.save(folder)
    return result


def _check_several(
    models: Sequence[Path], inputs: Sequence[Path], top: Path, as_json: bool, options: dict[str, Any]
) -> int:
    from bisect_trt.report.checklist import render_checklist
    from bisect_trt.report.record import result_json

    if len(inputs) not in (0, 1, len(models)):
        raise InputError(f"For {len(models)} models, give --inputs once for all of them, or once for each.")
    entries: list[tuple[str, Result | BisectError, Path | None]] = []
    for index, model in enumerate(models):
        own_inputs = inputs[index : index + 1] if len(inputs) > 1 else inputs
        # A bare file name is looked for beside each model first.
        own_inputs = [
            model.parent / path if (model.parent / path).exists() and not path.exists() else path
            for path in own_inputs
        ]
        is_ambiguous = sum(other.stem == model.stem for other in models) > 1
        folder = top / (
            f"{index + 1}-{model.resolve().parent.name}-{model.stem}" if is_ambiguous else model.stem
        )
        try:
            result = _check(model, own_inputs, folder, options)
            entries.append((str(model), result, folder))
        except BisectError as error:
            entries.append((str(model), error, None))
            if isinstance(error.__context__, KeyboardInterrupt):
                break
    outcomes = [outcome for _, outcome, _ in entries]
    if as_json:
        records = [
            json.loads(result_json(o)) if isinstance(o, Result) else {"error": str(o)} for o in outcomes
        ]
        print(
            json.dumps(
                [{"model": label, **record} for (label, _, _), record in zip(entries, records, strict=True)],
                indent=2,
            )
        )
    else:
        print(render_checklist(entries))
    statuses = {
        _STATUS.get(o.verdict, 1) if isinstance(o, Result) else 2 if isinstance(o, InputError) else 3
        for o in outcomes
    }
    return min(statuses - {0}, default=0)
