"""repro.py, issue.md and fixed.py for a compiled torch module. Each script holds the module that ran."""

import base64
import platform
import re
import textwrap
import zlib

import numpy as np

from bisect_trt.graph.aten import literal, module_source, operator_of, weights_of
from bisect_trt.graph.convert import to_graph
from bisect_trt.graph.keywords import as_arguments, keywords_for
from bisect_trt.graph.weights import WeightReader
from bisect_trt.messages import scrubbed
from bisect_trt.report import layout
from bisect_trt.report.compiled import cure_arguments, cured_graph, through_onnx
from bisect_trt.report.issue import SYMPTOMS, prose, shortened, system_name, values_text
from bisect_trt.report.templating import render_text
from bisect_trt.result import Finding, Reproducer, Result
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array
from bisect_trt.text import code_block, code_span

# A larger tensor is packed, since nobody would read its numbers.
_MOST_SPELLED = 256
_WIDTH = 100
# Of one engine. They cost little, and a race may need many.
_EXECUTIONS = 500


def finding_files(result: Result, finding: Finding, reproducer: Reproducer, zipped: bool) -> dict[str, bytes]:
    """All that upstream needs."""
    script = _script(result, finding, reproducer)
    issue = _issue(result, finding, reproducer, zipped, script)
    return {layout.SCRIPT_FILE: script.encode(), layout.ISSUE_FILE: issue.encode(errors="backslashreplace")}


def fixed_script(result: Result) -> str:
    """Empty unless the cure changes the module itself."""
    if not (cured := cured_graph(result)) or not (compilation := result.settings.compilation):
        return ""
    graph, arguments = cured
    return render_text(
        "torch_fixed.py",
        module=module_source(graph, "Fixed", compilation.device),
        weights={name: (key, graph.types[name].numpy.name) for name, key in weights_of(graph).items()},
        file=layout.FIXED_FILE,
        device=compilation.device,
        arguments=arguments,
    )


def _script(result: Result, finding: Finding, reproducer: Reproducer) -> str:
    compilation = result.settings.compilation
    assert compilation
    graph = to_graph(reproducer.model, WeightReader(None))
    compares = finding.verdict in ("miscompile", "precision")
    weights = {key: _tensor(graph.constants[name]) for name, key in weights_of(graph).items()}
    inputs = [_tensor(reproducer.inputs[name]) for name in graph.inputs]
    tolerances = (reproducer.tolerances[name] for name in graph.outputs)
    expected = [
        (_tensor(reproducer.expected[name]), *np.nan_to_num([each.atol, each.rtol]).tolist())
        for name, each in zip(graph.outputs if compares else (), tolerances, strict=False)
    ]
    arguments = as_arguments(keywords_for(result.settings, graph, reproducer.keep_fp32))
    # Without its index, since upstream may have only one GPU.
    device = compilation.device.partition(":")[0]
    module = module_source(graph, "Repro", device)
    # A script can import neither a lambda nor what another script defined.
    is_nameless = reproducer.anonymized or re.search("^__main__:|<", compilation.function)
    error, colon, _ = (reproducer.message or "").partition(": ")
    return render_text(
        "torch_repro.py",
        verdict=finding.verdict,
        module=module,
        weights=weights,
        inputs=inputs,
        expected=expected,
        is_packed=any("unpack(" in text for text in (*weights.values(), *inputs, *(e[0] for e in expected))),
        device=device,
        function=compilation.function and ("MODULE:FUNCTION" if is_nameless else compilation.function),
        arguments=arguments and f", {arguments}",
        picks_types=bool(result.settings.weak_precision),
        executions=_EXECUTIONS if finding.intermittent else 1,
        # A process that dies names no exception.
        error=error if colon and error.isidentifier() else None,
        timeout=reproducer.timeout,
    )


def _tensor(array: Array) -> str:
    dtype = f"torch.{array.dtype.name}"
    if array.size > _MOST_SPELLED:
        packed = base64.b64encode(zlib.compress(array.tobytes())).decode()
        return f'unpack({dtype}, {list(array.shape)}, "{packed}")'
    if not array.size:
        return f"torch.zeros({list(array.shape)}, dtype={dtype})"
    if is_float(array.dtype) and array.itemsize < 8:
        # As short as still gives the same value.
        wide = array.astype(np.float16 if array.dtype == np.float16 else np.float32)
        array = wide.astype(str).astype(np.float64)
    return "\n        ".join(
        textwrap.wrap(
            f"torch.tensor({literal(array.tolist())}, dtype={dtype})", _WIDTH, break_on_hyphens=False
        )
    )


def _issue(result: Result, finding: Finding, reproducer: Reproducer, zipped: bool, script: str) -> str:
    """It reads nothing of a finding that is in the user's own names or numbers."""
    compilation = result.settings.compilation
    assert compilation
    nodes = to_graph(reproducer.model, WeightReader(None)).nodes
    is_only_fault = result.cure and len(result.faults) == 1 and not result.cure.keep_fp32
    return render_text(
        "torch_issue.md",
        finding=finding,
        symptom=SYMPTOMS[finding.cause],
        operators=list(dict.fromkeys(map(operator_of, nodes))),
        reproducer=reproducer,
        runtime=result.runtime,
        is_custom=bool(compilation.function),
        precision=result.precision,
        zipped=zipped,
        script=script if shortened(script) == script else None,
        values=values_text(reproducer, reproducer.mismatch) if reproducer.mismatch else None,
        message=shortened(scrubbed(reproducer.message or "")),
        through_onnx=through_onnx(result, finding),
        workaround=cure_arguments(result, result.cure) if result.cure and is_only_fault else "",
        system=system_name(),
        machine=platform.machine(),
        python=platform.python_version(),
        block=code_block,
        code=code_span,
        prose=prose,
    )
