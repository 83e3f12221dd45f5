"""Cure two real models on the emulator, and check each cure by means other than the search that found it.

    python scripts/check_cures.py mobilenet smollm2

mobilenet   timm's mobilenetv3_small_100 in bf16, with top1:0.99 over 200 crops of scikit-image's photographs.
            The cure is checked in onnxruntime, on fixed.onnx with Casts around each bf16 node.
smollm2     SmolLM2-135M in fp16, cured on one decoding step, then judged on the prefill of ten other prompts.

It needs torch, timm, transformers, onnxscript and scikit-image. Exports are kept beside those of models.py.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from models import MODEL_FILE, cache_folder

import bisect_trt

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry")
CROPS = 200
PROMPTS = (
    "The capital of France is Paris, and the capital of Italy is",
    "def fibonacci(n):\n    if n < 2:\n        return n",
    "Once upon a time, in a village by the sea, there lived",
    "1, 1, 2, 3, 5, 8, 13, 21,",
    "Dear hiring manager,\n\nI am writing to apply",
    "Photosynthesis turns light, water and carbon dioxide into",
    "El perro corre por el parque todas las mañanas",
    "SELECT name, COUNT(*) FROM users GROUP BY",
    "Q: How far away is the moon?\nA:",
    "!!! WARNING !!! The disk is almost full",
    "# Installation\n\nRun the following command:",
)


def export_mobilenet(folder: Path) -> None:
    import skimage.data
    import timm
    import torch

    model = timm.create_model("mobilenetv3_small_100", pretrained=True).eval()
    mean, deviation = (np.float32(model.pretrained_cfg[key]) for key in ("mean", "std"))
    random = np.random.default_rng(0)
    for number in range(CROPS):
        photograph = getattr(skimage.data, PHOTOGRAPHS[number % len(PHOTOGRAPHS)])()
        top, left = (random.integers(side - 224) for side in photograph.shape[:2])
        crop = (photograph[top : top + 224, left : left + 224].astype(np.float32) / 255 - mean) / deviation
        np.savez(folder / "samples" / f"{number}.npz", image=crop.transpose(2, 0, 1)[None])
    names = {"input_names": ["image"], "output_names": ["logits"]}
    example = (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(model, example, folder / MODEL_FILE, dynamo=True, external_data=False, **names)


def export_smollm2(folder: Path) -> None:
    import torch
    import transformers
    from model_recipes import DecodingStep, as_arrays, load, name_cache, tokenize

    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = load(transformers.AutoModelForCausalLM, repository).float()

    def step(prompt: str, new: int | None) -> dict[str, torch.Tensor]:
        """The last `new` tokens with a cache of the others, or else all of them."""
        tokens = tokenize(repository, prompt)["input_ids"]
        known = tokens.shape[1] - (new or tokens.shape[1])
        cache = name_cache(model(tokens, use_cache=True).past_key_values, "past")
        return {
            "input_ids": tokens[:, known:].clone(),
            "attention_mask": torch.ones_like(tokens),
            "position_ids": torch.arange(known, tokens.shape[1])[None],
            **{name: tensor[:, :, :known].detach().clone() for name, tensor in cache.items()},
        }

    np.savez(folder / "step.npz", **as_arrays(step(PROMPTS[0], 1)))
    for number, prompt in enumerate(PROMPTS[1:]):
        np.savez(folder / "samples" / f"{number}.npz", **as_arrays(step(prompt, None)))
    example = step(PROMPTS[0], 3)
    names = list(example)

    class ByPosition(DecodingStep):
        """Names with dots in them cannot be those of arguments."""

        def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
            return super().forward(**dict(zip(names, tensors, strict=True)))

    shapes = torch.export.ShapesCollection()
    for tensor in example.values():
        shapes[tensor] = {1 if tensor.ndim == 2 else 2: torch.export.Dim.DYNAMIC}
    outputs = ["logits", *(name.replace("past", "present") for name in names if name.startswith("past"))]
    program = torch.export.export(ByPosition(model).eval(), tuple(example.values()), dynamic_shapes=shapes)
    torch.onnx.export(program, (), folder / MODEL_FILE, input_names=names, output_names=outputs)


def exported(name: str, export: Callable[[Path], None]) -> Path:
    folder = cache_folder() / name
    if not (folder / MODEL_FILE).exists():
        (folder / "samples").mkdir(parents=True, exist_ok=True)
        export(folder)
    return folder


def with_casts_for_bf16(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnxruntime has no bf16 arithmetic, so each such node computes in fp32 between Casts."""
    bf16, fp32 = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT
    graph = (model := onnx.shape_inference.infer_shapes(model)).graph
    low = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == bf16}
    low |= {weight.name for weight in graph.initializer if weight.data_type == bf16}
    nodes = []
    for number, node in enumerate(graph.node):
        after = []
        for slot, name in enumerate(node.input if node.op_type != "Cast" else ()):
            if name in low:
                node.input[slot] = f"{number} in {slot}"
                nodes.append(onnx.helper.make_node("Cast", [name], [node.input[slot]], to=fp32))
        for slot, name in enumerate(node.output if node.op_type != "Cast" else ()):
            if name in low:
                node.output[slot] = f"{number} out {slot}"
                after.append(onnx.helper.make_node("Cast", [node.output[slot]], [name], to=bf16))
        nodes += [node, *after]
    graph.CopyFrom(onnx.helper.make_graph(nodes, "check", graph.input, graph.output, graph.initializer))
    return model


def classes(model: onnx.ModelProto, folder: Path) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return np.array([session.run(None, dict(np.load(file)))[0].argmax() for file in sorted(folder.iterdir())])


def cured(folder: Path, inputs: str, precision: str, **options: object) -> onnx.ModelProto:
    started = time.perf_counter()
    result = bisect_trt.bisect(folder / MODEL_FILE, folder / inputs, precision, "emulator", **options)
    print(result, f"{time.perf_counter() - started:.0f} s", sep="\n")
    if not result.cure:
        raise SystemExit("There is no cure.")
    kept = set(result.keep_fp32)
    print(dict(Counter(node.op_type for node in result.cure.model.graph.node if node.name in kept)))
    return result.cure.model


def mobilenet() -> None:
    folder = exported("mobilenet", export_mobilenet)
    fixed = cured(folder, "samples", "bf16", metric="top1:0.99")
    right = classes(onnx.load(folder / MODEL_FILE), folder / "samples")
    agreement = np.mean(classes(with_casts_for_bf16(fixed), folder / "samples") == right)
    print(f"In onnxruntime the cure's top-1 agrees on {agreement:.1%}.")


def smollm2() -> None:
    folder = exported("smollm2", export_smollm2)
    fixed = cured(folder, "step.npz", "fp16")
    print(bisect_trt.bisect(fixed, folder / "samples", backend="emulator", reference=folder / MODEL_FILE))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    checks = {check.__name__: check for check in (mobilenet, smollm2)}
    parser.add_argument("names", nargs="+", choices=checks)
    for name in parser.parse_args().names:
        checks[name]()
