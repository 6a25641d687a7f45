"""The multiplication by an activation's derivative, which is fused into the filter gradient."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jconv
from tests.support.helpers import (
    assert_trees_close,
    make_covering_cases,
    make_normal_arrays,
    run_lax_conv,
)

ARGS = make_normal_arrays((2, 5, 3), (3, 3, 4), (4,), (2, 5, 4))


def run_jconv_layer(activation, x, w, bias, residual):
    return jconv.conv(x, w, bias, residual=residual, activation=activation)


def run_lax_layer(activation, x, w, bias, residual):
    return getattr(jax.nn, activation)(run_lax_conv(x, w) + bias[None, None] + residual)


def compute_gradients(layer, *args):
    y, vjp = jax.vjp(layer, *args)
    return vjp(jnp.cos(y))


@pytest.mark.parametrize(
    ("used_indices", "expected"),
    [
        ((0, 1, 2, 3), [["relu grad", "bias grad", "preactivation grad"], []]),
        ((1, 2), [["relu grad", "bias grad"]]),
        ((1, 3), [["relu grad", "preactivation grad"]]),
        ((1,), [["relu grad"]]),
        ((0, 2), [[]]),
        ((2,), []),
        ((3,), []),
    ],
)
def test_unused_gradients_are_not_fused(used_indices, expected):
    def select_gradients(layer, *args):
        gradients = compute_gradients(functools.partial(layer, "relu"), *args)
        return [gradients[index] for index in used_indices]

    function = functools.partial(select_gradients, run_jconv_layer)
    _, *backward_passes = jconv.explain(function, *ARGS)
    assert [selected.problem.fused_op_names for selected in backward_passes] == expected
    assert_trees_close(jax.jit(function)(*ARGS), select_gradients(run_lax_layer, *ARGS))


def transpose_vjp(layer, *args):
    y, vjp = jax.vjp(layer, *args)
    return jax.linear_transpose(vjp, y)(args)


def differentiate_jvp(layer, *args):
    return jax.grad(lambda *args: jnp.sin(jax.jvp(layer, args, args)[1]).sum(), range(4))(*args)


def differentiate_vjp(layer, *args):
    return jax.grad(
        lambda *args: sum((gradient**2).sum() for gradient in compute_gradients(layer, *args)),
        range(4),
    )(*args)


def compute_per_example_gradients(layer, x, w, bias, residual):
    mapped = jax.vmap(functools.partial(compute_gradients, layer), (0, None, None, 0))
    return mapped(x[:, None], w, bias, residual[:, None])


TRANSFORMATIONS = [
    transpose_vjp,
    differentiate_jvp,
    differentiate_vjp,
    compute_per_example_gradients,
    lambda layer, *args: jax.jacfwd(layer, (0, 1))(*args),
    lambda layer, *args: compute_gradients(jax.checkpoint(layer), *args),
    lambda layer, x, w, bias, residual: compute_gradients(layer, x[:0], w, bias, residual[:0]),
]


@pytest.mark.parametrize(
    ("transform", "activation"),
    make_covering_cases(TRANSFORMATIONS, ["tanh", "silu", "gelu", "hard_swish", "hard_tanh"]),
)
def test_transformation_matches_lax(transform, activation):
    actual, expected = (
        jax.jit(functools.partial(transform, functools.partial(layer, activation)))(*ARGS)
        for layer in (run_jconv_layer, run_lax_layer)
    )
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("activation", ["silu", "gelu", "hard_swish"])
def test_derivative_is_finite_at_extreme_inputs(activation):
    z = jnp.array([-1e30, -50, 50, 1e30])
    derivatives = jconv.Activation(activation).multiply_by_derivative(z, jnp.ones(4))
    assert derivatives.round(6).tolist() == [0, 0, 1, 1]
