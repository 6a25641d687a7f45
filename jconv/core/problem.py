"""The static description of one pass of a convolution, in the canonical layout."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import numpy as np
from jax import lax

from jconv.core import dtypes, requantization
from jconv.core.activations import Activation
from jconv.core.arguments import Shape
from jconv.core.geometry import Geometry
from jconv.core.layouts import Layout
from jconv.core.mesh_axes import MeshAxes
from jconv.core.operands import Operands, Outputs

ConvKind = Literal["forward", "input_grad", "filter_grad"]
# What an array is shaped like. A gradient is shaped like its tensor, so ``dy`` is a "y".
Tensor = Literal["x", "w", "y", "channel_vector", "first_valid_tap", "transformed_weights"]

# Each pass computes one of the tensors x, w and y from the other two, its lhs and its rhs.
INPUT_TENSORS: dict[ConvKind, tuple[Tensor, Tensor]] = {
    "forward": ("x", "w"),
    "input_grad": ("y", "w"),
    "filter_grad": ("x", "y"),
}
OUTPUT_TENSORS: dict[ConvKind, Tensor] = {"forward": "y", "input_grad": "x", "filter_grad": "w"}
CONV_KINDS = tuple(INPUT_TENSORS)


@dataclasses.dataclass(frozen=True)
class WeightTransformInfo:
    """Describes the arrays that an algorithm has precomputed from constant weights.

    Attributes:
        algorithm: The name of the only algorithm that can read them.
        weight_key: The :meth:`Problem.get_weight_key` of the passes that they are valid for.
        types: The shape and dtype of each array.
    """

    algorithm: str
    weight_key: Problem
    types: tuple[jax.ShapeDtypeStruct, ...] = ()


@dataclasses.dataclass(frozen=True)
class Problem:
    """What an algorithm is asked to compute. Its fields determine its operands and outputs.

    ``forward`` and ``input_grad`` give ``activation(product + bias + residual)``, where the product
    is the convolution of lhs and rhs. ``filter_grad`` gives ``dw``.

    Attributes:
        conv_kind: Which of the three passes it is.
        geometry: The sizes of the forward direction.
        dtype: That of lhs and rhs. A bias and its gradient have the accumulator's dtype.
        out_dtype: That of the result, and of a residual unless the result is requantized.
        requantization_mode: How a forward pass on integers scales its sums to ``out_dtype``.
        returns_preactivation: Whether the activation's argument is an output too.
        activation_grad: The activation by whose derivative a filter gradient first multiplies
            ``dy``. Such a pass exists only while a backward pass is lowered.
        returns_preactivation_grad: Whether that product is an output too.
        returns_bias_grad: Whether a filter gradient returns the bias gradient too.
        is_segmented: Whether ``first_valid_tap`` masks the taps that cross a segment boundary.
            Such a pass is 1-D and depthwise, with stride 1 and no ``activation_grad``.
        weight_transform: Describes ``transformed_weights``, if the weights are prepared.
        memory_layout: The caller's axis order, in which a kernel can access arrays without a copy.
        fast_math: Whether an algorithm that does not compute a direct sum is permitted.
        mesh_axes: Those given to ``jconv.sharded``. They are removed before an algorithm runs.
    """

    conv_kind: ConvKind
    geometry: Geometry
    dtype: np.dtype
    out_dtype: np.dtype
    precision: lax.Precision = lax.Precision.DEFAULT
    has_bias: bool = False
    has_residual: bool = False
    activation: Activation | None = None
    requantization_mode: requantization.RequantizationMode | None = None
    returns_preactivation: bool = False
    activation_grad: Activation | None = None
    returns_preactivation_grad: bool = False
    returns_bias_grad: bool = False
    is_segmented: bool = False
    weight_transform: WeightTransformInfo | None = None
    memory_layout: Layout | None = None
    fast_math: bool = False
    mesh_axes: MeshAxes | None = None

    @property
    def role(self) -> ConvKind:
        """``conv_kind``, under the name that the result of ``jconv.explain`` documents."""
        return self.conv_kind

    @property
    def accumulator_dtype(self) -> np.dtype:
        return dtypes.get_accumulator_dtype(self.dtype)

    @property
    def sum_dtype(self) -> np.dtype:
        """The dtype of the result before it is requantized."""
        return self.accumulator_dtype if self.requantization_mode else self.out_dtype

    @property
    def result_tensor(self) -> Tensor:
        return OUTPUT_TENSORS[self.conv_kind]

    @property
    def bias_tensor(self) -> Tensor:
        """The tensor whose channels the bias, or its gradient, has."""
        return "x" if self.conv_kind == "input_grad" else "y"

    @functools.cached_property
    def operand_tensors(self) -> Operands[Tensor]:
        """What each operand is shaped like. It has the pytree structure of the operands."""
        param_count = requantization.count_requantization_params(self.requantization_mode)
        transformed_count = len(self.weight_transform.types) if self.weight_transform else 0
        params: tuple[Tensor, ...] = ("channel_vector",)
        transformed: tuple[Tensor, ...] = ("transformed_weights",)
        return Operands(
            *INPUT_TENSORS[self.conv_kind],
            bias="channel_vector" if self.has_bias else None,
            residual=self.result_tensor if self.has_residual else None,
            activation_residual="y" if self.activation_grad else None,
            first_valid_tap="first_valid_tap" if self.is_segmented else None,
            requantization_params=params * param_count,
            transformed_weights=transformed * transformed_count,
        )

    @functools.cached_property
    def output_tensors(self) -> Outputs[Tensor]:
        """What each output is shaped like. It has the pytree structure of the outputs."""
        return Outputs(
            self.result_tensor,
            preactivation=self.result_tensor if self.returns_preactivation else None,
            bias_grad="channel_vector" if self.returns_bias_grad else None,
            preactivation_grad="y" if self.returns_preactivation_grad else None,
        )

    def unflatten_operands[T](self, values: Iterable[T]) -> Operands[T]:
        """Names ``values``, which has one entry for each operand of the primitive."""
        return jax.tree.unflatten(jax.tree.structure(self.operand_tensors), values)

    def unflatten_outputs[T](self, values: Iterable[T]) -> Outputs[T]:
        """Names ``values``, which has one entry for each result of the primitive."""
        return jax.tree.unflatten(jax.tree.structure(self.output_tensors), values)

    def get_shape(self, tensor: Tensor) -> Shape:
        """The shape of any ``tensor`` but ``"transformed_weights"``."""
        if tensor == "channel_vector":
            return self.geometry.get_shape(self.bias_tensor)[-1:]
        if tensor == "first_valid_tap":
            return (*self.geometry.get_shape("y")[:-1], 1)
        return self.geometry.get_shape(tensor)

    def get_operand_types(self) -> Operands[jax.ShapeDtypeStruct]:
        """The shape and dtype of each operand."""
        tensors = self.operand_tensors._replace(transformed_weights=())
        types = jax.tree.map(lambda tensor: self._make_type(tensor, self.sum_dtype), tensors)
        return types._replace(
            lhs=self._make_type(tensors.lhs, self.dtype),
            rhs=self._make_type(tensors.rhs, self.dtype),
            transformed_weights=self.weight_transform.types if self.weight_transform else (),
        )

    def get_output_types(self) -> Outputs[jax.ShapeDtypeStruct]:
        """The shape and dtype of each output."""
        make_type = functools.partial(self._make_type, dtype=self.out_dtype)
        return jax.tree.map(make_type, self.output_tensors)

    def _make_type(self, tensor: Tensor, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        fixed_dtypes = {"channel_vector": self.accumulator_dtype, "first_valid_tap": np.int32}
        return jax.ShapeDtypeStruct(self.get_shape(tensor), fixed_dtypes.get(tensor, dtype))

    def replace_geometry(self, **changes: Any) -> Problem:
        """This pass with the fields ``changes`` of its geometry replaced."""
        return dataclasses.replace(self, geometry=dataclasses.replace(self.geometry, **changes))

    def strip_epilogue(self) -> Problem:
        """The product of lhs and rhs alone, without any fused operation or prepared weights."""
        return Problem(
            self.conv_kind,
            self.geometry,
            self.dtype,
            self.sum_dtype,
            self.precision,
            is_segmented=self.is_segmented,
            memory_layout=self.memory_layout,
            fast_math=self.fast_math,
            mesh_axes=self.mesh_axes,
        )

    def strip_weight_transform[T](self, operands: Operands[T]) -> tuple[Problem, Operands[T]]:
        """This pass and ``operands``, without the prepared ``transformed_weights``."""
        problem = dataclasses.replace(self, weight_transform=None)
        return problem, operands._replace(transformed_weights=())

    def get_weight_key(self) -> Problem:
        """What a weight transform depends on: this pass without its batch size and epilogue."""
        geometry = dataclasses.replace(self.geometry, batch=1)
        return Problem(self.conv_kind, geometry, self.dtype, self.dtype, self.precision)

    @property
    def fused_op_names(self) -> list[str]:
        """A description of each operation that the pass computes beside the product."""
        names = {
            "bias": self.has_bias,
            "residual": self.has_residual,
            f"{self.activation and self.activation.name}": self.activation,
            f"requantized to {self.out_dtype}": self.requantization_mode,
            f"{self.activation_grad and self.activation_grad.name} grad": self.activation_grad,
            "bias grad": self.returns_bias_grad,
            "preactivation grad": self.returns_preactivation_grad,
        }
        return [name for name, is_fused in names.items() if is_fused]

    def __str__(self) -> str:
        parts = [str(self.geometry), self.dtype.name]
        if self.is_segmented:
            parts.append("segmented")
        if self.weight_transform:
            parts.append("prepared")
        return f"{self.conv_kind}: {', '.join(parts + self.fused_op_names)}"


# Computes one pass that is known already, and computes any pass that it is given.
type PassFunction = Callable[[Operands[jax.Array]], Outputs[jax.Array]]
type PassRunner = Callable[[Problem, Operands[jax.Array]], Outputs[jax.Array]]
