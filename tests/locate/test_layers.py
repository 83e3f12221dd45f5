import numpy as np
import pytest

from bisect_trt.backends.protocol import Layer, Run
from bisect_trt.case.case import Case, Target
from bisect_trt.case.emulated import emulated_run
from bisect_trt.graph.formats import FP16
from bisect_trt.graph.load import load_model
from bisect_trt.locate.layers import first_wrong_layer, layer_of
from bisect_trt.settings import Settings
from tests.reduce.in_process import Builder

EARLY = Layer("early", ("a Cast of ours", "a/MatMul", "a/BiasAdd", "a/Tanh"), ("engine_0",))
LATE = Layer("late", ("b/MatMul", "b/BiasAdd", "b/Tanh"), ("engine_1", "not a debug tensor"))


@pytest.fixture(scope="module")
def case():
    build = Builder()
    model, feeds = build.model(build.dense("b", build.dense("a", build.x(4, 8), 8, 8), 8, 6))
    return Case.of(load_model(model).fitted(feeds), feeds, Target(FP16, Settings()))


def test_a_node_is_found_in_its_layer():
    assert layer_of("b/BiasAdd", [EARLY, LATE]) is LATE
    assert layer_of("b", [EARLY, LATE]) is None


def right(array):
    return array.astype(np.float16)


@pytest.mark.parametrize(
    ("early", "late", "wrong"),
    [
        pytest.param(right, right, None, id="rounded"),
        pytest.param(lambda array: right(array).reshape(4, 8, 1, 1), right, None, id="reshaped"),
        pytest.param(lambda array: np.zeros(5), right, None, id="of no node's size"),
        pytest.param(right, np.zeros_like, LATE, id="zeros"),
        pytest.param(right, lambda array: array * np.nan, LATE, id="NaN"),
        pytest.param(lambda array: array * 1.1, np.zeros_like, EARLY, id="the earlier of two"),
    ],
)
def test_debug_tensors_are_matched_by_value(case, early, late, wrong):
    held = case.reference.held
    tensors = {"engine_0": early(held["a/Tanh:0"]), "engine_1": late(held["b/Tanh:0"])}
    run = Run(layers=(EARLY, LATE), debug_tensors=tensors)
    assert first_wrong_layer(case, emulated_run(case), run) is wrong
