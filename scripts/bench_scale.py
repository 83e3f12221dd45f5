"""How probes, time and memory grow with the model. It needs no GPU.

python scripts/bench_scale.py chains weights activations samples verdict help
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from scripts.models import fetch  # noqa: E402
from tests.planted import GraphBuilder, Planted, chain  # noqa: E402

COMMAND = [sys.executable, "-m", "bisect_trt"]
EVERY_TENSOR = """
import sys, numpy, onnx, onnxruntime
model = onnx.load(sys.argv[1])
del model.graph.output[:]
model.graph.output.extend(onnx.ValueInfoProto(name=name) for node in model.graph.node for name in node.output)
onnxruntime.InferenceSession(model.SerializeToString()).run(None, dict(numpy.load(sys.argv[2])))
"""
EVERY_SAMPLE = """
import pathlib, sys, numpy, onnxruntime
from bisect_trt.backends.emulator import emulating
from bisect_trt.case.prepare import prepare
from bisect_trt.options import Options
files = sorted(pathlib.Path(sys.argv[2]).iterdir())
workload = prepare(sys.argv[1], files[0], Options("fp16"))
reference = onnxruntime.InferenceSession(sys.argv[1])
backend = emulating(workload.case(workload.samples[0], "fp16").build.graph, tf32=False)
for file in files:
    feeds = dict(numpy.load(file))
    reference.run(None, feeds), backend(feeds)
"""


@dataclass(frozen=True)
class Measured:
    seconds: float
    # The largest sum of resident memory over the process and its children.
    gib: float
    stdout: str

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.gib:.1f} GiB"


def measure(*command: object) -> Measured:
    with tempfile.TemporaryFile("w+") as stdout:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=subprocess.DEVNULL, cwd=ROOT)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = (process, *process.children(recursive=True))
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.05)
        seconds = time.perf_counter() - started
        stdout.seek(0)
        return Measured(seconds, peak / 2**30, stdout.read())


def run_tool(model: Path, *flags: object, inputs: Path | None = None) -> tuple[Measured, dict]:
    with tempfile.TemporaryDirectory() as out:
        inputs = inputs or model.with_name("inputs.npz")
        measured = measure(*COMMAND, model, "--inputs", inputs, "--fp16", "--json", "--out", out, *flags)
    return measured, json.loads(measured.stdout)


def saved(folder: Path, model: onnx.ModelProto, feeds: dict[str, np.ndarray]) -> Path:
    onnx.save(model, folder / "model.onnx", save_as_external_data=True)
    np.savez(folder / "inputs.npz", **feeds)
    return folder / "model.onnx"


class HiddenPair(Planted):
    """The first of two neighbours is wrong while the second is there, unless it is marked."""

    def __init__(self) -> None:
        super().__init__("first", needs=["second"], marking_hides=True)


def chains(folder: Path) -> None:
    for length in (200, 2_000, 20_000):
        model, feeds = chain(length)
        model.graph.node[length // 3].name, model.graph.node[length // 3 + 1].name = "first", "second"
        backend = "scripts.bench_scale:HiddenPair"
        measured, result = run_tool(saved(folder, model, feeds), "--jobs", 1, "--backend", backend)
        nodes = result["findings"][0]["nodes"]
        print(f"{length:,} nodes: {result['probes']} probes, {measured.seconds:.1f} s, reduced to {nodes}")


def weights(folder: Path) -> None:
    width, layers = 4096, 38
    build = GraphBuilder()
    tensor = build.input("x", build.random.standard_normal((8, width), np.float32))
    for layer in range(layers):
        tensor = build.add(f"{layer}/MatMul", "MatMul", tensor, f"weight_{layer}")
        tensor = build.add(f"{layer}/Tanh", "Tanh", tensor)
    model, feeds = build.model(tensor)
    with (folder / "weights").open("wb") as file:
        for layer in range(layers):
            weight = model.graph.initializer.add(name=f"weight_{layer}", data_type=onnx.TensorProto.FLOAT)
            weight.dims.extend([width, width])
            weight.data_location = onnx.TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="weights")
            weight.external_data.add(key="offset", value=str(file.tell()))
            file.write((build.random.standard_normal((width, width), np.float32) / 64).tobytes())
        size = file.tell()
    measured, result = run_tool(saved(folder, model, feeds), "--backend", "emulator")
    print(f"{size / 1e9:.2f} GB of weights: {result['verdict']}, {measured}")


def activations(folder: Path) -> None:
    rows, width, layers = 2**17, 128, 150
    build = GraphBuilder()
    table = build.constant(build.random.standard_normal((275_000, width)))
    tensor = build.add("lookup", "Gather", table, build.input("ids", build.random.integers(0, 275_000, rows)))
    for layer in range(layers):
        tensor = build.dense(str(layer), tensor, width, width)
    model, feeds = build.model(tensor)
    gigabytes = len(model.graph.node) * rows * width * 4 / 1e9
    sizes = f"{model.ByteSize() / 1e6:.0f} MB model, {gigabytes:.0f} GB of activations"
    measured, result = run_tool(saved(folder, model, feeds), "--backend", "emulator")
    print(f"{sizes}: {result['verdict']}, {measured}")


def median_seconds(run: Callable[[], Measured]) -> float:
    return statistics.median(run().seconds for _ in range(5))


def verdict(_: Path) -> None:
    model = fetch("minilm") / "model.onnx"
    ours = median_seconds(lambda: run_tool(model, "--backend", "emulator")[0])
    floor = median_seconds(
        lambda: measure(sys.executable, "-c", EVERY_TENSOR, model, model.with_name("inputs.npz"))
    )
    print(f"MiniLM's verdict: {ours:.2f} s, {ours / floor:.1f} times onnxruntime's {floor:.2f} s")


def samples(folder: Path) -> None:
    chance = np.random.default_rng(0)
    build = GraphBuilder()
    tensor = build.input("x", np.zeros((8, 64), np.float32))
    for layer in range(12):
        tensor = build.dense(str(layer), tensor, 64, 64)
    for model in saved(folder, *build.model(tensor)), fetch("minilm") / "model.onnx":
        example, place = dict(np.load(model.with_name("inputs.npz"))), Path(tempfile.mkdtemp(dir=folder))
        for count in 100, 1000:
            for index in range(count):
                feeds = {
                    name: chance.standard_normal(array.shape, np.float32)
                    if array.dtype.kind == "f"
                    else chance.permuted(array, axis=-1)
                    for name, array in example.items()
                }
                np.savez(place / f"{index}.npz", **feeds)
            ours, result = run_tool(model, "--backend", "emulator", inputs=place)
            floor = measure(sys.executable, "-c", EVERY_SAMPLE, model, place).seconds
            print(
                f"{result['node_count']} nodes, {count} samples: {result['verdict']}, {ours.seconds:.1f} s, "
                f"{ours.gib:.2f} GiB, {ours.seconds / floor:.1f} times the {floor:.1f} s of running them"
            )


def help_text(_: Path) -> None:
    print(f"--help: {median_seconds(lambda: measure(*COMMAND, '--help')):.2f} s")


BENCHMARKS = {
    "chains": chains,
    "weights": weights,
    "activations": activations,
    "samples": samples,
    "verdict": verdict,
    "help": help_text,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=BENCHMARKS)
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as scratch:
            BENCHMARKS[name](Path(scratch))
