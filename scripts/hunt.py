"""Hunt for faults in random graphs, check our verdicts against exact arithmetic, and reduce the faults.

    python scripts/hunt.py OUT --seeds 0 1000 --seconds 400 --reduce-seconds 0
    python scripts/hunt.py OUT --seeds 0 1000 --seconds 0 --reduce-seconds 400

The graphs compute on small integers, so onnxruntime's result is the only right one, in every precision.
OUT gets graphs.jsonl, reductions.jsonl and a result folder for each fault. Another run skips what is in them.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import bisect_trt
from bisect_trt.backends.choose import start_workers
from bisect_trt.backends.engine import Build, Engine
from bisect_trt.backends.protocol import Run
from bisect_trt.case.prepare import prepare
from bisect_trt.graph.formats import BF16, FP16
from bisect_trt.locate.screen import observe_samples
from bisect_trt.locate.suspects import locate
from bisect_trt.options import Options
from bisect_trt.settings import Precision
from bisect_trt.state import RunState
from bisect_trt.tensors.resize import resized
from bisect_trt.tensors.spec import Tensors
from tests.random_graphs import random_graph

Record = dict[str, Any]

# An error of this many unit roundoffs of a tensor's largest element could be rounding in any other graph.
ROUNDOFFS = 4
# A reduction keeps few workers busy, so several run at once.
JOBS_PER_REDUCTION = 4
BATCHES = (1, 4, 8)


@dataclass(frozen=True)
class Case:
    seed: int
    nodes: int
    precision: Precision
    batched: bool = False

    @staticmethod
    def of(record: Record) -> "Case":
        return Case(record["seed"], record["nodes"], record["precision"], record.get("batched", False))


class Witness:
    """Stands in for the engine, and keeps the runs that our verdict rests on."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.runs: list[tuple[Build, Run]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run(self, build: Build, *, inspect: bool = False, **options: Any) -> Run:
        if inspect:  # The layers do not change the verdict, and would take another build.
            return Run()
        run = self._engine.run(build, **options)
        self.runs.append((build, run))
        return run


def true_values(model: onnx.ModelProto, feeds: Tensors) -> Tensors:
    """Every tensor, from onnxruntime alone."""
    names = [node.output[0] for node in model.graph.node]
    marked = onnx.ModelProto.FromString(model.SerializeToString())
    del marked.graph.output[:]
    marked.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(marked.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip(names, session.run(None, feeds), strict=True))


def worst_error(runs: Iterable[Run], truth: Tensors) -> float:
    """As a share of the tensor's largest element, and 1 at most."""

    def error(name: str, actual: Any) -> float:
        if actual.shape != truth[name].shape:
            return 1
        return float(np.fmin(np.abs(actual - truth[name]).max() / max(np.abs(truth[name]).max(), 1), 1))

    executions = (execution for run in runs for execution in run.executions)
    return max((error(*output) for run in executions for output in run.outputs.items()), default=0)


def under_the_profile(
    engine: Engine, model: onnx.ModelProto, feeds: Tensors, options: Options
) -> list[tuple[Tensors, Run]]:
    """A build of its own for the batches 1/4/8, run at each of those and at the inputs' size."""
    least, best, most = ({name: (n, *array.shape[1:]) for name, array in feeds.items()} for n in BATCHES)
    options = replace(options, min_shapes=least, opt_shapes=best, max_shapes=most)
    build = prepare(model, feeds, options).case(feeds, options.precision).build
    samples = [feeds, *(resized(feeds, shapes) for shapes in (least, best, most))]
    return list(zip(samples, engine.running_many(build)(samples), strict=False))


