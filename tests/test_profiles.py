"""Engines that are built for a range of shapes."""

import numpy as np
import pytest

from bisect_trt import InputError, Result
from bisect_trt.backends.emulator import run_emulated
from bisect_trt.backends.protocol import Run
from bisect_trt.case.prepare import prepare
from bisect_trt.case.samples import SampleSet
from bisect_trt.graph.load import load_model
from bisect_trt.options import Options
from bisect_trt.settings import ShapeRange
from bisect_trt.tensors.resize import resized
from tests.planted import GraphBuilder, Planted
from tests.reduce.in_process import in_process

RANGE = {"min_shapes": {"x": (1, 6)}, "opt_shapes": {"x": (4, 6)}, "max_shapes": {"x": (8, 6)}}


def opened(model, *axes):
    for axis, name in zip(model.graph.input[0].type.tensor_type.shape.dim, axes, strict=False):
        axis.dim_param = name
    return model


def batched(batch=3):
    """The Reshape in the middle takes the batch from a Shape node."""
    build = GraphBuilder()
    tensor = build.input("x", build.random.standard_normal((batch, 6)).astype(np.float32))
    tensor = build.dense("b", build.dense("a", tensor, 6, 6), 6, 6)
    items = build.add("items", "Shape", tensor, end=1)
    shape = build.add("shape", "Concat", items, build.constant([2, 3], np.int64), axis=0)
    tensor = build.add("flat", "Flatten", build.add("fold", "Reshape", tensor, shape))
    model, feeds = build.model(build.dense("c", tensor, 6, 6))
    return opened(model, "batch"), feeds


def is_dynamic(model):
    return any(
        not axis.HasField("dim_value") for i in model.graph.input for axis in i.type.tensor_type.shape.dim
    )


class WhenDynamic(Planted):
    def run(self, model, feeds):
        graph = load_model(model).fitted(feeds)
        victims = self.victims(graph) if is_dynamic(model) else []
        return self.strike(graph, feeds, victims)


class MatMulsWhenDynamic(WhenDynamic):
    """By their operator, since anonymizing changes the names."""

    def victims(self, graph):
        return [node for node in graph.nodes if node.op == "MatMul"][:1]


class AtOneOpt(Planted):
    def run(self, model, feeds, settings):
        graph = load_model(model).fitted(feeds)
        is_hit = any(each.opt[0] == 4 for each in settings.profile)
        return self.strike(graph, feeds, self.victims(graph) if is_hit else [])


class FirstItemEverywhere(Planted):
    def __init__(self, node):
        super().__init__(node, change=lambda array: np.broadcast_to(array[:1], array.shape))


class Right:
    def run(self, model, feeds):
        return run_emulated(load_model(model).fitted(feeds), feeds, False)


def check(model, feeds, backend, **options):
    return in_process((model, feeds), backend, "fp16", **options)


@pytest.mark.parametrize("given", [{}, RANGE])
def test_a_fault_that_needs_a_dynamic_batch_is_found_reduced_with_it_and_cured_by_pinning(given, tmp_path):
    result = check(*batched(), WhenDynamic("b/BiasAdd"), **given)
    (finding,) = result.findings
    assert (result.verdict, finding.nodes, finding.verified) == ("miscompile", ("b/BiasAdd",), True)
    assert result.settings.profile == (ShapeRange("x", (1, 6), (4, 6), (8, 6)),)
    assert finding.shapes == ({} if given else {"x": (3, 6)})
    (narrowed,) = finding.reproducer.profile
    assert is_dynamic(finding.model) and 0 < narrowed.max[0] - narrowed.min[0] < 7
    assert result.cure.profile == () and "Pin the dynamic axes" in str(result)
    assert Result.load(result.save(tmp_path)).findings[0].reproducer.profile == (narrowed,)


def test_a_cut_keeps_the_nodes_that_measure_a_dynamic_axis():
    (finding,) = check(*batched(), WhenDynamic("fold")).findings
    assert finding.nodes == ("items", "shape", "fold") and finding.verified
    (shapes,) = finding.reproducer.profile
    for shape in shapes.min, shapes.max:
        Right().run(finding.model, resized(finding.reproducer.inputs, {shapes.input: shape}))


def test_another_opt_shape_is_the_cure_where_that_is_enough():
    result = check(*batched(), AtOneOpt("b/BiasAdd"), **RANGE)
    assert result.cure.profile == (ShapeRange("x", (1, 6), (3, 6), (8, 6)),)
    assert "opt shapes x:3x6" in str(result)


def test_a_fault_that_needs_no_dynamic_axis_gets_a_pinned_reproducer():
    result = check(*batched(), Planted("b/BiasAdd"), **RANGE)
    assert not result.findings[0].reproducer.profile and not is_dynamic(result.findings[0].model)


