"""Check the backend's use of TensorRT against `-bindings` wheels, with no GPU and no TensorRT libraries.

    pip download --no-deps -d wheels tensorrt-cu12-bindings==10.16.1.11
    python scripts/check_tensorrt_api.py wheels/*.whl

The tests hold the backend to a strict fake, and this holds the fake to each wheel: every class, enum member,
property, setter and parameter list. Empty libraries stand in for TensorRT's own, so it needs Linux, `cc` and
`nm`, and wheels for the running Python.
"""

import argparse
import ctypes
import importlib
import inspect
import multiprocessing
import re
import runpy
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from enum import EnumMeta
from pathlib import Path
from typing import Any

FAKE = Path(__file__).parent.parent / "tests/backends/fake_tensorrt.py"
# TensorRT looks these up by name on the backend's subclasses.
CALLBACKS = ("reallocate_output", "notify_shape", "process_debug_tensor")


def import_bindings(extension: Path) -> Any:
    undefined = subprocess.run(["nm", "-Du", extension], capture_output=True, text=True, check=True).stdout
    symbols = re.findall(r" U ((?:create|get|init|set)[A-Z]\w+)$", undefined, re.MULTILINE)
    source = "".join(f"void *{symbol}(void) {{ return 0; }}\n" for symbol in symbols)
    for match in set(re.findall(rb"lib(?:nvinfer|nvonnx|tensorrt)\w*\.so\.\d+", extension.read_bytes())):
        stub = extension.with_name(match.decode())
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{stub.name}", "-o", str(stub), "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(str(stub))
    # An installed copy of the libraries must not be loaded beside the stubs.
    sys.modules[f"{extension.stem}_libs"] = None  # type: ignore[assignment]
    sys.path.insert(0, str(extension.parent.parent))
    return importlib.import_module(extension.parent.name)


def accepts(real: Any, fake: Any) -> bool:
    """Whether an overload in pybind11's docstring starts with the fake's parameters and needs no more."""
    wanted = list(inspect.signature(fake).parameters)
    for overload in re.findall(r"^(?:\d+\. )?\w+\((.*)\) -> ", real.__doc__ or "", re.MULTILINE):
        parameters = re.split(r", (?=\w+: )", overload) if overload else []
        names = [parameter.partition(":")[0] for parameter in parameters]
        if names[: len(wanted)] == wanted and all(" = " in rest for rest in parameters[len(wanted) :]):
            return True
    return False


def compare(fake: Any, real: Any, path: str) -> Iterator[tuple[str, bool]]:
    """Yield each claim that the fake makes, and whether it holds."""
    yield f"{path} exists", real is not None
    if real is None:
        return
    if inspect.isfunction(fake):
        yield f"{path}{inspect.signature(fake)} can be called", accepts(real, fake)
    elif isinstance(fake, EnumMeta):
        yield from ((f"{path}.{name} exists", name in real.__members__) for name in fake.__members__)
    elif inspect.isclass(fake) or inspect.ismodule(fake):
        writable = getattr(fake, "_writable", ())
        for name in sorted({*vars(fake), *inspect.get_annotations(fake), *writable}):
            if name == "__init__" or not name.startswith("_"):
                yield from compare(getattr(fake, name, None), getattr(real, name, None), f"{path}.{name}")
        for name in writable:
            yield f"{path}.{name} can be set", getattr(getattr(real, name, None), "fset", None) is not None


def check(wheel: Path) -> list[tuple[str, bool]]:
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        (extension,) = Path(folder).glob("*_bindings/tensorrt*.so")
        real = import_bindings(extension)
        binary = extension.read_bytes()
    fakes = runpy.run_path(str(FAKE))
    fake = fakes["make_tensorrt"](fakes["Machine"](), extension.stem, real.__version__)
    callbacks = [(f"the callback {name} is named", name.encode() in binary) for name in CALLBACKS]
    return [*compare(fake, real, "trt"), *callbacks]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wheels", nargs="+", type=Path)
    status = 0
    for wheel in parser.parse_args().wheels:
        # The versions share library names, so each needs a process of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            claims = process.submit(check, wheel).result()
        failed = [claim for claim, holds in claims if not holds]
        print(f"{wheel.name}: {len(claims) - len(failed)} of {len(claims)} checks pass")
        for claim in failed:
            print(f"  not true: {claim}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
