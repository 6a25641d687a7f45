"""Block specs of the spatial kernels, whose arrays are ``[*spatial, batch, channels]``.

Only the last two axes are tiled in hardware, so taps, strides and halos are plain indices.
The grid axes are: split-K slice, input channel tile, output channel tile, batch tile, and one for
each spatial axis.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.common.index_math import Index, round_up
from pallas_kernels.tpu.device_info import LANE_COUNT
from pallas_kernels.tpu.launch import KernelSpec, OperandBlock, Shape
from pallas_kernels.tpu.problem import TpuSpatialProblem
from pallas_kernels.tpu.tiled_axis import TiledAxis

BATCH_GRID_AXIS = 3
FIRST_SPATIAL_GRID_AXIS = 4


class TpuSpatialConfig(NamedTuple):
    """The tunable parameters of a spatial kernel."""

    tile_shape: Shape  # outputs per phase along each spatial axis
    inner_tile_length: int  # outputs along the last spatial axis that are computed at once
    tile_batch: int
    tile_k: int  # input channels
    tile_n: int  # output channels

    def __str__(self) -> str:
        """The config's name in the autotuning cache, which must not change."""
        return (
            f"tile={'x'.join(map(str, self.tile_shape))} run={self.inner_tile_length} "
            f"images={self.tile_batch} depth={self.tile_k} width={self.tile_n}"
        )


