"""`healthy` means that each part of each output, each choice and each mask can be shipped."""

import numpy as np
import pytest

from bisect_trt import Emulator
from bisect_trt.case.tolerance import rejects_nonsense
from bisect_trt.result import Tolerance
from tests.judge.test_judge import Custom, Fused, Kernel, Returns, blame, case, judged, normal
from tests.planted import Planted, deployed
from tests.precision.test_faults import checked

SCORES = "sq = Mul(s, s) ms = ReduceMean(sq, one) rt = Sqrt(ms) n = Div(s, rt) sc = Sigmoid(n)"
LAYOUTS = {
    "rows 4 to 83": "y = Concat<axis=1>(b, sc)",
    "columns 4 to 83": "c = Concat<axis=1>(b, sc) y = Transpose<perm=[0, 2, 1]>(c)",
    "columns 400 to 8399": "c = Concat<axis=1>(b, sc) y = Flatten(c)",
    "the 8,000 elements": "c = Concat<axis=1>(b, sc) t = Transpose<perm=[0, 2, 1]>(c) y = Flatten(t)",
}


def detector(layout, scale):
    boxes = np.random.default_rng(0).uniform(0, 640, (1, 4, 100)).astype(np.float32)
    return case(f"{SCORES} {layout}", weights={"one": [1]}, b=boxes, s=normal(1, 80, 100, scale=scale))


def summary(result):
    return " ".join(str(result).split())


class Unmarked(Custom):
    """Changes the output, unless another tensor is marked."""

    def __init__(self, change):
        self.change = change

    def compute(self, graph, feeds):
        outputs = Returns().compute(graph, feeds)
        return {"y": self.change(outputs["y"].copy())} if list(outputs) == ["y"] else outputs


@pytest.mark.parametrize("part", LAYOUTS)
def test_ruined_scores_beside_boxes_are_named_and_cured(part):
    model, feeds = detector(LAYOUTS[part], 300)
    result = checked((model, feeds), "fp16")
    assert blame(result) == [("precision", "overflow", "sq")]
    assert result.findings[0].mismatch.part.startswith(part)
    assert len(np.unique(Emulator().run(result.cure.model, feeds)["y"])) > 1000


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_sound_scores_beside_boxes_are_healthy_and_get_no_tolerance_that_zeros_pass(precision):
    result = judged(detector(LAYOUTS["rows 4 to 83"], 1), Fused(), precision)
    tolerance = result.outputs[0].tolerance
    assert result.verdict == "healthy"
    assert tolerance.atol < 0.5 if tolerance else "--metric y=" in summary(result)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_hidden_fault_in_the_small_slices_of_any_axis(axis):
    scales = np.ones([6 if at == axis else 1 for at in range(3)])
    scales.flat[2:4] = 1e-3
    model = case("t = Tanh(x) y = Mul(t, w)", weights={"w": scales}, x=normal(6, 6, 6))
    result = judged(
        model, Unmarked(lambda y: np.where(scales < 1, -y, y) if y.shape == (6, 6, 6) else y), "bf16"
    )
    assert result.verdict == "miscompile"
    assert result.findings[0].mismatch.part == ("items", "rows", "columns")[axis] + " 2 to 3"


def test_channels_that_stand_for_zero_are_no_part():
    scales = np.ones((1, 32))
    scales[0, :2] = 1e-9
    model = case("t = Tanh(x) y = Mul(t, w)", weights={"w": scales}, x=normal(64, 32))
    assert checked(model, "fp16").verdict == "healthy"


def test_low_probabilities_are_no_part():
    bias = np.where(np.arange(40) < 20, 0, -25.0)
    model = case("a = Add(x, b) y = Softmax(a)", weights={"b": bias}, x=normal(64, 40))
    assert checked(model, "fp16").verdict == checked(model, "bf16").verdict == "healthy"


def classifier(rows=64, scale=4.0):
    return case("p = Sigmoid(x) y = ArgMax<axis=1>(p)", "int64[] y", x=normal(rows, 100, scale=scale))


def test_a_large_share_of_changed_ids_is_a_fault_with_a_cure():
    result = checked(classifier(), "bf16")
    assert (result.verdict, result.cure.error, result.keep_fp32) == ("precision", 0, ["p", "y"])
    assert any("of 64 choices" in note for note in result.notes)


def test_a_large_share_is_seen_over_samples_that_make_one_choice_each():
    model, _ = classifier(rows=1)
    samples = [{"x": normal(1, 100, scale=4, seed=seed)} for seed in range(30)]
    result = checked((model, samples), "bf16")
    assert (result.verdict, result.keep_fp32) == ("precision", ["p", "y"])


def test_one_flip_is_a_fault_where_a_nodes_loss_made_the_tie():
    x = np.linspace(0, 1, 32, dtype=np.float32)[None]
    model = case("a = Add(x, far) y = ArgMax<axis=1>(a)", "int64[] y", weights={"far": 1000.0}, x=x)
    result = checked(model, "bf16")
    assert (blame(result), result.cure.error) == ([("precision", "rounding", "a")], 0)


