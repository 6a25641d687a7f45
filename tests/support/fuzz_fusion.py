"""Compares `accelerate` with stock JAX in float64 on random graphs of layers and normalizations.

    python -m tests.support.fuzz_fusion 0 500

Each kernel runs between guard pages, at a random vector width and thread count.
"""

import argparse
import collections
import faulthandler
import functools
import math
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jconv
from jconv.algorithms.cpu import adapter, fused
from jconv.cpu_kernels import partition
from jconv.cpu_kernels.programs import generator
from jconv.cpu_kernels.runtime import calling, registry
from jconv.fusion import operations
from tests.support import guard_pages
from tests.support.fuzz_cpu_kernels import generate_machine

ELEMENTWISE_FUNCTIONS = [
    jax.nn.relu,
    jax.nn.relu6,
    jax.nn.silu,
    jax.nn.gelu,
    functools.partial(jax.nn.gelu, approximate=False),
    jax.nn.leaky_relu,
    jax.nn.hard_swish,
    jax.nn.softplus,  # XLA computes this one, and the next
    jnp.sin,
    jax.scipy.special.erf,
    lambda x: x * lax.rsqrt(1 + x**2),
    lambda x: jnp.where(x > 0.3, x, jnp.exp(-jnp.abs(x))),
    lambda x: x * lax.stop_gradient(jnp.tanh(x)),
]


