"""Random problems through the generated CPU kernels, between guard pages, against the reference.

    python -m tests.support.fuzz_cpu_kernels 0 20000

Each seed is one problem and one machine: a vector width, a cache size and a number of threads. LLVM
splits vectors that are wider than the host's. An access outside a buffer ends the process, after
the seed has been printed.
"""

import argparse
import collections
import dataclasses
import faulthandler
import functools
import math
import random
import traceback
from unittest import mock

import jax
import numpy as np

from jconv import algorithms
from jconv.algorithms.cpu import adapter
from jconv.autotuning import random_problems
from jconv.core import activations, dtypes
from jconv.core.backward import BackwardProblem, Gradients, SavedValues
from jconv.core.geometry import Geometry, get_dilated_size
from jconv.core.layouts import Layout
from jconv.core.problem import CONV_KINDS, Problem
from jconv.core.target import Target
from jconv.cpu_kernels import machine as machines
from jconv.cpu_kernels import partition
from jconv.cpu_kernels.runtime import registry
from tests.support import guard_pages, reference

DTYPES = ["float32"] * 7 + ["bfloat16", "float16", "float64", "float64", "complex64", "int32"]
PRESETS = [machines.NEON, machines.AVX2, machines.AVX512]
MAX_MULTIPLY_ADDS = 3e6  # for which the reference is quick


