import os
import re
import shlex
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from bisect_trt.report.bindings import output_types
from bisect_trt.report.bundle import write_bundle
from bisect_trt.report.commands import (
    autocast_command,
    cure_commands,
    modelopt_option,
    polygraphy_command,
    trtexec_command,
    trtexec_cure_command,
)
from bisect_trt.report.issue import issue_text
from bisect_trt.report.patterns import patterns_for
from bisect_trt.report.shell import command_line
from bisect_trt.result import Cure, Element, QuantizerRow, Rescale
from bisect_trt.settings import Runtime, Settings, ShapeRange
from bisect_trt.tensors.write import outputs_json
from bisect_trt.trtexec.call import read_call
from tests.report.saved_results import (
    AWKWARD,
    CASES,
    MYELIN_ERROR,
    TENSORRT_10,
    TENSORRT_11,
    WEAK,
    cure,
    failure,
    finding,
    needs_rtx,
    negation,
    result_of,
)

PROFILE = (ShapeRange("x", (1,), (2,), (8,)),)


def open_axis(**changes):
    reproducer = negation(**changes)
    for value in *reproducer.model.graph.input, *reproducer.model.graph.output:
        value.type.tensor_type.shape.dim[0].dim_param = "n"
    return reproducer


def shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    return subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)


def written(reproducer, folder, verdict="miscompile"):
    result = result_of(finding(reproducer, verdict))
    write_bundle(result, result.findings[0], folder, zipped=False)
    return polygraphy_command(result, reproducer)


@pytest.mark.parametrize(
    ("reproducer", "check"),
    [
        (negation(AWKWARD, AWKWARD.replace("\n", " "), (1, 2, float("inf"))), "--atol"),
        pytest.param(negation(values=(1, float("nan"))), "--compare-func-script", marks=needs_rtx),
    ],
)
@pytest.mark.parametrize(("first", "passes"), [(-1.029, True), (0, False)])
def test_polygraphy_passes_just_a_right_engine(tmp_path, reproducer, check, first, passes):
    """Saved outputs stand in for the engine's."""
    command = written(reproducer, tmp_path)
    assert check in command
    ((name, expected),) = reproducer.expected.items()
    (tmp_path / "actual.json").write_bytes(outputs_json({name: np.float32([first, *expected[1:]])}, "trt"))
    command = command.replace(" --trt ", " ").replace("--load-outputs", "--load-outputs actual.json")
    done = shell(command, tmp_path)
    assert (done.returncode == 0, "Traceback" in done.stderr) == (passes, False), done.stdout
    assert ("PASSED" if passes else "FAILED") in done.stdout
    assert not (tmp_path / "pwned").exists()


@needs_rtx
def test_polygraphy_shows_a_build_failure_with_tf32_off(tmp_path):
    model = onnx.load(CASES / "or_cast_build/graph.onnx")
    command = written(failure(MYELIN_ERROR, model=model, inputs={}), tmp_path, "build_failure")
    done = shell(command, tmp_path)
    assert done.returncode != 0
    assert "MyelinCheckException" in done.stdout + done.stderr
    assert re.search(r"Flags +\| \[(STRONGLY_TYPED)?\]", done.stdout)


def changed_mismatch(**changes):
    return negation(mismatch=replace(negation().mismatch, **changes))


@pytest.mark.parametrize(
    ("reproducer", "by_flags"),
    [
        (changed_mismatch(elements=(), actual_shape=(1, 4)), True),
        (changed_mismatch(elements=(), actual_dtype="int32"), False),
        (changed_mismatch(elements=(Element((0,), -1, float("nan")),)), True),
        (changed_mismatch(elements=(Element((0,), -1, -1.035),)), False),
        (negation(y="--y"), False),
        (negation(y="y\nprint(1)"), False),
    ],
)
def test_repro_compares_where_polygraphy_flags_cannot(reproducer, by_flags):
    assert ("--atol" in polygraphy_command(result_of(), reproducer)) == by_flags


