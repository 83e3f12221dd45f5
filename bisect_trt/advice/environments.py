"""Runs each repro.py under other Python environments, to learn which versions have the fault."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bisect_trt.errors import InputError
from bisect_trt.options import Options
from bisect_trt.result import Finding, OtherRun, Result
from bisect_trt.settings import TENSORRTS

_START_SECONDS = 60
# For one script in one environment, beside the wait for a hang.
_SCRIPT_SECONDS = 300
_TITLES = {product.module: product.title for product in TENSORRTS.values()}
_TITLES |= {"torch_tensorrt": "Torch-TensorRT", "torch": "PyTorch"}
_VERSION = re.compile(rf"^({'|'.join(_TITLES)}) (\d[\w.+]*)\s*$", re.MULTILINE)
# repro.py's last line, by its status. A script that Python cannot even read ends with 1 too.
_ANSWERS = {0: "PASSED", 1: "REPRODUCED"}


def other_pythons(options: Options) -> list[str]:
    """Each is started once now, so that a wrong path costs no run."""
    pythons = list(dict.fromkeys(map(_interpreter, options.also_python)))
    for python in pythons:
        try:
            status, printed = _run([python, "-c", "print(6 * 7)"], _START_SECONDS, options)
        except OSError as error:
            raise InputError(f"--also-python {python} cannot be started: {error.strerror}.") from None
        if status != 0 or "42" not in printed.split():
            raise InputError(
                f"--also-python {python} is not a Python that works. {_last_line(printed)}".strip()
            )
    return pythons


def with_other_runs(result: Result, pythons: list[str], options: Options) -> Result:
    """Ctrl-C and the time limit keep the result, and the runs that have ended."""
    if not pythons or result.stopped:
        return result
    deadline = time.monotonic() + (options.time_limit or float("inf")) - result.seconds.get("total", 0)
    findings = list(result.findings)
    try:
        for index, finding in enumerate(findings):
            for python in pythons if finding.reproducer else ():
                run = _other_run(python, result, finding, options, deadline)
                findings[index] = replace(finding, other_runs=(*findings[index].other_runs, run))
    except KeyboardInterrupt:
        result = replace(result, stopped=True)
    return replace(result, findings=tuple(findings))


def _other_run(python: str, result: Result, finding: Finding, options: Options, deadline: float) -> OtherRun:
    from bisect_trt.report import bundle, layout  # Here, since the paths are checked before onnx is loaded.

    hang = finding.reproducer.timeout if finding.reproducer else None
    with tempfile.TemporaryDirectory(prefix="bisect-trt-", ignore_cleanup_errors=True) as folder:
        bundle.write_bundle(result, finding, Path(folder), zipped=False)
        for plugin in result.settings.plugins:
            shutil.copy(plugin, folder)
        seconds = min(_SCRIPT_SECONDS + (hang or 0), max(deadline - time.monotonic(), 0))
        status, printed = _run([python, "-u", str(Path(folder, layout.SCRIPT_FILE))], seconds, options)
    version = _VERSION.search(printed)
    runtime = f"{_TITLES[version[1]]} {version[2]}" if version else ""
    if runtime and status in _ANSWERS and _last_line(printed).startswith(_ANSWERS[status]):
        return OtherRun(python, runtime, fails=bool(status))
    if status is None:
        return OtherRun(python, runtime, None, f"No result in {seconds:.0f} s.")
    return OtherRun(python, runtime, None, _last_line(printed.rpartition("ERROR: this is not")[0] or printed))


def _interpreter(given: str | os.PathLike[str]) -> str:
    """A path, a command or an environment's folder. Links stay, since they tell Python its environment."""
    path = os.path.expanduser(given)  # noqa: PTH111
    inside = os.pathsep.join(str(Path(path, folder)) for folder in ("bin", "Scripts", "."))
    found = shutil.which("python", path=inside) if Path(path).is_dir() else shutil.which(path)
    # The command's own parser drops the "./" of a path.
    if not (found := found or shutil.which(Path(path).absolute())):
        raise InputError(f"--also-python: there is no Python that can be run at {path}.")
    return str(Path(found).absolute())


def _run(command: list[str], seconds: float, options: Options) -> tuple[int | None, str]:
    """The status, None if time ran out, and all that was printed."""
    # These would lend the other Python this one's TensorRT.
    variables = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")
    }
    if options.device:
        # repro.py takes the first GPU.
        listed = variables.get("CUDA_VISIBLE_DEVICES", "").split(",")[options.device :]
        variables["CUDA_VISIBLE_DEVICES"] = listed[0] if listed else str(options.device)
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, start_new_session=True
        )
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(seconds)
        finally:
            if status is None:
                _kill_with_children(process)
        log.seek(0)
        return status, log.read().decode(errors="replace")


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    else:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _last_line(printed: str) -> str:
    return printed.strip().rpartition("\n")[2].strip()
