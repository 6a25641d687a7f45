"""``accelerate`` fuses the copies before a convolution, and only where the result is the same."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jconv
from tests.support import reference
from tests.support.boundary_reference import compute_passes
from tests.support.helpers import (
    assert_trees_close,
    list_primitives,
    make_case,
    make_normal_arrays,
    run_lax_conv,
)
from tests.support.meshes import EXPLICIT, shard_arrays

X, W = make_normal_arrays((4, 5, 6, 2), (3, 3, 2, 2))
NHWC = ("NHWC", "HWIO", "NHWC")


def resize(x, height=10, width=12, method="nearest"):
    return jax.image.resize(x, (len(x), height, width, x.shape[-1]), method)


def repeat(x):
    return jnp.repeat(jnp.repeat(x, 2, 1), 2, 2)


def pad(x, mode="constant", amounts=((1, 1), (1, 1)), **options):
    return jnp.pad(x, [(0, 0), *amounts, (0, 0)], mode, **options)


def insert_zeros(x, value=0.0):
    return lax.pad(x, value, [(0, 0, 0), (2, 1, 1), (1, 2, 2), (0, 0, 0)])


def make_layer(prologue, padding="VALID", **options):
    return lambda x, w: run_lax_conv(prologue(x), w, padding=padding, **options)


def make_step(layer):
    return jax.value_and_grad(lambda x, w: jnp.sum(layer(x, w) ** 2) / 2, (0, 1))


def list_operand_shapes(fn, *args):
    """The shape of lhs in each pass of ``accelerate(fn)``."""
    report = jconv.explain(jconv.accelerate(fn), *args)
    return [selected.problem.get_operand_types().lhs.shape for selected in report]


@pytest.mark.parametrize(
    ("prologue", "padding", "reference_options", "lhs_shape"),
    [
        (resize, "SAME", {"upsample": 2}, X.shape),
        (lambda x: resize(x, 15, 6), "SAME", {"upsample": (3, 1)}, X.shape),
        (lambda x: pad(repeat(x)), "VALID", {"upsample": 2}, X.shape),
        (
            lambda x: pad(repeat(x), "reflect"),
            "VALID",
            {"upsample": 2, "modes": "reflect"},
            (4, 7, 8, 2),
        ),
        (pad, "VALID", {}, X.shape),
    ],
)
def test_fused_layer_matches_reference(prologue, padding, reference_options, lhs_shape):
    layer = make_layer(prologue, padding)
    assert list_operand_shapes(layer, X, W) == [lhs_shape]
    y, compute_gradients = compute_passes(X, W, [(1, 1)] * 2, **reference_options)
    loss, gradients = jconv.accelerate(make_step(layer))(X, W)
    for actual, expected in zip((loss, *gradients), (np.sum(y**2) / 2, *compute_gradients(y))):
        reference.assert_close(actual, expected)


@pytest.mark.parametrize("prologue", [resize, repeat])
@pytest.mark.parametrize("is_inside_grad", [False, True])
def test_all_passes_of_an_enlargement_are_sub_pixel(prologue, is_inside_grad):
    layer = make_layer(prologue, "SAME")
    step = (
        make_step(jconv.accelerate(layer)) if is_inside_grad else jconv.accelerate(make_step(layer))
    )
    geometries = [selected.problem.geometry for selected in jconv.explain(step, X, W)]
    assert [(each.kernel_size, each.stride) for each in geometries] == [((4, 4), (2, 2))] * 3
    assert_trees_close(step(X, W), jax.jit(make_step(layer))(X, W))


@pytest.mark.parametrize("mode", ["wrap", "reflect", "symmetric", "edge"])
def test_explicit_padding_is_fused_in_any_mode(mode):
    field, w = make_normal_arrays((384, 384), (3, 3, 1, 1))
    stencil = make_layer(lambda field: jnp.pad(field, 1, mode)[None, ..., None])
    assert (1, 384, 384, 1) in list_operand_shapes(stencil, field, w)
    step = make_step(make_layer(lambda x: pad(x, mode, [(7, 0), (1, 2)]), stride=2))
    assert_trees_close(jconv.accelerate(step)(X, W), jax.jit(step)(X, W))


def test_interior_padding_becomes_a_transposed_layer():
    step = make_step(make_layer(insert_zeros, "SAME"))
    forward, *_ = jconv.explain(jconv.accelerate(make_layer(insert_zeros, "SAME")), X, W)
    assert (forward.problem.conv_kind, forward.problem.geometry.stride) == ("input_grad", (2, 3))
    assert_trees_close(jconv.accelerate(step)(X, W), jax.jit(step)(X, W))


def test_one_example_under_vmap_and_on_a_mesh():
    def run_example(x, w):
        return run_lax_conv(jax.image.resize(x, (10, 12, 2), "nearest")[None], w)[0]

    y, compute_gradients = compute_passes(X, W, [(1, 1)] * 2, upsample=2)
    batched = jax.vmap(run_example, (0, None))
    assert list_operand_shapes(run_example, X[0], W) == [X[:1].shape]
    assert list_operand_shapes(batched, X, W) == [X.shape]
    reference.assert_close(jconv.accelerate(run_example)(X[0], W), y[0])
    reference.assert_close(jax.vmap(jconv.accelerate(run_example), (0, None))(X, W), y)
    layer = make_layer(lambda x: jnp.repeat(jnp.repeat(x, 2, 1), 2, 2), "SAME")
    mesh, arrays = shard_arrays(EXPLICIT, (X, W), (P("d"), P()))
    with jax.set_mesh(mesh):
        step = jax.grad(lambda x, w: jnp.sum(layer(x, w) ** 2) / 2)
        reference.assert_close(jconv.accelerate(step)(*arrays), compute_gradients(y)[0])


@jax.custom_jvp
def repeat_with_custom_rule(x):
    return repeat(x)


repeat_with_custom_rule.defjvp(lambda x, t: (repeat(*x), 3 * repeat(*t)))

NEAR_MISSES = {
    "fractional resize": lambda x: resize(x, 8, 9),
    "linear resize": lambda x: resize(x, method="linear"),
    "tile": lambda x: jnp.tile(x, (1, 2, 2, 1)),
    "repeated batch": lambda x: jnp.repeat(x, 2, 0),
    "uneven repeats": lambda x: x[:, jnp.arange(10) * jnp.arange(10) // 20],
    "reversed repeat": lambda x: repeat(x)[:, ::-1],
    "cropped repeat": lambda x: repeat(x)[:, 1:],
    "reversed channels": lambda x: repeat(x)[..., ::-1],
    "exchanged sizes": lambda x: repeat(x).reshape(4, 12, 10, 2),
    "padding before repeat": lambda x: repeat(pad(x, "reflect")),
    "custom rule": repeat_with_custom_rule,
    "stop_gradient": lambda x: lax.stop_gradient(repeat(x)) + 0 * x.sum(),
    "nonzero padding": lambda x: pad(x, constant_values=1.0),
    "traced padding": lambda x: pad(x, constant_values=x.mean()),
    "nonzero interior": lambda x: insert_zeros(x, 0.5),
    "odd reflection": lambda x: pad(x, "reflect", reflect_type="odd"),
    "two modes on one axis": lambda x: pad(pad(x, "wrap"), "edge"),
    "mode and zeros on one axis": lambda x: pad(x, "wrap"),
    "padded batch": lambda x: jnp.pad(x, [(1, 0), (1, 1), (1, 1), (0, 0)]),
    "padding from another array": lambda x: jnp.concatenate([2 * x[:, -1:], x], 1),
    "padding from other examples": lambda x: jnp.concatenate([x[::-1, -1:], x], 1),
    "interior and repeat": lambda x: jnp.repeat(insert_zeros(x), 2, 1),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_keeps_its_values(name):
    layer = make_layer(NEAR_MISSES[name], "SAME")
    fast_layer = jconv.accelerate(layer, implementation="lax")
    assert_trees_close(*jax.jit(lambda *args: (fast_layer(*args), layer(*args)))(X, W))


@pytest.mark.parametrize(
    "name",
    [
        make_case(name, is_default=name in ("custom rule", "tile", "fractional resize"))
        for name in NEAR_MISSES
    ],
)
def test_near_miss_keeps_its_gradients(name):
    layer = make_layer(NEAR_MISSES[name], "SAME")
    accelerate = functools.partial(jconv.accelerate, implementation="lax")
    expected = jax.jit(make_step(layer))(X, W)
    assert_trees_close(accelerate(make_step(layer))(X, W), expected)
    assert_trees_close(jax.jit(make_step(accelerate(layer)))(X, W), expected)


def test_enlargement_and_gradient_with_another_use_are_kept():
    def run_step(x, w):
        enlarged, repeat_vjp = jax.vjp(repeat, x)
        y, conv_vjp = jax.vjp(lambda enlarged: run_lax_conv(enlarged, w), enlarged)
        (enlarged_grad,) = conv_vjp(y)
        return enlarged, enlarged_grad, repeat_vjp(enlarged_grad)

    assert_trees_close(jconv.accelerate(run_step)(X, W), jax.jit(run_step)(X, W))


@pytest.mark.parametrize(
    ("kernel_size", "stride", "padding", "options"),
    [
        ((2, 3), (2, 3), "VALID", {"dimension_numbers": NHWC}),
        ((2, 2), (2, 2), "SAME", {"dimension_numbers": ("NHWC", "OIHW", "NCHW")}),
        ((8, 4), (1, 2), [(9, 2), (1, -1)], {"rhs_dilation": (2, 1)}),
    ],
)
def test_patches_are_copied(kernel_size, stride, padding, options):
    def extract_patches(x):
        return lax.conv_general_dilated_patches(x, kernel_size, stride, padding, **options)

    x = X if "dimension_numbers" in options else np.moveaxis(X, -1, 1)
    fast = jconv.accelerate(extract_patches)
    assert not {"jconv", "conv_general_dilated"} & list_primitives(
        jax.grad(lambda x: fast(x).sum()), x
    )
    expected, vjp = jax.vjp(extract_patches, x)
    np.testing.assert_array_equal(fast(x), expected)
    assert_trees_close(jax.linear_transpose(fast, x)(expected), vjp(expected))


@pytest.mark.parametrize("change", [lambda w: 2 * w, lambda w: w.transpose(1, 0, 2, 3)])
def test_other_constant_filters_are_not_copies(change):
    def run_layer(x):
        w = jnp.tile(jnp.eye(4).reshape(2, 2, 1, 4), 2)
        return run_lax_conv(x, change(w), 2, "VALID", groups=2)

    assert_trees_close(jconv.accelerate(run_layer)(X), run_layer(X))
