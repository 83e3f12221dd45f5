import io
import logging
import subprocess
import sys
import time
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from bisect_trt.case.prepare import prepare
from bisect_trt.errors import InputError, MachineError
from bisect_trt.graph import tracing
from bisect_trt.graph.from_torch import module_paths, to_onnx
from bisect_trt.options import Options
from tests.graph.models import cast_model


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def module_of(torch):
    """Makes a module from its forward function and its children."""

    def make(forward, **children):
        module = type("Example", (torch.nn.Module,), {"forward": forward})()
        for name, child in children.items():
            module.add_module(name, child)
        return module

    return make


@pytest.fixture
def convolution(torch):
    nn = torch.nn
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(), nn.MaxPool2d(2))


@pytest.fixture
def image(torch):
    return torch.randn(1, 2, 6, 6)


def export_module(module, inputs):
    traced = tracing.trace(module, inputs)
    return to_onnx(traced), traced.samples[0]


def run(model, feeds):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in model.graph.output), session.run(None, feeds), strict=True))


def model_with_names(*names, op_type="Relu"):
    nodes = [onnx.helper.make_node(op_type, [], [], name) for name in names]
    return onnx.ModelProto(graph=onnx.GraphProto(node=nodes))


def test_export_computes_what_the_module_does_in_evaluation_mode(convolution, image):
    model, feeds = export_module(convolution, image)
    expected = convolution.eval()(image).detach().numpy()
    np.testing.assert_allclose(run(model, feeds)["output"], expected, atol=1e-5)


def test_export_leaves_the_module_and_inputs_as_they_were(torch, convolution, image):
    convolution[3].eval()
    modes = [part.training for part in convolution.modules()]
    state = {name: tensor.clone() for name, tensor in convolution.state_dict().items()}
    _, feeds = export_module(convolution, image)
    assert [part.training for part in convolution.modules()] == modes
    torch.testing.assert_close(dict(convolution.state_dict()), state, atol=0, rtol=0)
    assert torch.is_tensor(convolution(image))
    assert not np.shares_memory(feeds["input"], image.numpy())


def test_export_prints_and_writes_nothing(convolution, image, tmp_path, monkeypatch, capfd, recwarn):
    monkeypatch.chdir(tmp_path)
    export_module(convolution, image)
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list
    assert not list(tmp_path.iterdir())
    assert logging.getLogger().isEnabledFor(logging.ERROR)


def test_export_holds_no_source_paths(torch, module_of):
    model, _ = export_module(module_of(lambda self, x: x.sin()), torch.ones(2))
    assert b".py" not in model.SerializeToString()


@pytest.mark.parametrize("form", [tuple, list, dict])
def test_inputs_that_are_not_tensors_are_fixed_in_the_graph(torch, module_of, form):
    def forward(self, x, scale, bias, pair, unused):
        return x * scale + pair[0] - pair[1]

    x, first, second, unused = (torch.full((2,), value) for value in (1.0, 20.0, 5.0, 7.0))
    arguments = {"x": x, "scale": 3, "bias": None, "pair": [first, second], "unused": unused}
    inputs = dict(reversed(arguments.items())) if form is dict else form(arguments.values())
    model, feeds = export_module(module_of(forward), inputs)
    assert {name: array[0] for name, array in feeds.items()} == {
        "x": 1,
        "pair_0": 20,
        "pair_1": 5,
        "unused": 7,
    }
    assert run(model, feeds)["output"].tolist() == [18, 18]


@pytest.mark.parametrize(("value", "expected"), [(2.0, 31.0), (-2.0, 2.0)])
def test_branch_on_a_value_follows_the_example(torch, module_of, capfd, value, expected):
    def forward(self, x):
        self.calls += 1
        x += 1
        return self.calls + (x * 10 if x.sum() > 0 else -x)

    module, x = module_of(forward), torch.tensor([value])
    module.register_buffer("calls", torch.zeros(1))
    model, feeds = export_module(module, x)
    assert run(model, feeds)["output"].item() == expected
    assert (module.calls.item(), x.item()) == (0, value)
    assert capfd.readouterr() == ("", "")


