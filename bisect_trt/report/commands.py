"""Shell lines that replay a reproducer, or apply a cure, with NVIDIA's own tools."""

import mmap
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx

from bisect_trt.report import layout
from bisect_trt.report.bindings import output_types, spare_tolerance
from bisect_trt.report.layer_names import pins_for
from bisect_trt.report.patterns import patterns_for
from bisect_trt.report.shell import command_line
from bisect_trt.result import Reproducer, Result
from bisect_trt.settings import Profile, Settings
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Tensors

_AUTOCAST_FILE, _ENGINE_FILE = "autocast.onnx", "fixed.engine"
_POINTS = ("min", "opt", "max")
# Polygraphy allows the larger of atol and rtol * |expected|, where a Tolerance allows their sum.
_POLYGRAPHY_SLACK = 2


def polygraphy_command(result: Result, reproducer: Reproducer) -> str:
    """Run in the finding's folder, it fails on the fault and passes on a right engine.

    Empty where Polygraphy cannot load a plugin or be given an input's name.
    """
    settings, names = result.settings, [each.input for each in reproducer.profile]
    if any(map(_waits_to_be_asked, settings.plugins)) or not all(map(_fits_polygraphy, names)):
        return ""
    words = ["polygraphy", "run", layout.MODEL_FILE, "--trt"]
    words += ["--strongly-typed"] if settings.typing == "strong" else _weak_flag(settings)
    if settings.tf32 and not is_rtx(result):
        words += ["--tf32"]
    if settings.optimization_level is not None:
        words += ["--builder-optimization-level", str(settings.optimization_level)]
    if settings.workspace_mib is not None:
        words += ["--pool-limit", f"workspace:{settings.workspace_mib}M"]
    if reproducer.tactics:
        words += ["--load-timing-cache", layout.TACTICS_FILE]
    if settings.plugins:
        words += ["--plugins", *plugin_files(settings)]
    for point in _POINTS if reproducer.profile else ():
        shapes = (f"{each.input}:[{','.join(map(str, getattr(each, point)))}]" for each in reproducer.profile)
        words += [f"--trt-{point}-shapes", *shapes]
    # No flag turns TF32 off on RTX, and --layer-precisions knows layers, not ONNX nodes.
    if (is_rtx(result) and not settings.tf32) or reproducer.keep_fp32:
        words += ["--trt-config-postprocess-script", f"{layout.SCRIPT_FILE}:configure"]
    if reproducer.inputs:
        words += ["--load-inputs", layout.INPUTS_FILE]
    if compares_values(reproducer):
        words += ["--load-outputs", layout.EXPECTED_FILE, *_polygraphy_check(result, reproducer)]
    variables = ["POLYGRAPHY_USE_TENSORRT_RTX=1"] if is_rtx(result) else []
    return command_line(words, variables + _tf32_override(result, settings))


def trtexec_command(result: Result, reproducer: Reproducer) -> str:
    """Run in the finding's folder, it prints the outputs. From TensorRT 11.1 it also checks them.

    Empty where trtexec cannot build the same engine.
    """
    settings, profile = result.settings, reproducer.profile
    if (typing := _trtexec_typing(result, reproducer.model, reproducer.keep_fp32)) is None:
        return ""
    words = [_trtexec(result), f"--onnx={layout.MODEL_FILE}", *typing, *_trtexec_builder(settings)]
    words += _trtexec_plugins(settings, plugin_files(settings))
    if reproducer.tactics:
        words += [f"--timingCacheFile={layout.TACTICS_FILE}"]
    fed = {name: array.shape for name, array in reproducer.inputs.items()}
    words += _trtexec_shapes(reproducer.model, profile, fed)
    if reproducer.inputs:
        words += [f"--loadInputs={_raw_files('input', reproducer.inputs)}"]
    if compares_values(reproducer):
        words += ["--dumpOutput"]
    if trtexec_checks(result, reproducer):
        largest = max(array.size for array in reproducer.expected.values())
        words += [
            f"--loadRefOutputs={_raw_files('expected', reproducer.expected)}",
            "--accuracyAlgorithm=l0",
            f"--atol={max(tolerance.atol for tolerance in reproducer.tolerances.values()):.6g}",
            f"--rtol={max(tolerance.rtol for tolerance in reproducer.tolerances.values()):.6g}",
            # The share of elements that may be wrong: less than one.
            f"--accuracyThreshold={0.5 / largest:.6g}",
        ]
    return command_line(words, _tf32_override(result, settings))


