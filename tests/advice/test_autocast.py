"""The AutoCast command. One test runs it as printed, where nvidia-modelopt is installed."""

import re
import shlex
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import onnx.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bisect_trt import bisect
from bisect_trt.advice.autocast import autocast_patterns
from bisect_trt.graph.load import load_model
from bisect_trt.report.commands import autocast_command
from bisect_trt.report.patterns import patterns_for
from tests.planted import case
from tests.report.saved_results import AWKWARD, cure

EMULATED = {"backend": "emulator", "progress": False}
PIECES = st.sampled_from([*"ab12/.-$(|\n", "10", AWKWARD])
NAMES = st.sets(st.lists(PIECES, min_size=1, max_size=5).map("".join))
NORM = """[{0}] m{0} = ReduceMean<axes = [-1]>({1})  d{0} = Sub({1}, m{0})  [{0}_pow] p{0} = Pow(d{0}, two)
    v{0} = ReduceMean<axes = [-1]>(p{0})  e{0} = Add(v{0}, two)  r{0} = Sqrt(e{0})  n{0} = Div(d{0}, r{0})
    {2} = Mul(n{0}, w)"""


@pytest.fixture
def patterns(tmp_path):
    def patterns_of(nodes, *tensors, precision="fp16", **changes):
        """For a cure that keeps the nodes which write these tensors."""
        head = """<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
            g (float[2] x, bool c) => (float[2] y) <float two = {2}, float[2] w = {1, 2}>"""
        onnx.save(onnx.parser.parse_model(f"{head} {{ {nodes} }}"), file := tmp_path / "m.onnx")
        graph = load_model(file).graph
        kept = [graph.producer[name].name if name in graph.producer else name for name in tensors]
        return autocast_patterns(replace(cure(*kept), **changes), graph, (), file, precision)

    return patterns_of


def matched(patterns, names):
    return {name for name in names if any(re.match(pattern, name) for pattern in patterns)}


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(NAMES, NAMES)
def test_patterns_match_the_names_and_no_others(names, others):
    # The $ of a regular expression also matches before a last line break.
    others = {name for name in others - names if not name.endswith("\n")}
    found = list(patterns_for(sorted(names), others))
    assert matched(found, names | others) == names
    assert all(pattern.isprintable() and not pattern.startswith("-") for pattern in found)


def test_the_same_nodes_of_every_block_take_one_pattern():
    names = [f"/layers.{block}/norm/{op}" for block in range(24) for op in ("Pow", "ReduceMean")]
    assert list(patterns_for(names, ["/layers.3/norm/Pow_1"])) == [r"/layers\.\d+/norm/(Pow|ReduceMean)$"]


def test_unnamed_nodes_go_by_the_names_that_autocast_gives_them(patterns):
    found = patterns("a = Exp(x)  b = Exp(a)  [log] d = Log(b)  y = Sqrt(d)", "b", "d", "y")
    assert matched(found, ["Exp_2", "Exp_3", "log", "Sqrt_3"]) == {"Exp_3", "log", "Sqrt_3"}


def test_a_layer_norm_that_autocast_fuses_is_kept_whole(patterns):
    found = patterns(f"{NORM.format('a', 'x', 't')} {NORM.format('b', 't', 'y')}", "pb")
    assert matched(found, ["LayerNorm_a", "LayerNorm_b", "a_pow", "b_pow"]) == {"LayerNorm_b", "b_pow"}


def test_a_node_in_a_body_is_kept_through_its_holder(patterns):
    nodes = """[branch] y = If<then_branch = t () => (float[2] p) { [inner] p = Exp(x) },
                               else_branch = e () => (float[2] q) { q = Neg(x) }>(c)"""
    assert patterns(nodes, "inner") == ("branch$",)


@pytest.mark.parametrize(
    "changes", [{"mark_outputs": ("a",)}, {"rewritten": ("n",)}, {"profile": ()}, {"precision": "fp32"}]
)
def test_there_is_no_command_for_a_cure_that_is_more_than_a_cast(patterns, changes):
    assert patterns("[n] y = Exp(x)", "y") == ("n$",)
    assert patterns("[n] y = Exp(x)", "y", **changes) == ()


def test_there_is_no_command_for_a_model_that_autocast_would_have_to_run(patterns):
    assert patterns("a = com.microsoft.Gelu(x)  [n] y = Exp(a)", "y") == ()


def test_the_command_is_whole_and_needs_no_data(monkeypatch):
    model, inputs, _ = case("layer_norm_pow")
    monkeypatch.chdir(model.parent)
    result = bisect(model.name, inputs, "fp16", **EMULATED)
    words = shlex.split(autocast_command(result, Path("out")))
    assert {f"--onnx_path={model}", "--output_path=out/autocast.onnx", "--data_max=inf"} <= set(words)
    names = [node.name for node in onnx.load(model).graph.node]
    assert matched(words[words.index("--nodes_to_exclude") + 1 :], names) == set(result.keep_fp32)
    assert autocast_command(bisect(onnx.load(model), inputs, "fp16", **EMULATED)) == ""


@pytest.mark.skipif(not find_spec("modelopt"), reason="needs nvidia-modelopt[onnx]")
@pytest.mark.parametrize("name", ["epsilon_underflow", "masked_row"])
def test_the_printed_command_gives_the_cure_for_unnamed_nodes(tmp_path, name):
    file, inputs, _ = case(name)
    model = onnx.load(file)
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, file := tmp_path / "unnamed.onnx")
    result = bisect(file, inputs, "fp16", **EMULATED)
    subprocess.run([sys.executable, *shlex.split(autocast_command(result, tmp_path))[1:]], check=True)
    again = bisect(tmp_path / "autocast.onnx", inputs, reference=file, **EMULATED)
    assert (result.verdict, again.verdict, again.precision) == ("precision", "healthy", "fp16")
