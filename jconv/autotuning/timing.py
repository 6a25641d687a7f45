"""Timers for compiled functions."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

_ROUND_COUNT = 5
_QUEUED_CALL_COUNT = 10
_PROFILED_CALL_COUNT = 3
MAX_KERNEL_NAME_LENGTH = 100


class LaunchTime(NamedTuple):
    """The device time of one launch of a GPU kernel."""

    kernel_name: str
    seconds: float


@dataclasses.dataclass(frozen=True)
class Timer:
    """A method of timing: ``time_call(function, *args)`` returns the seconds of one call."""

    name: str
    time_call: Callable[..., float]
    round_seconds: float = 0.04  # for which each function is called repeatedly in a round

    def benchmark_interleaved(
        self,
        functions: Sequence[Callable[..., object]],
        *args: object,
        max_seconds_per_function: float = 1.0,
    ) -> list[float]:
        """The median seconds of each of the compiled, warmed-up ``functions`` on ``args``.

        They run in alternating rounds, so that drift in the machine's speed affects all equally.
        A function is dropped from later rounds once it has run for ``max_seconds_per_function``.
        """
        samples: list[list[float]] = [[] for _ in functions]
        for _ in range(_ROUND_COUNT):
            for function, seconds in zip(functions, samples):
                round_end = time.perf_counter() + self.round_seconds
                while sum(seconds) < max_seconds_per_function:
                    seconds.append(self.time_call(function, *args))
                    if time.perf_counter() > round_end:
                        break
        return [statistics.median(seconds) for seconds in samples]


def _time_blocking_call(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def _time_queued_calls(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    for _ in range(_QUEUED_CALL_COUNT - 1):
        function(*args)
    jax.block_until_ready(function(*args))
    return (time.perf_counter() - start) / _QUEUED_CALL_COUNT


def _time_gpu_kernels(function: Callable[..., object], *args: object) -> float:
    from jax.experimental.mosaic.gpu import profiler

    # CUPTI stays attached, as attaching it again for every call is slow.
    _, milliseconds = profiler.Cupti(finalize=False).measure(function)(*args)
    if milliseconds is None:
        raise RuntimeError("CUPTI recorded no kernel")
    return milliseconds / 1e3


WALL_TIMER = Timer("wall time", _time_blocking_call)
# As in a program, launches overlap with the device's work, and waiting for the host counts. Its
# rounds are short, as each sample is already a mean and a network has hundreds of candidates.
QUEUED_TIMER = Timer("wall time of queued calls", _time_queued_calls, round_seconds=0.01)


def get_wall_timer(platform: str) -> Timer:
    """The timer that includes the host's time: of queued calls, unless ``platform`` is the CPU."""
    return WALL_TIMER if platform == "cpu" else QUEUED_TIMER


def profile_launches(
    platform: str, function: Callable[..., object], *args: object
) -> list[LaunchTime]:
    """The median time of each kernel of ``function(*args)``; empty unless CUPTI works."""
    if platform != "cuda":
        return []
    from jax.experimental.mosaic.gpu import profiler

    profile_call = profiler.Cupti(finalize=False).measure(function, aggregate=False)
    try:
        calls = [profile_call(*args)[1] or [] for _ in range(_PROFILED_CALL_COUNT)]
    except Exception:  # the profiler's native code raises many exception types
        return []
    complete_calls = [call for call in calls if len(call) == max(map(len, calls))]
    return [
        LaunchTime(
            samples[0][0][:MAX_KERNEL_NAME_LENGTH],
            statistics.median(milliseconds for _, milliseconds in samples) / 1e3,
        )
        for samples in zip(*complete_calls)
    ]


def get_platform_timer(platform: str) -> Timer:
    """The sum of kernel times if ``platform`` is ``"cuda"`` and CUPTI works, or else wall time."""
    if platform != "cuda":
        return get_wall_timer(platform)
    try:
        _time_gpu_kernels(jax.jit(jax.numpy.cos), jax.numpy.ones(1024))
    except Exception as error:  # the profiler's native code raises many exception types
        return Timer(f"wall time, as CUPTI failed: {error}", _time_blocking_call)
    return Timer("device time", _time_gpu_kernels)
