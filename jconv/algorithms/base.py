"""The interface of an algorithm, and the support checks that several algorithms share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from jconv.core import dtypes, epilogue
from jconv.core.backward import BackwardProblem, Gradients, SavedValues
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from jconv.core.target import Target

# Returns None to accept a problem, or the reason against it, which `explain` prints.
type ReasonFunction = Callable[[Problem, Target], str | None]
type BackwardKernel = Callable[[BackwardProblem, Target, SavedValues, Array], Gradients]

PARTITIONED_REASON = "XLA cannot partition it, and the pass is not split into equal shards"
_MAX_CONFIG_COUNT = 3


def accept_all(problem: Problem, target: Target) -> None:
    """The :data:`ReasonFunction` that has no reason against any problem."""


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """One way to compute passes. It is never given an array of size zero.

    Attributes:
        name: What ``implementation=`` and ``explain`` call it.
        run: ``(problem, target, operands) -> outputs``, with the keyword ``config`` if the
            algorithm has ``get_configs``.
        get_unsupported_reason: Why it cannot compute a problem within the accuracy contract.
        get_not_preferred_reason: Why it is not the default for a problem that it supports. The
            default is the first algorithm in the registry for which both reasons are None.
        run_backward: ``(backward problem, target, saved values, output gradient) -> gradients``.
            It replaces ``run`` if the algorithm is selected for every pass of a backward pass.
        supports_backward: Whether ``run_backward`` takes a backward pass. None means always.
        is_generated: Whether it runs machine code that only this process has.
        kernel_platform: For a Pallas kernel, the platform that it runs on.
        get_configs: The configs that autotuning may try for a supported problem, best first. The
            autotuning cache identifies each by its ``str``.
        supports_preactivation: Whether ``run`` takes a pass with ``returns_preactivation``.
        supports_fused_activation_grad: Whether ``run`` takes a pass with an ``activation_grad``.
        supports_segments: Whether ``run`` takes a segmented pass.
        supports_float8: Whether ``run`` takes float8 operands.
        requires_fast_math: Whether it transforms its operands instead of computing a direct sum.
        transform_weights: ``(problem, w) -> arrays``, the part of a forward pass that needs only
            constant weights. ``run`` then takes the passes that have these arrays.
        revision: Increment it when a change alters the speed or the results of a config, or what
            its name means. Cached timings of other revisions are ignored.
    """

    name: str
    run: Callable[..., Outputs[Array]]
    get_unsupported_reason: ReasonFunction = accept_all
    get_not_preferred_reason: ReasonFunction = accept_all
    run_backward: BackwardKernel | None = None
    supports_backward: Callable[[BackwardProblem, Target], bool] | None = None
    is_generated: bool = False
    kernel_platform: str | None = None
    get_configs: Callable[[Problem, Target], Sequence[Any]] | None = None
    supports_preactivation: bool = False
    supports_fused_activation_grad: bool = False
    supports_segments: bool = False
    supports_float8: bool = False
    requires_fast_math: bool = False
    transform_weights: Callable[[Problem, Array], list[Array]] | None = None
    revision: int = 1

    def get_rejection_reason(self, problem: Problem, target: Target) -> str | None:
        """Why it cannot compute ``problem``: a feature that it lacks, or its own reason."""
        if problem.is_segmented and not self.supports_segments:
            return "cannot mask the taps that cross a segment boundary"
        if dtypes.is_float8(problem.dtype) and not self.supports_float8:
            return f"does not multiply {problem.dtype}"
        if problem.weight_transform and problem.weight_transform.algorithm != self.name:
            return f"the weights are prepared for {problem.weight_transform.algorithm}"
        return self.get_unsupported_reason(problem, target)

    def has_backward_kernel(self, problem: BackwardProblem, target: Target) -> bool:
        """Whether ``run_backward`` computes ``problem``, given that its passes are supported."""
        is_supported = self.supports_backward is None or self.supports_backward(problem, target)
        return self.run_backward is not None and is_supported

    def get_configs_by_name(self, problem: Problem, target: Target) -> dict[str, Any]:
        """The configs for ``problem``, best first. Without configs there is one, named ``""``."""
        if self.get_configs is None:
            return {"": None}
        configs = self.get_configs(self._strip_unfused_activation(problem), target)
        return {str(config): config for config in configs[:_MAX_CONFIG_COUNT]}

    def _strip_unfused_activation(self, problem: Problem) -> Problem:
        if self.supports_preactivation or not problem.returns_preactivation:
            return problem
        return dataclasses.replace(problem, activation=None, returns_preactivation=False)

    def compute_outputs(
        self, problem: Problem, target: Target, config_name: str, operands: Operands[Array]
    ) -> Outputs[Array]:
        """``run`` with the config ``config_name``, and the operations that it cannot fuse."""
        config = self.get_configs_by_name(problem, target)[config_name]
        run = self.run if config is None else functools.partial(self.run, config=config)

        def run_pass(problem: Problem, operands: Operands[Array]) -> Outputs[Array]:
            return run(problem, target, operands)

        with jax.named_scope(f"jconv_{self.name}_{problem.conv_kind}"):
            fused_problem = self._strip_unfused_activation(problem)
            if problem.activation and not fused_problem.activation:
                preactivation = run_pass(fused_problem, operands).result
                return Outputs(problem.activation(preactivation), preactivation)
            if self.supports_fused_activation_grad:
                return run_pass(problem, operands)
            return epilogue.run_with_unfused_activation_grad(run_pass, problem, operands)


def get_not_depthwise_reason(problem: Problem) -> str | None:
    count = problem.geometry.group_in_channels
    return None if count == 1 else f"needs one input channel in each group, not {count}"


def get_symbolic_size_reason(problem: Problem) -> str | None:
    """The reason against ``problem`` if a size other than its batch is symbolic."""
    is_symbolic = problem.replace_geometry(batch=1).geometry.is_symbolic
    return "needs static sizes, the batch aside" if is_symbolic else None


def get_exact_result_reason(problem: Problem) -> str | None:
    """The reason against ``problem`` for an algorithm that rounds more than a direct sum does."""
    if not dtypes.is_inexact(problem.dtype):
        return f"needs floating-point operands, not {problem.dtype}"
    if not problem.geometry.has_tap_in_input:
        return "would round a result that is exactly zero, as every tap falls in the padding"
    is_highest = problem.precision == lax.Precision.HIGHEST
    return 'precision="highest" rules it out' if is_highest else None


def get_not_unsharded_cpu_reason(problem: Problem, target: Target) -> str | None:
    """The reason not to prefer an algorithm whose speed comes from cache blocking of the batch."""
    if target.platform != "cpu":
        return f"is tuned for CPUs, not {target.platform}"
    if target.is_partitioned:
        return PARTITIONED_REASON
    return "is slow without a static batch size" if problem.geometry.is_symbolic else None