def autocast_command(result: Result, folder: Path = Path()) -> str:
    """Casts the user's fp32 model into the result's `folder`. Empty where AutoCast cannot give the cure."""
    if not (result.cure and result.cure.autocast and result.fp32_file) or result.quantizers:
        return ""
    words = ["python", "-m", "modelopt.onnx.autocast", f"--onnx_path={result.fp32_file}"]
    words += [f"--output_path={folder / _AUTOCAST_FILE}", f"--low_precision_type={result.precision}"]
    # With any other bound it runs the model on random inputs, and keeps more nodes than the cure needs.
    words += ["--keep_io_types", "--data_max=inf"]
    return command_line([*words, "--nodes_to_exclude", *result.cure.autocast])


def modelopt_option(result: Result) -> str:
    """For ModelOpt's ONNX quantizer, which leaves out whole nodes. Empty where that is no cure."""
    cure = result.cure
    rows = [row for row in result.quantizers if cure and row.node in cure.unquantized]
    # It has no option that sets one scale, and writes NVFP4 and MXFP8 only from torch.
    if not (cure and rows) or cure.rescaled:
        return ""
    if any(not row.readers or row.format in ("NVFP4", "MXFP8") for row in rows):
        return ""
    readers = [name for row in rows for name in row.readers]
    others = {name for row in result.quantizers for name in row.readers}.difference(readers)
    return command_line(["--nodes_to_exclude", *patterns_for(readers, others)])


def trtexec_cure_command(result: Result, folder: Path = Path()) -> str:
    """Builds the cured engine, if the result is in `folder`. Empty where trtexec cannot."""
    cure = result.cure
    if not cure or (typing := _trtexec_typing(result, cure.model, cure.keep_fp32)) is None:
        return ""
    settings = cure.settings or result.settings
    profile = result.settings.profile if cure.profile is None else cure.profile
    words = [_trtexec(result), f"--onnx={folder / layout.FIXED_FILE}", *typing, *_trtexec_builder(settings)]
    words += _trtexec_plugins(settings, settings.plugins)
    words += _trtexec_shapes(cure.model, profile, cure.shapes)
    words += [f"--saveEngine={folder / _ENGINE_FILE}"]
    return command_line(words, _tf32_override(result, settings))


def cure_commands(result: Result, folder: Path) -> dict[str, str]:
    """By the tool's name. Both run where the path `folder` leads to the result."""
    if result.settings.compilation:
        return {}
    commands = {"AutoCast": autocast_command(result, folder), "trtexec": trtexec_cure_command(result, folder)}
    return {tool: command for tool, command in commands.items() if command}


def is_rtx(result: Result) -> bool:
    return result.backend == "tensorrt-rtx"


def compares_values(reproducer: Reproducer) -> bool:
    """False for a build failure, a crash or a hang, whose message is all there is to see."""
    return bool(reproducer.expected) and (reproducer.mismatch is not None or reproducer.message is None)


def trtexec_checks(result: Result, reproducer: Reproducer) -> bool:
    """Its check needs inputs, fp32 outputs that are not empty, and names that it can be given exactly."""
    return (
        _tensorrt_version(result) >= (11, 1)
        and compares_values(reproducer)
        and bool(reproducer.inputs and reproducer.tolerances)
        and set(output_types(reproducer).values()) == {"float32"}
        and all(array.size and _trtexec_name(name) == name for name, array in reproducer.expected.items())
    )


def plugin_files(settings: Settings) -> list[str]:
    """Beside the reproducer: the folders they came from are the user's own business."""
    return [f"./{PureWindowsPath(path).name}" for path in settings.plugins]


def _polygraphy_check(result: Result, reproducer: Reproducer) -> list[str]:
    if not _flags_can_check(reproducer):
        return ["--compare-func-script", f"{layout.SCRIPT_FILE}:compare"]
    words = []
    for bound in "atol", "rtol":
        words += [f"--{bound}", f"{getattr(spare_tolerance(result), bound):.6g}"]
        for name, tolerance in reproducer.tolerances.items():
            words += [f"{name}:{_POLYGRAPHY_SLACK * getattr(tolerance, bound):.6g}"]
    if _expects(reproducer, np.isinf):
        words += ["--infinities-compare-equal"]
    return words


