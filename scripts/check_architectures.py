"""Run bisect-trt on architectures with seeded random weights, in both 16-bit types.

    python scripts/check_architectures.py OUT [NAME...]

It prints one line for each run. A miscompile's repro.py is run too, which compares the engine with
onnxruntime on the reproducer alone. Flags that it does not know go to bisect-trt.
It needs torch, timm and transformers.
"""

import argparse
import json
import subprocess
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any

NAMES = """
timm/convnext_atto timm/edgenext_xx_small timm/efficientnet_lite0 timm/ghostnet_050 timm/levit_128s
timm/mobilevit_xxs timm/poolformer_s12 timm/regnety_002 timm/repvit_m0_9 timm/rexnet_100
timm/deit_tiny_patch16_224 torchvision/shufflenet_v2_x0_5 torchvision/squeezenet1_1 torchvision/mnasnet0_5
torchvision/lraspp_mobilenet_v3_large transformers/albert transformers/electra transformers/gpt_neox
transformers/qwen2 transformers/mobilebert
""".split()  # noqa: SIM905
SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}


def export(name: str, folder: Path, is_dynamic: bool) -> Path:
    import numpy as np
    import torch

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    library, architecture = name.split("/")
    model, example = make(library, architecture)

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            result = self.model(x)
            return result if torch.is_tensor(result) else next(iter(result.values()))

    folder.mkdir(parents=True, exist_ok=True)
    options = {"input_names": ["x"], "output_names": ["y"], "opset_version": 18, "verbose": False}
    is_language = library == "transformers"
    if is_dynamic and is_language:
        options["dynamic_shapes"] = ({0: "batch", 1: "sequence"},)
    elif is_dynamic:
        options["dynamic_axes"] = {"x": {0: "batch"}}
    torch.onnx.export(FirstOutput().eval(), (example,), folder / "model.onnx", dynamo=is_language, **options)
    np.savez(folder / "inputs.npz", x=example.numpy())
    return folder


def make(library: str, architecture: str) -> tuple[Any, Any]:
    import torch

    if library == "transformers":
        import transformers

        settings = SMALL | {"vocab_size": 1000, "num_key_value_heads": 2, "use_cache": False}
        settings |= {"embedding_size": 64, "intra_bottleneck_size": 64}
        config = transformers.AutoConfig.for_model(architecture, **settings)
        return transformers.AutoModel.from_config(config), torch.randint(1000, (2, 24))
    if library == "timm":
        import timm

        return timm.create_model(architecture), torch.randn(2, 3, 224, 224)
    import torchvision

    options = {"weights_backbone": None} if architecture.startswith("lraspp") else {}
    return torchvision.models.get_model(architecture, **options), torch.randn(2, 3, 224, 224)


def check(folder: Path, precision: str, flags: list[str]) -> str:
    out = folder / precision
    command = [sys.executable, "-m", "bisect_trt", folder / "model.onnx", "--inputs", folder / "inputs.npz"]
    done = subprocess.run(
        [*command, f"--{precision}", "--json", "--out", out, *flags], capture_output=True, text=True
    )
    if not done.stdout:
        return f"{folder.name} {precision}: {done.stderr.strip().splitlines()[-1]}"
    result = json.loads(done.stdout)
    parts = [
        result["verdict"],
        f"error {float(result['outputs'][0]['error']):.2g}" if result["outputs"] else "",
    ]
    for found in result["findings"]:
        state = "harmless" if found["harmless"] else "verified" if found["verified"] else "unverified"
        size = f"{len(found['nodes'])} nodes, {len(found['repeats'])} repeats"
        parts.append(f"[{found['cause']} at {found['op_type']}, {size}, {state}]")
    if (
        result["findings"]
        and result["findings"][0]["verdict"] == "miscompile"
        and (out / "repro.py").exists()
    ):
        status = subprocess.run([sys.executable, "repro.py"], cwd=out, capture_output=True).returncode
        parts.append(f"repro.py exits {status}")
    parts += ["over a range"] * any(note.startswith("Two engines") for note in result["notes"])
    parts += ["cured"] * bool(result["cure"]) + ["stopped"] * result["stopped"]
    return f"{folder.name} {precision}: {' '.join(parts)}, {result['seconds']['total']:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--at-once", type=int, default=6)
    parser.add_argument("--types", nargs="+", default=["fp16", "bf16"], help="fp32 too, for one")
    parser.add_argument("--dynamic", action="store_true", help="export with a dynamic batch and sequence")
    arguments, flags = parser.parse_known_args()
    exporting = ProcessPoolExecutor(arguments.at_once, get_context("spawn"))
    exports = {
        exporting.submit(export, name, arguments.out / name, arguments.dynamic): name
        for name in arguments.names
    }
    with exporting, ThreadPoolExecutor(arguments.at_once) as checking:
        for done in as_completed(exports):
            if error := done.exception():
                print(f"{exports[done]} was not exported: {str(error)[:200]}", flush=True)
                continue
            for precision in arguments.types:
                checking.submit(
                    lambda *each: print(check(*each), flush=True), done.result(), precision, flags
                )


if __name__ == "__main__":
    main()
