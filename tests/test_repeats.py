"""A fault that every block has is found once, and cured everywhere."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from bisect_trt import BuildError
from bisect_trt.backends.engine import Engine
from bisect_trt.graph.load import load_model
from bisect_trt.graph.sites import Sites
from bisect_trt.precision import search
from bisect_trt.report.wording import speed
from bisect_trt.result import Latencies
from tests.backends.test_pool import TensorRT10, on
from tests.planted import BadFusion, Planted, blocks, chain, deployed, is_marked
from tests.precision.test_faults import Layers, checked
from tests.reduce.in_process import reduced


def with_op(model, op):
    return [node.name for node in model.graph.node if node.op_type == op]


@pytest.fixture
def sizes(monkeypatch):
    """The number of nodes in each build."""
    built, run = [], Engine.run

    def counting(engine, build, **how):
        built.append(sum(node.op != "Cast" for node in build.graph.nodes))
        return run(engine, build, **how)

    monkeypatch.setattr(Engine, "run", counting)
    return built


@pytest.mark.parametrize("count", [6, 24, 96])
def test_a_hidden_fusion_in_every_block_is_one_finding_and_costs_few_large_builds(count, sizes):
    model, feeds = blocks(count)
    result = reduced((model, feeds), BadFusion(), "fp16")
    (finding,) = result.findings
    assert (finding.verified, len(finding.nodes), finding.seen) == (True, 2, "unmarked")
    assert {finding.node, *finding.repeats} == set(with_op(model, "MatMul")[::2])
    assert len(result.cure.mark_outputs) == count
    assert sum(size > result.node_count / 2 for size in sizes) <= 4


class FirstBlockOnly(BadFusion):
    def __init__(self, node):
        self.node = node

    def victims(self, graph):
        return [node for node in super().victims(graph) if node.name == self.node]


def test_a_hidden_fault_far_from_the_outputs_takes_no_large_probe_and_has_no_repeats(sizes):
    model, feeds = blocks(60)
    culprit = with_op(model, "MatMul")[0]
    result = reduced((model, feeds), FirstBlockOnly(culprit), "fp16")
    assert [(finding.node, finding.repeats) for finding in result.findings] == [(culprit, ())]
    assert sum(size > 64 for size in sizes) <= 4


class ZeroClips(Planted):
    """A Clip with no upper bound gives 0, in any type."""

    def __init__(self):
        super().__init__(None, change=np.zeros_like)

    def victims(self, graph):
        return [node for node in graph.nodes if node.op == "Clip" and len(node.inputs) < 3]


def test_an_exact_rewrite_is_the_cure_where_one_is_known():
    model, feeds = blocks(5)
    result = reduced((model, feeds), ZeroClips(), "bf16")
    (finding,) = result.findings
    assert [finding.node, *finding.repeats] == list(result.cure.rewritten) == with_op(model, "Clip")
    assert (result.keep_fp32, result.cure.mark_outputs) == ([], ())
    onnx.checker.check_model(result.cure.model, full_check=True)
    assert checked((result.cure.model, feeds), None, ZeroClips(), reference=model).verdict == "healthy"


class RefusesClips(ZeroClips):
    def strike(self, graph, feeds, victims):
        raise BuildError(f"In node {victims[0].name}: the bound is not supported.")


def test_a_build_failure_in_every_block_is_one_finding():
    model, feeds = blocks(12)
    (finding,) = reduced((model, feeds), RefusesClips(), "fp16").findings
    assert (finding.verdict, [finding.node, *finding.repeats]) == ("build_failure", with_op(model, "Clip"))


class TwoFaults(BadFusion):
    def run(self, model, feeds):
        for node in model.graph.node:
            if node.op_type == "Clip" and len(node.input) < 3 and node.output[0] not in self.outputs(model):
                node.op_type = "Min"
        return super().run(model, feeds)

    @staticmethod
    def outputs(model):
        graph = load_model(model).graph
        return {
            node.writes[0]
            for node in graph.nodes
            if is_marked(graph, node) and node.writes[0] in graph.consumers
        }


def test_a_second_fault_in_every_block_is_a_second_finding():
    model, feeds = blocks(6)
    result = reduced((model, feeds), TwoFaults(), "fp16")
    assert sorted((f.op_type, len(f.repeats)) for f in result.findings) == [("Clip", 5), ("MatMul", 5)]
    assert result.cure


def test_a_reshape_that_only_passes_a_fault_on_is_not_blamed():
    finding = reduced(chain(12), Planted("n3", ["n2"], marking_hides=True), "fp16").findings[0]
    assert (finding.node, finding.nodes) == ("n3", ("n2", "n3", "n4"))


def test_kinds_come_from_structure_and_cover_the_first_and_last_block():
    model, feeds = blocks(4)
    kinds = Sites(load_model(model).fitted(feeds)).by_kind([node.name for node in model.graph.node])
    assert [len(kind) for kind in kinds] == [4] * 7


def test_sibling_norms_are_all_cured_with_room_for_larger_inputs():
    model, inputs, _ = deployed("sibling_norms")
    result = checked((model, inputs), "fp16")
    assert [finding.cause for finding in result.findings] == ["overflow"]
    assert set(result.keep_fp32).isdisjoint(with_op(onnx.load(model), "MatMul"))
    larger = {name: 4 * array for name, array in np.load(inputs).items()}
    assert checked((result.cure.model, larger), None, reference=model).verdict == "healthy"


def test_the_cure_asks_as_many_questions_of_many_blocks_as_of_few(monkeypatch):
    def questions(count):
        build, asked = Layers(), []
        tensor = build.between(1, 2)
        for index in range(count):
            tensor = build.rms_norm(f"norm_{index}", build.op("Mul", tensor, build.constant(400)))
        emulator = search.on_emulator
        with monkeypatch.context() as patch:
            patch.setattr(search, "on_emulator", lambda case: asked.append(1) or emulator(case))
            (finding,) = checked(build.finish(tensor), "fp16").findings
        assert len(finding.repeats) == count - 1
        return len(asked)

    assert questions(40) == questions(5)


def test_a_long_way_from_a_loss_to_its_symptom_is_not_all_in_the_reproducer():
    build = Layers()
    angles = build.add("culprit", "Mul", build.between(100, 200), build.constant(9.7))
    for _ in range(10):
        angles = build.op("Squeeze", build.op("Unsqueeze", angles, build.ints(0)), build.ints(0))
    (finding,) = checked(build.finish(build.add("sine", "Sin", angles)), "bf16").findings
    assert (finding.nodes, finding.verified) == (("culprit", "sine"), True)


class WrongAtItsLevel(TensorRT10):
    def run(self, job):
        run = super().run(job)
        is_fused = b"Softmax" in job.model and job.settings.optimization_level != 2
        outputs = {name: array * 3 + 1 if is_fused else array for name, array in run.outputs.items()}
        return replace(
            run,
            outputs=outputs,
            latency=(2 if job.settings.weak_precision else 5) * 1e-3 if job.timed else None,
        )


def test_another_optimization_level_is_a_cure_and_the_engine_is_timed(monkeypatch):
    monkeypatch.setattr("bisect_trt.cure._WAIT_FOR_FP32", 1000)
    result = on(WrongAtItsLevel(), monkeypatch, "ok_transposed_attention")
    assert (result.cure.settings.optimization_level, result.keep_fp32) == (2, [])
    text = " ".join(str(result).split())
    assert "--builderOptimizationLevel=2" in text
    assert "takes 2 ms: about as fast as fp16, 2.5 times as fast as fp32" in text


def test_a_cure_that_was_timed_on_a_busy_gpu_is_timed_again(monkeypatch):
    slowdowns, run = [3], Engine.run

    def busy_once(engine, build, **how):
        done = run(engine, build, **how)
        is_busy = done.latency and build.settings.optimization_level == 2 and slowdowns
        return replace(done, latency=done.latency * slowdowns.pop()) if is_busy else done

    monkeypatch.setattr(Engine, "run", busy_once)
    result = on(WrongAtItsLevel(), monkeypatch, "ok_transposed_attention")
    assert (result.cure.latencies.cured, slowdowns) == (2e-3, [])


def test_the_speed_of_a_cure_in_words():
    assert speed(Latencies(1.3e-4, 4e-5, None), "bf16").endswith("about as fast as bf16.")
    assert speed(Latencies(0.0103, 0.01, 0.012), "bf16").endswith(
        "3% slower than bf16, 17% faster than fp32."
    )
