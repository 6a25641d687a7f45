"""What the depthwise kernels share: a thread block's tiles, and its loads, stores and masks.

Boxes stream through shared memory, and accumulators stay in registers.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.epilogue import get_accumulator_dtype
from pallas_kernels.common.index_math import Index, divmod_index, unravel_index
from pallas_kernels.common.tensor_ops import pad_or_crop
from pallas_kernels.gpu.allocation import allocate_buffers
from pallas_kernels.gpu.buffers import TmaBuffers
from pallas_kernels.gpu.circular_buffer import (
    CircularBuffer,
    CircularBufferScratch,
    allocate_circular_buffers,
)
from pallas_kernels.gpu.depthwise.config import (
    ELEMENTS_PER_THREAD,
    STORE_SLOT_COUNT,
    DepthwisePlan,
)
from pallas_kernels.gpu.kernel_types import Ref, Shape
from pallas_kernels.gpu.launch import get_block_index, make_kernel

Array = jax.Array
Position = tuple[int, ...]  # spatial coordinates within a tile
Tile = dict[Position, Array]  # a vector for each position


class DepthwiseScratch(NamedTuple):
    """The shared memory of a thread block."""

    input_buffer: CircularBufferScratch
    tiled_buffers: list[CircularBufferScratch]  # for operands that have the output's shape
    store_buffers: TmaBuffers | None
    activation_residual_buffer: CircularBufferScratch | None  # in the backward kernel


class DepthwiseProduct(NamedTuple):
    """One product of a step, with the input vector that it multiplies."""

    output_position: Position
    tap: int  # flat
    input_position: Position
    vector: Array


class DepthwiseBlockContext:
    """The tiles of the current thread block, and the circular buffers that stream them.

    The constructor issues the initial loads of ``input_ref``, whose first tile starts at
    ``input_origin``, and of ``tiled_refs``, which have the shape of the output.
    """

    def __init__(
        self,
        plan: DepthwisePlan,
        scratch: DepthwiseScratch,
        input_ref: Ref,
        input_origin: Position,
        tiled_refs: Sequence[Ref],
    ) -> None:
        self.plan = plan
        self._store_buffers = scratch.store_buffers
        # Channels vary fastest, so that thread blocks which share cache lines run together.
        self.grid_index = unravel_index(get_block_index(), plan.grid_shape)
        steps_per_block = plan.config.steps_per_block
        self._first_step = self.grid_index[1] * steps_per_block
        self.step_count = jnp.minimum(steps_per_block, plan.tile_counts[1] - self._first_step)

        input_steps = tuple(axis.input_step for axis in plan.tile_axes)
        get_input_starts = functools.partial(self._get_box_starts, input_steps, input_origin)
        self.input_buffer = CircularBuffer(
            scratch.input_buffer, input_ref, get_input_starts, self.step_count, plan.window_size
        )
        self.tiled_buffers = [
            CircularBuffer(buffer_scratch, ref, self._get_output_starts, self.step_count)
            for buffer_scratch, ref in zip(scratch.tiled_buffers, tiled_refs, strict=True)
        ]
        for buffer in (self.input_buffer, *self.tiled_buffers):
            buffer.issue_initial_loads()

    def is_in_bounds(self, position: Position, step: Array) -> Array | None:
        """Return whether ``position`` of the tile of ``step`` is inside the output.

        The result is None if that position is inside the output in every tile.
        """
        conditions = [
            jnp.int32(tile_index) * extent + offset < size
            for tile_index, offset, extent, size in zip(
                self._get_tile_index(step),
                position,
                self.plan.output_tile_shape,
                self.plan.problem.aligned_output_shape[1:],
            )
            if 0 < size % extent <= offset
        ]
        return functools.reduce(operator.and_, conditions) if conditions else None

    def is_input_in_bounds(self, input_position: Position, step: Array) -> Array | None:
        """Return whether ``input_position`` of ``step`` is inside ``dy``, in a transposed problem.

        The result is None if that position is inside in every tile.
        """
        plan, conditions = self.plan, []
        for axis, tile_index in enumerate(self._get_tile_index(step)):
            tile_axis, length = plan.tile_axes[axis], plan.problem.conv_axes[axis].output_length
            first_index = tile_axis.input_origin + input_position[axis]
            last_index = first_index + (plan.tile_counts[1 + axis] - 1) * tile_axis.input_step
            if first_index < 0 or last_index >= length:
                index = jnp.int32(tile_index) * tile_axis.input_step + first_index
                conditions += [index >= 0, index < length]
        return functools.reduce(operator.and_, conditions) if conditions else None

    def load_parameters(self, parameters_ref: Ref) -> list[Array]:
        """Load this block's channels of each row of the result of :func:`pack_parameters`."""
        return [
            load_vector(self.plan, parameters_ref.at[self.grid_index[-1], row])
            for row in range(parameters_ref.shape[1])
        ]

    def load_segment_mask(
        self, mask_ref: Ref | None, step: Array
    ) -> Callable[[Position, int], Array | None]:
        """Return a predicate of a position and a tap: whether ``step`` includes that product.

        ``mask_ref`` is from :func:`pack_segment_mask`. Without it, the predicate returns None.
        """
        tile_index = self.grid_index[0] * self.plan.tile_counts[1] + self._first_step + step
        if mask_ref is None:
            return lambda position, tap: None
        tap_count = self.plan.problem.tap_count
        words = [mask_ref[tile_index * tap_count + tap] for tap in range(tap_count)]
        return lambda position, tap: words[tap] & (1 << position[0]) != 0

    def load_tile(self, buffer: CircularBuffer, step: Array) -> Tile:
        """Wait for the tile of ``step`` in one of ``tiled_buffers``, and load it to registers."""
        (tile_ref,) = buffer.wait_for_window(step)
        return {
            position: load_vector(self.plan, tile_ref.at[:, *position])
            for position in get_tile_positions(self.plan)
        }

    def load_product_inputs(self, box_refs: Sequence[Ref]) -> Iterator[DepthwiseProduct]:
        """Yield each product of the step whose input window is ``box_refs``.

        Each input vector is loaded once.
        """
        axes = self.plan.tile_axes
        filter_shape = [axis.tap_count for axis in self.plan.problem.conv_axes]
        for input_position in itertools.product(*(range(axis.input_extent) for axis in axes)):
            products_by_axis = [
                [product for product in axis.products if product.input_offset == offset]
                for axis, offset in zip(axes, input_position)
            ]
            if not all(products_by_axis):
                continue
            box_index, row = divmod(input_position[0], axes[0].input_step)
            vector = load_vector(self.plan, box_refs[box_index].at[:, row, *input_position[1:]])
            for axis_products in itertools.product(*products_by_axis):
                output_position, taps, _ = zip(*axis_products)
                tap = int(np.ravel_multi_index(taps, filter_shape))
                yield DepthwiseProduct(output_position, tap, input_position, vector)

    def store_tile(self, tile: Tile, output_ref: Ref, step: Array) -> None:
        """Start storing ``tile`` as the output of ``step``. This includes a barrier."""
        assert self._store_buffers is not None
        slot = divmod_index(step, STORE_SLOT_COUNT)[1]
        plgpu.wait_smem_to_gmem(STORE_SLOT_COUNT - 1, wait_read_only=True)
        for position, vector in tile.items():
            self._store_buffers[slot][:, *position] = vector.astype(output_ref.dtype)
        plgpu.commit_smem()
        self._store_buffers.issue_store(slot, output_ref, self._get_output_starts(step))

    def refill_buffers(self, step: Array) -> None:
        """Reuse the slots that ``step`` has read. All threads must have passed a barrier since."""
        for buffer in (self.input_buffer, *self.tiled_buffers):
            buffer.refill_slot(step)

    def _get_tile_index(self, step: Index) -> list[Index]:
        return [self._first_step + step, *self.grid_index[2:-1]]

    def _get_box_starts(self, tile_strides: Shape, origin: Position, step: Index) -> list[Index]:
        batch_extent, channel_extent = self.plan.vector_shape
        tile_index = self._get_tile_index(step)
        return [
            self.grid_index[0] * batch_extent,
            *(i * stride + start for i, stride, start in zip(tile_index, tile_strides, origin)),
            self.grid_index[-1] * channel_extent,
        ]

    def _get_output_starts(self, step: Index) -> list[Index]:
        tile_shape = self.plan.output_tile_shape
        return self._get_box_starts(tile_shape, (0,) * len(tile_shape), step)


