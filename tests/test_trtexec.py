"""A trtexec command, as people paste it."""

import re
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from bisect_trt import Result, bisect
from bisect_trt.errors import InputError
from bisect_trt.options import Options
from bisect_trt.settings import ShapeRange
from bisect_trt.trtexec.call import read_call
from tests.planted import case
from tests.shell import Shell

FP16 = {"precision": "fp16"}
OBEY = "--fp16 --precisionConstraints=obey"


def read(line, model=None, inputs=None, **keywords):
    return read_call(model, inputs, line, **keywords)


def pinned(**shapes):
    return dict.fromkeys(("shapes", "min_shapes", "opt_shapes", "max_shapes"), shapes)


@pytest.mark.parametrize(
    "line",
    [
        "trtexec --onnx='my m.onnx' --fp16 --shapes=in:0:1x3",
        "--onnx=my\\ m.onnx --fp16 --shapes=\\'in:0\\':1x3",
        "$ sudo /opt/trt/trtexec \\\n  '--onnx=my m.onnx' \\ \r\n --fp16 --shapes=in:0:\\\n1x3\n",
        '"C:\\Program Files\\TensorRT\\trtexec.exe" ^\r\n --onnx="my m.onnx" --fp16 "--shapes=\'in:0\':1x3"',
        "& .\\trtexec.exe `\n --onnx='my m.onnx' `\n --fp16 --shapes=in:0:1x3",
        "&&&& RUNNING TensorRT.trtexec [TensorRT v101600] [b72] # ./trtexec --onnx=my m.onnx --fp16"
        " --shapes='in:0':1x3",
        "docker run --gpus all image trtexec --onnx 'my m.onnx' --fp16 --shapes in:0:1x3 2>&1 | tee log",
        "CUDA_MODULE_LOADING=LAZY trtexec --onnx=\u201cmy m.onnx\u201d \u2013fp16 --shapes=in:0:1x3 # --int8",
        "trtexec --onnx='my m.onnx' --fp16 --shapes=in:0:1x3 --saveEngine=a --useCudaGraph --sparsity=disable"
        " --inputIOFormats=fp32:chw --builderOptimizationLevel=-1 > log",
    ],
)
def test_every_spelling_gives_the_same_call(line):
    options = Options(**FP16, allow_tf32=True, **pinned(**{"in:0": (1, 3)}))
    assert read(line) == (Path("my m.onnx"), None, options)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--verbose", {}),
        ("tensorrt_rtx --useGpu --specializeStrategyDS=eager --rtxCudaGraphStrategy=disable", {}),
        ("--noTF32 --bf16", {"precision": "bf16", "allow_tf32": False}),
        ("NVIDIA_TF32_OVERRIDE=0 trtexec --verbose", {"allow_tf32": False}),
        ("--stronglyTyped --fp16 --int8", {"strongly_typed": True}),
        ("--builderOptimizationLevel=0 --device=1", {"optimization_level": 0, "device": 1}),
        ("--memPoolSize=workspace:2G,dlaSRAM:1", {"workspace": 2048}),
        ("--memPoolSize=workspace:512", {"workspace": 512}),
        ("--workspace=64", {"workspace": 64}),
        ("--optShapes=x:2", pinned(x=(2,))),
        (
            "--minShapes=x:1 --optShapes=x:4 --maxShapes=x:8 --shapes=y:3",
            {"min_shapes": "x:1,y:3", "opt_shapes": "x:4,y:3", "max_shapes": "x:8,y:3"}
            | {"shapes": {"x": (4,), "y": (3,)}},
        ),
        ("--profile=0 --optShapes=x:1 --profile=1 --optShapes=x:2 --useProfile=1", pinned(x=(2,))),
        ("--loadEngine=m.plan --shapes=x:2", {"engine": Path("m.plan"), "shapes": {"x": (2,)}}),
        (f"--staticPlugins={__file__} --dynamicPlugins={__file__}", {"plugins": [Path(__file__)] * 2}),
        ("--fp16 --layerPrecisions=a:fp32", FP16),
        (f"{OBEY} --layerPrecisions=*:fp16", {"precision": "fp16", "strongly_typed": True}),
    ],
)
def test_flags_become_options(flags, options):
    assert read(flags).options == Options(**{"allow_tf32": True} | options)


def test_paths_are_read_as_a_shell_would(monkeypatch):
    monkeypatch.setenv("HOME", "/h")
    assert read("--onnx=~/m.onnx --loadInputs=x:$HOME/x.bin")[:2] == (Path("/h/m.onnx"), Path("x:/h/x.bin"))
    assert read("trtexec.exe --onnx=C:\\new\\m.onnx").model == Path("C:\\new\\m.onnx")


def test_layer_names_match_as_in_trtexec():
    (pattern,) = read(f"{OBEY} --layerPrecisions=/a.0/Pow:fp32,'b:*':fp32,Add:fp32").options.keep_fp32
    names = ["/a.0/Pow", "b:7", "Add", "/a_0/Pow", "/a.0/Pow_1", "Add_2"]
    assert [name for name in names if re.fullmatch(pattern, name)] == names[:3]


