"""Engines that round in their own way are healthy, and wrong ones are blamed on the exact node."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import pytest

import bisect_trt
from bisect_trt.backends.emulator import Emulator, run_emulated
from bisect_trt.backends.reference import Program
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.cast import widen
from bisect_trt.graph.cut import mark
from bisect_trt.graph.load import load_model
from bisect_trt.judge.judge import judge
from tests.graph.models import case_of
from tests.planted import Planted, run_spoiled
from tests.reduce.in_process import When, _Here

both_types = pytest.mark.parametrize("precision", ["fp16", "bf16"])


def normal(*shape, scale=1.0, seed=0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(np.float32)


def case(body, outputs="float[] y", opset=18, weights=None, **feeds):
    """A model in ONNX's text syntax and its inputs. Each node is named after its first result."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> g () => ({outputs}) {{{body}}}'
    )
    for name, array in feeds.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
    for name, values in (weights or {}).items():
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.name = node.output[0]
    return model, feeds


def dense(rows=16):
    weights = {"w": normal(32, 32, scale=0.2), "v": normal(32, 32, scale=0.2, seed=1), "b": normal(32)}
    body = "m = MatMul(x, w) a = Add(m, b) t = Tanh(a) n = MatMul(t, v) s = Sigmoid(n) y = Mul(s, a)"
    return case(body, weights=weights, x=normal(rows, 32))


def judged(model_and_inputs, backend, precision):
    with mock.patch("bisect_trt.backends.choose.pool_for", _Here):
        return bisect_trt.bisect(*model_and_inputs, precision, backend, 1, progress=False)


def blame(result):
    return [(finding.verdict, finding.cause, finding.node) for finding in result.findings]


def assert_healthy_though_off(result):
    assert (result.verdict, blame(result)) == ("healthy", [])
    assert result.outputs[0].error > 0


class Custom:
    def run(self, model, feeds):
        return self.compute(load_model(model).fitted(feeds), feeds)


class Fused(Custom):
    """Rounds only what it returns, so a marked tensor is not what the next node read."""

    def compute(self, graph, feeds):
        def returned(name, array):
            node = graph.producer[name]
            held = graph.types[node.reads[0] if node.op == "Cast" and array.dtype.kind == "f" else name]
            return as_type(as_type(array, held.numpy), graph.types[name].numpy)

        outputs = Program(widen(graph), graph.outputs).run(feeds)
        return {name: returned(name, array) for name, array in outputs.items()}


class Kernel(Custom):
    """The emulator, with `function` of the operands in place of one node."""

    def __init__(self, node, function):
        self.node, self.function = node, function

    def compute(self, graph, feeds):
        if self.node not in graph.position:
            return run_emulated(graph, feeds, False)
        node = graph.node(self.node)
        varying = [name for name in node.reads if name not in graph.constants]
        known = {**graph.constants, **run_emulated(mark(graph, varying), feeds, False)}
        return run_spoiled(graph, feeds, [node], lambda _: self.function(*map(known.get, node.inputs)))


class Several(Planted):
    def __init__(self, *nodes, **options):
        super().__init__(None, **options)
        self.nodes = nodes

    def victims(self, graph):
        return [node for node in graph.nodes if node.name in self.nodes]


class Returns(Custom):
    """Hands one tensor back changed. What is computed from it stays right."""

    def __init__(self, **changes):
        self.changes = changes

    def compute(self, graph, feeds):
        outputs = run_emulated(graph, feeds, False)
        return {name: self.changes.get(name, np.asarray)(array) for name, array in outputs.items()}


