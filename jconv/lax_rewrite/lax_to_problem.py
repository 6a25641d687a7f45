"""A general lax convolution as the pass that it computes: forward, or one of the gradients."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jconv.algorithms.common import tensor_ops
from jconv.core import dtypes, mesh_axes, padding
from jconv.core.activations import Activation
from jconv.core.arguments import Shape
from jconv.core.geometry import Geometry, get_dilated_size
from jconv.core.layouts import Layout
from jconv.core.padding import PadModes
from jconv.core.problem import ConvKind
from jconv.core.shape_inference import ConvShapes
from jconv.primitive import calling


def is_translatable(eqn: JaxprEqn) -> bool:
    """Whether jconv replaces the lax convolution ``eqn``. float8 and empty ones stay lax's."""
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    return not avals[-1].weak_type and all(
        aval.ndim > 2
        and 0 not in aval.shape
        and (aval.dtype.kind in "iufc" or aval.dtype == jnp.bfloat16)
        and not dtypes.is_float8(aval.dtype)
        and not (aval.sharding.spec.unreduced or aval.sharding.spec.reduced)
        for aval in avals
    )


@dataclasses.dataclass(frozen=True)
class LaxConv:
    """The parameters of a ``conv_general_dilated`` equation, and what has been fused with it.

    Attributes:
        leading_pads: The padding before each axis. The result's size determines the rest.
        mesh_axes: Those of ``jconv.sharded``, kept since it may be lowered outside that context.
        has_flipped_rhs: Whether rhs is given before the reversal of its taps.
        pad_modes: The mode of ``jnp.pad`` for each axis of lhs.
        upsample: The factors by which lhs is enlarged before it is padded.
        output_pooling: The size of the blocks of an input gradient that are summed, which is the
            gradient of an enlargement. ``result_aval`` has the sums.
        lhs_shape: What lhs is reshaped to, if it is given without some axes of size 1.
    """

    stride: Shape
    leading_pads: Shape
    lhs_dilation: Shape
    rhs_dilation: Shape
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int
    result_aval: ShapedArray
    mesh_axes: mesh_axes.MeshAxes | None
    options: calling.ComputeOptions
    pad_modes: PadModes
    upsample: Shape
    output_pooling: Shape
    lhs_shape: Shape | None = None
    has_flipped_rhs: bool = False
    activation: Activation | None = None

    @classmethod
    def from_equation(cls, eqn: JaxprEqn, fast_math: bool, implementation: str | None) -> LaxConv:
        params, rank = eqn.params, len(eqn.params["window_strides"])
        result_aval: Any = eqn.outvars[0].aval
        precision = dtypes.canonicalize_precision(params["precision"] or lax.Precision.DEFAULT)
        return cls(
            _convert_ints(params["window_strides"]),
            _convert_ints(before for before, _ in params["padding"]),
            _convert_ints(params["lhs_dilation"]),
            _convert_ints(params["rhs_dilation"]),
            lax.ConvDimensionNumbers(*map(_convert_ints, params["dimension_numbers"])),
            int(params["feature_group_count"]),
            int(params["batch_group_count"]),
            result_aval,
            mesh_axes.annotated_axes.value,
            calling.ComputeOptions(precision, result_aval.dtype, fast_math, implementation),
            pad_modes=("constant",) * rank,
            upsample=(1,) * rank,
            output_pooling=(1,) * rank,
        )

    @property
    def is_filter_grad(self) -> bool:
        """JAX's derivative rule exchanges the batch and the channels, and takes ``dy`` as rhs."""
        (batch_axis, channel_axis, *_), (_, contracted_axis, *_), _ = self.dimension_numbers
        return self.batch_group_count > 1 or (batch_axis > channel_axis and contracted_axis == 0)

    def __call__(self, lhs: Array, rhs: Array, bias: Array | None = None) -> Array:
        """The equation's result. A filter gradient has no bias, activation or flipped rhs."""
        lhs_spec, rhs_spec, out_spec = self.dimension_numbers
        lhs = lhs.reshape(self.lhs_shape) if self.lhs_shape else lhs
        result_size = tuple(self.result_aval.shape[axis] for axis in out_spec[2:])
        if self.is_filter_grad:
            x = lhs.transpose(lhs_spec[1], *lhs_spec[2:], lhs_spec[0])
            dy = rhs.transpose(rhs_spec[1], *rhs_spec[2:], rhs_spec[0])
            result = self._run_filter_grad(x, dy, result_size)
            result_axes = (*out_spec[2:], *out_spec[:2])
        else:
            x = lhs.transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
            w = rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
            result = self._run_layer(x, w, bias, result_size)
            result_axes = (out_spec[0], *out_spec[2:], out_spec[1])
        result = result.transpose(np.argsort(result_axes).tolist())
        if jax.typeof(result).sharding.spec != self.result_aval.sharding.spec:
            return jax.sharding.reshard(result, self.result_aval.sharding)
        return result

    def _run_layer(self, x: Array, w: Array, bias: Array | None, result_size: Shape) -> Array:
        """A forward or a transposed layer, on arrays in the canonical layout."""
        kernel_size, groups = w.shape[:-2], self.feature_group_count
        result_shape = _enlarge_shape((x.shape[0], *result_size, w.shape[-1]), self.output_pooling)
        has_plain_input = max(self.upsample) == 1 and padding.is_zero_padding(self.pad_modes)
        is_transposed = self.has_flipped_rhs or max(self.lhs_dilation) > 1
        if max(self.stride) == 1 and is_transposed and has_plain_input:
            if self.has_flipped_rhs:
                w = tensor_ops.transpose_filter(w, groups)
            else:
                w = tensor_ops.flip_and_transpose_filter(w, groups)
            pads = _get_adjoint_pads(self.leading_pads, kernel_size, self.rhs_dilation)
            geometry = _make_geometry(
                result_shape, x.shape, kernel_size,
                self.lhs_dilation, self.rhs_dilation, pads, groups,
            )  # fmt: skip
            return self._run_pass("input_grad", geometry, x, w, bias)
        x = self._dilate_input(x)
        w = lax.rev(w, range(len(kernel_size))) if self.has_flipped_rhs else w
        geometry = _make_geometry(
            _enlarge_shape(x.shape, self.upsample), result_shape, kernel_size,
            self.stride, self.rhs_dilation, self.leading_pads, groups,
        )  # fmt: skip
        return self._run_pass("forward", geometry, x, w, bias)

    def _run_filter_grad(self, x: Array, dy: Array, kernel_size: Shape) -> Array:
        # JAX's rule passes the layer's stride as rhs_dilation, and its dilation as the stride.
        groups, stride, dilation = self.feature_group_count, self.rhs_dilation, self.stride
        if groups > 1:  # gradients side by side, as vmap makes them
            x = lax.collapse(jnp.moveaxis(x.reshape(groups, -1, *x.shape[1:]), 0, -2), -2)
        groups *= self.batch_group_count
        if max(stride) == 1 < max(self.lhs_dilation):  # of a transposed layer, so x and dy swap
            pads = _get_adjoint_pads(self.leading_pads, kernel_size, dilation)
            geometry = _make_geometry(
                dy.shape, x.shape, kernel_size, self.lhs_dilation, dilation, pads, groups
            )
            return tensor_ops.flip_and_transpose_filter(
                self._run_pass("filter_grad", geometry, dy, x), groups
            )
        x = self._dilate_input(x)
        x_shape = _enlarge_shape(x.shape, self.upsample)
        geometry = _make_geometry(
            x_shape, dy.shape, kernel_size, stride, dilation, self.leading_pads, groups
        )
        return self._run_pass("filter_grad", geometry, x, dy)

    def _dilate_input(self, x: Array) -> Array:
        for axis, dilation in enumerate(self.lhs_dilation, start=1):
            x = tensor_ops.pad_axis(x, axis, 0, 0, dilation - 1) if dilation > 1 else x
        return x

    def _get_memory_layout(self, conv_kind: ConvKind) -> Layout:
        """The order in memory of the transposed views that a pass of ``conv_kind`` gets."""
        lhs_spec, (out_axis, in_axis, *tap_axes), out_spec = self.dimension_numbers
        batch_axis, channel_axis, *spatial_axes = lhs_spec
        rank = len(spatial_axes)
        if conv_kind == "filter_grad":
            channels_first = channel_axis < batch_axis < min(spatial_axes)
            return Layout(rank, channels_first, (*out_spec[2:], *out_spec[:2]))
        if conv_kind == "input_grad" and self.feature_group_count == 1:
            in_axis, out_axis = out_axis, in_axis
        channels_first = batch_axis < channel_axis < min(spatial_axes)
        return Layout(rank, channels_first, (*tap_axes, in_axis, out_axis))

    def _run_pass(
        self,
        conv_kind: ConvKind,
        geometry: Geometry,
        lhs: Array,
        rhs: Array,
        bias: Array | None = None,
    ) -> Array:
        shapes = ConvShapes(
            geometry, Layout.from_names(geometry.rank, None, None), (geometry.batch,)
        )
        # A bias has the result's dtype, which may differ from that of lhs and rhs.
        with jax.numpy_dtype_promotion("standard"), mesh_axes.annotated_axes(self.mesh_axes):
            return calling.run_convolution(
                conv_kind, shapes, lhs, rhs, self.options, bias=bias, activation=self.activation,
                memory_layout=self._get_memory_layout(conv_kind), pad_mode=self.pad_modes,
                upsample=self.output_pooling if conv_kind == "input_grad" else self.upsample,
            )  # fmt: skip


