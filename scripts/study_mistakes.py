"""Plant mistakes in the code around real models, and count those that are named from the saved outputs.

    python scripts/study_mistakes.py resnet50 minilm t5

The emulator stands in for a right engine: in fp16, or in bf16 for a model that fp16 cannot hold. Each model
also gets planted miscompiles and plain rounding, for which no mistake may be named. The models come from
scripts/models.py.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
from models import INPUTS_FILE, MODEL_FILE, fetch

from bisect_trt import bisect
from bisect_trt.case.prepare import prepare
from bisect_trt.graph.ops import PRODUCTS
from bisect_trt.options import Options
from bisect_trt.outside.call import Call
from bisect_trt.tensors.spec import Tensors

sys.path.append(str(Path(__file__).parents[1]))
from tests import mistaken as m
from tests.planted import run_spoiled

type Code = Callable[[Callable[[Tensors], Tensors], list[Tensors]], list[Tensors]]

FAULTS = {
    "zeros": np.zeros_like,
    "NaN": partial(np.full_like, fill_value=np.nan),
    "inf": partial(np.full_like, fill_value=np.inf),
    "-2x + 7": lambda array: array * -2 + 7,
}


def load(name: str) -> tuple[onnx.ModelProto, list[Tensors]]:
    """The model with two samples. The second is the first with each input reversed."""
    folder = fetch(name)
    first = dict(np.load(folder / INPUTS_FILE))
    second = {name: array[..., ::-1].copy() for name, array in first.items()}
    return onnx.load(folder / MODEL_FILE), [first, second]


def planted(feeds: Tensors, outputs: Tensors) -> Iterator[tuple[str, str, Code]]:
    """Each mistake that these inputs and outputs allow, with the cause that it is to be given."""
    largest = max(feeds, key=lambda name: (feeds[name].dtype.kind == "f", np.unique(feeds[name]).size))
    fed, (first, *others) = feeds[largest], outputs
    if fed.ndim == 4:
        yield "NHWC input", "layout", m.going_in(m.in_order(0, 2, 3, 1), largest)
        yield "input read as NHWC", "layout", m.going_in(m.read_as(0, 2, 3, 1), largest)
        yield "BGR input", "swapped_channels", m.going_in(m.bgr, largest)
    if fed.squeeze().ndim > 1:
        yield "Fortran-ordered input", "layout", m.going_in(m.fortran, largest)
    if outputs[first].ndim == 3:
        yield "transposed output", "layout", m.coming_out(m.in_order(0, 2, 1), first)
    types = [("f2", "f4"), ("f4", "f2"), ("f8", "f4")] if fed.dtype.kind == "f" else [("i8", "i4")]
    alike = [name for name in feeds if feeds[name].dtype == fed.dtype]
    for host, bound in types:
        change = m.mistyped(host, bound)
        yield f"{np.dtype(host)} into {np.dtype(bound)}", "data_type", m.going_in(change, *alike)
    for bound, host in ("f2", "f4"), ("f4", "f2"), ("f4", "f8"):
        change = m.misread(bound, host)
        yield f"{np.dtype(bound)} read as {np.dtype(host)}", "data_type", m.coming_out(change, *outputs)
    if len(small := [name for name in alike if name != largest]) > 1:
        yield "inputs swapped", "swapped_buffers", m.swapped_inputs(*small[:2])
    if others:
        yield "outputs swapped", "swapped_buffers", m.swapped_outputs(first, others[0])
    if len(fed) > 1:
        yield "first item in", "first_item_only", m.going_in(m.first_item, *feeds)
        yield "first item out", "first_item_only", m.coming_out(m.first_item, *outputs)
    yield "input never written", "unwritten_buffer", m.going_in(np.zeros_like, largest)
    yield "output never written", "unwritten_buffer", m.coming_out(np.zeros_like, first)
    yield "input copied once", "stale_buffer", m.copied_once(largest)
    yield "outputs read early", "stale_buffer", m.read_too_early(*outputs)


def study(name: str, counts: Counter[str]) -> None:
    model, samples = load(name)
    overflows = bisect(model, samples[0], "fp16", "emulator", progress=False).verdict != "healthy"
    low = "bf16" if overflows else "fp16"
    engine = m.right_engine(model, samples[0], low)

    def trial(kind: str, label: str, wanted: str | None, saved: list[Tensors], precision: str = low) -> None:
        began = time.perf_counter()
        inputs = samples[: len(saved)]
        with patch.object(Call, "reference", autospec=True, side_effect=Call.reference) as reference:
            result = bisect(model, inputs, precision, "emulator", observed=saved, progress=False)
        named = result.findings[0].cause if result.verdict == "integration" else None
        is_noted = any("so could this mistake" in note for note in result.notes)
        outcome = "right" if named == wanted else "noted only" if is_noted else "WRONG"
        counts[f"{kind}: {outcome}"] += 1
        seconds = time.perf_counter() - began
        print(
            f"{name:10} {label:44} {result.verdict:12} {named or '':17} {outcome:10}",
            f"{reference.call_count:3} runs of the reference, {seconds:.0f} s",
            flush=True,
        )

    for label, cause, code in planted(samples[0], engine(samples[0])):
        trial("mistakes", label, cause, code(engine, samples if cause == "stale_buffer" else samples[:1]))
    for precision in "fp16", "bf16":
        saved = [m.right_engine(model, samples[0], precision)(samples[0])]
        trial("rounding", f"rounding in {precision}", None, saved, precision)
    trial("rounding", f"rounding in {low}, said to be fp32", None, [engine(samples[0])], "fp32")
    build = prepare(model, samples[0], Options()).case(samples[0], low).build
    products = [node for node in build.graph.nodes if node.op in PRODUCTS]
    for node in products[0], products[len(products) // 2], products[-1]:
        for words, change in FAULTS.items():
            saved = [run_spoiled(build.graph, build.feeds, [node], change)]
            trial("miscompiles", f"{words} from {node.name[-30:]}", None, saved)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="NAME")
    counts = Counter[str]()
    for name in parser.parse_args().names:
        study(name, counts)
    for outcome, count in sorted(counts.items()):
        print(f"{outcome}: {count}")


if __name__ == "__main__":
    main()
