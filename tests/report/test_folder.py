import errno
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from bisect_trt.errors import InputError, MachineError
from bisect_trt.report import model_file
from bisect_trt.report.folder import (
    check_folder,
    finding_folder,
    has_zip,
    load_result,
    save_result,
    save_run,
)
from bisect_trt.report.layout import PROBES_FILE
from tests.report.saved_results import (
    AWKWARD,
    CASES,
    cure,
    failure,
    finding,
    negation,
    result_of,
    whole_result,
)

FORMAT_1 = CASES.parent / "results" / "format-1"
HEALTHY_FILES = {".bisect-trt.json", "report.html", "result.json", "tensors.json"}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def assert_same(loaded, result):
    # By their text, since NaN equals nothing.
    assert repr((loaded, loaded.tensors)) == repr((result, result.tensors))
    assert (loaded.cure and loaded.cure.model) == (result.cure and result.cure.model)
    for got, wanted in zip(loaded.findings, result.findings, strict=True):
        assert got.model == wanted.model
        for field in ("inputs", "expected") if wanted.reproducer else ():
            assert repr(getattr(got.reproducer, field)) == repr(getattr(wanted.reproducer, field))


@pytest.fixture
def saved(tmp_path):
    return save_result(whole_result(), tmp_path / "out")


@pytest.mark.parametrize(
    "result",
    [
        whole_result(),
        replace(whole_result(), include_data=True),
        result_of(),
        result_of(finding(negation(AWKWARD, dtype=ml_dtypes.bfloat16))),
        result_of(finding(failure("boom", inputs={}, expected={}, tolerances={}), "build_failure")),
    ],
)
def test_a_result_comes_back_whole(tmp_path, result):
    assert_same(load_result(save_result(result, tmp_path / "é b" / "out")), result)


def test_a_format_1_folder_opens():
    result = load_result(FORMAT_1)
    assert (result.verdict, result.tensors[0].max_abs) == ("miscompile", 4)
    assert result.findings[1].reproducer.inputs["x"].tolist() == [5, 6]
    assert result.cure.model.graph.node[0].op_type == result.findings[0].model.graph.node[0].op_type == "Neg"


def test_real_values_stay_private_unless_included(tmp_path):
    real = finding(negation(synthetic=False))
    result = result_of(real, finding(negation()), real, finding(None))
    places = [(finding_folder(result, index).as_posix(), has_zip(result, index)) for index in range(4)]
    assert places == [
        ("private", False),
        ("finding-2", True),
        ("finding-3/private", False),
        ("finding-4", False),
    ]
    names = contents(save_result(result, tmp_path)).keys()
    assert {name for name in names if "/" not in name} == HEALTHY_FILES
    assert [name for name in names if name.endswith(".zip")] == ["finding-2/reproducer.zip"]
    assert "--include-data" in (tmp_path / "private/issue.md").read_text()

    names = contents(save_result(replace(result, include_data=True), tmp_path)).keys()
    assert {"reproducer.zip", "finding-3/reproducer.zip"} < names
    assert not list(tmp_path.rglob("private"))


def test_a_new_result_replaces_only_the_old_one(saved):
    own = {"notes.txt": b"a", "finding-2/notes.txt": b"b", PROBES_FILE: b"c"}
    for name, data in own.items():
        (saved / name).write_bytes(data)
    (saved / "issue.md").unlink()
    check_folder(saved)
    files = contents(save_result(result_of(), saved))
    assert files.keys() == HEALTHY_FILES | own.keys()
    assert own.items() < files.items()


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("issue.md", "was changed"),
        ("finding-2/private/repro.py", "was changed"),
        ("input_7.bin", "was not written"),
        ("private", "was not written"),
        (".bisect-trt.json", "is damaged"),
    ],
)
def test_the_users_files_are_never_lost(saved, name, problem):
    (saved / name).write_text("mine")
    before = contents(saved)
    for action in check_folder, lambda folder: save_result(result_of(), folder):
        with pytest.raises(InputError, match=f"{name}' {problem}"):
            action(saved)
    assert contents(saved) == before


def test_a_link_is_not_followed(saved, tmp_path):
    shutil.move(saved / "finding-2", tmp_path / "kept")
    (saved / "finding-2").symlink_to(tmp_path / "kept")
    with pytest.raises(InputError, match="was not written"):
        save_result(result_of(), saved)
    assert (tmp_path / "kept/private/repro.py").exists()


def test_a_run_may_not_replace_its_own_inputs(saved, tmp_path):
    (tmp_path / "link.onnx").symlink_to(saved / "minimal.onnx")
    for source in saved / "fixed.onnx", tmp_path / "link.onnx", f"{saved}/../out/inputs.json":
        with pytest.raises(InputError, match="this run would replace"):
            check_folder(saved, [source])
        check_folder(saved / "again", [source])
    check_folder(saved, [saved / "mine.onnx"])
    assert not (saved / "again").exists()


@pytest.mark.parametrize("below", ["", "out"])
def test_a_file_is_no_folder(tmp_path, below):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is not a folder"):
        check_folder(tmp_path / "file" / below)
    with pytest.raises(InputError, match="cannot write"):
        save_result(result_of(), tmp_path / "file" / below)


