"""Writes what upstream gets for one finding: the reproducer's files, and a zip of just those."""

import shutil
import zipfile
from pathlib import Path

import numpy as np

from bisect_trt.report import layout
from bisect_trt.report.bindings import bound_inputs
from bisect_trt.report.commands import trtexec_checks
from bisect_trt.report.compiled_files import finding_files
from bisect_trt.report.issue import issue_text
from bisect_trt.report.model_file import write_model
from bisect_trt.report.script import repro_script
from bisect_trt.result import Finding, Reproducer, Result
from bisect_trt.tensors.dtypes import is_text
from bisect_trt.tensors.write import inputs_json, outputs_json


def is_to_file(finding: Finding) -> bool:
    """A documented limit is no bug, so it gets no issue.md and no zip."""
    return finding.cause != "unsupported"


def write_bundle(result: Result, finding: Finding, folder: Path, zipped: bool) -> None:
    reproducer = finding.reproducer
    if reproducer is None:
        return
    values = {
        layout.INPUTS_FILE: inputs_json(reproducer.inputs),
        layout.EXPECTED_FILE: outputs_json(reproducer.expected, "onnxruntime-fp32"),
    }
    # A torch module's script holds all that upstream needs. The rest is there for Result.load.
    is_compiled = result.settings.compilation is not None
    files = (finding_files if is_compiled else _files)(result, finding, reproducer, zipped)
    folder.mkdir(parents=True, exist_ok=True)
    model_files = write_model(reproducer.model, folder / layout.MODEL_FILE)
    for name, data in (values | files).items():
        (folder / name).write_bytes(data)
    if zipped and is_to_file(finding):
        beside = [] if is_compiled else [*model_files, *(folder / name for name in values)]
        _write_zip(folder / layout.ZIP_FILE, [*beside, *(folder / name for name in files)])


def _files(result: Result, finding: Finding, reproducer: Reproducer, zipped: bool) -> dict[str, bytes]:
    inputs = bound_inputs(reproducer)
    files = {
        layout.SCRIPT_FILE: repro_script(result, finding.verdict, reproducer).encode(),
    }
    if reproducer.tactics:
        files[layout.TACTICS_FILE] = reproducer.tactics
    if is_to_file(finding):
        issue = issue_text(result, finding, reproducer, zipped)
        files[layout.ISSUE_FILE] = issue.encode(errors="backslashreplace")
    for position, array in enumerate(inputs.values()):
        # The bytes of an array of strings are addresses.
        files[layout.raw_file("input", position)] = b"" if is_text(array.dtype) else array.tobytes()
    if trtexec_checks(result, reproducer):
        for position, array in enumerate(reproducer.expected.values()):
            files[layout.raw_file("expected", position)] = array.astype(np.float32).tobytes()
    return files


def _write_zip(path: Path, members: list[Path]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for member in members:
            # A bare ZipInfo carries no time, owner or folder of this machine.
            entry = zipfile.ZipInfo(member.name)
            entry.compress_type, entry.file_size = zipfile.ZIP_DEFLATED, member.stat().st_size
            entry.external_attr = 0o100644 << 16
            with member.open("rb") as source, archive.open(entry, "w") as target:
                shutil.copyfileobj(source, target)
