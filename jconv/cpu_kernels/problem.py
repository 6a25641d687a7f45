"""What a kernel computes: sizes, memory strides and fused operations."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple, Protocol

import jax
import numpy as np

from jconv.cpu_kernels.programs.program import DTYPE, Extent, Program

type Image = Literal["x", "y"]


def get_other_image(image: Image) -> Image:
    return "y" if image == "x" else "x"


class Activation(Hashable, Protocol):
    """An elementwise function."""

    def apply_in_kernel(self, preactivation: jax.Array) -> jax.Array:
        """The function's value."""

    def multiply_by_derivative(
        self, activation_residual: jax.Array, tangent: jax.Array
    ) -> jax.Array:
        """``tangent`` times the derivative, which ``activation_residual`` determines."""


class Axis(NamedTuple):
    """``y[o] += x[o * stride + t * dilation - padding] * w[t]`` along one axis.

    The batch is an axis with one tap. ``x_stride`` and the fields after it are memory strides.
    """

    input_size: int
    output_size: int
    kernel_size: int
    stride: int
    dilation: int
    padding: int
    x_stride: int
    y_stride: int
    w_stride: int
    segment_stride: int

    @property
    def is_pointwise(self) -> bool:
        is_identity = (self.kernel_size, self.stride, self.padding) == (1, 1, 0)
        return is_identity and self.input_size == self.output_size

    def get_size(self, image: Image) -> int:
        return self.input_size if image == "x" else self.output_size

    def get_memory_stride(self, image: Image) -> int:
        return self.x_stride if image == "x" else self.y_stride


class ChannelStrides(NamedTuple):
    """The memory strides between consecutive channels, across all groups."""

    x: int
    y: int
    w_channel: int  # within a group
    w_feature: int


