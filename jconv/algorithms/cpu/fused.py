"""A generated kernel with elementwise programs fused into it, or a program alone."""

from __future__ import annotations

import dataclasses
import functools

import jax
from jax import Array

from jconv.algorithms.cpu import adapter
from jconv.core.backward import BackwardProblem
from jconv.core.problem import Problem
from jconv.cpu_kernels.direct import generator as direct_generator
from jconv.cpu_kernels.problem import KernelProblem
from jconv.cpu_kernels.programs import generator as program_generator
from jconv.cpu_kernels.programs.program import DTYPE, Extent, Program
from jconv.cpu_kernels.runtime import registry
from jconv.cpu_kernels.runtime.calling import call_kernel, get_program_types
from jconv.cpu_kernels.winograd import generator as winograd_generator

# The algorithms that can compute an operand as they load it.
_GENERATORS = {
    "direct": direct_generator.generate_kernel,
    "depthwise": direct_generator.generate_kernel,
    "winograd": winograd_generator.generate_kernel,
}


@dataclasses.dataclass(frozen=True)
class ConvKernel:
    """A pass or a backward pass, and the generated ``algorithm`` that is selected for it."""

    problem: Problem | BackwardProblem
    algorithm: str

    @property
    def layer(self) -> Problem:
        return self.problem if isinstance(self.problem, Problem) else self.problem.layer

    @property
    def accepts_programs(self) -> bool:
        """Whether the kernel itself computes everything, on channels-last float32 arrays."""
        layer, problem = self.layer, self.problem
        if isinstance(problem, BackwardProblem):
            required = problem.required
            if required.residual or (required.bias and not required.weights):
                return False
        is_channels_first = layer.memory_layout and layer.memory_layout.channels_first
        is_plain = not (is_channels_first or layer.is_segmented or layer.weight_transform)
        return (
            self.algorithm in _GENERATORS and is_plain and layer.dtype == layer.out_dtype == DTYPE
        )

    @property
    def accepts_output_program(self) -> bool:
        return self.algorithm != "winograd"

    @property
    def operand_names(self) -> list[str]:
        """The kernel's buffer for each operand of the primitive."""
        layer, problem = self.layer, self.problem
        tensors = layer.operand_tensors
        if isinstance(problem, Problem):
            epilogue_names = ["bias"] * problem.has_bias + ["residual"] * problem.has_residual
            return [tensors.lhs, tensors.rhs, *epilogue_names]
        saved = problem.saved_tensors
        saved = saved._replace(
            activation_residual=saved.activation_residual and "activation_residual"
        )
        return [*jax.tree.leaves(saved), layer.result_tensor]

    @functools.cached_property
    def result_names(self) -> list[str]:
        """The kernel's buffer for each result of the primitive."""
        return list(self.describe_kernel(keeps_batch_axis=False).result_dtypes)

    def describe_kernel(self, keeps_batch_axis: bool) -> KernelProblem:
        if isinstance(self.problem, Problem):
            return adapter.describe_pass(self.problem, keeps_batch_axis)
        return adapter.describe_backward(self.problem, keeps_batch_axis)


@dataclasses.dataclass(frozen=True)
class FusedKernel:
    """``conv`` with the programs of :class:`KernelProblem`, or ``output_program`` alone."""

    conv: ConvKernel | None
    output_program: Program | None
    x_program: Program | None = None
    y_program: Program | None = None
    overwrites_output: bool = False

    @property
    def program_names(self) -> tuple[str, ...]:
        """A description of each program, for ``explain``."""
        names = [f"elementwise {each.name}" for each in (self.x_program, self.y_program) if each]
        if self.output_program:
            extents = [output.extent for output in self.output_program.outputs]
            names += ["elementwise output"] * (Extent.FULL in extents)
            names += ["sums of output"] * any(extent is not Extent.FULL for extent in extents)
        return tuple(names)

    def run(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """The kernel's results for its operands ``arrays``, both by buffer name."""
        program = self.output_program
        if self.conv is None:
            assert program
            kernel = program_generator.generate_kernel(program, registry.get_host_machine())
            return call_kernel(kernel, get_program_types(program), arrays)
        sums_examples = bool(program and program.has_output(Extent.EXAMPLE_CHANNEL))
        problem = dataclasses.replace(
            self.conv.describe_kernel(keeps_batch_axis=sums_examples),
            x_program=self.x_program,
            y_program=self.y_program,
            output_program=program,
            overwrites_output=self.overwrites_output,
        )
        results = adapter.run_kernel(
            _GENERATORS[self.conv.algorithm], self.conv.layer, problem, arrays
        )
        for alias in problem.output_aliases:
            results[alias] = results["output"]
        return results