@dataclasses.dataclass(frozen=True)
class TpuSpatialPlan:
    """The sizes that follow from running ``problem`` with ``config``."""

    problem: TpuSpatialProblem
    config: TpuSpatialConfig

    @functools.cached_property
    def tiled_axes(self) -> tuple[TiledAxis, ...]:
        return tuple(map(TiledAxis, self.problem.axes, self.config.tile_shape))

    @property
    def padded_batch(self) -> int:
        return round_up(self.problem.batch, self.config.tile_batch)

    @property
    def has_partial_tiles(self) -> bool:
        return any(tiled.axis.outputs_per_phase % tiled.tile_length for tiled in self.tiled_axes)

    @property
    def needs_nonfinite_fallback(self) -> bool:
        """Whether the input is multiplied by zeros that the convolution does not have."""
        if self.problem.is_filter_grad:
            return self.has_partial_tiles
        return self.problem.groups_per_tile > 1 and not self.problem.is_depthwise

    @property
    def split_k_slices(self) -> int:
        """The number of batch slices whose filter gradients are summed separately, one per core."""
        core_count = self.problem.device.core_count
        batch_tiles = self.padded_batch // self.config.tile_batch
        return core_count if self.problem.is_filter_grad and batch_tiles % core_count == 0 else 1

    @functools.cached_property
    def grid(self) -> Shape:
        problem, config = self.problem, self.config
        return (
            self.split_k_slices,
            1 if problem.is_depthwise else problem.input_lanes // config.tile_k,
            problem.padded_out_channels // config.tile_n,
            self.padded_batch // config.tile_batch // self.split_k_slices,
            *(tiled.tile_count for tiled in self.tiled_axes),
        )

    @property
    def output_shape(self) -> Shape:
        """``[*spatial, phase of the last axis, batch, channels]``, padded to whole tiles."""
        lengths = [tiled.tile_count * tiled.tile_length for tiled in self.tiled_axes]
        spatial_shape = self._add_phases(lengths)
        return *spatial_shape, self.padded_batch, self.problem.padded_out_channels

    def _add_phases(self, lengths: Sequence[int]) -> Shape:
        """Scale per-phase ``lengths`` by the phase counts; the last axis's phases stay an axis."""
        *outer_axes, last_axis = self.problem.axes
        outer_shape = [length * axis.phase_count for length, axis in zip(lengths, outer_axes)]
        return *outer_shape, lengths[-1], last_axis.phase_count

    @property
    def gradient_shapes(self) -> tuple[Shape, Shape]:
        """The shapes of the partial sums of ``dw`` and of the bias gradient.

        ``dw`` is transposed or, if depthwise, has one row for each batch element of a tile.
        """
        problem, (slice_count, k_tiles, *_) = self.problem, self.grid
        batch_rows = self.config.tile_batch, problem.padded_out_channels
        transposed = problem.padded_out_channels, problem.input_lanes
        tap_shape = batch_rows if problem.is_depthwise else transposed
        return (slice_count, problem.tap_count, *tap_shape), (slice_count, k_tiles, *batch_rows)

    @functools.cached_property
    def input_block(self) -> OperandBlock:
        problem, config = self.problem, self.config
        _, k_tiles, _, batch_tiles, *_ = self.grid

        def get_start(
            split_k: Index, k: Index, n: Index, batch: Index, *tile_indices: Index
        ) -> tuple[Index, ...]:
            group = lax.div(n, jnp.int32(problem.output_lanes // config.tile_n))
            channel = (n if problem.is_depthwise else group * k_tiles + k) * config.tile_k
            if config.tile_k % LANE_COUNT:  # one block has all channels
                channel = 0
            starts = list(map(TiledAxis.get_block_start, self.tiled_axes, tile_indices))
            return *starts, (split_k * batch_tiles + batch) * config.tile_batch, channel

        lengths = [tiled.block_length for tiled in self.tiled_axes]
        shape = *lengths, config.tile_batch, config.tile_k
        return OperandBlock(shape, problem.types.dtype, get_start, is_element_indexed=True)

    def make_output_block(self, dtype: np.dtype) -> OperandBlock:
        """Return the block of an array of ``dtype`` and ``output_shape``."""
        config, batch_tiles = self.config, self.grid[BATCH_GRID_AXIS]

        def get_index(
            split_k: Index, k: Index, n: Index, batch: Index, *tile_indices: Index
        ) -> tuple[Index, ...]:
            return *tile_indices, 0, split_k * batch_tiles + batch, n

        shape = *self._add_phases(config.tile_shape), config.tile_batch, config.tile_n
        return OperandBlock(shape, dtype, get_index)

    def _make_parameter_block(self, leading_shape: Shape, dtype: np.dtype) -> OperandBlock:
        """Return the block of a ``[*leading_shape, output channels]`` array of ``dtype``."""
        shape = *leading_shape, self.config.tile_n
        return OperandBlock(shape, dtype, lambda split_k, k, n, *_: (0, 0, n))

    def _make_gradient_blocks(self) -> list[OperandBlock]:
        """Return the blocks of ``dw`` and of the bias gradient."""
        problem, config, dtype = self.problem, self.config, self.problem.types.accumulator_dtype
        batch_rows = config.tile_batch, config.tile_n
        bias_grad = OperandBlock(
            (1, 1, *batch_rows), dtype, lambda split_k, k, n, *_: (split_k, k, 0, n)
        )
        if problem.is_depthwise:
            return [bias_grad._replace(shape=(1, problem.tap_count, *batch_rows)), bias_grad]
        shape = 1, problem.tap_count, config.tile_n, config.tile_k
        return [OperandBlock(shape, dtype, lambda split_k, k, n, *_: (split_k, 0, n, k)), bias_grad]

    def _get_scratch_types(self) -> list[jax.ShapeDtypeStruct]:
        """Return the type of the input block's copy, if it needs padding or a conversion."""
        block, dtype = self.input_block, self.problem.compute_dtype
        lengths = [tiled.block_length + sum(tiled.padding) for tiled in self.tiled_axes]
        shape = *lengths, *block.shape[-2:]
        needs_copy = shape != block.shape or dtype != block.dtype
        return [jax.ShapeDtypeStruct(shape, dtype)] if needs_copy else []

    def _get_largest_value_bytes(self) -> int:
        problem, config = self.problem, self.config
        get_bytes, dtype = problem.device.get_tiled_bytes, problem.types.accumulator_dtype
        input_length = config.inner_tile_length * problem.axes[-1].stride
        shape = input_length, config.tile_batch, max(config.tile_k, config.tile_n)
        if problem.is_depthwise:
            return get_bytes(shape, dtype)
        return get_bytes(shape, dtype) + get_bytes((config.tile_k, config.tile_n), dtype) // 4

    @functools.cached_property
    def kernel_spec(self) -> KernelSpec:
        problem, types = self.problem, self.problem.types
        name = "depthwise" if problem.is_depthwise else "gemm"
        inputs: list[OperandBlock | None] = [self.input_block]
        if problem.is_filter_grad:
            inputs.append(self.make_output_block(types.dtype))
            outputs = self._make_gradient_blocks()
        else:
            weight_shape = problem.tap_count, 1 if problem.is_depthwise else self.config.tile_k
            residual_dtype = types.residual_dtype
            inputs += [
                self._make_parameter_block(weight_shape, problem.compute_dtype),
                self._make_parameter_block(
                    (types.channel_vector_count, 1), types.accumulator_dtype
                ),
                None if residual_dtype is None else self.make_output_block(residual_dtype),
            ]
            outputs = [self.make_output_block(types.out_dtype)]
        return KernelSpec(
            name=f"{name}_filter_grad" if problem.is_filter_grad else name,
            device=problem.device,
            grid=self.grid,
            parallel_axis_count=BATCH_GRID_AXIS if problem.is_filter_grad else len(self.grid),
            inputs=inputs,
            outputs=outputs,
            scratch=self._get_scratch_types(),
            largest_value_bytes=self._get_largest_value_bytes(),
            flops=problem.flops,
        )
