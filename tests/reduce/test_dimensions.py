import numpy as np
import pytest

from bisect_trt import Emulator
from bisect_trt.tensors.write import inputs_json
from tests.planted import Planted
from tests.reduce.in_process import (
    Builder,
    When,
    arrays_of,
    breaks_tolerances,
    meets_tolerances,
    needing_all,
    reproducer_of,
)


def attention(b):
    x = b.x(3, 20, 96)
    heads = [
        b.op("Transpose", b.op("Reshape", part, b.ints(0, 0, 6, -1)), perm=order)
        for part, order in zip(
            b.split(b.op("MatMul", x, b.weight(96, 288)), [96] * 3, -1),
            ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]),
            strict=True,
        )
    ]
    scores = b.op("Add", b.op("MatMul", *heads[:2]), b.x(3, 1, 20, 20))
    mixed = b.op("Transpose", b.op("MatMul", b.op("Softmax", scores), heads[2]), perm=[0, 2, 1, 3])
    return b.op("Add", b.op("MatMul", b.op("Reshape", mixed, b.ints(3, 20, 96)), b.weight(96, 96)), x)


def rotate_half(b):
    x = b.x(10, 64)
    low, high = (
        b.op("Slice", x, *map(b.ints, (start, end, -1))) for start, end in ((0, 32), (32, 2**63 - 1))
    )
    return b.op("Mul", b.op("Concat", b.op("Neg", high), low, axis=1), x)


def torch_group_norm(b):
    grouped = b.op("Reshape", b.x(1, 64, 8, 8), b.ints(0, 32, -1))
    normal = b.op("InstanceNormalization", grouped, b.weight(32), b.weight(32))
    return b.op("Mul", b.op("Reshape", normal, b.ints(1, 64, 8, 8)), b.weight(64, 1, 1))


def residual_conv(b):
    x = b.x(1, 24, 14, 14)
    return b.op(
        "Add", b.op("Conv", x, b.weight(24, 24, 3, 3), b.weight(24), pads=[1] * 4, kernel_shape=[3, 3]), x
    )


def top_k(b):
    values = b.op("TopK", b.x(9, 200), b.ints(50))
    b.nodes[-1].output.append("places")
    return values


