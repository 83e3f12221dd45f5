"""The names of everything in a result folder."""

import re
from pathlib import Path

RESULT_FILE = "result.json"
TENSORS_FILE = "tensors.json"
REPORT_FILE = "report.html"
FIXED_FILE = "fixed.onnx"
FIXED_SCRIPT = "fixed.py"
PROBES_FILE = ".probes.jsonl"
# The path of the model that the command was given.
SOURCE_FILE = ".model-path"
# In the folder that holds the results of several models.
CHECKLIST_FILE = "checklist.md"

MODEL_FILE = "minimal.onnx"
INPUTS_FILE = "inputs.json"
EXPECTED_FILE = "expected.json"
SCRIPT_FILE = "repro.py"
ISSUE_FILE = "issue.md"
ZIP_FILE = "reproducer.zip"
TACTICS_FILE = "timing.cache"

# Follows a model's file name, for the weights of one that is over 2 GB.
WEIGHTS_SUFFIX = ".data"

_TOP_FILES = {
    RESULT_FILE,
    TENSORS_FILE,
    REPORT_FILE,
    FIXED_FILE,
    FIXED_SCRIPT,
    FIXED_FILE + WEIGHTS_SUFFIX,
    CHECKLIST_FILE,
    SOURCE_FILE,
}
_FINDING_FILES = {
    MODEL_FILE,
    MODEL_FILE + WEIGHTS_SUFFIX,
    INPUTS_FILE,
    EXPECTED_FILE,
    SCRIPT_FILE,
    ISSUE_FILE,
    ZIP_FILE,
    TACTICS_FILE,
}
_RAW_FILE = re.compile(r"(input|expected)_\d+\.bin")
_SUBFOLDER = re.compile(r"private|finding-\d+(/private)?")


def raw_file(role: str, position: int) -> str:
    """Numbered, since a tensor's name may not be a valid file name."""
    return f"{role}_{position}.bin"


def subfolder(index: int, private: bool) -> Path:
    return Path(f"finding-{index + 1}" if index else "", "private" if private else "")


def is_subfolder(relative: Path) -> bool:
    return bool(_SUBFOLDER.fullmatch(relative.as_posix()))


def is_result_file(relative: Path) -> bool:
    """Whether some result could write this file, given that it lies at the top or in a subfolder."""
    name = relative.name
    return relative.as_posix() in _TOP_FILES or name in _FINDING_FILES or bool(_RAW_FILE.fullmatch(name))
