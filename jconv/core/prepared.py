"""Constant weights, with everything that depends only on them precomputed."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.core import serialization
from jconv.core.arguments import Shape
from jconv.core.geometry import Geometry
from jconv.core.layouts import Layout
from jconv.core.problem import Problem, WeightTransformInfo
from jconv.core.shape_inference import ConvOptions

_FORMAT_VERSION = 1  # of the static fields in a serialized export


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    """What :func:`jconv.prepare` returns: a pytree that stands for ``w``.

    Attributes:
        w: The weights in the canonical layout, for any pass that the other fields do not serve.
        weight_sums: The sum for each output channel of 8-bit weights.
        transformed_weights: The arrays that ``weight_transform`` describes.
        fast_math: Applies to every call with these weights.
    """

    w: jax.Array
    weight_sums: jax.Array | None
    transformed_weights: tuple[jax.Array, ...]
    options: ConvOptions = dataclasses.field(metadata={"static": True})
    fast_math: bool = dataclasses.field(metadata={"static": True})
    weight_transform: WeightTransformInfo | None = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        serialization.register_with_flax(Prepared)

    @property
    def shape(self) -> Shape:
        """The shape of the weights that were prepared, in the caller's layout."""
        return self.options.layout.from_canonical_weight_shape(self.w.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.w.dtype

    def check_options(self, options: ConvOptions) -> None:
        """Raises ``ValueError`` unless a call's ``options`` are those given to ``prepare``."""
        for field in dataclasses.fields(options):
            expected, actual = getattr(self.options, field.name), getattr(options, field.name)
            if expected != actual:
                raise ValueError(
                    f"w was prepared with {field.name}={expected}, but this call has {actual}; "
                    "pass the same options to prepare and to the convolution"
                )

    def has_transform_for(self, problem: Problem) -> bool:
        """Whether ``transformed_weights`` are valid for ``problem``."""
        if self.weight_transform is None:
            return False
        types = tuple(
            jax.ShapeDtypeStruct(each.shape, each.dtype) for each in self.transformed_weights
        )
        is_same_layer = self.weight_transform.weight_key == problem.get_weight_key()
        return is_same_layer and self.weight_transform.types == types


def _encode_static_fields(static_fields: tuple[Any, ...]) -> bytes:
    """The JSON that an export stores. Its keys are literal, so a renamed field keeps its key."""
    options, fast_math, transform = static_fields
    stored = {
        "version": _FORMAT_VERSION,
        "channels_first": options.layout.channels_first,
        "kernel_axes": options.layout.kernel_axes,
        "stride": options.stride,
        "dilation": options.dilation,
        "padding": options.padding,
        "groups": options.groups,
        "fast_math": fast_math,
    }
    if transform:
        key = transform.weight_key
        stored["transform"] = {
            "algorithm": transform.algorithm,
            "input_shape": key.geometry.get_shape("x"),
            "weight_shape": key.geometry.get_shape("w"),
            "pads": key.geometry.pads,
            "dtype": key.dtype.name,
            "precision": key.precision.name,
            "types": [(each.shape, each.dtype.name) for each in transform.types],
        }
    return json.dumps(stored).encode()


def _decode_static_fields(data: bytes) -> tuple[Any, ...]:
    stored = _convert_lists(json.loads(data))
    if stored["version"] != _FORMAT_VERSION:
        raise ValueError(
            f"the export holds prepared weights of version {stored['version']}, but this jconv "
            f"reads version {_FORMAT_VERSION}; upgrade jconv"
        )
    stride, dilation, groups = stored["stride"], stored["dilation"], stored["groups"]
    layout = Layout(len(stride), stored["channels_first"], stored["kernel_axes"])
    options = ConvOptions(layout, stride, dilation, stored["padding"], groups)
    if "transform" not in stored:
        return options, stored["fast_math"], None
    transform = stored["transform"]
    input_shape, weight_shape = transform["input_shape"], transform["weight_shape"]
    geometry = Geometry(
        input_shape[0], input_shape[1:-1], input_shape[-1], weight_shape[-1], weight_shape[:-2],
        stride, dilation, transform["pads"], groups,
    )  # fmt: skip
    dtype = jnp.dtype(transform["dtype"])
    key = Problem("forward", geometry, dtype, dtype, lax.Precision[transform["precision"]])
    types = tuple(jax.ShapeDtypeStruct(shape, name) for shape, name in transform["types"])
    return options, stored["fast_math"], WeightTransformInfo(transform["algorithm"], key, types)


def _convert_lists(value: Any) -> Any:
    """A decoded JSON ``value`` with tuples in place of its lists, at any depth."""
    if isinstance(value, dict):
        return {key: _convert_lists(entry) for key, entry in value.items()}
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value


jax.export.register_pytree_node_serialization(
    Prepared,
    serialized_name="jconv.Prepared",
    serialize_auxdata=_encode_static_fields,
    deserialize_auxdata=_decode_static_fields,
)
