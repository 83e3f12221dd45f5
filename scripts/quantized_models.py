"""Quantize ResNet-18 and MiniLM with onnxruntime and with ModelOpt, as their manuals say to.

    python scripts/quantized_models.py                    # all
    python scripts/quantized_models.py minilm/ort-int8

Each goes beside its float model, in the folder of models.py, with samples that calibration has not seen.
It needs torch, timm, transformers, scikit-image and nvidia-modelopt[onnx], and no GPU.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from models import MODEL_FILE, cache_folder

Feeds = dict[str, np.ndarray]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
SIDE, TOKENS, SAMPLES = 128, 16, 32
SUBJECTS = ("The old farmer", "A young doctor", "My sister", "The committee", "Our neighbour's dog")
DEEDS = ("walked to", "wrote about", "never saw", "paid for", "dreamed of", "ran away from")
OBJECTS = ("the river", "a new budget", "the market in Rome", "an electric car", "the final exam")


def images(seed: int) -> Iterator[Feeds]:
    """Large crops, so that each still shows a thing that has a class."""
    import skimage.data
    import skimage.transform

    random = np.random.default_rng(seed)
    for name in itertools.islice(itertools.cycle(PHOTOGRAPHS), SAMPLES):
        photograph = getattr(skimage.data, name)()
        side = int(min(photograph.shape[:2]) * random.uniform(0.7, 0.95))
        top, left = (random.integers(length - side) for length in photograph.shape[:2])
        crop = skimage.transform.resize(photograph[top : top + side, left : left + side], (SIDE, SIDE))
        crop = (crop - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"image": np.ascontiguousarray(crop.transpose(2, 0, 1)[None], np.float32)}


def sentences(seed: int) -> Iterator[Feeds]:
    import transformers

    tokenizer, random = transformers.AutoTokenizer.from_pretrained(MINILM), np.random.default_rng(seed)
    for _ in range(SAMPLES):
        text = " ".join(random.choice(words) for words in (SUBJECTS, DEEDS, OBJECTS)) + "."
        tokens = tokenizer(text, padding="max_length", max_length=TOKENS, return_tensors="np")
        yield {name: tokens[name].astype(np.int64) for name in ("input_ids", "attention_mask")}


def resnet18() -> object:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def minilm() -> object:
    import torch
    import transformers

    class Embedder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = transformers.AutoModel.from_pretrained(MINILM, attn_implementation="eager")

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            weights = attention_mask[..., None].float()
            hidden = self.bert.embeddings(input_ids)
            for layer in self.bert.encoder.layer:
                hidden = layer(hidden, (weights.transpose(1, 2)[:, None] - 1) * 10000)
            return (hidden * weights).sum(1) / weights.sum(1)

    return Embedder().eval()


FAMILIES = {"resnet18": (resnet18, images, "logits"), "minilm": (minilm, sentences, "embedding")}


def export(module: object, family: str, path: Path) -> None:
    import torch

    _, samples, output = FAMILIES[family]
    feeds = next(samples(0))
    example = tuple(map(torch.from_numpy, feeds.values()))
    names = {"input_names": list(feeds), "output_names": [output]}
    torch.onnx.export(module, example, path, dynamo=False, opset_version=20, **names)
    onnx.save(onnx.version_converter.convert_version(onnx.load(path), 21), path)


def folder_of(family: str) -> Path:
    return cache_folder() / f"quantized-{family}"


def by_onnxruntime(kind: str, family: str, source: Path, path: Path) -> None:
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        samples = FAMILIES[family][1](0)

        def get_next(self) -> Feeds | None:
            return next(self.samples, None)

    if (kind, family) == ("int4", "minilm"):
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        blocks = {"block_size": 64, "is_symmetric": True, "quant_format": q.QuantFormat.QDQ}
        (quantizer := MatMulNBitsQuantizer(onnx.load(source), **blocks)).process()
        onnx.save(quantizer.model.model, path)
        return
    weights = {"fp8": q.QuantType.QFLOAT8E4M3FN, "int4": q.QuantType.QInt4}.get(kind, q.QuantType.QInt8)
    q.quantize_static(
        source,
        path,
        Reader(),
        activation_type=weights if kind == "fp8" else q.QuantType.QInt8,
        weight_type=weights,
        per_channel=kind != "fp8",
        calibrate_method=q.CalibrationMethod.Distribution if kind == "fp8" else q.CalibrationMethod.MinMax,
        # Left to itself it also quantizes masks, norms and every product's result.
        op_types_to_quantize=None if kind == "int8-all" else ["Conv", "Gemm", "MatMul"],
        # TensorRT takes no zero point but 0, and no quantized bias.
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": [] if kind == "int8-all" else ["Conv", "Gemm", "MatMul"],
        },
    )


def by_modelopt(kind: str, family: str, source: Path, path: Path, **options: object) -> None:
    from modelopt.onnx.quantization import quantize

    samples = list(FAMILIES[family][1](0))
    data = {name: np.concatenate([feeds[name] for feeds in samples]) for name in samples[0]}
    method = "rtn_dq" if kind == "int4" else "max"
    quantize(str(source), kind, data, method, calibration_eps=["cpu"], output_path=str(path), **options)


def by_modelopt_from_torch(config: str, family: str, source: Path, path: Path) -> None:
    import torch

    # ModelOpt 0.49 compiles one helper with this, which torch 2.16 no longer has.
    vars(torch.jit).setdefault("script", lambda function: function)
    import modelopt.torch.quantization as mtq
    from modelopt.onnx.autocast.convert import convert_to_f16
    from modelopt.torch._deploy.utils.torch_onnx import OnnxBytes, get_onnx_bytes_and_metadata
    from modelopt.torch.quantization import tensor_quant

    make, samples, output = FAMILIES[family]

    def calibrate(module: torch.nn.Module) -> None:
        for feeds in samples(0):
            module(*map(torch.from_numpy, feeds.values()))

    # Tracing runs a kernel that needs a GPU, though none of its results is written to the file.
    tensor_quant.dynamic_block_quantize_op = lambda values, *_: values.clone()
    module = mtq.quantize(make(), getattr(mtq, config), calibrate)
    example = tuple(map(torch.from_numpy, next(samples(0)).values()))
    exported, _ = get_onnx_bytes_and_metadata(module, example, "model", dynamo_export=False)
    model = onnx.load_from_string(OnnxBytes.from_bytes(exported).get_onnx_model_file_bytes())
    # The cast to fp16 fails within the export, which lists the weights as inputs.
    del model.graph.input[len(example) :]
    model = convert_to_f16(model, keep_io_types=False)
    old = model.graph.output[0].name
    renamed = onnx.helper.make_node("Identity", [old], [output])
    model.graph.node.append(renamed)
    model.graph.output[0].name = output
    onnx.save(model, path)


RECIPES: dict[str, Callable[[str, Path, Path], None]] = {
    **{f"ort-{kind}": partial(by_onnxruntime, kind) for kind in ("int8", "int8-all", "fp8", "int4")},
    **{f"modelopt-{kind}": partial(by_modelopt, kind) for kind in ("int8", "fp8", "int4")},
    "modelopt-nvfp4": partial(by_modelopt_from_torch, "NVFP4_DEFAULT_CFG"),
    "modelopt-mxfp8": partial(by_modelopt_from_torch, "MXFP8_DEFAULT_CFG"),
}
# Blocks are for matrix products, of which ResNet-18 has one.
NAMES = [
    f"{family}/{recipe}"
    for recipe in RECIPES
    for family in FAMILIES
    if family == "minilm" or not recipe.endswith(("nvfp4", "mxfp8"))
]


def quantized(name: str) -> Path:
    """The file of one of NAMES. The float model and the samples are beside it."""
    family, recipe = name.split("/")
    folder, (make, samples, _) = folder_of(family), FAMILIES[family]
    if not (folder / MODEL_FILE).exists():
        (folder / "samples").mkdir(parents=True, exist_ok=True)
        for number, feeds in enumerate(samples(1)):
            np.savez(folder / "samples" / f"{number}.npz", **feeds)
        export(make(), family, folder / MODEL_FILE)
    if not (path := folder / f"{recipe}.onnx").exists():
        RECIPES[recipe](family, folder / MODEL_FILE, draft := path.with_suffix(".draft.onnx"))
        draft.replace(path)
    return path


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        print(quantized(name), flush=True)
