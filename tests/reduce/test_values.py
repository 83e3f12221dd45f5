import numpy as np
import pytest

from bisect_trt import Emulator
from bisect_trt.backends.emulator import run_emulated
from bisect_trt.graph.cast import widen
from bisect_trt.graph.load import load_model
from tests.planted import Planted, case
from tests.reduce.in_process import (
    Builder,
    When,
    arrays_of,
    breaks_tolerances,
    meets_tolerances,
    needing_all,
    reproducer_of,
)


class InFp32:
    def run(self, model, feeds):
        return run_emulated(widen(load_model(model).fitted(feeds)), feeds, False)


def is_small_integers(array):
    return np.isin(array.astype(float), range(-3, 4)).all()


@pytest.mark.parametrize("name", ["epsilon_underflow", "layer_norm_pow", "masked_row", "rotary_angles"])
def test_precision_faults_show_with_made_up_values(name):
    model, inputs, facts = case(name)
    reproducer = reproducer_of((model, inputs), Emulator(), facts["precision"])
    assert reproducer.synthetic and breaks_tolerances(reproducer, Emulator())


def variance(b):
    x = b.input("x", b.random.normal(90, 0.7, (4, 64)).astype("f"))
    mean = b.op("ReduceMean", x, b.ints(1))
    return b.op("Sub", b.op("ReduceMean", b.op("Mul", x, x), b.ints(1)), b.op("Mul", mean, mean))


def long_sum(b):
    return b.op("ReduceSum", b.input("x", b.random.uniform(900, 1020, (2, 70)).astype("f")), b.ints(1))


def tiny_squares(b):
    x = b.input("x", b.random.normal(0, 2e-5, (4, 64)).astype("f"))
    return b.op("Div", x, b.op("Sqrt", b.op("ReduceSum", b.op("Mul", x, x), b.ints(1))))


@pytest.mark.parametrize(
    ("make", "precision"), [(variance, "bf16"), (long_sum, "fp16"), (tiny_squares, "fp16")]
)
def test_cancellation_overflow_and_underflow_do_too(make, precision):
    build = Builder()
    reproducer = reproducer_of(build.model(make(build)), Emulator(), precision)
    assert reproducer.synthetic
    assert meets_tolerances(reproducer, InFp32()) and breaks_tolerances(reproducer, Emulator())


def test_operands_that_must_be_positive_or_in_range_get_values_that_are():
    build = Builder()
    rows = build.op("Gather", build.weight(300, 4), build.input("ids", build.random.integers(0, 300, 5)))
    case = build.model(build.op("Div", rows, build.op("Sqrt", build.constant(build.random.random(4)))))
    reproducer = reproducer_of(case, needing_all(case[0]))
    assert reproducer.synthetic and all(map(is_small_integers, arrays_of(reproducer).values()))
    assert all(np.isfinite(array).all() for array in reproducer.expected.values())


@pytest.mark.parametrize("level", [-np.inf, np.finfo("f").min])
def test_a_mask_keeps_its_level_and_the_rest_become_small_integers(level):
    build = Builder()
    mask = build.input("mask", np.triu(np.full((4, 4), level, "f"), 1))
    case = build.model(build.add("last", "Max", build.x(4, 4), mask))
    reproducer = reproducer_of(case, When("last", lambda _, arrays: set(arrays["mask"].flat) == {0, level}))
    assert reproducer.synthetic and is_small_integers(reproducer.inputs["x1"])


def test_each_operand_can_get_its_own_kind_of_values():
    build = Builder()
    large, zero = build.input("large", np.float32([700, 900])), build.input("zero", np.float32([0, 0]))
    case = build.model(
        build.add(
            "last",
            "Gemm",
            *(build.op("Unsqueeze", x, build.ints(0)) for x in (large, zero)),
            build.x(1),
            transB=1,
        )
    )

    def holds(_, arrays):
        return {"large", "zero"} <= arrays.keys() and arrays["large"].min() > 200 and not arrays["zero"].any()

    reproducer = reproducer_of(case, When("last", holds))
    assert reproducer.synthetic and is_small_integers(reproducer.inputs["x2"])


def test_a_scatter_never_writes_twice_to_one_place():
    build = Builder()
    places = build.input("places", build.random.permutation(40)[:20].reshape(-1, 1))
    case = build.model(build.add("last", "ScatterND", build.x(40, 3), places, build.x(20, 3)))
    reproducer = reproducer_of(case, Planted("last"))
    assert (
        reproducer.synthetic
        and len(set(reproducer.inputs["places"].flat)) == reproducer.inputs["places"].size < 20
    )


def test_integers_are_never_divided_by_zero():
    build = Builder()
    x = build.input("x", build.random.integers(50, 99, 8))
    quotient = build.op("Div", x, build.op("Sub", x, build.input("y", build.random.integers(20, 40, 8))))
    case = build.model(build.op("Cast", quotient, to=1))
    reproducer = reproducer_of(case, needing_all(case[0]))
    assert reproducer.synthetic and (reproducer.inputs["x"] != reproducer.inputs["y"]).all()


@pytest.mark.parametrize("constant", [1e-5, 0.5, 3, -10000, 0.044715, 2**0.5, (2 / np.pi) ** 0.5, 12**-0.5])
def test_constants_that_define_an_operation_stay(constant):
    build = Builder()
    case = build.model(build.add("last", "Mul", build.x(12), build.constant(constant)))
    reproducer = reproducer_of(case, Planted("last"))
    assert reproducer.synthetic and arrays_of(reproducer)["const_0"] == np.float32(constant)


def test_tolerances_allow_for_rounding_before_the_faulty_node():
    build = Builder()
    product = build.add("product", "MatMul", build.x(4, 64), build.weight(64, 4))
    case = build.model(build.add("last", "Exp", build.op("Mul", product, build.constant(3))))
    real = case[1]["x0"]
    fault = When(
        "last",
        lambda graph, arrays: "product:0" in graph.outputs and np.allclose(arrays["x0"].sum(), real.sum()),
        needs=["product", "Mul_1"],
    )
    reproducer = reproducer_of(case, fault, "bf16")
    assert meets_tolerances(reproducer, Emulator()) and breaks_tolerances(reproducer, fault)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float32])
def test_an_input_that_is_a_single_number_is_replaced(dtype):
    build = Builder()
    step = build.add("victim", "Cast", build.input("step", np.array(187, dtype)), to=1)
    reproducer = reproducer_of(build.model(build.op("Add", step, build.x(4))), Planted("victim"), "fp16")
    assert reproducer.synthetic
    assert reproducer.inputs["step"].shape == () and reproducer.inputs["step"] != 187
