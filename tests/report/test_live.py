import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from bisect_trt.progress import Progress
from bisect_trt.report.live import show_progress
from tests.report.shown_results import AWKWARD, AWKWARD_SHOWN


def run(verbose=False):
    with show_progress(verbose) as listen:
        listen(Progress("load"))
        listen(Progress("locate", news=AWKWARD))
        listen(Progress("reduce", probes=1, nodes_left=24))
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(listen, (Progress("reduce", probes, 5) for probes in range(200))))
        listen(Progress("reduce", 200, 5, log="[TRT] first\n[TRT] second"))
        listen(Progress("verify", 200))
        listen(Progress("done"))


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def test_a_log_file_gets_one_line_for_each_step(capsys):
    run()
    out, err = capsys.readouterr()
    assert out == ""
    assert [line.rsplit(maxsplit=2)[0] if line.endswith(" s)") else line for line in err.splitlines()] == [
        "Loading the model",
        "Locating the fault",
        AWKWARD_SHOWN,
        "Shrinking the graph (24 nodes left, 1 probe,",
        "Verifying the reproducer (200 probes,",
    ]


def test_the_engines_log_is_shown_when_verbose(capsys):
    run(verbose=True)
    assert "[TRT] first\n[TRT] second\n" in capsys.readouterr().err


def test_a_terminal_keeps_news_and_gets_its_cursor_back_after_ctrl_c(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with pytest.raises(KeyboardInterrupt), show_progress() as listen:
        listen(Progress("reduce", 7, 24, news=AWKWARD))
        raise KeyboardInterrupt
    err = capsys.readouterr().err
    assert "24 nodes left, 7 probes" in err
    assert AWKWARD_SHOWN + "\n" in err
    assert err.rindex("\x1b[?25h") > err.rindex("\x1b[?25l")


def test_a_notebook_cell_is_updated_in_place_and_left_with_the_news(capsys, monkeypatch):
    updates = []
    output = SimpleNamespace(update=lambda bundle, raw: updates.append(bundle["text/plain"]))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda *_, **__: output))
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    run()
    assert any("24 nodes left" in update for update in updates)
    assert updates[-1] == AWKWARD_SHOWN
    assert capsys.readouterr() == ("", "")
