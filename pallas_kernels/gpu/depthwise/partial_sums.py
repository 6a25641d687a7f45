"""The weight and bias gradients of each thread block, which XLA adds in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.depthwise.config import DepthwisePlan
from pallas_kernels.gpu.depthwise.thread_block import get_vector_layout
from pallas_kernels.gpu.kernel_types import Ref
from pallas_kernels.gpu.launch import get_block_index

Array = jax.Array


def get_output_type(plan: DepthwisePlan) -> jax.ShapeDtypeStruct:
    """Return ``[thread blocks, rows, *vector]``. The rows are the taps, then the bias."""
    shape = math.prod(plan.grid_shape), plan.problem.tap_count + 1, *plan.vector_shape
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def make_accumulators(plan: DepthwisePlan) -> list[Array]:
    """Return a vector of zeros for each tap of ``plan``, and one for the bias."""
    zero = plgpu.layout_cast(jnp.zeros(plan.vector_shape, jnp.float32), get_vector_layout(plan))
    return [zero] * (plan.problem.tap_count + 1)


def store_accumulators(accumulators: Sequence[Array], partial_sums_ref: Ref) -> None:
    """Write the current thread block's ``accumulators`` to ``partial_sums_ref``."""
    for row, accumulator in enumerate(accumulators):
        partial_sums_ref[get_block_index(), row] = accumulator


def reduce_partial_sums(partial_sums: Array, plan: DepthwisePlan) -> tuple[Array, Array]:
    """Return the weight gradient, as ``[taps, channels]``, and the bias gradient."""
    # Sum over the thread blocks of each channel tile, and over the batch elements of a vector.
    rows = partial_sums.reshape(-1, plan.grid_shape[-1], *partial_sums.shape[1:]).sum((0, 3))
    rows = rows.swapaxes(0, 1).reshape(rows.shape[1], -1)[:, : plan.problem.channel_count]
    return rows[:-1], rows[-1]
