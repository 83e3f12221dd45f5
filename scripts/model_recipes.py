"""How each real model is loaded, fed and exported. `models.py` is the command."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import skimage.data
import torch
import transformers
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

from bisect_trt.tensors.spec import Array, Tensors

SENTENCES = [
    "The committee met on Tuesday to review the budget, and postponed the vote until the spring.",
    "A cat sleeps in the sun.",
]
TRANSLATION_PROMPT = "translate English to German: The house is wonderful, and the garden is full of flowers."
BART = "facebook/bart-base"
BART_PROMPT = "Hello, my dog is cute"
TORCHSCRIPT_OPSET = 17

TorchTensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Export:
    model: onnx.ModelProto
    feeds: Tensors
    # What torch gives for the feeds, by output name.
    expected: Tensors


class Flat(torch.nn.Module):
    """A Hugging Face model with tensors in and tensors out, which is all that a graph can hold."""

    def __init__(self, model: torch.nn.Module, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, list(inputs), list(outputs)
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


class DecodingStep(torch.nn.Module):
    """A language model whose key-value cache goes in and comes out as named tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        **past: torch.Tensor,
    ) -> TorchTensors:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[f"past.{layer}.key"], past[f"past.{layer}.value"], layer)
        result = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            use_cache=True,
        )
        return {"logits": result.logits, **name_cache(result.past_key_values, "present")}


def name_cache(cache: Any, prefix: str) -> TorchTensors:
    return {
        f"{prefix}.{index}.{kind}": tensor
        for index, layer in enumerate(cache.layers)
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
    }


def load(auto_class: Any, repository: str) -> Any:
    # Eager attention exports as plain MatMul and Softmax nodes.
    model = auto_class.from_pretrained(repository, attn_implementation="eager", dtype=torch.float32)
    model.config.use_cache = False
    return model.eval()


def tokenize(repository: str, text: str | list[str]) -> TorchTensors:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    return dict(tokenizer(text, padding=isinstance(text, list), return_tensors="pt"))


def photograph(repository: str, **options: Any) -> TorchTensors:
    """scikit-image's photograph of a cat, prepared as the model expects."""
    processor = transformers.AutoImageProcessor.from_pretrained(repository)
    return dict(processor(images=skimage.data.chelsea(), return_tensors="pt", **options))


