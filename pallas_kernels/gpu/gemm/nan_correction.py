"""Exact propagation of NaN and infinity through a GEMM whose rhs has inserted zeros.

Merged groups, space-to-depth and partial tiles multiply lhs by zeros that are not part of the
convolution, so a NaN or an infinity in lhs gives NaNs in outputs that do not depend on it. A thread
block that has computed a NaN therefore repeats its products in three rounds, on the tensor cores,
with both operands rewritten in shared memory:

======  ================================  ===========================  ==========================
Round   lhs                               rhs                          Sum
======  ================================  ===========================  ==========================
sign    ±1 if infinite, else 0            its sign                     +∞ products minus -∞ ones
count   1 if not finite, else 0           0 if inserted, else 1        the non-finite products
value   its sign if not finite, else lhs  unchanged                    the finite result
======  ================================  ===========================  ==========================

An output is infinite if all its non-finite products are infinities of one sign, and NaN if it has
any others. A ``lax.cond`` would instead synchronize with the host and copy the output on every
call, and a second kernel would cost a launch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.index_math import Index
from pallas_kernels.gpu.device_info import SWIZZLE_ROWS, WGMMA_M
from pallas_kernels.gpu.gemm.pipeline import GemmPipeline, WgmmaOperands
from pallas_kernels.gpu.kernel_types import Ref
from pallas_kernels.gpu.launch import get_warpgroup_index

Array = jax.Array
ROUND_COUNT = 3
_SIGN_ROUND, _COUNT_ROUND, _VALUE_ROUND = range(ROUND_COUNT)
_SIGN_FRACTION = 0.25  # carries the sign round's result through the count round's integer sums
MIN_TILE_WIDTH = 16  # a row of a rewritten buffer is divided among this many threads
_MAX_CHUNK_SIZE = 1024  # the elements in registers at once, beside the accumulators


class NanDetector(NamedTuple):
    """The shared memory through which a thread block agrees on whether it has computed a NaN."""

    checksums: Ref
    barrier: Ref

    def publish_checksum(self, checksum: Array) -> None:
        """Store the current consumer's ``checksum``, the row sums of all its accumulators."""
        self.checksums[get_warpgroup_index()] = checksum
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.barrier)

    def has_nan(self) -> Array:
        """Wait for the checksum of every consumer. Each warpgroup must call this once."""
        plgpu.barrier_wait(self.barrier)
        layout = plgpu.Layout.WGMMA.reduce(0)  # each warp has every element
        total = sum(
            plgpu.load(self.checksums.at[index], layout=layout, optimized=False).sum()
            for index in range(self.checksums.shape[0])
        )
        return jnp.logical_not(total == total)


def allocate_nan_detector(consumer_count: int) -> NanDetector:
    """Return the scratch type for a thread block with ``consumer_count`` consumer warpgroups."""
    checksums = plgpu.SMEM((consumer_count, WGMMA_M), jnp.float32)
    return NanDetector(checksums, plgpu.Barrier(num_arrivals=consumer_count))


def mark_real_zeros(rhs: Array) -> Array:
    """Return ``rhs`` with every zero as -0, to distinguish it from the +0 of an inserted zero."""
    return jnp.where(rhs == 0, jnp.array(-0.0, rhs.dtype), rhs)


def is_real_element(rhs: Array) -> Array:
    """Return where the float32 ``rhs``, whose real zeros are marked, is not an inserted zero."""
    return lax.bitcast_convert_type(rhs, jnp.int32) != 0


def rewrite_lhs(round_index: Index, lhs: Array) -> Array:
    """Return what round ``round_index`` multiplies in place of the float32 ``lhs``."""
    if_finite = jnp.where(round_index == _VALUE_ROUND, lhs, 0.0)
    if_nonfinite = jnp.where(round_index == _COUNT_ROUND, 1.0, _compute_sign(lhs))
    return jnp.where(jnp.abs(lhs) < jnp.inf, if_finite, if_nonfinite)


def rewrite_rhs(round_index: Index, rhs: Array, is_real: Array) -> Array:
    """Return what round ``round_index`` multiplies in place of the float32 ``rhs``.

    ``is_real`` is false at the inserted zeros.
    """
    indicator = jnp.where(is_real, 1.0, 0.0)
    replacement = jnp.where(round_index == _COUNT_ROUND, indicator, _compute_sign(rhs))
    return jnp.where(round_index == _VALUE_ROUND, rhs, replacement)


