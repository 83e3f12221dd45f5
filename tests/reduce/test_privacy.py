"""Searches the decoded files of a reproducer.zip for what the user's model and inputs hold."""

import base64
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from bisect_trt import BuildError, Emulator
from bisect_trt.graph.convert import all_graphs
from bisect_trt.graph.load import load_model
from bisect_trt.reduce import verify
from tests.planted import Planted
from tests.reduce.in_process import Builder, When, needing_all, reduced
from tests.reduce.test_control_flow import flow_case

SECRET = "zq7secret"


def unpacked(result, folder):
    with zipfile.ZipFile(result.save(folder) / "reproducer.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert all((folder / name).read_bytes() == data for name, data in files.items())
    return files


def model_arrays(model):
    for graph in all_graphs(model.graph):
        yield from map(numpy_helper.to_array, graph.initializer)
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            yield np.array([attribute.f, *attribute.floats, attribute.i, *attribute.ints])
            yield from [numpy_helper.to_array(attribute.t)] if attribute.HasField("t") else []


def numbers_in(files):
    arrays = []
    for name, data in files.items():
        if name.endswith(".onnx"):
            arrays += model_arrays(onnx.load_from_string(data))
        elif name.endswith(".json"):
            arrays += (
                np.load(io.BytesIO(base64.b64decode(text))) for text in re.findall(rb'"array":"(.*?)"', data)
            )
        elif name.endswith(".bin"):
            arrays += (np.frombuffer(data, kind) for kind in ("f4", "i8") if len(data) % int(kind[1]) == 0)
        else:
            arrays.append(np.array(re.findall(rb"(?:expected|actual) (-?\d+\.\d+)", data), float))
    return {float(value) for array in arrays for value in array.flat}


def leaks(files, arrays):
    """The values that are found as they are, or after rounding to 16 bits."""
    values = np.concatenate([np.ravel(array) for array in arrays]).astype("f")
    forms = {float(value) for kind in ("f", "e", "bfloat16") for value in values.astype(kind)}
    return {value for value in numbers_in(files) & forms if value not in range(-16, 17)}


def recommender():
    """Data in inputs, weights, learned scalars, constant ids and attributes. Also what each tensor holds."""
    b = Builder()
    table = b.weight(2000, 6)
    prompt = b.op("Gather", table, b.ints(1871, 432, 977))
    ids = b.input("ids", np.array([1234, 1999 - 42, 345]))
    picked = b.op("Where", b.op("Equal", ids, b.ints(1234)), b.ints(783), ids)
    x = b.op("Add", b.op("Add", prompt, b.op("Gather", table, picked)), b.x(3, 6))
    x = b.op("LeakyRelu", b.op("Mul", x, b.constant(1.7318)), alpha=0.21734)
    fill = numpy_helper.from_array(np.float32([0.61371]))
    x = b.op("Add", x, b.op("ConstantOfShape", b.ints(3, 6), value=fill))
    x = b.op("Scaler", x, scale=b.random.uniform(1, 2, 6).tolist(), offset=b.random.random(6).tolist())
    b.nodes[-1].domain = "ai.onnx.ml"
    model, feeds = b.model(b.op("MatMul", x, b.weight(6, 2)))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    marked = onnx.ModelProto.FromString(model.SerializeToString())
    marked.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in model.graph.node[:-1])
    return (model, feeds), [*feeds.values(), *model_arrays(model), *Emulator().run(marked, feeds).values()]


def needing_real_values(case):
    """Only one tensor has to stay as it is."""
    real = case[1]["x1"]
    names = [node.name for node in case[0].graph.node]
    return When(names[-1], lambda _, arrays: np.array_equal(arrays["x1"], real), needs=names)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("is_whole", [True, False])
def test_no_value_is_in_the_zip(tmp_path, precision, is_whole):
    case, real = recommender()
    fault = needing_all(case[0]) if is_whole else Planted(case[0].graph.node[-1].name)
    files = unpacked(reduced(case, fault, precision), tmp_path)
    # Made-up values are small integers, but what is computed from them could equal anything in 16 bits.
    assert not leaks(
        {name: files[name] for name in files if precision == "fp32" or name.startswith(("input", "minimal"))},
        real,
    )


def test_real_values_are_found_where_they_were_allowed(tmp_path):
    case, _ = recommender()
    files = unpacked(reduced(case, needing_real_values(case), include_data=True), tmp_path)
    for name in (
        "inputs.json",
        *(name for name in files if name.endswith(".bin") and len(files[name]) == 72),
    ):
        assert leaks({name: files[name]}, [case[1]["x1"]]) >= set(case[1]["x1"].flat)


def test_real_values_otherwise_leave_no_zip(tmp_path):
    case, _ = recommender()
    reduced(case, needing_real_values(case)).save(tmp_path)
    assert not list(tmp_path.rglob("*.zip"))
    assert [path.parent.name for path in tmp_path.rglob("minimal.onnx")] == ["private"]


