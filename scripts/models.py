"""Fetch or export real models, each with real inputs, and print the folder of each.

    python scripts/models.py minilm t5 resnet50

A folder holds model.onnx (fp32) and inputs.npz. Folders go under ~/.cache/bisect-trt/models, or under
BISECT_TRT_MODELS. With no name, the script lists the models. Making one needs:

    pip install torch transformers onnxscript pillow scikit-image piper-tts

detr also needs timm.
"""

import argparse
import os
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from bisect_trt.errors import InputError
from bisect_trt.tensors.spec import Tensors

MODEL_FILE = "model.onnx"
INPUTS_FILE = "inputs.npz"
# Two fp32 implementations of one model differ by about 1e-6. More than this is a bad export.
EXPORT_TOLERANCE = 1e-3


def cache_folder() -> Path:
    return Path(os.environ.get("BISECT_TRT_MODELS") or "~/.cache/bisect-trt/models").expanduser()


def fetch(name: str) -> Path:
    """The folder that holds the named model, made first if it is not in the cache."""
    folder = cache_folder() / name
    if not ((folder / MODEL_FILE).exists() and (folder / INPUTS_FILE).exists()):
        make(name, folder)
    return folder


def make(name: str, folder: Path) -> None:
    # Imported late, so that a model already in the cache needs no torch.
    from model_recipes import RECIPES

    if name not in RECIPES:
        raise InputError(f"There is no model named {name!r}. Choose from: {', '.join(RECIPES)}.")
    with redirect_stdout(sys.stderr):
        export = RECIPES[name]()
    folder.mkdir(parents=True, exist_ok=True)
    # Files move into place last, so that an interrupted or wrong export is never taken for a cached one.
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        draft = Path(temporary)
        onnx.save(export.model, draft / MODEL_FILE)
        np.savez(draft / INPUTS_FILE, allow_pickle=False, **export.feeds)
        error = worst_error(draft / MODEL_FILE, export.feeds, export.expected)
        if not error <= EXPORT_TOLERANCE:
            raise InputError(f"The export of {name} differs from torch by {error:.1e} (relative L2).")
        for file in (INPUTS_FILE, MODEL_FILE):
            (draft / file).replace(folder / file)
    opset = next(entry.version for entry in export.model.opset_import if not entry.domain)
    megabytes = (folder / MODEL_FILE).stat().st_size / 1e6
    print(
        f"{name}: {len(export.model.graph.node)} nodes, opset {opset}, {megabytes:.0f} MB, "
        f"{error:.1e} from torch (relative L2)",
        file=sys.stderr,
    )


def worst_error(model: Path, feeds: Tensors, expected: Tensors) -> float:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    actual = session.run(list(expected), feeds)
    pairs = zip(actual, expected.values(), strict=True)
    return float(np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs]))


def list_models() -> None:
    from model_recipes import RECIPES

    for name, recipe in RECIPES.items():
        print(f"{name:15}{recipe.__doc__}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    names = parser.parse_args().names
    try:
        if not names:
            list_models()
        for name in names:
            print(fetch(name), flush=True)
    except ModuleNotFoundError as error:
        parser.error(f"{error}. --help lists the packages to install.")
    except (InputError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