def with_middle(change):
    def changed(array):
        array = array.copy()
        array.flat[array.size // 2] = change(array.flat[array.size // 2])
        return array

    return changed


@both_types
def test_an_engine_that_does_not_round_between_nodes_is_healthy(precision):
    assert_healthy_though_off(judged(dense(), Fused(), precision))


@pytest.mark.parametrize("offset", [0, 1], ids=["mixed signs", "one sign"])
@pytest.mark.parametrize("terms", [256, 4096])
def test_fp16_partial_sums_are_healthy(terms, offset):
    def in_steps(left, right):
        total = np.float16(0)
        for at in range(0, terms, 8):
            total = (total + left[:, at : at + 8].astype(np.float32) @ right[at : at + 8]).astype(np.float16)
        return total

    weights = {"w": (normal(terms, 16) + offset) / np.sqrt(terms)}
    model = case("m = MatMul(x, w) y = Transpose(m)", weights=weights, x=normal(16, terms) + offset)
    result = judged(model, Kernel("m", in_steps), "fp16")
    assert_healthy_though_off(result)
    assert result.outputs[0].error > 2 * result.outputs[0].predicted_error


@pytest.mark.parametrize("terms", [4, 64, 512])
@pytest.mark.parametrize("scale", [1e-7, 1e-6, 1e-5])
def test_fp16_partial_sums_among_subnormals_are_rounding_and_a_wrong_sign_is_not(terms, scale):
    def in_steps(left, right):
        total = np.float16(0)
        for at in range(0, terms, step := max(terms // 64, 1)):
            products = left[:, at : at + step].astype(np.float32) @ right[at : at + step]
            total = (total + products).astype(np.float16)
        return total

    weights = {"w": normal(terms, 96) / np.sqrt(terms)}
    model = case("m = MatMul(x, w) y = Transpose(m)", weights=weights, x=normal(98, terms, scale=scale))
    subject = case_of(*model, "fp16")

    def deviations(kernel):
        outputs = Kernel("m", kernel).compute(subject.build.graph, subject.build.feeds)
        return judge(subject, outputs).deviations

    assert not deviations(in_steps)
    assert deviations(lambda left, right: -in_steps(left, right)) or scale < 1e-5


def edge_filters_on_flat_patches(op):
    """Eight filters of 3 x 16 x 16, each half positive and half negative."""
    signs = np.where(np.arange(16) < 8, 1, -1)[:, None] * np.ones((8, 3, 16, 16))
    filters = (signs + normal(8, 3, 16, 16, scale=0.1)) / 16
    patches = normal(200, 1, 1, 1) + normal(200, 3, 16, 16, scale=0.01)
    if op == "Conv":
        return case("m = Conv(x, w) y = Transpose(m)", weights={"w": filters}, x=patches)
    w, x = (array.transpose(0, 2, 3, 1).reshape(len(array), -1) for array in (filters, patches))
    call = {"MatMul": "MatMul", "Gemm": "Gemm<transB=1>", "Einsum": 'Einsum<equation="...k,nk->...n">'}[op]
    return case(f"m = {call}(x, w) y = Transpose(m)", weights={"w": w.T if op == "MatMul" else w}, x=x)


def tap_by_tap(x, w):
    """As TensorRT for RTX 1.6.1 appears to compute a Conv on three channels in fp16."""
    shape = (len(x), 8, 1, 1)[: x.ndim]
    x, w = (a.transpose(0, 2, 3, 1).reshape(len(a), -1) if a.ndim == 4 else a for a in (x, w))
    x, w = (array.astype(np.float16).astype(np.float32) for array in (x, w.T if len(w) == 8 else w))
    total = np.float16(0)
    for at in range(0, len(w), 3):
        total = (total + x[:, at : at + 3] @ w[at : at + 3]).astype(np.float16)
    return total.reshape(shape)


@pytest.mark.parametrize("op", ["Conv", "MatMul", "Gemm", "Einsum"])
def test_fp16_partial_sums_that_dwarf_the_result_are_rounding_and_lost_terms_are_not(op):
    def without_some_terms(x, w):
        x = x.copy()
        x.reshape(len(x), -1)[:, :24] = 0
        return tap_by_tap(x, w)

    model = edge_filters_on_flat_patches(op)
    subject = case_of(*model, "fp16")
    outputs = Kernel("m", tap_by_tap).compute(subject.build.graph, subject.build.feeds)
    assert not judge(subject, outputs).deviations
    outputs = Kernel("m", without_some_terms).compute(subject.build.graph, subject.build.feeds)
    assert judge(subject, outputs).deviations


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_a_sum_in_another_order_is_healthy(precision):
    def by_halves(terms, _):
        while terms.shape[1] > 1:
            terms = np.add(*np.split(terms, 2, axis=1))
        return terms

    model = case("y = ReduceSum(x, axes)", weights={"axes": [1]}, x=normal(64, 512))
    assert_healthy_though_off(judged(model, Kernel("y", by_halves), precision))


@both_types
def test_a_difference_of_nearly_equal_values_is_healthy(precision):
    body = "a = Exp(x) b = Exp(z) d = Sub(a, b) y = Add(d, a)"
    x = normal(32, 32)
    result = judged(case(body, x=x, z=x + normal(32, 32, scale=1e-3, seed=1)), Fused(), precision)
    assert_healthy_though_off(result)
    assert next(row.emulator_error for row in result.tensors if row.name == "d") > 0.1


@both_types
@pytest.mark.parametrize("backend", [Fused(), Emulator()], ids=["fused", "unfused"])
@pytest.mark.parametrize("low", [np.finfo(np.float32).min, -1e4, -np.inf])
def test_an_attention_mask_is_healthy(low, backend, precision):
    body = "s = MatMul(q, k) m = Where(keep, zero, low) a = Add(s, m) p = Softmax(a) y = MatMul(p, v)"
    feeds = {"q": normal(16, 8), "k": normal(8, 16), "v": normal(16, 4), "keep": np.tri(16, dtype=bool)}
    assert_healthy_though_off(
        judged(case(body, weights={"zero": 0.0, "low": low}, **feeds), backend, precision)
    )


@both_types
@pytest.mark.parametrize("backend", [Fused(), Emulator()], ids=["fused", "unfused"])
@pytest.mark.parametrize(
    ("step", "output"),
    [
        ("y = ArgMax<axis=1>(m)", "int64[] y"),
        ("top, y = TopK(m, three)", "int64[] y"),
        ("n = MatMul(x, v) g = Greater(m, n) y = Where(g, half, naught)", "float[] y"),
        ("y = Floor(m)", "float[] y"),
    ],
    ids=["ArgMax", "TopK", "Where", "Floor"],
)
def test_a_near_tie_that_flips_is_healthy(step, output, backend, precision):
    weights = {"w": normal(16, 16), "v": normal(16, 16, seed=1), "three": [3], "half": 0.5, "naught": 0.0}
    weights["w"] += normal(16, 1) * (4 if "ArgMax" in step else 1)
    model = case(f"m = MatMul(x, w) {step}", output, weights=weights, x=normal(4096, 16))
    assert_healthy_though_off(judged(model, backend, precision))


class FusesNorm(Custom):
    """Returns the steps of a normalisation as they are rounded, and computes its result apart, in fp32."""

    def compute(self, graph, feeds):
        outputs = run_emulated(graph, feeds, False)
        if {"mean", "y"} <= graph.position.keys():
            outputs["y"] = Fused().compute(graph, feeds)["y"]
        return outputs


def far_from_zero_norm():
    body = "mean = ReduceMean(x, last) d = Sub(x, mean) p = Mul(d, d) v = ReduceMean(p, last) r = Sqrt(v)"
    x = as_type(24 + normal(64, 32), np.dtype("bfloat16")).astype(np.float32)
    return case(f"{body} y = Div(d, r)", weights={"last": [-1]}, x=x)


def test_a_node_that_reads_another_copy_of_a_marked_tensor_is_healthy():
    assert blame(judged(far_from_zero_norm(), FusesNorm(), "bf16")) == []


def test_an_error_as_small_that_is_the_nodes_own_is_still_a_miscompile():
    result = judged(far_from_zero_norm(), Planted("y", change=lambda array: array + 0.06), "bf16")
    assert blame(result) == [("miscompile", "wrong_values", "y")]


def test_the_gap_between_two_fp32_implementations_is_healthy():
    noisy = Several(*"matnsy", change=lambda array: array * (1 + 1e-5 * np.sign(normal(*array.shape))))
    result = judged(dense(), noisy, "fp32")
    assert_healthy_though_off(result)
    assert result.outputs[0].error > 2e-5


@pytest.mark.parametrize(("precision", "remark"), [("tf32", ":"), (None, ", though it was not asked for")])
def test_tf32_is_healthy_and_named(precision, remark):
    result = judged(dense(), Emulator(tf32=True), precision)
    assert_healthy_though_off(result)
    assert any(note.startswith(f"TF32 explains the gap{remark}") for note in result.notes)


@pytest.mark.parametrize("body", ["y = Sin(x)", "y = Conv(x, w)"])
def test_noise_is_drawn_for_operators_that_take_bf16_only_at_opset_22(body):
    # The emulator gets these operands exactly, so only the draws can excuse their being off by one step.
    x = as_type(40 + normal(1, 2, 8, 8), np.dtype("bfloat16")).astype(np.float32)
    model = case(body, opset=22, weights={"w": np.reshape([1.0, -1.0], (1, 2, 1, 1))}, x=x + 1e-3)

    def off_by_a_step(x, w=None):
        x = x.astype(np.float32)
        return np.sin(x + 0.125) if w is None else x[:, :1] + 0.125 - x[:, 1:]

    result = judged(model, Kernel("y", off_by_a_step), "bf16")
    assert "miscompile" not in [finding.verdict for finding in result.findings]
    assert 0 < result.tensors[0].replay_excess <= 1
    assert not result.left_in_fp32


@both_types
def test_one_wrong_element_in_a_large_tensor(precision):
    result = judged(dense(rows=4096), Planted("t", change=with_middle(lambda value: value + 0.5)), precision)
    assert blame(result) == [("miscompile", "wrong_values", "t")]
    assert result.findings[0].mismatch.wrong_elements == 1


@pytest.mark.parametrize("node", "matnsy")
def test_a_tenth_too_much_in_bf16(node):
    result = judged(dense(), Planted(node, change=lambda array: array.astype(np.float32) * 1.1), "bf16")
    assert blame(result) == [("miscompile", "wrong_values", node)]


@pytest.mark.parametrize(
    ("body", "output", "change"),
    [
        ("y = ArgMax<axis=1>(t)", "int64[] y", lambda index: (index + 1) % 8),
        ("y = Add(ids, ids)", "int64[] y", lambda value: value + 1),
        ("y = Cast<to=7>(t)", "int64[] y", lambda value: value + 5),
        ("y = Greater(t, x)", "bool[] y", np.logical_not),
        ("y = Equal(ids, ids)", "bool[] y", np.logical_not),
    ],
    ids=["ArgMax", "large integers", "Cast", "Greater", "Equal"],
)
def test_one_wrong_integer_or_bool(body, output, change):
    x = np.random.default_rng(0).permuted(np.tile(np.arange(8, dtype=np.float32) + 0.3, (64, 1)), axis=1)
    model = case(f"t = Add(x, x) {body}", output, x=x, ids=2**60 + np.arange(64))
    result = judged(model, Planted("y", change=with_middle(change)), "fp16")
    assert blame(result) == [("miscompile", "wrong_values", "y")]


@both_types
@pytest.mark.parametrize(("wrong", "cause"), [(500, "wrong_values"), (np.nan, "inf_or_nan")])
def test_near_ties_do_not_excuse_an_element_that_is_far_off(wrong, cause, precision):
    model = case("m = MatMul(x, w) y = Floor(m)", weights={"w": normal(16, 16)}, x=normal(512, 16))
    result = judged(model, Planted("y", change=with_middle(lambda _: wrong)), precision)
    assert blame(result) == [("miscompile", cause, "y")]


def test_nodes_after_a_wrong_shape_are_not_blamed():
    class SkipsTranspose(Custom):
        def compute(self, graph, feeds):
            nodes = (replace(node, op="Identity") if node.op == "Transpose" else node for node in graph.nodes)
            return run_emulated(replace(graph, nodes=tuple(nodes)), feeds, False)

    model = case("a = Tanh(x) t = Transpose(a) s = Softmax(t) y = Neg(s)", x=normal(4, 6))
    result = judged(model, SkipsTranspose(), "fp16")
    assert blame(result) == [("miscompile", "wrong_shape", "t")]
    assert not result.findings[0].repeats


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        (Returns(t=lambda array: array.astype(np.float16)), "wrong_type"),
        (Returns(t=lambda array: array.astype(np.int32)), "wrong_type"),
        (Planted("t", change=with_middle(lambda _: np.inf)), "inf_or_nan"),
        (Planted("t", change=with_middle(lambda _: np.nan)), "inf_or_nan"),
    ],
    ids=["fp16", "int32", "inf", "NaN"],
)
def test_a_wrong_type_or_a_value_that_is_no_number(backend, cause):
    assert blame(judged(dense(), backend, "fp16")) == [("miscompile", cause, "t")]


@pytest.mark.parametrize(
    ("body", "output", "cause"),
    [("y = Tanh(t)", "float[] y", "inf_or_nan"), ("y = ArgMax(t)", "int64[] y", "wrong_values")],
)
def test_an_output_that_is_never_written(body, output, cause):
    unwritten = Returns(
        y=lambda array: np.full(array.nbytes, 0xFF, np.uint8).view(array.dtype).reshape(array.shape)
    )
    result = judged(case(f"t = Neg(x) {body}", output, x=normal(4, 6)), unwritten, "fp16")
    assert blame(result) == [("miscompile", cause, "y")]


def test_an_index_so_wrong_that_the_next_node_cannot_be_replayed():
    body = "i = Add(ids, ids) g = Gather(table, i) t = Tanh(g) y = Neg(t)"
    model = case(body, weights={"table": normal(10, 4)}, ids=np.arange(5))
    result = judged(model, Returns(i=lambda index: index + 1000, y=np.zeros_like), "fp16")
    assert blame(result) == [("miscompile", "wrong_values", "i"), ("miscompile", "wrong_values", "y")]


def test_a_size_so_wrong_that_a_replay_would_fill_the_memory():
    body = "n = Add(size, size) zeros = ConstantOfShape(n) y = Add(zeros, x)"
    model = case(body, x=normal(4, 4), size=np.array([2, 2]))
    result = judged(model, Returns(n=lambda lengths: lengths << 22), "fp16")
    assert blame(result) == [("miscompile", "wrong_values", "n")]


def test_each_node_answers_for_itself_after_a_near_tie_has_changed_the_shapes():
    body = "g = Greater(x, half) k = Compress<axis=0>(rows, g) t = Tanh(k) e = Exp(t) y = Neg(e)"
    model = case(body, weights={"half": 0.5}, x=np.float32([0.50001, 0.9, 0.8]), rows=normal(3, 8))
    assert blame(judged(model, Planted("t"), "fp16")) == [("miscompile", "wrong_values", "t")]


def test_a_fault_that_needs_its_operand_marked_gets_no_cure_that_never_looked_at_it():
    class WithOperandMarked(Planted):
        def victims(self, graph):
            is_marked = {"a", "t"} <= {*graph.outputs, *graph.inputs}
            return [node for node in graph.nodes if node.name == "t" and is_marked]

    result = judged(dense(), WithOperandMarked(None), "fp16")
    assert [(finding.node, finding.seen) for finding in result.findings] == [("t", "marked")]
    assert result.cure is None


def test_independent_faults_are_all_reported_and_repeats_grouped():
    result = judged(dense(), Several("m", "t", "n"), "fp16")
    assert [(finding.node, finding.repeats) for finding in result.findings] == [("m", ("n",)), ("t", ())]


@pytest.mark.parametrize("marking_hides", [False, True])
def test_a_miscompile_after_a_precision_fault(marking_hides):
    body = "p = Mul(x, x) r = Sqrt(p) d = Div(x, r) a = Add(d, z) t = Tanh(a) y = Neg(t)"
    model = case(body, x=400 + normal(4, 8), z=normal(4, 8, scale=0.3))
    result = judged(model, Planted("t", marking_hides=marking_hides), "fp16")
    assert sorted(blame(result)) == [("miscompile", "wrong_values", "t"), ("precision", "overflow", "p")]


def test_tensors_are_marked_in_groups_where_all_at_once_do_not_build():
    class FewOutputs(Planted):
        def run(self, model, feeds):
            if len(model.graph.output) > 4:
                raise bisect_trt.BuildError("Too many outputs.")
            return super().run(model, feeds)

    result = judged(dense(), FewOutputs("n"), "fp16")
    assert blame(result) == [("miscompile", "wrong_values", "n")]
    assert [row.name for row in result.tensors if row.replay_excess > 1] == ["n"]


def test_the_one_sample_that_fails_is_found():
    model, feeds = dense()
    backend = When(
        "m", lambda _, arrays: any(np.abs(a).max() > 8 for a in arrays.values()), change=np.negative
    )
    result = judged((model, [feeds, {"x": 4 * feeds["x"]}, feeds]), backend, "fp16")
    assert blame(result) == [("miscompile", "wrong_values", "m")]
    assert (result.samples, result.sample) == (3, 1)


def test_marking_a_tensor_cures_a_bad_fusion():
    result = judged(dense(), Planted("t", needs=["n"], marking_hides=True), "fp16")
    assert [(finding.node, finding.seen) for finding in result.findings] == [("t", "unmarked")]
    assert (result.cure.mark_outputs, result.cure.keep_fp32) == (("t",), ())


@pytest.mark.parametrize(("opset", "agree"), [(13, True), (11, False)])
def test_the_reproducer_says_whether_onnx_agrees_with_onnxruntime(opset, agree):
    # Before opset 13 a Softmax spans every axis from the one it names, and onnx's evaluator forgets that.
    backend = When("y", lambda _, arrays: arrays["x"].shape == (2, 3, 4))
    result = judged(case("y = Softmax<axis=1>(x)", opset=opset, x=normal(2, 3, 4)), backend, "fp32")
    assert result.findings[0].reproducer.references_agree is agree


IN_STEPS = {
    "Gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x * 0.5**0.5).astype(x.dtype)),
    "Sigmoid": lambda x: np.tanh(x / 2) / 2 + 0.5,
    "Softplus": lambda x: np.log(1 + np.exp(x)),
    "Mish": lambda x: x * np.tanh(np.log(1 + np.exp(x))),
}


@pytest.mark.parametrize("op", IN_STEPS)
def test_an_activation_computed_in_fp16_steps_is_healthy_where_its_results_are_tiny(op):
    x = normal(64, 64, scale=1.5) - 6
    x[:, 0] = 2
    graph = case(f"y = {op}(x)", opset=20, x=x)
    assert_healthy_though_off(judged(graph, Kernel("y", IN_STEPS[op]), "fp16"))
    too_large = Kernel("y", lambda x: IN_STEPS[op](x) * 1.1)
    assert blame(judged(graph, too_large, "fp16")) == [("miscompile", "wrong_values", "y")]


def test_outputs_that_are_kept_in_fp32_may_be_rounded_as_they_are_returned():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 20]> g (float16[64] x) => (float16[64] a, float16[64] y)
        { a = Exp(x)  y = Log(a) }"""
    )
    feeds = {"x": np.linspace(-0.1, 0.1, 64).astype(np.float16)}
    result = bisect_trt.bisect(model, feeds, backend=Emulator(), jobs=1, keep_fp32=["Exp", "Log"])
    assert result.verdict == "healthy"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_tiny_loss_has_the_error_of_one(reduction, precision):
    scores, body = (
        np.float32([[20, 0, 0], [0, 18, 0]]),
        f'y = SoftmaxCrossEntropyLoss<reduction="{reduction}">(x, t)',
    )
    model = case(body, x=scores, t=np.int64([0, 1]))
    for added, is_flagged in (3e-8, False), (0.5, True):
        result = judged(
            model, Returns(y=lambda loss, added=added: np.asarray(loss + added, loss.dtype)), precision
        )
        assert (result.verdict == "miscompile") == is_flagged
