"""The batched matrix products that im2col and the FFT reduce each pass to."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jconv.core import dtypes
from jconv.core.problem import ConvKind

# p: spatial positions; c: input channels; k: output channels.
_EINSUM_SUBSCRIPTS = {
    "forward": "...pc,...ck->...pk",
    "input_grad": "...pk,...ck->...pc",
    "filter_grad": "...pc,...pk->...ck",
}


def run_batched_gemm(
    conv_kind: ConvKind, lhs: Array, rhs: Array, precision: lax.Precision
) -> Array:
    """Multiply ``lhs`` and ``rhs`` as the pass ``conv_kind`` of a 1×1 convolution does.

    Leading axes are batch axes. The result has the accumulator dtype.
    """
    if lhs.ndim == 3 and len(lhs) == 1:  # XLA would copy the operands to remove this axis
        return run_batched_gemm(conv_kind, lhs[0], rhs[0], precision)[None]
    return jnp.einsum(
        _EINSUM_SUBSCRIPTS[conv_kind],
        lhs,
        rhs,
        precision=precision,
        preferred_element_type=dtypes.get_accumulator_dtype(lhs.dtype),
    )
