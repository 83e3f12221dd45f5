from dataclasses import replace

import pytest

pytest.importorskip("torch")

import torch

from bisect_trt.errors import InputError
from bisect_trt.graph.keywords import keywords_for
from bisect_trt.graph.model import Graph, Node
from bisect_trt.options import Options
from bisect_trt.settings import Settings
from bisect_trt.torch_route.compile_options import compilation_of, lowered_by_compiler

ONE_RESHAPE = Graph((Node("view", "Reshape", ("x", "shape"), ("y",)),), ("x",), ("y",), {}, {}, {})


def read(given):
    return compilation_of(Options(backend="torch-tensorrt", compile_options=given))


def test_the_command_and_the_library_give_the_same_keywords():
    typed = [
        "use_fp32_acc = true",
        "enabled_precisions={torch.float16}",
        "tiling_optimization_level=fast",
        "torch_executed_ops=aten.add.Tensor",
    ]
    passed = {
        "use_fp32_acc": True,
        "enabled_precisions": {torch.half},
        "tiling_optimization_level": "fast",
        "torch_executed_ops": [torch.ops.aten.add.Tensor],
    }
    assert read(typed) == read(passed)
    assert lowered_by_compiler(read(typed)) == "fp16"


def test_text_stays_text():
    (option,) = read(["name=__import__('os').getpid()"]).options
    assert eval(option.removeprefix("name=")) == "__import__('os').getpid()"


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (["min_block_size"], "not like"),
        ({"a b": 1}, "cannot be a keyword"),
        ({"dryrun": True}, "builds no engine"),
        ({"torch_executed_ops": [3]}, "must hold operators"),
        ({"cache": object()}, "cannot repeat"),
    ],
)
def test_bad_options_are_refused(given, reason):
    with pytest.raises(InputError, match=reason):
        read(given)


@pytest.mark.parametrize(("calls", "size"), [(1, "3"), (9, "1")])
def test_only_a_part_of_the_module_gets_another_block_size(calls, size):
    settings = Settings(tf32=True, compilation=replace(read({"min_block_size": 3}), calls=calls))
    assert keywords_for(settings, ONE_RESHAPE) == {"min_block_size": size}


def test_autocast_keeps_a_node_in_fp32_by_its_operator():
    compilation = read({"enable_autocast": True, "autocast_low_precision_type": torch.bfloat16})
    settings = Settings("weak", lowered_by_compiler(compilation), True, compilation=compilation)
    assert keywords_for(settings, ONE_RESHAPE, ["view"]) == {
        "enable_autocast": "True",
        "autocast_low_precision_type": "torch.bfloat16",
        "autocast_excluded_ops": "{'torch.ops.aten.reshape.default'}",
    }
