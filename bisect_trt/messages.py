"""What stays the same in an engine's error message, and what may not leave the machine."""

import getpass
import platform
import re
from collections.abc import Iterable
from contextlib import suppress

_FOLDERS = re.compile(
    # Those of a POSIX, Windows or network path, in which a folder's name may hold a few spaces.
    r"""(?<![\w.])(?:[A-Za-z]:|~\w*|\.\.?)?[/\\]+(?:[^\s/\\'":]+(?: [^\s/\\'":]+){0,2}[/\\]+)+"""
    # Those of a relative path, known by the suffix of its file.
    r"|(?<![\w.-])(?:[\w.-]+[/\\])+(?=[\w-]+\.[A-Za-z])"
)
_STEADY_WORDS = re.compile(r"(?<![\w.])[A-Za-z_]{2,}(?:(?: |::|\.)[A-Za-z_]+\b)*\b")
# Addresses, numbered internal names, node numbers and counts.
_NUMBERED = re.compile(
    r"0x[0-9a-f]+|\w*_\w*\d\w*|\w*@\w*|(?<=node )(number )?\d+|\d+(?= nodes?\b)", re.IGNORECASE
)
_SHAPES_AND_LISTS = re.compile(
    r"\[[-\d, x]*\]|\[(?=[^]]*\d)[-\w@ ]+(?:,[-\w@ ]+)+\]|\([-\d ]*,[-\d, ]*\)|@(?:['\", ]*@)+"
)
# These also differ between machines and versions: stand-ins, unnamed layers, quotations and paths.
_LOCAL = re.compile(r"""<\w+>|\(Unnamed Layer\*.*?\]|(?<!\w)(["']).*?\1|\S*[/\\]\S*""")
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
        text = without_names(text, [name], stand_in)
    return text


def normalized(message: str, names: Iterable[str]) -> str:
    """With @ for all that differs between graphs that fail for the same reason."""
    text = without_names(re.sub(r"\{ForeignNode\[.*?\]\}", "@", message), names, "@")
    return _SHAPES_AND_LISTS.sub("@", _NUMBERED.sub("@", text))


def steady_parts(message: str, names: Iterable[str]) -> list[str]:
    """The phrases by which the same failure is known on another machine, and in another version."""
    text = normalized(_LOCAL.sub("\n", _ASIDES.sub("", message)), names)
    return list(dict.fromkeys(_STEADY_WORDS.findall(_LOCAL.sub("\n", scrubbed(text)))))


def without_names(text: str, names: Iterable[str], stand_in: str) -> str:
    present = sorted({name for name in names if name and name in text}, key=len, reverse=True)
    pattern = "|".join(map(re.escape, present))
    return re.sub(rf"(?<![^\W_])(?:{pattern})(?![^\W_])", stand_in, text) if present else text