@pytest.mark.parametrize("is_made_up", [False, True])
def test_a_batch_of_one_is_also_tried_with_more_items_that_differ(is_made_up):
    model, feeds = batched(1)
    result = check(model, None if is_made_up else feeds, FirstItemEverywhere("b/Tanh"))
    (finding,) = result.findings
    assert (finding.node, finding.sample, result.samples) == ("b/Tanh", 0, 1) and finding.shapes["x"][0] > 1


@pytest.mark.parametrize("given", [{}, RANGE])
def test_a_model_that_draws_at_random_is_tested_over_the_range_too(given):
    build = GraphBuilder()
    tensor = build.input("x", build.random.standard_normal((3, 6)).astype(np.float32))
    noisy = build.add("noisy", "Add", tensor, build.add("noise", "RandomNormalLike", tensor))
    model, feeds = build.model(build.dense("a", noisy, 6, 6))
    assert check(opened(model, "batch"), feeds, Right(), **given).verdict == "healthy"
    assert check(model, feeds, WhenDynamic("a/Tanh"), **given).findings[0].node == "a/Tanh"


def test_a_profile_whose_points_cannot_be_run_is_not_healthy():
    build = GraphBuilder()
    tensor = build.input("x", np.ones((4, 6), np.float32))
    model, feeds = build.model(build.add("row", "Gather", tensor, build.constant([3], np.int64)))
    result = check(opened(model, "batch"), feeds, "emulator", **RANGE)
    assert (result.verdict, result.unjudged) == ("untested", ("the min shapes",))


def test_a_right_engine_is_healthy_and_both_engines_are_named():
    result = check(*batched(), Right())
    assert result.verdict == "healthy"
    assert any("pinned" in note and "x from 1x6 to 8x6 (opt 4x6)" in note for note in result.notes)


def test_a_sum_that_overflows_only_at_the_end_of_the_range_is_a_precision_fault():
    build = GraphBuilder()
    tensor = build.input("x", np.full((2, 6), 3000, np.float32))
    model, feeds = build.model(build.add("sum", "ReduceSum", tensor))
    model = opened(model, "batch")
    assert check(model, feeds, "emulator").verdict == "healthy"
    (finding,) = check(model, feeds, "emulator", **RANGE).findings
    assert (finding.cause, finding.node) == ("overflow", "sum") and finding.shapes["x"][0] >= 4


def chosen_profile(model, feeds):
    samples = SampleSet(prepare(model, feeds, Options()), False)
    samples.add_range(samples.case(0), may_choose=True)
    return samples.profile


def test_an_axis_that_the_model_cannot_vary_stays_pinned():
    model, feeds = batched()
    assert chosen_profile(opened(model, "batch", "width"), feeds) == (
        ShapeRange("x", (1, 6), (4, 6), (8, 6)),
    )
    build = GraphBuilder()
    tensor = build.input("x", np.ones((3, 6), np.float32))
    model, feeds = build.model(build.add("fold", "Reshape", tensor, build.constant([3, 2, 3], np.int64)))
    assert chosen_profile(opened(model, "batch"), feeds) == ()


def test_other_axes_are_tried_shorter():
    build = GraphBuilder()
    model, feeds = build.model(build.add("neg", "Neg", build.input("x", np.ones((1, 9), np.float32))))
    assert chosen_profile(opened(model, "batch", "seq"), feeds) == (ShapeRange("x", (1, 5), (4, 9), (8, 9)),)


def test_samples_of_many_shapes_share_the_engine_of_a_profile():
    model, _ = batched()
    samples = SampleSet(prepare(model, [batched(n)[1] for n in (1, 5, 2, 8)], Options(**RANGE)), False)
    built = []

    def runner(case):
        built.append(case)
        return lambda feeds: [Run() for _ in feeds]

    assert [each.index for each in samples.runs(range(4), lambda case: case, runner)] == [0, 1, 2, 3]
    assert len(built) == 1


def test_anonymizing_renames_the_profile_and_its_axes():
    reproducer = check(*batched(), MatMulsWhenDynamic(None), anonymize=True).findings[0].reproducer
    assert reproducer.failures and [each.input for each in reproducer.profile] == list(reproducer.inputs)
    assert b"batch" not in reproducer.model.SerializeToString() and is_dynamic(reproducer.model)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"max_shapes": {"y": (8, 6)}}, "--max-shapes.*no input 'y'"),
        ({"min_shapes": {"x": (1, 5)}}, r"expected shape \[batch, 6\]"),
        (RANGE | {"opt_shapes": {"x": (9, 6)}}, r"opt shape \[9, 6\] is not from \[1, 6\] to \[8, 6\]"),
        (RANGE | {"min_shapes": {"x": (4, 6)}}, r"has the shape \[3, 6\], and the profile takes"),
        ({"max_shapes": {"x": (10**12, 6)}}, "--max-shapes"),
    ],
)
def test_a_profile_that_does_not_fit_is_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        check(*batched(), "emulator", **shapes)
