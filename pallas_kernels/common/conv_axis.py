"""The sizes of a convolution along one spatial axis."""

from __future__ import annotations

from typing import NamedTuple


class ConvAxis(NamedTuple):
    """Tap ``t`` of output ``o`` reads input ``o * stride + t * dilation - pad``."""

    input_length: int
    output_length: int
    tap_count: int
    stride: int
    dilation: int
    pad: int
