"""Moving spatial blocks into the channels: for stems, and as Toeplitz matrices for large filters.

A block of ``b`` outputs reads whole blocks of ``b * stride`` inputs. Between blocks the convolution
has stride 1 and few taps, and each tap is a matrix from an input block to an output block.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv.algorithms.common.tensor_ops import pad_spatial
from jconv.core.arguments import Shape
from jconv.core.geometry import Geometry, replace_entry
from jconv.core.problem import ConvKind
from pallas_kernels.common.epilogue import KernelEpilogue
from pallas_kernels.common.index_math import cdiv

_MAX_STEM_IN_CHANNELS = 32  # up to which a dense layer may be faster with space-to-depth
_MAX_STEM_OUT_CHANNELS = 256  # after the transform


class _BlockedAxis(NamedTuple):
    block_lengths: dict[str, int]  # for "x" and "y"
    leading_pads: dict[str, int]  # for "x" and "y"
    first_block: int  # the block of x that the first new tap reads, relative to the block of y
    tap_map: np.ndarray  # [new tap, position in x, position in y] -> original tap, or -1


def _make_blocked_axis(
    geometry: Geometry, axis: int, output_block: int, is_shifted: bool
) -> _BlockedAxis:
    """Divide ``axis`` of ``geometry`` into blocks of ``output_block`` outputs.

    If ``is_shifted``, the input blocks are aligned with the start of the padding.
    """
    stride, pad = geometry.stride[axis], geometry.pads[axis][0]
    input_block = output_block * stride
    leading_pad = pad % input_block if is_shifted else 0
    input_block_count = cdiv(geometry.input_size[axis] + leading_pad, input_block)
    output_block_count = cdiv(geometry.output_size[axis], output_block)

    # The range of input blocks that output block 0 reads, without those that are always padding.
    first_input = leading_pad - pad
    last_input = first_input + (output_block - 1) * stride + geometry.dilated_kernel_size[axis] - 1
    first_block = max(first_input // input_block, 1 - output_block_count)
    last_block = max(first_block, min(last_input // input_block, input_block_count - 1))

    block, x_index, y_index = np.ogrid[first_block : last_block + 1, :input_block, :output_block]
    offset = block * input_block + x_index - y_index * stride - first_input
    tap, remainder = np.divmod(offset, geometry.dilation[axis])
    is_tap = (remainder == 0) & (tap >= 0) & (tap < geometry.kernel_size[axis])
    return _BlockedAxis(
        block_lengths={"x": input_block, "y": output_block},
        leading_pads={"x": leading_pad, "y": 0},
        first_block=first_block,
        tap_map=np.where(is_tap, tap, -1),
    )


@dataclasses.dataclass(frozen=True)
class SpaceToDepth:
    """``original`` as a convolution between blocks, with channels ``[group, *block, channel]``.

    In its methods, ``tensor`` is ``"x"`` or ``"y"``.

    Attributes:
        original: The geometry before the transform.
        block: The number of outputs in a block along each axis, or 0 to leave that axis unchanged.
        shifted: Whether blocks start where the padding starts. It can save a tap, but copies ``x``.
    """

    original: Geometry
    block: Shape
    shifted: bool = False

    def __str__(self) -> str:
        """The transform's part of a config name in the autotuning cache, which must not change."""
        if not any(self.block):
            return ""
        name = f"block={'x'.join(map(str, self.block))}"
        return f"{name} shifted" if self.shifted else name

    @functools.cached_property
    def _blocked_axes(self) -> dict[int, _BlockedAxis]:
        return {
            axis: _make_blocked_axis(self.original, axis, length, self.shifted)
            for axis, length in enumerate(self.block)
            if length
        }

    def _get_block_shape(self, tensor: str) -> list[int]:
        shape = [1] * self.original.rank
        for axis, blocked in self._blocked_axes.items():
            shape[axis] = blocked.block_lengths[tensor]
        return shape

    def _get_pads(self, tensor: str) -> list[tuple[int, int]]:
        """Return the pads that make each spatial axis of ``tensor`` a whole number of blocks."""
        pads = [(0, 0)] * self.original.rank
        for axis, blocked in self._blocked_axes.items():
            before, length = blocked.leading_pads[tensor], self.original.get_shape(tensor)[1 + axis]
            pads[axis] = before, -(before + length) % blocked.block_lengths[tensor]
        return pads

    def _get_block_counts(self, tensor: str) -> Shape:
        lengths = self.original.get_shape(tensor)[1:-1]
        axes = zip(lengths, self._get_pads(tensor), self._get_block_shape(tensor))
        return tuple((length + sum(pad)) // block_length for length, pad, block_length in axes)

    @functools.cached_property
    def geometry(self) -> Geometry:
        """The geometry after the transform."""
        input_size, output_size = self._get_block_counts("x"), self._get_block_counts("y")
        geometry = dataclasses.replace(
            self.original,
            input_size=input_size,
            in_channels=self.original.in_channels * math.prod(self._get_block_shape("x")),
            out_channels=self.original.out_channels * math.prod(self._get_block_shape("y")),
        )
        for axis, blocked in self._blocked_axes.items():
            tap_count = len(blocked.tap_map)
            after = output_size[axis] - input_size[axis] + blocked.first_block + tap_count - 1
            geometry = dataclasses.replace(
                geometry,
                kernel_size=replace_entry(geometry.kernel_size, axis, tap_count),
                stride=replace_entry(geometry.stride, axis, 1),
                dilation=replace_entry(geometry.dilation, axis, 1),
                pads=replace_entry(geometry.pads, axis, (-blocked.first_block, after)),
            )
        return geometry

    def _is_padded(self, tensor: str) -> bool:
        return any(before or after for before, after in self._get_pads(tensor))

    def requires_copy(self, tensor: str) -> bool:
        """Return whether transforming ``tensor`` is more than a reshape."""
        *outer_lengths, last_length = self._get_block_shape(tensor)
        crosses_groups = last_length > 1 and self.original.groups > 1
        return max(outer_lengths, default=1) > 1 or crosses_groups or self._is_padded(tensor)

    def needs_nan_correction(self, conv_kind: ConvKind) -> bool:
        """Return whether the pass ``conv_kind`` multiplies its lhs by zeros that this inserts."""
        if conv_kind == "filter_grad":
            return self._is_padded("y")
        return any((blocked.tap_map < 0).any() for blocked in self._blocked_axes.values())

    @property
    def _tensor_permutation(self) -> list[int]:
        """From ``[batch, count, block, ..., group, channel]`` to the transformed axis order."""
        group = 2 * self.original.rank + 1
        return [0, *range(1, group, 2), group, *range(2, group, 2), group + 1]

    def transform_tensor(self, tensor: str, array: Array) -> Array:
        """Move blocks into the channels of ``array``, which is ``tensor`` with any batch size."""
        if not self._blocked_axes:
            return array
        batch, block_counts = array.shape[0], self._get_block_counts(tensor)
        array = pad_spatial(array, self._get_pads(tensor))
        split_shape = itertools.chain(*zip(block_counts, self._get_block_shape(tensor)))
        array = array.reshape(batch, *split_shape, self.original.groups, -1)
        return array.transpose(self._tensor_permutation).reshape(batch, *block_counts, -1)

    def restore_tensor(self, tensor: str, array: Array) -> Array:
        """Move blocks out of the channels of ``array``, which is the transformed ``tensor``."""
        if not self._blocked_axes:
            return array
        batch = array.shape[0]
        block_counts, block_shape = self._get_block_counts(tensor), self._get_block_shape(tensor)
        array = array.reshape(batch, *block_counts, self.original.groups, *block_shape, -1)
        array = array.transpose(np.argsort(self._tensor_permutation).tolist())
        padded_size = [count * length for count, length in zip(block_counts, block_shape)]
        array = array.reshape(batch, *padded_size, -1)
        return pad_spatial(array, [(-before, -after) for before, after in self._get_pads(tensor)])

    def transform_epilogue(self, tensor: str, epilogue: KernelEpilogue) -> KernelEpilogue:
        """Transform the operands of ``epilogue``, whose output is ``tensor``."""

        def repeat_over_block(vector: Array) -> Array:
            vector = vector.reshape(self.original.groups, 1, -1)
            return vector.repeat(math.prod(self._get_block_shape(tensor)), axis=1).ravel()

        bias, residual, apply_epilogue, requantization_params = epilogue
        bias = None if bias is None else repeat_over_block(bias)
        requantization_params = [repeat_over_block(vector) for vector in requantization_params]
        residual = None if residual is None else self.transform_tensor(tensor, residual)
        return KernelEpilogue(bias, residual, apply_epilogue, requantization_params)

    def restore_bias_grad(self, bias_grad: Array) -> Array:
        """Sum the transformed ``bias_grad`` over the positions of a block."""
        bias_grad = bias_grad.reshape(self.original.groups, -1, self.original.group_out_channels)
        return bias_grad.sum(1).ravel()

    @property
    def _split_filter_shape(self) -> Shape:
        """``[tap, position in x, position in y, ..., input channel, group, output channel]``."""
        original = self.original
        axes = zip(
            self.geometry.kernel_size, self._get_block_shape("x"), self._get_block_shape("y")
        )
        channel_shape = original.group_in_channels, original.groups, original.group_out_channels
        return *itertools.chain(*axes), *channel_shape

    @property
    def _filter_permutation(self) -> list[int]:
        """From ``_split_filter_shape`` to the transformed axis order."""
        end = 3 * self.original.rank
        taps, x_positions, y_positions = (range(start, end, 3) for start in range(3))
        return [*taps, *x_positions, end, end + 1, *y_positions, end + 2]

    def transform_filter(self, w: Array) -> Array:
        """Expand the original filter ``w`` into one matrix for each tap between blocks."""
        if not self._blocked_axes:
            return w
        for axis, blocked in self._blocked_axes.items():
            # An out-of-bounds index gives zero.
            indices = np.where(blocked.tap_map < 0, w.shape[axis], blocked.tap_map)
            w = jnp.take(w, indices.ravel(), axis, fill_value=0)
        w = w.reshape(self._split_filter_shape).transpose(self._filter_permutation)
        return w.reshape(self.geometry.get_shape("w"))

    def restore_filter_grad(self, dw: Array) -> Array:
        """Sum the transformed filter gradient ``dw`` into the original taps.

        It uses gathers, as a scatter would add in a nondeterministic order.
        """
        permutation = self._filter_permutation
        dw = dw.reshape([self._split_filter_shape[axis] for axis in permutation])
        dw = dw.transpose(np.argsort(permutation).tolist())
        for axis in range(self.original.rank):
            dw = lax.collapse(dw, axis, axis + 3)
        for axis, blocked in self._blocked_axes.items():
            taps, output_block = blocked.tap_map.ravel(), blocked.block_lengths["y"]
            (valid_indices,) = np.nonzero(taps >= 0)
            # [original tap, position in y] -> index into dw; out of bounds if there is none
            indices = np.full((self.original.kernel_size[axis], output_block), taps.size)
            indices[taps[valid_indices], valid_indices % output_block] = valid_indices
            dw = jnp.take(dw, indices, axis, fill_value=0).sum(axis + 1)
        return dw.reshape(self.original.get_shape("w"))


def get_identity_transform(geometry: Geometry) -> Iterator[SpaceToDepth]:
    """Yield only the transform that leaves ``geometry`` unchanged."""
    yield SpaceToDepth(geometry, (0,) * geometry.rank)


def generate_stem_transforms(geometry: Geometry) -> Iterator[SpaceToDepth]:
    """Yield the identity and, if ``geometry`` has few input channels, transforms that add more."""
    yield from get_identity_transform(geometry)
    if geometry.in_channels > _MAX_STEM_IN_CHANNELS:
        return
    for outer_length, last_length, shifted in itertools.product(
        (0, 1), (1, 2, 4, 8), (False, True)
    ):
        outer_block = [outer_length if stride > 1 else 0 for stride in geometry.stride[:-1]]
        if last_length == 1 or last_length * geometry.out_channels <= _MAX_STEM_OUT_CHANNELS:
            yield SpaceToDepth(geometry, (*outer_block, last_length), shifted)


def deduplicate_transforms(transforms: Iterable[SpaceToDepth]) -> dict[Geometry, SpaceToDepth]:
    """Map each transformed geometry to the first of ``transforms`` that gives it."""
    transform_by_geometry: dict[Geometry, SpaceToDepth] = {}
    for transform in transforms:
        transform_by_geometry.setdefault(transform.geometry, transform)
    return transform_by_geometry
