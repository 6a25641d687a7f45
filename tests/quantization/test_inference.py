"""``quantized_conv`` gives the integers of each runtime's formula, or raises an error."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jconv
from jconv import Quant, quantized_conv
from jconv.quantization.multipliers import compute_fixed_point_multiplier, divide_exactly
from tests.support import quantized_reference, reference
from tests.support.helpers import list_passes, make_case, make_covering_cases
from tests.support.meshes import AUTO, EXPLICIT, get_collective_sizes, shard_arrays
from tests.support.quantized_reference import SCHEMES, make_random_layer

assert_equal = functools.partial(np.testing.assert_array_equal, strict=True)
# The number of groups, and the input and output channels of each.
GROUPINGS = [(1, 9, 7), (3, 4, 2), (6, 1, 1), (4, 1, 3), (1, 1, 5)]


def assert_matches_reference(operands, keywords, implementation=None, **geometry):
    geometry.setdefault("padding", 0)
    actual = quantized_conv(*operands, **keywords, **geometry, implementation=implementation)
    assert_equal(actual, quantized_reference.quantized_conv(*operands, **keywords, **geometry))


@pytest.mark.parametrize(
    ("activation", "expected"),
    [(None, [165, 31, 67, 150]), ("relu6", [165, 100, 100, 150]), ("relu1", [125, 75, 75, 125])],
)
@pytest.mark.parametrize("rounding", ["litert", "onert"])
def test_uint8_layer_matches_literal_values(activation, expected, rounding):
    x = np.uint8([[130, 120, 140], [128, 255, 0], [100, 128, 135]])[..., None]
    y = quantized_conv(
        x, np.uint8([[125, 110], [120, 140]])[..., None, None], [-40], x_quant=Quant(0.05, 128),
        w_quant=Quant(0.02, 120), y_quant=Quant(0.04, 100), activation=activation,
        rounding=rounding, padding="VALID",
    )  # fmt: skip
    assert y.ravel().tolist() == expected


@pytest.mark.parametrize(("scheme", "seed"), make_covering_cases(SCHEMES, range(5)))
def test_random_layer_is_bit_exact(scheme, seed):
    rng = random.Random(f"{scheme} {seed}")
    rank = rng.choice([1, 2, 2, 3])
    groups, group_in_channels, group_out_channels = GROUPINGS[seed]
    size, kernel_size = ([rng.randint(*bounds) for _ in range(rank)] for bounds in [(7, 9), (1, 3)])
    operands, keywords = make_random_layer(
        scheme,
        (2, *size, groups * group_in_channels),
        (*kernel_size, group_in_channels, groups * group_out_channels),
        seed,
    )
    assert_matches_reference(
        operands, keywords, groups=groups, stride=rng.randint(1, 3), dilation=rng.randint(1, 2),
        padding=[(rng.randint(-1, 3), rng.randint(-1, 3)) for _ in range(rank)],
        activation=rng.choice(list(quantized_reference.ACTIVATION_BOUNDS)),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("scheme", "implementation"),
    make_covering_cases(["int8", "uint8", "onnx"], ["lax", "matmul", "depthwise", "shifts"]),
)
def test_each_algorithm_is_exact_on_extreme_values(scheme, implementation):
    groups = 32 if implementation in ("depthwise", "shifts") else 1
    (x, w, bias), keywords = make_random_layer(scheme, (2, 9, 8, 32), (3, 3, 32 // groups, 32))
    x[0], w[..., 0] = np.iinfo(x.dtype).min, np.iinfo(w.dtype).min
    x[1, :4], w[..., 1] = np.iinfo(x.dtype).max, np.iinfo(w.dtype).max
    assert_matches_reference((x, w, bias), keywords, implementation, groups=groups, padding=1)
    actual = quantized_conv(
        x, w, **keywords | {"y_quant": None}, groups=groups, implementation=implementation
    )
    x_zero_point, w_zero_point = (keywords[name].zero_point for name in ("x_quant", "w_quant"))
    expected = reference.compute_forward(
        np.int64(x) - x_zero_point, np.int64(w) - w_zero_point, groups, pads=1
    )
    assert_equal(actual, np.int32(expected))


@pytest.mark.parametrize(("scheme", "power_of_two"), make_covering_cases(SCHEMES, [False, True]))
def test_accumulators_near_rounding_ties(scheme, power_of_two):
    """The bias sets each accumulator, and the multipliers range from 2^-34 to 2^12."""
    rng, channel_count = np.random.default_rng(0), 3000
    per_channel = SCHEMES[scheme][1] == "int8"
    per_tensor_exponents = [-23.3, -9.2, -1.4, -0.3, 1.6]
    for exponents in [rng.uniform(-34, 12, channel_count)] if per_channel else per_tensor_exponents:
        multipliers = 2 ** (np.round(exponents) if power_of_two else exponents)
        (x, w, bias), keywords = make_random_layer(
            scheme, (1, 1, 1), (1, 1, channel_count), 1, multipliers
        )
        quantized_ties = (
            rng.integers(-120, 120, channel_count) * (250 if x.dtype == np.int16 else 1) + 0.5
        )
        sums = np.round(quantized_ties / multipliers) + rng.integers(-1, 2, channel_count)
        bias[:] = sums.clip(np.iinfo(bias.dtype).min, np.iinfo(bias.dtype).max)
        x[:] = keywords["x_quant"].zero_point
        assert_matches_reference((x, w, bias), keywords)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_bias_addition_does_not_overflow_int32(scheme):
    is_int16 = scheme.startswith("int16")
    (x, w, bias), keywords = make_random_layer(
        scheme, (2, 1, 3000), (1, 3000, 64), 2, 2.0 ** (-20 if is_int16 else -25)
    )
    x[0], w[..., ::3] = np.iinfo(x.dtype).min, np.iinfo(w.dtype).min
    x[1], bias[::2], bias[1::2] = np.iinfo(x.dtype).max, 2**31 - 1, -(2**31)
    assert_matches_reference((x, w, bias), keywords)


def test_maximum_reduction_size_is_exact_and_enforced():
    quants = {"x_quant": Quant(1, 255), "w_quant": Quant(1, 255), "y_quant": None}
    x, w = np.zeros((1, 33026), np.uint8), np.zeros((1, 33026, 1), np.uint8)
    assert quantized_conv(x[:, 1:], w[:, 1:], **quants).item() == 33025 * 255 * 255
    with pytest.raises(ValueError, match="sums 33026 products, which could overflow"):
        quantized_conv(x, w, **quants)


def test_long_division_agrees_with_float64():
    a, b, c = np.float32(2 ** np.random.default_rng(0).uniform(-14, 6, (3, 20000)))
    # This quotient is so close below a tie that rounding it to float64 makes it a tie.
    a[0], b[0], c[0] = 13731829, 12753791, 16150689
    quotients = np.float64(a) * b / c
    expected = np.int32(list(map(quantized_reference.compute_fixed_point_multiplier, quotients)))
    for function in (compute_fixed_point_multiplier, jax.jit(compute_fixed_point_multiplier)):
        assert_equal(np.transpose(function(a, b, c)), expected)
    for function in (divide_exactly, jax.jit(divide_exactly)):
        assert_equal(function(a, c), a / c)


def test_onert_rounds_the_product_of_the_scales():
    (x, w, bias), keywords = make_random_layer("onert uint8", (1, 1, 1), (1, 1, 200))
    keywords |= {
        "x_quant": Quant(0.05, x.item()),
        "w_quant": Quant(2e-7),
        "y_quant": Quant(0.04, 128),
    }
    bias[:] = (np.arange(-100, 100) + 0.5) * 0.04 / (0.05 * 2e-7) + np.arange(200) % 9 - 4
    assert_matches_reference((x, w, bias), keywords)
    results = [
        quantized_conv(x, w, bias, **keywords | {"rounding": rounding})
        for rounding in ("onert", "litert")
    ]
    assert (results[0] != results[1]).any()


@pytest.mark.parametrize(
    ("scheme", "mapped_names"),
    make_covering_cases(
        ["uint8", "int8", "int16", "onnx"], ["x", "w", "bias", "quants", "x w bias quants"]
    ),
)
def test_jit_and_vmap_over_any_argument(scheme, mapped_names):
    options = {"groups": 2, "padding": 1, "activation": "relu6", "rounding": SCHEMES[scheme][3]}
    is_mapped = [name in mapped_names.split() for name in ("x", "w", "bias", "quants")]

    def make_args(seed):
        operands, keywords = make_random_layer(scheme, (2, 5, 4), (3, 2, 6), seed)
        del keywords["rounding"]
        return [*operands, keywords]

    def select_args(mapped_args):
        """Takes the mapped arguments from ``mapped_args``, and the others from seed 0."""
        triples = zip(is_mapped, mapped_args, make_args(0))
        return [mapped_arg if mapped else shared_arg for mapped, mapped_arg, shared_arg in triples]

    def run_layer(x, w, bias, quants):
        return quantized_conv(x, w, bias, **quants, **options, bias_dtype="int64")

    examples = [select_args(make_args(seed)) for seed in range(3)]
    stacked_args = select_args(jax.tree.map(lambda *leaves: np.stack(leaves), *examples))
    in_axes = [0 if mapped else None for mapped in is_mapped]
    with jax.numpy_dtype_promotion("strict"):
        actual = jax.jit(jax.vmap(run_layer, in_axes))(*stacked_args)
    expected = [
        quantized_reference.quantized_conv(*operands, **quants, **options)
        for *operands, quants in examples
    ]
    assert_equal(actual, np.stack(expected))
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    "scheme", [make_case(name, is_default=name in ("int8", "int16", "onnx")) for name in SCHEMES]
)
def test_bit_exact_with_x64_enabled(scheme):
    with jax.enable_x64(True):
        operands, keywords = make_random_layer(scheme, (2, 5, 4), (3, 4, 6))
        run_layer = functools.partial(quantized_conv, **keywords, padding=0, activation="relu1")
        actual = jax.jit(run_layer)(*operands)
    assert_equal(
        actual, quantized_reference.quantized_conv(*operands, **keywords, activation="relu1")
    )


def test_layouts_batch_axes_and_an_empty_batch():
    (x, w, bias), keywords = make_random_layer("uint8", (6, 7, 8, 3), (3, 2, 3, 5))
    expected = quantized_reference.quantized_conv(x, w, bias, **keywords, padding=[(1, 1), (0, 1)])
    channels_first_x = x.transpose(0, 3, 1, 2).reshape(2, 3, 3, 7, 8)
    actual = quantized_conv(
        channels_first_x,
        w.transpose(3, 0, 1, 2),
        bias,
        **keywords,
        layout="NCHW",
        kernel_layout="OHWI",
    )
    assert_equal(actual, expected.transpose(0, 3, 1, 2).reshape(2, 3, 5, 7, 8))
    assert_equal(quantized_conv(x[:0], w, bias, **keywords), expected[:0])


@pytest.mark.parametrize(
    ("axis_type", "scheme"),
    make_covering_cases([EXPLICIT, AUTO], ["uint8", "int8", "int16 with int32 bias"]),
)
def test_sharded_batch_needs_no_collective(axis_type, scheme):
    (x, w, bias), keywords = make_random_layer(scheme, (8, 5, 4), (3, 2, 6))
    mesh, args = shard_arrays(axis_type, (x, w), (P("d"), P()))
    with jax.set_mesh(mesh):
        run_layer = jax.jit(functools.partial(quantized_conv, bias=bias, **keywords, groups=2))
        actual = run_layer(*args)
        assert not get_collective_sizes(run_layer.lower(*args).compile())
    assert_equal(
        actual, quantized_reference.quantized_conv(x, w, bias, **keywords, groups=2, padding=1)
    )


@pytest.mark.parametrize(
    ("groups", "scheme"), make_covering_cases([1, 8], ["uint8", "int8", "int16"])
)
def test_default_gpu_algorithm_is_bit_exact(groups, scheme, select_for_platform):
    select_for_platform("cuda")
    operands, keywords = make_random_layer(scheme, (2, 6, 5, 8), (3, 3, 8 // groups, 8))
    assert_matches_reference(operands, keywords, groups=groups, padding=1)
    passes = list_passes(lambda: quantized_conv(*operands, **keywords, groups=groups))
    assert set(passes) == {("forward", "matmul" if groups == 1 else "shifts")}


X, W = np.zeros((1, 4, 2), np.int8), np.zeros((3, 2, 3), np.int8)
VALID_ARGUMENTS = {"x": X, "w": W, "x_quant": Quant(1), "w_quant": Quant(1), "y_quant": Quant(1)}
INT16_INPUT = {"x": X.astype(np.int16)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X.astype(np.uint8)}, "uint8 with w of int8 is no scheme.*rounding='onnx' takes it"),
        ({"w": W.astype(np.float32)}, "jconv.quantize gives integers"),
        ({"x": X.astype(np.float32)}, "x_quant and y_quant must be None"),
        ({"x_quant": None}, "x_quant=None must be a jconv.Quant"),
        ({"x_quant": Quant(1, 128)}, "x_quant.zero_point=128 must lie in int8's range"),
        ({"y_quant": Quant([1, 2, 3])}, r"y_quant.scale has shape \(3,\); pass one value$"),
        ({"w_quant": Quant([1, 2])}, "one for each of the 3 channels"),
        ({"w_quant": Quant(1, 3)}, "w_quant.zero_point=3 must be 0 for int8 weights"),
        ({**INT16_INPUT, "y_quant": Quant(1, 3)}, "must be 0 for int16 input"),
        ({**INT16_INPUT, "bias": jnp.zeros(3, jnp.int32)}, 'pass bias_dtype="int64" or "int32"'),
        ({**INT16_INPUT, "rounding": "onert"}, "no scheme of rounding='onert'"),
        ({"bias": np.zeros(3, np.float32)}, "must hold signed integers"),
        ({"bias": np.full(3, 2**40)}, "must be known to fit int32"),
        ({"bias": np.zeros(2, np.int32)}, "the output has 3 channels"),
        ({"y_quant": None, "activation": "relu"}, "the int32 sums alone"),
        ({"activation": "tanh"}, "cannot be fused into a quantized layer"),
        ({"rounding": "tflite"}, "rounding='tflite' is unknown"),
        ({"out_dtype": "uint8"}, "out_dtype='uint8' is unknown"),
    ],
)
def test_invalid_argument_raises(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantized_conv(**VALID_ARGUMENTS | changes)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        *(((scale,), "must be positive, finite") for scale in (0, -1, np.nan, 1e39, 1e-40, [1, 0])),
        ((1, 0.5), "must be an integer"),
        ((1, 2**31), "must lie in int32's range"),
        ((np.ones((2, 2)),), "pass a number, or one for each channel"),
        ((None,), "must be a number"),
    ],
)
def test_quant_rejects_invalid_values(args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Quant(*args)


def test_quantize_and_dequantize():
    x, quant = np.float32([-99, -1.25, -0.25, 0.25, 0.75, 99]), Quant(0.5, 3)
    assert jconv.quantize(x, quant, "int8").tolist() == [-128, 0, 2, 4, 5, 127]
    assert jconv.quantize(x, quant, "uint8", rounding="onnx").tolist() == [0, 1, 3, 3, 5, 201]
    assert jconv.quantize([-1e12, 1e12], Quant(1), "int32").tolist() == [-(2**31), 2**31 - 1]
    rows = jconv.dequantize(np.uint8([[0, 9], [4, 255]]), Quant([0.5, 2], [1, 5]), axis=0)
    assert rows.tolist() == [[-0.5, 4], [-2, 500]]
    halves = (np.arange(-120, 120, dtype=np.float32) + np.float32(0.5)) * np.float32(0.037)
    exact = np.float64(halves / np.float32(0.037))
    actual = jax.jit(lambda x: jconv.quantize(x, Quant(0.037), "int8"))(halves)
    assert_equal(actual, np.int8(np.trunc(exact + np.copysign(0.5, exact))))
