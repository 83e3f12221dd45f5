"""Compile functions with planted faults, and modules to find them in."""

import torch
from torch import nn

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self, width, is_odd):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.Linear(width, width),
        )
        self.is_odd = is_odd

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        mixed = (torch.sigmoid(gate) * value).transpose(1, 2).flip(1).transpose(1, 2)
        if self.is_odd:
            mixed = torch.tanh(mixed.cumsum(1).flatten(1)).reshape(x.shape)
        return x + 0.3 * self.down(mixed)


class Stack(nn.Module):
    """Only the blocks in `odd` have a tanh, a cumsum and a reshape."""

    def __init__(self, depth, odd, width=24):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Block(width, at in odd) for at in range(depth)))

    def forward(self, x):
        return self.blocks(x)


def example(length=10, seed=0):
    return torch.randn(2, length, 24, generator=torch.Generator().manual_seed(seed))


def calls(module, target):
    return module.graph.find_nodes(op="call_function", target=target)


def planted(module, inputs, fault=None, torch_executed_ops=()):
    """One function for all faults, so that its workers stay warm."""
    if fault:
        globals()[fault](module, torch_executed_ops)
    module.recompile()
    return module


def tanh_as_sigmoid(module, left_alone):
    for node in calls(module, aten.tanh.default):
        if "torch.ops.aten.tanh.default" not in left_alone:
            node.target = aten.sigmoid.default


def bad_fusion(module, left_alone):
    """A reshape that only a tanh reads loses its sign. An output is a reader too, so marking hides it."""
    for node in calls(module, aten.tanh.default):
        if (source := node.args[0]).target == aten.reshape.default and len(source.users) == 1:
            with module.graph.inserting_before(node):
                node.args = (module.graph.call_function(aten.abs.default, (source,)),)


def refuses_cumsum(module, left_alone):
    if calls(module, aten.cumsum.default):
        raise NotImplementedError("There is no kernel for a running sum.")


def lowered(module, inputs):
    """A right compiler that rounds in its own way."""
    return torch.export.export(module, tuple(inputs)).run_decompositions().module()
