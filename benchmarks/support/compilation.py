"""Ahead-of-time compilation of the functions that a benchmark times."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jconv.autotuning import timing

BoundCall = Callable[[], Any]  # a compiled function with its arguments bound


class CompiledCall(NamedTuple):
    call: BoundCall
    compile_seconds: float  # including tracing and lowering
    peak_bytes: int


def compile_call(function: Callable[..., Any], *args: Any) -> CompiledCall:
    """Compile ``function(*args)`` without running it."""
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    compile_seconds = time.perf_counter() - start
    return CompiledCall(
        functools.partial(compiled, *args), compile_seconds, get_peak_bytes(compiled)
    )


def get_peak_bytes(compiled: jax.stages.Compiled) -> int:
    """Return the size of XLA's buffers for the arguments, the results and the temporaries."""
    memory = compiled.memory_analysis()
    assert memory is not None
    return (
        memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        + memory.temp_size_in_bytes
        - memory.alias_size_in_bytes
    )


def time_calls(calls: Sequence[BoundCall], max_seconds_per_call: float = 1.0) -> list[float]:
    """Run each of ``calls`` once, then return their median seconds from interleaved timing."""
    for call in calls:
        jax.block_until_ready(call())
    return timing.WALL_TIMER.benchmark_interleaved(
        calls, max_seconds_per_function=max_seconds_per_call
    )
