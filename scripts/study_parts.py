"""Plant faults in one small-scale part of an output, where marking hides them, and count those found.

    python scripts/study_parts.py

Each model has a random head: a part that is 30 to 3,000 times smaller than the rest, at a random place on a
random axis. It is joined by a Concat or scaled within one tensor, and may then be transposed or flattened.
A fault counts as in study_planted.py, against the size of its own part. Each model also runs without it.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bisect_trt.backends.emulator import run_emulated
from bisect_trt.backends.engine import Build
from bisect_trt.backends.protocol import Run
from bisect_trt.case.prepare import prepare
from bisect_trt.locate.screen import observe_samples
from bisect_trt.locate.suspects import of_engine
from bisect_trt.options import Options
from bisect_trt.state import RunState
from bisect_trt.tensors.spec import Array, Tensors
from scripts.study_planted import PRECISIONS, FaultyEngine, is_beyond_rounding
from tests.planted import GraphBuilder, is_marked, run_spoiled

VICTIM = "victim"
CHANGES: dict[str, Callable[[Array], Array]] = {
    "zeros": np.zeros_like,
    "reversed": np.flip,
    "negated": np.negative,
    "halved": lambda part: part / 2,
    "10% scale": lambda part: part * 1.1,
}


@dataclass(frozen=True)
class Head:
    model: onnx.ModelProto
    feeds: Tensors
    layout: str
    # Of the small part, in the victim's result.
    place: tuple[slice, ...]


def random_head(seed: int) -> Head:
    build = GraphBuilder(seed)
    chance = build.random
    shape = [int(size) for size in chance.integers(6, 25, chance.integers(2, 5))]
    axis, large = int(chance.integers(len(shape))), 10 ** chance.uniform(0, 2.5)
    start, end = sorted(map(int, chance.choice(np.arange(1, shape[axis] + 1), 2, replace=False)))
    scales = np.full(shape[axis], large)
    scales[start:end] /= 10 ** chance.uniform(1.5, 3.5)
    tensor = build.input("x", chance.standard_normal((*shape[:-1], 32), np.float32))
    tensor = build.dense("trunk", tensor, 32, 32)
    tensor = build.add("head", "MatMul", tensor, build.weight(32, shape[-1]))
    if (layout := str(chance.choice(["Concat", "one tensor"]))) == "Concat":
        pieces, place = [], (slice(None),)
        for name, low, high in ("before", 0, start), (VICTIM, start, end), ("after", end, shape[axis]):
            if low < high:
                bounds = (build.constant([value], np.int64) for value in (low, high, axis))
                piece = build.add(f"{name}/slice", "Slice", tensor, *bounds)
                pieces.append(build.add(name, "Mul", piece, build.constant(scales[low])))
        tensor = build.add("join", "Concat", *pieces, axis=axis)
    else:
        factors = build.constant(scales.reshape(-1, *[1] * (len(shape) - axis - 1)))
        tensor, place = build.add(VICTIM, "Mul", tensor, factors), (*[slice(None)] * axis, slice(start, end))
    tensor = build.add("moved", "Transpose", tensor, perm=chance.permutation(len(shape)).tolist())
    if chance.random() < 0.5:
        tensor = build.add("flat", "Flatten", tensor, axis=int(chance.integers(len(shape))))
    return Head(*build.model(tensor), layout, place)


class HidingEngine(FaultyEngine):
    def __init__(self, spoil: Callable[[Array], Array]) -> None:
        super().__init__(None)
        self._spoil = spoil

    def run(self, build: Build, **_: bool) -> Run:
        graph = build.graph
        if VICTIM not in graph.position or is_marked(graph, graph.node(VICTIM)):
            return Run(run_emulated(graph, build.feeds, False))
        return Run(run_spoiled(graph, build.feeds, [graph.node(VICTIM)], self._spoil))


def trial(seed: int, tally: Counter[tuple[str, str]]) -> None:
    head, precision = random_head(seed), PRECISIONS[seed % 2]
    kind = list(CHANGES)[seed // 2 % len(CHANGES)]
    workload = prepare(head.model, head.feeds, Options(precision))

    def spoil(right: Array) -> Array:
        wrong = right.astype(np.float32)
        wrong[head.place] = CHANGES[kind](wrong[head.place])
        return wrong

    def is_blamed(change: Callable[[Array], Array]) -> bool:
        state = replace(RunState.open(workload.options), engine=HidingEngine(change))
        return any(map(of_engine, observe_samples(workload, state)))

    case = workload.case(workload.samples[0], precision)
    (right,) = case.reference.fetch([f"{VICTIM}:0"]).values()
    if is_beyond_rounding(spoil(right)[head.place], right[head.place], case.target.format.unit):
        outcomes = ["count", *["found"] * is_blamed(spoil), *["false alarm"] * is_blamed(lambda each: each)]
        tally.update((label, each) for label in ("all", kind, head.layout, precision) for each in outcomes)
        if "found" not in outcomes:
            print(f"Missed: seed {seed}, {kind}, {head.layout}, {right[head.place].shape}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 300), metavar=("FIRST", "END"))
    tally: Counter[tuple[str, str]] = Counter()
    for seed in range(*parser.parse_args().seeds):
        trial(seed, tally)
    print("| Faults | Count | Found | False alarms |\n|---|---|---|---|")
    for label in "all", *CHANGES, "Concat", "one tensor", *PRECISIONS:
        count, found, false = (tally[label, each] for each in ("count", "found", "false alarm"))
        print(f"| {label} | {count} | {found} ({found / max(count, 1):.1%}) | {false} |")


if __name__ == "__main__":
    main()