class RandomNetwork:
    """Applies the random layers of ``seed``. Each call makes the same choices."""

    def __init__(self, seed):
        self.seed = seed
        rng = random.Random(seed)
        self.is_channels_first = rng.random() < 0.2
        spatial_shape = [rng.randint(3, 9) for _ in range(rng.choice([1, 2, 2, 2, 3]))]
        self.shape = self.make_shape(rng.randint(1, 4), spatial_shape, rng.choice([3, 8, 12, 20]))

    def make_shape(self, batch, spatial_shape, channels):
        if self.is_channels_first:
            return (batch, channels, *spatial_shape)
        return (batch, *spatial_shape, channels)

    def __call__(self, parameters, x):
        self.rng, self.parameters = random.Random(self.seed), parameters
        self.channel_axis = 1 if self.is_channels_first else x.ndim - 1
        self.spatial_axes = tuple(axis for axis in range(1, x.ndim) if axis != self.channel_axis)
        values, statistics = [x], []
        layers = [self.apply_normalization, self.apply_function, self.apply_affine, self.apply_mask]
        layers.append(self.apply_max_pool)
        for _ in range(self.rng.randint(2, 4)):
            x = self.apply_convolution(x)
            for layer in self.rng.choices(layers, [3, 3, 2, 1, 1], k=self.rng.randint(0, 4)):
                x = layer(x)
                peers = [value for value in values if value.shape == x.shape]
                if peers and self.rng.random() < 0.3:
                    x = self.rng.choice([jnp.add, jnp.add, jnp.maximum])(
                        x, self.rng.choice(peers) / 2
                    )
                values.append(x)
                if self.rng.random() < 0.2:
                    statistics.append(jnp.mean(x**2, self.choose_axes()))
        return jnp.sum(x * self.get_parameter(x.shape)), [*statistics, self.rng.choice(values)]

    def get_parameter(self, shape):
        start = self.rng.randrange(64)
        return jnp.resize(self.parameters[start:], math.prod(shape)).reshape(shape)

    def choose_axes(self):
        """Those of batch, instance or layer normalization, or others that are near misses."""
        axes = self.spatial_axes
        channel_axes = (self.channel_axis,)
        choices = [
            (0, *axes),
            (0, *axes),
            axes,
            channel_axes,
            axes + channel_axes,
            axes[:1],
            (0, axes[-1]),
        ]
        return self.rng.choice(choices)

    def apply_convolution(self, x):
        rng, rank, channels = self.rng, x.ndim - 2, x.shape[self.channel_axis]
        groups = rng.choice([1, 1, channels, math.gcd(channels, 4)])
        out_channels = (
            rng.choice(
                [channels, channels, groups * rng.choice([1, 2, 9]), groups * (24 // groups)]
            )
            or groups
        )
        kernel_size, step = (rng.choice([1, 3]),) * rank, rng.choice([1, 1, 1, 2])
        w = self.get_parameter((*kernel_size, channels // groups, out_channels))
        w /= math.sqrt(w.size / out_channels)
        layout = "".join(self.make_shape("N", "DHW"[-rank:], "C"))
        is_transposed = x.size < 1000 and rng.random() < 0.4
        strides, dilation = ((1,) * rank, (step,) * rank)[:: 1 if is_transposed else -1]
        pads = [(size // 2, size // 2) for size in kernel_size]
        numbers = (layout, "DHW"[-rank:] + "IO", layout)
        return lax.conv_general_dilated(x, w, strides, pads, dilation, None, numbers, groups)

    def apply_normalization(self, x):
        axes, shape = self.choose_axes(), x.shape
        if self.rng.random() < 0.25 and shape[self.channel_axis] % 2 == 0:  # by groups
            axis = self.channel_axis
            x = x.reshape(*shape[:axis], 2, -1, *shape[axis + 1 :])
            axes = tuple(each for each in range(1, x.ndim) if each != axis)
        mean = x.mean(axes, keepdims=True)
        variance = jnp.mean(x**2, axes, keepdims=True) - mean**2
        return ((x - mean) * lax.rsqrt(variance + 0.5)).reshape(shape)

    def apply_function(self, x):
        return self.rng.choice(ELEMENTWISE_FUNCTIONS)(x + 0.1)

    def apply_affine(self, x):
        axes = self.choose_axes()
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return x * self.get_parameter(shape) + self.get_parameter(shape)

    def apply_max_pool(self, x):
        window, stride = self.rng.choice([(2, 2), (3, 2), (3, 1), (2, 3)])
        windows, strides = (
            self.make_shape(1, [size] * (x.ndim - 2), 1) for size in (window, stride)
        )
        return lax.reduce_window(x, -np.inf, lax.max, windows, strides, "SAME")

    def apply_mask(self, x):
        return jnp.where(self.get_parameter(x.shape) > -1, x, 0.25)


def call_guarded_kernel(rng, kernel_names, kernel, types, operands, flop_count=0):
    """In place of ``calling.call_kernel``, for a traced program."""
    kernel_names.append(kernel.name + "+programs" * any("_input" in name for name in operands))
    result_types = {
        name: jax.ShapeDtypeStruct(*types[name][:2])
        for name in kernel.buffer_dtypes
        if name not in operands
    }
    return jax.pure_callback(
        functools.partial(guard_pages.call_kernel, rng, kernel, types), result_types, operands
    )


def check_seed(seed):
    """The names of the kernels that ran. A wrong result raises."""
    rng, network, kernel_names = random.Random(seed), RandomNetwork(seed), []
    arrays = np.random.default_rng(seed)
    args = [arrays.normal(size=shape).astype(np.float32) for shape in (257, network.shape)]
    differentiate = functools.partial(jax.value_and_grad, argnums=(0, 1), has_aux=True)
    with jax.enable_x64():
        expected = jax.jit(differentiate(network))(*map(np.float64, args))

    accelerate = functools.partial(
        jconv.accelerate,
        implementation=rng.choice([None, None, "direct"]),
        fast_math=rng.random() < 0.3,
    )
    is_inside = rng.random() < 0.5
    step = (
        jax.jit(differentiate(accelerate(network)))
        if is_inside
        else accelerate(differentiate(network))
    )
    machine = generate_machine(rng)
    call_kernel = functools.partial(call_guarded_kernel, rng, kernel_names)
    assert registry.get_unavailable_reason() is None
    with (
        mock.patch.object(registry, "get_host_machine", lambda: machine),
        mock.patch.object(adapter, "call_kernel", call_kernel),
        mock.patch.object(fused, "call_kernel", call_kernel),
        mock.patch.object(calling, "call_kernel", call_kernel),
        mock.patch.object(operations, "MIN_ELEMENT_COUNT", 32),
        mock.patch.object(partition, "_THREAD_START_CYCLES", 0),  # small problems get many tasks
        mock.patch.object(generator, "_MIN_TASK_ELEMENTS", 64),
        mock.patch.object(generator, "_MAX_BLOCK_ROWS", 7),
    ):
        actual = step(*args)
    for result, reference in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        reference = np.asarray(reference)
        error = np.linalg.norm(np.asarray(result) - reference) / (np.linalg.norm(reference) + 1)
        assert error < 2e-4, f"seed {seed}: error {error} in a result of shape {result.shape}"
    return kernel_names


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    args, counts = parser.parse_args(), collections.Counter()
    faulthandler.enable()
    for seed in range(args.first, args.end):
        counts.update(check_seed(seed))
        print(seed, dict(counts), flush=True)


if __name__ == "__main__":
    main()