def test_outputs_are_named_by_their_place(torch, module_of):
    @dataclass
    class Result:
        x: object
        top: object
        layers: object
        loss: object
        cache: object

    def forward(self, x):
        return Result(x + 1, x.topk(1), [x * 2, {"key": x * 3}], None, object())

    outputs = run(*export_module(module_of(forward), torch.tensor([4.0])))
    assert {name: array.item() for name, array in outputs.items()} == {
        "x_output": 5,
        "top_0": 4,
        "top_1": 0,
        "layers_0": 8,
        "layers_1_key": 12,
    }


def test_hugging_face_model_with_a_cache_in_its_output(torch):
    transformers = pytest.importorskip("transformers")
    module = transformers.GPT2Model(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2))
    inputs = transformers.BatchEncoding({"input_ids": torch.tensor([[1, 2, 3]])})
    model, feeds = export_module(module, inputs)
    expected = module.eval()(**inputs).last_hidden_state.detach().numpy()
    np.testing.assert_allclose(run(model, feeds)["last_hidden_state"], expected, atol=1e-5)
    assert "h.0.mlp.c_fc" in module_paths(model).values()


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_16_bit_module_gives_a_valid_typed_graph(torch, convolution, image, dtype, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    torch_dtype = getattr(torch, dtype.name)
    image = image.to(device, torch_dtype)
    model, feeds = export_module(convolution.to(device, torch_dtype), image)
    onnx.checker.check_model(model, full_check=True)
    assert onnx.helper.tensor_dtype_to_np_dtype(model.graph.output[0].type.tensor_type.elem_type) == dtype
    assert model.graph.node[0].op_type == "Conv"
    assert feeds["input"].dtype == dtype
    np.testing.assert_array_equal(feeds["input"].astype(np.float32), image.float().cpu().numpy())
    assert (convolution[0].weight.dtype, convolution[0].weight.device.type) == (torch_dtype, device)


def test_operators_without_a_bf16_form_run_in_fp32(torch, module_of):
    inner = module_of(lambda self, x: torch.einsum("ij,kj->ik", x, x).topk(1))
    module = module_of(lambda self, x: self.inner(x), inner=inner)
    example = torch.tensor([[1, 2], [3, 4]], dtype=torch.bfloat16)
    workload = prepare(module, example, Options())
    values, indices = ReferenceEvaluator(cast_model(module, example)).run(None, workload.samples[0])
    assert values.dtype == ml_dtypes.bfloat16
    assert (values.tolist(), indices.tolist()) == ([[11], [25]], [[1], [1]])
    assert set(workload.model.modules.values()) == {"inner"}


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x, y: x + y, "'y'"),
        (lambda self, x: None, "returns no tensor"),
        (lambda self, x: x.polygamma(2), "No ONNX function"),
    ],
    ids=["missing argument", "no output", "no such operator"],
)
def test_failed_export_is_one_line_and_restores_the_module(torch, module_of, capfd, forward, reason):
    module = module_of(forward)
    with pytest.raises(InputError, match=f"^Could not export Example( to ONNX)?: .*{reason}") as caught:
        export_module(module, torch.ones(2))
    assert "\n" not in str(caught.value)
    assert module.training
    assert not module._forward_hooks
    assert capfd.readouterr() == ("", "")


def test_running_out_of_memory_is_the_machines_fault(torch, module_of):
    def forward(self, x):
        raise MemoryError

    with pytest.raises(MachineError, match="out of memory"):
        export_module(module_of(forward), torch.ones(2))


@pytest.mark.parametrize("inputs", [None, (), np.ones(2)], ids=repr)
def test_inputs_without_a_tensor_are_refused(convolution, inputs):
    with pytest.raises(InputError, match="example inputs"):
        export_module(convolution, inputs)


def test_a_module_takes_several_samples_of_any_length(torch, module_of):
    module = module_of(lambda self, x, bias: x.cumsum(1) + bias)
    samples = [{"x": torch.ones(1, length), "bias": torch.ones(1)} for length in (1, 5, 3)]
    workload = prepare(module, iter(samples), Options())
    results = [workload.case(feeds, None).expected["output"].tolist() for feeds in workload.samples]
    assert results == [[[2]], [[2, 3, 4, 5, 6]], [[2, 3, 4]]]


