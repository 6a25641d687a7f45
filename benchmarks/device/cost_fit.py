"""The fit of measured times to the cycles that the kernels' cost models estimate."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jconv.cli.terminal import JsonObject


class CostFit(NamedTuple):
    """``seconds = overhead_seconds + seconds_per_cycle * estimated_cycles``, for one kernel's pass.

    Attributes:
        median_error: Of that formula, relative to the measured time.
        first_config_efficiency: The geometric mean of the fastest config's time over that of the
            config with the lowest estimate; None unless several configs of a problem were timed.
    """

    algorithm: str
    conv_kind: str
    sample_count: int
    overhead_seconds: float
    seconds_per_cycle: float
    median_error: float
    first_config_efficiency: float | None


def get_device_seconds(record: JsonObject) -> float | None:
    """The sum of the kernel times in ``record``, if it was profiled."""
    return sum(seconds for _, seconds in record.get("launches", ())) or None


def fit_cost_models(records: Sequence[JsonObject]) -> list[CostFit]:
    """A fit for each algorithm and pass among the timed candidates in ``records``."""
    groups = collections.defaultdict(list)
    for record in records:
        if record.get("estimated_cycles") and record["status"] == "passed":
            groups[record["algorithm"], record["pass"]].append(record)
    return [_fit_samples(*key, samples) for key, samples in sorted(groups.items())]


def _fit_samples(algorithm: str, conv_kind: str, samples: Sequence[JsonObject]) -> CostFit:
    seconds = np.array([get_device_seconds(each) or each["seconds"] for each in samples])
    cycles = np.array([each["estimated_cycles"] for each in samples], float)
    # Each row is divided by its time, so that least squares minimizes the relative error.
    terms = np.stack([1 / seconds, cycles / seconds], axis=1)
    coefficients, _, rank, _ = np.linalg.lstsq(terms, np.ones(len(samples)))
    if rank < 2 or coefficients.min() < 0:
        coefficients = np.array([0, terms[:, 1].sum() / (terms[:, 1] ** 2).sum()])
    overhead_seconds, seconds_per_cycle = map(float, coefficients)
    median_error = float(np.median(abs(terms @ coefficients - 1)))

    seconds_by_problem: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for sample, sample_seconds in zip(samples, seconds):
        seconds_by_problem[sample["problem"]][sample["rank"]] = sample_seconds
    efficiencies = [
        min(by_rank.values()) / by_rank[0]
        for by_rank in seconds_by_problem.values()
        if 0 in by_rank and len(by_rank) > 1
    ]
    efficiency = statistics.geometric_mean(efficiencies) if efficiencies else None
    return CostFit(
        algorithm, conv_kind, len(samples), overhead_seconds, seconds_per_cycle, median_error,
        efficiency,
    )  # fmt: skip
