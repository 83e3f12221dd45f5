import json
from dataclasses import replace

import numpy as np

from bisect_trt.report.record import result_json
from tests.report.saved_results import SECRET, whole_result


def strict(text):
    def refuse(word):
        raise AssertionError(f"bare {word}")

    return json.loads(text, parse_constant=refuse)


def test_the_contract_fields_are_there():
    record = strict(result_json(whole_result()))
    top = ["format_version", "verdict", "backend", "precision", "keep_fp32", "probes"]
    assert [record[key] for key in top] == [1, "miscompile", "tensorrt-rtx", "bf16", [SECRET], 12]
    assert record["settings"]["typing"] == "strong"
    keys = ["verdict", "cause", "node", "tensor", "symptom", "nodes", "verified"]
    first = record["findings"][0]
    assert [first[key] for key in keys] == ["miscompile", "wrong_values", *[SECRET] * 3, [SECRET], True]


def test_numbers_that_json_lacks_are_words():
    record = strict(result_json(replace(whole_result(), seconds={"total": np.float32("inf")})))
    assert [e["actual"] for e in record["findings"][0]["mismatch"]["elements"]] == ["NaN", "-Infinity"]
    assert record["seconds"] == {"total": "Infinity"}


def test_it_holds_no_models_arrays_or_rows():
    text = result_json(whole_result())
    assert not any(f'"{key}"' in text for key in ("model", "tensors", "wrong_map"))
    reproducer = strict(text)["findings"][0]["reproducer"]
    assert (reproducer["inputs"], reproducer["expected"]) == ({"x": "float32"}, {"y": "float32"})
