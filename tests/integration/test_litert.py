"""``quantized_conv`` against LiteRT's reference kernels."""

import importlib.util
import math
import random

import jax
import numpy as np
import pytest

import jconv
from tests.support.quantized_reference import make_random_layer

if importlib.util.find_spec("ai_edge_litert") is None:
    pytest.skip("LiteRT is not installed", allow_module_level=True)
from benchmarks.support import litert

pytestmark = pytest.mark.integration

# The number of groups, and the input and output channels of each.
GROUPINGS = {"dense": (1, 7, 9), "depthwise": (6, 1, 2), "grouped": (2, 4, 3)}
SCHEMES_AND_GROUPINGS = [
    ("uint8", "dense"),
    ("uint8", "depthwise"),
    ("int8", "dense"),
    ("int8", "depthwise"),
    ("int8", "grouped"),
    ("int16", "dense"),
    ("int16", "depthwise"),
    ("int16 with int32 bias", "dense"),
]
# With a multiplier of 0.25 many results are rounding ties. One above 1 needs a left shift.
MULTIPLIERS = [None, 0.25, 1.5]
# By default, each scheme and grouping runs with one of the multipliers.
INTEGER_CASES = [
    pytest.param(
        scheme, grouping, multiplier, marks=() if index % 3 == offset else pytest.mark.exhaustive
    )
    for index, (scheme, grouping) in enumerate(SCHEMES_AND_GROUPINGS)
    for offset, multiplier in enumerate(MULTIPLIERS)
]
# A small MobileNet: each layer's kernel size, output channels, groups, stride and activation.
NETWORK_LAYERS = [
    (3, 8, 1, 2, "relu6"),
    (3, 8, 8, 2, "relu6"),
    (1, 16, 1, 1, "relu"),
    (4, 10, 1, 1, None),
]


def run_litert(x, w, bias, rounding=None, **options):
    return litert.get_output(litert.run_model(litert.build_layer_model(x, w, bias, **options), x))


def generate_layer(scheme, grouping, multiplier=None):
    """Return random operands, and the keyword arguments of ``quantized_conv`` for them."""
    rng = random.Random(f"{scheme} {grouping} {multiplier}")
    groups, group_in_channels, group_out_channels = GROUPINGS[grouping]
    x_shape = (3, 11, 9, groups * group_in_channels)
    w_shape = (3, rng.randint(1, 4), group_in_channels, groups * group_out_channels)
    operands, options = make_random_layer(scheme, x_shape, w_shape, multipliers=multiplier)
    return operands, options | {
        "stride": (rng.randint(1, 2), rng.randint(1, 2)),
        "dilation": (rng.randint(1, 2), rng.randint(1, 2)),
        "padding": rng.choice(["SAME", "VALID"]),
        "activation": rng.choice(litert.ACTIVATIONS),
        "groups": groups,
    }


def reduce_range(array, quant):
    """Map ``array`` to values within 2 of the zero point of ``quant``."""
    values = array % 5 + np.int64(quant.zero_point) - 2
    return values.clip(array.min(), array.max()).astype(array.dtype)


@pytest.mark.parametrize(("scheme", "grouping", "multiplier"), INTEGER_CASES)
def test_integer_layer_is_bit_exact(scheme, grouping, multiplier):
    (x, w, bias), options = generate_layer(scheme, grouping, multiplier)
    if multiplier:  # small accumulators, so that few outputs saturate
        x, w = reduce_range(x, options["x_quant"]), reduce_range(w, options["w_quant"])
        bias = bias % 7
    actual = jax.jit(lambda x, w: jconv.quantized_conv(x, w, bias, **options))(x, w)
    np.testing.assert_array_equal(actual, run_litert(x, w, bias, **options), strict=True)
    assert len(np.unique(actual)) > 4


@pytest.mark.parametrize("grouping", ["dense", "depthwise"])
@pytest.mark.parametrize("rounding", ["litert", "onert"])
def test_hybrid_layer_matches_and_confines_nan_to_its_example(grouping, rounding):
    (x, w, bias), options = generate_layer("int8", grouping)
    options |= {"x_quant": None, "y_quant": None, "rounding": rounding}
    x, bias = np.float32(x) / 97, np.float32(bias) / 9999
    x[0] = 0  # an example with an empty range
    # A symmetric range puts the zero point on a rounding tie.
    x[1] = x[1].clip(-1, 1) if rounding == "litert" else x[1] + 3
    apply_layer = jax.jit(lambda x: jconv.quantized_conv(x, w, bias, **options))
    np.testing.assert_allclose(
        apply_layer(x), run_litert(x, w, bias, **options), 1e-6, 1e-6, strict=True
    )

    x[2, 0, 0, 0] = np.nan
    is_finite = np.isfinite(apply_layer(x))
    assert is_finite[:2].all() and not is_finite[2].any()


def test_int8_network_in_litert_weight_layouts_is_bit_exact():
    rng = np.random.default_rng(0)
    images = rng.integers(-128, 128, (4, 16, 16, 3), np.int8)
    x_quant, in_channels = jconv.Quant(0.02, -1), 3
    builder, layers = litert.SequentialModelBuilder(images, x_quant), []
    for kernel_size, out_channels, groups, stride, activation in NETWORK_LAYERS:
        w_shape = (kernel_size, kernel_size, in_channels // groups, out_channels)
        w = rng.integers(-127, 128, w_shape, np.int8)
        bias = rng.integers(-999, 999, out_channels, np.int32)
        weight_scales = rng.uniform(0.01, 0.02, out_channels) / math.sqrt(w.size / out_channels)
        options = {
            "w_quant": jconv.Quant(weight_scales),
            "y_quant": jconv.Quant(0.03, -128) if activation else jconv.Quant(0.06, 5),
            "activation": activation,
            "stride": (stride, stride),
            "padding": "SAME" if activation else "VALID",
            "groups": groups,
        }
        builder.add_conv(w, bias, **options)
        kernel_layout = "OHWI" if groups == 1 else "IHWO"
        w = w.transpose(["HWIO".index(axis) for axis in kernel_layout])
        layers.append((w, bias, options | {"x_quant": x_quant, "kernel_layout": kernel_layout}))
        x_quant, in_channels = options["y_quant"], out_channels

    @jax.jit
    def apply_network(x):
        for w, bias, options in layers:
            x = jconv.quantized_conv(x, w, bias, **options)
        return x

    expected = litert.get_output(litert.run_model(builder.serialize(), images))
    np.testing.assert_array_equal(apply_network(images), expected, strict=True)
    assert len(np.unique(expected)) > 20
