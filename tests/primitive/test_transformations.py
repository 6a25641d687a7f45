"""Each of JAX's transformations gives the same result for jconv as for lax."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jconv
from jconv.core import activations
from jconv.primitive import transpose
from tests.support import reference
from tests.support.helpers import (
    assert_trees_close,
    list_passes,
    make_covering_cases,
    make_normal_arrays,
    run_lax_conv,
)

X, W, BIAS = ARGS = tuple(make_normal_arrays((4, 5, 6, 2), (3, 3, 2, 2), (2,)))


def run_jconv_layer(x, w, bias, **options):
    return jconv.conv(x, w, bias, activation="tanh", **options)


def run_lax_layer(x, w, bias, groups=1):
    return jnp.tanh(run_lax_conv(x, w, groups=groups) + bias[None, None, None])


def make_loss(fn):
    return lambda *args: jnp.sum(jnp.sin(fn(*args)))


def make_value_and_grad(fn):
    return lambda *args: jax.value_and_grad(make_loss(fn), range(len(args)))(*args)


def make_second_order_grad(fn):
    def sum_gradients(*args):
        _, gradients = make_value_and_grad(fn)(*args)
        return sum(jnp.sin(gradient / 9).sum() for gradient in gradients)

    return jax.grad(sum_gradients, (0, 1, 2))


def make_scan(fn):
    def apply_twice(x, w, bias):
        y, _ = jax.lax.scan(lambda carry, _: (fn(carry, w, bias), None), x, length=2)
        return y

    return apply_twice


TRANSFORMATIONS = {
    "grad": make_value_and_grad,
    "grad of grad": make_second_order_grad,
    "jvp": lambda fn: lambda *args: jax.jvp(fn, args, args),
    "jacfwd": lambda fn: jax.jacfwd(fn, (1, 2)),
    "jacrev": lambda fn: jax.jacrev(lambda *args: fn(*args)[0, 0], (0, 1, 2)),
    "hessian": lambda fn: (
        lambda x, w, bias: jax.hessian(make_loss(fn), (0, 1, 2))(x[:1, :2, :2], w, bias)
    ),
    "linearize": lambda fn: lambda *args: jax.linearize(fn, *args)[1](*args),
    "transpose": lambda fn: (
        lambda *args: jax.linear_transpose(jax.linearize(fn, *args)[1], *args)(fn(*args))
    ),
    "per-example": lambda fn: (
        lambda x, *args: jax.vmap(make_value_and_grad(fn), (0, None, None))(x[:, None], *args)
    ),
    "remat": lambda fn: make_value_and_grad(jax.checkpoint(fn)),
    "scan": lambda fn: make_value_and_grad(make_scan(fn)),
    "cond": lambda fn: make_value_and_grad(
        lambda x, *args: jax.lax.cond(x[0, 0, 0, 0] > 0, fn, lambda *_: x, x, *args)
    ),
}


@pytest.mark.parametrize(("name", "groups"), make_covering_cases(TRANSFORMATIONS, [1, 2]))
def test_transformation_matches_lax(name, groups):
    args = (X, W[:, :, : 2 // groups] / 3, BIAS)
    actual, expected = (
        jax.jit(TRANSFORMATIONS[name](functools.partial(fn, groups=groups)))(*args)
        for fn in (run_jconv_layer, run_lax_layer)
    )
    assert_trees_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "implementation"),
    make_covering_cases(["grad of grad", "per-example"], ["lax", "winograd", "matmul"]),
)
def test_implementation_applies_to_every_derived_pass(name, implementation):
    transformed = TRANSFORMATIONS[name](
        functools.partial(run_jconv_layer, implementation=implementation)
    )
    args = (X, W / 3, BIAS)
    assert {algorithm for _, algorithm in list_passes(transformed, *args)} == {implementation}
    assert_trees_close(
        jax.jit(transformed)(*args), jax.jit(TRANSFORMATIONS[name](run_lax_layer))(*args)
    )


def test_eager_gradients_match_lax():
    expected = jax.jit(make_value_and_grad(run_lax_layer))(*ARGS)
    assert_trees_close(make_value_and_grad(run_jconv_layer)(*ARGS), expected)
    with jax.disable_jit():
        assert_trees_close(make_value_and_grad(run_jconv_layer)(*ARGS), expected)


def make_pass_functions(conv_kind, groups):
    """The pass ``conv_kind`` in jconv, the same pass in lax, and the shapes of its operands."""
    x_shape, w_shape, y_shape = (2, 5, 4), (2, 4 // groups, 4), (2, 3, 4)
    options = {"stride": 2, "groups": groups}
    forward = functools.partial(run_lax_conv, **options)

    def apply_transpose(fn, shape, dy):
        return jax.linear_transpose(fn, jax.ShapeDtypeStruct(shape, dy.dtype))(dy)[0]

    return {
        "forward": (
            lambda x, w, bias, residual: jconv.conv(
                x, w, bias, residual=residual, activation="relu", **options
            ),
            lambda x, w, bias, residual: jax.nn.relu(forward(x, w) + bias[None, None] + residual),
            (x_shape, w_shape, (4,), y_shape),
        ),
        "input_grad": (
            lambda dy, w, bias: jconv.conv_transpose(dy, w, bias, output_shape=5, **options),
            lambda dy, w, bias: (
                apply_transpose(lambda x: forward(x, w), x_shape, dy) + bias[None, None]
            ),
            (y_shape, w_shape, (4,)),
        ),
        "filter_grad": (
            lambda x, dy: jconv.conv_filter_grad(x, dy, w_shape, **options),
            lambda x, dy: apply_transpose(lambda w: forward(x, w), w_shape, dy),
            (x_shape, y_shape),
        ),
    }[conv_kind]


@pytest.mark.parametrize(
    ("conv_kind", "groups"),
    make_covering_cases(["forward", "input_grad", "filter_grad"], [2, 4, 1]),
)
def test_vmap_over_any_operands(conv_kind, groups):
    *functions, shapes = make_pass_functions(conv_kind, groups)
    unmapped_args = make_normal_arrays(*shapes)
    mapped_args = make_normal_arrays(*[(shape[0], 3, *shape[1:]) for shape in shapes])

    def map_each_operand_subset(fn):
        results = []
        for axes in list(itertools.product([None, 1], repeat=len(shapes)))[1:]:
            args = [
                unmapped if axis is None else mapped
                for axis, unmapped, mapped in zip(axes, unmapped_args, mapped_args)
            ]
            results.append(jax.vmap(fn, axes)(*args))
        return results, jax.vmap(make_value_and_grad(fn), 1)(*mapped_args)

    assert_trees_close(
        *(jax.jit(map_each_operand_subset, static_argnums=0)(fn) for fn in functions)
    )


def test_vmap_over_an_empty_axis():
    y = jax.vmap(run_jconv_layer, (None, 0, None))(X, np.zeros((0, *W.shape)), BIAS)
    assert y.shape == (0, *X.shape)


@pytest.mark.parametrize("conv_kind", ["input_grad", "filter_grad"])
def test_gradient_functions_are_differentiable(conv_kind):
    *functions, shapes = make_pass_functions(conv_kind, groups=2)

    def compute_derivatives(fn, *args):
        return make_value_and_grad(fn)(*args), jax.jvp(fn, args, args)

    args = make_normal_arrays(*shapes)
    assert_trees_close(
        *(jax.jit(compute_derivatives, static_argnums=0)(fn, *args) for fn in functions)
    )


@pytest.mark.parametrize("name", activations.NAMES)
def test_activation_values_and_derivatives_match_reference(name):
    z = np.linspace(-7.3, 7.3, 40, dtype=np.float32).reshape(1, -1, 1)
    identity_kernel = np.ones((1, 1, 1), np.float32)
    y, vjp = jax.vjp(jax.jit(lambda z: jconv.conv(z, identity_kernel, activation=name)), z)
    activate, z = reference.ACTIVATIONS[name], z.astype(np.float64)
    central_difference = (activate(z + 1e-6) - activate(z - 1e-6)) / 2e-6
    reference.assert_close(y, activate(z))
    reference.assert_close(vjp(jnp.ones_like(y))[0], central_difference)


@pytest.mark.parametrize(
    ("name", "breakpoints"), [("relu", [0]), ("relu6", [0, 6]), ("relu1", [-1, 1])]
)
def test_gradient_is_zero_at_a_breakpoint(name, breakpoints):
    z, identity_kernel = np.float32(breakpoints).reshape(-1, 1), np.ones((1, 1, 1), np.float32)
    assert not jax.grad(lambda z: jconv.conv(z, identity_kernel, activation=name).sum())(z).any()


@pytest.mark.parametrize("alpha", [0.2, 0.0, -0.5])
def test_leaky_relu_gradient_with_any_alpha(alpha):
    activation = jconv.Activation("leaky_relu", alpha=alpha)
    jconv_grad = make_value_and_grad(lambda x, w: jconv.conv(x, w, activation=activation))
    lax_grad = make_value_and_grad(lambda x, w: jax.nn.leaky_relu(run_lax_conv(x, w), alpha))
    assert_trees_close(jax.jit(jconv_grad)(X, W), jax.jit(lax_grad)(X, W))


def test_vjp_saves_the_output_instead_of_the_preactivation():
    y, vjp = jax.vjp(lambda w: run_jconv_layer(X, w, BIAS), W)
    z = run_lax_conv(X, W) + BIAS[None, None, None]
    residuals = [leaf for leaf in jax.tree.leaves(vjp) if np.shape(leaf) == y.shape]
    assert residuals
    assert not any(np.allclose(leaf, z, atol=1e-3) for leaf in residuals)


def test_gradients_come_from_the_custom_vjp(monkeypatch):
    def compute_doubled_gradients(*args):
        return jax.tree.map(lambda gradient: 2 * gradient, transpose._linearized_layer_bwd(*args))

    # No other test has these shapes, so jit has no cached trace with the unpatched rule.
    args = make_normal_arrays((1, 3, 7), (2, 7, 5), (5,))
    lax_grad = make_value_and_grad(lambda x, w, bias: run_lax_conv(x, w) + bias[None, None])
    _, expected = jax.jit(lax_grad)(*args)
    monkeypatch.setattr(transpose.linearized_layer, "bwd", compute_doubled_gradients)
    assert_trees_close(
        make_value_and_grad(jconv.conv)(*args)[1],
        jax.tree.map(lambda gradient: 2 * gradient, expected),
    )


@pytest.mark.parametrize(
    ("argnums", "conv_kinds"), [([0], ["input_grad"]), ([1], ["filter_grad"]), ([2], [])]
)
def test_unused_gradient_is_not_computed(argnums, conv_kinds):
    def select_from_all_gradients(*args):
        gradients = make_value_and_grad(run_jconv_layer)(*args)[1]
        return [gradients[index] for index in argnums]

    compute_selected_gradients = jax.grad(make_loss(run_jconv_layer), argnums)
    for fn in (compute_selected_gradients, select_from_all_gradients):
        assert [conv_kind for conv_kind, _ in list_passes(fn, *ARGS)] == ["forward", *conv_kinds]
    assert_trees_close(
        jax.jit(select_from_all_gradients)(*ARGS),
        list(jax.jit(jax.grad(make_loss(run_lax_layer), argnums))(*ARGS)),
    )


@pytest.mark.parametrize(
    ("policy", "forward_pass_count"),
    [(None, 2), (jconv.convs_saveable, 1), (jconv.dots_saveable, 1)],
)
def test_remat_policy_determines_forward_pass_count(policy, forward_pass_count):
    fn = jax.checkpoint(
        make_loss(functools.partial(run_jconv_layer, implementation="lax")), policy=policy
    )
    text = jax.jit(jax.value_and_grad(fn, 1)).lower(*ARGS).as_text()
    assert text.count("stablehlo.convolution") == forward_pass_count + 1


@pytest.mark.parametrize(
    ("shape", "groups"),
    make_covering_cases(["4, 5, 6, 2", "n, 5, 6, 2", "n, h + 2, 2 * w, 2"], [1, 2]),
)
def test_export_for_several_platforms(shape, groups):
    args = (X, W[:, :, : 2 // groups], BIAS)
    spec = jax.ShapeDtypeStruct(export.symbolic_shape(shape), X.dtype)
    fn = jax.jit(make_value_and_grad(functools.partial(run_jconv_layer, groups=groups)))
    exported = export.export(fn, platforms=("cpu", "cuda", "tpu"))(spec, *args[1:])
    assert_trees_close(
        exported.call(*args),
        jax.jit(make_value_and_grad(functools.partial(run_lax_layer, groups=groups)))(*args),
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.complex64])
def test_gradients_in_other_dtypes(dtype):
    args = [(arg + 1j * arg[::-1] if dtype == jnp.complex64 else arg).astype(dtype) for arg in ARGS]
    y, vjp = jax.vjp(jconv.conv, *args)
    dx, dw, db = vjp(y)
    assert {array.dtype for array in (y, dx, dw, db)} == {np.dtype(dtype)}
    reference.assert_close(dx, reference.compute_input_grad(y, args[1], X.shape, pads=1))
    reference.assert_close(dw, reference.compute_filter_grad(args[0], y, W.shape, pads=1))
    reference.assert_close(db, reference.widen_dtype(y).sum((0, 1, 2)))


def test_gradients_of_mixed_dtypes_have_their_operands_dtypes():
    args = (X.astype(jnp.bfloat16), W.astype(jnp.bfloat16), BIAS)
    _, actual = jax.jit(make_value_and_grad(jconv.conv))(*args)
    lax_grad = make_value_and_grad(lambda x, w, bias: run_lax_conv(x, w) + bias[None, None, None])
    _, float32_grads = jax.jit(lax_grad)(*map(np.float32, args))
    expected = tuple(gradient.astype(arg.dtype) for gradient, arg in zip(float32_grads, args))
    assert_trees_close(actual, expected, 1e-2)