@pytest.mark.parametrize(("code", "kind"), [(errno.EROFS, InputError), (errno.ENOSPC, MachineError)])
def test_a_disk_that_refuses_gives_one_line_and_keeps_the_old_result(saved, monkeypatch, code, kind):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    before = contents(saved)
    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    for action in check_folder, lambda folder: save_result(result_of(), folder):
        with pytest.raises(kind, match=f"^cannot write to .*: {os.strerror(code)}$"):
            action(saved)
    assert contents(saved) == before


def test_a_kill_at_any_step_leaves_no_mix_and_no_obstacle(saved, tmp_path, monkeypatch):
    """The folder is copied before each rename and deletion, as a kill there would leave it."""
    new_result = result_of(finding(negation("a", "b", (9, 8))))
    old, new = contents(saved), contents(save_result(new_result, tmp_path / "new"))
    copies = (tmp_path / f"killed-{number}" for number in itertools.count())

    def after_a_copy(step):
        return lambda *arguments: (shutil.copytree(saved, next(copies)), step(*arguments))

    with monkeypatch.context() as patch:
        for step in "replace", "unlink":
            patch.setattr(Path, step, after_a_copy(getattr(Path, step)))
        save_result(new_result, saved)
    killed = list(tmp_path.glob("killed-*"))
    assert len(killed) > len(old)
    for folder in killed:
        visible = {(name, data) for name, data in contents(folder).items() if not name.startswith(".")}
        (whole,) = [files for files in (old, new) if visible <= files.items()][:1]
        assert "result.json" not in dict(visible) or len(visible) == len(whole) - 1
        assert contents(save_result(new_result, folder)) == new


def test_two_saves_at_once_take_turns(tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(save_result, [whole_result(), result_of()] * 2, itertools.repeat(tmp_path)))
    check_folder(tmp_path)
    assert (load_result(tmp_path).verdict == "healthy") == (contents(tmp_path).keys() == HEALTHY_FILES)


def test_a_model_too_large_for_protobuf_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "MAX_MODEL_BYTES", 2000)
    weights = np.arange(1000, dtype=np.float32)
    result = result_of(cure=cure("n"))
    result.cure.model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    for _ in range(2):
        assert contents(save_result(result, tmp_path))["fixed.onnx.data"] == weights.tobytes()
    assert load_result(tmp_path).cure.model.graph.initializer[0].raw_data == weights.tobytes()
    assert contents(save_result(result_of(), tmp_path)).keys() == HEALTHY_FILES


@pytest.mark.parametrize("name", ["result.json", "tensors.json", "minimal.onnx", "inputs.json", "fixed.onnx"])
def test_a_damaged_file_is_named_in_one_line(saved, name):
    for damage in (saved / name).read_bytes()[:40], b"", b"[]", b"{}", None:
        (saved / name).unlink() if damage is None else (saved / name).write_bytes(damage)
        with pytest.raises(InputError, match=rf"^[^\n]*{name}[^\n]*\Z"):
            load_result(saved)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"format_version": 2}, "upgrade bisect-trt"),
        ({"verdict": "fine"}, "'fine'"),
        ({"probes": "3"}, "'3'"),
    ],
)
def test_a_record_that_is_newer_or_wrong_is_refused(saved, change, problem):
    path = saved / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=problem):
        load_result(saved)


def test_a_run_may_not_replace_the_weights_of_its_model(tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "MAX_MODEL_BYTES", 2000)
    result = result_of(cure=cure("n"))
    result.cure.model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1000), "w"))
    shutil.copy(save_result(result, tmp_path) / "fixed.onnx", tmp_path / "copy.onnx")
    with pytest.raises(InputError, match="this run would replace"):
        check_folder(tmp_path, [tmp_path / "copy.onnx"])


def run_of(model, root, number, inputs=()):
    aside = save_run(replace(whole_result(), probes=number), root / "out", root / model, inputs, True)
    return aside and aside.name


def test_each_model_keeps_its_latest_result(tmp_path):
    models = ["a/m.onnx", "b/m.onnx", "a/../a/m.onnx", "a/m.onnx", "c/a/m.onnx", "b/m.onnx"]
    asides = [run_of(model, tmp_path, number) for number, model in enumerate(models)]
    assert asides == [None, "out-a", "out-b", None, "out-a", "out-a-2"]
    kept = {folder.name: load_result(folder).probes for folder in tmp_path.iterdir()}
    assert kept == {"out": 5, "out-a": 3, "out-a-2": 4, "out-b": 1}


@pytest.mark.parametrize("is_edited", [True, False])
def test_setting_aside_spares_a_folder_that_was_edited_or_is_read(tmp_path, is_edited):
    for number, model in enumerate(["a/m.onnx", "b/m.onnx", "a/m.onnx"]):
        run_of(model, tmp_path, number)
    if is_edited:
        (tmp_path / "out-a/issue.md").write_text("mine")
    before = contents(tmp_path / "out-a")
    assert run_of("b/m.onnx", tmp_path, 3, [] if is_edited else [tmp_path / "out-a/fixed.onnx"]) == "out-a-2"
    assert contents(tmp_path / "out-a") == before


def test_a_released_folder_is_replaced_and_a_moved_project_knows_its_results(tmp_path):
    shutil.copytree(CASES.parent / "results/released-precision", tmp_path / "old/out")
    assert run_of("m.onnx", tmp_path / "old", 1) is None
    assert run_of("m.onnx", (tmp_path / "old").rename(tmp_path / "new"), 2) is None
    assert load_result(tmp_path / "new/out").probes == 2
