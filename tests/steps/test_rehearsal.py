"""A fault is reduced on a guess while an engine is still being built."""

import threading

import pytest

from bisect_trt import Emulator
from bisect_trt.backends.engine import Engine
from tests.planted import Planted, case, chain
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
