"""Validation sets, and the user's own measure over them."""

import weakref
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytest

from bisect_trt import Emulator, InputError, Result, pipeline
from bisect_trt.backends.engine import Engine
from bisect_trt.case.metrics import named_metric
from tests.judge.test_judge import Custom, Returns, blame, case, dense, normal
from tests.precision.test_faults import checked


def classifier(count=120):
    weights = {"w": normal(16, 16, scale=0.3), "v": normal(16, 40) + 6 * normal(16, 1)}
    model, _ = case(
        "m = MatMul(x, w) t = Tanh(m) logits = MatMul(t, v)",
        "float[] logits",
        weights=weights,
        x=normal(1, 16),
    )
    return model, [{"x": normal(1, 16, seed=seed)} for seed in range(count)]


def top1(model, reference, samples):
    def classes(graph):
        return np.array([Emulator().run(graph, sample)["logits"].argmax() for sample in samples])

    return np.mean(classes(model) == classes(reference))


@pytest.mark.parametrize("backend", ["emulator", Emulator()], ids=["emulator", "engine"])
def test_a_metric_is_the_verdict_and_the_cures_target(backend, tmp_path):
    model, samples = classifier()
    plain = checked((model, samples), "bf16", backend)
    (shown,) = plain.outputs[0].scores
    assert (plain.verdict, shown.metric, shown.value < 0.99) == ("healthy", "top1", True)

    result = checked((model, iter(samples)), "bf16", backend, metric="top1:0.99")
    assert (result.verdict, result.outputs[0].scores) == (
        "precision",
        (replace(shown, bound=0.99, met=False),),
    )
    assert top1(result.cure.model, model, samples) == result.cure.scores["logits"][0].value >= 0.99
    assert "which misses 99% over 120 samples" in " ".join(str(result).split())
    assert str(Result.load(result.save(tmp_path))) == str(result)
    assert checked((model, samples), "bf16", backend, metric=f"top1:{shown.value}").verdict == "healthy"


def test_a_metric_replaces_the_bound_only_for_its_own_output():
    model = case(
        "a = Mul(x, k) y = Sin(a) z = Cos(a)", "float[] y, float[] z", weights={"k": 40.0}, x=normal(8, 16)
    )
    assert (
        checked(model, "bf16").verdict == checked(model, "bf16", metric="y=cosine:0.5").verdict == "precision"
    )
    assert checked(model, "bf16", metric="cosine:0.5").verdict == "healthy"


def closeness(actual, expected):
    return -np.abs(actual - expected).max()


@pytest.mark.parametrize(
    "metric", [f"{__name__}:closeness:-0.003", (closeness, -0.003)], ids=["name", "function"]
)
def test_the_users_own_function(metric):
    result = checked(dense(), "bf16", metric=metric)
    assert (result.verdict, result.outputs[0].scores[0].value) == (
        "precision",
        pytest.approx(-result.outputs[0].max_abs_error),
    )
    assert result.cure.scores["y"][0].value >= -0.003


VALUES = {"top1": 0.5, "top2": 0.75, "cosine": (1 + 9 / 25) / 2, "relative": 0.8, "psnr": 10 * np.log10(3)}


@pytest.mark.parametrize("name", VALUES)
def test_each_metric_on_values_that_can_be_worked_out(name):
    expected, actual = np.float32([[3, 4, 0], [0, 4, 3]]), np.float32([[3, 4, 0], [4, 0, 3]])
    metric = named_metric(name)
    assert metric.value(*metric.of(actual, expected)) == pytest.approx(VALUES[name])


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        ("top1", "not like top1:0.99"),
        ("top1:high", "must be a number"),
        ("top1:99", "No result can meet"),
        ("accuracy:0.9", "no metric 'accuracy'"),
        ("z=top1:0.9", "closest name is 'y'"),
        ("nowhere:function:1", "Cannot load the metric"),
        ("math:sqrt:1", "math:sqrt failed"),
        (0.99, "metric must be"),
    ],
)
def test_a_bad_metric_is_refused(metric, words):
    with pytest.raises(InputError, match=words):
        checked(dense(), "fp16", metric=metric)


