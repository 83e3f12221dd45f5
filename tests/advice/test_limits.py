"""TensorRT's limits, as its real parser and builder tell of them."""

import re

import onnx.parser
import pytest

from bisect_trt import Result, bisect
from bisect_trt.advice.limits import limit_of
from tests.advice.refused import REFUSED
from tests.planted import case, deployed
from tests.report.saved_results import MYELIN_ERROR, needs_rtx

QUIET = {"progress": False, "jobs": 1}


def found(result):
    assert result.verdict == "build_failure"
    return [(finding.node, finding.cause, finding.repeats) for finding in result.findings]


def refusal_of(model):
    import tensorrt_rtx as trt

    class Log(trt.ILogger):
        def log(self, severity, message):
            errors.extend([message] * (int(severity) <= int(trt.ILogger.ERROR)))

    errors, logger = [], Log()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model.SerializeToString()):
        return str(parser.get_error(0))
    assert builder.build_serialized_network(network, builder.create_builder_config()) is None
    return "\n".join(errors)


@needs_rtx
@pytest.mark.parametrize("advice", REFUSED)
def test_each_limit_says_what_to_change(advice):
    model = REFUSED[advice]
    (op,) = (node.op_type for node in model.graph.node if node.name == "bad")
    assert advice in limit_of(refusal_of(model), op)


@pytest.mark.parametrize(
    "message",
    [
        MYELIN_ERROR,
        "Error Code 10: Internal Error (Could not find any implementation for node {ForeignNode[a...b]}.)",
        "Internal Error (Assertion !layerImpls.empty() failed. a has no runners that implement it)",
        "In node 0 with name: a and operator: Conv (importConv): UNSUPPORTED_NODE: layer must not be null",
    ],
)
def test_a_bug_is_no_limit(message):
    assert limit_of(message, "Conv") is None


@needs_rtx
def test_a_limit_is_one_finding_with_nothing_to_file(tmp_path):
    result = bisect(*deployed("zero_point_build")[:2], **QUIET)
    assert found(result) == [("n1", "unsupported", ())]
    assert re.search("symmetrically.*before the Gather", result.findings[0].explanation)
    saved = {path.name for path in result.save(tmp_path).rglob("*")}
    assert "repro.py" in saved
    for name in "issue.md", "reproducer.zip":
        assert name not in saved
        assert name not in f"{result}{(tmp_path / 'report.html').read_text()}"
    assert found(Result.load(tmp_path)) == found(result)


@needs_rtx
def test_a_model_that_follows_the_advice_builds():
    file, inputs, _ = deployed("zero_point_build")
    model = onnx.load(file)
    gather, dequantize = (onnx.NodeProto.FromString(n.SerializeToString()) for n in model.graph.node[:2])
    table, zero = gather.input[0], dequantize.input[2]
    next(each for each in model.graph.initializer if each.name == zero).raw_data = b"\0"
    dequantize.input[0], gather.input[0] = table, gather.output[0]
    dequantize.output[0], gather.output[0] = gather.output[0], dequantize.output[0]
    model.graph.node[0].CopyFrom(dequantize)
    model.graph.node[1].CopyFrom(gather)
    del model.graph.value_info[:]
    assert bisect(model, inputs, **QUIET).verdict in ("healthy", "untested")


@needs_rtx
@pytest.mark.parametrize("shapes", [{}, {"opt_shapes": "x0:1x16x16", "max_shapes": "x0:4x16x16"}], ids=str)
def test_branches_that_do_not_fit_the_profile_are_a_limit_at_the_if(shapes):
    result = bisect(*deployed("if_rank_build")[:2], **shapes, **QUIET)
    assert found(result) == [("n11", "unsupported", ())]
    assert "both branches" in result.findings[0].explanation
    assert result.findings[0].verified and len(result.findings[0].nodes) <= 5 and result.cure.profile == ()


@needs_rtx
def test_each_limit_of_a_model_is_told_once():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        g (int8[2,2] x, int8[2,2] z) => (float y) <float s = {0.5}, int8 p = {3}> {
            [first] a = DequantizeLinear(x, s, p)
            [second] b = DequantizeLinear(z, s, p)
            c = Add(a, b)
            [det] y = Det(c)
        }""")
    assert sorted(found(bisect(model, **QUIET))) == [
        ("det", "unsupported", ()),
        ("first", "unsupported", ("second",)),
    ]


@needs_rtx
def test_a_bug_of_the_builder_is_still_to_be_filed(tmp_path):
    result = bisect(*case("or_cast_build")[:2], **QUIET)
    assert [cause for _, cause, _ in found(result)] == ["build_failure"]
    assert (result.save(tmp_path) / "issue.md").exists()
