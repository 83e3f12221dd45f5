"""Feeds damaged files to every input reader. Anything but a result or a one-line InputError is a failure.

    python scripts/fuzz_inputs.py --seconds 120 --seed 0

Needs Linux, for the memory cap and the time limit.
"""

import argparse
import base64
import faulthandler
import io
import itertools
import json
import random
import re
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import safetensors.numpy

from bisect_trt.errors import InputError
from bisect_trt.tensors.feeds import load_feeds, load_observed
from bisect_trt.tensors.spec import Array, InputSpec
from bisect_trt.tensors.write import inputs_json, outputs_json

MEMORY_CAP = 2 << 30
SECONDS_PER_CASE = 5

ARRAYS: list[Array] = [
    *(np.arange(6).reshape(2, 3).astype(kind) for kind in ("f2", "f4", "f8", "i8", "u1", "?")),
    np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16),
    np.array(1.5),
    np.zeros((0, 3), np.float32),
    np.array(["a", "é"]),
]
DTYPES = [*(array.dtype for array in ARRAYS[:-1]), *map(np.dtype, ("O", "u8", "c8", ml_dtypes.int4))]
SHAPES = [None, None, ("batch", 3), ()]
NUMBERS = b"0 -1 255 1e999 NaN 0.5 True 4294967296 9223372036854775807 18446744073709551616".split()
NUMBERS += [b"9" * 400, b"9" * 5000]
TOKENS = [
    *rb'null true [] {} "" "\ud800" [[],[1]] "x" ( , |O |V2 |V0 <U0 <U9 <M8 <c8 >f4 <f16 F4 F8_E4M3'.split(),
    b"[" * 100_000,
    b"[" * 70 + b"1" + b"]" * 70,
    b"-" * 9000,
    b"\xff" * 9 + b"\x01",
    b"\xff\xff\xff\x7f",
    b"\0" * 4,
]

Damage = Callable[[bytes], bytes]


def mutate(data: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        start = rng.randrange(len(data) + 1)
        end, patch = start + rng.choice([0, 1, 1, 4]), rng.choice(TOKENS)
        match rng.randrange(7):
            case 0:
                end, patch = len(data), b""
            case 1:
                end, patch = start + 1, rng.randbytes(1)
            case 2:
                end = start + len(patch)
            case 3:
                patch = data[rng.randrange(len(data) + 1) :][: rng.randrange(40)]
            case 4 if numbers := list(re.finditer(rb"[\d.]+", data)):
                (start, end), patch = rng.choice(numbers).span(), rng.choice(NUMBERS)
            case 5 if values := list(re.finditer(rb'"[^"]*"|\[[^][]*]|[<|]\w+', data)):
                start, end = rng.choice(values).span()
        data = data[:start] + patch + data[end:]
    return data


# Each builder can damage an inner layer and wrap it correctly, to get past checksums and length fields.


def npy(array: Array, damage: Damage) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array)
    prefix, (header, _, values) = stream.getvalue()[:8], stream.getvalue()[10:].partition(b"\n")
    header = damage(header.strip())[:60_000]
    return prefix + len(header).to_bytes(2, "little") + header + values


def npz(array: Array, damage: Damage) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo("x.npy"), npy(array, damage), zipfile.ZIP_DEFLATED)
        archive.writestr(zipfile.ZipInfo("y.npy"), npy(array, bytes), zipfile.ZIP_STORED)
    return stream.getvalue()


def polygraphy_inputs(array: Array, damage: Damage) -> bytes:
    encoded = base64.b64encode(npy(array, damage))
    return re.sub(rb'(?<="array":")[^"]*', encoded, inputs_json({"x": array}))


def polygraphy_outputs(array: Array, damage: Damage) -> bytes:
    return damage(outputs_json({"x": array}, "trt-runner"))


def plain_json(array: Array, damage: Damage) -> bytes:
    return damage(json.dumps([{"x": array.tolist()}]).encode())


def safetensors_file(array: Array, damage: Damage) -> bytes:
    data = safetensors.numpy.save({"x": array.view(np.int32) if array.dtype.kind == "U" else array})
    end = 8 + int.from_bytes(data[:8], "little")
    header = damage(data[8:end])
    return len(header).to_bytes(8, "little") + header + data[end:]


def tensor_proto(array: Array, damage: Damage) -> bytes:
    return damage(onnx.numpy_helper.from_array(array, "x").SerializeToString())


BUILDERS = {
    "x.npy": npy,
    "x.npz": npz,
    "x.safetensors": safetensors_file,
    "plain.json": plain_json,
    "inputs.json": polygraphy_inputs,
    "outputs/0000000000.json": polygraphy_outputs,
    "test_data_set_0/input_0.pb": tensor_proto,
}


def damaged(array: Array, build: Callable[[Array, Damage], bytes], rng: random.Random) -> bytes:
    layer = rng.random()
    if layer < 0.2 and array.dtype.kind in "iufV":  # A sound file of wild values, to reach the conversions.
        return build(np.frombuffer(rng.randbytes(array.nbytes), array.dtype).reshape(array.shape), bytes)
    if layer < 0.6:
        return build(array, lambda inner: mutate(inner, rng))
    return mutate(build(array, bytes), rng)


def run_case(name: str, rng: random.Random, folder: Path) -> str:
    data = damaged(rng.choice(ARRAYS), BUILDERS[name], rng)
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(data)
    source = folder / Path(name).parts[0]
    spec = InputSpec("x", rng.choice(DTYPES), rng.choice(SHAPES))
    try:
        if rng.random() < 0.2:
            load_observed(source, ["x"])
        elif any(feeds["x"].dtype != spec.dtype for feeds in load_feeds(source, [spec])):
            raise AssertionError(f"the result is not {spec.dtype}")
    except InputError as error:
        if len(str(error).splitlines()) != 1 or len(str(error)) > 1000:
            raise AssertionError("the message is not one short line") from error
        return "refused"
    return "loaded"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    warnings.simplefilter("error")
    folder = Path(tempfile.mkdtemp(prefix="fuzz-inputs-"))
    print(f"If a case fails, hangs or crashes, it is the newest file in {folder}", flush=True)

    counts: Counter[tuple[str, str]] = Counter()
    slowest, deadline = 0.0, time.monotonic() + arguments.seconds
    for case, name in enumerate(itertools.cycle(BUILDERS)):
        if (started := time.monotonic()) > deadline:
            break
        # Unlike a signal handler, this also ends a hang inside compiled code.
        faulthandler.dump_traceback_later(SECONDS_PER_CASE, exit=True)
        try:
            counts[name, run_case(name, random.Random(f"{arguments.seed}/{case}"), folder)] += 1
        except Exception:
            traceback.print_exc()
            print(f"Case {case} of seed {arguments.seed} failed: {folder / name}")
            return 1
        finally:
            faulthandler.cancel_dump_traceback_later()
        slowest = max(slowest, time.monotonic() - started)

    shutil.rmtree(folder)
    for name in BUILDERS:
        print(f"{name:28} {counts[name, 'loaded']:7} loaded {counts[name, 'refused']:7} refused")
    print(f"{counts.total()} cases, no failures, slowest {slowest:.3f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
