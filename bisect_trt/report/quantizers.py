"""What the reports say of a quantized model."""

from collections.abc import Iterator

from bisect_trt.result import Cure, QuantizerRow, Result
from bisect_trt.text import count, number, some


def percent(share: float) -> str:
    return f"{number(100 * share, 2 + (share > 0.99))}%"


def meaning(result: Result) -> str:
    """Empty unless the quantizers are what the verdict is about."""
    if result.verdict == "healthy" and result.quantizers:
        return "The difference from the float model is ordinary quantization noise."
    if result.verdict == "precision" and result.findings[0].cause == "quantization":
        return "The quantizers lose too much of the float model. Any correct engine would do this."
    return ""


def ranking(result: Result, most: int) -> Iterator[str]:
    rows = result.quantizers
    if not rows:
        return
    formats = ", ".join(dict.fromkeys(row.format for row in rows))
    known = [row for row in rows if row.error is not None][:most]
    yield f"{len(rows):,} in {formats}." + " The largest errors of their own:" * bool(known)
    for row in known:
        shares = {"clipped": row.clipped, "turned to 0": row.zeroed}
        notable = (f", {percent(share)} {what}" for what, share in shares.items() if share and share >= 0.01)
        yield f"{row.node}: {number(row.error or 0, 2)}{''.join(notable)}"


def changes(cure: Cure, most: int) -> Iterator[str]:
    if len(cure.rescaled) > most:
        yield f"rescale {count(len(cure.rescaled), 'quantizer')}"
    else:
        for each in cure.rescaled:
            yield f"rescale {each.node} from {number(each.old)} to {number(each.new)}"
    if cure.unquantized:
        yield f"remove {count(len(cure.unquantized), 'quantizer')} ({some(cure.unquantized, most)})"


def change_to(row: QuantizerRow, cure: Cure | None) -> str:
    if not cure:
        return ""
    scales = (f"scale {number(e.old)} to {number(e.new)}" for e in cure.rescaled if e.node == row.node)
    return "removed" if row.node in cure.unquantized else next(scales, "")
