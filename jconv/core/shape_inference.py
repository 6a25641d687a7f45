"""From a call's shapes and options to a :class:`Geometry`, or to an error that names the cause."""

from __future__ import annotations

import dataclasses
import math
import operator

from jconv.core import arguments, padding
from jconv.core.arguments import Ints, Shape
from jconv.core.geometry import Geometry, get_dilated_size
from jconv.core.layouts import Layout
from jconv.core.padding import Padding, PaddingRule


@dataclasses.dataclass(frozen=True)
class ConvOptions:
    """The checked options of a convolution, which do not depend on the input's size."""

    layout: Layout
    stride: Shape
    dilation: Shape
    padding: tuple[PaddingRule, ...]
    groups: int


@dataclasses.dataclass(frozen=True)
class ConvShapes:
    """A call's geometry, and how the caller's arrays map to the canonical layout.

    Attributes:
        batch_shape: The caller's batch axes, whose product is ``geometry.batch``.
    """

    geometry: Geometry
    layout: Layout
    batch_shape: Shape

    def get_shape(self, tensor: str) -> Shape:
        """The shape of the ``tensor`` ``"x"`` or ``"y"`` in the caller's layout."""
        _, *size, channels = self.geometry.get_shape(tensor)
        return self.layout.join_shape(self.batch_shape, size, channels)

    def check_output_grad_shape(self, shape: Shape) -> None:
        if shape != self.get_shape("y"):
            raise ValueError(
                f"dy has shape {shape}, but this convolution's output has shape "
                f"{self.get_shape('y')}; pass the stride, padding, dilation and layout of the "
                "forward call"
            )


def check_options(
    weight_shape: Shape,
    stride: Ints = 1,
    padding_argument: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    layout: str | None = None,
    kernel_layout: str | None = None,
    weight_name: str = "w",
) -> ConvOptions:
    """The options of :func:`jconv.conv`, for the rank that ``weight_shape`` implies."""
    if len(weight_shape) < 3:
        raise ValueError(
            f"{weight_name} has shape {weight_shape}, but a kernel needs spatial axes and two "
            "channel axes, such as (3, 3, channels // groups, features)"
        )
    rank = len(weight_shape) - 2
    return ConvOptions(
        Layout.from_names(rank, layout, kernel_layout),
        arguments.check_per_axis_ints("stride", stride, rank),
        arguments.check_per_axis_ints("dilation", dilation, rank),
        padding.canonicalize_padding(padding_argument, rank),
        arguments.check_int("groups", groups, minimum=1),
    )


def infer_shapes(
    options: ConvOptions,
    input_shape: Shape,
    weight_shape: Shape,
    input_name: str = "x",
    weight_name: str = "w",
    upsample: Shape | None = None,
) -> ConvShapes:
    """The shapes of a convolution of ``input_shape`` with ``weight_shape``, in the caller's layout.

    ``input_name`` and ``weight_name`` are the arguments that an error refers to. With the factors
    ``upsample``, the result describes the enlarged input.
    """
    layout, groups = options.layout, options.groups
    batch_shape, input_size, in_channels = layout.split_shape(input_name, input_shape)
    if upsample:
        input_size = tuple(map(operator.mul, input_size, upsample))
    kernel_size, group_in_channels, out_channels = _split_weight_shape(
        options, weight_name, weight_shape
    )
    if in_channels != group_in_channels * groups:
        hint = _get_in_channel_hint(
            groups, in_channels, weight_name, weight_shape, group_in_channels
        )
        raise _make_channel_error(
            layout, input_name, input_shape, weight_name, group_in_channels * groups, hint
        )
    windows = tuple(map(get_dilated_size, kernel_size, options.dilation))
    pads = tuple(
        map(padding.compute_pad_pair, options.padding, input_size, windows, options.stride)
    )
    geometry = Geometry(
        math.prod(batch_shape), input_size, in_channels, out_channels, kernel_size,
        options.stride, options.dilation, pads, groups,
    )  # fmt: skip
    axes = zip(geometry.padded_size, windows)
    if any(arguments.is_provably_true(operator.lt, size, window) for size, window in axes):
        raise ValueError(
            f"the kernel does not fit: {weight_name} covers {windows} at "
            f"dilation={options.dilation}, but {input_name} has size {input_size} in layout "
            f'"{layout.name}", and {geometry.padded_size} with padding={pads}; add padding or use '
            "a smaller kernel"
        )
    return ConvShapes(geometry, layout, batch_shape)


