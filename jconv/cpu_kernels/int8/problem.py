"""What an int8 kernel computes."""

from __future__ import annotations

import dataclasses
from typing import Literal

import numpy as np

from jconv.cpu_kernels.problem import KernelProblem

INT8, INT32 = np.dtype(np.int8), np.dtype(np.int32)
MAX_PRODUCT = 255 * 255  # of two bytes, after their zero points are subtracted

# The rows of the buffer "scaling" in each mode. jconv.core.requantization defines their meaning.
SCALING_ROWS = {
    "fixed": (
        "zero_point", "low", "high",
        "multiplier", "left_shift", "overflow_mask", "offset_low", "offset_high", "right_shift",
    ),
    "float": ("zero_point", "low", "high", "bits"),
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Int8Problem:
    """The sums of ``(x - x_zero_point) * (w - w_zero_point)``, in which padding adds nothing.

    Attributes:
        sizes: Those of a forward pass with contiguous channels-last arrays. Its ``bias`` and
            ``residual`` are added to the sums modulo 2**32.
        has_weight_zero_point: Whether there is a zero point for each output channel, as there must
            be if ``has_unsigned_weights``.
        requantization_mode: How the sums plus ``requantization_bias`` are scaled to bytes. With
            None, the output is the int32 sums.
        has_packed_weights: Whether ``w`` is the result of ``weights.pack_weights``.
    """

    sizes: KernelProblem
    has_unsigned_input: bool = False
    has_unsigned_weights: bool = False
    has_weight_zero_point: bool = False
    requantization_mode: Literal["fixed", "float"] | None = None
    has_packed_weights: bool = False

    @property
    def term_count(self) -> int:
        """The number of products in one sum."""
        return self.sizes.tap_count * self.sizes.group_channels

    @property
    def out_channels(self) -> int:
        return self.sizes.group_count * self.sizes.group_features

    @property
    def buffer_dtypes(self) -> dict[str, np.dtype]:
        """The operands and then the output, by name. int8 also stands for uint8."""
        is_requantized = self.requantization_mode is not None
        dtypes = {
            "x": INT8,
            "w": INT32 if self.has_packed_weights else INT8,
            "x_zero_point": INT32,
            "w_zero_point": INT32 if self.has_weight_zero_point else None,
            "bias": INT32 if self.sizes.has_bias else None,
            "residual": INT32 if self.sizes.has_residual else None,
            "requantization_bias": INT32 if is_requantized else None,
            "scaling": INT32 if is_requantized else None,
            "output": INT8 if is_requantized else INT32,
        }
        return {name: dtype for name, dtype in dtypes.items() if dtype is not None}
