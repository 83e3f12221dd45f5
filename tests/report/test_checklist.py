import math
from pathlib import Path

from markdown_it import MarkdownIt

from bisect_trt.errors import InputError
from bisect_trt.report.checklist import render_checklist
from bisect_trt.result import OutputRow
from tests.report import shown_results as made


def test_models_are_grouped_by_how_they_fail():
    outcomes = {
        "fine": made.healthy(),
        "finite": made.overflow(),
        "nan": made.overflow(outputs=(OutputRow("y", math.nan, math.nan, math.nan, None),)),
        "unbuilt": made.build_failure(),
        "stuck": made.faulty(made.finding(verdict="hang", cause="hang")),
        "both": made.faulty(made.miscompile(), made.miscompile(), made.miscompile(cause="wrong_type")),
        "unread": InputError("not an ONNX file"),
        "no-gpu": made.healthy(verdict="untested", runtime=made.EMULATOR, fallback="No GPU is visible"),
    }
    text = render_checklist([(label, outcome, Path(label)) for label, outcome in outcomes.items()])
    title, *sections = text.split("\n\n## ")
    listed = [(s.splitlines()[0], [item.split("`")[1] for item in s.splitlines()[2:]]) for s in sections]
    assert title == "# 8 models: 5 failing, 2 not run, 1 passing"
    assert listed == [
        ("Build or type error", ["unbuilt"]),
        ("Crash or hang", ["stuck"]),
        ("Beyond tolerance", ["finite", "both"]),
        ("Inf or NaN", ["nan"]),
        ("Wrong output type or shape", ["both"]),
        ("Not run", ["unread", "no-gpu"]),
        ("Passing", ["fine"]),
    ]
    assert text.count("- [x]") == 1
    assert "TensorRT was not run" in sections[-2]


def test_users_text_stays_inside_code_spans():
    name = f"`` @someone #1 {made.MARKUP}{made.AWKWARD}`"
    entries = [(name, made.overflow(name), None), (name, InputError(name), None)]
    tokens = [
        child for token in MarkdownIt().parse(render_checklist(entries)) for child in token.children or ()
    ]
    assert {token.type for token in tokens} == {"text", "code_inline"}
    assert not any("someone" in token.content for token in tokens if token.type == "text")
    assert sum(token.content == f"`` @someone #1 {made.MARKUP}{made.AWKWARD_SHOWN}`" for token in tokens) == 3


def test_an_anonymized_finding_shows_neither_names_nor_values():
    finding = made.finding("secret", reproducer=made.reproducer("node_1", anonymized=True))
    text = render_checklist([("model", made.faulty(finding), None)])
    assert "node_1" in text
    assert "secret" not in text
    assert "1.2e6" not in text
