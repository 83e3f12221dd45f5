"""Makes an engine's error message fit to leave the machine, and finds the parts of it that do not move."""

import getpass
import platform
import re
from contextlib import suppress

import onnx

from bisect_trt.result import Reproducer

_FOLDERS = re.compile(
    # Those of a POSIX, Windows or network path, in which a folder's name may hold a few spaces.
    r"""(?<![\w.])(?:[A-Za-z]:|~\w*|\.\.?)?[/\\]+(?:[^\s/\\'":]+(?: [^\s/\\'":]+){0,2}[/\\]+)+"""
    # Those of a relative path, known by the suffix of its file.
    r"|(?<![\w.-])(?:[\w.-]+[/\\])+(?=[\w-]+\.[A-Za-z])"
)
_STEADY_WORDS = re.compile(r"(?<![\w.])[A-Za-z_]{2,}(?:(?: |::|\.)[A-Za-z_]+\b)*\b")
_MOVING = re.compile(
    r"""<\w+>|\{ForeignNode\[.*?\]\}|\(Unnamed Layer\*.*?\]|(?<!\w)(["']).*?\1|\S*[/\\]\S*"""
)
# What the backend says where TensorRT says nothing, and what TensorRT adds where there is no driver.
_ASIDES = re.compile(r"^(The (build failed,|process|[a-z ]+ could not be) |.*catchCudaError).*", re.MULTILINE)


def scrubbed(message: str) -> str:
    """Without folders, and without the names of this user and this host."""
    text = _FOLDERS.sub("", message)
    host = platform.node()
    names = [(host, "<host>"), (host.partition(".")[0], "<host>")]
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.append((getpass.getuser(), "<user>"))
    for name, stand_in in names:
        text = _whole_word(name).sub(stand_in, text) if name else text
    return text


def steady_parts(reproducer: Reproducer) -> list[str]:
    """The phrases of its message that are left once addresses, names and numbers are set aside."""
    text = _MOVING.sub("\n", _ASIDES.sub("", reproducer.message or ""))
    for name in sorted(_names(reproducer.model.graph), key=len, reverse=True):
        text = _whole_word(name).sub("\n", text)
    return list(dict.fromkeys(_STEADY_WORDS.findall(_MOVING.sub("\n", scrubbed(text)))))


def _names(graph: onnx.GraphProto) -> set[str]:
    return {name for node in graph.node for name in (node.name, *node.input, *node.output) if name}


def _whole_word(text: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])")
