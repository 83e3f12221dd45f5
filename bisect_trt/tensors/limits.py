"""Bounds on what a small file or a short flag may ask us to allocate."""

from bisect_trt.errors import InputError

# Every tensor of a large model for one sample is a few GiB.
MAX_EXPANDED_BYTES = 16 << 30


def check_expanded_size(size: int, what: str) -> None:
    if size > MAX_EXPANDED_BYTES:
        raise InputError(
            f"{what} would take {size:,} bytes, over the limit of {MAX_EXPANDED_BYTES >> 30} GiB"
        )
