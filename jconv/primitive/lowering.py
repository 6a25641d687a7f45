"""Lowering: where the platform, shapes and devices are known, and the algorithm is selected."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, ManualAxisType, Mesh

from jconv.algorithms.candidate import INTERPRETER_PLATFORMS
from jconv.autotuning import autotuner
from jconv.core import dtypes, epilogue, jax_internals
from jconv.core.backward import BackwardFunction, BackwardProblem
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem
from jconv.core.target import BACKENDS, Target
from jconv.dispatch import report, selection
from jconv.dispatch.heuristics import is_weight_transform_usable
from jconv.primitive import backward, composite, partitioning, per_shard, sharding
from jconv.primitive.definition import conv_p
from jconv.primitive.partitioning import FlatFunction, ShardedComputation
from jconv.primitive.sharding import MeshSplit
from jconv.version import __version__


@dataclasses.dataclass(frozen=True)
class Dispatcher:
    """Selects and runs algorithms for one ``target``, within what ``implementation`` permits."""

    target: Target
    implementation: str | None

    def localize_problem(self, problem: Problem) -> Problem:
        """``problem`` as algorithms see it."""
        # Only lax on a GPU multiplies float8. Elsewhere bfloat16 holds its values exactly.
        keeps_float8 = self.target.is_gpu and self.implementation in (None, "lax")
        is_widened = dtypes.is_float8(problem.dtype) and (problem.is_segmented or not keeps_float8)
        transform = problem.weight_transform
        keeps_transform = transform and is_weight_transform_usable(
            transform, self.target, self.implementation
        )
        return dataclasses.replace(
            problem,
            dtype=dtypes.BFLOAT16 if is_widened else problem.dtype,
            weight_transform=transform if keeps_transform else None,
            memory_layout=problem.memory_layout if self.target.platform == "cpu" else None,
            mesh_axes=None,
        )

    def run_pass(self, problem: Problem, operands: Operands[Array]) -> Outputs[Array]:
        problem = self.localize_problem(problem)
        operands = operands._replace(
            lhs=operands.lhs.astype(problem.dtype),
            rhs=operands.rhs.astype(problem.dtype),
            transformed_weights=operands.transformed_weights if problem.weight_transform else (),
        )
        if problem.geometry.is_empty:
            return epilogue.run_empty_pass(problem, operands)
        selected = self.select_algorithm(problem)
        report.report_selection(selected)
        return selected.run(operands)

    def select_algorithm(self, problem: Problem) -> report.Selection:
        """The algorithm for the localized ``problem``, after autotuning if that is due."""
        autotuner.autotune_on_cache_miss(problem, self.target, self.implementation)
        cached = autotuner.load_cached_results(problem, self.target)
        return selection.select_algorithm(problem, self.target, self.implementation, cached)

    def select_fused_backward(self, problem: BackwardProblem) -> BackwardFunction | None:
        """One kernel for all gradients, if the algorithm of every pass is one that has it."""
        if problem.layer.geometry.is_empty:
            return None
        problem = dataclasses.replace(problem, layer=self.localize_problem(problem.layer))
        selections = [self.select_algorithm(each) for each in problem.list_passes()]
        run_kernel = selection.make_fused_backward(problem, selections)
        for selected in selections if run_kernel else ():
            report.report_selection(selected)
        return run_kernel


class EquationLowering:
    """The lowering of one equation, whose JAX context is ``ctx``."""

    def __init__(self, ctx: Any, platform: str, implementation: str | None) -> None:
        target = Target.from_device(platform, jax_internals.get_lowering_device(ctx, platform))
        self.ctx = ctx
        self.mesh = sharding.get_mesh(ctx.avals_in)
        self.dispatcher = Dispatcher(target, implementation)
        self._device_count = jax_internals.get_jit_device_count(ctx)
        self._callback_mesh: Mesh | None = None

    @property
    def is_partitioned(self) -> bool:
        """Whether XLA is to split the equation over several devices."""
        if self._device_count is not None:
            return self._device_count > 1
        sizes = self.mesh.shape.items()
        return any(size > 1 for name, size in sizes if name not in self.mesh.manual_axes)

    def is_split_known(self, problem: Problem) -> bool:
        """Whether the operands' types or ``jconv.sharded`` say how ``problem`` is split."""
        has_auto_axes = any(self.mesh.shape[name] > 1 for name in self.mesh.auto_axes)
        return not self.mesh.empty and bool(problem.mesh_axes or not has_auto_axes)

    def needs_custom_partitioning(self, passes: Sequence[Problem]) -> bool:
        """Whether ``passes`` on an Auto mesh get a kernel, which XLA cannot split by itself."""
        is_possible = (
            not jax_internals.is_lowering_for_export(self.ctx)  # cannot hold a callback
            and self.dispatcher.implementation not in INTERPRETER_PLATFORMS
        )
        if not is_possible or self._device_count is None or self._device_count > jax.device_count():
            return False
        shards = [
            partitioning.guess_data_parallel_shard(each, self._device_count) for each in passes
        ]
        dispatcher = self.dispatcher
        selections = [
            dispatcher.select_algorithm(dispatcher.localize_problem(each)) for each in shards
        ]
        if all(selected.algorithm == "lax" for selected in selections):
            return False
        for selected in selections:  # `explain` does not compile, so it never sees the real shards
            report.report_selection(selected)
        return True

    def get_xla_dispatcher(self) -> Dispatcher:
        """The dispatcher for algorithms in plain operations, which XLA splits itself."""
        is_on_one_axis = self.mesh.size in self.mesh.axis_sizes
        target = dataclasses.replace(
            self.dispatcher.target, is_partitioned=True, is_on_one_mesh_axis=is_on_one_axis
        )
        return dataclasses.replace(self.dispatcher, target=target)

    def partition_automatically(
        self, computation: ShardedComputation, problem: object
    ) -> FlatFunction:
        sizes = (self._device_count or 1,) if self.mesh.empty else self.mesh.axis_sizes
        self._callback_mesh = partitioning.make_callback_mesh(sizes)
        description = repr((__version__, problem, self.dispatcher.implementation))
        fingerprint = hashlib.sha256(description.encode()).hexdigest()[:16]
        return partitioning.partition_automatically(computation, self.ctx.avals_out, fingerprint)

    def lower_function(self, function: FlatFunction, values: Sequence[Any]) -> Any:
        """Lowers ``function`` of the operands ``values`` in place of the equation."""
        mesh = self.mesh
        if mesh.empty and self._device_count and self.is_partitioned:
            # Only jit's in_shardings have a mesh, but a sharding constraint needs one.
            mesh = AbstractMesh((self._device_count,), ("devices",), (AxisType.Auto,))
        function = sharding.use_auto_axes(function, mesh, [a.sharding for a in self.ctx.avals_out])
        # Varying axes were checked when the primitive was bound; algorithms need not track them.
        avals = [aval.update(manual_axis_type=ManualAxisType()) for aval in self.ctx.avals_in]
        avals = avals[: len(values)]  # transformed weights, which come last, may have been dropped
        with jax.check_tracer_leaks(False):  # JAX reports one for any GPU kernel with a loop in it
            return jax_internals.lower_function(
                self.ctx, function, avals, *values, mesh=self._callback_mesh
            )