def _flags_can_check(reproducer: Reproducer) -> bool:
    """Polygraphy's own check ignores types, fails on an expected NaN, and needs room for its slack."""
    mismatch = reproducer.mismatch
    if (
        mismatch is None
        or mismatch.tensor not in reproducer.tolerances
        or not all(map(_fits_polygraphy, reproducer.tolerances))
        or _expects(reproducer, np.isnan)
    ):
        return False
    tolerance = reproducer.tolerances[mismatch.tensor]
    return mismatch.shape != mismatch.actual_shape or any(
        not np.isfinite([element.expected, element.actual]).all()
        or abs(element.actual - element.expected)
        > _POLYGRAPHY_SLACK * max(tolerance.atol, tolerance.rtol * abs(element.expected))
        for element in mismatch.elements
    )


def _expects(reproducer: Reproducer, test: np.ufunc) -> bool:
    return any(is_float(array.dtype) and test(array).any() for array in reproducer.expected.values())


def _fits_polygraphy(name: str) -> bool:
    """It copies its arguments into a comment in a script, and would run what follows a line break."""
    return name.isprintable() and not name.startswith("-")


def _waits_to_be_asked(plugin: str) -> bool:
    """Such a library registers nothing when it is loaded. TensorRT has to call one of these functions."""
    with (
        suppress(OSError, ValueError),
        Path(plugin).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        return any(data.find(name) >= 0 for name in (b"getCreators\0", b"getPluginCreators\0"))
    return False


def _tf32_override(result: Result, settings: Settings) -> list[str]:
    """TensorRT for RTX ignores the builder's flag."""
    return ["NVIDIA_TF32_OVERRIDE=0"] if is_rtx(result) and not settings.tf32 else []


def _weak_flag(settings: Settings) -> list[str]:
    return [f"--{settings.weak_precision}"] if settings.weak_precision else []


def _trtexec(result: Result) -> str:
    return "tensorrt_rtx" if is_rtx(result) else "trtexec"


def _trtexec_typing(result: Result, model: onnx.ModelProto, keep_fp32: Sequence[str]) -> list[str] | None:
    if result.settings.typing == "strong":
        return [] if is_rtx(result) or _tensorrt_version(result) >= (11,) else ["--stronglyTyped"]
    if (pins := pins_for(model, keep_fp32)) is None:
        return None
    words = _weak_flag(result.settings) + ["--precisionConstraints=obey"] * bool(pins.precisions)
    for flag, layers in ("--layerPrecisions", pins.precisions), ("--layerOutputTypes", pins.output_types):
        words += [f"{flag}={','.join(f'{layer}:fp32' for layer in layers)}"] if layers else []
    return words


def _trtexec_plugins(settings: Settings, files: Sequence[str]) -> Iterator[str]:
    for plugin, file in zip(settings.plugins, files, strict=True):
        yield f"--{'dynamic' if _waits_to_be_asked(plugin) else 'static'}Plugins={file}"


def _trtexec_shapes(model: onnx.ModelProto, profile: Profile, fed: Mapping[str, Sequence[int]]) -> list[str]:
    """`--shapes` also pins the inputs that the profile leaves out. trtexec would make their open axes 1."""
    by_flag = {f"--{end}Shapes": {each.input: getattr(each, end) for each in profile} for end in _POINTS}
    by_flag["--shapes"] = {
        value.name: fed[value.name]
        for value in model.graph.input
        if value.name in fed
        and not all(axis.HasField("dim_value") for axis in value.type.tensor_type.shape.dim)
    }
    return [
        f"{flag}=" + ",".join(f"{_trtexec_name(name)}:{'x'.join(map(str, shapes[name]))}" for name in shapes)
        for flag, shapes in by_flag.items()
        if shapes
    ]


def _trtexec_builder(settings: Settings) -> list[str]:
    words = [] if settings.tf32 else ["--noTF32"]
    if settings.optimization_level is not None:
        words += [f"--builderOptimizationLevel={settings.optimization_level}"]
    if settings.workspace_mib is not None:
        words += [f"--memPoolSize=workspace:{settings.workspace_mib}"]
    return words


def _raw_files(role: str, tensors: Tensors) -> str:
    return ",".join(f"{_trtexec_name(name)}:{layout.raw_file(role, i)}" for i, name in enumerate(tensors))


def _trtexec_name(name: str) -> str:
    """Its one wildcard stands for what it cannot be given, such as a comma or a single quote."""
    unfit = [index for index, char in enumerate(name) if char in ",'*" or not char.isprintable()]
    return f"{name[: unfit[0]]}*{name[unfit[-1] + 1 :]}" if unfit else name


def _tensorrt_version(result: Result) -> tuple[int, ...]:
    version = result.runtime.version if result.backend == "tensorrt" else ""
    return tuple(int(number) for number in re.findall(r"\d+", version))
