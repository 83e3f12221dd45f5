"""A result's plain data: result.json, and tensors.json for what would make it long."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bisect_trt.errors import BisectError, InputError
from bisect_trt.report.plain import to_plain
from bisect_trt.result import FORMAT_VERSION, Result
from bisect_trt.tensors.dtypes import is_text
from bisect_trt.tensors.spec import Array

Record = dict[str, Any]

_BINARY_FIELDS = ("model", "inputs", "tensors", "tactics")


def result_json(result: Result) -> str:
    return _indented(_public_record(result))


def outcomes_json(entries: Sequence[tuple[str, Result | BisectError, Path | None]]) -> str:
    """For each of several models, its result.json with its path and folder, or else its error."""
    return _indented(
        [
            {"model": label, "folder": str(folder), **_public_record(outcome)}
            if isinstance(outcome, Result)
            else {"model": label, "error": str(outcome)}
            for label, outcome, folder in entries
        ]
    )


def _indented(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def _public_record(result: Result) -> Record:
    head = {"format_version": FORMAT_VERSION, "verdict": result.verdict, "backend": result.backend}
    record = {**head, "keep_fp32": result.keep_fp32, **_record(result)}
    for mismatch in _mismatches(record):
        del mismatch["wrong_map"]
    return record


def tensors_json(result: Result) -> str:
    wrong_maps = [mismatch["wrong_map"] for mismatch in _mismatches(_record(result))]
    details = {"tensors": to_plain(result.tensors), "wrong_maps": wrong_maps}
    return json.dumps(details, separators=(",", ":"), allow_nan=False) + "\n"


def read_record(data: bytes) -> Record:
    record: Record = json.loads(data)
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"its format is version {record['format_version']}, and this bisect-trt reads up to "
            f"{FORMAT_VERSION}; upgrade bisect-trt"
        )
    return record


def add_tensors(record: Record, data: bytes) -> None:
    """Put the contents of tensors.json back."""
    details = json.loads(data)
    record["tensors"] = details["tensors"]
    for mismatch, wrong_map in zip(_mismatches(record), details["wrong_maps"], strict=True):
        mismatch["wrong_map"] = wrong_map


def _record(result: Result) -> Record:
    record: Record = to_plain(result, omit=(*_BINARY_FIELDS, "paths_read"))
    for finding, plain in zip(result.findings, record["findings"], strict=True):
        if reproducer := finding.reproducer:
            # Polygraphy's files hold bf16 as fp32, so the types are kept here.
            for field, tensors in ("inputs", reproducer.inputs), ("expected", reproducer.expected):
                plain["reproducer"][field] = {name: _type_name(array) for name, array in tensors.items()}
    return record


def _type_name(array: Array) -> str:
    return "object" if is_text(array.dtype) else array.dtype.name


def _mismatches(record: Record) -> Iterator[Record]:
    for finding in record["findings"]:
        for holder in finding, finding["reproducer"]:
            if holder and holder["mismatch"]:
                yield holder["mismatch"]
