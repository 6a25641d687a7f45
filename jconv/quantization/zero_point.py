"""The sums of ``(x - x_zero_point) * (w - w_zero_point)``, as one pass on narrow integers.

Padding stands for the zero point of ``x``, so it is materialized. A depthwise layer needs no matrix
unit, and may subtract its zero points first, in int16.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv.algorithms.cpu import int8
from jconv.core import arguments, target
from jconv.core.geometry import Geometry
from jconv.core.operands import Operands
from jconv.core.problem import Problem
from jconv.core.requantization import Scaling
from jconv.primitive import bind_pass

_MAX_VECTOR_UNIT_TAPS = 49  # an accelerator gives larger depthwise filters to its matrix unit


class QuantizedWeights(NamedTuple):
    """Weights in int8 or uint8, in the canonical layout."""

    values: Array
    sums: Array  # for each output channel, from compute_weight_sums
    zero_point: Array | None  # None for int8 weights whose zero point is known to be 0
    packed: tuple[Array, ...] = ()  # what `prepare` has packed for the int8 CPU kernel


def _convert_to_signed(values: Array, zero_point: Any) -> tuple[Array, Array]:
    """uint8 ``values`` and their ``zero_point`` as int8 ones that stand for the same numbers."""
    if values.dtype != jnp.uint8:
        return values, zero_point
    return lax.bitcast_convert_type(values ^ np.uint8(128), jnp.int8), zero_point - 128


def compute_weight_sums(w: Array) -> Array:
    """The sum for each output channel of 8-bit ``w``, less 128 for each uint8 weight."""
    matrix = lax.collapse(_convert_to_signed(w, 0)[0], 0, -1)
    # XLA is slow to sum leading axes, and to multiply by a single row.
    ones = lax.optimization_barrier(jnp.ones((2, len(matrix)), jnp.int8))
    return lax.optimization_barrier(jnp.dot(ones, matrix, preferred_element_type=jnp.int32))[0]


def get_max_term_count(has_symmetric_weights: bool) -> int:
    """How many products an int32 sum can hold."""
    return (2**31 - 1) // (255 * (128 if has_symmetric_weights else 255))


@jax.numpy_rank_promotion("allow")
def run_int8_pass(
    problem: Problem,
    implementation: str | None,
    x: Array,
    x_zero_point: Array,
    weights: QuantizedWeights,
    requantization_bias: Array | None,
    scaling: Scaling | None,
) -> Array:
    """The int32 sums for the 8-bit input ``x``; or if ``problem`` requantizes, the result."""
    geometry = problem.geometry
    params: tuple[Array, ...] = ()
    if requantization_bias is not None and scaling is not None:
        # Without the barrier, XLA would compute these again for each output.
        rows = lax.optimization_barrier(tuple(scaling))
        params = tuple(jnp.broadcast_arrays(requantization_bias, *rows))
    x, x_zero_point = _convert_to_signed(x, x_zero_point)
    w, w_zero_point = _convert_to_signed(weights.values, weights.zero_point)
    weights = QuantizedWeights(w, weights.sums, w_zero_point)
    if _should_subtract_first(geometry, weights, implementation):
        lhs = x.astype(jnp.int16) - jnp.int16(x_zero_point)
        rhs = weights.values.astype(jnp.int16) - jnp.int16(
            0 if w_zero_point is None else w_zero_point
        )
        problem = dataclasses.replace(problem, dtype=np.dtype(np.int16))
        operands = Operands(lhs, rhs, requantization_params=params)
        return bind_pass(problem, operands, implementation).result

    pad_config = [(0, 0, 0), *((*pair, 0) for pair in geometry.pads), (0, 0, 0)]
    x = lax.pad(x, x_zero_point.astype(jnp.int8), pad_config)
    problem = problem.replace_geometry(input_size=x.shape[1:-1], pads=((0, 0),) * geometry.rank)
    # Each of the two corrections may wrap around, as long as the true sum does not.
    bias, residual = -x_zero_point * weights.sums, None
    if weights.zero_point is not None:
        window_sums = _sum_windows(problem.geometry, x.astype(jnp.int32) - x_zero_point)
        residual = -weights.zero_point * window_sums
    problem = dataclasses.replace(problem, has_bias=True, has_residual=residual is not None)
    operands = Operands(x, weights.values, bias, residual, requantization_params=params)
    return bind_pass(problem, operands, implementation).result


def _should_subtract_first(
    geometry: Geometry, weights: QuantizedWeights, implementation: str | None
) -> bool:
    """Whether subtracting the zero points in int16 is faster. Both forms are exact anywhere."""
    if geometry.group_in_channels != 1 or implementation == int8.INT8.name:
        return False
    is_on_cpu = implementation is None and target.guess_platform() == "cpu"
    is_small = geometry.tap_count <= _MAX_VECTOR_UNIT_TAPS and geometry.group_out_channels == 1
    is_mostly_padding = arguments.is_provably_true(
        operator.gt, math.prod(geometry.padded_size), 4 * math.prod(geometry.input_size)
    )
    return (is_on_cpu or is_small) and (weights.zero_point is not None or is_mostly_padding)


def _sum_windows(geometry: Geometry, x: Array) -> Array:
    """For each output, the sum of the values of ``x`` that it reads."""
    grouped = x.reshape(*x.shape[:-1], geometry.groups, geometry.group_in_channels)
    size, stride, dilation = (
        (1, *each, 1) for each in (geometry.kernel_size, geometry.stride, geometry.dilation)
    )
    sums = lax.reduce_window(
        grouped.sum(-1, jnp.int32), np.int32(0), lax.add, size, stride, "VALID", None, dilation
    )
    repeated = jnp.broadcast_to(sums[..., None], (*sums.shape, geometry.group_out_channels))
    return lax.collapse(repeated, -2)
