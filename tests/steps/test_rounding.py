"""Precision faults are looked into on the emulator's word, before the engine has answered."""

from unittest.mock import Mock

import pytest

from bisect_trt import Emulator, bisect
from bisect_trt.backends.reference import Program
from bisect_trt.graph.cast import widen
from bisect_trt.graph.load import load_model
from bisect_trt.steps.rounding import Rounding
from tests.planted import Planted, case, chain
from tests.reduce.in_process import reduced


class Unrounded:
    """An engine that fuses the whole graph, and computes it in fp32."""

    def run(self, model, feeds):
        graph = widen(load_model(model).fitted(feeds))
        return Program(graph, graph.outputs).run(feeds)


@pytest.mark.parametrize("name", ["rotary_angles", "epsilon_underflow"])
def test_the_forecast_changes_no_result(name):
    model, inputs, facts = case(name)
    alone, ahead = (reduced((model, inputs), Emulator(), facts["precision"], jobs) for jobs in (1, 4))
    assert ahead.verdict == "precision"
    assert (ahead.keep_fp32, ahead.notes) == (alone.keep_fp32, alone.notes)
    assert [found.model for found in ahead.findings] == [found.model for found in alone.findings]


def test_a_fault_that_the_engine_lacks_is_dropped():
    model, inputs, facts = case("layer_norm_pow")
    result = bisect(model, inputs, facts["precision"], Unrounded(), 3, progress=False)
    assert (result.verdict, result.cure) == ("healthy", None)
    assert not any("no cure needed" in note for note in result.notes)


def test_ctrl_c_during_the_search_for_precision_faults_keeps_a_miscompile(monkeypatch):
    monkeypatch.setattr(Rounding, "faults", Mock(side_effect=KeyboardInterrupt))
    result = bisect(*chain(5), "fp16", Planted("n2"), 1, progress=False)
    assert (result.verdict, result.stopped, result.findings[0].node) == ("miscompile", True, "n2")
    with pytest.raises(KeyboardInterrupt):
        bisect(*chain(5), "fp16", "emulator", progress=False)
