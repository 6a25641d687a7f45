"""The Hopper kernels on integers: exact in the interpreter, and efficient as machine code."""

import functools
import itertools

import jax
import numpy as np
import pytest

import jconv
from jconv.benchmarking import cross_compile
from tests.support import quantized_reference
from tests.support.gpu import SUITE, assert_efficient_machine_code, make_case, requires_compiler

# The expected algorithm, the shapes of x and w, and the options.
LAYERS = {
    "dense": ("hopper_dense", (2, 7, 6, 48), (3, 3, 48, 40), {"padding": 1}),
    "stem": ("hopper_dense", (1, 12, 12, 3), (5, 5, 3, 16), {"padding": 2, "stride": 2}),
    "grouped": ("hopper_grouped", (2, 19, 32), (3, 8, 32), {"padding": 1, "groups": 4}),
    "depthwise": ("hopper_depthwise", (2, 3, 2, 24), (3, 3, 1, 24), {"padding": 1, "groups": 24}),
}
DEFAULT_SCHEMES = {"stem": "onnx", "grouped": "int8", "depthwise": "uint8"}
DEFAULT_WORKLOADS = ["resnet_3x3_14", "resnext_g32", "mobilenet_dw3_s2"]


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("case", "scheme"),
    [
        make_case(case, scheme, is_default=DEFAULT_SCHEMES.get(case) == scheme)
        for case, scheme in itertools.product(LAYERS, ["int8", "uint8", "int16", "onnx"])
    ],
)
def test_interpreted_kernel_is_exact(case, scheme, assert_no_races):
    name, x_shape, w_shape, options = LAYERS[case]
    (x, w, bias), keywords = quantized_reference.make_random_layer(scheme, x_shape, w_shape)
    keywords |= {**options, "activation": "relu6"}

    @jax.jit
    def run_layer(x, w):
        return jconv.quantized_conv(x, w, bias, **keywords, implementation="gpu_interpret")

    (selected,) = jconv.explain(run_layer, x, w)
    assert selected.algorithm == name
    assert bool(selected.problem.requantization_mode) == (scheme != "int16")
    expected = quantized_reference.quantized_conv(x, w, bias, **keywords)
    np.testing.assert_array_equal(run_layer(x, w), expected, strict=True)


def make_quantized_program(workload, scheme, implementation):
    """Return the quantized convolution of the suite's `workload`, followed by its arguments."""
    geometry = SUITE[workload].geometry
    (x, w, bias), keywords = quantized_reference.make_random_layer(
        scheme, (1,), geometry.get_shape("w")
    )
    function = functools.partial(
        jconv.quantized_conv,
        bias=bias,
        stride=geometry.stride,
        padding=geometry.pads,
        dilation=geometry.dilation,
        groups=geometry.groups,
        implementation=implementation,
        **keywords,
    )
    return function, jax.ShapeDtypeStruct(geometry.get_shape("x"), x.dtype), w


@pytest.mark.compile
@requires_compiler
@pytest.mark.parametrize(
    ("workload", "scheme"),
    [
        make_case(workload, scheme, is_default=workload in DEFAULT_WORKLOADS)
        for workload, scheme in zip(
            (name for name in SUITE if not SUITE[name].transposed),
            itertools.cycle(["int8", "uint8", "int8", "onnx", "int8"]),
        )
    ],
)
def test_kernel_compiles_to_efficient_machine_code(workload, scheme):
    (kernel,) = cross_compile.compile_kernels(*make_quantized_program(workload, scheme, "pallas"))
    assert_efficient_machine_code(kernel, is_integer=True)


@pytest.mark.compile
@requires_compiler
@pytest.mark.parametrize(
    ("workload", "scheme"),
    [
        make_case(workload, scheme, is_default=workload_index == scheme_index)
        for workload_index, workload in enumerate(DEFAULT_WORKLOADS)
        for scheme_index, scheme in enumerate(["int8", "uint8", "int16"])
    ],
)
def test_default_compiles_to_integer_arithmetic(workload, scheme):
    hlo = (
        cross_compile.lower_for_gpu(*make_quantized_program(workload, scheme, None))
        .compile()
        .as_text()
    )
    assert "s32[" in hlo
    assert "f32[" not in hlo
    assert "bf16[" not in hlo
