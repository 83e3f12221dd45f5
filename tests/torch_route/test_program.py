"""The graph of a module means what the module does, to the reference and when written back as a module."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional

from bisect_trt.backends.protocol import Run
from bisect_trt.case.prepare import prepare
from bisect_trt.errors import InputError
from bisect_trt.graph.convert import to_graph
from bisect_trt.graph.examples import as_tensor
from bisect_trt.graph.export import to_model
from bisect_trt.graph.tracing import as_module, trace
from bisect_trt.graph.weights import WeightReader
from bisect_trt.judge.judge import judge_run
from bisect_trt.options import Options
from bisect_trt.reduce.passes.axes import same_axes
from bisect_trt.tensors.arrays import typed_array
from bisect_trt.torch_route.workload import TorchModel


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.layers = nn.Sequential(
            nn.Conv1d(4, 4, 3, groups=4), nn.BatchNorm1d(4), nn.GELU(), nn.LayerNorm(4)
        )
        self.lstm = nn.LSTM(6, 3, batch_first=True)

    def forward(self, x):
        return self.function(self, x)


def in_place(self, x):
    y = x.clone()
    y[:, 1:3] += 2
    y[y > 1] = 0.5
    return y.relu_()


def rotated(self, x):
    pairs = torch.view_as_complex(x.float().reshape(2, 4, 3, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones(3), torch.arange(3.0))).to(x.dtype)


def without_gradients(self, x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return x.float().pow(2).mean(-1).rsqrt().to(x.dtype)


FORWARDS = {
    "layers": lambda self, x: self.layers(x),
    "moves": lambda self, x: (
        x.permute(2, 0, 1)[1::2].reshape(-1, 4).repeat(2, 1),
        x[:, None, -3:].expand(-1, 2, -1, -1),
        torch.cat(x.split([1, 3], 1)[::-1], 1),
        x.split(9)[0].unbind(1)[2],
        functional.pad(x, (1, 2), value=-0.25),
        x.transpose(0, 2).contiguous().view(6, 8).sum(),
    ),
    "choices": lambda self, x: (*x.max(1), x.argmin(), x.topk(2)[0], x.sort(0)[1], x.long() % 2, x.floor()),
    "lookups": lambda self, x: (
        x.gather(2, x.argsort()),
        x[:, torch.tensor([2, 0])],
        x.scatter(2, x.argsort(), x),
    ),
    "attention": lambda self, x: (
        functional.scaled_dot_product_attention(x, x, x, is_causal=True),
        (x @ x.mT).masked_fill(torch.ones(4, 4).tril() == 0, -torch.inf).softmax(-1),
        torch.addmm(x[0, :, :4], x[0], x[1].T, alpha=0.3),
        torch.baddbmm(x[..., :4], x, x.mT),
        torch.einsum("abc,adc->bd", x, x),
    ),
    "numbers": lambda self, x: (x * 1e-3 + 2, 2**x, torch.where(x > 0, 1.5, x), torch.arange(6) / 4 + x),
    "as they came": lambda self, x: (x, x, self.layers[0].bias),
    "sizes from values": lambda self, x: x[x[:, :, 0] > 0].sum(-1),
    "recurrent": lambda self, x: self.lstm(x)[0],
    "in place": in_place,
    "complex": rotated,
    "contexts": without_gradients,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_graph_means_what_its_module_does(name):
    module = Of(FORWARDS[name]).eval().half()
    x = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(1)).half()
    traced = trace(module, x)
    case = prepare(TorchModel.of(traced), traced.samples, Options()).case(traced.samples[0], None)
    with torch.no_grad():
        eager = torch.utils._pytree.tree_leaves(module(x))
    run = Run(dict(zip(case.graph.outputs, map(typed_array, eager), strict=True)))
    assert not judge_run(case, run)[1]

    # Each node in fp32 is a change that a cure makes.
    for variant in case, case.keeping(case.node_names[::2]):
        sent = to_graph(to_model(variant.build.graph), WeightReader(None))
        rebuilt = as_module(sent, "cpu")(as_tensor(traced.samples[0]["x"]))
        torch.testing.assert_close(list(rebuilt), eager, atol=0.02, rtol=0.01)

    assert same_axes(case.graph)
    first = case.graph.outputs[0]
    assert judge_run(case, Run(run.outputs | {first: np.flip(run.outputs[first]) + 1}))[1]


def test_each_shape_gets_a_graph_with_its_own_lengths():
    module = Of(lambda self, x: x.reshape(x.shape[1], 2) / x.shape[1])
    traced = trace(module, [torch.ones(2, 4), torch.ones(2, 8)])
    workload = prepare(TorchModel.of(traced), traced.samples, Options())
    outputs = [workload.case(feeds, None).expected["output"] for feeds in workload.samples]
    assert [(each.shape, each[0, 0]) for each in outputs] == [((4, 2), 1 / 4), ((8, 2), 1 / 8)]


def test_a_branch_inside_the_program_is_refused():
    module = Of(lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    with pytest.raises(InputError, match="is a cond"):
        TorchModel.of(trace(module, torch.ones(2)))
