"""A quantized layer on checked arrays in the canonical layout, by the scheme of their dtypes."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jconv.core import requantization
from jconv.core.activations import Activation
from jconv.core.operands import Operands
from jconv.primitive.calling import Call
from jconv.quantization import hybrid, int16, schemes, zero_point
from jconv.quantization.fused_pass import run_quantized_pass
from jconv.quantization.params import Quant


class LayerParams(NamedTuple):
    """The arrays of a layer beside its input and weights."""

    bias: Any  # floats, int32, or an int16.WordPair
    x_quant: Quant | None  # None for float input
    w_quant: Quant
    weight_sums: Array | None  # of prepared weights
    scaling: requantization.Scaling | None  # None for a float or an int32 result


@dataclasses.dataclass(frozen=True)
class QuantizedLayer:
    """The static choices of a layer. Calling it computes the layer.

    Attributes:
        rounding: The runtime, as for :func:`jconv.quantized_conv`.
    """

    rounding: str
    mode: schemes.RoundingMode
    has_symmetric_weights: bool
    activation: Activation | None

    def __call__(self, call: Call, operands: Operands[Array], params: LayerParams) -> Array:
        """The result for ``operands``, where ``call.problem`` is the pass of the int32 sums."""
        x, weights = operands.lhs, self._get_weights(operands, params)

        def compute_sums(x: Array, x_zero_point: Array) -> Array:
            problem = call.problem.replace_geometry(batch=x.shape[0])
            return run_quantized_pass(problem, call.implementation, x, x_zero_point, weights)

        if params.x_quant is None:
            y = hybrid.run_hybrid_layer(compute_sums, x, params.w_quant.scale, self.rounding)
            if params.bias is not None:
                y += lax.broadcast_to_rank(params.bias.astype(y.dtype), y.ndim)
            return self.activation(y) if self.activation else y
        x_zero_point = params.x_quant.zero_point
        if params.scaling is None:
            return compute_sums(x, x_zero_point)

        mode = schemes.get_requantization_mode(self.mode)
        if x.dtype == jnp.int16:
            # Without the barrier, XLA would compute these again for each output.
            rows = lax.optimization_barrier(tuple(params.scaling))
            output_range, scale = requantization.split_scaling(mode, rows)
            return int16.run_int16_layer(
                compute_sums, x, x_zero_point, params.bias, output_range, scale
            )
        problem = dataclasses.replace(
            call.problem, out_dtype=call.returned_dtype, requantization_mode=mode
        )
        return run_quantized_pass(
            problem, call.implementation, x, x_zero_point, weights, params.bias, params.scaling
        )

    def _get_weights(
        self, operands: Operands[Array], params: LayerParams
    ) -> zero_point.QuantizedWeights:
        w, sums = operands.rhs, params.weight_sums
        return zero_point.QuantizedWeights(
            w,
            zero_point.compute_weight_sums(w) if sums is None else sums,
            None if self.has_symmetric_weights else params.w_quant.zero_point,
            operands.transformed_weights,
        )