def _lower_pass(
    ctx: Any, *values: Any, problem: Problem, implementation: str | None, platform: str
) -> Any:
    lowering = EquationLowering(ctx, platform, implementation)
    dispatcher, avals = lowering.dispatcher, problem.unflatten_operands(ctx.avals_in)

    def run_whole(dispatcher: Dispatcher, *arrays: Array) -> list[Array]:
        return jax.tree.leaves(dispatcher.run_pass(problem, problem.unflatten_operands(arrays)))

    if not lowering.is_partitioned or problem.geometry.is_empty:
        return lowering.lower_function(functools.partial(run_whole, dispatcher), values)

    # A shard has other sizes than the weights were transformed for.
    problem, operands = problem.strip_weight_transform(problem.unflatten_operands(values))
    values = tuple(jax.tree.leaves(operands))

    def run_shard(split: MeshSplit, mesh: AbstractMesh, *shards: Array) -> list[Array]:
        operands = problem.unflatten_operands(shards)
        outputs = per_shard.run_pass_shard(dispatcher.run_pass, split, mesh, problem, operands)
        return jax.tree.leaves(outputs)

    operand_tensors = jax.tree.leaves(problem.operand_tensors)
    result_tensors = jax.tree.leaves(problem.output_tensors)
    computation = ShardedComputation(problem, operand_tensors, result_tensors, run_shard)
    function: FlatFunction = functools.partial(run_whole, lowering.get_xla_dispatcher())
    if lowering.is_split_known(problem):
        split = sharding.infer_split_from_types(problem, avals.lhs, avals.rhs, problem.mesh_axes)
        if per_shard.is_split_aligned(problem.geometry, split, lowering.mesh):
            function = partitioning.partition_as(computation, split, lowering.mesh)
    elif lowering.needs_custom_partitioning([problem]):
        function = lowering.partition_automatically(computation, problem)
    return lowering.lower_function(function, values)


