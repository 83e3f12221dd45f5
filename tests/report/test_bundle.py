import getpass
import platform
import zipfile
from dataclasses import replace

import numpy as np
import onnx
import pytest
from markdown_it import MarkdownIt

from bisect_trt.messages import scrubbed
from bisect_trt.report.bundle import write_bundle
from bisect_trt.report.commands import polygraphy_command
from bisect_trt.report.issue import issue_text
from bisect_trt.settings import Runtime, Settings
from tests.report.saved_results import (
    AWKWARD,
    SECRET,
    TENSORRT_10,
    TENSORRT_11,
    cure,
    failure,
    finding,
    negation,
    result_of,
)

FILES = {"minimal.onnx", "inputs.json", "expected.json", "repro.py", "issue.md", "input_0.bin"}


def unzipped(result, folder):
    write_bundle(result, result.findings[0], folder, zipped=True)
    with zipfile.ZipFile(folder / "reproducer.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def issue(reproducer, verdict="miscompile", verified=True, **changes):
    found = finding(reproducer, verdict, verified=verified)
    return issue_text(result_of(found, **changes), found, reproducer, zipped=True)


def test_the_zip_holds_just_the_folders_reproducer(tmp_path):
    (tmp_path / "report.html").write_text(SECRET)
    files = unzipped(result_of(finding(negation()), runtime=TENSORRT_11), tmp_path)
    assert files == {name: (tmp_path / name).read_bytes() for name in FILES | {"expected_0.bin"}}
    assert np.frombuffer(files["expected_0.bin"], np.float32).tolist() == [-1, -2, -3, -4]
    with zipfile.ZipFile(tmp_path / "reproducer.zip") as archive:
        stamps = {(entry.date_time, entry.extra, entry.comment) for entry in archive.infolist()}
    assert stamps == {((1980, 1, 1, 0, 0, 0), b"", b"")}


def test_raw_inputs_are_in_the_type_that_tensorrt_binds(tmp_path):
    files = unzipped(result_of(finding(negation(dtype=np.float64))), tmp_path)
    assert np.frombuffer(files["input_0.bin"], np.float32).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("verdict", ["miscompile", "precision", "build_failure", "crash", "hang"])
@pytest.mark.parametrize("runtime", [TENSORRT_10, Runtime(SECRET, SECRET, SECRET, SECRET, SECRET, SECRET)])
def test_nothing_private_goes_upstream(tmp_path, monkeypatch, verdict, runtime):
    monkeypatch.setattr(getpass, "getuser", lambda: f"{SECRET}User")
    monkeypatch.setattr(platform, "node", lambda: f"{SECRET}Host.example.com")
    message = f"Error Code 1: cannot open /mnt/{SECRET}/w.bin as {SECRET}User on {SECRET}Host"
    reproducer = negation() if verdict in ("miscompile", "precision") else failure(message)
    settings = Settings(plugins=(f"/opt/{SECRET}/libp.so",))
    result = result_of(finding(reproducer, verdict), runtime=runtime, settings=settings, cure=cure(SECRET))
    files = unzipped(result, tmp_path)
    assert files.keys() == FILES
    for private in SECRET, "31337", str(tmp_path):
        assert not [name for name, data in files.items() if private.encode() in data]
    compile(files["repro.py"], "repro.py", "exec")


@pytest.mark.parametrize(
    ("message", "left"),
    [
        ('File "/home/ann lee/my work/run.py", line 3', 'File "run.py", line 3'),
        (r"cannot open C:\Users\Ann Lee\w.bin", "cannot open w.bin"),
        (r"cannot open \\server\share\w.bin", "cannot open w.bin"),
        ("'~/acme/w.bin', '../acme/w.bin', 'acme/v2/w.bin'", "'w.bin', 'w.bin', 'w.bin'"),
        ("I/O tensor: 3 / 4", "I/O tensor: 3 / 4"),
    ],
)
def test_folders_are_scrubbed(message, left):
    assert scrubbed(message) == left


def test_the_issue_fills_in_tensorrts_template():
    text = issue(negation(runs=10, failures=4), runtime=TENSORRT_10)
    assert text.startswith("# Neg gives wrong values in bf16 with TensorRT 10.16.0.72 on NVIDIA H100\n")
    sections = ["## Description", "## Environment", "## Relevant Files", "## Steps To Reproduce"]
    facts = ["580.65", "13.0", platform.python_version(), "y = Neg (x)", "expected -1, actual 0"]
    for part in *sections, *facts, "- building in fp32", "4 of 10 fresh", "polygraphy run", "trtexec --onnx":
        assert part in text


def test_the_issue_fills_in_the_rtx_template():
    text = issue(failure("Error Code 1: Myelin"), "build_failure")
    assert text.startswith("# [BUG] Neg fails to build in bf16 with TensorRT for RTX 1.6.1.120")
    for part in "**Describe the bug**", "**Steps to reproduce**", "**Expected behavior**", "1: Myelin":
        assert part in text


@pytest.mark.parametrize(("runs", "failures", "verified"), [(0, 0, False), (3, 0, False), (3, 0, True)])
def test_an_unverified_reproducer_says_so(runs, failures, verified):
    text = issue(negation(runs=runs, failures=failures), verified=verified)
    assert "[Unverified]" in text.splitlines()[0]
    assert "**Not verified:**" in text
    assert "It showed in" not in text


def test_the_emulator_is_not_passed_off_as_tensorrt():
    text = issue(negation(), runtime=Runtime("emulator", "1.32"))
    assert text.splitlines()[0].endswith("with bisect-trt's emulator")
    assert "did not run TensorRT" in text
    assert "1.32" not in text
    assert "did not run TensorRT" in issue(negation(), "precision", fallback="no GPU is visible")
    assert "did not run" not in issue(failure("boom"), "build_failure", fallback="no GPU is visible")


def test_a_precision_finding_points_to_the_cure():
    text = issue(negation(), "precision", cure=cure("n"))
    assert "This is not a TensorRT bug" in text
    assert "`fixed.onnx`" in text
    assert "[BUG]" not in text
    assert "`fixed.onnx`" not in issue(negation(), "precision")


def test_references_that_disagree_are_named():
    assert "evaluator disagrees" in issue(negation(references_agree=False))
    assert "evaluator" not in issue(negation(references_agree=None))


def test_large_constants_stay_out_of_the_issue():
    reproducer = negation()
    weights = onnx.numpy_helper.from_array(np.full((300, 300), 0.625, np.float32), "w")
    reproducer.model.graph.initializer.append(weights)
    text = issue(reproducer)
    assert "float[300,300] w" in text
    assert "0.625" not in text
    assert reproducer.model.graph.initializer[0] == weights


def test_names_stay_text_in_the_issue():
    name = AWKWARD + "\n```\n# <img src=x> [a](b) *c*"
    reproducer = negation("x", name, vanishes_with=(f"marking {name}",), message=name)
    found = replace(finding(reproducer), op_type=name)
    result = result_of(found)
    parser = MarkdownIt()
    tokens = parser.parse(issue_text(result, found, reproducer, zipped=True))
    plain = parser.parse(issue(negation(message="boom")))

    def kinds(parsed):
        return [(token.type, [child.type for child in token.children or []]) for token in parsed]

    assert kinds(tokens) == kinds(plain)
    commands = [token.content.strip() for token in tokens if token.info == "sh"]
    assert commands[1] == polygraphy_command(result, reproducer)
