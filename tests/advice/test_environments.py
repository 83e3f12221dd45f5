"""--also-python. Each environment is a script that starts this Python with a fake TensorRT, or with none."""

import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from bisect_trt import Result, bisect
from bisect_trt.advice import environments
from bisect_trt.advice.environments import other_pythons, with_other_runs
from bisect_trt.errors import InputError
from bisect_trt.options import Options
from tests.planted import Planted, chain
from tests.report.saved_results import TENSORRT_10, finding, negation, result_of
from tests.shell import has_ended, wait_until

FAKES = Path(__file__).parents[1] / "report" / "repro_fakes"


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def environment(folder, version, fault=None, setup=""):
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(f"import tensorrt\ntensorrt.__version__ = {version!r}\n{setup}")
    spec = {"x": "x", "y": "y", "shape": [4], "type": "FLOAT", "fault": fault, "folder": str(folder)}
    words = ["env", f"PYTHONPATH={folder}:{FAKES}", f"FAKE_ENGINE={json.dumps(spec)}", sys.executable]
    script(folder / "bin" / "python", f'exec {shlex.join(words)} "$@"')
    return folder


def run_under(*pythons, **options):
    options = Options(also_python=pythons, **options)
    result = result_of(finding(negation()), runtime=TENSORRT_10)
    return with_other_runs(result, other_pythons(options), options)


def test_the_issue_lists_the_versions_that_pass_and_fail(tmp_path):
    no_gpu = "from cuda.bindings import driver\ndriver.cuInit = lambda _: exit('CUDA_ERROR_NO_DEVICE')"
    result = run_under(
        environment(tmp_path / "my old env", "10.8.0", fault=0.0),
        environment(tmp_path / "new", "11.1.0") / "bin" / "python",
        environment(tmp_path / "no-gpu", "11.0.0", setup=no_gpu),
        environment(tmp_path / "other-fault", "10.9.0", fault="no_engine"),
        sys.executable,
    )
    runs = result.findings[0].other_runs
    assert [run.fails for run in runs] == [True, False, None, None, None]
    assert [run.reason for run in runs[2:]] == [
        "CUDA_ERROR_NO_DEVICE",
        "No engine was built.",
        "Cannot start: No module named 'tensorrt'",
    ]
    folder = result.save(tmp_path / "out")
    text = (folder / "issue.md").read_text()
    assert [line for line in text.splitlines() if line.startswith("| TensorRT")] == [
        "| TensorRT 10.16.0.72 | fails |",
        "| TensorRT 10.8.0 | fails |",
        "| TensorRT 11.1.0 | passes |",
        "| TensorRT 11.0.0 | gave no answer |",
        "| TensorRT 10.9.0 | gave no answer |",
    ]
    assert str(tmp_path) not in text
    assert Result.load(folder).findings[0].other_runs == runs
    assert "TensorRT 11.1.0 passes" in str(result)


def test_a_script_that_never_ends_is_killed_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "_SCRIPT_SECONDS", 1)
    stalls = f'[ "$1" = -c ] && echo 42 && exit; sleep 600 & echo $! > {tmp_path}/child; wait'
    (run,) = run_under(script(tmp_path / "python", stalls)).findings[0].other_runs
    assert (run.fails, run.reason) == (None, "No result in 1 s.")
    wait_until(lambda: has_ended(int((tmp_path / "child").read_text())))


def test_a_stopped_run_starts_no_more():
    result = replace(result_of(finding(negation())), stopped=True)
    assert with_other_runs(result, [sys.executable], Options()) is result


@pytest.mark.parametrize(
    ("text", "words"), [(None, "no Python that can be run"), ("echo no libpython; exit 127", "no libpython")]
)
def test_a_bad_interpreter_is_refused_before_the_run(tmp_path, text, words):
    python = script(tmp_path / "python", text) if text else tmp_path / "python"
    events = []
    with pytest.raises(InputError, match=words):
        bisect(*chain(3), backend="emulator", also_python=python, progress=events.append)
    assert not events


def test_a_run_keeps_what_each_environment_said(tmp_path):
    passes = '[ "$1" = -c ] && echo 42 || printf "tensorrt_rtx 1.6.1\\nPASSED: the fault did not show.\\n"'
    python = script(tmp_path / "python", passes)
    result = bisect(*chain(3), backend=Planted("n1"), also_python=python, progress=False, jobs=1)
    (run,) = result.findings[0].other_runs
    assert (run.runtime, run.fails) == ("TensorRT for RTX 1.6.1", False)