@dataclasses.dataclass(frozen=True)
class KernelProblem:
    """One image computed from the other and ``w``, the filter gradient, or both.

    Attributes:
        output_image: ``"y"`` for a forward pass, ``"x"`` for its adjoint, or None for neither. It
            is ``activation(sum + bias + residual)``.
        returns_preactivation: Whether the argument of the activation is a result as well.
        gradient_image: In a backward pass, the operand that is the gradient of the layer's output.
            It is multiplied by the derivative of ``activation_grad`` as it is loaded, and its sum
            is the bias gradient.
        is_segmented: Whether ``first_valid_tap`` holds, for each position of ``y``, the first tap
            that counts along the last axis.
        x_program, y_program: Compute that image as it is loaded, in place of a buffer. Like
            ``output_program``, they need channels-last buffers.
        output_program: Runs on each tile of the output, which is its first input. If it sums each
            example, the batch must be an axis of its own.
        overwrites_output: Whether that program's first ``FULL`` output replaces the output.
    """

    axes: tuple[Axis, ...]
    channel_strides: ChannelStrides
    group_count: int
    group_channels: int
    group_features: int
    dtype: np.dtype
    out_dtype: np.dtype
    accumulator_dtype: np.dtype
    output_image: Image | None = None
    has_bias: bool = False
    has_residual: bool = False
    activation: Activation | None = None
    returns_preactivation: bool = False
    returns_filter_grad: bool = False
    gradient_image: Image | None = None
    activation_grad: Activation | None = None
    returns_bias_grad: bool = False
    is_segmented: bool = False
    x_program: Program | None = None
    y_program: Program | None = None
    output_program: Program | None = None
    overwrites_output: bool = False

    @property
    def programs(self) -> list[Program]:
        return list(filter(None, (self.x_program, self.y_program, self.output_program)))

    def get_load_program(self, image: Image) -> Program | None:
        return self.x_program if image == "x" else self.y_program

    @property
    def output_aliases(self) -> list[str]:
        """The buffers of ``output_program`` that are the buffer ``"output"``."""
        if self.output_program is None:
            return []
        outputs = self.output_program.outputs_by_name
        full_outputs = [name for name, output in outputs.items() if output.extent is Extent.FULL]
        return [next(iter(self.output_program.inputs)), *full_outputs[: self.overwrites_output]]

    @property
    def sum_sizes(self) -> dict[str, int]:
        """The size of each result that is a sum over positions, by name."""
        sizes = self.output_program.channel_sum_sizes if self.output_program else {}
        if self.returns_filter_grad:
            sizes["filter_grad"] = self.weight_count
        if self.returns_bias_grad and self.gradient_image:
            sizes["bias_grad"] = self.group_count * self.get_group_width(self.gradient_image)
        return sizes

    @property
    def source_image(self) -> Image:
        """The image that ``output_image`` is computed from."""
        return "y" if self.output_image == "x" else "x"

    @functools.cached_property
    def tap_count(self) -> int:
        return math.prod(axis.kernel_size for axis in self.axes)

    @property
    def weight_count(self) -> int:
        return self.tap_count * self.group_count * self.group_channels * self.group_features

    def get_group_width(self, image: Image) -> int:
        return self.group_channels if image == "x" else self.group_features

    def get_element_count(self, image: Image) -> int:
        positions = math.prod(axis.get_size(image) for axis in self.axes)
        return positions * self.group_count * self.get_group_width(image)

    @property
    def operand_dtypes(self) -> dict[str, np.dtype]:
        """By name, in the order of the kernel's buffers."""
        images = {"x", "y"} if self.returns_filter_grad else {self.source_image}
        dtypes = {
            "x": self.dtype if "x" in images and not self.x_program else None,
            "y": self.dtype if "y" in images and not self.y_program else None,
            "w": self.dtype if self.output_image else None,
            "bias": self.accumulator_dtype if self.has_bias else None,
            "residual": self.out_dtype if self.has_residual else None,
            "activation_residual": self.dtype if self.activation_grad else None,
            "first_valid_tap": np.dtype(np.int32) if self.is_segmented else None,
        }
        for program in self.programs:
            dtypes |= {name: each.dtype for name, each in program.inputs.items()}
        return self._drop_absent_buffers(dtypes)

    @property
    def result_dtypes(self) -> dict[str, np.dtype]:
        """By name, in the order of the kernel's buffers."""
        dtypes = {
            "output": self.out_dtype if self.output_image else None,
            "preactivation": self.out_dtype if self.returns_preactivation else None,
            "filter_grad": self.out_dtype if self.returns_filter_grad else None,
            "bias_grad": self.accumulator_dtype if self.returns_bias_grad else None,
        }
        if self.output_program:
            dtypes |= dict.fromkeys(self.output_program.outputs_by_name, DTYPE)
        return self._drop_absent_buffers(dtypes)

    def _drop_absent_buffers(self, dtypes: dict[str, np.dtype | None]) -> dict[str, np.dtype]:
        aliases = self.output_aliases
        return {
            name: dtype
            for name, dtype in dtypes.items()
            if dtype is not None and name not in aliases
        }

    def split_passes(self) -> list[KernelProblem]:
        """One problem for the output image and one for the filter gradient, if it has both."""
        if not (self.output_image and self.returns_filter_grad):
            return [self]
        return [
            dataclasses.replace(self, returns_filter_grad=False, returns_bias_grad=False),
            dataclasses.replace(self, output_image=None, output_program=None),
        ]


def simplify_axes(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """Equivalent axes: without those of one position, and with pointwise neighbours merged."""
    simplified: list[Axis] = []
    for axis in axes:
        if axis.output_size == 1:  # then the stride has no effect
            axis = axis._replace(stride=min(axis.stride, axis.kernel_size))
        if axis.kernel_size == 1:
            axis = axis._replace(dilation=1)
        if axis.is_pointwise and axis.input_size == 1:
            continue
        if simplified and _are_contiguous(simplified[-1], axis):
            size = simplified.pop().input_size * axis.input_size
            axis = axis._replace(input_size=size, output_size=size)
        simplified.append(axis)
    return tuple(simplified) or (Axis(1, 1, 1, 1, 1, 0, 0, 0, 0, 0),)


def _are_contiguous(outer: Axis, inner: Axis) -> bool:
    outer_strides, inner_strides = (
        (axis.x_stride, axis.y_stride, axis.segment_stride) for axis in (outer, inner)
    )
    extents = tuple(stride * inner.input_size for stride in inner_strides)
    return outer.is_pointwise and inner.is_pointwise and outer_strides == extents
