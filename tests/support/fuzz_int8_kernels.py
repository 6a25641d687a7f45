"""Random quantized layers through the int8 CPU kernels, between guard pages, against the reference.

    python -m tests.support.fuzz_int8_kernels 0 5000

Each seed is one layer and one machine. A dot product instruction that this machine may lack is
replaced by the portable IR with the same operands, so its packing and arithmetic are checked too.
"""

import collections
import dataclasses
import faulthandler
import functools
import random
import sys
from unittest import mock

import jax
import numpy as np

from jconv.algorithms.cpu import int8
from jconv.core import activations
from jconv.core.operands import Operands
from jconv.core.problem import Problem
from jconv.core.target import Target
from jconv.cpu_kernels import partition
from jconv.cpu_kernels.int8 import dot_products, plan
from jconv.cpu_kernels.int8.dot_products import DotProduct
from jconv.cpu_kernels.runtime import registry
from jconv.quantization import schemes
from tests.support import fuzz_cpu_kernels, guard_pages, quantized_reference, reference

PORTABLE_DOT_PRODUCTS = {
    "pairs": DotProduct(2),
    "vpdpbusd": DotProduct(4, accumulates=True, has_unsigned_input=True),
    "sdot": DotProduct(4, accumulates=True),
}


def generate_layer(rng, geometry):
    """Return ``(x, w, bias)`` and the keywords of ``quantized_conv``, some of them extreme."""
    scheme = rng.choice(["int8", "int8", "int8", "uint8", "onnx"])
    numpy_rng = np.random.default_rng(rng.getrandbits(32))
    multipliers = None
    if rng.random() < 0.3:  # some vectors of columns then take the general path
        shape = () if scheme == "uint8" else geometry.out_channels
        multipliers = 2 ** numpy_rng.uniform(*rng.choice([(-34, 4), (-23, -0.8), (-9, -1)]), shape)
    (x, w, bias), keywords = quantized_reference.make_random_layer(
        scheme, geometry.get_shape("x"), geometry.get_shape("w"), rng.getrandbits(32), multipliers
    )
    if rng.random() < 0.2:
        bias[numpy_rng.random(bias.shape) < 0.1] = rng.choice([2**31 - 1, -(2**31), 2**28 - 1])
    if rng.random() < 0.2:  # the largest products
        x_limits, w_limits = np.iinfo(x.dtype), np.iinfo(w.dtype)
        x[...], zero_point = rng.sample([x_limits.min, x_limits.max], 2)
        w[..., ::2] = rng.choice([w_limits.min, w_limits.max])
        keywords["x_quant"] = dataclasses.replace(keywords["x_quant"], zero_point=zero_point)
    if scheme == "onnx" and rng.random() < 0.5:
        keywords["w_quant"] = dataclasses.replace(keywords["w_quant"], zero_point=0)
    return (x, w, bias), keywords


def check_layer(rng, geometry, layer, keywords):
    x, w, bias = layer
    options = {"groups": geometry.groups, "stride": geometry.stride, "dilation": geometry.dilation}
    x_zero_point, w_quant = keywords["x_quant"].zero_point, keywords["w_quant"]
    zero_points = int8.ZeroPoints(
        x_zero_point, None if w_quant.is_symmetric else w_quant.zero_point
    )
    problem, operands = Problem("forward", geometry, np.dtype("i1"), np.dtype("i4")), Operands(x, w)
    scaling = None
    if rng.random() < 0.2:
        centered = np.int64(x) - x_zero_point, np.int64(w) - w_quant.zero_point
        expected = np.int32(reference.compute_forward(*centered, pads=geometry.pads, **options))
        if rng.random() < 0.5:
            residual = np.resize(bias[1:], expected.shape) if len(bias) > 1 else expected
            problem = dataclasses.replace(problem, has_bias=True, has_residual=True)
            operands = operands._replace(bias=bias, residual=residual)
            expected = expected + bias + residual
    else:
        activation = rng.choice([None, *quantized_reference.ACTIVATION_BOUNDS])
        expected = quantized_reference.quantized_conv(
            *layer, **keywords, activation=activation, padding=geometry.pads, **options
        )
        mode = "float" if keywords["rounding"] == "onnx" else "fixed"
        problem = dataclasses.replace(problem, out_dtype=x.dtype, requantization_mode=mode)
        scaling = schemes.compute_scaling(
            *(keywords[f"{name}_quant"] for name in "xwy"),
            "float" if mode == "float" else "fixed_point",
            activations.canonicalize_activation(activation),
            expected,
        )
    assert int8.INT8.get_rejection_reason(problem, Target("cpu")) is None
    if zero_points.w is None and rng.random() < 0.4:
        packed = jax.jit(functools.partial(int8.INT8.transform_weights, problem))(w)
        # With other values in w, only the packed weights give the expected result.
        operands = operands._replace(rhs=np.zeros_like(w), transformed_weights=tuple(packed))
    actual = int8.run_with_zero_points(problem, operands, zero_points, bias, scaling)
    np.testing.assert_array_equal(actual, expected, strict=True)


def check_seed(seed):
    """Return the dot product and the vector width that were checked. A wrong result raises."""
    rng = random.Random(seed)
    geometry = fuzz_cpu_kernels.generate_geometry(rng)
    while np.prod(geometry.get_shape("y")) > 3e4:
        geometry = fuzz_cpu_kernels.generate_geometry(rng)
    assert registry.get_unavailable_reason() is None
    machine = fuzz_cpu_kernels.generate_machine(rng)
    layer, keywords = generate_layer(rng, geometry)
    name = rng.choice(["native", "native", *PORTABLE_DOT_PRODUCTS])
    select_dot_product = dot_products.select_dot_product
    if name != "native":
        name = name if keywords["w_quant"].is_symmetric else "pairs"
        select_dot_product = mock.Mock(return_value=PORTABLE_DOT_PRODUCTS[name])
    with (
        mock.patch.object(registry, "get_host_machine", lambda: machine),
        mock.patch.object(dot_products, "select_dot_product", select_dot_product),
        mock.patch.object(int8, "call_kernel", functools.partial(call_guarded_kernel, rng)),
        mock.patch.object(int8, "jnp", np),  # XLA would compile each small operation
        mock.patch.object(partition, "_THREAD_START_CYCLES", 0),  # small problems get many tasks
    ):
        try:
            check_layer(rng, geometry, layer, keywords)
        except Exception as error:
            error.add_note(f"Seed {seed}: {name}, {machine.vector_bytes} bytes, {geometry}")
            raise
        finally:
            plan.plan_kernel.cache_clear()
    is_depthwise = geometry.groups == geometry.in_channels == geometry.out_channels
    return "depthwise" if is_depthwise else name, machine.vector_bytes


def call_guarded_kernel(rng, kernel, types, operands, flop_count):
    return guard_pages.call_kernel(rng, kernel, types, operands)


def main(first_seed, end_seed):
    faulthandler.enable()
    counts = collections.Counter()
    for seed in range(first_seed, end_seed):
        print(f"Seed {seed}", end="\r", flush=True)
        counts[check_seed(seed)] += 1
    print(f"\n{dict(counts)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
