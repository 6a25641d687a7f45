"""Fake Pallas kernels for the CPU, and a fake timer. As a script, a worker that has both."""

import os
import re
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jconv import algorithms
from jconv.algorithms import Algorithm
from jconv.autotuning import timing, worker

COMMAND = [sys.executable, __file__]
_run_lax = algorithms.ALGORITHMS["lax"].run


class FakeConfig(NamedTuple):
    name: str
    estimated_cycles: float

    def __str__(self):
        return self.name


_CONFIGS = [FakeConfig("first", 100.0), FakeConfig("fastest", 200.0)]


def _corrupt_one_element(*args):
    outputs = _run_lax(*args)
    return outputs._replace(result=_perturb_last_element(outputs.result))


def _perturb_last_element(array):
    return array.at[(-1,) * array.ndim].add(abs(array).max() / 8)


def _return_nans(*args):
    return jax.tree.map(lambda array: array * float("nan"), _run_lax(*args))


def _run_backward(problem, target, saved, output_grad):
    return problem.run_separately(
        lambda each, operands: _run_lax(each, target, operands), saved, output_grad
    )


def _corrupt_one_gradient_element(*args):
    gradients = _run_backward(*args)
    return gradients._replace(weights=jax.tree.map(_perturb_last_element, gradients.weights))


def _raise_error(*args):
    raise RuntimeError("an illegal instruction")


def _raise_out_of_memory(*args):
    raise RuntimeError("RESOURCE_EXHAUSTED: failed to allocate")


def _use_large_workspace(*args):
    outputs = _run_lax(*args)
    result = outputs.result
    workspace = jnp.sort(jnp.sin(result.sum() + jnp.arange(10**8, dtype=result.dtype)))
    return outputs._replace(result=result + 0 * workspace[0])


def _run_with_config(*args, config):
    print("output that must not corrupt the worker's responses")
    with jax.named_scope(f"jconv_{config}_config"):
        return _run_lax(*args)


def _get_unsupported_reason(problem, target):
    return "is too large" if problem.geometry.flops > 1e5 else None


def _make_kernel(name, run, **fields):
    return Algorithm(name, run, _get_unsupported_reason, kernel_platform="cpu", **fields)


KERNELS = {
    kernel.name: kernel
    for kernel in (
        _make_kernel("wrong", _corrupt_one_element),
        _make_kernel("nan", _return_nans),
        _make_kernel("crashes", lambda *_: os._exit(11)),
        _make_kernel("raises", _raise_error),
        _make_kernel("hangs", lambda *_: time.sleep(600)),
        _make_kernel("out_of_memory", _raise_out_of_memory),
        _make_kernel("large_workspace", _use_large_workspace),
        _make_kernel("slow", _run_lax),
        _make_kernel("equal_speed", _run_lax),
        _make_kernel("correct", _run_lax),
        _make_kernel("multi_config", _run_with_config, get_configs=lambda *_: _CONFIGS),
        _make_kernel("fused_backward", _run_lax, run_backward=_run_backward),
        _make_kernel("wrong_backward", _run_lax, run_backward=_corrupt_one_gradient_element),
    )
}

# By the name of a kernel or a config; anything else takes 1 s. The incorrect kernels would be the
# fastest if they were timed.
_SECONDS = {
    "wrong": 0.1,
    "nan": 0.1,
    "fastest": 0.25,
    "correct": 0.5,
    "first": 0.8,
    "equal_speed": 0.99,
    "slow": 2.0,
}


class FakeTimer:
    """Looks up the time of each function by the named scopes in its HLO, without running it."""

    name = "fake time"

    def benchmark_interleaved(self, functions, *args, max_seconds_per_function=None):
        return [self._get_seconds(function) for function in functions]

    def _get_seconds(self, function):
        hlo = function.as_text() if isinstance(function, jax.stages.Compiled) else ""
        match = re.search(rf"jconv_({'|'.join(_SECONDS)})_", hlo)
        return _SECONDS[match[1]] if match else 1.0


if __name__ == "__main__":
    portable = {name: each for name, each in algorithms.ALGORITHMS.items() if not each.is_generated}
    algorithms.ALGORITHMS = KERNELS | portable
    timing.WALL_TIMER = FakeTimer()
    worker.serve_requests()