def synthesize_speech(text: str, sample_rate: int) -> Array:
    # Imported late, because one model alone needs it.
    from piper import PiperVoice, SynthesisConfig

    voice_file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", voice_file + suffix) for suffix in ("", ".json")]
    voice = PiperVoice.load(*files)
    # With no noise, the same text always gives the same samples.
    chunks = voice.synthesize(text, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
    samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
    return np.asarray(resample_poly(samples, sample_rate, voice.config.sample_rate))


def as_arrays(tensors: TorchTensors) -> Tensors:
    return {name: tensor.detach().contiguous().numpy() for name, tensor in tensors.items()}


@torch.no_grad()
def run_torch(model: torch.nn.Module, inputs: TorchTensors, outputs: Sequence[str]) -> Tensors:
    result = model(**inputs)
    return as_arrays({name: result[name] for name in outputs})


@torch.no_grad()
def export(model: torch.nn.Module, inputs: TorchTensors, outputs: list[str], *, dynamo: bool) -> Export:
    """Users hold files from both of torch's exporters, so the recipes use both."""
    expected = run_torch(model, inputs, outputs)
    arguments = (Flat(model, list(inputs), outputs), tuple(inputs.values()))
    names = {"input_names": list(inputs), "output_names": outputs}
    if dynamo:
        proto = torch.onnx.export(*arguments, **names, dynamo=True, verbose=False).model_proto
    else:
        file = io.BytesIO()
        torch.onnx.export(*arguments, file, **names, dynamo=False, opset_version=TORCHSCRIPT_OPSET)
        proto = onnx.load_from_string(file.getvalue())
    return Export(proto, as_arrays(inputs), expected)


def minilm() -> Export:
    """Xenova/all-MiniLM-L6-v2, the published ONNX file, on two sentences, one of them padded."""
    repository = "Xenova/all-MiniLM-L6-v2"
    inputs = tokenize(repository, SENTENCES)
    original = load(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    model = onnx.load(hf_hub_download(repository, "onnx/model.onnx"))
    return Export(model, as_arrays(inputs), run_torch(original, inputs, ["last_hidden_state"]))


def t5() -> Export:
    """The encoder of google-t5/t5-small, on a translation prompt."""
    repository = "google-t5/t5-small"
    encoder = load(transformers.AutoModel, repository).encoder
    return export(encoder, tokenize(repository, TRANSLATION_PROMPT), ["last_hidden_state"], dynamo=False)


def classifier(repository: str) -> Export:
    model = load(transformers.AutoModelForImageClassification, repository)
    return export(model, photograph(repository), ["logits"], dynamo=True)


def resnet50() -> Export:
    """microsoft/resnet-50, on a photograph of a cat."""
    return classifier("microsoft/resnet-50")


def vit() -> Export:
    """google/vit-base-patch16-224, on a photograph of a cat."""
    return classifier("google/vit-base-patch16-224")


def bart() -> Export:
    """The encoder of facebook/bart-base, on "Hello, my dog is cute"."""
    encoder = load(transformers.AutoModel, BART).encoder
    return export(encoder, tokenize(BART, BART_PROMPT), ["last_hidden_state"], dynamo=True)


def bart_mean() -> Export:
    """The same encoder, with a Mean node in place of one residual Add in a middle layer."""
    encoder = bart()
    nodes = encoder.model.graph.node
    producers = {output: node for node in nodes for output in node.output}
    residual_adds = [producers[node.input[0]] for node in nodes if node.op_type == "LayerNormalization"]
    # Layer normalisation undoes the halving, so torch's output is still the right one.
    swapped = residual_adds[len(residual_adds) // 2]
    swapped.op_type, swapped.name = "Mean", "residual_mean"
    return encoder


def bart_full() -> Export:
    """The whole of facebook/bart-base, encoder and decoder, on the same sentence."""
    outputs = ["last_hidden_state", "encoder_last_hidden_state"]
    return export(load(transformers.AutoModel, BART), tokenize(BART, BART_PROMPT), outputs, dynamo=True)


def gpt2() -> Export:
    """One decoding step of openai-community/gpt2, its key-value cache filled from a prompt."""
    repository = "openai-community/gpt2"
    model = load(transformers.AutoModelForCausalLM, repository)
    prompt = tokenize(repository, SENTENCES[0])
    tokens = prompt["input_ids"]
    past = model(tokens[:, :-1], use_cache=True).past_key_values
    inputs = {
        "input_ids": tokens[:, -1:].clone(),
        "attention_mask": prompt["attention_mask"],
        "position_ids": torch.tensor([[tokens.shape[1] - 1]]),
        **{name: tensor.detach() for name, tensor in name_cache(past, "past").items()},
    }
    return export(DecodingStep(model), inputs, ["logits", *name_cache(past, "present")], dynamo=True)


def whisper_tiny() -> Export:
    """openai/whisper-tiny, encoder and decoder, on a synthesised spoken sentence and its transcript."""
    repository = "openai/whisper-tiny"
    processor = transformers.AutoProcessor.from_pretrained(repository)
    rate = processor.feature_extractor.sampling_rate
    audio = processor(synthesize_speech(SENTENCES[0], rate), sampling_rate=rate, return_tensors="pt")
    processor.tokenizer.set_prefix_tokens(language="english", task="transcribe")
    transcript = processor.tokenizer(" " + SENTENCES[0], return_tensors="pt").input_ids
    inputs = {"input_features": audio.input_features, "decoder_input_ids": transcript[:, :-1]}
    return export(load(transformers.AutoModelForSpeechSeq2Seq, repository), inputs, ["logits"], dynamo=True)


def detr() -> Export:
    """facebook/detr-resnet-50, on a photograph of a cat at its own size."""
    repository = "facebook/detr-resnet-50"
    model = load(transformers.AutoModelForObjectDetection, repository)
    return export(model, photograph(repository, do_resize=False), ["logits", "pred_boxes"], dynamo=True)


def flan_t5_small() -> Export:
    """google/flan-t5-small, encoder and decoder, on a translation prompt and its own answer."""
    repository = "google/flan-t5-small"
    model = load(transformers.AutoModelForSeq2SeqLM, repository)
    prompt = tokenize(repository, TRANSLATION_PROMPT)
    answer = model.generate(**prompt, max_new_tokens=32)
    return export(model, {**prompt, "decoder_input_ids": answer[:, :-1]}, ["logits"], dynamo=False)


RECIPES: dict[str, Callable[[], Export]] = {
    "minilm": minilm,
    "t5": t5,
    "resnet50": resnet50,
    "bart": bart,
    "bart-mean": bart_mean,
    "bart-full": bart_full,
    "gpt2": gpt2,
    "whisper-tiny": whisper_tiny,
    "vit": vit,
    "detr": detr,
    "flan-t5-small": flan_t5_small,
}
