"""Work that runs ahead of time saves a wait, and changes no result."""

import threading
from contextlib import nullcontext
from dataclasses import replace

import pytest

from bisect_trt import Emulator, bisect, pipeline
from bisect_trt.backends.engine import Engine
from tests.planted import Planted, case, chain
from tests.precision.test_faults import ComputesInFp32
from tests.reduce.in_process import own_nodes, reduced

FAULTS = {
    "precision": (case("layer_norm_pow")[:2], Emulator(), "plain"),
    "located": (chain(12), Planted("n5", ["n6"]), "plain"),
    "hidden": (chain(12), Planted("n5", ["n6"], marking_hides=True), "marked"),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_the_late_engine_finds_the_reproducer_probed_and_the_result_is_the_same(kind, monkeypatch):
    model, backend, late = FAULTS[kind]
    (alone,) = (expected := reduced(model, backend, "fp16")).findings
    probed, run = threading.Event(), Engine.run

    def holding_back(engine, build, **how):
        nodes = own_nodes(build.graph)
        if nodes == alone.nodes:
            probed.set()
        elif len(nodes) >= expected.node_count and (len(build.graph.outputs) > 2) == (late == "marked"):
            assert probed.wait(30)
        return run(engine, build, **how)

    monkeypatch.setattr(Engine, "run", holding_back)
    result = reduced(model, backend, "fp16", jobs=4)
    assert [(found.node, found.model, found.verified) for found in result.findings] == [
        (alone.node, alone.model, True)
    ]
    assert result.keep_fp32 == expected.keep_fp32


def gist(result):
    """All but the times and the counts of builds."""
    findings = [
        replace(finding, reproducer=replace(finding.reproducer, history=())) for finding in result.findings
    ]
    models = [finding.model for finding in result.findings], result.cure and result.cure.model
    return repr(replace(result, findings=findings, probes=0, seconds={})), result.tensors, models


OTHER_FAULTS = {
    "rounding": (case("rotary_angles")[:2], Emulator(), "bf16"),
    "underflow": (case("epsilon_underflow")[:2], Emulator(), "fp16"),
    "both kinds": (case("layer_norm_pow")[:2], Planted("n20"), "fp16"),
}


@pytest.mark.parametrize("kind", [*FAULTS, *OTHER_FAULTS])
def test_a_run_without_prefetching_gives_the_same_result(kind, monkeypatch):
    arguments = OTHER_FAULTS.get(kind) or (*FAULTS[kind][:2], "fp16")
    ahead = reduced(*arguments, jobs=4)
    monkeypatch.setattr(pipeline, "prefetching", lambda *_: nullcontext(lambda event: None))
    assert gist(reduced(*arguments, jobs=4)) == gist(ahead)


def test_a_fault_that_only_the_emulator_has_leaves_no_trace():
    events = []
    result = bisect(*case("layer_norm_pow")[:2], "fp16", ComputesInFp32(), 3, progress=events.append)
    assert (result.verdict, result.cure) == ("healthy", None)
    assert not any("no cure needed" in note for note in result.notes)
    assert not any(event.news or event.step in ("reduce", "cure") for event in events)
