import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from bisect_trt.report.bindings import output_types
from bisect_trt.report.bundle import write_bundle
from bisect_trt.report.commands import (
    autocast_command,
    polygraphy_command,
    trtexec_command,
    trtexec_cure_options,
)
from bisect_trt.result import Element
from bisect_trt.settings import Runtime, Settings
from bisect_trt.tensors.write import outputs_json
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


def test_autocast_excludes_exactly_the_cured_nodes():
    names = [AWKWARD, "-/layer.0/Pow"]
    words = shlex.split(autocast_command(result_of(cure=cure(*names))))
    patterns = words[words.index("--nodes_to_exclude") + 1 :]
    others = ["-/layer_0/Pow", "-/layer.0/Pow_1"]
    assert [name for name in names + others if any(re.match(p, name) for p in patterns)] == names
    assert not any(pattern.startswith("-") for pattern in patterns)
    assert words[words.index("--low_precision_type") + 1] == "bf16"


def test_every_command_is_one_printable_line():
    result = result_of(runtime=TENSORRT_11, settings=WEAK, cure=cure(AWKWARD, "\x1b[2J"))
    reproducer = negation(AWKWARD, "y\r\x1b", keep_fp32=(AWKWARD,))
    commands = [command(result, reproducer) for command in (polygraphy_command, trtexec_command)]
    assert all(map(str.isprintable, [*commands, autocast_command(result), trtexec_cure_options(result)]))


def test_a_weakly_typed_cure_pins_layers():
    assert trtexec_cure_options(result_of(runtime=TENSORRT_10, settings=WEAK, cure=cure("a", "b"))) == (
        "--onnx=fixed.onnx --fp16 --precisionConstraints=obey"
        " --layerPrecisions=a:fp32,b:fp32 --layerOutputTypes=a:fp32,b:fp32"
        " --builderOptimizationLevel=5 --memPoolSize=workspace:64"
    )


def test_a_cure_that_marks_a_tensor_is_only_in_the_fixed_model():
    result = result_of(runtime=TENSORRT_11, cure=replace(cure(), mark_outputs=("t",)))
    assert (autocast_command(result), trtexec_cure_options(result)) == ("", "--onnx=fixed.onnx --noTF32")
    assert (autocast_command(result_of()), trtexec_cure_options(result_of())) == ("", "")


def test_a_16_bit_output_with_wrong_values_keeps_its_declared_type():
    reproducer = negation(dtype=np.float16)
    against_fp32 = replace(reproducer, mismatch=replace(reproducer.mismatch, dtype="float32"))
    assert output_types(against_fp32) == {"y": "float16"}
