"""The command, run as a user runs it."""

import _thread
import html
import io
import json
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from markdown_it import MarkdownIt

from bisect_trt import Result
from bisect_trt.command import Command
from bisect_trt.options import Options
from bisect_trt.report.folder import save_run
from bisect_trt.tensors.feeds import load_observed
from bisect_trt.text import printable
from tests.planted import case, chain
from tests.shell import Shell, wait_until

OVERFLOW, OVERFLOW_INPUTS, _ = case("layer_norm_pow")
HEALTHY, HEALTHY_INPUTS, _ = case("ok_absorbed_mask")
EMULATOR = ("--backend", "emulator")
AWKWARD = "a'b\"c`d` $(touch pwned) [red]\x1b[2J\r\u202eé"

BACKENDS = """
import os, pathlib, sys, time
import bisect_trt

class Noisy:
    def __init__(self):
        print("from Python")
        os.write(1, b"from C")

    def run(self, model, feeds):
        print("from a worker")
        outputs = bisect_trt.Emulator().run(model, feeds)
        is_hit = any(node.op_type == "Identity" for node in model.graph.node)
        return {name: array * 3 + 1 if is_hit else array for name, array in outputs.items()}

class Stalls:
    def run(self, model, feeds):
        pathlib.Path("stalled").touch()
        time.sleep(600)

class StallsWhenReducing(Noisy):
    def run(self, model, feeds):
        is_whole = {"n0", "n4"} <= {node.name for node in model.graph.node}
        return super().run(model, feeds) if is_whole else Stalls().run(model, feeds)

def quits():
    sys.exit(1)
"""


def assert_one_line(done, status, words):
    errors = [line for line in done.stderr.splitlines() if not re.search(r"\d s\)$", line)]
    assert (done.returncode, done.stdout, len(errors)) == (status, "", 1), done.stderr
    assert errors[0].startswith("bisect-trt: ")
    assert words in errors[0]


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    (shell.folder / "backends.py").write_text(BACKENDS)
    return shell


def test_a_fault_is_found_found_again_and_gone_from_the_fixed_model(shell):
    arguments = (OVERFLOW, "--fp16", "--inputs", OVERFLOW_INPUTS, *EMULATOR)
    folder = shell.folder / "bisect-graph"
    done = shell.run(*arguments)
    assert done.returncode == 1
    assert done.stdout.startswith("Precision fault: graph in fp16 (emulator only: TensorRT was not run)")
    assert shlex.quote(f"--onnx_path={OVERFLOW}") in done.stdout
    assert "--onnx=bisect-graph/fixed.onnx" in done.stdout
    assert done.stderr.startswith("Loading the model")
    assert "precision at n11 (Pow)" in done.stderr
    first = Result.load(folder)

    (folder / "notes.txt").write_text("mine")
    again = shell.run(*arguments, "--json")
    assert (again.returncode, again.stdout) == (1, (folder / "result.json").read_text())
    assert Result.load(folder).findings[0].model == first.findings[0].model
    assert (folder / "notes.txt").read_text() == "mine"

    fixed = ("bisect-graph/fixed.onnx", "--reference", OVERFLOW, "--inputs", OVERFLOW_INPUTS, *EMULATOR)
    assert_one_line(shell.run(*fixed, "--out", folder), 2, "this run would replace")
    cured = shell.run(*fixed)
    assert (cured.returncode, cured.stdout.split(" (")[0]) == (0, "Healthy: fixed in fp16")


def test_with_no_gpu_a_healthy_model_is_untested(shell):
    done = shell.run(HEALTHY, "--fp16", "--inputs", HEALTHY_INPUTS)
    assert done.returncode == 3
    assert done.stdout.startswith("Untested: graph in fp16 (emulator only: TensorRT was not run)")


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"])
def test_a_named_backend_never_falls_back(shell, backend):
    assert_one_line(shell.run(HEALTHY, "--fp16", "--backend", backend), 3, "")
    assert not (shell.folder / "bisect-graph").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--fp16"], 2, "Missing argument"),
        ([HEALTHY, "--fp17"], 2, "--fp16"),
        ([HEALTHY, "--jobs", "many"], 2, "--jobs"),
        ([HEALTHY, "--jobs", "0"], 2, "from 1 to 256"),
        ([HEALTHY, "--fp16", "--bf16"], 2, "one precision"),
        ([HEALTHY, "--shape", "1x3"], 2, "1x3"),
        ([HEALTHY, "--shape", "x:1x3", "--shape", "x:2x3"], 2, "two shapes"),
        ([HEALTHY, "--backend", "trt"], 2, "Unknown backend"),
        ([HEALTHY, "--backend", "backends:quits"], 3, "SystemExit"),
        ([HEALTHY, HEALTHY, *["--inputs", "in.json"] * 3], 2, "once for each"),
        ([AWKWARD.replace("\r", ""), *EMULATOR], 2, "[red]\\x1b[2J\\u202eé"),
        (["backends.py", *EMULATOR], 2, "not an ONNX model"),
        ([HEALTHY, "--inputs", "backends.py", *EMULATOR], 2, "backends.py"),
        ([HEALTHY, "--out", "backends.py", *EMULATOR], 2, "not a folder"),
    ],
)
def test_a_bad_call_gets_one_line(shell, arguments, status, words):
    assert_one_line(shell.run(*arguments), status, words)