# Each with the most elements that any input, constant or output may keep.
GRAPHS = {
    "matmul": (8, lambda b: b.op("MatMul", b.x(5, 30, 40), b.weight(40, 50))),
    "gemm": (4, lambda b: b.op("Gemm", b.x(40, 30), b.weight(50, 40), b.weight(50), transA=1, transB=1)),
    "conv": (32, lambda b: b.op("Conv", b.x(1, 16, 20, 20), b.weight(24, 16, 5, 5), kernel_shape=[5, 5])),
    "residual_conv": (36, residual_conv),
    "grouped_conv": (32, lambda b: b.op("Conv", b.x(1, 32, 20), b.weight(48, 8, 3), b.weight(48), group=4)),
    "depthwise": (16, lambda b: b.op("Conv", b.x(1, 32, 20), b.weight(32, 1, 3), b.weight(32), group=32)),
    "deconv": (
        16,
        lambda b: b.op("ConvTranspose", b.x(1, 12, 20), b.weight(12, 9, 4), b.weight(9), strides=[2]),
    ),
    "pool": (16, lambda b: b.op("AveragePool", b.x(1, 30, 7, 7), kernel_shape=[7, 7])),
    "layer_norm": (8, lambda b: b.op("LayerNormalization", b.x(3, 20, 96), b.weight(96), b.weight(96))),
    "batch_norm": (
        16,
        lambda b: b.op(
            "BatchNormalization", b.x(3, 20, 9, 9), *map(b.weight, [20] * 3), b.constant(b.random.random(20))
        ),
    ),
    "group_norm": (
        16,
        lambda b: b.op("GroupNormalization", b.x(1, 64, 30), b.weight(64), b.weight(64), num_groups=8),
    ),
    "torch_group_norm": (16, torch_group_norm),
    "merge": (8, lambda b: b.op("MatMul", b.op("Reshape", b.x(6, 10, 7), b.ints(6, 70)), b.weight(70, 9))),
    "split_axis": (16, lambda b: b.op("Add", b.op("Reshape", b.x(6, 70), b.ints(6, 10, 7)), b.weight(7))),
    "flatten": (8, lambda b: b.op("Gemm", b.op("Flatten", b.x(6, 10, 7)), b.weight(70, 9))),
    "slice": (16, lambda b: b.op("Slice", b.x(30, 100), *map(b.ints, (70, 90, 1)))),
    "slice_backwards": (16, lambda b: b.op("Slice", b.x(30, 100), *map(b.ints, (-5, 10, 1, -3)))),
    "rotate_half": (16, rotate_half),
    "split": (16, lambda b: b.op("Concat", *b.split(b.x(30, 100), [70, 30], 1)[::-1], axis=1)),
    "pad": (16, lambda b: b.op("Pad", b.x(30, 100), b.ints(0, 20, 0, 9), mode="reflect")),
    "tile": (16, lambda b: b.op("Tile", b.x(30, 10), b.ints(1, 50))),
    "expand": (8, lambda b: b.op("Add", b.op("Expand", b.x(30, 1), b.ints(7, 1, 50)), b.weight(50))),
    "gather": (
        16,
        lambda b: b.op("Gather", b.weight(500, 30), b.input("ids", b.random.integers(0, 500, (3, 20)))),
    ),
    "reduce": (
        8,
        lambda b: b.op("Add", b.op("ReduceSum", b.x(9, 30, 20), b.ints(1), keepdims=0), b.weight(20)),
    ),
    "resize": (32, lambda b: b.op("Resize", b.x(1, 9, 20, 20), "", "", b.ints(1, 9, 40, 40))),
    "top_k": (16, top_k),
    "attention": (48, attention),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_axes_shrink_with_all_that_depends_on_them(name):
    most, make = GRAPHS[name]
    build = Builder()
    model, feeds = build.model(make(build))
    if name == "group_norm":
        model.opset_import[0].version, model.ir_version = 21, 10
    fault = needing_all(model)
    reproducer = reproducer_of((model, feeds), fault)
    sizes = {name: array.shape for name, array in (arrays_of(reproducer) | reproducer.expected).items()}
    assert max(map(np.prod, sizes.values())) <= most, sizes
    assert len(reproducer.model.graph.node) == len(model.graph.node)
    assert reproducer.synthetic
    assert meets_tolerances(reproducer, Emulator()) and breaks_tolerances(reproducer, fault)


@pytest.mark.parametrize(
    ("operand", "axis", "shapes"),
    [("x0", 0, [(64, 2), (2, 2)]), ("x0", 1, [(2, 64), (64, 2)]), ("x1", 1, [(2, 2), (2, 64)])],
)
def test_only_the_axis_that_the_fault_needs_stays_long(operand, axis, shapes):
    build = Builder()
    case = build.model(build.add("product", "MatMul", build.x(128, 128), build.x(128, 128)))
    reproducer = reproducer_of(case, When("product", lambda _, arrays: arrays[operand].shape[axis] > 40))
    assert [array.shape for array in reproducer.inputs.values()] == shapes


def test_a_fault_that_grows_with_an_axis_stays_plain_to_see():
    build = Builder()
    case = build.model(build.add("root", "Tanh", build.x(1024)))
    fault = Planted("root", change=lambda array: array.astype(np.float32) * (1 + array.size / 2048))
    reproducer = reproducer_of(case, fault, "bf16")
    assert 16 < reproducer.inputs["x0"].size < 1024
    assert meets_tolerances(reproducer, Emulator()) and breaks_tolerances(reproducer, fault)


def test_an_elementwise_reproducer_is_under_two_kilobytes():
    build, scope = Builder(), "/encoder/layers.3"
    x = build.add(f"{scope}/self_attn_layer_norm/LayerNormalization", "Tanh", build.x(2, 50, 768))
    branch = build.add(f"{scope}/fc2/Add", "Add", x, build.weight(768))
    case = build.model(build.add(f"{scope}/Add_1", "Add", x, branch))
    reproducer = reproducer_of(case, Planted(f"{scope}/Add_1", change=lambda array: array / 2), "bf16")
    assert reproducer.model.ByteSize() + len(inputs_json(reproducer.inputs)) < 2000
