"""Which Python scalars of a call must be static, because the function needs their values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from jconv.lax_rewrite import static_values

Indices = frozenset[int]  # of leaves in the flattened arguments


def find_static_indices(
    trace: Callable[[Indices], object], scalar_indices: Indices, candidates: Sequence[int]
) -> Indices:
    """The subset of ``scalar_indices`` that stays static when as many as possible are traced.

    ``trace(static_indices)`` traces the function or raises. Only ``candidates`` may be traced. They
    are bisected, so a few static scalars among many cost a logarithmic number of traces. An error
    with every scalar static is the function's own, and is raised.
    """

    def is_traceable(static_indices: Indices) -> bool:
        try:
            trace(static_indices)
        except Exception:  # code that needs a value fails on a tracer in many ways
            return False
        return True

    def bisect(static_indices: Indices, group: Sequence[int]) -> Indices:
        """``static_indices`` without what can be traced of ``group``, which cannot all be."""
        if len(group) <= 1:
            return static_indices
        middle = len(group) // 2
        for half in (group[:middle], group[middle:]):
            reduced = static_indices.difference(half)
            static_indices = reduced if is_traceable(reduced) else bisect(static_indices, half)
        return static_indices

    if candidates and is_traceable(minimal := scalar_indices.difference(candidates)):
        return minimal
    trace(scalar_indices)
    return bisect(scalar_indices, candidates)


class StaticIndexCache:
    """The results of :func:`find_static_indices` for the calls with one signature.

    Which scalars are needed can depend on the value of another, such as a flag. So a result is
    reused only where the static scalars have the values that it was found for: the function then
    takes the same path, and a new search would give the same result.
    """

    def __init__(self) -> None:
        self._values_by_indices: dict[Indices, set[Hashable]] = {}

    def get_indices(self, leaves: Sequence[object]) -> Indices | None:
        """The static indices for the flattened arguments ``leaves``, or None if unknown."""
        for indices, known_values in tuple(self._values_by_indices.items()):
            if _get_values(leaves, indices) in known_values:
                return indices
        return None

    def add_indices(self, leaves: Sequence[object], indices: Indices) -> None:
        """Record ``indices`` as the static indices for the flattened arguments ``leaves``."""
        self._values_by_indices.setdefault(indices, set()).add(_get_values(leaves, indices))


def _get_values(leaves: Sequence[object], indices: Indices) -> Hashable:
    return tuple(static_values.make_static_value(leaves[index]).key for index in sorted(indices))