def test_a_read_only_folder_is_refused(shell):
    (shell.folder / "locked").mkdir(0o555)
    # Permissions do not stop root, but not even root can make a file in /proc.
    out = "/proc/bisect" if os.geteuid() == 0 else "locked"
    assert_one_line(shell.run(HEALTHY, "--out", out, *EMULATOR), 2, "cannot write")


def test_a_full_disk_is_no_answer_and_leaves_no_half_result(shell):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert_one_line(shell.run(HEALTHY, *EMULATOR, preexec_fn=limit_file_size), 3, "cannot write")
    assert list((shell.folder / "bisect-graph").iterdir()) == []


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_stdout_is_no_answer(shell):
    with Path("/dev/full").open("w") as full:
        assert_one_line(shell.run(HEALTHY, *EMULATOR, stdout=full), 3, "stdout")


@pytest.mark.parametrize("arguments", [(HEALTHY, *EMULATOR), (HEALTHY, *EMULATOR, "--json"), ("--help",)])
def test_a_reader_that_has_left_does_not_change_the_status(shell, arguments):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        assert shell.run(*arguments, stdout=pipe, stderr=pipe).returncode == 0


def test_closed_streams_do_not_change_the_status(shell):
    assert shell.run(HEALTHY, *EMULATOR, preexec_fn=lambda: os.closerange(0, 3)).returncode == 0


def test_an_ascii_locale_spells_out_other_characters(shell):
    model, _ = chain(2)
    model.graph.node[-1].output[0] = model.graph.output[0].name = "出力"
    onnx.save(model, shell.folder / "modèle.onnx")
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = shell.run("modèle.onnx", *EMULATOR, env=env)
    assert (done.returncode, done.stdout.isascii()) == (0, True)
    assert "\\u51fa\\u529b" in done.stdout
    assert Result.load(shell.folder / "bisect-modèle").outputs[0].name == "出力"


def test_json_is_alone_on_stdout_when_a_backend_prints(shell):
    onnx.save(chain(5)[0], shell.folder / "model.onnx")
    done = shell.run("model.onnx", "--backend", "backends:Noisy", "--json", "--jobs", "1")
    assert (done.returncode, done.stdout) == (1, (shell.folder / "bisect-model/result.json").read_text())
    assert json.loads(done.stdout)["verdict"] == "miscompile"
    assert "from Python" in done.stderr
    assert "from C" in done.stderr


def test_inputs_are_made_up_in_the_shape_given(shell):
    model, _ = chain(2)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, shell.folder / "model.onnx")
    done = shell.run("model.onnx", "--bf16", "--shape", "x:5x8", *EMULATOR)
    assert (done.returncode, "inputs were made up" in done.stdout) == (0, True)
    assert Result.load(shell.folder / "bisect-model").tensors[0].shape == (5, 8)


def test_the_spelling_of_an_inputs_file_does_not_matter(shell):
    feeds = {name: array.round() for name, array in load_observed(HEALTHY_INPUTS)[0].items()}
    text = json.dumps({name: array.tolist() for name, array in feeds.items()}, indent=1)
    spellings = {
        "plain": text.encode(),
        "byte-order mark": text.encode("utf-8-sig"),
        "utf-16": text.encode("utf-16"),
        "crlf": text.replace("\n", "\r\n").encode(),
        "whole numbers": re.sub(r"\.0\b", "", text).encode(),
    }
    assert len(set(spellings.values())) == len(spellings)
    (shell.folder / "données d'été").mkdir()
    for name, data in spellings.items():
        shutil.copy(HEALTHY, shell.folder / f"{name}.onnx")
        (shell.folder / "données d'été" / f"{name}.json").write_bytes(data)
    models = [f"{name}.onnx" for name in spellings]
    done = shell.run(*models, "--fp16", "--inputs", "données d'été/{name}.json", "--json", *EMULATOR)
    first, *others = (record["outputs"] for record in json.loads(done.stdout))
    assert (done.returncode, others) == (0, [first] * 4)


