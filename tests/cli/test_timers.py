"""The timers that `jconv bench` uses on each platform."""

import itertools
import types

from jconv.autotuning import timing


def test_functions_are_interleaved_and_a_slow_one_stops_early(monkeypatch):
    # Each reading of the clock advances it by a second, so every round has one call per function.
    clock = types.SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr(timing, "time", clock)
    call_order = []

    def record_call(seconds):
        call_order.append(seconds)
        return seconds

    assert timing.Timer("fake", record_call).benchmark_interleaved([0.001, 0.6]) == [0.001, 0.6]
    assert call_order == [0.001, 0.6, 0.001, 0.6, 0.001, 0.001, 0.001]


def test_gpu_timer_uses_cupti_and_falls_back_to_wall_time(monkeypatch):
    from jax.experimental.mosaic.gpu import profiler

    def set_cupti_result(milliseconds):
        def wrap_function(self, function):
            return lambda *args: (function(*args), milliseconds)

        monkeypatch.setattr(profiler.Cupti, "measure", wrap_function)

    set_cupti_result(None)
    assert timing.get_platform_timer("cuda").name.startswith("wall time, as CUPTI failed")
    set_cupti_result(2.0)
    timer = timing.get_platform_timer("cuda")
    assert (timer.name, timer.benchmark_interleaved([abs], 1)) == ("device time", [0.002])


def test_queued_timer_returns_the_time_per_call(monkeypatch):
    calls = []
    clock = types.SimpleNamespace(perf_counter=lambda: 2.0 * len(calls))
    monkeypatch.setattr(timing, "time", clock)
    assert timing.QUEUED_TIMER.time_call(calls.append, None) == 2
    assert len(calls) > 1
