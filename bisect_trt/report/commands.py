"""Shell lines that replay a reproducer, or apply a cure, with NVIDIA's own tools."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

import numpy as np

from bisect_trt.report import layout
from bisect_trt.report.bindings import output_types, spare_tolerance
from bisect_trt.result import Reproducer, Result
from bisect_trt.settings import Settings
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Tensors

# Polygraphy allows the larger of atol and rtol * |expected|, where a Tolerance allows their sum.
_POLYGRAPHY_SLACK = 2


def polygraphy_command(result: Result, reproducer: Reproducer) -> str:
    """Run in the finding's folder, it fails on the fault and passes on a right engine."""
    settings = result.settings
    words = ["POLYGRAPHY_USE_TENSORRT_RTX=1"] if is_rtx(result) else []
    words += ["polygraphy", "run", layout.MODEL_FILE, "--trt"]
    words += ["--strongly-typed"] if settings.typing == "strong" else _weak_flag(settings)
    if settings.tf32 and not is_rtx(result):
        words += ["--tf32"]
    if settings.optimization_level is not None:
        words += ["--builder-optimization-level", str(settings.optimization_level)]
    if settings.workspace_mib is not None:
        words += ["--pool-limit", f"workspace:{settings.workspace_mib}M"]
    if settings.plugins:
        words += ["--plugins", *plugin_files(settings)]
    # No flag turns TF32 off on RTX, and --layer-precisions knows layers, not ONNX nodes.
    if (is_rtx(result) and not settings.tf32) or reproducer.keep_fp32:
        words += ["--trt-config-postprocess-script", f"{layout.SCRIPT_FILE}:configure"]
    if reproducer.inputs:
        words += ["--load-inputs", layout.INPUTS_FILE]
    if compares_values(reproducer):
        words += ["--load-outputs", layout.EXPECTED_FILE, *_polygraphy_check(result, reproducer)]
    return shlex.join(words)


def trtexec_command(result: Result, reproducer: Reproducer) -> str:
    """Run in the finding's folder, it prints the outputs. From TensorRT 11.1 it also checks them."""
    settings = result.settings
    words = ["tensorrt_rtx" if is_rtx(result) else "trtexec", f"--onnx={layout.MODEL_FILE}"]
    words += _trtexec_typing(result, reproducer.keep_fp32)
    words += _trtexec_builder(settings)
    words += [f"--staticPlugins={file}" for file in plugin_files(settings)]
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
    return shlex.join(words)


def autocast_command(result: Result) -> str:
    """Casts the user's fp32 model with the cure's nodes left out. Empty where AutoCast has no such cure."""
    cure, file = result.cure, result.fp32_file
    if (
        not (file and cure and cure.keep_fp32)
        or cure.mark_outputs
        or cure.rewritten
        or cure.settings
        or result.precision not in ("fp16", "bf16")
    ):
        return ""
    model = f"./{file}" if file.startswith("-") else file
    patterns = [_exact_pattern(name) for name in cure.keep_fp32]
    options = ["--onnx_path", model, "--low_precision_type", result.precision, "--keep_io_types"]
    return shlex.join(["python", "-m", "modelopt.onnx.autocast", *options, "--nodes_to_exclude", *patterns])


def trtexec_cure_options(result: Result, folder: Path = Path()) -> str:
    """Options that build the cured engine, if the result is in `folder`. Empty where there is no cure."""
    if not result.cure:
        return ""
    words = [f"--onnx={folder / layout.FIXED_FILE}", *_trtexec_typing(result, result.cure.keep_fp32)]
    return shlex.join(words + _trtexec_builder(result.cure.settings or result.settings))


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
        # It copies its arguments into a comment in a script, and would run what follows a line break.
        or any(name.startswith("-") or not name.isprintable() for name in reproducer.tolerances)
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


def _exact_pattern(name: str) -> str:
    """AutoCast matches from the start of a name. Escaping also hides a leading dash and line breaks."""
    return "".join(re.escape(char) if char.isprintable() else ascii(char)[1:-1] for char in name) + "$"


def _weak_flag(settings: Settings) -> list[str]:
    return [f"--{settings.weak_precision}"] if settings.weak_precision else []


def _trtexec_typing(result: Result, keep_fp32: Iterable[str]) -> list[str]:
    if result.settings.typing == "strong":
        return [] if is_rtx(result) or _tensorrt_version(result) >= (11,) else ["--stronglyTyped"]
    words = _weak_flag(result.settings)
    if layers := ",".join(f"{_trtexec_name(name)}:fp32" for name in keep_fp32):
        words += [
            "--precisionConstraints=obey",
            f"--layerPrecisions={layers}",
            f"--layerOutputTypes={layers}",
        ]
    return words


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
