"""The sizes of a convolution in the canonical layout, which all three of its passes share."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator

import jax
import numpy as np

from jconv.core.arguments import Shape, is_provably_true
from jconv.core.padding import Pads

_MAX_AXIS_SIZE = (1 << 30) - 1


def get_dilated_size(kernel_size: int, dilation: int) -> int:
    """How many input positions a filter of ``kernel_size`` taps covers along one axis."""
    return dilation * (kernel_size - 1) + 1


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The forward direction of a convolution, whichever pass is computed.

    ``x`` is ``[batch, *input_size, in_channels]``, ``w`` is
    ``[*kernel_size, in_channels / groups, out_channels]``, and ``y`` is
    ``[batch, *output_size, out_channels]``. Negative ``pads`` crop.
    """

    batch: int
    input_size: Shape
    in_channels: int
    out_channels: int
    kernel_size: Shape
    stride: Shape
    dilation: Shape
    pads: Pads
    groups: int

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.kernel_size)

    @property
    def tap_count(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def dilated_kernel_size(self) -> Shape:
        return tuple(map(get_dilated_size, self.kernel_size, self.dilation))

    @property
    def padded_size(self) -> Shape:
        return tuple(size + sum(pair) for size, pair in zip(self.input_size, self.pads))

    @functools.cached_property
    def output_size(self) -> Shape:
        axes = zip(self.padded_size, self.dilated_kernel_size, self.stride)
        return tuple((size - window) // stride + 1 for size, window, stride in axes)

    @property
    def used_input_size(self) -> Shape:
        """The part of the padded input from the first window's start to the last one's end."""
        axes = zip(self.output_size, self.dilated_kernel_size, self.stride)
        return tuple((size - 1) * stride + window for size, window, stride in axes)

    @property
    def has_overlapping_windows(self) -> bool:
        return any(map(operator.gt, self.dilated_kernel_size, self.stride))

    @functools.cached_property
    def has_tap_in_input(self) -> bool:
        """Whether any tap of any output reads the input, and not its padding."""
        return all(map(self._has_tap_in_input_along, range(self.rank)))

    def _has_tap_in_input_along(self, axis: int) -> bool:
        stride = self.stride[axis]
        offsets = np.arange(self.kernel_size[axis]) * self.dilation[axis] - self.pads[axis][0]
        # For each tap, the first output for which it is past the leading padding.
        first_outputs = np.maximum(0, -(offsets // stride))
        is_inside = first_outputs * stride + offsets < self.input_size[axis]
        return bool(np.any((first_outputs < self.output_size[axis]) & is_inside))

    @property
    def is_pointwise(self) -> bool:
        """Whether the layer is one matrix product with ``x`` as it is stored."""
        is_unpadded = not any(map(any, self.pads))
        keeps_size = self.input_size == self.output_size
        return self.tap_count == self.groups == 1 and is_unpadded and keeps_size

    def get_pads_for_size(self, padded_size: Shape) -> Pads:
        """The pads that keep the leading amounts and bring the input to ``padded_size``."""
        axes = zip(self.pads, self.input_size, padded_size)
        return tuple((before, padded - size - before) for (before, _), size, padded in axes)

    @property
    def input_grad_padding(self) -> Pads:
        """The pads around the input-dilated ``dy`` that make the input gradient a forward pass."""
        axes = zip(self.dilated_kernel_size, self.get_pads_for_size(self.used_input_size))
        return tuple((window - 1 - before, window - 1 - after) for window, (before, after) in axes)

    @property
    def group_in_channels(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out_channels(self) -> int:
        return self.out_channels // self.groups

    def get_shape(self, tensor: str) -> Shape:
        """The shape of the ``tensor`` ``"x"``, ``"w"`` or ``"y"``."""
        if tensor == "w":
            return (*self.kernel_size, self.group_in_channels, self.out_channels)
        if tensor == "x":
            return (self.batch, *self.input_size, self.in_channels)
        return (self.batch, *self.output_size, self.out_channels)

    @property
    def flops(self) -> int:
        """Two for each multiply-add of one pass, counting taps that fall in the padding."""
        return 2 * math.prod(self.get_shape("y")) * self.tap_count * self.group_in_channels

    @property
    def unpadded_flops(self) -> int:
        """Two for each multiply-add whose tap reads the input, which is how XLA counts."""
        pair_count = math.prod(map(self._count_taps_in_input, range(self.rank)))
        return 2 * self.batch * pair_count * self.group_in_channels * self.out_channels

    def _count_taps_in_input(self, axis: int) -> int:
        """The number of pairs of an output and a tap along ``axis`` that read the input."""
        stride = self.stride[axis]
        offsets = np.arange(self.kernel_size[axis]) * self.dilation[axis] - self.pads[axis][0]
        starts = np.maximum(0, -(offsets // stride))
        stops = np.minimum(self.output_size[axis], -((offsets - self.input_size[axis]) // stride))
        return int(np.maximum(stops - starts, 0).sum())

    @property
    def is_symbolic(self) -> bool:
        return any(map(jax.export.is_symbolic_dim, self.get_shape("x") + self.get_shape("w")))

    @property
    def is_empty(self) -> bool:
        return 0 in self.get_shape("x") or 0 in self.get_shape("y")

    def check_limits(self) -> None:
        """Rejects an axis whose indices, when doubled, would overflow an algorithm's int32."""
        static_pads = [pad for pad in itertools.chain(*self.pads) if isinstance(pad, int)]
        sizes = {
            "the batch": (self.batch,),
            "the input size": self.input_size,
            "the padded size": self.padded_size,
            "the padding": tuple(map(abs, static_pads)),
            "the stride": self.stride,
        }
        for name, values in sizes.items():
            if any(is_provably_true(operator.gt, value, _MAX_AXIS_SIZE) for value in values):
                raise ValueError(
                    f"{name} is {', '.join(map(str, values))} in {self}, but must be under "
                    f"2^30 along each axis; split the work into several calls"
                )

    def __str__(self) -> str:
        parts = [f"{tensor} {'x'.join(map(str, self.get_shape(tensor)))}" for tensor in "xw"]
        if max(self.stride) > 1:
            parts.append(f"stride {self.stride}")
        if max(self.dilation) > 1:
            parts.append(f"dilation {self.dilation}")
        if any(map(any, self.pads)):
            parts.append(f"pads {self.pads}")
        if self.groups != 1:
            parts.append(f"groups {self.groups}")
        return ", ".join(parts)


def replace_entry[T](values: tuple[T, ...], index: int, value: T) -> tuple[T, ...]:
    """``values`` with ``value`` at ``index``."""
    return (*values[:index], value, *values[index + 1 :])