def rewrite_buffer(
    ref: Ref, tile_width: int, rewrite: Callable[..., Array], *other_refs: Ref
) -> None:
    """Replace each chunk of the matrix ``ref`` by ``rewrite(first row, chunk, *other chunks)``.

    The chunks are float32, and the other chunks come from ``other_refs``. All the matrices have
    swizzled tiles of ``tile_width`` columns.
    """
    row_count, column_count = ref.shape
    chunk_rows = SWIZZLE_ROWS
    while row_count % (2 * chunk_rows) == 0 and 2 * chunk_rows * column_count <= _MAX_CHUNK_SIZE:
        chunk_rows *= 2
    load = functools.partial(plgpu.load, layout=get_chunk_layout(tile_width), optimized=False)

    @pl.loop(0, row_count // chunk_rows)
    def _(index: Array) -> None:
        first_row = index * chunk_rows
        rows = pl.ds(first_row, chunk_rows)
        chunks = (load(each.at[rows]).astype(jnp.float32) for each in (ref, *other_refs))
        ref[rows] = rewrite(first_row, *chunks).astype(ref.dtype)


def get_chunk_layout(tile_width: int) -> Any:
    """Return a register layout for whole swizzled tiles of ``tile_width`` columns.

    The wgmma layout needs a multiple of 64 rows. JAX does not export the type of a layout.
    """
    tiles = (SWIZZLE_ROWS, tile_width), (2, tile_width), (tile_width // MIN_TILE_WIDTH,)
    return plgpu.Layout.TILED(
        plgpu.Tiling(tiles), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
    )


def accumulate_rounds(
    pipeline: GemmPipeline,
    get_operands: Callable[[Index], Sequence[WgmmaOperands]],
    shapes: Sequence[tuple[int, int]],
    *,
    step_count: Index,
    first_step: Index,
    consumer_group: Index = 0,
    rewrite_stage: Callable[[Index, Index], None] | None = None,
) -> list[Array]:
    """Consume ``step_count`` steps for each round, and return the corrected accumulators.

    The arguments are those of ``pipeline.accumulate_products``. Unless the producer rewrites the
    operands, ``rewrite_stage(round_index, stage)`` does.
    """

    def run_round(round_index: Array, accumulators: list[Array]) -> list[Array]:
        def run_step(step: Array, accumulators: list[Array]) -> list[Array]:
            stage = pipeline.get_stage(step)
            plgpu.barrier_wait(pipeline.get_full_barrier(step, consumer_group))
            if rewrite_stage:
                rewrite_stage(round_index, stage)
            accumulators = pipeline.add_stage_products(get_operands(stage), accumulators)
            pipeline.release_stage(step)
            return accumulators

        start = first_step + round_index * step_count
        accumulators = lax.fori_loop(start, start + step_count, run_step, accumulators)
        for index, finish in (_SIGN_ROUND, _finish_sign_round), (_COUNT_ROUND, _finish_count_round):
            finish_all = functools.partial(jax.tree.map, finish)
            accumulators = lax.cond(round_index == index, finish_all, list, accumulators)
        return accumulators

    zeros = [
        plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA) for shape in shapes
    ]
    return lax.fori_loop(jnp.int32(0), ROUND_COUNT, run_round, zeros)


def _finish_sign_round(signed_count: Array) -> Array:
    """Return the count round's initial value, which cancels a count of ``abs(signed_count)``."""
    sign = jnp.minimum(jnp.maximum(signed_count, -1.0), 1.0)
    return _SIGN_FRACTION * sign - jnp.abs(signed_count)


def _finish_count_round(remainder: Array) -> Array:
    """Return the sum of the non-finite products, or 0 if there are none.

    ``remainder`` is at least ``1 - _SIGN_FRACTION`` if a product is NaN or has the other sign.
    """
    nonfinite = jnp.where(remainder > 0.5, jnp.nan, remainder * jnp.inf)
    return jnp.where(remainder == 0, 0.0, nonfinite)


def _compute_sign(values: Array) -> Array:
    """Return ±1, or 0 for a zero or a NaN."""
    return jnp.where(values > 0, 1.0, jnp.where(values < 0, -1.0, 0.0))