def _convert_ints(values: Iterable[Any]) -> Shape:
    """``values`` with Python ints in place of NumPy's. Symbolic sizes pass through."""
    return tuple(int(value) if isinstance(value, np.integer) else value for value in values)


def _enlarge_shape(shape: Shape, factors: Shape) -> Shape:
    """The canonical ``shape`` with its spatial sizes multiplied by ``factors``."""
    return (shape[0], *map(operator.mul, shape[1:-1], factors), shape[-1])


def _get_adjoint_pads(leading_pads: Shape, kernel_size: Shape, dilation: Shape) -> Shape:
    """The leading pads of the adjoint of a convolution with ``leading_pads``."""
    windows = map(get_dilated_size, kernel_size, dilation)
    return tuple(window - 1 - pad for window, pad in zip(windows, leading_pads))


def _make_geometry(
    x_shape: Shape,
    y_shape: Shape,
    kernel_size: Shape,
    stride: Shape,
    dilation: Shape,
    leading_pads: Shape,
    groups: int,
) -> Geometry:
    """The geometry with the trailing pads nearest to zero that give the output ``y_shape``."""
    input_size, pads = x_shape[1:-1], []
    for axis, before in enumerate(leading_pads):
        window = get_dilated_size(kernel_size[axis], dilation[axis])
        minimum = (y_shape[axis + 1] - 1) * stride[axis] + window - input_size[axis] - before
        after = jax.core.min_dim(jax.core.max_dim(minimum, 0), minimum + stride[axis] - 1)
        pads.append((before, after))
    return Geometry(
        x_shape[0], input_size, x_shape[-1], y_shape[-1], kernel_size,
        stride, dilation, tuple(pads), groups,
    )  # fmt: skip
