"""The example notebook, in a real kernel."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

ROOT = Path(__file__).parents[1]

# The worker interrupts the kernel, with the signal that Jupyter's stop button sends.
INTERRUPTED = """
import os, signal, time

class Interrupting:
    def run(self, model, feeds):
        Path("worker").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)

bisect_trt.bisect(case / "graph.onnx", backend=Interrupting(), jobs=1)
"""
AFTERWARDS = f"""
import sys
sys.path.append({str(ROOT)!r})
from tests.shell import has_ended, wait_until

wait_until(lambda: has_ended(int(Path("worker").read_text())))
bisect_trt.bisect(case / "graph.onnx", backend="emulator").verdict
"""


def shown(cell, kind):
    return "\n".join(output.get("data", {}).get(kind, "") for output in cell.outputs)


def test_the_notebook_runs_and_the_kernel_can_be_interrupted(tmp_path):
    (tmp_path / "fixtures").symlink_to(ROOT / "fixtures")
    (folder := tmp_path / "examples").mkdir()
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    notebook.cells.append(new_code_cell(INTERRUPTED, metadata={"tags": ["raises-exception"]}))
    notebook.cells.append(new_code_cell(AFTERWARDS))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()

    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    emulated, _, _, planted, saved, interrupted, afterwards = cells
    assert "Precision fault" in shown(emulated, "text/html")
    # Progress is one output that is rewritten in place, and its news stays.
    assert [output.output_type for output in planted.outputs] == ["display_data", "execute_result"]
    assert planted.outputs[0].data["text/plain"] == "miscompile at n14 (Sqrt)"
    assert "Miscompile: graph in bf16 on WrongRoot" in shown(planted, "text/html")
    assert "reproducer.zip" in shown(saved, "text/plain")
    assert interrupted.outputs[-1].ename == "KeyboardInterrupt"
    assert "'healthy'" in shown(afterwards, "text/plain")