def test_help_is_grouped_fits_80_columns_and_imports_nothing_heavy(shell):
    done = shell.run("--help", env={"COLUMNS": "80", "PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert not re.search(r"…|<(bool|list|int|str|float|path)", done.stdout, re.IGNORECASE)
    for part in "Precision", "Data", "Engine", "Output", "Examples:", "Exit status":
        assert part in done.stdout
    assert not re.search(r"\b(numpy|onnx|loky|jinja2)\b", done.stderr)
    bare = shell.run(env={"COLUMNS": "80"})
    assert (bare.returncode, bare.stdout) == (2, done.stdout)
    assert shell.run("--version").stdout.startswith("bisect-trt 0.")


def test_awkward_names_stay_text(shell):
    model = onnx.load(OVERFLOW)
    for node in model.graph.node:
        node.name += AWKWARD
        for names in node.input, node.output:
            names[:] = [name + AWKWARD if re.fullmatch(r"t\d+", name) else name for name in names]
    model.graph.output[0].name += AWKWARD
    del model.graph.value_info[:]
    onnx.save(model, shell.folder / f"{AWKWARD}.onnx")
    done = shell.run(f"{AWKWARD}.onnx", "--fp16", "--inputs", OVERFLOW_INPUTS, "--out", "o", *EMULATOR)
    issue, script = ((shell.folder / "o" / name).read_bytes().decode() for name in ("issue.md", "repro.py"))
    assert done.returncode == 1
    for text in done.stdout, done.stderr, issue, script:
        assert text.replace("\n", "").isprintable()
    assert f"n11{printable(AWKWARD)}" in done.stderr
    assert "[red]\\x1b[2J" in done.stdout
    compile(script, "repro.py", "exec")

    tokens = MarkdownIt().parse(issue)
    prose = [child.content for token in tokens for child in token.children or () if child.type == "text"]
    assert not any("pwned" in text for text in prose)
    page = (shell.folder / "o/report.html").read_text("utf-8")
    commands = [token.content for token in tokens if token.info == "sh"]
    commands += map(html.unescape, re.findall(r">(python -m modelopt[^<]*)<", page))
    assert len(commands) == 4
    for command in commands:
        echoed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"], cwd=shell.folder)
        assert echoed.decode().split("\0")[:-1] == shlex.split(command)
    assert not (shell.folder / "pwned").exists()


# A terminal sends Ctrl-C to the workers too.
@pytest.mark.parametrize(
    ("by", "send"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGHUP, os.killpg)]
)
def test_an_interrupt_before_the_verdict_is_no_answer(shell, by, send, request):
    # The tests may themselves run under nohup.
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL)))
    done = shell.interrupt(HEALTHY, "--backend", "backends:Stalls", "--jobs", "1", by=by, send=send)
    assert_one_line(done, 3, "Interrupted")


@pytest.mark.parametrize("models", [[OVERFLOW], [OVERFLOW, HEALTHY]])
def test_an_interrupt_while_saving_loses_no_result_and_begins_no_other_model(
    models, tmp_path, monkeypatch, request
):
    # A shell's background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    heard = threading.Event()

    def interrupted(*arguments, **keywords):
        # Until the main thread has begun to wait.
        time.sleep(0.5)
        _thread.interrupt_main()
        assert heard.wait(30)
        return save_run(*arguments, **keywords)

    monkeypatch.setattr("bisect_trt.command.save_run", interrupted)
    options = Options("fp16", "emulator", progress=False)
    call = Command(list(map(Path, models)), [Path("inputs.json")], tmp_path, True, options, heard)
    assert call.execute(io.StringIO()) == 1
    (saved,) = tmp_path.rglob("result.json")
    assert Result.load(saved.parent).findings[0].verified


def test_several_models_end_in_one_checklist(shell):
    (shell.folder / "broken.onnx").write_text("no model")
    arguments = (OVERFLOW, "broken.onnx", HEALTHY, "--fp16", "--inputs", "inputs.json", *EMULATOR)
    top = shell.folder / "bisect-models"
    done = shell.run(*arguments)
    assert (done.returncode, done.stdout) == (1, (top / "checklist.md").read_text())
    assert done.stdout.startswith("# 3 models: 1 failing, 1 not run, 1 passing")
    assert "Model 3 of 3" in done.stderr
    assert Result.load(top / "layer_norm_pow-graph").findings[0].node == "n11"
    assert Result.load(top / "ok_absorbed_mask-graph").verdict == "healthy"

    again = shell.run("broken.onnx", HEALTHY, "--inputs", "none", "--inputs", HEALTHY_INPUTS, *EMULATOR)
    assert (again.returncode, again.stdout) == (2, (top / "checklist.md").read_text())

    (top / "checklist.md").write_text("- [x] ticked by me")
    assert_one_line(shell.run(*arguments), 2, "checklist.md")
    assert (top / "checklist.md").read_text() == "- [x] ticked by me"


