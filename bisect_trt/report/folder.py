"""Saves a result as a folder, and loads it again."""

import errno
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bisect_trt.errors import InputError, MachineError
from bisect_trt.report import layout
from bisect_trt.report.bundle import write_bundle
from bisect_trt.report.compiled_files import fixed_script
from bisect_trt.report.model_file import read_model, write_model
from bisect_trt.report.plain import from_plain
from bisect_trt.report.record import add_tensors, read_record, result_json, tensors_json
from bisect_trt.report.replace import own_files, refuse_losing, replacing_result
from bisect_trt.report.set_aside import set_aside, source_record
from bisect_trt.result import Result
from bisect_trt.tensors.feeds import load_observed
from bisect_trt.tensors.refusal import located, refused_as
from bisect_trt.tensors.spec import Tensors

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def finding_folder(result: Result, index: int) -> Path:
    """Where that finding's minimal.onnx lies, relative to the result's folder."""
    private = result.findings[index].reproducer is not None and not has_zip(result, index)
    return layout.subfolder(index, private)


def has_zip(result: Result, index: int) -> bool:
    reproducer = result.findings[index].reproducer
    return reproducer is not None and (reproducer.synthetic or result.include_data)


def check_folder(folder: Path, inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Raise now what saving would raise after the run. `inputs` are the paths that the run reads."""
    with _writing_to(folder):
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise InputError(f"{str(nearest)!r} is not a folder; choose another output folder")
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as trial:
            trial.write(b"\0")
        refuse_losing(own_files(folder) if nearest == folder else [], inputs)


def save_result(result: Result, folder: Path) -> Path:
    with _writing_to(folder), replacing_result(folder) as staging:
        refuse_losing(own_files(folder), result.paths_read)
        _write_result(result, staging)
    return folder


def save_run(
    result: Result, folder: Path, model: Path, inputs: Collection[Path], keep_other: bool
) -> Path | None:
    """Saves the result of the file `model`. Returns where another model's went, if one had to be kept."""
    with _writing_to(folder), replacing_result(folder) as staging:
        _write_result(result, staging)
        (staging / layout.SOURCE_FILE).write_bytes(source_record(model, folder))
        return set_aside(folder, model, inputs) if keep_other else None


def _write_result(result: Result, staging: Path) -> None:
    from bisect_trt.report.html import render_report  # Here, since the report asks where the files are.

    texts = {
        layout.RESULT_FILE: result_json(result),
        layout.TENSORS_FILE: tensors_json(result),
        layout.REPORT_FILE: render_report(result),
    }
    if script := fixed_script(result):
        texts[layout.FIXED_SCRIPT] = script
    for name, text in texts.items():
        (staging / name).write_bytes(text.encode(errors="backslashreplace"))
    for index, finding in enumerate(result.findings):
        write_bundle(result, finding, staging / finding_folder(result, index), has_zip(result, index))
    if result.cure:
        write_model(result.cure.model, staging / layout.FIXED_FILE)


def save_checklist(text: str, folder: Path) -> None:
    with _writing_to(folder), replacing_result(folder) as staging:
        (staging / layout.CHECKLIST_FILE).write_bytes(text.encode())


def load_result(folder: Path) -> Result:
    with _reading(folder / layout.RESULT_FILE) as path:
        record = read_record(path.read_bytes())
        for finding in record["findings"]:
            # Version 0.1 looked into one sample only.
            finding.setdefault("sample", record["sample"])
        reproducers = [finding["reproducer"] for finding in record["findings"]]
        places = {
            folder / layout.subfolder(index, not (plain["synthetic"] or record["include_data"])): plain
            for index, plain in enumerate(reproducers)
            if plain
        }
    with _reading(folder / layout.TENSORS_FILE) as path:
        add_tensors(record, path.read_bytes())
    for place, plain in places.items():
        with _reading(place / layout.MODEL_FILE) as path:
            plain["model"] = read_model(path)
        with _reading(place / layout.TACTICS_FILE) as path:
            plain["tactics"] = path.read_bytes() if path.exists() else None
        for field, name in ("inputs", layout.INPUTS_FILE), ("expected", layout.EXPECTED_FILE):
            plain[field] = _read_tensors(place / name, plain.get(field))
    if record.get("cure"):
        with _reading(folder / layout.FIXED_FILE) as path:
            record["cure"]["model"] = read_model(path)
    with _reading(folder / layout.RESULT_FILE):
        result: Result = from_plain(Result, record)
    return result


def _read_tensors(path: Path, types: dict[str, str] | None) -> Tensors:
    if not types:
        return {}
    tensors = load_observed(path)[0]
    with _reading(path):
        return {name: tensors[name].astype(dtype, copy=False) for name, dtype in types.items()}


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    with located(str(path)), refused_as("cannot be read as part of a saved result"):
        yield path


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = MachineError if error.errno in _DISK_FAULTS else InputError
        raise kind(f"cannot write to {str(folder)!r}: {error.strerror or error}") from error
