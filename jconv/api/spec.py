"""A convolution described by its shapes alone."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax.typing import DTypeLike

from jconv.core import arguments, layouts, shape_inference
from jconv.core.arguments import Ints, Shape
from jconv.core.padding import Padding, Pads
from jconv.core.shape_inference import ConvShapes

_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class ConvSpec:
    """The shapes and costs of a convolution. The options are those of :func:`jconv.conv`.

    An int ``kernel_size`` takes its rank from ``layout``, or else assumes one batch axis.
    Named paddings stay names, so ``dataclasses.replace`` resolves them again.
    """

    input_shape: Ints
    features: int
    kernel_size: Ints
    stride: Ints = 1
    padding: Padding = "SAME"
    dilation: Ints = 1
    groups: int = 1
    layout: str | None = None
    kernel_layout: str | None = None

    if TYPE_CHECKING:  # set in __post_init__; not a field, so asdict() gives the arguments
        _shapes: ConvShapes = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        input_shape = arguments.check_int_sequence("input_shape", self.input_shape)
        if arguments.is_sequence(self.kernel_size):
            rank = len(arguments.check_int_sequence("kernel_size", self.kernel_size, minimum=1))
        else:
            rank = len(layouts.parse_layout(self.layout)[1] or input_shape[1:-1])
        kernel_size = arguments.check_per_axis_ints("kernel_size", self.kernel_size, max(rank, 1))
        features = arguments.check_int("features", self.features, minimum=1)
        options = shape_inference.check_options(
            (*kernel_size, 1, features), self.stride, self.padding, self.dilation, self.groups,
            self.layout, self.kernel_layout,
        )  # fmt: skip
        _, _, in_channels = options.layout.split_shape("input_shape", input_shape)
        shape_inference.check_groups_divide("groups", options.groups, in_channels, features)
        weight_shape = options.layout.from_canonical_weight_shape(
            (*kernel_size, in_channels // options.groups, features)
        )
        first_rule = options.padding[0]
        has_one_name = isinstance(first_rule, str) and set(options.padding) == {first_rule}
        canonical_fields = {
            "input_shape": input_shape,
            "features": features,
            "kernel_size": kernel_size,
            "stride": options.stride,
            "padding": first_rule if has_one_name else options.padding,
            "dilation": options.dilation,
            "groups": options.groups,
            "layout": self.layout and self.layout.upper(),
            "kernel_layout": self.kernel_layout and self.kernel_layout.upper(),
            "_shapes": shape_inference.infer_shapes(
                options, input_shape, weight_shape, "input_shape", "kernel_size"
            ),
        }
        for name, value in canonical_fields.items():
            object.__setattr__(self, name, value)

    @property
    def output_shape(self) -> Shape:
        """The output's shape, in the input's layout."""
        return self._shapes.get_shape("y")

    @property
    def kernel_shape(self) -> Shape:
        """The shape of the weights, in ``kernel_layout``."""
        return self._shapes.layout.from_canonical_weight_shape(self._shapes.geometry.get_shape("w"))

    @property
    def pads(self) -> Pads:
        """``(before, after)`` for each spatial axis."""
        return self._shapes.geometry.pads

    @property
    def num_params(self) -> int:
        """The number of weights, without a bias."""
        return math.prod(self.kernel_shape)

    @property
    def flops(self) -> int:
        """Two for each multiply-add of the forward pass, counting taps in the padding."""
        return self._shapes.geometry.flops

    def num_bytes(self, dtype: DTypeLike = "float32") -> int:
        """The bytes of the input, weights and output: the minimum that a forward pass moves."""
        element_count = sum(math.prod(self._shapes.geometry.get_shape(tensor)) for tensor in "xwy")
        return jnp.dtype(dtype).itemsize * element_count

    def __str__(self) -> str:
        name = f"{self.padding} = " if isinstance(self.padding, str) else ""
        kernel_layout = self.kernel_layout or self._shapes.layout.kernel_name
        rows = {
            "input": f"{self.input_shape} {self._shapes.layout.name}",
            "kernel": f"{self.kernel_shape} {kernel_layout}",
            "output": self.output_shape,
            "window": f"stride {self.stride}, dilation {self.dilation}, groups {self.groups}",
            "padding": f"{name}{self.pads}",
            "parameters": f"{self.num_params:,}",
            "FLOPs": f"{self.flops:,}",
            "bytes": f"{self.num_bytes():,} in float32",
        }
        return "\n".join(f"{label:<11}{value}" for label, value in rows.items())

    def to_json(self) -> str:
        return json.dumps({"version": _FORMAT_VERSION, **dataclasses.asdict(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> ConvSpec:
        # As bytes, so that a byte-order mark is skipped.
        fields = json.loads(text.encode() if isinstance(text, str) else text)
        if not isinstance(fields, dict):
            raise ValueError(f"text={text!r} must hold a JSON object, as to_json writes it")
        version = fields.pop("version", _FORMAT_VERSION)
        if version != _FORMAT_VERSION:
            raise ValueError(
                f"text has version={version!r}, but this jconv reads ConvSpec version "
                f"{_FORMAT_VERSION}; upgrade jconv"
            )
        try:
            return cls(**fields)
        except TypeError as error:
            raise ValueError(f"text does not describe a ConvSpec: {error}") from None
