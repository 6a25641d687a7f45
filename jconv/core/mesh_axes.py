"""``jconv.sharded``: the caller's annotation of how convolutions are split over an Auto mesh."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

AxisNames = tuple[Hashable, ...]  # the mesh axes that one axis of an array is split over
SpecEntry = str | Sequence[str] | None


class MeshAxes(NamedTuple):
    """The arguments of :func:`sharded`, checked."""

    batch: AxisNames
    spatial: tuple[AxisNames, ...]
    features: AxisNames

    @property
    def all_names(self) -> AxisNames:
        return sum(self.spatial, self.batch) + self.features


# Its value is a MeshAxes or None, and is part of the key of jit's caches.
annotated_axes: Any = jax.make_user_context(None)


@contextlib.contextmanager
def sharded(
    batch: SpecEntry = None,
    *,
    spatial: str | Sequence[SpecEntry] | None = None,
    features: SpecEntry = None,
) -> Iterator[None]:
    """A context that fixes how convolutions are split over an Auto mesh, in place of XLA's choice.

    It is also a decorator. It applies to the convolutions that are traced inside it and to their
    gradients, which are replicated over the mesh's other Auto axes. Without a mesh it does nothing.

    Args:
        batch: The mesh axis, or axes, that the batch is split over.
        spatial: Those of the first spatial axis, or a sequence with an entry for each spatial axis.
        features: Those of axis ``O`` of the weights.
    """
    spatial_entries = spatial if isinstance(spatial, (list, tuple)) else [spatial]
    axes = MeshAxes(
        _check_axis_names("batch", batch),
        tuple(_check_axis_names("spatial", entry) for entry in spatial_entries),
        _check_axis_names("features", features),
    )
    if len(set(axes.all_names)) < len(axes.all_names):
        raise ValueError(
            f"batch={batch!r}, spatial={spatial!r} and features={features!r} name a mesh axis "
            "twice; each can split only one axis of an array"
        )
    with annotated_axes(axes):
        yield


def get_axis_names(entry: Any) -> AxisNames:
    """The mesh axes in one ``entry`` of a ``PartitionSpec``."""
    if entry is None:
        return ()
    return tuple(entry) if isinstance(entry, (list, tuple)) else (entry,)


def _check_axis_names(option: str, entry: Any) -> AxisNames:
    if not all(isinstance(name, str) for name in get_axis_names(entry)):
        raise TypeError(f'{option}={entry!r} must be the name of a mesh axis, such as "data"')
    return get_axis_names(entry)
