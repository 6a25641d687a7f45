"""Loops over equally sized blocks of an axis."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_kernels.common.index_math import cdiv


def choose_block_length(length: int, max_block_length: int) -> int:
    """Return a block length up to ``max_block_length`` that covers ``length`` with little waste."""
    max_block_length = max(max_block_length, 1)
    if length <= max_block_length:
        return length

    def estimate_cost(block_length: int) -> float:
        return cdiv(length, block_length) * (block_length + max_block_length / 8)

    search_step = 1 + max_block_length // 16384
    return min(range(max_block_length, max_block_length // 3, -search_step), key=estimate_cost)


def count_blocks(length: int, block_length: int, step: int) -> int:
    """Return how many blocks of ``block_length``, starting ``step`` apart, cover ``length``."""
    return 1 + cdiv(length - block_length, step)


def loop_over_blocks[T](
    length: int, block_length: int, step: int, body: Callable[[Array, Array, T], T], carry: T
) -> T:
    """Update ``carry`` by ``body(start, overlap, carry)`` for each block of an axis of ``length``.

    Blocks have ``block_length`` and start ``step`` apart. So that only one body is compiled, the
    last block starts early, by ``overlap``.
    """

    def run_block(index: Array | np.int32, carry: T) -> T:
        start = jnp.minimum(index * step, length - block_length)
        return body(start, jnp.asarray(index * step) - start, carry)

    block_count = count_blocks(length, block_length, step)
    if block_count == 1:
        return run_block(np.int32(0), carry)
    return lax.fori_loop(
        np.int32(0),
        np.int32(block_count),
        lambda index, carry: run_block(_force_parallel_loop(index), carry),
        carry,
    )


def _force_parallel_loop(index: Array) -> Array:
    """Return ``index``, computed on a CPU by a sort.

    jax 0.12 runs a CPU loop on one thread unless its body contains a runtime call such as a sort.
    """
    return lax.platform_dependent(
        index, cpu=lambda i: lax.sort(jnp.stack([i + 1, i]))[0], default=lambda i: i
    )


def slice_block(array: Array, start: ArrayLike, length: int, axis: int) -> Array:
    """Return ``length`` indices of ``array`` along ``axis``, from the non-negative ``start``."""
    return lax.dynamic_slice_in_dim(array, start, length, axis, allow_negative_indices=False)


def update_block(array: Array, block: Array, start: ArrayLike, axis: int) -> Array:
    """Write ``block`` into ``array`` along ``axis``, at the non-negative ``start``."""
    return lax.dynamic_update_slice_in_dim(array, block, start, axis, allow_negative_indices=False)