def make_depthwise_kernel(
    body: Callable[..., None], plan: DepthwisePlan, output_types: Sequence[jax.ShapeDtypeStruct]
) -> Callable[..., Sequence[Array]]:
    """Return the kernel for ``plan``, whose ``body`` takes a :class:`DepthwiseScratch` last."""
    problem, launch_config = plan.problem, plan.problem.launch_config
    store_buffers = allocate_buffers(plan.output_box, STORE_SLOT_COUNT, launch_config)
    residual_buffer = allocate_circular_buffers(plan.input_box, launch_config)
    scratch = DepthwiseScratch(
        input_buffer=allocate_circular_buffers(plan.input_box, launch_config, plan.window_size),
        tiled_buffers=[
            allocate_circular_buffers(plan.output_box, launch_config)
            for _ in range(problem.tiled_operand_count)
        ],
        store_buffers=store_buffers if problem.stores_output else None,
        activation_residual_buffer=residual_buffer if problem.input_count > 1 else None,
    )
    return make_kernel(
        body,
        launch_config,
        name=f"depthwise_{problem.conv_kind}",
        output_types=output_types,
        scratch_types=[scratch],
        block_count=math.prod(plan.grid_shape),
    )


def pad_input(array: Array, plan: DepthwisePlan) -> tuple[Array, Position]:
    """Return ``array`` padded as TMA requires, and the coordinates at which its first tile starts.

    The channels are aligned. With basic TMA, the leading spatial padding is materialized too.
    """
    problem = plan.problem
    origins = [axis.input_origin for axis in plan.tile_axes]
    leading_pads = [max(0, -origin) * problem.launch_config.uses_basic_tma for origin in origins]
    channel_pad = problem.aligned_output_shape[-1] - problem.channel_count
    if channel_pad or any(leading_pads):
        array = jnp.pad(array, [(0, 0), *((pad, 0) for pad in leading_pads), (0, channel_pad)])
    return array, tuple(map(operator.add, origins, leading_pads))


