"""The library, as its users call it."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from inspect import signature

import numpy as np
import onnx
import pytest

import bisect_trt
from bisect_trt import Emulator, InputError, Result, assert_healthy, bisect, bisect_each, triage
from bisect_trt.locate import suspects
from bisect_trt.options import Options
from bisect_trt.races import AFTER_OTHER_INPUTS
from bisect_trt.report.record import result_json
from bisect_trt.tensors.feeds import load_observed
from tests.planted import Crashes, FailsToBuild, Hangs, Planted, case, chain
from tests.reduce.in_process import stopping_at
from tests.shell import has_ended, wait_until

OVERFLOW, OVERFLOW_INPUTS, _ = case("layer_norm_pow")
QUIET = {"progress": False, "jobs": 1}


class Signing:
    """Each worker that runs a graph leaves a file named after its process."""

    def __init__(self, folder, seconds=0):
        self.folder, self.seconds = folder, seconds

    def run(self, model, feeds):
        (self.folder / str(os.getpid())).touch()
        time.sleep(self.seconds)
        return bisect_trt.Emulator().run(model, feeds)


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def unreduced(backend, **options):
    """Each probe of a crash or a hang costs a new process."""
    with stopping_at(triage, "minimize"):
        return bisect(*chain(1), "fp32", backend, **options, **QUIET)


CALLS = {
    "healthy": lambda: bisect(*chain(3), "fp16", "emulator", **QUIET),
    "untested": lambda: bisect(*chain(3), "fp16", **QUIET),
    "precision": lambda: bisect(OVERFLOW, OVERFLOW_INPUTS, "fp16", "emulator", **QUIET),
    "miscompile": lambda: bisect(*chain(3), "bf16", Planted("n1"), **QUIET),
    "build_failure": lambda: bisect(*chain(2), "fp16", FailsToBuild("n1"), **QUIET),
    "crash": lambda: unreduced(Crashes("n0")),
    "hang": lambda: unreduced(Hangs("n0"), timeout=0.3),
}


@pytest.mark.parametrize("verdict", CALLS)
def test_a_result_is_written_only_by_save_and_loads_back_whole(verdict, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    result = CALLS[verdict]()
    assert (result.verdict, list(tmp_path.iterdir()), capfd.readouterr()) == (verdict, [], ("", ""))

    loaded = Result.load(str(result.save("saved")))
    assert (result_json(loaded), str(loaded)) == (result_json(result), str(result))
    np.testing.assert_equal(loaded.records(), result.records())
    assert (loaded.cure and loaded.cure.model) == (result.cure and result.cure.model)
    for ours, theirs in zip(result.findings, loaded.findings, strict=True):
        assert theirs.model == ours.model
        for field in ("inputs", "expected") if ours.reproducer else ():
            np.testing.assert_equal(getattr(theirs.reproducer, field), getattr(ours.reproducer, field))
    assert str(result).splitlines()[0] in result._repr_html_()


def test_paths_and_objects_give_the_same_answer():
    model, feeds = onnx.load(OVERFLOW), load_observed(OVERFLOW_INPUTS)[0]
    before = model.SerializeToString(), {name: array.copy() for name, array in feeds.items()}
    from_objects = bisect(model, feeds, "fp16", "emulator", **QUIET)
    from_paths = bisect(str(OVERFLOW), str(OVERFLOW_INPUTS), "fp16", "emulator", **QUIET)
    assert from_objects.findings[0].node == "n11"
    assert from_objects.findings[0].model == from_paths.findings[0].model
    assert from_objects.keep_fp32 == from_paths.keep_fp32 != []
    np.testing.assert_equal((model.SerializeToString(), feeds), before)


def test_records_are_plain_rows_that_pandas_takes():
    records = CALLS["healthy"]().records()
    assert [row["node"] for row in json.loads(json.dumps(records))] == ["n0", "n1", "n2"]
    frame = pytest.importorskip("pandas").DataFrame(records)
    assert (len(frame), frame["max_abs"].dtype) == (3, np.float64)


def test_assert_healthy_passes_only_a_tested_and_healthy_model(capfd):
    assert assert_healthy(*chain(3), "fp16", backend="emulator").verdict == "healthy"
    with pytest.raises(AssertionError, match=r"(?s)Precision fault.*n11 \(Pow\)"):
        assert_healthy(OVERFLOW, OVERFLOW_INPUTS, "fp16", backend="emulator", jobs=1)
    with pytest.raises(AssertionError, match=r"Untested.*TensorRT was not run"):
        assert_healthy(*chain(3), "fp16", jobs=1)
    assert capfd.readouterr() == ("", "")


def test_a_progress_function_hears_each_step():
    events = []
    bisect(*chain(3), "fp16", "emulator", progress=events.append)
    assert list(dict.fromkeys(event.step for event in events)) == ["load", "run", "locate", "done"]


def test_later_calls_reuse_the_workers_until_they_are_closed(tmp_path):
    bisect(*chain(2), "fp16", Signing(tmp_path), **QUIET)
    bisect_each({"a": chain(3), "b": chain(4)}, "bf16", backend=Signing(tmp_path), **QUIET)
    (worker,) = [int(path.name) for path in tmp_path.iterdir()]
    bisect_trt.close_workers()
    wait_until(lambda: has_ended(worker))


def test_keyboard_interrupt_stops_the_busy_workers(tmp_path):
    def interrupt(thread):
        wait_until(lambda: any(tmp_path.iterdir()))
        signal.pthread_kill(thread, signal.SIGUSR1)

    # Not SIGINT itself, which a test run in the background ignores.
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt, args=[threading.main_thread().ident], daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        bisect(*chain(2), "fp16", Signing(tmp_path, seconds=600), **QUIET)
    signal.signal(signal.SIGUSR1, before)
    wait_until(lambda: all(has_ended(int(path.name)) for path in tmp_path.iterdir()))


def test_ctrl_c_during_the_search_for_precision_faults_keeps_a_miscompile():
    with stopping_at(suspects, "precision_faults"):
        result = bisect(OVERFLOW, OVERFLOW_INPUTS, "fp16", Planted("n20"), **QUIET)
    assert (result.verdict, result.stopped) == ("miscompile", True)
    assert [finding.node for finding in result.findings] == ["n20"]
    with stopping_at(suspects, "precision_faults"), pytest.raises(KeyboardInterrupt):
        bisect(OVERFLOW, OVERFLOW_INPUTS, "fp16", "emulator", **QUIET)


def test_a_script_with_no_main_guard_runs_once(tmp_path):
    script = f"""
