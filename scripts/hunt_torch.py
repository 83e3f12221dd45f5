"""Hunts for faults of Torch-TensorRT, with the exact graphs of hunt.py written as torch modules.

    python scripts/hunt_torch.py --seeds 0 300 --out found

Every float type computes these graphs exactly, so any error is a fault. Each fault's repro.py is run too.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).parents[1]))

import bisect_trt
from bisect_trt.tensors.feeds import load_observed
from tests.random_graphs import random_graph

PRECISIONS = ("fp16", "bf16", "fp32")


def sliced(x, start, end, axis, step):
    picked = range(x.shape[axis[0]])[start[0] : end[0] : step[0]]
    window = x[(*[slice(None)] * axis[0], slice(min(picked), max(picked) + 1, abs(step[0])))]
    return window.flip(axis) if step[0] < 0 else window


def running_sum(x, axis, exclusive=0, reverse=0):
    total = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return total - x if exclusive else total


def convolved(x, weight, bias=None, *, pads, group=1, strides=1, kernel_shape=None):
    convolve = (functional.conv1d, functional.conv2d)[x.ndim - 3]
    return convolve(x, weight, bias, strides, pads[: x.ndim - 2], groups=group)


OPERATORS = {
    "Abs": torch.abs,
    "Add": torch.add,
    "Clip": torch.clamp,
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Conv": convolved,
    "CumSum": running_sum,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Gather": lambda x, index, axis: x.index_select(axis, index),
    "GatherElements": lambda x, index, axis: x.gather(axis, index),
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Pad": lambda x, pads: functional.pad(x, [n for at in range(x.ndim)[::-1] for n in pads[at :: x.ndim]]),
    "ReduceMax": lambda x, axes, keepdims: x.amax(axes, bool(keepdims)),
    "ReduceMin": lambda x, axes, keepdims: x.amin(axes, bool(keepdims)),
    "ReduceSum": lambda x, axes, keepdims: x.sum(axes, bool(keepdims)),
    "Relu": torch.relu,
    "Reshape": torch.reshape,
    "Slice": sliced,
    "Sub": torch.sub,
    "Tile": torch.Tensor.repeat,
    "Transpose": lambda x, perm: x.permute(perm),
}


class Exact(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.onnx, self.numbers = model.graph, {}
        indices = {node.input[1] for node in model.graph.node if node.op_type.startswith("Gather")}
        for tensor in model.graph.initializer:
            array = numpy_helper.to_array(tensor)
            if tensor.name in indices or (array.dtype.kind == "f" and array.ndim):
                self.register_buffer(tensor.name.replace(".", "_"), torch.tensor(array))
            else:
                self.numbers[tensor.name] = array.tolist()

    def forward(self, *inputs):
        values = self.numbers | dict(zip((each.name for each in self.onnx.input), inputs, strict=True))
        for node in self.onnx.node:
            operands = (values[n] if n in values else getattr(self, n.replace(".", "_")) for n in node.input)
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            values[node.output[0]] = OPERATORS[node.op_type](*operands, **attributes)
        return tuple(values[each.name] for each in self.onnx.output)


def graphs(given):
    """Each with its name, its inputs and its precision."""
    for folder in given.cases:
        precision = json.loads((folder / "case.json").read_text())["precision"]
        yield (
            folder.name,
            onnx.load(folder / "graph.onnx"),
            load_observed(folder / "inputs.json")[0],
            precision,
        )
    for seed in range(*given.seeds):
        yield f"seed_{seed}", *random_graph(seed, given.nodes), PRECISIONS[seed % len(PRECISIONS)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 300), metavar=("FIRST", "END"))
    parser.add_argument("--cases", type=Path, nargs="*", default=(), help="Such as fixtures/cases/exact_*.")
    parser.add_argument("--nodes", type=int, default=30)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--compile", help="A function to test in Torch-TensorRT's place, as module:name.")
    parser.add_argument("--out", type=Path, default=Path("found"))
    given = parser.parse_args()
    route = {"compile": given.compile, "backend": "torch-tensorrt", "jobs": given.jobs, "progress": False}
    for name, model, feeds, precision in graphs(given):
        inputs = tuple(torch.tensor(feeds[each.name]) for each in model.graph.input)
        result = bisect_trt.bisect(Exact(model), inputs, precision, **route)
        error, seconds = (
            max((row.max_abs_error for row in result.outputs), default=0),
            result.seconds["total"],
        )
        print(f"{name}, {precision}: {result.verdict}, off by {error:g}, in {seconds:.0f} s", flush=True)
        if result.findings:
            script = result.save(given.out / name) / "repro.py"
            status = subprocess.run([sys.executable, script], capture_output=True).returncode
            print(f"{result}\n{name}: repro.py exits with {status}", flush=True)


if __name__ == "__main__":
    main()
