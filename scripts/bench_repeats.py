"""Time the command on models whose fault is in every block, in multiples of the floor.

    python scripts/bench_repeats.py OUT [NAME...]

The floor is one cold process that builds the whole model and runs it once.
Each run has an empty kernel cache. It needs a GPU with TensorRT for RTX 1.6.1, torch and timm.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from check_architectures import export

DEPLOYED = Path(__file__).parents[1] / "fixtures" / "deployed"
PRECISIONS = {
    "repeated_clip": "bf16",
    "repeated_fusion": "fp16",
    "timm/xcit_nano_12_p16_224": "bf16",
    "timm/pvt_v2_b0": "fp16",
}
FLOOR = """
import os, sys
from bisect_trt.backends.choose import start_workers
from bisect_trt.options import Options

options = Options(sys.argv[3], "tensorrt-rtx", jobs=1)
workers = start_workers(options)
from bisect_trt.case.prepare import prepare
from bisect_trt.state import RunState

workload, state = prepare(sys.argv[1], sys.argv[2], options), RunState.open(options, workers)
state.engine.run(workload.case(workload.samples[0], options.precision).build)
state.close()
workers.close()
os._exit(0)
"""


def timed(*arguments: object) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as cache:
        started, environment = time.perf_counter(), os.environ | {"CUDA_CACHE_PATH": cache}
        done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, stdout=subprocess.PIPE)
        return time.perf_counter() - started, done.stdout.decode()


def measure(name: str, out: Path, flags: list[str]) -> str:
    model = DEPLOYED / name / "graph.onnx" if "/" not in name else export(name, out / name) / "model.onnx"
    inputs, precision = model.with_name("inputs.npz"), PRECISIONS[name]
    floor, _ = timed("-c", FLOOR, model, inputs, precision)
    command = [
        "-m",
        "bisect_trt",
        model,
        f"--{precision}",
        "--inputs",
        inputs,
        "--out",
        out / name / "result",
    ]
    total, text = timed(*command, "--json", *flags)
    result = json.loads(text)
    reproduced = total - result["seconds"].get("cure", 0)
    findings = "; ".join(
        f"{each['op_type']}, {len(each['nodes'])} nodes{' (unverified)' * (not each['verified'])}, "
        f"{1 + len(each['repeats'])} sites"
        for each in result["findings"]
    )
    cure = {
        key: len(value) for key, value in (result["cure"] or {}).items() if isinstance(value, list) and value
    }
    times = (f"{seconds:.1f} s, {seconds / floor:.1f}" for seconds in (reproduced, total))
    cells = name, result["node_count"], findings, cure or "none", f"{floor:.1f} s", *times
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=list(PRECISIONS))
    arguments, flags = parser.parse_known_args()
    print("| Model | Nodes | Findings | Cure | Floor | Reproducer, floors | Cure, floors |")
    for name in arguments.names:
        print(measure(name, arguments.out, flags), flush=True)
