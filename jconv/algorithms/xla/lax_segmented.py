"""The baseline for a segmented pass, which no convolution of lax's can express.

It gathers the window of every output, and shares no code with the algorithms that are validated
against it.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jconv.core.operands import Operands
from jconv.core.problem import Problem


def convolve_segments(problem: Problem, operands: Operands[Array]) -> Array:
    """The product of lhs and rhs for the 1-D depthwise ``problem``, without its masked taps."""
    geometry, dtype = problem.geometry, problem.accumulator_dtype
    (tap_count,), (dilation,), ((pad, _),) = geometry.kernel_size, geometry.dilation, geometry.pads
    window_shape = (*geometry.output_size, tap_count)
    taps = lax.broadcasted_iota(jnp.int32, window_shape, 1)
    positions = lax.broadcasted_iota(jnp.int32, window_shape, 0) + taps * dilation - pad
    assert operands.first_valid_tap is not None
    is_valid = operands.first_valid_tap <= taps[None]

    def expand_tensor(tensor: str, values: Array) -> Array:
        """``values`` on the axes [batch, output, tap, group, output channel of the group]."""
        values = values.astype(dtype)
        if tensor == "x":
            windows = values.at[:, positions].get(
                mode="fill", fill_value=0, wrap_negative_indices=False
            )
            return windows[..., None]
        values = values.reshape(*values.shape[:-1], geometry.groups, geometry.group_out_channels)
        return values[:, :, None] if tensor == "y" else values[None, None, :, 0]

    tensors = problem.operand_tensors
    terms = expand_tensor(tensors.lhs, operands.lhs) * expand_tensor(tensors.rhs, operands.rhs)
    terms = jnp.where(is_valid[..., None, None], terms, 0)
    if problem.conv_kind == "input_grad":
        dx = jnp.zeros(geometry.get_shape("x"), dtype)
        return dx.at[:, positions].add(
            terms.sum(-1, dtype), mode="drop", wrap_negative_indices=False
        )
    summed_axes = (2,) if problem.conv_kind == "forward" else (0, 1)
    return terms.sum(summed_axes, dtype).reshape(problem.get_shape(problem.result_tensor))
