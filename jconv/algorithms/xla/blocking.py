"""Cache blocking: running a pass block by block, so that its workspace stays small.

XLA's CPU runtime allocates a program's workspace on every call, and a large allocation causes page
faults each time. A block's workspace is reused and stays in cache. A block has about ``block_size``
positions of ``y``: several batch elements, or a spatial slice of one that is too large.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv.algorithms.xla import loops
from jconv.core import epilogue
from jconv.core.geometry import Geometry, replace_entry
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem, Tensor
from jconv.core.target import Target
from pallas_kernels.common.index_math import cdiv

# (a block's geometry, its lhs, its rhs) -> their convolution, without the epilogue
ConvolveBlock = Callable[[Geometry, Array, Array], Array]

_MAX_UNBLOCKED_BYTES = 16 << 20
_BLOCK_BYTES_PER_TENSOR = 4 << 20
_MIN_LENGTH_PER_HALO = 6  # adjacent blocks both read the halo, so a block is much longer


class BlockPartition(NamedTuple):
    """The blocks along one axis: of ``x`` for an input gradient, and of ``y`` otherwise."""

    axis: int
    length: int
    step: int
    block_length: int
    block_problem: Problem
    lhs_start: int  # the index along `axis` at which the first block starts to read lhs


def run_in_blocks(
    problem: Problem,
    target: Target,
    block_size: int,
    convolve: ConvolveBlock,
    operands: Operands[Array],
) -> Outputs[Array]:
    """Compute ``problem`` by calling ``convolve`` on blocks of ``block_size`` positions.

    There is only one block unless ``target`` is an unsharded CPU. Weights are passed to
    ``convolve`` unchanged, so they may be transformed. Filter gradients are summed in block order.
    """
    partitions = list(_generate_partitions(problem, block_size)) if target.is_unsharded_cpu else []
    if problem.conv_kind == "filter_grad":  # the bias gradient is computed without blocking
        product_problem = problem.strip_epilogue()
        dw = _run_partitions(product_problem, partitions, convolve, operands.strip_epilogue())
        dw = dw.astype(product_problem.out_dtype)
        if target.is_unsharded_cpu:  # XLA sums a matrix quickly, whichever operation produced it
            operands = operands._replace(rhs=lax.collapse(operands.rhs, 0, -1))
        return epilogue.apply_epilogue(problem, dw, operands)
    output = _run_partitions(problem, partitions, convolve, operands)
    if problem.activation and target.platform == "cpu":
        # Otherwise XLA also keeps the preactivation, to compute the activation's derivative.
        output = lax.optimization_barrier(output)
    return Outputs(output)


def choose_block_size(problem: Problem, copies_operands: bool) -> int:
    """Return the ``block_size`` for an algorithm that computes ``problem`` by one library call.

    It is the whole output, unless the copies around the call are large. ``copies_operands`` says
    whether the algorithm copies ``x`` and ``y`` even without a dtype conversion.
    """
    geometry = problem.geometry
    if geometry.is_symbolic:
        return 0
    copied_tensors: tuple[str, ...] = ()
    if copies_operands or problem.dtype != problem.accumulator_dtype:
        copied_tensors = "x", "y"
    elif problem.conv_kind != "filter_grad" and problem.fused_op_names:
        copied_tensors = (problem.result_tensor,)
    copied_size = sum(math.prod(geometry.get_shape(tensor)) for tensor in copied_tensors)
    copied_bytes = copied_size * problem.accumulator_dtype.itemsize
    position_count = math.prod(geometry.get_shape("y")[:-1])
    if copied_bytes <= _MAX_UNBLOCKED_BYTES:
        return position_count
    return position_count // cdiv(copied_bytes, _BLOCK_BYTES_PER_TENSOR * len(copied_tensors))


def get_block_geometry(problem: Problem, block_size: int) -> tuple[Geometry, int]:
    """Return the geometry and the count of the blocks of ``block_size`` that cover ``problem``."""
    geometry, block_count = problem.geometry, 1
    for partition in _generate_partitions(problem, block_size):
        geometry = partition.block_problem.geometry
        block_count *= loops.count_blocks(partition.length, partition.block_length, partition.step)
    return geometry, block_count


def _generate_partitions(problem: Problem, block_size: int) -> Iterator[BlockPartition]:
    """Partition the axes of ``problem``, outermost first, until blocks are near ``block_size``."""
    geometry = problem.geometry
    if geometry.is_symbolic:
        return
    if problem.conv_kind == "filter_grad":
        problem = problem.strip_epilogue()
    halos = [
        cdiv(extent, stride) - 1
        for extent, stride in zip(geometry.dilated_kernel_size, geometry.stride)
    ]
    axes = zip(geometry.get_shape("y"), (1, *geometry.stride), (0, *halos))
    for axis, (length, stride, halo) in enumerate(axes):
        position_count = math.prod(problem.get_shape("y")[:-1])
        # Splitting a spatial axis costs more than splitting the batch, so its threshold is higher.
        if position_count <= block_size * (2 if axis else 1.25):
            return
        max_block_length = max(_MIN_LENGTH_PER_HALO * halo, block_size * length // position_count)
        block_length = step = loops.choose_block_length(length, max_block_length)
        if problem.conv_kind == "input_grad":  # each block starts at a multiple of the stride
            length, step = geometry.get_shape("x")[axis], step * stride
            block_length = step + length % stride
        if block_length < length:
            problem, lhs_start = get_block_problem(problem, axis, block_length)
            yield BlockPartition(axis, length, step, block_length, problem, lhs_start)


def get_block_problem(problem: Problem, axis: int, block_length: int) -> tuple[Problem, int]:
    """Restrict ``problem`` to ``block_length`` along ``axis``, where axis 0 is the batch.

    The length is that of ``x`` for an input gradient, and of ``y`` otherwise. Also return the
    index at which the first block starts to read lhs.
    """
    if axis == 0:
        return problem.replace_geometry(batch=block_length), 0
    geometry, spatial_axis = problem.geometry, axis - 1
    stride, extent = geometry.stride[spatial_axis], geometry.dilated_kernel_size[spatial_axis]
    pad, _ = geometry.pads[spatial_axis]
    if problem.conv_kind == "input_grad":
        lhs_start = cdiv(pad - extent + 1, stride)
        lhs_last = max(lhs_start, (block_length - 1 + pad) // stride)
        input_length = block_length
        pads = pad - lhs_start * stride, lhs_last * stride + extent - block_length - pad
    else:
        lhs_start, input_length, pads = -pad, (block_length - 1) * stride + extent, (0, 0)
    block_problem = problem.replace_geometry(
        input_size=replace_entry(geometry.input_size, spatial_axis, input_length),
        pads=replace_entry(geometry.pads, spatial_axis, pads),
    )
    return block_problem, lhs_start


def _run_partitions(
    problem: Problem,
    partitions: list[BlockPartition],
    convolve: ConvolveBlock,
    operands: Operands[Array],
) -> Array:
    """Compute the one output of ``problem`` in nested loops, one for each of ``partitions``."""
    if not partitions:
        product = convolve(problem.geometry, operands.lhs, operands.rhs)
        return epilogue.apply_epilogue(problem, product, operands).result
    partition, *inner_partitions = partitions
    axis, length, step, block_length, block_problem, _ = partition

    if problem.conv_kind == "filter_grad":
        block_problem = dataclasses.replace(block_problem, out_dtype=problem.accumulator_dtype)

        def accumulate_block(start: Array, overlap: Array, dw: Array) -> Array:
            block = _slice_operands(problem, partition, start, operands)
            if length % block_length:  # the overlap was counted in the previous block
                is_overlap = lax.broadcasted_iota(jnp.int32, block.rhs.shape, axis) < overlap
                block = block._replace(rhs=jnp.where(is_overlap, 0, block.rhs))
            return dw + _run_partitions(block_problem, inner_partitions, convolve, block)

        zeros = jnp.zeros(problem.get_shape("w"), problem.accumulator_dtype)
        return loops.loop_over_blocks(length, block_length, step, accumulate_block, zeros)

    def write_block(start: Array, overlap: Array, output: Array) -> Array:
        block_operands = _slice_operands(problem, partition, start, operands)
        block = _run_partitions(block_problem, inner_partitions, convolve, block_operands)
        return loops.update_block(output, block, start, axis)

    output = lax.empty(problem.get_shape(problem.result_tensor), problem.out_dtype)
    return loops.loop_over_blocks(length, block_length, step, write_block, output)


def _slice_operands(
    problem: Problem, partition: BlockPartition, start: Array, operands: Operands[Array]
) -> Operands[Array]:
    """Return the parts of ``operands`` that the block of ``partition`` at ``start`` reads."""
    axis, lhs_tensor = partition.axis, problem.operand_tensors.lhs
    stride = (1, *problem.geometry.stride)[axis]
    lhs_start = partition.lhs_start + (start * stride if lhs_tensor == "x" else start // stride)
    lhs_length = partition.block_problem.get_shape(lhs_tensor)[axis]

    def slice_operand(tensor: Tensor, operand: Array) -> Array:
        if tensor == lhs_tensor:
            return _slice_with_zero_fill(operand, lhs_start, lhs_length, axis)
        if tensor in ("x", "y"):
            return loops.slice_block(operand, start, partition.block_length, axis)
        return operand

    return jax.tree.map(slice_operand, problem.operand_tensors, operands)


def _slice_with_zero_fill(array: Array, start: Array, length: int, axis: int) -> Array:
    """Return ``length`` indices of ``array`` along ``axis`` from ``start``, zero if out of bounds.

    A gather avoids a padded copy of the whole array.
    """
    if axis == 0:
        return loops.slice_block(array, start, length, axis)
    index = (*[slice(None)] * axis, start + jnp.arange(length, dtype=jnp.int32))
    return array.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
