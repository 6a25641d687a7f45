"""Integer arithmetic on static sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def compute_strides(shape: Sequence[int], inner_stride: int = 1) -> tuple[int, ...]:
    """The strides of a row-major array whose last axis has the stride ``inner_stride``."""
    return tuple(math.prod(shape[axis + 1 :]) * inner_stride for axis in range(len(shape)))


def list_block_sizes(count: int, limit: int) -> list[int]:
    """The sizes up to ``limit``, largest first, that are the least for their number of blocks."""
    candidates = range(min(count, limit), 0, -1)
    return [size for size in candidates if cdiv(count, cdiv(count, size)) == size]


def choose_block_size(count: int, limit: int, multiple: int = 1) -> int:
    """A multiple of ``multiple`` that divides ``count`` evenly into blocks of about ``limit``."""
    return round_up(cdiv(count, cdiv(count, max(limit, 1))), multiple)
