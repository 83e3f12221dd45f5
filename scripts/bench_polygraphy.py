"""Time bisect-trt against Polygraphy, one cold process at a time, and print Markdown tables.

    python scripts/bench_polygraphy.py --one-job --budget 550
    python scripts/bench_polygraphy.py --only ours 'exact_*' t5

The cases are the faulty exact_* fixtures and, where scripts/models.py has cached them, t5 in fp16,
bart-mean in bf16 and the healthy minilm in fp16. Polygraphy needs onnx-graphsurgeon.

`polygraphy debug reduce` gets static shapes, folded shape operations, every reference tensor and
scripts/polygraphy_check.py, all made ready before its clock starts. The linear mode is left out where
bisect gets as small as bisect-trt.

The floor is one cold process that builds and runs the whole cast graph once. Each time is stored as it is
measured, by GPU and runtime, with the floor of that run. A later run measures bisect-trt again, and
Polygraphy from where this one ended.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from importlib.util import find_spec
from math import inf
from pathlib import Path

import numpy as np
import onnx
from bench_tables import MODES, STORE, Measured, Record, is_as_small, report
from models import INPUTS_FILE, MODEL_FILE, cache_folder
from polygraphy_check import (
    CAST_FILE,
    FAULT_STATUS,
    TASK_FILE,
    TENSORS_FILE,
    Task,
    cast,
    error_signature,
    serialized,
)
from timed_command import engine_seconds

from bisect_trt.backends.protocol import Failure
from bisect_trt.backends.tensorrt import supports_weak_typing
from bisect_trt.case.case import Case as Prepared
from bisect_trt.case.case import Target
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.export import to_model, value_info
from bisect_trt.graph.formats import FP32
from bisect_trt.graph.load import load_model
from bisect_trt.graph.ops import MEASURES
from bisect_trt.settings import Runtime, Settings
from bisect_trt.tensors.feeds import load_feeds
from bisect_trt.tensors.write import inputs_json

ROOT = Path(__file__).resolve().parents[1]
CHECK = (sys.executable, ROOT / "scripts" / "polygraphy_check.py")
SPANS_FILE = "spans.txt"
OURS = (sys.executable, ROOT / "scripts" / "timed_command.py", SPANS_FILE)
# Its own command, but blind to torch, which it would spend seconds importing wherever that is installed.
POLYGRAPHY = (
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; from polygraphy.tools import main; sys.exit(main())",
)
FAULTY_MODELS, HEALTHY_MODELS = {"t5": "fp16", "bart-mean": "bf16"}, {"minilm": "fp16"}
# Well above what rounding does to these models' tensors, and well below what their faults do.
MODEL_TOLERANCE = 0.1
# Some faults do not show in every process.
CONFIRMATIONS = 3
SETTLE_SECONDS = 0.7
FP32_FILE, FEEDS_FILE, CANDIDATE_FILE, REDUCED_FILE = "fp32.onnx", "in.json", "candidate.onnx", "reduced.onnx"


@dataclass(frozen=True)
class Case:
    name: str
    model: Path
    inputs: Path
    precision: str
    is_exact: bool = False
    is_healthy: bool = False


@dataclass(frozen=True)
class Process:
    seconds: float
    # None if it was stopped.
    status: int | None
    stdout: str
    stderr: str
    folder: Path


class OutOfTime(Exception):
    """The time budget is spent."""


class Unmeasured(Exception):
    """A process gave nothing to record."""

    def __init__(self, process: Process) -> None:
        ending = "stopped" if process.status is None else f"exit status {process.status}"
        super().__init__(f"{ending}\n{process.stdout[-1000:]}{process.stderr[-1000:]}")


def all_cases() -> list[Case]:
    cases = []
    for path in sorted(ROOT.glob("fixtures/cases/exact_*/case.json")):
        facts, folder = json.loads(path.read_bytes()), path.parent
        if facts["tensorrt"] not in (None, "healthy"):
            files = folder / "graph.onnx", folder / "inputs.json"
            cases.append(Case(folder.name, *files, facts["precision"], is_exact=True))
    for name, precision in (FAULTY_MODELS | HEALTHY_MODELS).items():
        files = (cache_folder().resolve() / name / file for file in (MODEL_FILE, INPUTS_FILE))
        cases.append(Case(name, *files, precision, is_healthy=name in HEALTHY_MODELS))
    return cases


@cache
def prepare(case: Case, scratch: Path, backend: str) -> tuple[Path, Task]:
    """Writes all that Polygraphy and its check script read."""
    model = load_model(case.model)
    feeds = load_feeds(case.inputs, model.specs)[0]
    subject = Prepared.of(model.fitted(feeds), feeds, Target(FP32, Settings()))
    graph = subject.graph
    if any(node.op in MEASURES for node in graph.nodes):
        # As Polygraphy advises, since it cannot cut through the computation of a shape.
        subject = subject.cut(ancestors(graph, graph.outputs, subject.static), graph.outputs) or subject
        graph = subject.graph
    folder = Path(tempfile.mkdtemp(dir=scratch))
    proto = to_model(graph)
    inner = (name for name in graph.tensors if name not in graph.outputs)
    proto.graph.value_info.extend(value_info(name, graph.types[name]) for name in inner)
    onnx.save(proto, folder / FP32_FILE)
    (folder / CAST_FILE).write_bytes(serialized(cast(graph, case.precision)))
    (folder / FEEDS_FILE).write_bytes(inputs_json(subject.feeds))
    np.savez(folder / TENSORS_FILE, **subject.reference.fetch([*graph.inputs, *graph.tensors]))
    return folder, Task(backend, case.precision, 0 if case.is_exact else MODEL_TOLERANCE, list(graph.inputs))


class Bench:
    def __init__(self, options: argparse.Namespace, cases: list[Case], scratch: Path) -> None:
        self.options, self.cases, self.scratch = options, cases, scratch
        self.deadline = time.monotonic() + options.budget
        self.runtime = Runtime(**self.answer([*CHECK, "runtime", options.backend])[1])
        self.machine = f"{self.runtime.gpu or 'no GPU'}, {self.runtime.name} {self.runtime.version}".strip()
        self.machine += f", {os.cpu_count()} cores"
        self.machines = json.loads(options.store.read_bytes()) if options.store.exists() else {}
        self.stored: dict[str, Measured] = self.machines.setdefault(self.machine, {})
        self.floors: dict[Case, Record] = {}
        self.is_complete = True

    def measure_all(self) -> None:
        """The cheapest first, so that a short budget yields the most."""
        options = self.options
        if options.only != "polygraphy":
            for case in self.cases:
                self.take(case, "ours")
                if options.one_job and case.is_exact:
                    self.take(case, "one job")
        if options.only == "ours":
            return
        for case, mode in self.quickest_stored()[: options.repeats]:
            self.take(case, mode, f"{mode} again")
        for kind in ("run", *(mode for mode in MODES if mode in options.modes)):
            for case in self.cases:
                if self.lacks(case, kind):
                    self.take(case, kind)
        self.time_left()

    def take(self, case: Case, kind: str, label: str | None = None) -> None:
        """Machines with the same GPU differ in speed, and the floor tells how fast this one is."""
        if case not in self.floors:
            self.floors[case] = self.measure(case, "floor")
            self.store(case, "floor", self.floors[case])
        if (floor := self.floors[case]) and (record := self.measure(case, kind)):
            self.store(case, label or kind, record | {"floor": floor["seconds"]})

    def quickest_stored(self) -> list[tuple[Case, str]]:
        seconds = {
            (case, mode): record["seconds"]
            for case in self.cases
            for mode, record in self.stored.get(case.name, {}).items()
            if mode in MODES and not record["stopped"]
        }
        return sorted(seconds, key=seconds.__getitem__)

    def lacks(self, case: Case, kind: str) -> bool:
        stored = self.stored.get(case.name, {})
        if record := stored.get(kind):
            was_cut_short = record.get("stopped") and record["seconds"] < self.options.limit
            if not was_cut_short:
                return False
        if kind == "run":
            return case.is_healthy and self.runtime.is_tensorrt
        if kind == "linear" and is_as_small(stored.get("bisect"), stored.get("ours")):
            return False
        return not case.is_healthy

    def store(self, case: Case, kind: str, record: Record) -> None:
        stored, path = self.stored.setdefault(case.name, {}), self.options.store
        if not record or (
            record.get("stopped") and record["seconds"] < stored.get(kind, {}).get("seconds", 0)
        ):
            return
        stored[kind] = record
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(self.machines, indent=1, sort_keys=True) + "\n")
        draft.replace(path)

    def measure(self, case: Case, kind: str) -> Record:
        """Empty where it went wrong, so that one case does not cost the rest."""
        self.time_left()
        measurements = {
            "ours": lambda: self.run_ours(case),
            "one job": lambda: self.run_ours(case, "--jobs=1"),
            "floor": lambda: self.run_floor(case),
            "run": lambda: self.run_marked(case),
        }
        try:
            record = measurements.get(kind, lambda: self.reduce(case, kind))()
        except Unmeasured as error:
            # The end of the budget is no error.
            self.time_left()
            print(f"{case.name}, {kind}: not measured: {error}", file=sys.stderr)
            self.is_complete = False
            return {}
        print(f"{case.name}, {kind}: {record['seconds']:.1f} s", file=sys.stderr)
        return record

    def run_ours(self, case: Case, *flags: str) -> Record:
        command = [*OURS, case.model, f"--{case.precision}", "--json", *flags]
        command += ["--inputs", case.inputs, "--out=result", f"--backend={self.options.backend}"]
        # The check script builds the cast graph, so both sides have to.
        command += ["--strongly-typed"] * supports_weak_typing(self.runtime)
        process = self.execute(command)
        if process.status not in (0, 1) or not process.stdout:
            raise Unmeasured(process)
        result = json.loads(process.stdout)
        verified = [finding for finding in result["findings"] if finding["verified"]]
        return {
            "seconds": process.seconds,
            "verdict": result["verdict"],
            "nodes": len(verified[0]["nodes"]) if verified else 0,
            "probes": result["probes"],
            "engine_seconds": round(engine_seconds(process.folder / SPANS_FILE), 2),
            "steps": result["seconds"],
        }

    def run_floor(self, case: Case) -> Record:
        folder = self.folder_for(case)
        process, answer = self.answer([*CHECK, "floor", folder])
        failure = answer["failure"] and Failure(**answer["failure"])
        error = failure and error_signature(failure, (folder / CAST_FILE).read_bytes())
        return {"seconds": process.seconds, "error": error, "shows_fault": bool(error or answer["wrong"])}

    def run_marked(self, case: Case) -> Record:
        folder = self.folder_for(case)
        arguments = ["run", folder / CAST_FILE, "--trt", "--onnxrt", "--strongly-typed"]
        arguments += ["--trt-outputs", "mark", "all", "--onnx-outputs", "mark", "all"]
        # It is slower over a tensor that fails.
        arguments += [f"--atol={MODEL_TOLERANCE}", f"--rtol={MODEL_TOLERANCE}"]
        process = self.polygraphy(folder, arguments)
        if "Accuracy Summary" not in process.stdout:
            raise Unmeasured(process)
        return {"seconds": process.seconds}

    def reduce(self, case: Case, mode: str) -> Record:
        folder = self.folder_for(case)
        arguments = ["debug", "reduce", folder / FP32_FILE, f"--mode={mode}", "--no-shape-inference"]
        arguments += [f"--output={REDUCED_FILE}", f"--intermediate-artifact={CANDIDATE_FILE}"]
        check = [*CHECK, "check", folder]
        process = self.polygraphy(
            folder, arguments, [f"--fail-code={FAULT_STATUS}", "--check", *check, CANDIDATE_FILE]
        )
        probes, reduced = process.stdout.count("Running check command"), process.folder / REDUCED_FILE
        if not probes:
            raise Unmeasured(process)
        nodes, same_fault = None, False
        if process.status == 0:
            nodes = [node.name for node in onnx.load(reduced).graph.node if node.op_type != "Constant"]
            # Past the budget if need be, or the whole reduction would be lost.
            checks = (self.execute([*check, reduced], self.options.limit) for _ in range(CONFIRMATIONS))
            same_fault = any(confirmation.status == FAULT_STATUS for confirmation in checks)
        elif process.status is not None:
            print(f"{case.name}, {mode}: Polygraphy gave up: {Unmeasured(process)}", file=sys.stderr)
        return {
            "seconds": process.seconds,
            "stopped": process.status is None,
            "probes": probes,
            "nodes": nodes,
            "same_fault": same_fault,
        }

    def folder_for(self, case: Case) -> Path:
        folder, task = prepare(case, self.scratch, self.options.backend)
        error = self.stored.get(case.name, {}).get("floor", {}).get("error")
        (folder / TASK_FILE).write_text(json.dumps(asdict(replace(task, error=error))))
        return folder

    def polygraphy(self, folder: Path, arguments: Sequence[object], last: Sequence[object] = ()) -> Process:
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(self.runtime.name == "tensorrt-rtx"))
        return self.execute([*POLYGRAPHY, *arguments, "--load-inputs", folder / FEEDS_FILE, *last])

    def answer(self, command: Sequence[object]) -> tuple[Process, Record]:
        process = self.execute(command)
        if process.status != 0:
            raise Unmeasured(process)
        return process, json.loads(process.stdout.splitlines()[-1])

    def time_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left

    def execute(self, command: Sequence[object], limit: float | None = None) -> Process:
        """Runs in a new folder, so that nothing is resumed, and leaves no process behind."""
        limit = limit or min(self.options.limit, self.time_left())
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        # Each process starts elsewhere, and still has to find a backend that is named from here.
        paths = [ROOT, *map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path.resolve()) for path in paths),
            "PYTHONUNBUFFERED": "1",
            # The driver keeps compiled kernels on disk, which would favour whichever tool runs second.
            "CUDA_CACHE_PATH": str(folder / "cuda-cache"),
        }
        # Files and not pipes, which a worker that outlives its parent would hold open.
        logs = folder / "stdout", folder / "stderr"
        with logs[0].open("w") as stdout, logs[1].open("w") as stderr:
            started = time.perf_counter()
            child = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=environment,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        alarm = threading.Timer(limit, child.kill)
        alarm.start()
        try:
            status = child.wait()
            seconds = time.perf_counter() - started
        finally:
            alarm.cancel()
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
                # The next process must not wait for the driver to clear away this one's workers.
                time.sleep(SETTLE_SECONDS)
        texts = [log.read_text(errors="replace") for log in logs]
        return Process(round(seconds, 2), None if seconds >= limit else status, *texts, folder)


def parse_options() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="CASE", help="Names or globs, in the order to run. Default: all.")
    add("--modes", default=",".join(MODES), help="Polygraphy's, with commas. Default: %(default)s.")
    add("--only", choices=("ours", "polygraphy"), help="Run one side. Stored times are still shown.")
    add("--one-job", action="store_true", help="Also run the exact cases with --jobs 1.")
    add("--repeats", type=int, default=2, metavar="N", help="Stored times to measure again. Default: 2.")
    add("--limit", type=float, default=240, metavar="SECONDS", help="For one process. Default: 240.")
    add("--budget", type=float, default=inf, metavar="SECONDS", help="For the whole benchmark.")
    add("--store", type=Path, default=STORE, metavar="FILE")
    add("--backend", default="auto", help="auto, tensorrt, tensorrt-rtx or module:Class.")
    options, known = parser.parse_args(), all_cases()
    options.modes = options.modes.split(",")
    if not set(options.modes) <= set(MODES):
        parser.error(f"Choose --modes from: {', '.join(MODES)}.")
    if min(options.limit, options.budget) <= 0 or options.repeats < 0:
        parser.error("--limit and --budget must be positive, and --repeats 0 or more.")
    if options.only != "ours" and not (find_spec("polygraphy") and find_spec("onnx_graphsurgeon")):
        parser.error("Polygraphy's side needs: pip install polygraphy onnx-graphsurgeon")
    chosen: list[Case] = []
    for pattern in options.names or ["*"]:
        if not (matches := [case for case in known if fnmatchcase(case.name, pattern)]):
            parser.error(f"No case matches {pattern!r}. There are: {', '.join(case.name for case in known)}.")
        chosen += (case for case in matches if case not in chosen)
    for case in chosen:
        if not case.model.exists():
            print(
                f"{case.name} is left out. To get it: python scripts/models.py {case.name}", file=sys.stderr
            )
    return options, [case for case in chosen if case.model.exists()]


def main() -> int:
    options, cases = parse_options()
    with tempfile.TemporaryDirectory(prefix="bench-polygraphy-", ignore_cleanup_errors=True) as scratch:
        try:
            bench = Bench(options, cases, Path(scratch))
        except Unmeasured as error:
            sys.exit(f"The backend does not start: {error}")
        try:
            bench.measure_all()
        except (OutOfTime, KeyboardInterrupt):
            print("Stopped early. The same command goes on from here.", file=sys.stderr)
        finally:
            print(report(bench.machine, bench.stored), end="")
    return int(not bench.is_complete)


if __name__ == "__main__":
    sys.exit(main())