def infer_transposed_shapes(
    options: ConvOptions,
    input_shape: Shape,
    weight_shape: Shape,
    output_padding: Ints = 0,
    output_shape: Ints | None = None,
) -> ConvShapes:
    """The shapes of the convolution whose *output* has ``input_shape``: a transposed layer's."""
    layout = options.layout
    batch_shape, source_size, source_channels = layout.split_shape("x", input_shape)
    kernel_size, group_channels, expected_channels = _split_weight_shape(options, "w", weight_shape)
    if source_channels != expected_channels:
        hint = "w belongs to the convolution being transposed, so x's channels go on its axis O"
        raise _make_channel_error(layout, "x", input_shape, "w", expected_channels, hint)
    result_channels = group_channels * options.groups
    windows = tuple(map(get_dilated_size, kernel_size, options.dilation))
    if output_shape is not None:
        output_shape = _check_output_shape(layout, output_shape, batch_shape, result_channels)
    result_size = _infer_transposed_size(
        options, source_size, windows, output_padding, output_shape
    )

    pads = []
    axes = zip(options.padding, result_size, source_size, windows, options.stride)
    for rule, size, window_count, window, stride in axes:
        before, after = padding.compute_pad_pair(rule, size, window, stride)
        # An output_padding beyond the stride, which dilation allows, must not add a window.
        extra_windows = (size + before + after - window) // stride + 1 - window_count
        pads.append((before, after - extra_windows * stride))
    geometry = Geometry(
        math.prod(batch_shape), result_size, result_channels, source_channels, kernel_size,
        options.stride, options.dilation, tuple(pads), options.groups,
    )  # fmt: skip
    return ConvShapes(geometry, layout, batch_shape)


def _infer_transposed_size(
    options: ConvOptions,
    source_size: Shape,
    windows: Shape,
    output_padding: Ints,
    output_size: Shape | None,
) -> Shape:
    """The spatial size of a transposed layer's result."""
    extra = arguments.check_per_axis_ints("output_padding", output_padding, len(windows), minimum=0)
    bounds = list(
        map(
            _get_size_bounds,
            options.padding,
            source_size,
            windows,
            options.stride,
            options.dilation,
        )
    )
    if output_size is None:
        _check_output_padding(options, extra)
        output_size = tuple(
            maximum if padding.is_same_padding(rule) else minimum + amount
            for rule, (minimum, maximum), amount in zip(options.padding, bounds, extra)
        )
    elif any(extra):
        raise ValueError(f"output_padding={extra} and output_shape both set the size; pass one")
    elif not all(low <= size <= high for size, (low, high) in zip(output_size, bounds)):
        raise ValueError(
            f"output_shape={output_size} cannot come from x of size {source_size} at "
            f"stride={options.stride} and padding={options.padding}; the sizes must lie in "
            f"{bounds}, ends included"
        )
    if any(arguments.is_provably_true(operator.lt, size, 1) for size in source_size + output_size):
        raise ValueError(
            f"x of size {source_size} with padding={options.padding} leaves an output of size "
            f"{output_size}; use less padding or a larger input"
        )
    return output_size


def _get_size_bounds(
    rule: PaddingRule, source_size: int, window: int, stride: int, dilation: int
) -> tuple[int, int]:
    """The smallest and the largest size that a transposed layer can give along one axis."""
    if padding.is_same_padding(rule):
        return (source_size - 1) * stride + 1, source_size * stride
    pad_total = sum(padding.compute_pad_pair(rule, 1, window, stride))
    minimum = (source_size - 1) * stride + window - pad_total
    return minimum, minimum + max(stride, dilation) - 1


