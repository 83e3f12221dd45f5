"""The cases on a real engine. Their verdicts were recorded with TensorRT for RTX 1.6.1 on Hopper GPUs."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from bisect_trt import bisect
from bisect_trt.backends.engine import Engine
from bisect_trt.backends.reference import Program
from bisect_trt.errors import NoGpuError
from bisect_trt.graph.load import load_model
from bisect_trt.report.commands import polygraphy_command
from bisect_trt.report.folder import finding_folder
from bisect_trt.tensors.feeds import load_feeds
from bisect_trt.tensors.write import outputs_json
from tests.planted import CASES, GraphBuilder, case, deployed
from tests.test_bodies import nested

pytestmark = pytest.mark.gpu
NAMES = sorted(folder.name for folder in CASES.iterdir() if folder.is_dir())
LOST_A_CONSTANT = ("epsilon_underflow", "masked_row")


def on_gpu(model, inputs, precision=None, **options):
    try:
        result = bisect(model, inputs, precision, "tensorrt-rtx", jobs=4, progress=False, **options)
    except NoGpuError as error:
        pytest.skip(str(error))
    if not result.runtime.version.startswith("1.6.1"):
        pytest.skip(f"The verdicts are those of 1.6.1, not {result.runtime.version}.")
    return result


@pytest.mark.parametrize("name", NAMES)
def test_case(name, tmp_path):
    model, inputs, facts = case(name)
    result = on_gpu(model, inputs, facts["precision"])
    for finding in result.findings:
        rate = finding.reproducer and f"{finding.reproducer.failures}/{finding.reproducer.runs}"
        print(name, finding.headline, len(finding.nodes), rate, result.cure, result.probes, result.seconds)
    # exact_2624 has no verdict, as it depends on what the process ran before.
    assert result.verdict == (facts["tensorrt"] or result.verdict)
    if result.verdict == "healthy":
        return
    finding = result.findings[0]
    assert finding.verified
    assert finding.node in facts.get("culprits", finding.nodes)
    assert len(finding.nodes) <= facts.get("smallest_known", 3)
    if result.verdict == "precision":
        assert 1 <= len(result.keep_fp32) <= 4
        assert on_gpu(result.cure.model, inputs, reference=model).verdict == "healthy"
    check_upstream_can_run_it(result, result.save(tmp_path / "out") / finding_folder(result, 0), tmp_path)


@pytest.mark.parametrize(("name", "sites"), [("repeated_clip", 12), ("repeated_fusion", 4)])
def test_a_fault_in_every_block_is_one_finding_with_a_cure(name, sites):
    model, inputs, facts = deployed(name)
    result = on_gpu(model, inputs, facts["precision"])
    (finding,) = result.findings
    assert (finding.verdict, finding.verified, 1 + len(finding.repeats)) == ("miscompile", True, sites)
    assert len(finding.nodes) <= 8
    assert on_gpu(result.cure.model, inputs, reference=model).verdict == "healthy"


@pytest.mark.parametrize("name", ["profile_8317", "profile_6011"])
def test_a_fault_that_needs_a_dynamic_batch_is_found_with_no_shape_flags(name, tmp_path):
    model, inputs, facts = deployed(name)
    result = on_gpu(model, inputs, facts["precision"])
    print(result, result.seconds)
    finding = result.findings[0]
    assert (result.verdict, finding.verified) == (facts["tensorrt"], True)
    assert len(finding.nodes) <= 4 and finding.reproducer.profile and result.cure
    folder = result.save(tmp_path / "out") / finding_folder(result, 0)
    assert subprocess.run([sys.executable, "repro.py"], cwd=folder).returncode == 1


def test_an_overflow_in_a_loop():
    result = on_gpu(*deployed("overflow_in_loop")[:2], "fp16")
    assert [(each.cause, each.node, each.verified) for each in result.findings] == [("overflow", "n9", True)]
    assert "n9" in result.keep_fp32 and set(result.keep_fp32) <= {"n9", "n10", "n11", "n12"}


def test_an_overflow_ahead_of_a_plugin_that_is_not_there():
    result = on_gpu(*deployed("overflow_before_plugin")[:2], "fp16")
    assert (result.verdict, result.findings[0].node, result.unjudged) == ("precision", "n9", ("n16", "t16"))


@pytest.mark.parametrize("kinds", [["If"], ["Loop", "If"], ["Scan"]], ids=str)
def test_nested_bodies_give_no_false_alarm(kinds):
    result = on_gpu(*nested(kinds), "fp16")
    assert result.verdict == "healthy", str(result)


@pytest.mark.parametrize("factor", [1, 1.0001])
def test_in_fp32_a_product_that_is_off_by_a_ten_thousandth_is_found(factor, monkeypatch):
    build = GraphBuilder()
    tensor = build.input("x", build.random.standard_normal((64, 256)).astype(np.float32))
    model, feeds = build.model(build.dense("b", build.dense("a", tensor, 256, 256), 256, 256))
    job_for = Engine._job

    def spoiled(engine, build):
        graph = build.graph
        weights = (node.inputs[1] for node in graph.nodes if node.name == "b/MatMul")
        changed = {name: graph.constants[name] * np.float32(factor) for name in weights}
        return job_for(engine, replace(build, graph=replace(graph, constants={**graph.constants, **changed})))

    monkeypatch.setattr(Engine, "_job", spoiled)
    found = [(each.verdict, each.node) for each in on_gpu(model, feeds, "fp32").findings]
    assert found == [("miscompile", "b/MatMul")] * (factor != 1)


def test_a_validation_set_with_a_metric():
    model, inputs, _ = deployed("sibling_norms")
    [(name, array)] = np.load(inputs).items()
    samples = [{name: array * scale} for scale in np.linspace(0.5, 1, 40, dtype=np.float32)]
    result = on_gpu(model, samples, "fp16", metric="cosine:0.999")
    assert (result.verdict, result.samples) == ("precision", 40) and result.cure.scores


@pytest.mark.parametrize(
    ("name", "verdict"), [("exact_145", "miscompile"), ("ok_transposed_attention", "healthy")]
)
def test_an_engine_that_polygraphy_saved(name, verdict, tmp_path):
    model, inputs, facts = case(name)
    assert on_gpu(model, inputs, facts["precision"]).verdict == verdict
    polygraphy = [sys.executable, "-c", "import sys; from polygraphy.tools import main; sys.exit(main())"]
    convert = [
        "convert",
        model.with_name("typed.onnx"),
        "--convert-to",
        "trt",
        "-o",
        tmp_path / "saved.engine",
    ]
    subprocess.run([*polygraphy, *convert], env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1"}, check=True)
    result = on_gpu(model, inputs, facts["precision"], engine=tmp_path / "saved.engine")
    assert (result.verdict, result.saved_engine) == (verdict, "saved.engine")
    assert verdict == "healthy" or result.rebuild.same_fault


def check_upstream_can_run_it(result, folder, tmp_path):
    (tmp_path / "bisect_trt.py").write_text("raise ImportError('upstream does not have it')")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]),
    }
    reproducer = result.findings[0].reproducer
    healthy = shutil.copytree(folder, tmp_path / "healthy")
    put_healthy_graph(healthy)

    def start(command, where):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=where, env=environment, shell=isinstance(command, str), **pipes)

    commands = ([sys.executable, "repro.py"], polygraphy_command(result, reproducer))
    runs = [start(command, where) for where in (folder, healthy) for command in commands]
    logs = [run.communicate()[0] for run in runs]
    script, polygraphy, *on_healthy = (run.returncode for run in runs)
    assert (script, on_healthy) == (1, [0, 0]), logs
    if reproducer.failures == reproducer.runs:
        assert polygraphy == 1, logs[1]
        assert ("Myelin" if reproducer.message else "FAILED") in logs[1]
        assert "Traceback" not in logs[1]


def put_healthy_graph(folder):
    path, inputs, _ = case("ok_linear_clip")
    model = load_model(path)
    (feeds,) = load_feeds(inputs, model.specs)
    expected = Program(model.fitted(feeds), model.graph.outputs).run(feeds)
    shutil.copy(path, folder / "minimal.onnx")
    shutil.copy(inputs, folder / "inputs.json")
    (folder / "expected.json").write_bytes(outputs_json(expected, "onnxruntime"))


@pytest.mark.parametrize("name", [name for name in NAMES if (CASES / name / "typed.onnx").exists()])
def test_typed_case(name):
    model, inputs, facts = case(name)
    typed = model.with_name("typed.onnx")
    result = on_gpu(typed, inputs, reference=model if name in LOST_A_CONSTANT else None)
    print(name, result.verdict, [(finding.node, len(finding.nodes)) for finding in result.findings])
    assert (result.verdict, result.precision) == (facts["tensorrt"] or result.verdict, facts["precision"])
    if name in LOST_A_CONSTANT:
        assert on_gpu(typed, inputs).verdict == "precision"