def test_polygraphy_takes_the_settings():
    result = result_of(runtime=TENSORRT_10, settings=replace(WEAK, plugins=("/home/ann/libp.so",)))
    assert polygraphy_command(result, failure("boom", keep_fp32=("n",))) == (
        "polygraphy run minimal.onnx --trt --fp16 --tf32 --builder-optimization-level 5"
        " --pool-limit workspace:64M --plugins ./libp.so --trt-config-postprocess-script repro.py:configure"
        " --load-inputs inputs.json"
    )


@pytest.mark.parametrize(
    ("runtime", "settings", "options"),
    [
        (TENSORRT_10, Settings(), "--stronglyTyped --noTF32 --loadInputs=x:input_0.bin --dumpOutput"),
        (Runtime("emulator"), Settings(tf32=True), "--stronglyTyped --loadInputs=x:input_0.bin --dumpOutput"),
        (
            TENSORRT_10,
            WEAK,
            "--fp16 --builderOptimizationLevel=5 --memPoolSize=workspace:64 --loadInputs=x:input_0.bin"
            " --dumpOutput",
        ),
        (
            TENSORRT_11,
            Settings(),
            "--noTF32 --loadInputs=x:input_0.bin --dumpOutput --loadRefOutputs=y:expected_0.bin"
            " --accuracyAlgorithm=l0 --atol=0.01 --rtol=0.02 --accuracyThreshold=0.125",
        ),
    ],
)
def test_trtexec_fits_the_version(runtime, settings, options):
    command = trtexec_command(result_of(runtime=runtime, settings=settings), negation())
    assert command == f"trtexec --onnx=minimal.onnx {options}"


@pytest.mark.parametrize(("name", "given"), [("in:0", "in:0"), ("a,b'c", "a*c"), ("$(x) `y`", "$(x) `y`")])
def test_trtexec_is_given_names_that_it_can_split(name, given):
    assert f"--loadInputs={given}:input_0.bin" in shlex.split(trtexec_command(result_of(), negation(name)))


def test_every_command_is_one_printable_line():
    patterns = tuple(patterns_for([AWKWARD, "\x1b[2J"], []))
    result = result_of(runtime=TENSORRT_11, cure=replace(cure(AWKWARD), autocast=patterns))
    reproducer = negation(AWKWARD, "y\r\x1b")
    commands = [command(result, reproducer) for command in (polygraphy_command, trtexec_command)]
    commands += [autocast_command(result), trtexec_cure_command(result)]
    assert all(command and command.isprintable() for command in commands)


def test_the_cure_command_is_whole():
    settings = replace(WEAK, plugins=("/opt/my plugins/p.so",), profile=PROFILE)
    cured = Cure(("y_neg",), (), 0.004, open_axis().model, shapes={"x": (4,)})
    result = result_of(runtime=TENSORRT_10, settings=settings, cure=cured)
    assert trtexec_cure_command(result, Path("out")) == (
        "trtexec --onnx=out/fixed.onnx --fp16 --precisionConstraints=obey"
        " --layerPrecisions=y_neg:fp32 --layerOutputTypes=y_neg:fp32"
        " --builderOptimizationLevel=5 --memPoolSize=workspace:64 '--staticPlugins=/opt/my plugins/p.so'"
        " --minShapes=x:1 --optShapes=x:2 --maxShapes=x:8 --shapes=x:4 --saveEngine=out/fixed.engine"
    )


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({"profile": ()}, "--noTF32 --shapes=x:4"),
        (
            {"profile": (ShapeRange("x", (1,), (8,), (8,)),), "settings": Settings(optimization_level=0)},
            "--noTF32 --builderOptimizationLevel=0 --minShapes=x:1 --optShapes=x:8 --maxShapes=x:8"
            " --shapes=x:4",
        ),
    ],
)
def test_a_cure_replaces_the_profile_and_the_settings(changes, flags):
    cured = Cure((), (), 0.004, open_axis().model, shapes={"x": (4,)}, **changes)
    result = result_of(runtime=TENSORRT_11, settings=Settings(profile=PROFILE), cure=cured)
    assert trtexec_cure_command(result) == f"trtexec --onnx=fixed.onnx {flags} --saveEngine=fixed.engine"


