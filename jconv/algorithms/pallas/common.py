"""Support checks and conversions that the Pallas adapters share.

This module does not import Pallas, which is imported only when a kernel may run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import jax

from jconv.algorithms import base
from jconv.core import requantization
from jconv.core.geometry import Geometry
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import ConvKind, Problem
from jconv.core.target import Target
from pallas_kernels.common.conv_axis import ConvAxis
from pallas_kernels.common.epilogue import KernelEpilogue
from pallas_kernels.common.polyphase_axis import PolyphaseAxis


class RunnableConfig(Protocol):
    """A config that launches its own kernel."""

    def run(
        self, problem: Problem, target: Target, operands: Operands[jax.Array]
    ) -> Outputs[jax.Array]: ...


def run_config(
    problem: Problem, target: Target, operands: Operands[jax.Array], *, config: RunnableConfig
) -> Outputs[jax.Array]:
    """Implement ``Algorithm.run`` by passing ``problem``, ``target`` and operands to the config."""
    return config.run(problem, target, operands)


def get_unsupported_reason(problem: Problem, target: Target, dtypes: Sequence[str]) -> str | None:
    """Return why a kernel for ``dtypes`` cannot run ``problem`` on ``target``, or None.

    Integer ``dtypes`` apply to the forward pass only.
    """
    geometry = problem.geometry
    if geometry.is_symbolic:
        return "needs static sizes"
    if target.is_partitioned:
        return base.PARTITIONED_REASON
    if geometry.rank > 3:
        return f"needs 1 to 3 spatial axes, not {geometry.rank}"
    if problem.dtype.name not in dtypes:
        return f"needs {', '.join(dtypes)}, not {problem.dtype}"
    if problem.dtype.kind == "i" and problem.conv_kind != "forward":
        return "supports integers only in the forward pass"
    if not is_addressable(geometry):
        return "needs fewer than 2^31 elements in each array"
    return None


def get_not_dense_reason(geometry: Geometry) -> str | None:
    """Return None if ``geometry`` has one group, or else the reason for rejecting it."""
    return None if geometry.groups == 1 else f"needs one group, not {geometry.groups}"


def get_not_grouped_reason(geometry: Geometry) -> str | None:
    """Return None if ``geometry`` has several groups, or else the reason for rejecting it."""
    return None if geometry.groups > 1 else "needs several groups"


def get_not_depthwise_reason(geometry: Geometry) -> str | None:
    """Return None if ``geometry`` is depthwise with multiplier 1, or else the reason."""
    if 1 < geometry.in_channels == geometry.out_channels == geometry.groups:
        return None
    return "needs groups = input channels = output channels"


def is_addressable(geometry: Geometry) -> bool:
    """Return whether int32 can index each tensor of ``geometry`` and the padded input positions."""
    padded_position_count = geometry.batch * math.prod(geometry.padded_size)
    tensor_sizes = [math.prod(geometry.get_shape(tensor)) for tensor in "xwy"]
    return max(padded_position_count, *tensor_sizes) < 2**31


def get_conv_axes(geometry: Geometry) -> tuple[ConvAxis, ...]:
    """Return the sizes of each spatial axis of ``geometry``."""
    sizes = geometry.input_size, geometry.output_size, geometry.kernel_size
    leading_pads = [before for before, _ in geometry.pads]
    return tuple(map(ConvAxis, *sizes, geometry.stride, geometry.dilation, leading_pads))


def get_polyphase_axes(geometry: Geometry, conv_kind: ConvKind) -> tuple[PolyphaseAxis, ...]:
    """Return the index map of the pass ``conv_kind`` for each spatial axis of ``geometry``."""
    if conv_kind == "input_grad":
        return tuple(PolyphaseAxis.from_input_grad(axis) for axis in get_conv_axes(geometry))
    return tuple(PolyphaseAxis.from_forward(axis) for axis in get_conv_axes(geometry))


def get_group_channel_counts(geometry: Geometry, conv_kind: ConvKind) -> tuple[int, int]:
    """Return the input and output channels of a group of ``geometry`` in the pass ``conv_kind``.

    The input is ``dy`` for an input gradient, and ``x`` otherwise.
    """
    if conv_kind == "input_grad":
        return geometry.group_out_channels, geometry.group_in_channels
    return geometry.group_in_channels, geometry.group_out_channels


def make_kernel_epilogue(problem: Problem, operands: Operands[jax.Array]) -> KernelEpilogue:
    """Return the epilogue of a forward or input gradient ``problem``, given all its operands."""

    def apply_epilogue(accumulator: jax.Array, *requantization_params: jax.Array) -> jax.Array:
        if problem.requantization_mode:
            return requantization.requantize(
                problem.requantization_mode, accumulator, *requantization_params
            )
        return (
            problem.activation.apply_in_kernel(accumulator) if problem.activation else accumulator
        )

    return KernelEpilogue(
        operands.bias, operands.residual, apply_epilogue, operands.requantization_params
    )
