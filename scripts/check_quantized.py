"""Hold each verdict on the models of quantized_models.py against the task's result, measured apart from us.

    python scripts/check_quantized.py                     # all
    python scripts/check_quantized.py minilm/ort-int8
    python scripts/check_quantized.py --task              # without the verdicts

The task is the class of an image, or which of the other sentences are nearest. Plain onnxruntime computes it,
or else onnx's evaluator. Neither has ModelOpt's own operators.
"""

import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import onnxruntime
from models import MODEL_FILE
from quantized_models import NAMES, SAMPLES, quantized

import bisect_trt


def samples_of(path: Path, count: int = SAMPLES) -> list[dict[str, np.ndarray]]:
    return [dict(np.load(path.parent / "samples" / f"{number}.npz")) for number in range(count)]


def outputs_of(model: onnx.ModelProto, samples: list[dict[str, np.ndarray]]) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception:  # onnxruntime's errors share no narrower base
        session = onnx.reference.ReferenceEvaluator(model)
    return np.concatenate([session.run(None, feeds)[0] for feeds in samples]).astype(np.float32)


def agreement(name: str, actual: np.ndarray, expected: np.ndarray) -> str:
    if name.startswith("resnet18"):
        hits = np.argsort(-actual, axis=1)[:, :5] == expected.argmax(axis=1)[:, None]
        return f"top-1 {hits[:, 0].mean():.0%}, top-5 {hits.any(axis=1).mean():.0%}"

    def nearest(vectors: np.ndarray) -> np.ndarray:
        unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.argsort(2 * np.eye(len(unit)) - unit @ unit.T, axis=1)[:, :3]

    pairs = zip(nearest(actual), nearest(expected), strict=True)
    return f"neighbours {np.mean([np.isin(*pair) for pair in pairs]):.0%}"


def errors_of(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def main(names: list[str]) -> None:
    for name in names:
        path = quantized(name)
        samples, reference = samples_of(path), path.parent / MODEL_FILE
        expected = outputs_of(onnx.load(reference), samples)

        def task(model: onnx.ModelProto, name=name, samples=samples, expected=expected) -> str:
            if any(node.domain == "trt" for node in model.graph.node):
                return "not measured"
            actual = outputs_of(model, samples)
            return f"{agreement(name, actual, expected)}, error {errors_of(actual, expected).max():.3f}"

        print(f"{name}: task {task(onnx.load(path))}", end="; ", flush=True)
        if "--task" in sys.argv:
            print()
            continue
        start = time.monotonic()
        result = bisect_trt.bisect(path, samples, reference=reference, backend="emulator", progress=False)
        print(f"{result.verdict}, error {result.outputs[0].error:.3f}, {time.monotonic() - start:.0f} s")
        for finding in result.findings:
            print(f"  {finding.node} and {len(finding.repeats)} more: {finding.explanation}")
        if cure := result.cure:
            changes = f"{len(cure.rescaled)} rescaled and {len(cure.unquantized)} removed"
            print(f"  {changes} of {len(result.quantizers)}: task {task(cure.model)}", flush=True)


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name[0] != "-"] or NAMES)
