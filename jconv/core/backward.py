"""The backward pass of a layer: all of its gradients, which one kernel may compute together."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax import Array

from jconv.core.activations import Activation
from jconv.core.epilogue import compute_bias_grad
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import PassRunner, Problem


class Gradients(NamedTuple):
    """One value for each differentiable operand of a layer; None where it is not required."""

    input: Any = None
    weights: Any = None
    bias: Any = None
    residual: Any = None  # equal to the gradient of the activation's argument


class SavedValues(NamedTuple):
    """What the gradients need from the forward pass; None where they do not need it."""

    input: Any = None
    weights: Any = None
    activation_residual: Any = None  # see Activation.multiply_by_derivative
    first_valid_tap: Any = None  # of a segmented layer


# From the saved values and the gradient of the output.
type BackwardFunction = Callable[[SavedValues, Array], Gradients]


@dataclasses.dataclass(frozen=True)
class BackwardProblem:
    """The gradients of ``activation(layer(input, weights) + bias + residual)``.

    Attributes:
        layer: A ``forward`` pass, or the ``input_grad`` pass of a transposed layer. It has no
            epilogue, and its ``out_dtype`` is its ``dtype``.
        required: Whether each gradient is computed.
    """

    layer: Problem
    activation: Activation | None
    required: Gradients

    @property
    def is_transposed(self) -> bool:
        return self.layer.conv_kind == "input_grad"

    @property
    def saved_tensors(self) -> SavedValues:
        """What each saved value is shaped like. It has their pytree structure."""
        tensors = self.layer.operand_tensors
        return self.select_saved_values(
            SavedValues(tensors.lhs, "w", self.layer.result_tensor, tensors.first_valid_tap)
        )

    @property
    def gradient_tensors(self) -> Gradients:
        """What each required gradient is shaped like. It has their pytree structure."""
        tensors = self.layer.operand_tensors.lhs, "w", "channel_vector", self.layer.result_tensor
        pairs = zip(tensors, self.required)
        return Gradients(*(tensor if is_required else None for tensor, is_required in pairs))

    def split_saved_values[T](self, values: Iterable[T]) -> tuple[SavedValues, list[T]]:
        """The saved values at the start of a primitive's operands ``values``, and the others."""
        tensors, structure = jax.tree.flatten(self.saved_tensors)
        values = list(values)
        return jax.tree.unflatten(structure, values[: len(tensors)]), values[len(tensors) :]

    def unflatten_gradients(self, values: Iterable[Any]) -> Gradients:
        """Names ``values``, which has one entry for each required gradient."""
        return jax.tree.unflatten(jax.tree.structure(self.gradient_tensors), values)

    @property
    def input_pass(self) -> Problem:
        """The pass that computes the gradient of the layer's input."""
        conv_kind: Any = "forward" if self.is_transposed else "input_grad"
        return dataclasses.replace(self.layer, conv_kind=conv_kind)

    def get_filter_pass(self, fuses_activation: bool) -> Problem:
        """The filter gradient, which may also return the bias gradient and the residual's."""
        problem = dataclasses.replace(self.layer, conv_kind="filter_grad")
        if self.is_transposed:
            return problem
        problem = dataclasses.replace(problem, returns_bias_grad=self.required.bias)
        if not (fuses_activation and self.activation) or problem.is_segmented:
            return problem
        return dataclasses.replace(
            problem,
            activation_grad=self.activation,
            returns_preactivation_grad=self.required.input or self.required.residual,
        )

    def list_passes(self) -> list[Problem]:
        """The passes that :meth:`run_separately` runs with ``fuses_activation=True``."""
        passes = [self.get_filter_pass(fuses_activation=True)] * self.required.weights
        return passes + [self.input_pass] * self.required.input

    def select_saved_values(self, saved: SavedValues) -> SavedValues:
        """``saved`` without what the required gradients do not read."""
        has_passes = self.required.input or self.required.weights
        return SavedValues(
            saved.input if self.required.weights else None,
            saved.weights if self.required.input else None,
            saved.activation_residual if self.activation else None,
            saved.first_valid_tap if has_passes else None,
        )

    def apply_derivative(self, saved: SavedValues, gradient: Array) -> Array:
        """``gradient`` times the derivative of the activation."""
        if self.activation is None:
            return gradient
        return self.activation.multiply_by_derivative(saved.activation_residual, gradient)

    def run_separately(
        self,
        run_pass: PassRunner,
        saved: SavedValues,
        output_grad: Array,
        fuses_activation: bool = False,
        sum_positions: Callable[[Array], Array] = compute_bias_grad,
    ) -> Gradients:
        """The gradients, from one call of ``run_pass`` for the filter and one for the input.

        Args:
            fuses_activation: Whether ``run_pass`` accepts a pass with an ``activation_grad``.
            sum_positions: Computes a bias gradient that the filter gradient does not return.
        """
        required, first_valid_tap = self.required, saved.first_valid_tap
        filter_pass = self.get_filter_pass(fuses_activation and required.weights)
        filter_outputs: Outputs[Any] = Outputs(None)
        gradient: Any  # of the preactivation
        if filter_pass.activation_grad:
            operands = Operands(
                saved.input, output_grad, activation_residual=saved.activation_residual
            )
            filter_outputs = run_pass(filter_pass, operands)
            gradient = filter_outputs.preactivation_grad
        else:
            gradient = self.apply_derivative(saved, output_grad)
            if required.weights:
                x, dy = (gradient, saved.input) if self.is_transposed else (saved.input, gradient)
                operands = Operands(x, dy, first_valid_tap=first_valid_tap)
                filter_outputs = run_pass(filter_pass, operands)

        input_grad, bias_grad = None, filter_outputs.bias_grad
        if required.bias and bias_grad is None:
            bias_grad = sum_positions(gradient)
        if required.input:
            operands = Operands(gradient, saved.weights, first_valid_tap=first_valid_tap)
            input_grad = run_pass(self.input_pass, operands).result
        residual_grad = gradient if required.residual else None
        return Gradients(input_grad, filter_outputs.result, bias_grad, residual_grad)
