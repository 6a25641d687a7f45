"""Taylor-mode derivatives of a pass, for ``jax.experimental.jet``."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
from jax import Array
from jax.experimental import jet

from jconv.core import epilogue
from jconv.core.problem import Problem
from jconv.primitive.composite import propagate_series
from jconv.primitive.definition import bind_pass, conv_p


def _propagate_pass_series(
    primals: Sequence[Array],
    series: Sequence[Sequence[Array]],
    *,
    problem: Problem,
    implementation: str | None,
) -> tuple[list[Array], list[list[Array]]]:
    """The product is bilinear, so its series is the Cauchy product of its operands' series."""
    operands, operand_series = (
        problem.unflatten_operands(primals),
        problem.unflatten_operands(series),
    )
    lhs_terms, rhs_terms = [operands.lhs, *operand_series.lhs], [operands.rhs, *operand_series.rhs]
    product_problem = dataclasses.replace(
        problem.strip_epilogue(), out_dtype=problem.accumulator_dtype
    )

    def multiply_terms(lhs: Array, rhs: Array) -> Array:
        factors = operands.strip_epilogue()._replace(lhs=lhs, rhs=rhs)
        return bind_pass(product_problem, factors, implementation).result

    def apply_epilogue(product: Array, *arrays: Array) -> list[Array]:
        outputs = epilogue.apply_epilogue(problem, product, problem.unflatten_operands(arrays))
        return jax.tree.leaves(outputs)

    product, *product_series = (
        sum(
            multiply_terms(lhs_terms[index], rhs_terms[order - index]) for index in range(order + 1)
        )
        for order in range(len(lhs_terms))
    )
    return propagate_series(apply_epilogue, [product, *primals], [product_series, *series])


jet.jet_rules[conv_p] = _propagate_pass_series  # type: ignore[assignment]