def test_a_list_holds_samples_unless_it_fits_the_arguments(torch, module_of):
    tensors = [torch.ones(2), torch.zeros(2)]
    assert len(tracing.trace(module_of(lambda self, x: -x), tensors).samples) == 2
    assert len(tracing.trace(module_of(lambda self, x, y: x - y), tensors).samples) == 1


def test_labels_are_ignored_in_samples_and_files(torch, module_of, tmp_path):
    module = module_of(lambda self, x, mask=None: -x)
    np.savez(tmp_path / "0.npz", x=np.ones(2, np.float32), label=3)
    for inputs in tmp_path, [{"x": torch.ones(2), "label": 3}]:
        assert [list(sample) for sample in tracing.trace(module, inputs).samples] == [["x"]]
    with pytest.raises(InputError, match="masks"):
        tracing.trace(module, iter([{"x": torch.ones(2), "masks": torch.ones(2)}]))


def test_samples_may_differ_only_in_their_tensors(torch, module_of):
    with pytest.raises(InputError, match="only in their tensors"):
        tracing.trace(module_of(lambda self, x, n: x * n), [(torch.ones(2), 2), (torch.ones(2), 3)])


def test_a_saved_program_is_loaded_only_if_it_is_trusted(torch, module_of, tmp_path, monkeypatch):
    path = tmp_path / "double.pt2"
    torch.export.save(torch.export.export(module_of(lambda self, x: x * 2), (torch.ones(2),)), path)
    workload = prepare(path, None, Options(trust_pt2=True))
    assert workload.case(workload.samples[0], None).expected["output"].tolist() == [2, 2]
    monkeypatch.delattr(torch.export, "load")
    with pytest.raises(InputError, match=r"can run any code.*--trust-pt2"):
        prepare(path, None, Options())


def test_function_is_refused(torch):
    with pytest.raises(InputError, match=r"Expected a torch\.nn\.Module"):
        export_module(torch.sin, torch.ones(2))


def test_missing_torch_names_the_extra(monkeypatch):
    monkeypatch.setattr(tracing, "find_spec", lambda package: None)
    with pytest.raises(InputError, match=r"needs torch.*bisect-trt\[torch\]"):
        export_module(object(), ())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["ours", "ours, compiled", "torchscript"])
def test_paths_name_the_modules_for_either_exporter(torch, module_of, exporter):
    def forward(self, x):
        return self.act(self.head_1(self.head(self.act(self.layers[0](self.stem(x)))))).sin()

    nn = torch.nn
    module = module_of(
        forward,
        stem=nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.Tanh()),
        layers=nn.ModuleList([module_of(lambda self, x: self.fc1(x), fc1=nn.Linear(2, 2))]),
        act=nn.Sigmoid(),
        head=nn.Linear(2, 2),
        head_1=nn.Linear(2, 2),
    )
    x = torch.ones(1, 2)
    if exporter == "torchscript":
        file = io.BytesIO()
        torch.onnx.export(module, (x,), file, dynamo=False)
        model = onnx.load_from_string(file.getvalue())
    else:
        model, _ = export_module(module if exporter == "ours" else torch.compile(module, backend="eager"), x)
    paths = module_paths(model)
    expected = ["stem.0.0", "stem.1", "layers.0.fc1", "act", "head", "head_1", "act", None]
    assert [paths.get(node.name) for node in model.graph.node] == expected


def test_other_models_have_no_paths():
    assert module_paths(model_with_names("", "Relu_3", "/Relu", "model/dense/Relu", "/data/first")) == {}


def test_paths_reach_into_subgraphs():
    branch = model_with_names("/gate/act/Relu").graph
    model = onnx.ModelProto()
    model.graph.node.append(onnx.helper.make_node("If", [], [], "/gate/If", then_branch=branch))
    assert module_paths(model) == {"/gate/If": "gate", "/gate/act/Relu": "gate.act"}


def test_paths_are_fast_on_a_large_graph():
    model = model_with_names(*(f"/encoder/layers.{index}/act/Relu" for index in range(20_000)))
    start = time.process_time()
    assert len(module_paths(model)) == 20_000
    assert time.process_time() - start < 2


def test_paths_do_not_import_torch():
    program = (
        "import sys, onnx; from bisect_trt.graph.from_torch import module_paths;"
        "module_paths(onnx.ModelProto()); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