@pytest.mark.parametrize("wrong", [lambda y: y * 0 - 12345, lambda y: y * 0 + 100, lambda y: (y + 1) % 100])
def test_a_near_tie_excuses_only_a_candidate(wrong):
    result = judged(classifier(scale=8), Returns(y=wrong), "bf16")
    assert result.verdict == "miscompile"


def test_a_class_offset_that_leaves_boxes_no_digits_is_no_near_tie():
    model, inputs, facts = deployed("class_offset_nms")
    result = checked((model, inputs), "bf16")
    assert (result.verdict, result.findings[0].verified) == ("precision", True)
    assert result.findings[0].node in facts["culprits"]
    assert len(next(iter(Emulator().run(result.cure.model, dict(np.load(inputs))).values()))) == 108


def test_the_same_rows_in_another_order_are_healthy_and_said_to_be():
    result = checked(deployed("topk_order")[:2], "fp16", Emulator())
    assert result.verdict == "healthy"
    assert "same rows come back in another order in 't20'" in summary(result)
    assert (result.outputs[0].tolerance, "--metric t20=cosine:" in summary(result)) == (None, True)


@pytest.mark.parametrize(
    ("is_sorted", "reversed_outputs", "verdict"),
    [(0, "vi", "healthy"), (0, "v", "miscompile"), (1, "vi", "miscompile")],
)
def test_an_unsorted_topk_may_have_any_order_but_its_rows_stay_whole(is_sorted, reversed_outputs, verdict):
    model = case(
        f"v, i = TopK<sorted={is_sorted}>(x, k)", "float[] v, int64[] i", weights={"k": [9]}, x=normal(4, 50)
    )
    backend = Returns(**dict.fromkeys(reversed_outputs, lambda array: array[:, ::-1]))
    assert judged(model, backend, "fp32").verdict == verdict


def test_nonzero_in_another_order_is_healthy():
    model = case(
        "g = Greater(x, half) y = NonZero(g)", "int64[] y", weights={"half": 0.5}, x=normal(8, 8).round()
    )
    result = judged(model, Kernel("y", lambda g: np.array(np.nonzero(g))[:, ::-1]), "fp16")
    assert (result.verdict, "another order" in summary(result)) == ("healthy", True)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, -1e9, -65504, -1e4, np.nan, np.inf])
def test_a_mask_or_a_nan_may_not_come_back_as_an_ordinary_number(fill, precision):
    banned = np.arange(50) < 10
    model = case("y = Where(ban, fill, x)", weights={"ban": banned, "fill": float(fill)}, x=normal(2, 50))
    assert judged(model, Emulator(), precision).verdict == "healthy"
    unbans = Returns(y=lambda y: np.where(banned, 100, y).astype(y.dtype) if y.shape == (2, 50) else y)
    assert judged(model, unbans, precision).verdict == "miscompile"


def test_a_mask_does_not_drown_the_logits_beside_it():
    weights = {"ban": np.arange(16) < 4, "fill": -1e4, "one": [1]}
    model = case(f"{SCORES} y = Where(ban, fill, n)", weights=weights, s=normal(8, 16, scale=300))
    assert blame(checked(model, "fp16")) == [("precision", "overflow", "sq")]


def test_the_node_that_is_blamed_for_accumulation_is_in_its_cure():
    model, inputs, facts = deployed("depth_ripple")
    result = checked((model, inputs), "fp16", atol=0.0005)
    assert result.findings[0].cause == "accumulation"
    assert result.findings[0].node in set(result.keep_fp32) & set(facts["culprits"])


class OnlyWhenMarked(Planted):
    def victims(self, graph):
        return [node for node in graph.nodes if node.name == "t" and "t" in graph.outputs]


@pytest.mark.parametrize(("influence", "verdict"), [(1.0, "healthy"), (1e-6, "miscompile")])
def test_a_fault_of_the_marked_engine_counts_unless_the_outputs_would_have_shown_it(
    influence, verdict, tmp_path
):
    model = case("t = Tanh(x) m = Mul(t, w) y = Add(m, x)", weights={"w": influence}, x=normal(8, 8))
    result = judged(model, OnlyWhenMarked(None), "fp16")
    (finding,) = result.findings
    assert (result.verdict, finding.harmless, finding.verified) == (verdict, verdict == "healthy", True)
    assert ("does not affect your engine" in summary(result)) == (verdict == "healthy")
    assert (result.save(tmp_path) / "reproducer.zip").exists()


def test_indices_get_no_tolerance_that_most_wrong_ones_pass():
    indices = np.random.default_rng(0).permutation(1000)[:50]
    assert rejects_nonsense(Tolerance(0, 0), indices, [])
    assert not rejects_nonsense(Tolerance(661, 0), indices, [])
