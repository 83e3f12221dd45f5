"""Commands as text, quoted for the shell of this machine: a POSIX one, or cmd on Windows."""

import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence

_PLAIN_IN_CMD = re.compile(r"[\w+=:./\\-]+")


def command_line(words: Iterable[str], variables: Sequence[str] = ()) -> str:
    """`variables` are assignments such as A=1, for the command's environment."""
    if sys.platform == "win32":
        return "".join(f'set "{each}" && ' for each in variables) + " ".join(map(_for_cmd, words))
    return " ".join([*variables, shlex.join(words)])


def _for_cmd(word: str) -> str:
    if _PLAIN_IN_CMD.fullmatch(word):
        return word
    # The space makes it quote the word.
    quoted = '"' + subprocess.list2cmdline([f" {word}"])[2:]
    # Quotes do not shield these three from cmd, so then each special character is escaped instead.
    return re.sub(r'[()%!^"<>&|]', r"^\g<0>", quoted) if re.search(r'["%!]', word) else quoted