def _check_output_padding(options: ConvOptions, output_padding: Shape) -> None:
    axes = zip(options.padding, output_padding, options.stride, options.dilation)
    for rule, amount, stride, dilation in axes:
        if amount and padding.is_same_padding(rule):
            raise ValueError(
                f"output_padding={output_padding} has no room with padding={rule!r}, which already "
                "gives input * stride; pass padding as an int, or choose the size with output_shape"
            )
        if amount >= max(stride, dilation):
            raise ValueError(
                f"output_padding={output_padding} must be less than stride={options.stride} or "
                f"dilation={options.dilation} on each axis"
            )


def _check_output_shape(
    layout: Layout, output_shape: Ints, batch_shape: Shape, channels: int
) -> Shape:
    """The spatial sizes in ``output_shape``, which may be an int or a whole shape."""
    if not arguments.is_sequence(output_shape):
        return arguments.check_per_axis_ints("output_shape", output_shape, layout.rank)
    shape = arguments.check_int_sequence("output_shape", output_shape)
    size = shape if len(shape) <= layout.rank else layout.split_shape("output_shape", shape)[1]
    is_valid = len(size) == layout.rank and shape in (
        size,
        layout.join_shape(batch_shape, size, channels),
    )
    if not is_valid:
        template = ", ".join(
            map(str, layout.join_shape(batch_shape, ["_"] * layout.rank, channels))
        )
        raise ValueError(
            f"output_shape={shape} must be the {layout.rank} spatial sizes, "
            f"or the whole shape ({template})"
        )
    return size


def _split_weight_shape(options: ConvOptions, name: str, shape: Shape) -> tuple[Shape, int, int]:
    """The kernel size, the input channels of a group and the output channels in ``shape``."""
    *kernel_size, group_in_channels, out_channels = options.layout.to_canonical_weight_shape(shape)
    if 0 in kernel_size:
        raise ValueError(f"{name} has shape {shape}; each spatial size must be at least 1")
    if out_channels % options.groups != 0:
        raise ValueError(
            f"groups={options.groups} does not divide the {out_channels} features (axis O) of "
            f"{name}, whose shape is {shape}; check groups and kernel_layout"
        )
    return tuple(kernel_size), group_in_channels, out_channels


def _get_in_channel_hint(
    groups: int, in_channels: int, weight_name: str, weight_shape: Shape, group_in_channels: int
) -> str:
    """The likely reason why ``in_channels`` is not ``groups * group_in_channels``."""
    if in_channels % groups != 0:
        return f"groups={groups} does not divide {in_channels}"
    is_multiple = group_in_channels != 0 and in_channels % group_in_channels == 0
    if is_multiple and in_channels not in weight_shape:
        return f"did you mean groups={in_channels // group_in_channels}?"
    return (
        f"axis I of {weight_name}'s shape {weight_shape} must be channels / groups = "
        f"{in_channels // groups}; is kernel_layout right?"
    )


def _make_channel_error(
    layout: Layout, name: str, shape: Shape, weight_name: str, expected_channels: int, hint: str
) -> ValueError:
    """The error for an input ``shape`` without ``expected_channels``. Its layout may be wrong."""
    other_layout = dataclasses.replace(layout, channels_first=not layout.channels_first)
    if other_layout.split_shape(name, shape)[2] == expected_channels:
        hint = f'is {name} "{other_layout.name}"?'
    return ValueError(
        f'{name} has {layout.split_shape(name, shape)[2]} channels in layout "{layout.name}" but '
        f"{weight_name} expects {expected_channels}; {hint}"
    )


def check_groups_divide(name: str, groups: int, in_channels: int, out_channels: int) -> None:
    """For callers that build a weight shape from channel counts. ``name`` is their argument."""
    if in_channels % groups or out_channels % groups:
        raise ValueError(
            f"{name}={groups} must divide both the input's {in_channels} channels and "
            f"features={out_channels}"
        )
