"""The short-lived processes of scripts/bench_polygraphy.py.

    polygraphy_check.py check FOLDER MODEL    cast, build, run, compare: `polygraphy debug reduce --check`
    polygraphy_check.py floor FOLDER          build and run the graph that was cast beforehand
    polygraphy_check.py runtime BACKEND       print the runtime's version and GPU

Every import here counts against Polygraphy once for each probe, so most wait until they are needed.
"""

import json
import os
import pkgutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bisect_trt.backends.protocol import Failure, Job, Run, Runner
from bisect_trt.backends.tensorrt import TensorRTRunner, installed
from bisect_trt.errors import MachineError
from bisect_trt.settings import Runtime, Settings
from bisect_trt.tensors.spec import Tensors

if TYPE_CHECKING:
    from bisect_trt.graph.model import Graph

# Not 1, which Python's own errors give.
FAULT_STATUS = 10
TASK_FILE, TENSORS_FILE, CAST_FILE = "task.json", "tensors.npz", "cast.onnx"


@dataclass(frozen=True)
class Task:
    backend: str
    precision: str
    # The relative L2 error above which a tensor is wrong.
    tolerance: float
    inputs: list[str]
    # The signature of the whole graph's error. None where its fault is a wrong output.
    error: list[str] | None = None


def runner_for(backend: str) -> Runner:
    if ":" not in backend:
        return TensorRTRunner(next(iter(installed()), "tensorrt") if backend == "auto" else backend)
    from bisect_trt.backends.worker import BackendRunner

    return BackendRunner(pkgutil.resolve_name(backend)(), Runtime(backend))


def cast(graph: "Graph", precision: str) -> "Graph":
    from bisect_trt.graph.cast import lower, pinned_to_fp32, with_boundary_casts, with_opset_for
    from bisect_trt.graph.model import BFLOAT16, FLOAT16

    low = {"fp16": FLOAT16, "bf16": BFLOAT16}[precision]
    graph = with_opset_for(graph, low)
    return with_boundary_casts(lower(graph, low, pinned_to_fp32(graph, low)))


def serialized(graph: "Graph") -> bytes:
    from bisect_trt.graph.export import to_model

    return bytes(to_model(graph).SerializeToString())


def cast_candidate(path: Path, saved: Tensors, precision: str) -> tuple[bytes, Tensors]:
    from bisect_trt.graph.load import load_model

    model = load_model(path)
    feeds = {name: saved[name] for name in model.graph.inputs}
    return serialized(cast(model.fitted(feeds), precision)), feeds


def error_signature(failure: Failure, model: bytes) -> list[str]:
    import onnx

    from bisect_trt.judge.faults import signature

    nodes = onnx.load_from_string(model).graph.node
    return signature(failure, {name for node in nodes for name in (node.name, *node.input, *node.output)})


def is_wrong(run: Run, saved: Tensors, tolerance: float) -> bool:
    from bisect_trt.compare import distance

    return any(distance(actual, saved[name]).error > tolerance for name, actual in run.outputs.items())


def probe(folder: Path, candidate: Path | None) -> int:
    task = Task(**json.loads((folder / TASK_FILE).read_bytes()))
    saved, runner = np.load(folder / TENSORS_FILE), runner_for(task.backend)

    def load() -> tuple[bytes, Tensors]:
        if candidate:
            return cast_candidate(candidate, saved, task.precision)
        return (folder / CAST_FILE).read_bytes(), {name: saved[name] for name in task.inputs}

    # The graph is cast while CUDA starts.
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load)
        runner.start()
        model, feeds = loading.result()
    run = runner.run(Job(model, str(folder), feeds, Settings(tf32=True), reuse_caches=False))
    if not candidate:
        failure = run.failure and asdict(run.failure)
        print(json.dumps({"failure": failure, "wrong": is_wrong(run, saved, task.tolerance)}))
        return 0
    if task.error:
        is_the_fault = run.failure is not None and task.error[0] in error_signature(run.failure, model)
    else:
        is_the_fault = is_wrong(run, saved, task.tolerance)
    return FAULT_STATUS if is_the_fault else 0


def main() -> int:
    match sys.argv[1:]:
        case ["check", folder, model]:
            return probe(Path(folder), Path(model))
        case ["floor", folder]:
            return probe(Path(folder), None)
        case ["runtime", backend]:
            print(json.dumps(asdict(runner_for(backend).start())))
            return 0
    print(__doc__, file=sys.stderr)
    return 2


if __name__ == "__main__":
    try:
        status = main()
    except MachineError as error:
        sys.exit(str(error))
    sys.stdout.flush()
    # Tearing down TensorRT and CUDA in order would only add to the time.
    os._exit(status)