def examine_case(options: Options, deadline: float, case: Case) -> Record | None:
    """Our verdict beside the exact comparison of the same runs. None once the time is up."""
    if time.time() > deadline:
        return None
    started = time.perf_counter()
    model, feeds = random_graph(case.seed, case.nodes, case.batched)
    options = replace(options, precision=case.precision)
    with closing(RunState.open(options, start_workers(options))) as state:
        witness: Any = Witness(state.engine)
        watched = replace(state, engine=witness)
        observations = observe_samples(prepare(model, feeds, options), watched)
        suspects = locate(observations, watched)
        ranged = under_the_profile(state.engine, model, feeds, options) if case.batched else []
    truth, outputs = true_values(model, feeds), {output.name for output in model.graph.output}
    plain = [observations.of(0).run]
    plain += (
        run
        for build, run in witness.runs
        if set(build.graph.outputs) == outputs and not build.settings.profile
    )
    pinned_error = worst_error(plain, truth)
    marked = (worst_error([run], true_values(model, build.feeds)) for build, run in witness.runs)
    ranged_errors = [worst_error([run], true_values(model, sample)) for sample, run in ranged]
    return {
        "verdict": suspects[0].finding.verdict if suspects else "healthy",
        "failure": next(
            (run.failure.verdict for run in (*plain, *(run for _, run in ranged)) if run.failure), None
        ),
        "error": max([pinned_error, *ranged_errors]),
        "is_right_pinned": not (pinned_error or any(run.failure for run in plain)),
        "marked_error": max([*ranged_errors, *marked], default=0),
        "seconds": round(time.perf_counter() - started, 1),
    }


def reduce_case(out: Path, backend: str, jobs: int, deadline: float, case: Case) -> Record | None:
    """None once the time is up. The saved probes let the next run go on from there."""
    if (left := deadline - time.time()) < 1:
        return None
    folder = out / f"{case.seed}-{case.nodes}-{case.precision}"
    try:
        result = bisect_trt.bisect(
            *random_graph(case.seed, case.nodes, case.batched), case.precision, backend, jobs,
            time_limit=left, resume=out / "probes" / f"{folder.name}.jsonl", progress=False,
        )  # fmt: skip
    except bisect_trt.MachineError:
        if time.time() >= deadline:
            return None
        raise
    if result.stopped:
        return None
    result.save(folder)
    findings = [
        {"headline": found.headline, "nodes": found.nodes, "verified": found.verified}
        | {key: getattr(found.reproducer, key) for key in ("runs", "failures", "synthetic")}
        for found in result.findings
        if found.reproducer
    ]
    seconds = round(result.seconds["total"], 1)
    counts = {"probes": result.probes, "seconds": seconds}
    return {"verdict": result.verdict, "findings": findings, "cured": bool(result.cure), **counts}


def read_records(path: Path) -> list[Record]:
    records = []
    for line in path.read_text().splitlines() if path.exists() else []:
        with suppress(ValueError):  # A run that was killed may have left half a line.
            records.append(json.loads(line))
    return records


def record_all(
    path: Path, cases: list[Case], work: Callable[[Case], Record | None], executor: Executor
) -> None:
    """Add a line to `path` for each case that has none."""
    done = {Case.of(record) for record in read_records(path)}
    futures = {executor.submit(work, case): case for case in cases if case not in done}
    try:
        for future in as_completed(futures):
            if error := future.exception():
                print(f"{futures[future]}: {type(error).__name__}: {error}", file=sys.stderr)
            elif record := future.result():
                with path.open("a") as file:
                    file.write(f"\n{json.dumps(asdict(futures[future]) | record)}")
    finally:
        executor.shutdown(cancel_futures=True)


def examine_all(path: Path, cases: list[Case], backend: str, jobs: int, seconds: float) -> None:
    options = Options(backend=backend, jobs=jobs)
    try:
        with closing(RunState.open(options, start_workers(options))) as state:
            print(f"Hunting on {state.engine.runtime.name} {state.engine.runtime.version}", file=sys.stderr)
        # A graph has two builds going at once, so workers stay busy while others are judged.
        record_all(
            path, cases, partial(examine_case, options, time.time() + seconds), ThreadPoolExecutor(jobs)
        )
    finally:
        bisect_trt.close_workers()


