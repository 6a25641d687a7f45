"""Results are direct sums by default, and `fast_math` reaches every pass of every interface."""

import functools

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import pytest
from flax import nnx

import jconv
from jconv.algorithms.candidate import get_eligible_algorithms
from jconv.api import explain
from tests.support import reference
from tests.support.helpers import assert_trees_close, make_normal_arrays, run_lax_conv

DENSE = make_normal_arrays((4, 24, 24, 96), (3, 3, 96, 96))
LONG = make_normal_arrays((1, 65536, 1), (16384, 1, 1))


def test_dilated_mask_keeps_exact_zeros():
    mask = jnp.zeros((256, 256)).at[100:120, 100:120].set(1)
    dilate = jconv.accelerate(lambda m: jax.scipy.signal.convolve2d(m, jnp.ones((9, 9)), "same"))
    assert (dilate(mask) > 0).sum() == 28 * 28


def test_blur_of_non_negative_image_is_non_negative():
    image = jnp.maximum(make_normal_arrays((256, 256))[0] - 3, 0)
    blur = jconv.accelerate(lambda m: jax.scipy.signal.convolve2d(m, jnp.ones((31, 31)), "same"))
    assert blur(image).min() == 0


def test_distant_outlier_has_no_effect():
    readings = jnp.full(16000, 20.0).at[15000].set(1e15)
    smooth = jconv.accelerate(lambda r: jnp.convolve(r, jnp.ones(101), "same"))
    assert smooth(readings)[1000] == 2020


def test_causal_layer_ignores_later_inputs():
    x, w = map(jnp.asarray, make_normal_arrays((4, 1024, 128), (3, 128, 128)))
    before, after = (jconv.conv(v, w, padding="CAUSAL") for v in (x, x.at[:, 513].add(1)))
    np.testing.assert_array_equal(before[:, :513], after[:, :513])


def test_bias_gradient_on_black_background():
    patch, w = make_normal_arrays((8, 13, 13, 64), (3, 3, 64, 64))
    x = jnp.zeros((8, 32, 32, 64)).at[:, 9:22, 9:22].set(patch)
    get_gradient = jax.grad(lambda b: jax.nn.relu(run_lax_conv(x, w) + b).mean())
    bias = jnp.zeros((1, 1, 1, 64))
    assert_trees_close(jconv.accelerate(get_gradient)(bias), get_gradient(bias))


def test_filter_gradient_ignores_masked_fill_values():
    x, dy = make_normal_arrays((4, 32, 32, 64), (4, 32, 32, 64))
    x[:, 10:21, 10:21], dy[:, 9:22, 9:22] = 1e9, 0
    expected = reference.compute_filter_grad(x, dy, (3, 3, 64, 64), pads=1)
    reference.assert_close(jconv.conv_filter_grad(x, dy, (3, 3, 64, 64)), expected)


def test_prepared_weights_follow_tree_map():
    x, w = DENSE
    clipped = jax.tree.map(lambda a: a.clip(-1, 1), jconv.prepare(w, x.shape))
    assert_trees_close(jconv.conv(x, clipped), run_lax_conv(x, w.clip(-1, 1)))


@pytest.mark.parametrize("fast_math", [False, True])
def test_prepared_integer_weights_with_float_input(fast_math):
    x, w = np.ones((1, 24, 24, 96), "float32"), np.ones((3, 3, 96, 96), "int8")
    prepared = jconv.prepare(w, x.shape, out_dtype="float32", fast_math=fast_math)
    np.testing.assert_allclose(jconv.conv(x, prepared, out_dtype="float32")[0, 5, 5], 9 * 96, 1e-5)


def run_linen_layer(x, w, **options):
    layer = jconv.linen.Conv(w.shape[-1], w.shape[:-2], use_bias=False, **options)
    return layer.apply({"params": {"kernel": w}}, x)


def run_nnx_layer(x, w, **options):
    layer = jconv.nnx.ConvTranspose(*w.shape[-2:], w.shape[:-2], rngs=nnx.Rngs(0), **options)
    layer.kernel[...] = w
    return layer(x)


def run_accelerated(x, w, **options):
    return jconv.accelerate(run_lax_conv, **options)(x, w)


def get_algorithms(layer, *args):
    """The algorithms of the three passes of ``layer``."""
    step = jax.value_and_grad(lambda x, w: jnp.sum(layer(x, w) ** 2), (0, 1))
    report = jconv.explain(step, *args)
    assert len(report) == 3
    return {selection.algorithm for selection in report}


@pytest.mark.parametrize(
    "interface",
    [
        jconv.conv,
        jconv.conv_transpose,
        run_linen_layer,
        run_nnx_layer,
        run_accelerated,
    ],
)
def test_fast_math_reaches_the_gradients(interface):
    assert get_algorithms(functools.partial(interface, fast_math=True), *DENSE) == {"winograd"}
    assert "winograd" not in get_algorithms(interface, *DENSE)


@pytest.mark.parametrize(("args", "name"), [(DENSE, "winograd"), (LONG, "fft")])
def test_highest_precision_overrides_fast_math(args, name):
    layer = functools.partial(jconv.conv, fast_math=True)
    assert get_algorithms(layer, *args) == {name}
    assert name not in get_algorithms(functools.partial(layer, precision="highest"), *args)
    with jax.default_matmul_precision("highest"):
        assert name not in get_algorithms(layer, *args)


@pytest.mark.parametrize(("args", "name"), [(DENSE, "winograd"), (LONG, "fft")])
def test_implementation_implies_fast_math(args, name):
    assert get_algorithms(functools.partial(jconv.conv, implementation=name), *args) == {name}


@pytest.mark.parametrize("fast_math", [False, True])
def test_autotuning_candidates_obey_fast_math(fast_math):
    (selected,) = jconv.explain(jconv.conv, *DENSE, fast_math=fast_math)
    candidates = get_eligible_algorithms(selected.problem, explain.get_attached_target())
    assert any(algorithm.requires_fast_math for algorithm in candidates) == fast_math


def test_fast_math_must_be_boolean():
    with pytest.raises(TypeError, match="fast_math='no' must be True or False"):
        jconv.conv(*DENSE, fast_math="no")