def generate_axis(rng, rank):
    """``(size, taps, stride, dilation, pads)``."""
    taps = rng.choice([1, 1, 2, 3, 3, 3, 4, 5, 7, 11, 31, 70][: (12, 10, 7)[rank - 1]])
    stride = rng.choice([1, 1, 1, 1, 2, 2, 3, 4, 9])
    dilation = rng.choice([1, 1, 1, 1, 2, 3, 20 if rank == 1 else 6])
    extent = get_dilated_size(taps, dilation)
    pads = rng.choice(
        [
            (0, 0),
            (extent // 2,) * 2,
            (extent - 1, 0),
            tuple(rng.choices(range(-3, extent + 3), k=2)),
        ]
    )
    extra = rng.choice([0, 1, rng.randrange(12), rng.randrange((300, 45, 18)[rank - 1])])
    return max(1, extent - sum(pads)) + extra, taps, stride, dilation, pads


def generate_geometry(rng):
    def draw_count():
        return rng.choice([rng.randint(1, 9), rng.randint(1, 70), 16 * rng.randint(1, 6)])

    while True:
        rank = rng.choice([1, 1, 2, 2, 2, 3])
        size, *window = zip(*(generate_axis(rng, rank) for _ in range(rank)))
        groups, channels, features = rng.choice(
            [
                (1, draw_count(), draw_count()),
                (1, draw_count(), draw_count()),
                (1, rng.randint(1, 4), rng.randint(1, 4)),
                (draw_count(), 1, 1),
                (draw_count(), rng.randint(1, 8), rng.randint(1, 8)),
                (rng.randint(2, 4), draw_count(), draw_count()),
            ]
        )
        batch = rng.choice([1, 1, 2, 3, rng.randint(1, 20)])
        geometry = Geometry(batch, size, groups * channels, groups * features, *window, groups)
        if geometry.flops < 2 * MAX_MULTIPLY_ADDS and math.prod(geometry.get_shape("x")) < 3e5:
            return geometry


def generate_layer(rng):
    """A pass without an epilogue."""
    g, dtype = generate_geometry(rng), np.dtype(rng.choice(DTYPES))
    kernel_axes = tuple(rng.sample(range(g.rank + 2), g.rank + 2))
    layout = rng.choice([None, None, None, Layout(g.rank, rng.random() < 0.7, kernel_axes)])
    is_sequence = g.stride == (1,) and g.groups == g.in_channels == g.out_channels
    is_segmented = is_sequence and rng.random() < 0.5
    return Problem(
        rng.choice(CONV_KINDS), g, dtype, dtype, is_segmented=is_segmented, memory_layout=layout
    )


def generate_activation(rng, dtype):
    is_fused = dtype.kind not in "ci" and rng.random() < 0.5
    return activations.Activation(rng.choice(activations.NAMES)) if is_fused else None


def generate_machine(rng):
    preset = rng.choice(PRESETS)
    return dataclasses.replace(
        registry.get_host_machine(),
        vector_bytes=preset.vector_bytes,
        register_count=preset.register_count,
        cache_bytes=rng.choice([2 << 10, 16 << 10, preset.cache_bytes]),
        thread_count=rng.choice([1, 2, 5, 64]),
    )


def compare_results(actual, expected, dtype):
    """Within the accuracy contract, relative to the size that a sum has without cancellation."""
    actual, is_finite = reference.widen_dtype(actual), np.isfinite(expected)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(np.isfinite(actual), is_finite)
    error, norm = (np.linalg.norm(a[is_finite]) for a in (actual - expected, expected))
    assert error <= reference.TOLERANCE[dtype.name] * max(norm, 10), (error, norm)


def check_pass(rng, algorithm, layer):
    out_dtype = rng.choice([layer.dtype, dtypes.get_accumulator_dtype(layer.dtype)])
    problem = dataclasses.replace(layer, out_dtype=out_dtype)
    if problem.conv_kind == "filter_grad":
        problem = dataclasses.replace(problem, returns_bias_grad=rng.random() < 0.5)
    else:
        has_bias, activation = rng.random() < 0.5, generate_activation(rng, problem.dtype)
        problem = dataclasses.replace(
            problem, has_bias=has_bias, has_residual=rng.random() < 0.3, activation=activation,
            returns_preactivation=bool(activation) and rng.random() < 0.3,
        )  # fmt: skip
    operands = random_problems.generate_operands(problem)
    if problem.dtype.kind == "f" and not problem.activation and rng.random() < 0.3:
        operands.lhs.flat[[0, -1, rng.randrange(operands.lhs.size)]] = rng.choice([np.nan, np.inf])
    actual = algorithm.run(problem, Target("cpu"), operands)
    expected = reference.compute_outputs(problem, operands)
    jax.tree.map(functools.partial(compare_results, dtype=problem.dtype), actual, expected)


def check_backward(rng, algorithm, layer):
    required = Gradients(*rng.choice([(1, 1), (1, 1), (1, 0), (0, 1)]), rng.random() < 0.6, False)
    problem = BackwardProblem(layer, generate_activation(rng, layer.dtype), required)
    operands = random_problems.generate_operands(layer)
    result_types = [layer.get_output_types().result] * 2
    output_grad, activation_residual = random_problems.generate_arrays(result_types)
    saved = SavedValues(operands.lhs, operands.rhs, activation_residual, operands.first_valid_tap)
    actual = algorithm.run_backward(problem, Target("cpu"), saved, output_grad)

    gradient = reference.widen_dtype(output_grad)
    if problem.activation:
        gradient *= reference.compute_derivative(problem.activation.name, activation_residual)
    expected = dataclasses.replace(problem, activation=None).run_separately(
        reference.compute_outputs,
        saved,
        gradient,
        sum_positions=lambda array: array.sum(tuple(range(array.ndim - 1))),
    )
    jax.tree.map(functools.partial(compare_results, dtype=layer.dtype), actual, expected)


def check_seed(seed):
    """The name of the algorithm and the vector width that were checked. A wrong result raises."""
    rng = random.Random(seed)
    layer, machine = generate_layer(rng), generate_machine(rng)
    is_backward = layer.conv_kind != "filter_grad" and rng.random() < 0.5
    algorithm = algorithms.ALGORITHMS[rng.choice(["direct", "direct", "winograd"])]
    assert registry.get_unavailable_reason() is None
    with (
        mock.patch.object(registry, "get_host_machine", lambda: machine),
        mock.patch.object(adapter, "call_kernel", functools.partial(guard_pages.call_kernel, rng)),
        mock.patch.object(partition, "_THREAD_START_CYCLES", 0),  # small problems get many tasks
        jax.enable_x64(layer.dtype == "float64"),
        np.errstate(all="ignore"),
    ):
        passes = [dataclasses.replace(layer, conv_kind=conv_kind) for conv_kind in CONV_KINDS]
        if any(algorithm.get_rejection_reason(each, Target("cpu")) for each in passes):
            algorithm = algorithms.ALGORITHMS["direct"]
        try:
            (check_backward if is_backward else check_pass)(rng, algorithm, layer)
        except Exception as error:
            error.add_note(f"Seed {seed}: {algorithm.name}, {layer}, {layer.memory_layout}")
            raise
    return algorithm.name, machine.vector_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    args, counts = parser.parse_args(), collections.Counter()
    faulthandler.enable()
    for seed in range(args.first, args.end):
        print(f"Seed {seed}", end="\r", flush=True)
        try:
            counts[check_seed(seed)] += 1
        except Exception:
            counts["failed"] += 1
            print(traceback.format_exc(limit=-2), flush=True)
        if seed % 500 == 499:
            jax.clear_caches()
    print(f"\n{dict(counts)}")
    return counts["failed"] > 0


if __name__ == "__main__":
    raise SystemExit(main())