def reduce_all(path: Path, cases: list[Case], backend: str, jobs: int, seconds: float) -> None:
    work = partial(reduce_case, path.parent, backend, min(jobs, JOBS_PER_REDUCTION), time.time() + seconds)
    record_all(path, cases, work, ProcessPoolExecutor(jobs // JOBS_PER_REDUCTION or 1, get_context("spawn")))


def outcome(record: Record) -> str:
    if record["verdict"] == "healthy":
        error = record["marked_error"]
        if not error and not record["failure"]:
            return "healthy, and we agree"
        unit = (FP16 if record["precision"] == "fp16" else BF16).unit
        return "missed, within rounding" if 0 < error <= ROUNDOFFS * unit else "MISSED"
    if record["failure"] or record["error"]:
        is_same = record["verdict"] == (record["failure"] or "miscompile")
        return "faulty, and we agree" if is_same else "FAULTY, WITH ANOTHER VERDICT"
    return "faulty only when marked, and we agree" if record["marked_error"] else "HEALTHY BUT FLAGGED"


def summary(graphs: list[Record], reductions: list[Record]) -> Iterable[str]:
    yield f"{len(graphs):5} graphs run"
    yield f"{sum(bool(graph['failure'] or graph['error']) for graph in graphs):5} faulty by exact comparison"
    only_ranged = (graph for graph in graphs if graph["failure"] or graph["error"])
    yield f"{sum(graph.get('is_right_pinned', False) for graph in only_ranged):5} of those right when pinned"
    counts = Counter(map(outcome, graphs))
    for name in dict.fromkeys([*sorted(counts), "missed, within rounding", "MISSED", "HEALTHY BUT FLAGGED"]):
        seeds = [graph["seed"] for graph in graphs if outcome(graph) == name and "agree" not in name]
        yield f"{counts[name]:5} {name}{f': seeds {seeds}' if seeds else ''}"
    found = [finding for reduction in reductions for finding in reduction["findings"]]
    yield f"{len(reductions):5} graphs reduced, to {len(found)} reproducers"
    yield f"{sum(reduction['cured'] for reduction in reductions):5} cured"
    if found:
        yield f"{sum(not each['findings'] for each in reductions):5} left no reproducer"
        yield f"{sum(0 < each['failures'] == each['runs'] for each in found):5} verified every time"
        yield f"{sum(0 < each['failures'] < each['runs'] for each in found):5} verified with a rate"
        yield f"{sum(not each['failures'] for each in found):5} not verified"
        yield f"{sum(each['synthetic'] for each in found):5} with synthetic values"
        yield f"{statistics.median(len(each['nodes']) for each in found):5g} nodes, the median"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 1000), metavar=("FIRST", "END"))
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=(25, 50, 25, 50, 25, 50, 25, 50, 100, 200),
        help="node counts, taken in turn",
    )  # fmt: skip
    parser.add_argument("--batched", action="store_true", help="with a dynamic batch axis, under a profile")
    parser.add_argument("--backend", default="auto", help="a name, or module:Class")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--seconds", type=float, default=300, help="for starting graphs")
    parser.add_argument("--reduce-seconds", type=float, default=240, help="for reducing, small graphs first")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    graphs, reductions = args.out / "graphs.jsonl", args.out / "reductions.jsonl"
    if args.seconds:
        cases = [
            Case(seed, args.sizes[seed // 2 % len(args.sizes)], "bf16" if seed % 2 else "fp16", args.batched)
            for seed in range(*args.seeds)
        ]
        examine_all(graphs, cases, args.backend, args.jobs, args.seconds)
    if args.reduce_seconds:
        faulty = [Case.of(record) for record in read_records(graphs) if record["verdict"] != "healthy"]
        faulty.sort(key=lambda case: (case.nodes, case.seed))
        reduce_all(reductions, faulty, args.backend, args.jobs, args.reduce_seconds)
    print(*summary(read_records(graphs), read_records(reductions)), sep="\n")


if __name__ == "__main__":
    main()
