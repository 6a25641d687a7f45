"""From a pass or a backward pass to a call of a generated kernel."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jconv.algorithms import base
from jconv.algorithms.cpu import complex_weights
from jconv.core.backward import BackwardProblem, Gradients, SavedValues
from jconv.core.epilogue import apply_epilogue, compute_bias_grad
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from jconv.core.target import Target
from jconv.cpu_kernels.codegen.builder import ELEMENT_TYPES
from jconv.cpu_kernels.codegen.kernel import Kernel
from jconv.cpu_kernels.machine import Machine
from jconv.cpu_kernels.partition import Partition
from jconv.cpu_kernels.problem import Axis, ChannelStrides, KernelProblem, simplify_axes
from jconv.cpu_kernels.runtime import registry
from jconv.cpu_kernels.runtime.calling import BufferType, call_kernel, get_program_types

Array = jax.Array
type Generator = Callable[[KernelProblem, Machine], Kernel]

_MAX_STRIDE = 4096  # a strided adjoint has a table entry for each phase
_FREE_SCRATCH_BYTES = 32 << 20


def get_unavailable_reason(problem: Problem, target: Target) -> str | None:
    """Why no generated kernel can run, whatever the sizes of the pass."""
    if target.platform != "cpu":
        return f"is a kernel for cpu, not {target.platform}"
    if target.is_portable:
        return "is machine code in this process, which an exported program cannot call"
    if problem.geometry.is_symbolic:
        return "needs static sizes"
    if target.is_partitioned:
        return base.PARTITIONED_REASON
    if _get_real_dtype(problem.dtype).name not in ELEMENT_TYPES:
        return f"has no code for {problem.dtype}"
    if max(problem.geometry.stride) > _MAX_STRIDE:
        return f"needs strides of at most {_MAX_STRIDE}"
    return registry.get_unavailable_reason()


def get_scratch_reason(problem: Problem, partition: Partition) -> str | None:
    """Why even the best tile is too large, as with a huge dilation on a strided axis."""
    array_bytes = problem.dtype.itemsize * sum(
        math.prod(problem.geometry.get_shape(name)) for name in "xwy"
    )
    if partition.scratch_bytes <= _FREE_SCRATCH_BYTES + 4 * array_bytes:
        return None
    return f"would need {partition.scratch_bytes >> 20} MB of scratch memory for each thread"


def _get_real_dtype(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _get_buffer_types(problem: Problem) -> dict[str, BufferType]:
    """Of ``"x"``, ``"y"`` and ``"w"``, in the caller's memory order where a kernel can use that."""
    geometry, layout = problem.geometry, problem.memory_layout
    image_order = weight_order = tuple(range(geometry.rank + 2))
    if layout and problem.dtype.kind != "c":
        weight_order = tuple(np.argsort(layout.kernel_axes).tolist())
        if layout.channels_first:
            image_order = (0, geometry.rank + 1, *range(1, geometry.rank + 1))
    orders = {"x": image_order, "y": image_order, "w": weight_order}
    return {
        name: BufferType(geometry.get_shape(name), problem.dtype, order)
        for name, order in orders.items()
    }


def _describe_sizes(problem: Problem, keeps_batch_axis: bool) -> KernelProblem:
    """The kernel problem without any pass. A complex channel is two real ones.

    With ``keeps_batch_axis``, the batch is not merged with a spatial axis.
    """
    if problem.dtype.kind == "c":
        geometry, dtype = problem.geometry, _get_real_dtype(problem.dtype)
        problem = problem.replace_geometry(
            in_channels=2 * geometry.in_channels, out_channels=2 * geometry.out_channels
        )
        problem = dataclasses.replace(problem, dtype=dtype, out_dtype=dtype, memory_layout=None)
    geometry, types = problem.geometry, _get_buffer_types(problem)
    x_strides, y_strides, w_strides = (types[name].strides for name in "xyw")
    segments = BufferType(
        problem.get_shape("first_valid_tap"), np.dtype(np.int32), tuple(range(geometry.rank + 2))
    )
    axes = map(
        Axis,
        geometry.get_shape("x")[:-1],
        geometry.get_shape("y")[:-1],
        (1, *geometry.kernel_size),
        (1, *geometry.stride),
        (1, *geometry.dilation),
        (0, *(before for before, _ in geometry.pads)),
        x_strides,
        y_strides,
        (0, *w_strides),
        [stride * problem.is_segmented for stride in segments.strides],
    )
    batch_axis, *spatial_axes = axes
    axis_sets = [[batch_axis], spatial_axes] if keeps_batch_axis else [[batch_axis, *spatial_axes]]
    return KernelProblem(
        sum(map(simplify_axes, axis_sets), ()),
        ChannelStrides(x_strides[-1], y_strides[-1], *w_strides[-2:]),
        geometry.groups, geometry.group_in_channels, geometry.group_out_channels,
        problem.dtype, problem.sum_dtype, problem.accumulator_dtype,
        is_segmented=problem.is_segmented,
    )  # fmt: skip


def describe_pass(problem: Problem, keeps_batch_axis: bool = False) -> KernelProblem:
    """The kernel problem of a pass. It leaves out an ``activation_grad`` and a requantization."""
    sizes = _describe_sizes(problem, keeps_batch_axis)
    if problem.conv_kind == "filter_grad":
        return dataclasses.replace(
            sizes,
            returns_filter_grad=True,
            gradient_image="y",
            returns_bias_grad=problem.returns_bias_grad,
        )
    return dataclasses.replace(
        sizes,
        output_image="y" if problem.conv_kind == "forward" else "x",
        has_bias=problem.has_bias,
        has_residual=problem.has_residual,
        activation=problem.activation,
        returns_preactivation=problem.returns_preactivation,
    )


