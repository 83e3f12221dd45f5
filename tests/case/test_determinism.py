"""Random nodes and near ties are never blamed, and hide no fault behind them."""

import numpy as np
import onnx
import pytest

from bisect_trt import BuildError, Emulator
from tests.graph.models import cast_model
from tests.judge.test_judge import blame, case, judged, normal
from tests.planted import Planted
from tests.precision.test_faults import checked

NOISES = {
    "like": "n = RandomNormalLike(x)",
    "shaped": "n = RandomUniform<shape=[8, 16]>()",
    "dropout": "t = Tanh(x) n = Dropout(t, half, training)",
}
NORM = "a = Add(n, x) square = Mul(a, a) m = ReduceMean(square) r = Sqrt(m) y = Div(a, r)"


class DrawsItsOwn(Emulator):
    def run(self, model, feeds):
        for node in model.graph.node:
            if node.op_type.startswith("Random"):
                node.attribute.append(onnx.helper.make_attribute("seed", 7.0))
        return super().run(model, feeds)


class RefusesRandom(Emulator):
    def run(self, model, feeds):
        if any(node.op_type.startswith("Random") for node in model.graph.node):
            raise BuildError("Random operators are not supported.")
        return super().run(model, feeds)


def noisy(noise="like", scale=1.0):
    weights = {"half": 0.5, "training": True}
    return case(f"{NOISES[noise]} {NORM}", weights=weights, x=normal(8, 16, scale=scale))


@pytest.mark.parametrize("noise", NOISES)
def test_an_output_behind_a_random_node_is_compared(noise):
    result = judged(noisy(noise), DrawsItsOwn(), "fp16")
    assert (result.verdict, result.outputs[0].name) == ("healthy", "y")
    assert 0 < result.outputs[0].error < 0.002
    assert any("same draws" in note and "'n'" in note for note in result.notes)
    assert judged(noisy(noise), DrawsItsOwn(), "fp16").outputs == result.outputs


@pytest.mark.parametrize("noise", NOISES)
def test_an_overflow_behind_a_random_node_is_cured_and_the_model_stays_random(noise):
    model, feeds = noisy(noise, scale=400)
    result = checked((model, feeds), "fp16")
    assert blame(result) == [("precision", "overflow", "square")]
    assert result.node_count == len(model.graph.node)
    fixed = result.cure.model
    assert [info.name for info in fixed.graph.input] == ["x"]
    assert {node.name for node in fixed.graph.node} >= {node.name for node in model.graph.node}
    assert not any(attribute.name == "seed" for node in fixed.graph.node for attribute in node.attribute)
    assert checked((fixed, feeds), None, reference=model).verdict == "healthy"


def test_a_miscompile_that_marking_hides_behind_a_random_node():
    result = judged(noisy(), Planted("square", marking_hides=True), "fp16")
    assert blame(result) == [("miscompile", "wrong_values", "square")]


def test_an_engine_that_cannot_build_the_random_node_still_fails():
    assert blame(judged(noisy(), RefusesRandom(), "fp16")) == [("build_failure", "build_failure", "n")]


@pytest.mark.parametrize("backend", ["emulator", Emulator()], ids=["emulator", "engine"])
def test_rounding_that_changes_the_shape_of_a_draw_is_no_crash(backend):
    body = """s = Mul(x, w) c = Ceil(s) length = Cast<to=7>(c) zeros = ConstantOfShape(length)
        n = RandomNormalLike(zeros) y = Add(n, zeros)"""
    result = checked(case(body, weights={"w": 1.001}, x=np.float32([7])), "bf16", backend)
    assert result.verdict == "healthy"
    assert {row.name for row in result.outputs} >= {"y", "s"}


def detector(score_scale=1.0, box_scale=1.0):
    """Keeps the rows whose score passes a threshold, and the first score only just does."""
    body = """big = Mul(x, scale) sq = Mul(big, big) root = Sqrt(sq) score = Div(root, scale)
        passes = Greater(score, half) kept = Compress<axis=0>(boxes, passes)
        area = Mul(kept, kept) y = Sqrt(area)"""
    feeds = {"x": np.float32([0.50001, 0.1, 0.9, 0.8]), "boxes": (2 + normal(4, 4, scale=0.1)) * box_scale}
    return case(body, weights={"half": 0.5, "scale": score_scale}, **feeds)


@pytest.mark.parametrize("backend", ["emulator", Emulator()], ids=["emulator", "engine"])
def test_a_near_tie_that_changes_a_shape_is_healthy_and_named(backend):
    result = checked(detector(), "fp16", backend)
    assert (result.verdict, result.node_count) == ("healthy", 8)
    assert any(
        "changes 1 of 3 choices (33%) at 'passes'. Each is a near tie" in note for note in result.notes
    )


@pytest.mark.parametrize(("scales", "culprit"), [((4096.0, 1), "sq"), ((1.0, 400), "area")])
def test_an_overflow_before_or_behind_such_a_tie_is_found(scales, culprit):
    result = checked(detector(*scales), "fp16")
    assert blame(result) == [("precision", "overflow", culprit)]
    assert [info.name for info in result.cure.model.graph.output] == ["y"]
    assert "passes" in [node.name for node in result.cure.model.graph.node]


@pytest.mark.parametrize(("box_scale", "verdict"), [(1, "healthy"), (400, "precision")])
def test_saved_outputs_whose_shape_a_near_tie_changed(box_scale, verdict):
    model, feeds = detector(box_scale=box_scale)
    observed = Emulator().run(cast_model(model, feeds, "fp16"), feeds)
    assert len(observed["y"]) == 2
    assert checked((model, feeds), "fp16", None, observed=observed).verdict == verdict


def test_another_shape_is_outside_the_users_own_bound():
    result = checked(detector(), "fp16", atol=0.1)
    assert result.verdict == "precision"
    assert "passes" in result.keep_fp32


def test_a_model_with_no_output_to_compare_is_not_called_healthy():
    result = checked(case("y = RandomNormalLike(x)", x=normal(4)), "fp16")
    assert result.verdict == "untested"
    assert "None of the model's outputs" in " ".join(str(result).split())
