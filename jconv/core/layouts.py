"""The caller's axis orders, and conversion to the canonical one: NHWC and HWIO at any rank."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jconv.core.arguments import Shape

_SPATIAL_LETTERS = {1: ("W", "L", "H"), 2: ("HW",), 3: ("DHW",)}
_IS_CHANNELS_FIRST_BY_NAME = {"CHANNELS_LAST": False, "CHANNELS_FIRST": True}


def parse_layout(layout: str | None) -> tuple[bool, str | None]:
    """Whether ``layout`` has the channels first, and its spatial letters if it has any."""
    if layout is None:
        return False, None
    if not isinstance(layout, str):
        raise TypeError(f'layout={layout!r} must be a name such as "NHWC" or "NCHW"')
    name = layout.upper()
    if name in _IS_CHANNELS_FIRST_BY_NAME:
        return _IS_CHANNELS_FIRST_BY_NAME[name], None
    match = re.fullmatch(r"N?(?:C([^NCIO]+)|([^NCIO]+)C)", name)
    letters = (match[1] or match[2]) if match else ""
    are_distinct = letters.isalpha() and len(set(letters)) == len(letters)
    if not (match and are_distinct and letters in _SPATIAL_LETTERS.get(len(letters), (letters,))):
        raise ValueError(
            f'layout={layout!r} is unknown; choose "NWC", "NHWC", "NDHWC", "NCW", "NCHW" or '
            '"NCDHW", or "channels_last" or "channels_first" at any rank'
        )
    return bool(match[1]), letters


@dataclasses.dataclass(frozen=True)
class Layout:
    """The order of the axes of the input and output, and of the weights."""

    rank: int
    channels_first: bool
    kernel_axes: Shape  # the caller's axis for each axis of HWIO

    @classmethod
    def from_names(cls, rank: int, layout: str | None, kernel_layout: str | None) -> Layout:
        """The layout for the arguments of :func:`jconv.conv`, with ``rank`` spatial axes."""
        channels_first, letters = parse_layout(layout)
        if letters and len(letters) != rank:
            raise ValueError(
                f"layout={layout!r} has {len(letters)} spatial axes but the kernel has {rank}; "
                f"use {cls(rank, channels_first, ()).name!r}, or a kernel with "
                f"{len(letters) + 2} axes"
            )
        if kernel_layout is None:
            axes = (*range(2, rank + 2), 1, 0) if channels_first else tuple(range(rank + 2))
            return cls(rank, channels_first, axes)
        if not isinstance(kernel_layout, str):
            raise TypeError(f'kernel_layout={kernel_layout!r} must be a name such as "HWIO"')
        name = kernel_layout.upper()
        spatial_names = _SPATIAL_LETTERS.get(rank) or (letters or re.sub("[IO]", "", name)[:rank],)
        for order in (spatial + "IO" for spatial in spatial_names):
            if sorted(order) == sorted(name) and len(set(name)) == rank + 2:
                return cls(rank, channels_first, tuple(map(name.index, order)))
        raise ValueError(
            f"kernel_layout={kernel_layout!r} does not name the {rank + 2} axes of a {rank}-D "
            f"kernel; use each letter of {spatial_names[0] + 'IO'!r} once, in any order"
        )

    @property
    def name(self) -> str:
        if self.rank not in _SPATIAL_LETTERS:
            return "channels_first" if self.channels_first else "channels_last"
        spatial = _SPATIAL_LETTERS[self.rank][0]
        return f"NC{spatial}" if self.channels_first else f"N{spatial}C"

    @property
    def kernel_name(self) -> str:
        """The ``kernel_layout``, with a dot for each spatial axis that has no letter."""
        letters = _SPATIAL_LETTERS.get(self.rank, ["." * self.rank])[0] + "IO"
        return "".join(letters[self.kernel_axes.index(axis)] for axis in range(len(letters)))

    def get_memory_layout(self) -> Layout | None:
        """This layout as a hint for kernels, or None if it is the canonical one."""
        is_canonical = not self.channels_first and self.kernel_axes == tuple(range(self.rank + 2))
        return None if is_canonical else self

    def split_shape(self, name: str, shape: Shape) -> tuple[Shape, Shape, int]:
        """The batch axes, the spatial axes and the channels in the ``shape`` of array ``name``."""
        if len(shape) <= self.rank:
            raise ValueError(
                f"{name} has shape {shape}, but a {self.rank}-D convolution needs at least "
                f'{self.rank + 1} axes in layout "{self.name}"; is the channel axis missing?'
            )
        batch, rest = shape[: -self.rank - 1], shape[-self.rank - 1 :]
        return (batch, rest[1:], rest[0]) if self.channels_first else (batch, rest[:-1], rest[-1])

    def join_shape[T](self, batch: Sequence[T], size: Sequence[T], channels: T) -> tuple[T, ...]:
        """The shape with the axes ``batch``, the spatial axes ``size``, and ``channels``."""
        return (*batch, channels, *size) if self.channels_first else (*batch, *size, channels)

    def to_canonical_input(self, x: jax.Array) -> jax.Array:
        batch, size, channels = self.split_shape("x", x.shape)
        x = jnp.moveaxis(x, len(batch), -1) if self.channels_first else x
        return x.reshape(math.prod(batch), *size, channels)

    def from_canonical_output(self, x: jax.Array, batch: Shape) -> jax.Array:
        x = x.reshape(*batch, *x.shape[1:])
        return jnp.moveaxis(x, -1, len(batch)) if self.channels_first else x

    def to_canonical_weight_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.kernel_axes)

    def from_canonical_weight_shape(self, shape: Shape) -> Shape:
        return tuple(shape[self.kernel_axes.index(axis)] for axis in range(len(shape)))

    def to_canonical_weights(self, w: jax.Array) -> jax.Array:
        return w.transpose(self.kernel_axes)

    def from_canonical_weights(self, w: jax.Array) -> jax.Array:
        return w.transpose(self.from_canonical_weight_shape(tuple(range(w.ndim))))
