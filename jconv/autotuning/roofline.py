"""The roofline model: a device's peak arithmetic rate and memory bandwidth."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jconv.autotuning import random_problems
from jconv.autotuning.timing import Timer


class MinimumCost(NamedTuple):
    """The lower bounds that the roofline model needs."""

    flops: int  # of the direct method
    byte_count: int  # of reading each argument and writing each result once


class Roofline(NamedTuple):
    """Peak rates. The field names are JSON keys."""

    flops_per_second: float  # of a large matrix product
    bytes_per_second: float  # of an elementwise operation, reads plus writes

    def get_minimum_seconds(self, cost: MinimumCost) -> float:
        """Return the roofline bound on the time of a program with the given ``cost``."""
        return max(cost.flops / self.flops_per_second, cost.byte_count / self.bytes_per_second)


@functools.cache
def measure_roofline(timer: Timer, dtype: np.dtype, on_cpu: bool) -> Roofline:
    """Measure the peak rates that XLA reaches in ``dtype`` on the default device."""

    def measure_seconds(function: Callable[[jax.Array], jax.Array], array: jax.Array) -> float:
        jitted = jax.jit(function)
        jitted(array).block_until_ready()
        return timer.benchmark_interleaved([jitted], array)[0]

    # On a CPU a larger result is newly mapped on each call, which would time page faults. On an
    # accelerator, the arrays exceed the L2 cache but fit beside a parent that has preallocated.
    matrix_size, vector_bytes = (1024, 16 << 20) if on_cpu else (8192, 256 << 20)
    (matrix,) = random_problems.generate_arrays(
        [jax.ShapeDtypeStruct((matrix_size, matrix_size), dtype)]
    )
    matmul_seconds = measure_seconds(lambda array: array @ array, jnp.asarray(matrix))
    negate_seconds = measure_seconds(jnp.negative, jnp.ones(vector_bytes // dtype.itemsize, dtype))
    return Roofline(2 * matrix_size**3 / matmul_seconds, 2 * vector_bytes / negate_seconds)
