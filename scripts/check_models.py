"""Run bisect-trt on real models, and print one line of JSON for each model and precision.

    python scripts/check_models.py --backend emulator --precision fp16,bf16 gpt2 vit

The names are those of scripts/models.py. A model that is in its cache needs no torch. After a `precision`
verdict, fixed.onnx is run too, against the original. The exit status is 1 if a run gave no verdict, or
a `precision` verdict did not end in a healthy fixed.onnx.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import psutil
from models import INPUTS_FILE, MODEL_FILE, fetch

from bisect_trt.errors import InputError
from bisect_trt.settings import Precision

Record = dict[str, Any]

# Reading the proportional set size walks the page tables, which slows the process that is read.
SAMPLE_SECONDS = 0.25


def memory_of_tree(root: psutil.Process) -> int:
    """The proportional set size counts a page once, however many workers share it."""
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += memory_of(process)
    return total


def memory_of(process: psutil.Process) -> int:
    with suppress(psutil.AccessDenied, AttributeError):
        if proportional := process.memory_full_info().pss:
            return int(proportional)
    return int(process.memory_info().rss)


def measure(arguments: list[str | Path]) -> Record:
    """Runs the command as a user would, and returns the gist of its result with what that cost."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        command = [sys.executable, "-m", "bisect_trt", "--json", *arguments]
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=stdout, stderr=stderr)
        while process.poll() is None:
            peak = max(peak, memory_of_tree(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(SAMPLE_SECONDS)
        cost = {"seconds": round(time.perf_counter() - started, 1), "peak_mb": round(peak / 1e6)}
        stdout.seek(0)
        stderr.seek(0)
        try:
            return gist(json.load(stdout)) | cost
        except (json.JSONDecodeError, KeyError):
            return {"verdict": None, "status": process.returncode, "message": stderr.read()[-1000:], **cost}


def gist(result: Record) -> Record:
    def rounded(error: float | str) -> float | str:
        return error if isinstance(error, str) else float(f"{error:.3g}")

    return {
        "verdict": result["verdict"],
        "backend": result["backend"],
        "nodes": result["node_count"],
        "findings": [
            {key: finding[key] for key in ("node", "cause", "symptom", "explanation", "verified")}
            | {"repeats": len(finding["repeats"]), "reproducer_nodes": len(finding["nodes"])}
            for finding in result["findings"]
        ],
        "errors": {output["name"]: rounded(output["error"]) for output in result["outputs"]},
        "cure_nodes": len(result["keep_fp32"]) if result["cure"] else None,
        "notes": result["notes"],
        "step_seconds": result["seconds"],
    }


def check(folder: Path, precision: str, flags: list[str], out: Path) -> Record:
    model, fixed = folder / MODEL_FILE, out / "model" / "fixed.onnx"
    shared: list[str | Path] = ["--inputs", folder / INPUTS_FILE, *flags]
    record = measure([model, f"--{precision}", "--out", fixed.parent, *shared])
    if record["verdict"] == "precision" and record["cure_nodes"]:
        record["fixed"] = measure([fixed, "--reference", model, "--out", out / "fixed", *shared])
    return record


def is_settled(record: Record) -> bool:
    if record["verdict"] == "precision":
        return bool(record.get("fixed", {}).get("verdict") == "healthy")
    return record["verdict"] is not None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="MODEL")
    parser.add_argument("--backend", metavar="NAME")
    parser.add_argument("--jobs", metavar="N")
    parser.add_argument(
        "--precision", action="append", help="Repeatable, or with commas. Default: fp16,bf16."
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="Keep the result folders here.")
    options = parser.parse_args()
    precisions = ",".join(options.precision or ["fp16", "bf16"]).split(",")
    if unknown := set(precisions).difference(get_args(Precision)):
        parser.error(
            f"There is no precision {min(unknown)!r}. Choose from: {', '.join(get_args(Precision))}."
        )
    flags = [f"--{flag}={value}" for flag in ("backend", "jobs") if (value := getattr(options, flag))]
    try:
        folders = {name: fetch(name) for name in options.names}
    except (InputError, ModuleNotFoundError, OSError) as error:
        parser.error(f"A model is not in the cache and cannot be made: {error}")
    all_settled = True
    for name, folder in folders.items():
        for precision in precisions:
            with tempfile.TemporaryDirectory() as scratch:
                record = check(folder, precision, flags, Path(options.out or scratch, f"{name}-{precision}"))
            print(json.dumps({"model": name, "precision": precision, **record}), flush=True)
            all_settled &= is_settled(record)
    return 0 if all_settled else 1


if __name__ == "__main__":
    sys.exit(main())
