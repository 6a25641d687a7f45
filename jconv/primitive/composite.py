"""Primitives that stand for a function of other primitives, and take their rules from it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jconv.core import dtypes, jax_internals
from jconv.primitive import sharding

type Decomposition = Callable[..., list[jax.Array]]  # (*operands, **params) -> results


def define_composite(name: str, decompose: Decomposition) -> Primitive:
    """A primitive that every transformation replaces with ``decompose``, unless given a rule."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(decompose)
    primitive.def_effectful_abstract_eval(functools.partial(_evaluate_abstractly, decompose))
    ad.primitive_jvps[primitive] = functools.partial(_differentiate, decompose)
    ad.primitive_transposes[primitive] = functools.partial(transpose_decomposition, decompose)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, decompose)
    mlir.register_lowering(primitive, functools.partial(lower_decomposition, decompose))
    jet.jet_rules[primitive] = functools.partial(propagate_series, decompose)
    jax_internals.register_nan_check(primitive)
    return primitive


def _evaluate_abstractly(
    decompose: Decomposition, *avals: ShapedArray, **params: Any
) -> tuple[list[Any], frozenset[Any]]:
    function = sharding.use_mesh(functools.partial(decompose, **params), sharding.get_mesh(avals))
    jaxpr = jax.make_jaxpr(function)(*avals)
    return jaxpr.out_avals, frozenset(jaxpr.effects)


def bind_constants(
    decompose: Decomposition, operands: Sequence[Any], params: dict[str, Any]
) -> Callable[[dict[int, jax.Array]], list[jax.Array]]:
    """``decompose`` as a function of some of ``operands``, by index."""

    def call(variables: dict[int, jax.Array]) -> list[jax.Array]:
        return decompose(*(variables.get(i, value) for i, value in enumerate(operands)), **params)

    return call


def _differentiate(
    decompose: Decomposition, primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[list[jax.Array], list[jax.Array]]:
    nonzero = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    function = bind_constants(decompose, primals, params)
    return jax.jvp(function, ({i: primals[i] for i in nonzero},), (nonzero,))


def transpose_decomposition(
    decompose: Decomposition, cotangents: Sequence[Any], *operands: Any, **params: Any
) -> list[jax.Array | None]:
    linear = {i: value.aval for i, value in enumerate(operands) if ad.is_undefined_primal(value)}
    transposed = jax.linear_transpose(bind_constants(decompose, operands, params), linear)
    (gradients,) = transposed([ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    return [gradients.get(i) for i in range(len(operands))]


def propagate_series(
    decompose: Decomposition, primals: Sequence[Any], series: Sequence[Sequence[Any]], **params: Any
) -> tuple[list[jax.Array], list[list[jax.Array]]]:
    """The results of ``decompose`` and their Taylor coefficients, as a rule of ``jet`` returns."""
    inexact = [i for i, primal in enumerate(primals) if dtypes.is_inexact(jnp.result_type(primal))]
    function = bind_constants(decompose, primals, params)
    return jet.jet(
        lambda *values: function(dict(zip(inexact, values))),
        [primals[i] for i in inexact],
        [series[i] for i in inexact],
        factorial_scaled=False,
    )


def _batch(
    decompose: Decomposition,
    axis_data: Any,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    **params: Any,
) -> tuple[list[jax.Array], list[int | None]]:
    function = functools.partial(decompose, **params)
    if all(axis is None for axis in axes):
        results = function(*operands)
        return results, [None] * len(results)
    results = jax.vmap(function, tuple(axes))(*operands)
    return results, [0] * len(results)


def lower_decomposition(decompose: Decomposition, ctx: Any, *operands: Any, **params: Any) -> Any:
    mesh = sharding.get_mesh(ctx.avals_in)
    function = sharding.use_mesh(functools.partial(decompose, **params), mesh)
    return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)
