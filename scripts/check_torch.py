"""Runs well-known architectures through Torch-TensorRT. Their weights are seeded and random.

python scripts/check_torch.py resnet18 bert --precision fp16 bf16
"""

import argparse
from functools import partial
from pathlib import Path

import torch

import bisect_trt


def image_model(name):
    import timm

    module, images = timm.create_model(name), torch.randn(4, 3, 224, 224)
    # Untrained batch norms would let the activations fade or blow up.
    for norm in module.modules():
        norm.momentum = 1
    with torch.no_grad():
        module.train()(images)
    return module, images[:1]


def text_model(kind, **sizes):
    import transformers

    module = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
    )
    tokens = torch.randint(3, 1000, (1, 16))
    return module, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def conv_relu():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU()), torch.randn(1, 3, 224, 224)


def mlp(activation):
    layers = [torch.nn.Linear(64, 64) for _ in range(12)]
    for at in range(len(layers) - 1, 0, -1):
        layers[at:at] = [torch.nn.LayerNorm(64), activation if at % 4 == 0 else torch.nn.ReLU()]
    return torch.nn.Sequential(*layers), torch.randn(8, 64)


def bart_base():
    sizes = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}
    halves = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()}
    return text_model("bart", d_model=768, **halves)


SMALL = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12}
MODELS = {
    "conv_relu": conv_relu,
    "bart_base": bart_base,
    "mlp_celu": partial(mlp, torch.nn.CELU(0.5)),
    "mlp_selu": partial(mlp, torch.nn.SELU()),
    "bert": partial(text_model, "bert", **SMALL, intermediate_size=1536),
    "gpt2": partial(text_model, "gpt2", **SMALL),
    "llama": partial(text_model, "llama", **SMALL, intermediate_size=1024, num_key_value_heads=4),
    **{
        name: partial(image_model, name)
        for name in (
            "resnet18",
            "mobilenetv3_small_100",
            "convnext_atto",
            "vit_tiny_patch16_224",
            "pvt_v2_b0",
        )
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--precision", nargs="+", default=["fp16"])
    parser.add_argument("--compile-option", action="append", default=[], dest="compile_options")
    parser.add_argument("--compile", help="A function to test in Torch-TensorRT's place, as module:name.")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--out", type=Path)
    options = vars(parser.parse_args())
    names, precisions, out = (options.pop(key) for key in ("models", "precision", "out"))
    for name in names:
        torch.manual_seed(0)
        module, inputs = MODELS[name]()
        for precision in precisions:
            result = bisect_trt.bisect(module, inputs, precision, "torch-tensorrt", progress=False, **options)
            print(
                f"{name}: {result.node_count} nodes, {result.seconds['total']:.0f} s\n{result}\n", flush=True
            )
            if out:
                result.save(out / f"{name}-{precision}")


if __name__ == "__main__":
    main()
