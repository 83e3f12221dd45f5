"""Runs the README and the manual. A page's blocks run in order, in one copy of the project, with no GPU.

- A block marked `sh` or `python` is run. Output and sketches are marked `text`. No block goes unmarked.
- A block is not run if its first line is a comment that starts with "Needs" or "Takes", and says what.
- A line that installs or starts the test suite is passed over.
- A command must exit with 0, unless its line ends with a comment such as `# exits 1`.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from bisect_trt.cli import app
from bisect_trt.options import Options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELLS = ("sh", "bash", "shell")
NOT_RUN = re.compile(r"# (Needs|Takes) ")
SETUP = re.compile(
    r"(\S*python[\d.]* -m |uv )?(\S*/)?(pip|venv|pytest)\b|git clone |\.ci/run|(\.|source) \S*activate"
)
FLAGS = {flag for parameter in typer.main.get_command(app).params for flag in parameter.opts} | {"--help"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def blocks(page):
    return [token for token in tokens(page) if token.type in ("fence", "code_block")]


def commands(block):
    return block.content.replace("\\\n", " ").splitlines()


def run_shell(block):
    lines = [line for line in commands(block) if not SETUP.match(line)]
    script = re.sub(r"(?m)^(.*?) +# exits (\d+)\b.*", r"s=0; \1 || s=$?; [ $s = \2 ]", "\n".join(lines))
    done = subprocess.run(["bash", "-exc", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@each_page
def test_every_block_that_can_run_does(page, tmp_path, monkeypatch):
    unmarked = [f"{page.name}:{block.map[0] + 1}" for block in blocks(page) if block.info in ("", "console")]
    assert not unmarked, __doc__
    for folder in "fixtures", "examples", "scripts":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    names = {"__name__": "__main__"}
    for block in blocks(page):
        is_run = not NOT_RUN.match(block.content)
        if block.info == "python":
            # The blank lines make a traceback give the page's own line numbers.
            code = compile("\n" * (block.map[0] + 1) + block.content, page, "exec")
            if is_run:
                exec(code, names)
        elif block.info in SHELLS and is_run:
            run_shell(block)


@each_page
def test_commands_that_are_not_run_use_real_flags(page):
    calls = [line for block in blocks(page) for line in commands(block) if line.startswith("bisect-trt ")]
    assert {flag for line in calls for flag in re.findall(r"--[\w-]+", line)} <= FLAGS


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    for link in filter(None, (child.attrs.get("href") or child.attrs.get("src") for child in inline)):
        if "://" not in link:
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), link
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], link


def test_the_options_page_has_every_flag_and_keyword():
    text = (ROOT / "docs/options.md").read_text("utf-8")
    assert set(re.findall(r"`(--[\w-]+)", text)) == {flag for flag in FLAGS if flag.startswith("--")}
    assert set(Options.__dataclass_fields__) <= set(re.findall(r"`(\w+)[`=]", text))
