"""Seeded random problems and operands, for ``jconv check``, autotuning and the tests."""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jconv.algorithms import Algorithm
from jconv.core import activations, dtypes, requantization
from jconv.core.activations import Activation
from jconv.core.geometry import Geometry, get_dilated_size
from jconv.core.operands import Operands
from jconv.core.problem import ConvKind, Problem
from jconv.core.requantization import FixedPointScale, FloatScale, OutputRange
from jconv.core.target import Target

# After this many unsupported problems in a row, an algorithm is assumed to support none.
_MAX_ATTEMPT_COUNT = 3000
# A larger array repeats this many random values, as drawing all of them would take longer than
# benchmarking on a GPU. It is prime, so that no stride of the array is a multiple of the period.
_MAX_RANDOM_VALUE_COUNT = 1_000_003


def generate_problems(
    algorithm: Algorithm,
    target: Target,
    conv_kind: ConvKind,
    dtypes: Sequence[DTypeLike],
    seed: int | str,
    scale: int = 1,
) -> Iterator[Problem]:
    """Problems that ``algorithm`` supports on ``target``, cycling through ``dtypes``.

    The iterator is infinite unless the algorithm supports no problem of some dtype. ``scale``
    multiplies the upper bounds of the batch size, the input size and the channel counts.
    """
    rng = random.Random(f"{seed} {conv_kind}")
    for dtype in itertools.cycle(map(np.dtype, dtypes)):
        for _ in range(_MAX_ATTEMPT_COUNT):
            problem = _generate_problem(rng, conv_kind, dtype, scale)
            if not algorithm.get_rejection_reason(problem, target):
                yield problem
                break
        else:
            return


def get_typical_unsupported_reason(algorithm: Algorithm, target: Target) -> str | None:
    """Why ``algorithm``, which supports no random problem on ``target``, rejects a typical one."""
    problem = _generate_problem(random.Random(0), "forward", np.dtype(np.float32), scale=1)
    return algorithm.get_unsupported_reason(problem, target)


def _generate_problem(
    rng: random.Random, conv_kind: ConvKind, dtype: np.dtype, scale: int
) -> Problem:
    if dtype.name in ("int8", "int16"):
        return Problem(
            conv_kind,
            _generate_geometry(rng, scale),
            dtype,
            np.dtype(rng.choice(["int8", "uint8"])),
            has_bias=True,
            has_residual=rng.random() < 0.3,
            requantization_mode=rng.choice(["fixed", "fixed", "float"]),
        )
    activation = None
    if dtype.kind not in "ci" and rng.random() < 0.5:
        activation = Activation(rng.choice(activations.NAMES))
    out_dtype = rng.choice([dtype, dtype, dtypes.get_accumulator_dtype(dtype)])
    geometry = _generate_geometry(rng, scale)
    problem = Problem(conv_kind, geometry, dtype, out_dtype)
    has_bias = rng.random() < 0.5
    is_depthwise = geometry.groups == geometry.in_channels == geometry.out_channels
    if geometry.stride == (1,) and is_depthwise and rng.random() < 0.5:
        problem = dataclasses.replace(problem, is_segmented=True)
    if conv_kind != "filter_grad":
        return dataclasses.replace(
            problem, has_bias=has_bias, has_residual=rng.random() < 0.3, activation=activation
        )
    problem = dataclasses.replace(problem, returns_bias_grad=has_bias)
    if activation is None or problem.is_segmented:
        return problem
    return dataclasses.replace(
        problem,
        out_dtype=dtype,
        returns_preactivation_grad=rng.random() < 0.7,
        activation_grad=activation,
    )


