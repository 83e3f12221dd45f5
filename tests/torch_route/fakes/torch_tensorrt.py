"""Torch-TensorRT as far as its caller sees it, on the CPU. Its engines get a convolution's bias wrong."""

from types import SimpleNamespace

import torch

__version__ = "0.0.fake"
ENABLED_FEATURES = SimpleNamespace(tensorrt_rtx=True)
torch.cuda.device_count, torch.cuda.set_device = lambda: 1, lambda index: None
torch.cuda.get_device_name, torch.cuda.get_device_capability = lambda: "Fake GPU", lambda: (0, 0)


class FakeTensorRTModule(torch.nn.Module):
    def __init__(self, target):
        super().__init__()
        self.target = target

    def forward(self, *args, **kwargs):
        is_convolution = self.target == torch.ops.aten.convolution.default
        return self.target(*((*args[:2], None, *args[3:]) if is_convolution else args), **kwargs)


def _compile(exported, arg_inputs, min_block_size=5, torch_executed_ops=(), dryrun=False, **others):
    module = exported.run_decompositions().module(check_guards=False)
    calls = [node for node in module.graph.nodes if hasattr(node.target, "overloadpacket")]
    left = {*torch_executed_ops, "torch.ops.aten.erf.default"}
    supported = [node for node in calls if f"torch.ops.{node.target}" not in left]
    for node in [] if dryrun or len(supported) < min_block_size else supported:
        module.add_module(f"_run_on_acc_{node.name}", FakeTensorRTModule(node.target))
        node.op, node.target = "call_module", f"_run_on_acc_{node.name}"
    module.recompile()
    return module


dynamo = SimpleNamespace(compile=_compile)
