"""From a pasted command to its flags, whether it was written for a POSIX shell, cmd or PowerShell."""

import re

from bisect_trt.errors import InputError
from bisect_trt.tensors.refusal import quoted

_CONTINUATION = re.compile(r"[\\^`][ \t]*\r?\n")
# Any other backslash is part of a Windows path.
_PIECE = re.compile(r""""([^"]*)"|'([^']*)'|\\([ '"*])|([^\s"'])""")
_WORD = re.compile(f"(?:{_PIECE.pattern})+")
_END_OF_COMMAND = re.compile(r"(?:[\d&]?>|[|;#]|&+$)")
_PROGRAM = re.compile(r"(.*[/\\])?(trtexec|tensorrt_rtx)(\.exe)?|\$\{?trtexec\}?", re.IGNORECASE)
# As web pages and chat programs rewrite them.
_TYPOGRAPHY = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\ufeff": ""})
_LONG_DASH = re.compile(r"(?<!\S)[\u2013\u2014]-?(?=\w)")
_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "LD_PRELOAD")


def flags_of(line: str) -> list[tuple[str, str]]:
    """Each flag with its value, in order. Variables that bear on results are among them."""
    text = _LONG_DASH.sub("--", _CONTINUATION.sub("", line.translate(_TYPOGRAPHY)))
    if _WORD.sub("", text).strip():
        raise InputError("The trtexec command has a quote that is not closed.")
    written = [match[0] for match in _WORD.finditer(text) if match[0] not in ("\\", "^", "`")]
    words = [_PIECE.sub(r"\1\2\3\4", word) for word in written]
    start = _first_argument(words)
    assigned = (word.partition("=") for word in words[:start])
    flags = [(name, value) for name, _, value in assigned if name in _VARIABLES]
    arguments: list[str] = []
    for word, as_written in zip(words[start:], written[start:], strict=True):
        if _END_OF_COMMAND.match(as_written):
            break
        if word.startswith("-"):
            arguments.append(word)
        else:  # A value typed after a space, or one with spaces from trtexec's log, which drops quotes.
            arguments[-1] += f" {word}" if "=" in arguments[-1] else f"={word}"
    if not arguments:
        raise InputError(f"{quoted(line)} is not a trtexec command: it has no flags.")
    return flags + [(flag, value) for flag, _, value in (each.partition("=") for each in arguments)]


def _first_argument(words: list[str]) -> int:
    """Past the program and whatever starts it: sudo, docker, a prompt, or the head of a log line."""
    is_flag = [word.startswith("-") for word in words]
    programs = (index for index, word in enumerate(words[:-1]) if _PROGRAM.fullmatch(word))
    start = next((index for index in programs if is_flag[index + 1] and not is_flag[index]), 0)
    return is_flag.index(True, start) if any(is_flag) else len(words)