def _generate_geometry(rng: random.Random, scale: int) -> Geometry:
    rank = rng.choice([1, 2, 2, 3])

    def choose_per_axis(choices: Sequence[int]) -> tuple[int, ...]:
        values = [rng.choice(choices) for _ in range(rank)]
        return tuple(values if rng.random() < 0.3 else values[:1] * rank)

    def choose_count() -> int:
        return rng.choice([rng.randint(1, 5), 8 * rng.randint(1, 2 * scale)])

    kernel_size = choose_per_axis([1, 2, 3, 3, 4, 5, 7] if rank < 3 else [1, 2, 3])
    stride = choose_per_axis([1, 1, 2, 2, 3])
    dilation = choose_per_axis([1, 1, 1, 2, 3])
    dilated_sizes = list(map(get_dilated_size, kernel_size, dilation))
    padding = tuple((rng.randint(-1, size), rng.randint(-1, size)) for size in dilated_sizes)
    extra_size_bound = 9 * scale if rank < 3 else 4
    input_size = tuple(
        max(1, size - sum(axis_padding)) + rng.randrange(extra_size_bound)
        for size, axis_padding in zip(dilated_sizes, padding)
    )
    groups, group_in_channels, group_out_channels = rng.choice(
        [
            (1, choose_count(), choose_count()),
            (choose_count(), 1, 1),
            (choose_count(), 1, rng.randint(1, 3)),
            (rng.randint(2, 3), rng.randint(1, 4), rng.randint(1, 4)),
            (rng.randint(2, 3 * scale), *[rng.choice([4, 8, 16, 24, 32])] * 2),
            (1, rng.choice([3, 48, 64, 64]), rng.choice([64, 80, 128])),
        ]
    )
    batch = rng.choice([*range(1, 3 * scale + 1), 8])
    in_channels, out_channels = groups * group_in_channels, groups * group_out_channels
    return Geometry(
        batch, input_size, in_channels, out_channels, kernel_size, stride, dilation, padding, groups
    )


def generate_operands(problem: Problem) -> Operands[np.ndarray]:
    """Random operands for ``problem``, with valid tap indices and requantization parameters."""
    types = jax.tree.leaves(problem.get_operand_types())
    operands = problem.unflatten_operands(generate_arrays(types))
    if operands.first_valid_tap is not None:
        first_valid_tap = operands.first_valid_tap % problem.geometry.tap_count
        operands = operands._replace(first_valid_tap=first_valid_tap)
    if problem.requantization_mode:
        params = _make_requantization_params(problem, noise=operands.requantization_params[-1])
        operands = operands._replace(requantization_params=tuple(map(np.asarray, params)))
    return operands


def _make_requantization_params(problem: Problem, noise: np.ndarray) -> list[jax.Array]:
    """Parameters that spread the results over their range. ``noise`` is ±100 per output channel."""
    reduction_size = problem.geometry.tap_count * problem.geometry.group_in_channels
    multiplier = np.float32((noise + 200) / 2e4 / math.sqrt(reduction_size))
    scaling: FixedPointScale | FloatScale = FloatScale(jnp.asarray(multiplier.view(np.int32)))
    if problem.requantization_mode == "fixed":
        fraction, exponent = np.frexp(multiplier)
        scaling = FixedPointScale.from_multiplier(
            jnp.int32(fraction * 2**31), jnp.int32(exponent), rounds_twice=True
        )
    limits = np.iinfo(problem.out_dtype)
    zero_point = jnp.int32(limits.min + 120)
    bounds = OutputRange(zero_point, limits.min - zero_point, limits.max - zero_point)
    return requantization.make_requantization_params(jnp.asarray(noise * 99), bounds, scaling)


def generate_arrays(types: Sequence[jax.ShapeDtypeStruct]) -> list[np.ndarray]:
    """A random array for each of ``types``: standard normal, or integers within ±100."""
    rng = np.random.default_rng(0)

    def generate_values(count: int, dtype: np.dtype) -> np.ndarray:
        if not dtypes.is_inexact(dtype):
            return rng.integers(-100, 100, count).astype(dtype)
        real = rng.standard_normal(count, np.float64 if dtype.itemsize > 4 else np.float32)
        return (real + 1j * rng.normal(size=count) if dtype.kind == "c" else real).astype(dtype)

    return [
        np.resize(
            generate_values(min(math.prod(each.shape), _MAX_RANDOM_VALUE_COUNT), each.dtype),
            each.shape,
        )
        for each in types
    ]
