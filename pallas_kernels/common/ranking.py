"""Ranking of kernel configs. Cost estimates are in cycles of one core, and are not calibrated."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable


def rank_configs[Config](
    configs: Iterable[Config],
    get_family: Callable[[Config], Hashable],
    get_cost: Callable[[Config], float] = operator.attrgetter("cycles"),
) -> list[Config]:
    """Keep the one of ``configs`` with the lowest ``get_cost`` for each value of ``get_family``.

    The result is sorted by increasing cost.
    """
    cheapest_by_family: dict[Hashable, Config] = {}
    for config in sorted(configs, key=get_cost):
        cheapest_by_family.setdefault(get_family(config), config)
    return list(cheapest_by_family.values())
