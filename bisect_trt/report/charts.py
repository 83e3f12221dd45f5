"""What the page's script needs to draw its charts, graphs and table of tensors."""

from bisect_trt.report.drawing import draw
from bisect_trt.report.limits import format_used, is_bound_by_format
from bisect_trt.report.summary import shown_mismatch
from bisect_trt.result import Mismatch, Result
from bisect_trt.text import brackets, printable


def chart_data(result: Result) -> dict[str, object]:
    held = format_used(result)
    return {
        "precision": result.precision,
        "limits": {"largest": held.largest, "smallest": held.smallest},
        "builds": _builds(result),
        "tensors": _tensor_columns(result),
        "graphs": [draw(finding) for finding in result.findings],
        "maps": [_wrong_map(shown_mismatch(finding)) for finding in result.findings],
    }


def _builds(result: Result) -> dict[str, str]:
    """What each column of errors was measured on."""
    return {
        "emulator": "Emulator (rounding alone)",
        "engine": "Engine (saved tensors)" if result.backend == "observed" else "Engine with tensors marked",
        "unmarked": "Engine as you build it",
    }


def _tensor_columns(result: Result) -> dict[str, list[object]]:
    """By column, so that keys are not repeated for each of thousands of tensors."""
    rows, findings = result.tensors, result.findings
    roles = {finding.symptom: "symptom" for finding in findings}
    roles |= {node: "repeat" for finding in findings for node in finding.repeats}
    roles |= {finding.node: "blamed" for finding in findings}
    emulated = result.backend == "emulator"
    built = result.backend not in ("emulator", "observed")
    unmarked = {output.name: output.error for output in result.outputs if built}
    return {
        "name": [printable(row.name) for row in rows],
        "node": [printable(row.node) for row in rows],
        "op": [printable(row.op_type) for row in rows],
        "dtype": [row.dtype for row in rows],
        "shape": [brackets(row.shape) for row in rows],
        "min": [_rounded(row.min_abs) for row in rows],
        "max": [_rounded(row.max_abs) for row in rows],
        "emulator": [_rounded(row.emulator_error) for row in rows],
        "engine": [None if emulated else _rounded(row.engine_error) for row in rows],
        "unmarked": [_rounded(unmarked.get(row.name)) for row in rows],
        "replay": [_rounded(row.replay_excess) for row in rows],
        "role": [roles.get(row.node, "") if row.node else "" for row in rows],
        "bound": [int(is_bound_by_format(result, row)) for row in rows],
    }


def _wrong_map(mismatch: Mismatch | None) -> dict[str, object] | None:
    if not mismatch or not mismatch.wrong_map:
        return None
    return {"shape": mismatch.shape, "cells": [list(map(_rounded, row)) for row in mismatch.wrong_map]}


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")