def test_logits_come_before_a_cache():
    model = case("present = Tanh(x) logits = Neg(x)", "float[] present, float[] logits", x=normal(2, 20))
    assert [(row.name, len(row.scores)) for row in checked(model, "fp16").outputs] == [
        ("logits", 1),
        ("present", 0),
    ]


class Watched(Sequence):
    """Makes each sample when it is asked for, and counts those that are alive."""

    def __init__(self, count):
        self.count, self.alive, self.most = count, weakref.WeakValueDictionary(), 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        array = normal(16, 32, seed=range(self.count)[index])
        self.alive[id(array)] = array
        self.most = max(self.most, len(self.alive))
        return {"x": array}


def test_many_samples_take_few_builds_and_are_not_all_held(monkeypatch):
    samples, prepare, sent, send = Watched(400), pipeline.prepare, [], Engine._sent
    monkeypatch.setattr("bisect_trt.case.samples._CHUNK_SAMPLES", 20)
    monkeypatch.setattr(pipeline, "prepare", lambda *given: replace(prepare(*given), samples=samples))
    monkeypatch.setattr(
        Engine, "_sent", lambda engine, job, *how: sent.append(job.series) or send(engine, job, *how)
    )
    result = checked(dense(), "fp16", Emulator())
    assert (result.verdict, result.samples) == ("healthy", 400)
    assert (len(set(filter(None, sent))), samples.most < 60) == (1, True)


def test_the_worst_sample_is_named():
    model, feeds = case("a = Mul(x, k) y = Sin(a)", weights={"k": 1.1}, x=normal(8, 16))
    samples = [{"x": feeds["x"] * scale} for scale in (1, 2, 1, 30, 3)]
    result = checked((model, samples), "fp16")
    assert (result.verdict, result.outputs[0].worst_sample) == ("healthy", 3)
    assert "sample 4 of 5 is the worst" in " ".join(str(result).split())


class ByValue(Custom):
    """The Sin is wrong on an input past 50, and the Cos on one under -50."""

    def compute(self, graph, feeds):
        outputs, x = Returns().compute(graph, feeds), next(iter(feeds.values()))
        wrong = {"a": x.max() > 50, "b": x.min() < -50}
        return {name: array * (not wrong.get(name)) for name, array in outputs.items()}


def test_different_faults_of_later_samples_are_all_reported():
    model, feeds = case("a = Sin(x) b = Cos(x)", "float[] a, float[] b", x=normal(4, 8))
    samples = [{"x": feeds["x"].round() + shift} for shift in (0, 1, 60, 2, -60, 61)]
    result = checked((model, samples), "fp16", ByValue())
    assert [(finding.node, samples[finding.sample]["x"].mean() > 0) for finding in result.findings] == [
        ("a", True),
        ("b", False),
    ]


def test_a_second_fault_in_the_same_output_is_found_once_the_first_is_cured():
    body = "p = Mul(u, u) a = Sqrt(p) e = Exp(v) b = Log(e) y = Add(a, b)"
    model, feeds = case(body, u=normal(4, 8), v=normal(4, 8, seed=1))
    large_u, large_v = feeds | {"u": feeds["u"] * 400}, feeds | {"v": feeds["v"] + 20}
    samples = [feeds, large_u, feeds, large_v, large_u]
    result = checked((model, samples), "fp16")
    assert blame(result) == [("precision", "overflow", "p"), ("precision", "overflow", "e")]
    assert checked((result.cure.model, samples), None, reference=model).verdict == "healthy"


class CrashesOnLarge(Custom):
    def compute(self, graph, feeds):
        assert "t" not in graph.position or max(np.abs(array).max() for array in feeds.values()) < 50
        return Returns().compute(graph, feeds)


def test_the_sample_that_crashes_is_found_among_many():
    model, feeds = dense()
    result = checked(
        (model, [feeds] * 11 + [{"x": feeds["x"] * 1000}] + [feeds] * 5), "bf16", CrashesOnLarge()
    )
    assert (result.verdict, result.sample) == ("crash", 11)
