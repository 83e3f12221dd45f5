"""Spoil one to three scales of a sound quantized model at random, and see who finds them.

    python scripts/study_quantized.py [FIRST_TRIAL [END]]

Plain onnxruntime says whether a change moves the result: its error is past 0.1, and past twice the sound
model's. Blame is exact if it names only spoiled quantizers, and each that moves the result alone. A model is
cured if fixed.onnx no longer moves it. Runs are counted by the products that onnxruntime computed for us.
"""

import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from check_quantized import errors_of, outputs_of, samples_of
from models import MODEL_FILE
from onnx import numpy_helper
from onnxruntime.quantization import qdq_loss_debug as debug
from quantized_models import quantized

import bisect_trt
from bisect_trt.backends.reference import Program
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.load import load_model
from bisect_trt.graph.ops import PRODUCTS
from bisect_trt.graph.quantizers import Quantizer, find_quantizers

SOUND = ("resnet18/ort-int8", "minilm/ort-int8", "resnet18/modelopt-int8", "minilm/modelopt-fp8")
TRIALS, SAMPLES = 100, 8


class Subject:
    def __init__(self, name: str) -> None:
        path = quantized(name)
        self.reference, self.samples = path.parent / MODEL_FILE, samples_of(path, SAMPLES)
        self.model, self.graph = onnx.load(path), load_model(path).fitted(self.samples[0])
        self.quantizers = find_quantizers(self.graph)
        self._expected = outputs_of(onnx.load(self.reference), self.samples)
        self._limit = max(0.1, 2 * self._error(self.model))

    def _error(self, model: onnx.ModelProto) -> float:
        return float(np.nan_to_num(errors_of(outputs_of(model, self.samples), self._expected), nan=9).max())

    def is_moved(self, model: onnx.ModelProto) -> bool:
        return self._error(model) > self._limit

    def spoiled(self, factors: dict[Quantizer, float]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        nodes = {node.name: node for node in model.graph.node}
        for each, factor in factors.items():
            old = self.graph.constants[each.node.inputs[1]]
            new = numpy_helper.from_array(np.asarray(old * factor, old.dtype), f"{each.name}_spoiled")
            model.graph.initializer.append(new)
            for node in {each.node, *each.dequantizes}:
                nodes[node.name].input[1] = new.name
        return model

    def worst_tensor(self, model: onnx.ModelProto) -> str:
        """The quantizer of the activation or weight with the least signal over noise, by qdq_loss_debug."""

        class Reader(debug.CalibrationDataReader):
            feeds = iter(self.samples[:1])

            def get_next(self) -> dict[str, np.ndarray] | None:
                return next(self.feeds, None)

        with tempfile.TemporaryDirectory() as folder:
            path, marked = (str(Path(folder) / name) for name in ("spoiled.onnx", "marked.onnx"))
            onnx.save(model, path)
            debug.modify_model_output_intermediate_tensors(path, marked)
            matched = debug.create_activation_matching(debug.collect_activations(marked, Reader()))
            ratio = debug.compute_signal_to_quantization_noice_ratio
            ratios = {name: ratio(each["pre_qdq"], each["post_qdq"]) for name, each in matched.items()}
            ratios |= debug.compute_weight_error(debug.create_weight_matching(str(self.reference), path))
        worst = min(ratios, key=ratios.__getitem__)
        return next((e.name for e in self.quantizers if e.source.removesuffix("_quantized") == worst), worst)

    def checked(self, model: onnx.ModelProto) -> tuple[bisect_trt.Result, float]:
        """With the number of runs of the whole model on one sample that it took."""
        products, stream = list[int](), Program.stream

        def counting(program: Program, feeds: dict[str, np.ndarray]) -> object:
            products.append(sum(node.op in PRODUCTS for node in ancestors(program._graph, program.wanted)))
            return stream(program, feeds)

        with mock.patch.object(Program, "stream", counting):
            options = {"reference": self.reference, "backend": "emulator", "progress": False}
            result = bisect_trt.bisect(model, self.samples, **options)
        return result, sum(products) / sum(node.op in PRODUCTS for node in self.graph.nodes)


def trial(number: int) -> Counter[str]:
    name, random = SOUND[number % len(SOUND)], np.random.default_rng(number)
    subject = subject_named(name)
    chosen = random.choice(len(subject.quantizers), random.integers(1, 4), replace=False)
    # FP8's steps stay as fine until the scale is thousands of times too large.
    larger = (13, 16) if "fp8" in name else (3, 7)
    factors = {
        subject.quantizers[index]: 2 ** random.choice([-random.uniform(3, 7), random.uniform(*larger)])
        for index in chosen
    }
    if not subject.is_moved(model := subject.spoiled(factors)):
        return Counter(trials=1)
    spoiled = {each.name for each in factors}
    alone = (e for e in factors if len(factors) == 1 or subject.is_moved(subject.spoiled({e: factors[e]})))
    harmful = {each.name for each in alone}
    result, runs = subject.checked(model)
    blamed = {node for each in result.findings for node in (each.node, *each.repeats)}
    is_exact = bool(blamed) and harmful <= blamed <= spoiled
    is_cured = bool(result.cure) and not subject.is_moved(result.cure.model)
    counts = Counter(trials=1, moved=1, exact_and_cured=int(is_exact and is_cured), cured=int(is_cured))
    counts.update(runs=round(runs), runs_in_turn=len(subject.quantizers) * SAMPLES)
    if not (is_exact and is_cured):
        print(f"  {name}: spoiled {sorted(spoiled)}, harmful {sorted(harmful)}, blamed {sorted(blamed)}")
    # It knows tensors by the names that onnxruntime's own quantizer gives them.
    if "/ort" in name:
        worst = subject.worst_tensor(model)
        counts.update(
            debugged=1, debug_exact=int(harmful <= {worst} <= spoiled), debug_hit=int(worst in spoiled)
        )
        counts.update(ours_on_those=int(is_exact and is_cured))
    return counts


subject_named = cache(Subject)

if __name__ == "__main__":
    first, end = [*map(int, sys.argv[1:]), *(0, TRIALS)[len(sys.argv) - 1 :]]
    totals = Counter[str]()
    onnxruntime.set_default_logger_severity(3)
    for number in range(first, end):
        totals += (counts := trial(number))
        print(number, dict(counts), flush=True)
    print("total", dict(totals))