@pytest.mark.parametrize("value", [np.float32(1.7318), np.float16(0.37), np.int64(50256), np.int8(117)])
def test_a_fault_that_needs_a_learned_scalar_is_not_called_synthetic(value):
    build = Builder()
    x = build.input("x", np.ones(3, value.dtype))
    case = build.model(
        build.op("Cast", build.add("peak", "Max", x, build.constant(value, value.dtype)), to=1)
    )
    fault = When("peak", lambda _, arrays: arrays["const_0"] == value)
    assert not reduced(case, fault, None).findings[0].reproducer.synthetic


def test_a_fallback_to_real_values_is_not_called_synthetic(monkeypatch):
    build = Builder()
    case = build.model(build.add("last", "Neg", build.x(3, 4)))
    in_any_process = verify.verify

    def only_with_real_values(search):
        return verify.Verification(runs=8) if search.steps[-1].synthetic else in_any_process(search)

    for module in "shrink", "minimize":
        monkeypatch.setattr(f"bisect_trt.reduce.{module}.verify", only_with_real_values)
    reproducer = reduced(case, Planted("last")).findings[0].reproducer
    assert not reproducer.synthetic
    np.testing.assert_array_equal(reproducer.inputs["x0"], case[1]["x0"])


def with_secret_names(case, folder):
    """The path of a model that has the secret in each of its names, and a path in each other text."""
    model, feeds = case
    prose = f'File "{folder}/model.py", line 3: unpublished'
    model.doc_string = model.producer_name = model.domain = prose
    model.opset_import.append(helper.make_opsetid(f"com.{SECRET}", 1))
    helper.set_model_props(model, {"source": prose})
    for graph in all_graphs(model.graph):
        values = (*graph.input, *graph.output)
        for part in (graph, *graph.node, *graph.initializer, *values):
            part.name, part.doc_string = f"{SECRET}/{part.name}", prose
            part.metadata_props.add(key="stack_trace", value=prose)
        for node in graph.node:
            node.attribute.append(helper.make_attribute("__layer", "unpublished", prose))
            for names in (node.input, node.output):
                names[:] = [name and f"{SECRET}/{name}" for name in names]
        for value in values:
            for axis in value.type.tensor_type.shape.dim[:1]:
                axis.dim_param = f"{SECRET}_{axis.dim_value}"
    onnx.save(model, folder / f"{SECRET}.onnx")
    return folder / f"{SECRET}.onnx", {f"{SECRET}/{name}": array for name, array in feeds.items()}


class FlowFault(Planted):
    """Known by its operator, so that it outlives the renaming."""

    def __init__(self):
        super().__init__(None)

    def victims(self, graph):
        return [node for node in graph.nodes if node.bodies]


class FlowRefused:
    def run(self, model, feeds):
        for node in load_model(model).graph.nodes:
            for body in node.bodies.values():
                inner = body.nodes[-1]
                where = f"{node.name} ({inner.name} -> {inner.writes[0]})"
                raise BuildError(f"{Path(__file__).parent}/build.cpp:12: no kernel for {where}")
        return Emulator().run(model, feeds)


@pytest.mark.parametrize("anonymize", [True, False])
@pytest.mark.parametrize(
    ("kind", "fault"), [("If", FlowFault()), ("Loop", FlowRefused()), ("Scan", FlowFault())]
)
def test_names_go_on_request_and_prose_and_paths_always(tmp_path, kind, fault, anonymize):
    result = reduced(with_secret_names(flow_case(kind), tmp_path), fault, "fp16", anonymize=anonymize)
    assert result.findings[0].verified and result.findings[0].node == f"{SECRET}/flow"
    files = unpacked(result, tmp_path / "out")
    text = b"".join([*map(str.encode, files), *files.values()])
    assert (SECRET.encode() in text) != anonymize
    for word in ("unpublished", "stack_trace", str(tmp_path), str(Path(__file__).parent)):
        assert word.encode() not in text


def test_an_error_from_before_the_renaming_loses_its_names(tmp_path):
    class OnlyUnderItsName(Planted):
        def strike(self, graph, feeds, victims):
            raise BuildError(f"No kernel for {self.node}, known as myl_{self.node.replace('/', '_')}_0")

    case = with_secret_names(flow_case("If"), tmp_path)
    result = reduced(case, OnlyUnderItsName(f"{SECRET}/flow"), anonymize=True)
    assert not result.findings[0].verified and "No kernel for" in result.findings[0].reproducer.message
    assert SECRET.encode() not in b"".join(unpacked(result, tmp_path / "out").values())


def test_a_bound_that_was_computed_from_an_input_is_not_called_synthetic():
    build = Builder()
    start = build.op("Abs", build.input("time", np.array(1_700_000_123)))
    end = build.op("Add", start, build.constant(4, np.int64))
    case = build.model(
        build.op("Cast", build.add("range", "Range", start, end, build.constant(1, np.int64)), to=1)
    )
    reproducer = reduced(case, Planted("range")).findings[0].reproducer
    assert 1_700_000_123 in reproducer.expected["range:0"] and not reproducer.synthetic