def describe_backward(problem: BackwardProblem, keeps_batch_axis: bool = False) -> KernelProblem:
    """The kernel problem of a backward pass, without any gradient of a residual."""
    required = problem.required
    input_image, output_image = ("y", "x") if problem.is_transposed else ("x", "y")
    fields: dict[str, Any] = {
        "output_image": input_image if required.input else None,
        "returns_filter_grad": required.weights,
        "gradient_image": output_image,
        "activation_grad": problem.activation,
        "returns_bias_grad": required.bias,
    }
    return dataclasses.replace(_describe_sizes(problem.layer, keeps_batch_axis), **fields)


def run_kernel(
    generate: Generator, problem: Problem, kernel_problem: KernelProblem, arrays: dict[str, Any]
) -> dict[str, Array]:
    """``problem`` gives the shapes. ``arrays`` holds at least the operands of the kernel."""
    operands = {name: arrays[name] for name in kernel_problem.operand_dtypes}
    tensors, is_complex = _get_buffer_types(problem), problem.dtype.kind == "c"
    if is_complex:
        real_shape = complex_weights.get_real_shape(problem.get_shape("w"))
        tensors["w"] = tensors["w"]._replace(shape=real_shape, dtype=kernel_problem.dtype)
        if "w" in operands:
            is_adjoint = kernel_problem.output_image == "x"
            operands["w"] = complex_weights.expand_weights(operands["w"], is_adjoint)

    output = tensors[kernel_problem.output_image or "y"]._replace(dtype=problem.sum_dtype)
    gradient = tensors[kernel_problem.gradient_image or "y"]
    segments_order = tuple(range(len(output.shape)))
    types = tensors | {
        "bias": BufferType(output.shape[-1:], problem.accumulator_dtype, (0,)),
        "residual": output,
        "activation_residual": gradient,
        "first_valid_tap": BufferType(
            problem.get_shape("first_valid_tap"), np.dtype(np.int32), segments_order
        ),
        "output": output,
        "preactivation": output,
        "filter_grad": tensors["w"]._replace(dtype=kernel_problem.out_dtype),
        "bias_grad": BufferType(gradient.shape[-1:], problem.accumulator_dtype, (0,)),
    }
    for program in kernel_problem.programs:
        types |= get_program_types(program)
    kernel = generate(kernel_problem, registry.get_host_machine())
    flop_count = len(kernel_problem.split_passes()) * problem.geometry.unpadded_flops
    results = call_kernel(kernel, types, operands, flop_count)
    if is_complex and "filter_grad" in results:
        results["filter_grad"] = complex_weights.contract_gradient(results["filter_grad"])
    return results


def _run_pass(
    generate: Generator, problem: Problem, target: Target, operands: Operands[Array]
) -> Outputs[Array]:
    tensors = problem.operand_tensors
    arrays = {tensors.lhs: operands.lhs, tensors.rhs: operands.rhs} | operands._asdict()
    results = run_kernel(generate, problem, describe_pass(problem), arrays)
    if problem.conv_kind == "filter_grad":
        return Outputs(results["filter_grad"], bias_grad=results.get("bias_grad"))
    if problem.requantization_mode:  # the kernel has added the bias and the residual
        return apply_epilogue(
            problem, results["output"], operands._replace(bias=None, residual=None)
        )
    return Outputs(results["output"], results.get("preactivation"))


def _run_backward(
    generate: Generator,
    problem: BackwardProblem,
    target: Target,
    saved: SavedValues,
    output_grad: Array,
) -> Gradients:
    required, unfused = problem.required, Gradients()
    needs_bias_pass = required.bias and not required.weights
    if required.residual or needs_bias_pass:  # these read the whole preactivation gradient
        output_grad = problem.apply_derivative(saved, output_grad)
        unfused = Gradients(
            bias=compute_bias_grad(output_grad) if needs_bias_pass else None,
            residual=output_grad if required.residual else None,
        )
        fused = required._replace(bias=required.bias and not needs_bias_pass)
        problem = BackwardProblem(problem.layer, None, fused)
    images = (saved.input, output_grad)[:: -1 if problem.is_transposed else 1]
    arrays = {"x": images[0], "y": images[1], "w": saved.weights} | saved._asdict()
    results = run_kernel(generate, problem.layer, describe_backward(problem), arrays)
    bias_grad = results.get("bias_grad", unfused.bias)
    return Gradients(results.get("output"), results.get("filter_grad"), bias_grad, unfused.residual)


def make_algorithm(
    name: str,
    generate: Generator,
    get_unsupported_reason: base.ReasonFunction,
    get_not_preferred_reason: base.ReasonFunction,
    **fields: Any,
) -> base.Algorithm:
    """The algorithm that runs the kernels of ``generate``. ``fields`` are its other attributes."""
    return base.Algorithm(
        name, functools.partial(_run_pass, generate),
        get_unsupported_reason, get_not_preferred_reason,
        run_backward=functools.partial(_run_backward, generate), is_generated=True,
        supports_preactivation=True, **fields,
    )  # fmt: skip
