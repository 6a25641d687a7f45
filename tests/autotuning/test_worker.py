"""The worker subprocess: isolation of faulty kernels, and the configuration that it inherits."""

import os
import sys
import time

import jax
import pytest

import jconv
from jconv import algorithms
from jconv.autotuning import benchmark_runner, cache, worker
from jconv.core.target import Target
from tests.autotuning.conftest import ARGS, forbid_worker, list_timing_files, lower_conv

TIMEOUT_SECONDS = 60


def get_worker_state():
    (device,) = jax.numpy.ones(1).devices()
    memory_variables = {name: value for name, value in os.environ.items() if "CLIENT_" in name}
    return device.id, jax.config.values["jax_cuda_visible_devices"], memory_variables


def raise_error(message):
    raise RuntimeError(message)


def allocate_in_new_process_only():
    if os.environ.get("HAS_ALLOCATED"):
        raise_error("RESOURCE_EXHAUSTED: the allocator's regions are too small")
    os.environ["HAS_ALLOCATED"] = "1"
    return os.getpid()


def test_request_that_runs_out_of_memory_is_retried_in_a_new_worker():
    request = "cpu", TIMEOUT_SECONDS, allocate_in_new_process_only
    assert worker.run_in_worker(*request) != worker.run_in_worker(*request)


def test_crash_fails_only_its_own_candidate(install_validated, monkeypatch):
    install_validated("crashes", "multi_config")
    monkeypatch.setattr(benchmark_runner.os, "cpu_count", lambda: 2)  # compiled in one batch
    selected = lower_conv()
    assert (selected.algorithm, selected.setting) == ("multi_config", "first")
    assert "exited with code 11" in dict(selected.rejected)["crashes"]


def test_hang_is_cached_as_a_failure(install_fake_kernels, monkeypatch):
    install_fake_kernels("hangs")
    monkeypatch.setattr(benchmark_runner, "CANDIDATE_TIMEOUT_SECONDS", 1)
    with pytest.raises(ValueError, match="hangs: failed in autotuning: ran past its time limit"):
        lower_conv(implementation="pallas")
    forbid_worker(monkeypatch)
    with pytest.raises(ValueError, match="ran past its time limit"):
        lower_conv(implementation="pallas")


def test_worker_that_cannot_start_leaves_lax_and_no_record(install_validated, monkeypatch):
    install_validated("correct")
    monkeypatch.setattr(worker, "COMMAND", [sys.executable, "-c", "raise SystemExit(7)"])
    assert lower_conv().algorithm == "lax"
    assert not list_timing_files()
    with pytest.raises(OSError, match="did not start: exited with code 7"):
        jconv.autotune(jconv.conv, *ARGS)
    forbid_worker(monkeypatch)
    assert "the benchmark could not run" in dict(lower_conv().rejected)["correct"]


def test_worker_follows_the_parents_devices_but_not_its_memory_settings(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    memory_variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    original = jax.config.values["jax_cuda_visible_devices"]
    state = worker.run_in_worker("cpu", TIMEOUT_SECONDS, get_worker_state)
    assert state == (0, original, memory_variables)
    jax.config.update("jax_cuda_visible_devices", "2,3")
    try:
        with jax.default_device(jax.devices()[3]):
            state = worker.run_in_worker("cpu", TIMEOUT_SECONDS, get_worker_state)
    finally:
        jax.config.update("jax_cuda_visible_devices", original)
    assert state == (3, "2,3", memory_variables)


@pytest.mark.parametrize(
    ("message", "error_type"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory allocating 8 GB", worker.WorkerUnavailableError),
        ("INTERNAL: CUDA_ERROR_OUT_OF_MEMORY", worker.WorkerUnavailableError),
        ("CUBLAS_STATUS_ALLOC_FAILED", worker.WorkerUnavailableError),
        ("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem", worker.WorkerError),
        ("CUDA_ERROR_ILLEGAL_ADDRESS", worker.WorkerError),
    ],
)
def test_only_lack_of_device_memory_is_transient(message, error_type):
    with pytest.raises(error_type, match=message):
        worker.run_in_thread(TIMEOUT_SECONDS, raise_error, message)


def test_process_that_owns_a_tpu_benchmarks_in_a_thread(install_fake_kernels, monkeypatch):
    """The device is really a CPU, so an algorithm in plain JAX is the candidate."""
    install_fake_kernels()
    monkeypatch.setattr(
        algorithms, "ALGORITHMS", {k: algorithms.ALGORITHMS[k] for k in ("matmul", "lax")}
    )
    monkeypatch.setattr(benchmark_runner, "_get_skip_reason", lambda task: None)
    forbid_worker(monkeypatch)
    target = Target("tpu", jax.devices()[0].device_kind, owner_pid=os.getpid())
    monkeypatch.setattr(Target, "from_device", lambda *_: target)
    cache.write_validation_result(target, "matmul", True)
    with jax.set_mesh(jax.make_mesh((1,), ("device",))):
        selected = lower_conv()
    (result,) = cache.read_benchmark_results(selected.problem, target).values()
    assert result.speedup > 0
    with pytest.raises(worker.WorkerError, match="time limit"):
        worker.run_on_target(target, 0.01, time.sleep, 1)
