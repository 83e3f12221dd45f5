"""Numbers and the user's own strings, as short text."""

import math
import re
from collections.abc import Sequence


def printable(text: str) -> str:
    """Spells out control characters, which could otherwise move the cursor or reverse a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def code_span(text: str) -> str:
    """For Markdown, where nothing in a code span is markup, a link or a mention."""
    fence, padding = _fence(text, at_least=1), " " if "`" in text or not text else ""
    return f"{fence}{padding}{printable(text)}{padding}{fence}"


def code_block(text: str, language: str = "text") -> str:
    fence = _fence(text, at_least=3)
    lines = "\n".join(map(printable, text.rstrip().expandtabs().split("\n")))
    return f"{fence}{language}\n{lines}\n{fence}"


def _fence(text: str, at_least: int) -> str:
    """More backticks than the text has in a row, so that it cannot end its own quotation."""
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def number(value: float, digits: int = 3) -> str:
    """As in 0.0146, 65504, 1.2e6 and NaN."""
    if math.isnan(value):
        return "NaN"
    if 10**digits <= abs(value) < 1e5:
        return f"{value:.0f}"
    mantissa, _, exponent = f"{value or 0:.{digits}g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def told_apart(expected: float, actual: float) -> tuple[str, str]:
    """Both numbers, with enough digits to show that they differ."""
    digits = next((n for n in range(4, 18) if number(expected, n) != number(actual, n)), 4)
    return number(expected, digits), number(actual, digits)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def some(names: Sequence[str], most: int) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def brackets(sizes: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def shorten(text: str, width: int) -> str:
    """Keeps the end, where exporters put the part that tells names apart."""
    return text if len(text) <= width else "…" + text[1 - width :]


def sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else text + "."


def few_names(names: Sequence[str]) -> str:
    """For a sentence, which has room for three."""
    return some(list(map(repr, names)), 3)