def pack_parameters(weights: Array, vectors: Sequence[Array], plan: DepthwisePlan) -> Array:
    """Return ``[channel tiles, rows, *plan.vector_shape]``, in the accumulator dtype.

    The rows are the taps of ``weights``, then the per-channel ``vectors``.
    """
    batch_extent, channel_extent = plan.vector_shape
    weights = weights.reshape(plan.problem.tap_count, -1)
    rows = jnp.vstack([weights.astype(get_accumulator_dtype(weights.dtype)), *vectors])
    rows = pad_or_crop(rows, (len(rows), plan.grid_shape[-1] * channel_extent))
    channel_tiles = rows.reshape(len(rows), -1, 1, channel_extent).swapaxes(0, 1)
    return channel_tiles.repeat(batch_extent, axis=2)


def pack_segment_mask(mask: Array | None, plan: DepthwisePlan) -> Array | None:
    """Pack ``mask [batch, position, tap]`` as one word per tile and tap, one bit per position."""
    if mask is None:
        return None
    batch_size, tile_count, _ = plan.tile_counts
    (tile_size,), tap_count = plan.output_tile_shape, plan.problem.tap_count
    mask = pad_or_crop(mask, (batch_size, tile_count * tile_size, tap_count))
    bit_values = np.left_shift(1, np.arange(tile_size), dtype=np.int32)[None, :, None]
    bits = jnp.where(mask.reshape(-1, tile_size, tap_count), bit_values, 0)
    return bits.sum(1, jnp.int32).ravel()


def add_if(condition: Array | None, accumulator: Array, product: Array) -> Array:
    """Add ``product`` to ``accumulator`` if ``condition`` is true or None."""
    if condition is None:
        return accumulator + product
    return lax.select(condition, accumulator + product, accumulator)


def get_vector_layout(plan: DepthwisePlan) -> Any:
    """Return the register layout of a vector of ``plan``. JAX does not export its type."""
    return plgpu.Layout.WG_STRIDED(plan.vector_shape, vec_size=ELEMENTS_PER_THREAD)


def load_vector(plan: DepthwisePlan, ref: Ref) -> Array:
    """Load ``ref``, of shape ``plan.vector_shape``, to registers in the accumulator dtype."""
    vector = plgpu.load(ref, layout=get_vector_layout(plan), optimized=False)
    return vector.astype(get_accumulator_dtype(ref.dtype))


def get_tile_positions(plan: DepthwisePlan) -> list[Position]:
    """Return the positions of an output tile of ``plan``, in row-major order."""
    return list(itertools.product(*map(range, plan.output_tile_shape)))