def test_a_wildcard_stands_for_the_inputs_that_it_fits():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 19]>
        g (float[n] past_0, float[n] past_1, float[n] x) => (float[n] y) { y = Sum(past_0, past_1, x) }""")
    call = read("--shapes=past_*:2,past_1:1,x:2 --loadInputs=past*:a.bin,x:C:\\x.bin", model)
    assert call.options.shapes == {"past_0": (2,), "past_1": (1,), "x": (2,)}
    assert call.inputs == Path("past_0:a.bin,past_1:a.bin,x:C:\\x.bin")


def test_the_library_builds_for_the_commands_profile_and_inputs(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> g (float[n,2] x) => (float[n,2] y) { y = Exp(x) }'
    )
    onnx.save(model, tmp_path / "m.onnx")
    np.full((3, 2), 20, np.float32).tofile(tmp_path / "x.bin")
    line = f"trtexec --onnx={tmp_path}/m.onnx --fp16 --loadInputs=x:{tmp_path}/x.bin --shapes=x:3x2"
    line += " --minShapes=x:1x2 --optShapes=x:2x2 --maxShapes=x:4x2"
    result = bisect(trtexec=line, backend="emulator", progress=False)
    assert result.findings[0].cause == "overflow"
    assert result.settings.profile == (ShapeRange("x", (1, 2), (2, 2), (4, 2)),)
    assert "--minShapes=x:1x2 --optShapes=x:2x2 --maxShapes=x:4x2 --shapes=x:3x2" in str(result)


def test_a_flag_that_trtexec_itself_ignores_is_pointed_out(caplog):
    read("--fp16 --layerPrecisions=a:fp32")
    assert "without --precisionConstraints" in caplog.text


def test_int8_is_taken_only_for_a_quantized_model(tmp_path):
    head = '<ir_version: 9, opset_import: ["": 19]> g (int8[2] x, float s) => (float[2] y)'
    for name, node in ("qdq", "DequantizeLinear(x, s)"), ("plain", "Cast<to=1>(x)"):
        onnx.save(onnx.parser.parse_model(f"{head} {{ y = {node} }}"), tmp_path / name)
    assert read("--int8 --fp16", tmp_path / "qdq").options.precision == "fp16"
    with pytest.raises(InputError, match="cannot honour --int8"):
        read("--int8 --fp16", tmp_path / "plain")


def test_our_options_add_to_the_command():
    call = read("--onnx=m.onnx --optShapes=x:2 --fp16", "./m.onnx", "in.npz", precision="fp16", keep_fp32="a")
    assert call == (
        "./m.onnx",
        "in.npz",
        Options(**FP16, **pinned(x=(2,)) | {"shapes": {}}, allow_tf32=True, keep_fp32="a"),
    )
    assert read("--verbose", precision="fp32").options == Options(precision="fp32")


@pytest.mark.parametrize(
    ("line", "own", "words"),
    [
        ("--best --sparsity=enable", {}, "cannot honour --best, --sparsity,"),
        ("--inputIOFormats=fp16:chw", {}, "cannot honour --inputIOFormats"),
        ("LD_PRELOAD=p.so trtexec --fp16", {}, "cannot honour LD_PRELOAD"),
        ("--memPoolSize=tacticSharedMem:48K", {}, "cannot honour 'tacticSharedMem'"),
        (f"{OBEY} --layerPrecisions=a:int8", {}, "cannot honour 'a:int8' in --layerPrecisions"),
        (f"{OBEY} --layerOutputTypes=a:fp32", {}, "cannot honour 'a:fp32' in --layerOutputTypes"),
        ("--stronglyTyped --layerPrecisions=a:fp32", {}, "cannot honour --layerPrecisions"),
        ("--computeCapabilities=75", {}, "cannot honour --computeCapabilities"),
        ("--fp16 --bf16", {}, "--fp16 with --bf16"),
        ("--noTf32", {}, "'--noTf32'; the closest name is '--noTF32'"),
        ("--memPoolSize=workspace:2048MiB", {}, "not like 2048"),
        ("--minShapes=x:1", {}, "only together"),
        ("--shapes=1x3", {}, "--shapes '1x3' is not like"),
        ("--profile=1 --optShapes=x:1", {}, "no --profile=0"),
        ("--device=one", {}, "whole number"),
        ("--onnx=a --onnx=b", {}, "twice"),
        ("--onnx", {}, "needs a value"),
        ("--onnx='a", {}, "not closed"),
        ("model.onnx", {}, "no flags"),
        ("", {}, "no flags"),
        (["trtexec"], {}, "one string"),
        ("--fp16", {"precision": "bf16"}, "precision to 'fp16'.*'bf16'"),
        ("--noTF32", {"precision": "tf32"}, "turns TF32 off"),
        ("--device=1", {"device": 0}, "device to 1"),
        ("--optShapes=x:1", {"opt_shapes": "x:2"}, "opt-shapes"),
        ("--onnx=a.onnx", {"model": "b.onnx"}, "its own model"),
        ("--loadInputs=x:x.bin", {"inputs": "in.npz"}, "its own inputs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, own, words):
    with pytest.raises(InputError, match=words):
        read(line, **own)


def test_the_command_tests_the_engine_that_the_line_builds(tmp_path):
    model, inputs, _ = case("layer_norm_pow")
    shell, line = Shell(tmp_path), f"trtexec --onnx='{model}' {OBEY} --builderOptimizationLevel=2"
    rest = ("--inputs", inputs, "--backend", "emulator")
    assert shell.run("--trtexec", line, *rest).returncode == 1
    result = Result.load(shell.folder / "bisect-graph")
    assert (result.precision, result.settings.optimization_level) == ("fp16", 2)
    layers = ",".join(f"{name}:fp32" for name in result.keep_fp32)
    assert shell.run("--trtexec", f"{line} --layerPrecisions={layers}", *rest).returncode == 0
