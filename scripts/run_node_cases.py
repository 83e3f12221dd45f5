"""Runs the onnx package's node test cases through the emulator, and builds each with TensorRT for RTX.

Needs no GPU. Exits with status 1 if any case shows a fault of bisect-trt's own.
"""

import argparse
import dbm
import hashlib
import os
import re
import threading
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import bisect_trt
from bisect_trt.backends.pool import Pool
from bisect_trt.backends.protocol import Failure, Job, Run
from bisect_trt.backends.tensorrt.build import build_error
from bisect_trt.case.case import Case
from bisect_trt.case.prepare import prepare
from bisect_trt.graph.export import to_model
from bisect_trt.graph.model import LOW_TYPES
from bisect_trt.graph.ops import is_random
from bisect_trt.options import Options
from bisect_trt.settings import Precision, Runtime

PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "bf16")
BUILD_SECONDS = 60
LOWEST = np.finfo(np.float32).min
# What happened, and the detail that groups it with others. A fault of ours starts with FAULT.
Outcome = tuple[str, str]


class BuildOnly:
    def start(self) -> Runtime:
        return Runtime("tensorrt-rtx")

    def run(self, job: Job) -> Run:
        error = build_error(job.model, job.folder, job.feeds, job.settings)
        return Run(failure=None if error is None else Failure("build_failure", error))


class Builder:
    """Builds in a process that is replaced when it crashes or hangs. Equal graphs are built once."""

    def __init__(self, cache: Path | None) -> None:
        self._pool = Pool(runner := BuildOnly(), cloudpickle.dumps(runner), 1)
        self._errors: Any = dbm.open(str(cache), "c") if cache else {}  # noqa: SIM115

    def error(self, subject: Case) -> str:
        build = subject.build
        job = Job(to_model(build.graph).SerializeToString(), ".", build.feeds, build.settings)
        key = hashlib.sha256(job.model + repr(job.feeds.keys()).encode()).hexdigest()
        if key not in self._errors:
            try:
                failure = self._pool.run(job, BUILD_SECONDS, threading.Event(), fresh=False).failure
                self._errors[key] = (f"{failure.verdict}: {failure.message}" if failure else "").encode()
            except bisect_trt.BisectError as error:
                return str(error)
        return bytes(self._errors[key]).decode()


def as_array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def reference_gap(case: Any, subject: Case) -> str:
    """How the reference differs from the outputs that the case expects, if it does."""
    ends = (*case.model.graph.input, *case.model.graph.output)
    # The reference computes a 16-bit case in fp32, and the case's own outputs are rounded.
    is_low = any(info.type.tensor_type.elem_type in LOW_TYPES for info in ends)
    for info, value in zip(case.model.graph.output, case.data_sets[0][1], strict=True):
        expected, actual = np.asarray(as_array(value)), subject.expected[info.name]
        if expected.shape != actual.shape:
            return f"shape {actual.shape}, not {expected.shape}"
        # A mask may be written as -inf or as the lowest finite value.
        actual, expected = (np.maximum(x.astype(float), LOWEST) for x in (actual, expected))
        scale = np.abs(expected[np.abs(expected) < 1e30]).max(initial=1)
        atol = (2**-7 if is_low else 1e-5) * scale
        if not np.allclose(actual, expected, case.rtol, atol, equal_nan=True):
            return f"other values in {info.name!r}"
    return ""


def outcomes(case: Any, builder: Builder | None) -> Iterator[tuple[str, Outcome]]:
    names = (info.name for info in case.model.graph.input)
    feeds = dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))
    builds_in_fp32 = False
    for precision in PRECISIONS:
        try:
            result = bisect_trt.bisect(case.model, feeds, precision, "emulator", progress=False)
            yield precision, ("ran", result.verdict)
            options = Options(precision)
            workload = prepare(case.model, feeds, options)
            subject = workload.case(workload.samples[0], precision).as_given
            onnx.checker.check_model(to_model(subject.build.graph), full_check=True)
            if not any(is_random(n, subject.graph) for n in subject.graph.nodes):
                gap = reference_gap(case, subject)
                yield precision, ("FAULT: reference differs", gap) if gap else ("reference agrees", "")
        except bisect_trt.BisectError as error:
            yield precision, ("skipped", str(error))
            continue
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            yield precision, (f"FAULT: {type(error).__name__} in {place.name}", str(error))
            continue
        if builder and (precision == "fp32" or builds_in_fp32):
            reason = builder.error(subject)
            builds_in_fp32 |= not reason
            refusal = "built only in fp32" if builds_in_fp32 else "not built"
            yield precision, (refusal, reason) if reason else ("built", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases' names")
    parser.add_argument("--no-build", action="store_true", help="leave TensorRT for RTX out")
    parser.add_argument("--cache", type=Path, help="a file that keeps the builds' results between runs")
    parser.add_argument("--log", type=Path, help="a file that gets a line for each outcome")
    arguments = parser.parse_args()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in collect_testcases() if re.search(arguments.pattern, case.name)]
    builder = None if arguments.no_build else Builder(arguments.cache)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    groups: dict[Outcome, list[str]] = defaultdict(list)
    with (arguments.log or Path(os.devnull)).open("w", buffering=1) as log:
        for case in cases:
            for precision, (outcome, detail) in outcomes(case, builder):
                detail = " ".join(detail.split())
                print(case.name, precision, outcome, detail, sep="\t", file=log)
                counts[f"ran: {detail}" if outcome == "ran" else outcome][precision] += 1
                if detail and outcome not in ("ran", "not built"):
                    kind = re.sub(r"'[^']*'|\d+", "_", detail)[:200]
                    groups[outcome, kind].append(f"{case.name} ({precision})")
    for (outcome, kind), names in sorted(groups.items()):
        print(f"{outcome}: {kind}\n    {len(names)}: {', '.join(names[:4])}")
    print(f"\n{len(cases)} cases of onnx {onnx.__version__}\n{'':40}", *(f"{p:>6}" for p in PRECISIONS))
    for outcome, count in sorted(counts.items()):
        print(f"{outcome:40}", *(f"{count[precision]:6}" for precision in PRECISIONS))
    return int(any(outcome.startswith("FAULT") for outcome in counts))


if __name__ == "__main__":
    raise SystemExit(main())