import bisect_trt
class Mine:
    def run(self, model, feeds):
        return bisect_trt.Emulator().run(model, feeds)
print(bisect_trt.bisect({str(OVERFLOW)!r}, None, "bf16", Mine(), jobs=1).verdict)
"""
    (tmp_path / "script.py").write_text(script)
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True) == "healthy\n"


def test_one_bad_model_does_not_stop_the_others():
    cases = {"missing": ("none.onnx", None), "overflows": (OVERFLOW, OVERFLOW_INPUTS), "fine": chain(2)}
    checklist = bisect_each(cases, "fp16", backend="emulator", **QUIET)
    assert isinstance(checklist["missing"], InputError)
    assert (checklist["overflows"].verdict, checklist["fine"].verdict) == ("precision", "healthy")
    assert str(checklist).startswith("# 3 models: 1 failing, 1 not run, 1 passing")
    assert checklist._repr_markdown_() == str(checklist)
    with pytest.raises(InputError, match="label"):
        bisect_each([OVERFLOW])


def test_a_time_limit_stops_only_its_own_model(monkeypatch):
    stopped = replace(CALLS["healthy"](), stopped=True, seconds={"total": 5.1})
    monkeypatch.setattr("bisect_trt.api.run", lambda *_: stopped)
    cases = dict.fromkeys("ab", chain(1))
    assert bisect_each(cases, time_limit=5, **QUIET)["b"] is stopped
    assert "Interrupted" in str(bisect_each(cases, time_limit=60, **QUIET)["b"])


@pytest.mark.parametrize(
    "keywords",
    [
        {"precision": "half"},
        {"backend": Planted},
        {"jobs": True},
        {"jobs": 1.5},
        {"atol": "0.1"},
        {"rtol": float("nan")},
        {"time_limit": 0},
        {"shapes": [1, 3]},
        {"keep_fp32": 3},
        {"plugins": "none.so"},
        {"progress": "yes"},
        {"timelimit": 5},
    ],
    ids=str,
)
def test_a_bad_keyword_is_named(keywords):
    with pytest.raises(InputError, match=next(iter(keywords)).replace("_", "-?_?").rstrip("s")):
        bisect(*chain(1), **keywords)


def test_every_option_is_a_keyword_and_every_public_name_resolves():
    assert {"model", "inputs", "trtexec", *Options.__dataclass_fields__} == set(signature(bisect).parameters)
    assert all(getattr(bisect_trt, name).__name__ == name for name in bisect_trt.__all__)


def test_saving_does_not_replace_a_file_that_the_run_read(tmp_path):
    model, inputs, _ = case("layer_norm_pow")
    options = {"backend": "emulator", "progress": False}
    bisect(model, inputs, "fp16", **options).save(tmp_path)
    fixed = (tmp_path / "fixed.onnx").read_bytes()
    again = bisect(tmp_path / "fixed.onnx", inputs, **options)
    of_reproducer = bisect((tmp_path / "minimal.onnx"), [tmp_path / "inputs.json"], **options)
    for result in again, of_reproducer:
        with pytest.raises(InputError, match="would replace"):
            result.save(tmp_path)
    assert (tmp_path / "fixed.onnx").read_bytes() == fixed
    assert "paths_read" not in (again.save(tmp_path.with_name("other")) / "result.json").read_text()


class KeepsState(Planted):
    """A node also reads what the call before this one left, if that had other inputs."""

    def run(self, model, feeds):
        key, fed = model.SerializeToString(), b"".join(array.tobytes() for array in feeds.values())
        last, self.last = getattr(self, "last", None), (key, fed)
        is_left = last and last[0] == key and last[1] != fed
        return super().run(model, feeds) if is_left else Emulator().run(model, feeds)


def test_state_that_a_backend_keeps_between_calls_is_found():
    [finding] = bisect(*chain(6), "fp16", KeepsState("n3"), jobs=1, progress=False).findings
    assert (finding.nodes, finding.verified, finding.intermittent) == (("n3",), True, False)
    assert finding.reproducer.condition == AFTER_OTHER_INPUTS