def test_each_of_several_models_gets_a_folder_of_its_own(shell):
    onnx.save(chain(5)[0], shell.folder / "private.onnx")
    done = shell.run("private.onnx", "private.onnx", "--json", "--out", ".", *EMULATOR)
    folders = [record["folder"] for record in json.loads(done.stdout)]
    assert len(set(folders)) == 2
    assert [Result.load(shell.folder / folder).verdict for folder in folders] == ["healthy"] * 2


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_while_workers_are_launched_leaves_no_traceback(shell, workers):
    onnx.save(chain(5)[0], shell.folder / "a.onnx")

    def has_launched(process):
        return sum("--process-name" in child.cmdline() for child in process.children()) >= workers

    arguments = ["a.onnx", "--backend", "backends:Stalls", "--jobs", 16]
    assert_one_line(shell.interrupt(*arguments, send=os.killpg, when=has_launched), 3, "Interrupted")


@pytest.mark.parametrize(("backend", "status"), [("Stalls", 3), ("StallsWhenReducing", 1)])
def test_ctrl_c_stops_all_models_and_keeps_what_was_found(shell, backend, status):
    onnx.save(chain(5)[0], shell.folder / "a.onnx")
    onnx.save(chain(5)[0], shell.folder / "b.onnx")
    # With more jobs, a reduction can start before the fault is located.
    arguments = ["a.onnx", "b.onnx", "--backend", f"backends:{backend}", "--json", "--jobs", 2]
    done = shell.interrupt(*arguments, send=os.killpg)
    first, second = json.loads(done.stdout)
    assert done.returncode == status
    assert "Interrupted" in second["error"]
    assert "Model 2" not in done.stderr
    assert first.get("stopped") if status == 1 else "Interrupted" in first["error"]


def test_what_a_killed_run_leaves_is_removed_by_the_next_and_nothing_else(shell):
    process = shell.start(HEALTHY, "--backend", "backends:Stalls", "--jobs", "1")
    wait_until((shell.folder / "stalled").exists)
    (shell.temporary / "bisect-trt-of-the-user").mkdir()
    in_use = set(shell.temporary.iterdir())
    shell.start(HEALTHY, *EMULATOR).communicate()
    assert set(shell.temporary.iterdir()) == in_use and len(in_use) > 1
    (shell.temporary / "bisect-trt-of-the-user").rmdir()
    process.kill()
    process.communicate()
    assert list(shell.temporary.iterdir())
    assert shell.run(HEALTHY, *EMULATOR).returncode == 0


def test_no_model_replaces_what_another_in_the_call_needs(shell):
    shell.run(OVERFLOW, "--fp16", "--inputs", OVERFLOW_INPUTS, "--out", "out/graph", *EMULATOR)
    cure = (shell.folder / "out/graph/fixed.onnx").read_bytes()
    done = shell.run(OVERFLOW, "out/graph/fixed.onnx", "--out", "out", "--json", *EMULATOR)
    assert "this run would replace" in json.loads(done.stdout)[0]["error"]
    for inputs in "out/graph/*.json", "x:out/graph/input_0.bin":
        done = shell.run(OVERFLOW, "--inputs", inputs, "--out", "out/graph", *EMULATOR)
        assert_one_line(done, 2, "this run would replace")
    assert (shell.folder / "out/graph/fixed.onnx").read_bytes() == cure


def test_a_model_of_the_same_name_sets_the_earlier_result_aside(shell):
    for folder, length in ("a", 2), ("b", 3), ("b", 4):
        (shell.folder / folder).mkdir(exist_ok=True)
        onnx.save(chain(length)[0], shell.folder / folder / "model.onnx")
        done = shell.run(f"{folder}/model.onnx", *EMULATOR)
        assert ("which is now in bisect-model-a" in done.stderr) == (length == 3)
    results = {folder.name: Result.load(folder).node_count for folder in shell.folder.glob("bisect-*")}
    assert results == {"bisect-model": 4, "bisect-model-a": 2}


def test_a_pattern_of_samples_is_found_beside_each_model(shell):
    model, feeds = chain(2)
    for name, count in ("a", 2), ("b", 3):
        (shell.folder / "zoo" / name).mkdir(parents=True)
        onnx.save(model, shell.folder / f"zoo/{name}.onnx")
        for number in range(count):
            np.savez(shell.folder / f"zoo/{name}/{number}.npz", **feeds)
    done = shell.run("zoo/a.onnx", "zoo/b.onnx", "--inputs", "{name}/*.npz", "--json", *EMULATOR)
    assert [record["samples"] for record in json.loads(done.stdout)] == [2, 3]
