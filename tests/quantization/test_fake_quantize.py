"""``fake_quantized_conv`` has the integer layer's values and the float layer's gradients."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jconv
from jconv import Quant, dequantize, quantize
from tests.support import reference
from tests.support.helpers import make_normal_arrays


@pytest.mark.parametrize(
    ("dtype", "zero_point", "scale_divisor"),
    [("int8", -9, 1), ("uint8", 120, 1), ("int16", 0, 256)],
)
def test_values_are_exact_and_gradients_are_straight_through(dtype, zero_point, scale_divisor):
    x, w, bias, dy = make_normal_arrays((2, 7, 6, 4), (3, 3, 2, 6), (6,), (2, 7, 6, 6))
    w_dtype = "int8" if dtype == "int16" else dtype
    x_quant, y_quant = (
        Quant(0.015 / scale_divisor, zero_point),
        Quant(0.05 / scale_divisor, zero_point),
    )
    w_quant = Quant(0.012, zero_point) if dtype == "uint8" else Quant(np.linspace(0.01, 0.03, 6))
    keywords = {
        "x_quant": x_quant,
        "w_quant": w_quant,
        "y_quant": y_quant,
        "activation": "relu6",
        "groups": 2,
    }
    y, vjp = jax.vjp(
        jax.jit(lambda *args: jconv.fake_quantized_conv(*args, **keywords, dtype=dtype)), x, w, bias
    )

    x_quantized, w_quantized = quantize(x, x_quant, dtype), quantize(w, w_quant, w_dtype)
    bias_quantized = quantize(bias, Quant(x_quant.scale * w_quant.scale), "int32")
    y_quantized = jconv.quantized_conv(
        x_quantized, w_quantized, bias_quantized, **keywords, bias_dtype="int64"
    )
    np.testing.assert_array_equal(y, dequantize(y_quantized, y_quant), strict=True)

    x_rounded, w_rounded = (
        np.asarray(dequantize(x_quantized, x_quant)),
        np.asarray(dequantize(w_quantized, w_quant)),
    )
    preactivation_grad = dy * np.asarray((y > 0) & (y < 6 - y_quant.scale / 2))
    dx = reference.compute_input_grad(preactivation_grad, w_rounded, x.shape, 2, pads=1) * (
        abs(x_rounded - x) <= x_quant.scale / 2
    )
    dw = reference.compute_filter_grad(x_rounded, preactivation_grad, w.shape, 2, pads=1) * (
        abs(w_rounded - w) <= w_quant.scale / 2
    )
    assert 0 < (dx == 0).mean() < 0.3 and 0 < (dw == 0).mean() < 0.3
    for actual, expected in zip(vjp(dy), (dx, dw, preactivation_grad.sum((0, 1, 2))), strict=True):
        reference.assert_close(actual, expected)


def test_training_converges_with_traced_weight_scales():
    x, w, target_weights = make_normal_arrays((4, 3, 8, 8), (5, 3, 3, 3), (5, 3, 3, 3))
    target = jconv.conv(x, target_weights / 4, layout="NCHW")

    @jax.jit
    def compute_loss(w):
        y = jconv.fake_quantized_conv(
            x, w, x_quant=Quant(0.03), w_quant=Quant(jnp.abs(w).max((1, 2, 3)) / 127),
            y_quant=Quant(0.05), layout="NCHW",
        )  # fmt: skip
        return optax.l2_loss(y, target).mean()

    step = jax.jit(lambda w: w - 2 * jax.grad(compute_loss)(w))
    program = step.lower(w).compile().as_text()
    assert re.findall(r"= (\w+)\S* custom-call\(.*jconv_\w+_forward", program) == ["s8"]
    w = w / 4
    initial_loss = compute_loss(w)
    for _ in range(30):
        w = step(w)
    assert compute_loss(w) < initial_loss / 100
