"""The algorithms under JAX's debugging modes, with empty axes, and from several threads."""

import concurrent.futures
import functools

import jax
import numpy as np
import pytest

import jconv
from tests.support.helpers import assert_trees_close, make_normal_arrays, run_lax_conv

# For each algorithm: the group count and the filter shape, for 8 input channels.
LAYERS = {
    "depthwise": (8, (3, 3, 1, 8)),
    "fft": (8, (9, 9, 1, 8)),
    "matmul": (2, (2, 2, 4, 6)),
    "shifts": (8, (1, 2, 1, 16)),
    "winograd": (1, (3, 3, 8, 4)),
}


def compute_loss_and_grads(conv, x, w):
    return jax.value_and_grad(lambda x, w: (conv(x, w) ** 2).sum(), (0, 1))(x, w)


def make_case(name, height):
    """Return the algorithm ``name`` as a function, its operands, and lax's loss and gradients."""
    groups, filter_shape = LAYERS[name]
    operands = make_normal_arrays((2, height, 9, 8), filter_shape)
    baseline = functools.partial(
        compute_loss_and_grads, functools.partial(run_lax_conv, groups=groups)
    )
    conv = functools.partial(jconv.conv, groups=groups, implementation=name)
    return conv, operands, jax.jit(baseline)(*operands)


@pytest.mark.parametrize("name", LAYERS)
def test_no_intermediate_is_nonfinite_with_jit_disabled(name):
    conv, operands, expected = make_case(name, height=10)
    with jax.disable_jit(), jax.debug_nans(), jax.debug_infs():
        actual = compute_loss_and_grads(conv, *operands)
    assert_trees_close(actual, expected)


@pytest.mark.parametrize(
    ("conv", "operation"),
    [
        (jconv.conv, "jconv's forward"),
        (jax.jit(jconv.conv), "jconv's forward"),
        # To locate the error, jax.jit runs the original function one operation at a time.
        (jconv.accelerate(run_lax_conv), "conv_general_dilated"),
    ],
    ids=["eager", "jit", "accelerate"],
)
def test_debug_modes_report_the_failing_operation(conv, operation):
    x, w = np.full((1, 5, 2), 1e30, np.float32), np.full((3, 2, 2), 1e30, np.float32)
    with jax.debug_infs(), pytest.raises(FloatingPointError, match=f"inf.* in {operation}"):
        conv(x, w)
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="nan"):
        conv(x * np.inf, 0 * w)


@pytest.mark.parametrize(
    ("x_shape", "w_shape"), [((2, 0, 3), (3, 3, 4)), ((2, 5, 0), (3, 0, 4)), ((2, 5, 3), (3, 3, 0))]
)
def test_the_output_is_the_bias_if_an_axis_is_empty(x_shape, w_shape):
    x, w, bias = make_normal_arrays(x_shape, w_shape, w_shape[-1:])
    y, compute_vjp = jax.vjp(functools.partial(jconv.conv, padding=2), x, w, bias)
    np.testing.assert_array_equal(y, np.broadcast_to(bias, (2, x.shape[1] + 2, *bias.shape)))
    expected = np.zeros_like(x), np.zeros_like(w), np.full_like(bias, 2 * y.shape[1])
    jax.tree.map(np.testing.assert_array_equal, compute_vjp(np.ones_like(y)), expected)


def test_concurrent_compilation_gives_correct_results():
    def check_case(conv, operands, expected):
        step = jax.jit(functools.partial(compute_loss_and_grads, conv))
        assert_trees_close(step(*operands), expected)

    cases = [make_case(name, height=11) for name in ("depthwise", "winograd", "matmul")]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for future in [pool.submit(check_case, *case) for case in cases * 2]:
            future.result()