def _lower_backward(
    ctx: Any, *values: Any, problem: BackwardProblem, implementation: str | None, platform: str
) -> Any:
    lowering = EquationLowering(ctx, platform, implementation)
    dispatcher, layer = lowering.dispatcher, problem.layer

    def run_flat(run_backward: BackwardFunction, *arrays: Array) -> list[Array]:
        saved, (output_grad,) = problem.split_saved_values(arrays)
        return jax.tree.leaves(run_backward(saved, output_grad))

    def run_shard(split: MeshSplit, mesh: AbstractMesh, *shards: Array) -> list[Array]:
        run_backward = functools.partial(
            per_shard.run_backward_shard,
            dispatcher.run_pass, dispatcher.select_fused_backward, split, mesh, problem,
        )  # fmt: skip
        return run_flat(run_backward, *shards)

    operand_tensors = [*jax.tree.leaves(problem.saved_tensors), layer.result_tensor]
    result_tensors = jax.tree.leaves(problem.gradient_tensors)
    computation = ShardedComputation(layer, operand_tensors, result_tensors, run_shard)
    function: FlatFunction | None = None
    if not lowering.is_partitioned or layer.geometry.is_empty:
        if run_kernel := dispatcher.select_fused_backward(problem):
            function = functools.partial(run_flat, run_kernel)
    elif lowering.is_split_known(layer):
        if split := _get_common_split(problem, ctx.avals_in):
            function = partitioning.partition_as(computation, split, lowering.mesh)
    elif lowering.needs_custom_partitioning(problem.list_passes()):
        function = lowering.partition_automatically(computation, problem)
    if function:
        return lowering.lower_function(function, values)
    return composite.lower_decomposition(
        backward.decompose_backward, ctx, *values,
        problem=problem, implementation=implementation, fuses_activation=True,
    )  # fmt: skip


def _get_common_split(problem: BackwardProblem, avals: Sequence[Any]) -> MeshSplit | None:
    """The split of both passes of ``problem``, if they agree and their shards are independent."""
    layer = problem.layer
    saved, (output_grad,) = problem.split_saved_values(avals)
    if saved.input is None or saved.weights is None:
        return None
    split = sharding.infer_split_from_types(layer, saved.input, saved.weights, layer.mesh_axes)
    gradient_split = sharding.infer_split_from_types(
        problem.input_pass, output_grad, saved.weights, layer.mesh_axes
    )
    is_aligned = per_shard.is_split_aligned(layer.geometry, split, sharding.get_mesh(avals))
    return (
        split if split == gradient_split and split.has_independent_shards and is_aligned else None
    )


for _primitive, _rule in ((conv_p, _lower_pass), (backward.backward_p, _lower_backward)):
    mlir.register_lowering(_primitive, functools.partial(_rule, platform="another platform"))
    for _platform in BACKENDS:
        mlir.register_lowering(_primitive, functools.partial(_rule, platform=_platform), _platform)
