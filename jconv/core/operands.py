"""The named operands and outputs of a pass.

Both are pytrees whose absent fields are None or empty, so ``jax.tree.leaves`` gives the flat list
that a primitive takes. The type parameter is usually an array, but may be anything that each array
has one of, such as its abstract value or its ``vmap`` axis.
"""

from __future__ import annotations

from typing import NamedTuple


class Operands[T](NamedTuple):
    """The inputs of a pass.

    Attributes:
        lhs: ``x``, or ``dy`` for an input gradient.
        rhs: The weights, or ``dy`` for a filter gradient.
        bias: One value for each channel of the result.
        residual: Added to the result before the activation.
        activation_residual: The value from which the activation's derivative is computed.
        first_valid_tap: For each position of ``y`` in a segmented pass, the first tap that reads
            the same segment.
        requantization_params: The vectors of :func:`requantization.make_requantization_params`.
        transformed_weights: What ``prepare`` has precomputed from ``rhs``.
    """

    lhs: T
    rhs: T
    bias: T | None = None
    residual: T | None = None
    activation_residual: T | None = None
    first_valid_tap: T | None = None
    requantization_params: tuple[T, ...] = ()
    transformed_weights: tuple[T, ...] = ()

    def strip_epilogue(self) -> Operands[T]:
        """The operands of the product alone, as for :meth:`Problem.strip_epilogue`."""
        return Operands(self.lhs, self.rhs, first_valid_tap=self.first_valid_tap)


class Outputs[T](NamedTuple):
    """The results of a pass.

    Attributes:
        result: ``y``, ``dx`` or ``dw``.
        preactivation: The activation's argument.
        bias_grad: From a filter gradient, ``preactivation_grad`` summed over its positions.
        preactivation_grad: From a filter gradient, ``dy`` times the activation's derivative.
    """

    result: T
    preactivation: T | None = None
    bias_grad: T | None = None
    preactivation_grad: T | None = None
