"""The int8 CPU kernels: exactness, memory safety, other processors, and when they are selected."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

import jconv
from jconv.algorithms.cpu import adapter, int8
from jconv.core.problem import Problem
from jconv.cpu_kernels import machine as machines
from jconv.cpu_kernels.codegen.kernel import format_module
from jconv.cpu_kernels.int8.generator import generate_kernel
from jconv.cpu_kernels.int8.problem import INT8, Int8Problem
from jconv.cpu_kernels.runtime import compiler, registry
from tests.support import fuzz_int8_kernels, quantized_reference, reference
from tests.support.helpers import list_passes, make_geometry
from tests.support.quantized_reference import make_random_layer

assert_equal = functools.partial(np.testing.assert_array_equal, strict=True)

AVX512_VNNI = dataclasses.replace(machines.AVX512, features="+avx512vnni")
AVX_VNNI = dataclasses.replace(machines.AVX2, features="+avxvnni")
NEON_DOT_PRODUCT = dataclasses.replace(machines.NEON, features="+dotprod")


def list_operations(compiled):
    """The opcodes of ``compiled`` that compute or copy; for a custom call, its kernel."""
    entry = compiled.as_text().split("ENTRY")[1]
    lines = re.findall(r' ([a-z-]+)\(.*?(?:custom_call_target="jconv_([a-z0-9]+)_.*)?\n', entry)
    ignored = ("parameter", "constant", "bitcast", "main")
    return [kernel or opcode for opcode, kernel in lines if opcode not in ignored]


def test_random_layers_between_guard_pages_are_bit_exact():
    dot_products, vector_widths = zip(*map(fuzz_int8_kernels.check_seed, range(120)))
    assert set(dot_products) == {"depthwise", "native", *fuzz_int8_kernels.PORTABLE_DOT_PRODUCTS}
    assert set(vector_widths) == {16, 32, 64}


@pytest.mark.parametrize(
    ("machine", "has_weight_zero_point", "instruction"),
    [
        (machines.AVX2, False, r"vpmaddwd.*ymm"),
        (machines.AVX512, False, r"vpmaddwd.*zmm"),
        (AVX512_VNNI, False, r"vpdpbusd.*zmm"),
        (AVX512_VNNI, True, r"vpdpwssd.*zmm"),
        (AVX_VNNI, False, r"\{vex\}\s+vpdpbusd.*ymm"),
        (AVX_VNNI, True, r"\{vex\}\s+vpdpwssd.*ymm"),
        (machines.NEON, False, r"smull|smlal"),
        (NEON_DOT_PRODUCT, False, r"sdot"),
        (NEON_DOT_PRODUCT, True, r"smull|smlal"),
    ],
)
def test_each_instruction_set_compiles_to_its_dot_product(
    machine, has_weight_zero_point, instruction
):
    geometry = make_geometry((1, 7, 7, 24), (3, 3, 24, 40), padding=1)
    sizes = adapter.describe_pass(Problem("forward", geometry, INT8, INT8))
    problem = Int8Problem(
        sizes, has_weight_zero_point=has_weight_zero_point, requantization_mode="fixed"
    )
    assembly = compiler.compile_assembly(format_module(generate_kernel(problem, machine)), machine)
    assert re.search(instruction, assembly)
    assert "pmaddubsw" not in assembly


@pytest.mark.parametrize(
    ("scheme", "groups"), [("int8", 1), ("int8", 24), ("uint8", 3), ("onnx", 24)]
)
def test_a_padded_layer_is_one_kernel_call_and_no_copy(scheme, groups):
    operands, keywords = make_random_layer(scheme, (2, 9, 8, 24), (3, 3, 24 // groups, 24))
    keywords |= {"groups": groups, "padding": 1, "activation": "relu6"}
    compiled = (
        jax.jit(functools.partial(jconv.quantized_conv, **keywords)).lower(*operands).compile()
    )
    # One zero point for all weights is broadcast to a vector.
    assert [name for name in list_operations(compiled) if name != "fusion"] == ["int8"]
    assert compiled.memory_analysis().temp_size_in_bytes < operands[0].size // 4
    assert_equal(compiled(*operands), quantized_reference.quantized_conv(*operands, **keywords))


@pytest.mark.parametrize("scheme", ["int8", "onnx"])
def test_both_requantization_paths_round_ties_exactly(scheme):
    """Neighbouring channels have similar multipliers, so that whole vectors take the fast path."""
    rng, exponents = np.random.default_rng(0), np.linspace(-26, 2, 8192)
    multipliers = 2 ** np.where(rng.random(exponents.size) < 0.5, exponents, np.round(exponents))
    (x, w, bias), keywords = make_random_layer(
        scheme, (1, 5, 1), (1, 1, exponents.size), multipliers=multipliers
    )
    keywords["w_quant"] = jconv.Quant(keywords["w_quant"].scale)
    x[0, :, 0], w[:] = keywords["x_quant"].zero_point + np.arange(-2, 3), 1
    ties = (rng.integers(-100, 100, exponents.size) + 0.5) / multipliers
    first_rounding = np.sign(ties) * (rng.random(exponents.size) < 0.5) * 0.5 / multipliers
    first_rounding *= 2.0 ** np.minimum(np.frexp(multipliers)[1], 0)
    bias[:] = np.round(ties - first_rounding).clip(-(2**31), 2**31 - 1)
    actual = jconv.quantized_conv(x, w, bias, **keywords, implementation="int8")
    assert_equal(actual, quantized_reference.quantized_conv(x, w, bias, **keywords))


@pytest.mark.parametrize("kernel_size", [(6, 43), (7, 37), (1, 300)])
def test_depthwise_sums_beyond_float32_integers_are_exact(kernel_size):
    """258 products of 255 * 255 are the most that float32 sums exactly."""
    x, w = np.zeros((1, *kernel_size, 3), np.uint8), np.zeros((*kernel_size, 1, 3), np.uint8)
    quant = jconv.Quant(1, 255)
    actual = jconv.quantized_conv(
        x, w, x_quant=quant, w_quant=quant, y_quant=None, groups=3, padding=0, implementation="int8"
    )
    assert actual.ravel().tolist() == [255 * 255 * np.prod(kernel_size)] * 3


def make_prepared_layer():
    (x, w, bias), keywords = make_random_layer("int8", (2, 6, 5, 6), (3, 3, 6, 20))
    run_layer = functools.partial(jconv.quantized_conv, bias=bias, **keywords, padding=1)
    expected = quantized_reference.quantized_conv(x, w, bias, **keywords, padding=1)
    return run_layer, x, w, expected


def test_the_kernel_reads_prepared_weights_for_any_batch_and_under_vmap():
    run_layer, x, w, expected = make_prepared_layer()
    prepared = jconv.prepare(w, (1, *x.shape[1:]), padding=1)
    only_packed = dataclasses.replace(prepared, w=np.zeros_like(w))
    compiled = jax.jit(run_layer).lower(x, only_packed).compile()
    assert list_operations(compiled) == ["int8"]
    assert_equal(compiled(x, only_packed), expected)
    assert_equal(jax.vmap(run_layer, (0, None))(x, only_packed), expected)


def test_weights_that_another_machine_packed_are_ignored(monkeypatch):
    run_layer, x, w, expected = make_prepared_layer()
    other_machine = dataclasses.replace(AVX_VNNI, vector_bytes=8)
    with monkeypatch.context() as patch:
        patch.setattr(registry, "get_host_machine", lambda: other_machine)
        jax.clear_caches()
        prepared = jconv.prepare(w, x.shape, padding=1)
    jax.clear_caches()
    assert prepared.transformed_weights[0].shape[-1] == 2
    assert list_passes(run_layer, x, prepared) == [("forward", "int8")]
    assert_equal(run_layer(x, prepared), expected)


def test_an_export_of_prepared_weights_has_no_generated_kernel():
    run_layer, x, w, expected = make_prepared_layer()
    prepared = jconv.prepare(w, x.shape, padding=1)
    exported = jax.export.export(jax.jit(run_layer))(x, prepared)
    assert "jconv_int8" not in exported.mlir_module()
    assert_equal(exported.call(x, prepared), expected)


def test_prepared_int8_weights_still_serve_a_float_convolution():
    _, x, w, _ = make_prepared_layer()
    actual = jconv.conv(np.float32(x), jconv.prepare(w, x.shape, padding=1), padding=1)
    assert_equal(actual, np.float32(reference.compute_forward(np.int64(x), np.int64(w), pads=1)))


def test_mapped_weights_with_a_zero_point_run_as_a_plain_pass():
    (x, w, bias), keywords = make_random_layer("uint8", (1, 7, 5), (3, 1, 5))
    keywords |= {"groups": 5, "padding": 1}
    run_layer = jax.vmap(
        lambda w: jconv.quantized_conv(x, w, bias, **keywords, implementation="int8")
    )
    stacked = np.stack([w, ~w])
    assert list_passes(run_layer, stacked) == [("forward", "int8")]
    expected = [quantized_reference.quantized_conv(x, each, bias, **keywords) for each in stacked]
    assert_equal(run_layer(stacked), np.stack(expected))


def test_the_kernel_runs_on_each_shard_of_a_shard_map():
    (x, w, bias), keywords = make_random_layer("int8", (4, 7, 5), (3, 5, 6))
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    run_layer = functools.partial(jconv.quantized_conv, w=w, bias=bias, **keywords, padding=1)
    sharded = jax.shard_map(run_layer, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    compiled = jax.jit(sharded).lower(x).compile()
    assert "int8" in list_operations(compiled)
    assert_equal(compiled(x), quantized_reference.quantized_conv(x, w, bias, **keywords, padding=1))


@pytest.mark.parametrize(
    ("channel_count", "tap_count", "reason"), [(1, 5, "output channels"), (16, 65, "over 64 taps")]
)
def test_layers_that_leave_lanes_idle_default_to_another_algorithm(
    channel_count, tap_count, reason
):
    operands, keywords = make_random_layer(
        "int8", (1, 500, channel_count), (tap_count, 1, channel_count)
    )
    run_layer = functools.partial(jconv.quantized_conv, **keywords, groups=channel_count)
    (selected,) = jconv.explain(run_layer, *operands)
    assert reason in dict(selected.rejected)[int8.INT8.name]


def test_float_operands_are_rejected():
    x, w = np.zeros((1, 4, 2), np.float32), np.zeros((3, 2, 4), np.float32)
    with pytest.raises(ValueError, match="needs int8 operands, not float32"):
        jconv.conv(x, w, implementation="int8")
