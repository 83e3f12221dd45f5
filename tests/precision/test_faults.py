"""What counts as a precision fault, and how its cause is told."""

from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

from bisect_trt import bisect
from bisect_trt.backends.emulator import run_emulated
from bisect_trt.graph.cast import widen
from bisect_trt.graph.load import load_model
from bisect_trt.tensors.feeds import load_feeds
from tests.planted import GraphBuilder, case
from tests.reduce.in_process import Builder, _Here


def checked(case, precision, backend="emulator", **options):
    with mock.patch("bisect_trt.backends.choose.pool_for", _Here):
        return bisect(*case, precision, backend, 1, progress=False, **options)


def in_fp32(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


class ComputesInFp32:
    def run(self, model, feeds):
        return run_emulated(widen(load_model(model).fitted(feeds)), feeds, False)


class Layers(Builder):
    def between(self, low, high, *shape):
        values = self.random.uniform(low, high, shape or (4, 16)).astype(np.float32)
        values.flat[0], values.flat[-1] = low, high
        return self.input(f"x{len(self.feeds)}", values)

    def mean(self, tensor):
        return self.op("ReduceMean", tensor, self.ints(-1))

    def rms_norm(self, scope, tensor):
        square = self.add(f"{scope}/square", "Mul", tensor, tensor)
        return self.op("Div", tensor, self.op("Sqrt", self.mean(square)))

    def integers(self, tensor):
        model, feeds = self.model(tensor)
        model.graph.output[0].type.tensor_type.elem_type = TensorProto.INT64
        return model, feeds

    def finish(self, *tensors):
        """A last layer, so that a fault is not at the very end."""
        return self.model(*(self.op("Mul", tensor, self.constant(0.75)) for tensor in tensors))


def result_overflows(build):
    return build.rms_norm("culprit", build.between(100, 1000))


def input_overflows(build):
    return build.add("culprit", "Log", build.between(1, 3e5))


def weight_overflows(build):
    weight = build.constant(np.diag([2e5, *[1] * 15]))
    return build.add("culprit", "MatMul", build.between(0.01, 0.1), weight)


def constant_overflows(build):
    return build.add("culprit", "Div", build.between(1e4, 6e4), build.constant(1e6))


def result_underflows(build):
    return build.rms_norm("culprit", build.between(1e-4, 1.5e-4))


def constant_underflows(build):
    return build.add("culprit", "Mul", build.between(1e4, 6e4), build.constant(1e-8))


def positions_round(build):
    positions = build.add("culprit", "Cast", build.input("at", np.arange(3000)), to=TensorProto.FLOAT)
    return build.op("Cos", positions)


def ids_round(build):
    ids = build.add("culprit", "Cast", build.input("ids", np.arange(900, 964)), to=TensorProto.FLOAT)
    table = build.constant(build.random.standard_normal((1000, 4)))
    return build.op("Gather", table, build.op("Cast", ids, to=TensorProto.INT64))


def angles_round(build):
    return build.op(
        "Sin", build.add("culprit", "Mul", build.input("t", np.float32(range(200))), build.constant(9.7))
    )


def angles_round_far_from_the_cosine(build):
    """As in Hugging Face's rotary embedding, and with more reshapes yet."""
    positions = build.op("Cast", build.input("at", np.arange(256).reshape(1, 1, -1)), to=TensorProto.FLOAT)
    angles = build.add("culprit", "MatMul", build.constant([[[1], [0.875], [0.75], [0.625]]]), positions)
    angles = build.op("Transpose", angles, perm=[0, 2, 1])
    angles = build.op("Concat", angles, angles, axis=-1)
    for _ in range(3):
        angles = build.op("Squeeze", build.op("Unsqueeze", angles, build.ints(0)), build.ints(0))
    return build.op("Add", build.op("Cos", angles), build.op("Sin", angles))


def variance_cancels(build):
    x = build.input("x", build.random.integers(98, 103, (4, 16)).astype(np.float32))
    square = build.add("culprit", "Mul", x, x)
    mean = build.mean(x)
    return build.op("Sub", build.mean(square), build.op("Mul", mean, mean))


def large_mean_cancels(build):
    shifted = build.add("culprit", "Add", build.x(4, 16), build.constant(300))
    return build.op("LayerNormalization", shifted, build.constant(np.ones(16)))


CAUSES = [
    (result_overflows, "fp16", "overflow", "Its result reaches 1e6; fp16 ends at 65504."),
    (input_overflows, "fp16", "overflow", "Its input 'x0' reaches 3e5; fp16 ends at 65504."),
    (weight_overflows, "fp16", "overflow", "Its constant 'const_0' reaches 2e5; fp16 ends at 65504."),
    (constant_overflows, "fp16", "overflow", "Its constant 'const_0' is 1e6; fp16 ends at 65504."),
    (result_underflows, "fp16", "underflow", "Its result falls to 1e-8; fp16 rounds anything under 3e-8"),
    (constant_underflows, "fp16", "underflow", "Its constant 'const_0' is 1e-8; fp16 rounds anything"),
    (positions_round, "bf16", "rounding", "Cos reads values that reach 2999, where bf16 values are 16"),
    (ids_round, "bf16", "rounding", "Cast reads values that reach 963, where bf16 values are 4 apart."),
    (angles_round, "bf16", "rounding", "Sin reads values that reach 1930, where bf16 values are 8 apart."),
    (angles_round_far_from_the_cosine, "bf16", "rounding", "reach 255, where bf16 values are 1 apart."),
    (variance_cancels, "bf16", "cancellation", "in Sub, and bf16 holds them only to the nearest 64."),
    (large_mean_cancels, "bf16", "cancellation", "Values of about 300 cancel to 0.9"),
]


@pytest.mark.parametrize(
    ("layer", "precision", "cause", "figures"), CAUSES, ids=[c[0].__name__ for c in CAUSES]
)
def test_each_cause_is_told_in_the_users_numbers_and_cured(layer, precision, cause, figures):
    build = Layers()
    model, feeds = build.finish(layer(build))
    result = checked((model, feeds), precision)
    (finding,) = result.findings
    assert (finding.verdict, finding.cause, finding.node.split("/")[0]) == ("precision", cause, "culprit")
    assert figures in finding.explanation
    assert finding.verified
    assert result.cure.error < 0.03
    assert checked((result.cure.model, feeds), None, reference=model).verdict == "healthy"


def absorbed_overflow(build):
    return build.op("Tanh", build.op("Exp", build.between(-1, 20)))


def test_an_overflow_that_reaches_no_output_is_healthy():
    build = Layers()
    assert checked(build.finish(absorbed_overflow(build)), "fp16").verdict == "healthy"


@pytest.mark.parametrize("is_upstream", [False, True])
def test_a_harmless_overflow_is_not_blamed_along_with_a_harmful_one(is_upstream):
    build = Layers()
    harmless = absorbed_overflow(build)
    large = build.op("Mul", harmless, build.constant(900)) if is_upstream else build.between(100, 1000)
    result = checked(build.finish(harmless, build.rms_norm("norm", large)), "fp16")
    assert [(finding.node, finding.repeats) for finding in result.findings] == [("norm/square", ())]
    assert not any(name.startswith(("Exp", "Tanh")) for name in result.keep_fp32)


def test_a_loss_that_stays_within_the_bound_is_not_blamed_along_with_a_fault():
    build = Layers()
    slight = build.op("Sin", build.op("Mul", build.between(50, 100), build.constant(1.7)))
    result = checked(build.finish(build.op("Add", slight, result_overflows(build))), "fp16")
    assert [finding.node for finding in result.findings] == ["culprit/square"]
    assert result.cure.error < 0.01


def far_angle(build, first):
    """Rounding in many small steps, each harmless, before an angle that makes the most of it."""
    for _ in range(12):
        first = build.op("Add", first, build.constant(0.013))
    return build.add("sine", "Sin", build.op("Mul", first, build.constant(3000)))


def test_a_value_that_is_lost_far_from_its_amplifier_is_a_fault_with_a_true_cure():
    build = Layers()
    model, feeds = build.finish(far_angle(build, build.between(1, 2)))
    result = checked((model, feeds), "fp16")
    assert (result.verdict, result.findings[0].symptom) == ("precision", "sine")
    assert result.cure.error < 0.03
    assert checked((result.cure.model, feeds), None, reference=model).verdict == "healthy"


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_an_angle_that_tf32_ruins_is_a_fault_with_no_cure(precision):
    build = Layers()
    product = build.op("MatMul", build.between(1, 2), build.constant(np.eye(16) * 1.01))
    result = checked(build.finish(far_angle(build, product)), precision)
    assert (result.verdict, result.findings[0].symptom, result.cure) == ("precision", "sine", None)
    assert any("--fp32" in note for note in result.notes)


def test_ending_an_overflow_is_no_cure_while_another_fault_is_left():
    build = Layers()
    product = build.op("MatMul", result_overflows(build), build.constant(np.eye(16) * 1.01))
    blown_up = build.op("Div", far_angle(build, product), build.rms_norm("norm", build.between(300, 1000)))
    result = checked(build.finish(blown_up), "fp16")
    assert "overflow" in [finding.cause for finding in result.findings]
    assert result.cure is None
    assert any("leaves a fault" in note for note in result.notes)


def test_an_overflow_that_only_the_emulator_shows_is_a_note_on_the_node_that_does_the_harm():
    build = Layers()
    result = checked(
        build.finish(absorbed_overflow(build), result_overflows(build)), "fp16", ComputesInFp32()
    )
    assert result.verdict == "healthy"
    (note,) = result.notes
    assert note.startswith("Risk") and "'culprit/square'" in note


@pytest.mark.parametrize(("length", "verdict"), [(20, "healthy"), (80, "precision")])
def test_error_that_builds_up_evenly_is_a_fault_once_it_is_past_the_bound(length, verdict):
    build = Layers()
    tensor = build.between(1, 1.2)
    for _ in range(length):
        tensor = build.op("Add", tensor, build.constant(0.003))
    model, feeds = build.model(tensor)
    result = checked((model, feeds), "bf16")
    assert (result.verdict, result.outputs[0].error > 0.1) == (verdict, verdict == "precision")
    if result.findings:
        assert (result.findings[0].cause, result.findings[0].node in result.keep_fp32) == (
            "accumulation",
            True,
        )
        assert checked((result.cure.model, feeds), None, reference=model).verdict == "healthy"


@pytest.mark.parametrize("size", [1, 1000])
def test_a_near_tie_that_flips_an_argmax_is_healthy(size):
    build = Layers()
    scores = build.op("Add", build.input("x", np.float32([[1, 1.001, 0]]) * size), build.constant(0.25))
    result = checked(build.integers(build.op("ArgMax", scores, axis=1)), "bf16")
    assert (result.verdict, result.outputs[0].error) == ("healthy", 1)


def test_an_amplifier_that_only_flips_a_near_tie_is_not_blamed():
    build = Layers()
    nudge = build.op("Sub", build.input("x", np.float32([[100, 100.2, 50]])), build.constant([99, 99, 50]))
    scores = build.op("Add", nudge, build.constant([8, 7.9, 0]))
    result = checked(build.integers(build.op("ArgMax", scores, axis=1)), "bf16")
    assert (result.verdict, result.outputs[0].error) == ("healthy", 1)


def test_a_fault_before_an_argmax_is_found_though_near_ties_flip_after_the_cure():
    build = Layers()
    normal = build.rms_norm("norm", build.between(-1000, 1000, 2000, 16))
    scores = build.op("Add", normal, build.weight(16))
    result = checked(build.integers(build.op("ArgMax", scores, axis=1)), "fp16")
    assert [(finding.node, finding.cause) for finding in result.findings] == [("norm/square", "overflow")]
    assert 0 < result.cure.error < 0.01
    assert len(result.keep_fp32) <= 3


def test_one_id_in_a_thousand_that_rounds_is_a_fault():
    build = Layers()
    ids = build.op("Cast", build.input("ids", np.arange(1050, 2050)), to=TensorProto.FLOAT)
    result = checked(build.integers(build.op("Cast", ids, to=TensorProto.INT64)), "fp16")
    assert (result.verdict, result.outputs[0].error, result.cure.error) == ("precision", 0.001, 0)


def test_positions_that_round_in_a_comparison_are_a_fault():
    build = Layers()
    at = build.op("Cast", build.input("at", np.arange(300)), to=TensorProto.FLOAT)
    is_seen = build.op("LessOrEqual", at, build.op("Unsqueeze", at, build.ints(1)))
    result = checked(build.model(build.op("Cast", is_seen, to=TensorProto.FLOAT)), "bf16")
    assert (result.verdict, result.cure.error) == ("precision", 0)


def test_a_near_tie_among_large_values_that_flips_a_comparison_is_healthy():
    build = Layers()
    scores = build.input("x", np.float32([300.2, *range(400, 4000, 4)]))
    is_past = build.op("Greater", build.op("Mul", scores, build.constant(0.5)), build.constant(150))
    result = checked(build.model(build.op("Cast", is_past, to=TensorProto.FLOAT)), "bf16")
    assert result.outputs[0].error > 0
    assert result.verdict == "healthy"


@pytest.mark.parametrize("is_one_output", [False, True])
def test_independent_faults_are_all_reported_earliest_first_with_repeats_grouped(is_one_output):
    build = Layers()
    tensors = [
        build.rms_norm("small", build.between(1e-4, 1.5e-4)),
        build.rms_norm("first", build.between(100, 1000)),
        build.op("Sin", build.add("angle", "Mul", build.between(100, 1000), build.constant(9.7))),
        build.rms_norm("second", build.between(100, 1000)),
    ]
    result = checked(build.finish(*[build.op("Sum", *tensors)] if is_one_output else tensors), "fp16")
    assert [(finding.node, finding.cause, finding.repeats) for finding in result.findings] == [
        ("small/square", "underflow", ()),
        ("first/square", "overflow", ("second/square",)),
        ("angle", "rounding", ()),
    ]
    assert result.cure.error < 0.01


def test_faults_in_adjacent_nodes_are_told_apart():
    build = Layers()
    first = build.rms_norm("first", build.between(100, 1000))
    angle = build.add("angle", "Mul", first, build.constant(5000))
    result = checked(build.finish(build.op("Sin", angle)), "fp16")
    assert (result.findings[0].node, result.findings[0].cause) == ("first/square", "overflow")
    assert result.cure.error < 0.01


@pytest.mark.parametrize(
    ("positions", "verdict"), [(128, "healthy"), (512, "precision"), (1024, "precision")]
)
def test_rotary_angles_are_a_fault_only_in_long_sequences(positions, verdict):
    path, inputs, _ = case("rotary_angles")
    model = onnx.load(path)
    (feeds,) = load_feeds(inputs, load_model(path).specs)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = positions
    del model.graph.value_info[:]
    result = checked((model, {name: array[:positions] for name, array in feeds.items()}), "bf16")
    assert (result.verdict, bool(result.cure)) == (verdict, verdict == "precision")


def perceptron():
    build = Layers()
    tensor = build.x(4, 16)
    for layer in range(3):
        tensor = build.dense(f"layer_{layer}", tensor, 16, 16)
    return build.model(tensor)


def test_a_model_outside_the_users_tolerance_is_located_and_cured():
    build = Layers()
    large = build.add("large", "MatMul", build.x(4, 16), build.constant(np.eye(16) * 100.3))
    model, feeds = build.model(large, build.dense("small", build.x(4, 16), 16, 16))
    atol = checked((model, feeds), "bf16").outputs[0].max_abs_error / 2
    result = checked((model, feeds), "bf16", atol=atol)
    assert (result.verdict, result.findings[0].node, result.keep_fp32) == ("precision", "large", ["large"])
    assert checked((result.cure.model, feeds), None, reference=model, atol=atol).verdict == "healthy"


def test_a_tolerance_that_tf32_breaks_has_no_cure_and_says_why():
    result = checked(perceptron(), "fp16", atol=1e-5)
    assert (result.verdict, result.cure) == ("precision", None)
    assert any("--fp32" in note for note in result.notes)
    assert checked(perceptron(), "fp32", atol=1e-5).verdict == "healthy"


def test_a_fault_inside_the_users_tolerance_is_healthy():
    build = Layers()
    assert checked(build.finish(angles_round(build)), "bf16", atol=2).verdict == "healthy"


def test_rtol_alone_is_a_bound_too():
    build = Layers()
    small = build.model(build.op("Exp", build.x(4, 16)))
    assert checked(small, "bf16", rtol=0.05).verdict == "healthy"
    assert checked(small, "bf16", rtol=0.001).keep_fp32 == ["Exp_0"]


@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32"])
def test_the_suggested_tolerance_passes_for_every_sample(precision):
    model, feeds = perceptron()
    samples = [{name: array * scale for name, array in feeds.items()} for scale in (0.01, 8, 1)]
    tolerance = checked((model, samples), precision).outputs[0].tolerance
    assert 0 < tolerance.atol <= 0.2
    for sample in samples:
        assert checked((model, sample), precision, **vars(tolerance)).verdict == "healthy"


def test_the_other_type_is_called_healthy_only_when_it_is():
    def is_bf16_advised(*layers, scales=(1,)):
        build = Layers()
        model, feeds = build.finish(*(layer(build) for layer in layers))
        samples = [{name: array * scale for name, array in feeds.items()} for scale in scales]
        result = checked((model, samples), "fp16")
        assert result.verdict == "precision"
        return any(note.startswith("In bf16") for note in result.notes)

    assert is_bf16_advised(result_overflows)
    assert not is_bf16_advised(result_overflows, angles_round)
    assert not is_bf16_advised(result_overflows, angles_round, scales=(0.001, 1))


def test_the_reproducer_of_an_underflow_does_not_overflow():
    build = GraphBuilder()
    tensor = build.input("x", build.random.standard_normal((2, 8, 6, 6), np.float32))
    for index in range(6):
        filters = build.constant(build.random.standard_normal((8, 1, 3, 3)) / 200)
        tensor = build.add(f"conv{index}", "Conv", tensor, filters, group=8, pads=[1] * 4)
        tensor = build.add(f"relu{index}", "Relu", tensor)
    result = bisect(*build.model(tensor), "fp16", "emulator", progress=False)
    assert {finding.cause for finding in result.findings} == {"underflow"}
    for finding in result.findings:
        assert all(np.abs(array).max() < 65504 for array in finding.reproducer.expected.values())
