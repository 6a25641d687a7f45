"""One description of a kernel, from which both its VMEM estimate and its ``pallas_call`` follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.common.index_math import Index
from pallas_kernels.tpu.device_info import TpuDeviceInfo

Shape = tuple[int, ...]

_SPILLED_VALUE_COUNT = 8  # intermediate values for which VMEM is reserved


class OperandBlock(NamedTuple):
    """The block of an input or output that one grid step accesses."""

    shape: Shape
    dtype: np.dtype
    index_map: Callable[..., tuple[Index, ...]]
    is_element_indexed: bool = False  # `index_map` returns element offsets, so blocks may overlap

    @property
    def block_spec(self) -> pl.BlockSpec:
        shape = tuple(map(pl.Element, self.shape)) if self.is_element_indexed else self.shape
        return pl.BlockSpec(shape, self.index_map)


class KernelSpec(NamedTuple):
    """A kernel's grid and everything that it keeps in VMEM."""

    name: str
    device: TpuDeviceInfo
    grid: Shape
    parallel_axis_count: int  # leading grid axes that cores may share; the others are reductions
    inputs: Sequence[OperandBlock | list[OperandBlock] | None]  # None for an absent operand
    outputs: list[OperandBlock]
    scratch: list[jax.ShapeDtypeStruct]
    largest_value_bytes: int  # among the intermediate values of the kernel body
    flops: int

    @property
    def vmem_bytes(self) -> int:
        """An estimate: double-buffered blocks, scratch, and values spilled from registers."""
        get_bytes = self.device.get_tiled_bytes
        blocks = jax.tree.leaves((self.inputs, self.outputs), _is_block)
        block_bytes = sum(get_bytes(block.shape, block.dtype) for block in blocks)
        scratch_bytes = sum(get_bytes(array.shape, array.dtype) for array in self.scratch)
        return 2 * block_bytes + scratch_bytes + _SPILLED_VALUE_COUNT * self.largest_value_bytes

    @property
    def is_within_vmem_budget(self) -> bool:
        return self.vmem_bytes <= self.device.vmem_budget_bytes


def _is_block(node: object) -> bool:
    return isinstance(node, OperandBlock)


def launch_kernel(
    spec: KernelSpec,
    body: Callable[..., None],
    inputs: Sequence[jax.Array | list[jax.Array] | None],
    output_shapes: Sequence[Shape],
) -> list[jax.Array]:
    """Run ``body(*input_refs, *output_refs, *scratch_refs)`` for each step of ``spec.grid``.

    ``inputs`` has the structure of ``spec.inputs``. The results have ``output_shapes``.
    """
    device = spec.device
    output_types = [
        jax.ShapeDtypeStruct(shape, block.dtype)
        for block, shape in zip(spec.outputs, output_shapes, strict=True)
    ]
    in_specs, out_specs = jax.tree.map(
        lambda block: block.block_spec, (spec.inputs, spec.outputs), is_leaf=_is_block
    )
    arrays = jax.tree.leaves((inputs, output_types))
    bytes_accessed = sum(array.size * array.dtype.itemsize for array in arrays)
    semantics: list[Literal["parallel", "arbitrary"]] = [
        "parallel" if axis < spec.parallel_axis_count else "arbitrary"
        for axis in range(len(spec.grid))
    ]
    interpret_params = pltpu.InterpretParams(
        detect_races=True,
        num_cores_or_threads=device.core_count,
        random_seed=0,
        uninitialized_memory="nan",
        out_of_bounds_reads="raise",
    )
    with jax.enable_x64(False):
        return pl.pallas_call(
            body,
            output_types,
            grid=spec.grid,
            in_specs=in_specs,
            out_specs=out_specs,
            scratch_shapes=[pltpu.VMEM(array.shape, array.dtype) for array in spec.scratch],
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=semantics, vmem_limit_bytes=device.vmem_budget_bytes * 5 // 4
            ),
            cost_estimate=pl.CostEstimate(
                spec.flops, transcendentals=0, bytes_accessed=bytes_accessed
            ),
            interpret=interpret_params if device.interpret else False,
            name=spec.name,
        )(*inputs)
