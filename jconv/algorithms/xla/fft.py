"""The ``"fft"`` algorithm: a product of spectra, whose cost barely depends on the kernel size.

A long input is divided into blocks that are transformed separately: the overlap-save method.
"""

from __future__ import annotations

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from jconv.algorithms import base
from jconv.algorithms.xla import blocking, gemm, nonfinite, spectra
from jconv.core.geometry import Geometry
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import INPUT_TENSORS, Problem
from jconv.core.target import Target

_MIN_TAPS = 16
# Costs in multiply-adds of a direct kernel.
_TRANSFORM_COST_PER_ELEMENT = 1500
_SPECTRUM_PRODUCT_COST = 150
_BLOCK_BYTES = 2 << 20
_MAX_WEIGHT_SPECTRUM_BYTES = 24 << 20  # it is not divided into blocks
# The axes of a depthwise product of spectra that each pass sums over.
_DEPTHWISE_REDUCTION_AXES = {"forward": (), "input_grad": (2,), "filter_grad": (0,)}


def _transform_rhs(problem: Problem, geometry: Geometry, rhs: Array) -> Array:
    """Return the spectrum of ``rhs`` for a block of ``problem`` with ``geometry``.

    The forward pass and the filter gradient are correlations, so their frequencies are reversed.
    """
    _, tensor = INPUT_TENSORS[problem.conv_kind]
    rhs = rhs.astype(problem.accumulator_dtype)
    if problem.conv_kind == "input_grad":
        return spectra.compute_spectrum(geometry, tensor, rhs)
    return spectra.compute_spectrum(geometry, tensor, rhs.conj()).conj()


def _convolve_block(problem: Problem, geometry: Geometry, lhs: Array, rhs: Array) -> Array:
    """Convolve a block with ``geometry``. If ``problem`` is prepared, ``rhs`` is a spectrum."""
    conv_kind, dtype = problem.conv_kind, problem.accumulator_dtype
    lhs_tensor, _ = INPUT_TENSORS[conv_kind]
    lhs_spectrum = spectra.compute_spectrum(geometry, lhs_tensor, lhs.astype(dtype))
    rhs_spectrum = rhs if problem.weight_transform else _transform_rhs(problem, geometry, rhs)
    if geometry.group_in_channels == 1:
        reduction_axes = _DEPTHWISE_REDUCTION_AXES[conv_kind]
        product = (lhs_spectrum * rhs_spectrum).sum(reduction_axes, keepdims=True)
    else:
        lhs_matrices = jnp.moveaxis(lhs_spectrum, (0, 2), (-2, -1))
        rhs_matrices = jnp.moveaxis(rhs_spectrum, (0, 2), (-2, -1))
        product = gemm.run_batched_gemm(
            conv_kind, lhs_matrices, rhs_matrices, lax.Precision.HIGHEST
        )
        product = jnp.moveaxis(product, (-2, -1), (0, 2))
    return spectra.invert_spectrum(geometry, problem.result_tensor, product, dtype.kind == "c")


def _get_block_size(problem: Problem) -> int:
    geometry = problem.geometry
    elements_per_output = max(geometry.in_channels, geometry.out_channels) * math.prod(
        geometry.stride
    )
    return _BLOCK_BYTES // (elements_per_output * problem.accumulator_dtype.itemsize)


def _run_fft(problem: Problem, target: Target, operands: Operands[Array]) -> Outputs[Array]:
    convolve_block = functools.partial(_convolve_block, problem)

    def run_blocks(operands: Operands[Array]) -> Outputs[Array]:
        if problem.weight_transform:
            spectrum, _ = operands.transformed_weights
            operands = operands._replace(rhs=spectrum)
        block_size = _get_block_size(problem)
        return blocking.run_in_blocks(problem, target, block_size, convolve_block, operands)

    return nonfinite.run_with_nonfinite_fallback(problem, target, run_blocks, operands)


def _transform_weights(problem: Problem, w: Array) -> list[Array]:
    """Return the spectrum and the norm of ``w``, which serve ``problem`` at any batch size."""
    block_geometry, _ = blocking.get_block_geometry(problem, _get_block_size(problem))
    return [_transform_rhs(problem, block_geometry, w), nonfinite.compute_norm(w)]


def _estimate_fft_cost(problem: Problem) -> int:
    block, block_count = blocking.get_block_geometry(problem, _get_block_size(problem))
    point_count = block_count * math.prod(spectra.get_fft_shape(block))
    channel_pairs = block.group_in_channels * block.out_channels
    transform_count = block.batch * (block.in_channels + block.out_channels) + channel_pairs
    transform_cost = _TRANSFORM_COST_PER_ELEMENT * transform_count
    return point_count * (transform_cost + _SPECTRUM_PRODUCT_COST * channel_pairs * block.batch)


def _estimate_direct_cost(geometry: Geometry) -> int:
    # A direct kernel skips most taps in the padding.
    tap_count = math.prod(map(min, geometry.kernel_size, geometry.input_size))
    return math.prod(geometry.get_shape("y")) * tap_count * geometry.group_in_channels


def _get_not_preferred_reason(problem: Problem, target: Target) -> str | None:
    if reason := base.get_not_unsharded_cpu_reason(problem, target):
        return reason
    is_faster = _estimate_fft_cost(problem) < _estimate_direct_cost(problem.geometry)
    return None if is_faster else "is estimated to be slower than a direct sum"


def _get_unsupported_reason(problem: Problem, target: Target) -> str | None:
    if reason := base.get_symbolic_size_reason(problem) or base.get_exact_result_reason(problem):
        return reason
    geometry = problem.geometry
    if geometry.tap_count < _MIN_TAPS or geometry.rank > 3:
        return f"needs at least {_MIN_TAPS} taps on at most three axes"
    if target.is_unsharded_cpu:
        geometry, _ = blocking.get_block_geometry(problem, _get_block_size(problem))
    point_count = math.prod(spectra.get_fft_shape(geometry))
    channel_pairs = geometry.group_in_channels * geometry.out_channels
    spectrum_bytes = point_count * channel_pairs * problem.accumulator_dtype.itemsize
    if spectrum_bytes > max(_MAX_WEIGHT_SPECTRUM_BYTES, 8 * math.prod(problem.get_shape("w"))):
        return f"the filter's spectrum would take {spectrum_bytes >> 20} MB"
    return None


ALGORITHM = base.Algorithm(
    "fft",
    _run_fft,
    _get_unsupported_reason,
    _get_not_preferred_reason,
    requires_fast_math=True,
    transform_weights=_transform_weights,
)