def test_modelopts_quantizer_is_told_to_leave_out_the_readers():
    rows = tuple(QuantizerRow(f"q{i}", "t", "INT8", False, (f"/block.{i}/MatMul",)) for i in range(3))
    cured = replace(cure(), unquantized=("q0", "q2"))
    option = modelopt_option(result_of(cure=cured, quantizers=rows))
    assert option == r"--nodes_to_exclude '/block\.(0|2)/MatMul$'"
    rescaled = replace(cured, rescaled=(Rescale("q1", 1, 2),))
    assert modelopt_option(result_of(cure=rescaled, quantizers=rows)) == ""


def test_no_cure_has_no_command():
    assert cure_commands(result_of(), Path()) == {}


def test_the_issue_and_its_commands_carry_the_profile():
    reproducer = open_axis(profile=PROFILE)
    found = finding(reproducer)
    result = result_of(found, runtime=TENSORRT_10)
    text = issue_text(result, found, reproducer, zipped=True)
    assert "'x': min [1], opt [2], max [8], run at [4]" in text
    assert "--trt-min-shapes 'x:[1]' --trt-opt-shapes 'x:[2]' --trt-max-shapes 'x:[8]'" in text
    options = read_call(None, None, trtexec_command(result, reproducer)).options
    assert [options.min_shapes, options.opt_shapes, options.max_shapes, options.shapes] == [
        {"x": (size,)} for size in (1, 2, 8, 4)
    ]


@needs_rtx
def test_polygraphy_builds_for_the_profile(tmp_path):
    done = shell(written(open_axis(profile=PROFILE), tmp_path), tmp_path)
    assert "x [min=[1], opt=[2], max=[8]]" in done.stdout
    assert "Finished engine building" in done.stdout


def test_the_tactics_travel_with_the_reproducer(tmp_path):
    reproducer = negation(tactics=b"timings", condition="with fallback kernels")
    result = result_of(finding(reproducer), runtime=TENSORRT_10)
    write_bundle(result, result.findings[0], tmp_path, zipped=True)
    assert zipfile.Path(tmp_path / "reproducer.zip", "timing.cache").read_bytes() == b"timings"
    text = (tmp_path / "issue.md").read_text()
    for part in "--load-timing-cache timing.cache", "--timingCacheFile=timing.cache", "only with fallback":
        assert part in text


@pytest.mark.parametrize("tf32", [False, True])
def test_only_a_variable_turns_tf32_off_on_rtx(tf32):
    result = result_of(settings=Settings(tf32=tf32), cure=cure())
    commands = [command(result, negation()) for command in (polygraphy_command, trtexec_command)]
    for command in *commands, trtexec_cure_command(result):
        assert ("NVIDIA_TF32_OVERRIDE=0 " in command) != tf32


@pytest.mark.parametrize(
    ("symbol", "flag"),
    [(b"getCreators", "dynamic"), (b"getPluginCreators", "dynamic"), (b"initLibMyPlugins", "static")],
)
def test_a_plugin_library_gets_the_flag_that_loads_it(tmp_path, symbol, flag):
    (tmp_path / "p.so").write_bytes(b"\x7fELF\0" + symbol + b"\0")
    result = result_of(runtime=TENSORRT_10, settings=Settings(plugins=(str(tmp_path / "p.so"),)))
    assert f" --{flag}Plugins=./p.so " in trtexec_command(result, negation())
    assert bool(polygraphy_command(result, negation())) == (flag == "static")


@pytest.mark.parametrize(
    ("word", "written"),
    [
        (r"--onnx=C:\m\a.onnx", r"--onnx=C:\m\a.onnx"),
        (r"--onnx=C:\my models\a.onnx", r'"--onnx=C:\my models\a.onnx"'),
        (r"/a\.(1|2)/Pow$", r'"/a\.(1|2)/Pow$"'),
        ("C:\\my models\\", r'"C:\my models\\"'),
        ('%PATH% "&', r'^"^%PATH^% \^"^&^"'),
    ],
)
def test_commands_are_quoted_for_cmd_on_windows(monkeypatch, word, written):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        line = command_line(["tool", word], ["A=1"])
    assert line == f'set "A=1" && tool {written}'


def test_a_16_bit_output_with_wrong_values_keeps_its_declared_type():
    reproducer = negation(dtype=np.float16)
    against_fp32 = replace(reproducer, mismatch=replace(reproducer.mismatch, dtype="float32"))
    assert output_types(against_fp32) == {"y": "float16"}
