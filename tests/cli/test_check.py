"""`jconv check` and the validation results that it caches."""

import json

import numpy as np
import pytest

import jconv
from jconv import cli
from jconv.autotuning import cache, measurement, worker
from jconv.core.target import Target
from tests.support import fake_kernels
from tests.support.helpers import list_passes

CPU = Target("cpu", "cpu")


def run_check(capsys, *names, options=()):
    """Check the algorithms ``names``; return the exit code and the results by name."""
    exit_code = cli.main(["check", "--json", *(f"--only={name}" for name in names), *options])
    results = json.loads(capsys.readouterr().out)["results"]
    return exit_code, {result["algorithm"]: result for result in results}


def get_selected_pallas_algorithm():
    x = np.ones((1, 1, 1), np.float32)
    ((_, algorithm),) = list_passes(lambda x: jconv.conv(x, x, implementation="pallas"), x)
    return algorithm


@pytest.fixture
def thread_worker(monkeypatch):
    """Run requests in a thread, for the tests in which no kernel crashes or hangs."""
    monkeypatch.setattr(worker, "run_in_worker", lambda _, *request: worker.run_in_thread(*request))


def is_float32_forward(problem):
    return (problem.conv_kind, problem.dtype) == ("forward", "float32")


@pytest.fixture
def float32_forward_only(monkeypatch):
    """Make lax fail on all other problems, which `jconv check` must then omit."""
    call_worker = worker.run_in_worker

    def call_or_fail(platform, timeout, function, *args):
        if function is measurement.compute_reference and not is_float32_forward(args[0]):
            raise worker.WorkerError("found no algorithm")
        return call_worker(platform, timeout, function, *args)

    monkeypatch.setattr(worker, "run_in_worker", call_or_fail)


@pytest.mark.usefixtures("thread_worker", "float32_forward_only")
def test_results_are_cached_and_restrict_selection(capsys, install_fake_kernels, monkeypatch):
    install_fake_kernels("wrong", "raises", "correct")
    monkeypatch.setenv("JCONV_TRIALS", "0")
    exit_code, results = run_check(capsys, "wrong", "correct", "raises")
    assert exit_code == 1
    assert (results["correct"]["status"], results["correct"]["problems"]) == ("passed", 1)
    assert "differs from lax" in results["wrong"]["detail"]
    assert "an illegal instruction" in results["raises"]["detail"]
    expected = dict.fromkeys(fake_kernels.KERNELS) | {
        "wrong": False,
        "raises": False,
        "correct": True,
    }
    assert {
        name: cache.read_validation_result(CPU, name) for name in fake_kernels.KERNELS
    } == expected

    assert get_selected_pallas_algorithm() == "correct"
    cache.write_validation_result(CPU, "correct", False)
    with pytest.raises(ValueError, match="correct: failed `jconv check` on cpu"):
        get_selected_pallas_algorithm()


@pytest.mark.exhaustive  # tests/autotuning has faster tests of a hang
def test_hanging_kernel_fails_after_the_timeout(capsys, install_fake_kernels):
    install_fake_kernels("hangs")
    exit_code, results = run_check(capsys, "hangs", options=["--time-limit", "1"])
    assert (exit_code, results["hangs"]["status"]) == (1, "failed")
    assert "ran past its time limit" in results["hangs"]["detail"]
    assert cache.read_validation_result(CPU, "hangs") is False


@pytest.mark.usefixtures("thread_worker")
def test_out_of_memory_error_is_not_cached(capsys, install_fake_kernels):
    install_fake_kernels("out_of_memory")
    assert cli.main(["check", "--only", "out_of_memory"]) == 2
    assert "RESOURCE_EXHAUSTED" in capsys.readouterr().err
    assert cache.read_validation_result(CPU, "out_of_memory") is None


@pytest.mark.usefixtures("thread_worker", "float32_forward_only")
def test_cpu_validates_portable_algorithms_and_skips_gpu_kernels(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["check", "--only", "matmul", "--only", "hopper_depthwise"]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert ["matmul", "passed", "1"] in rows
    assert ["hopper_depthwise", "skipped", "0"] in rows
    assert not cache.get_cache_directory(CPU).exists()


@pytest.mark.exhaustive
def test_every_pass_and_dtype_is_validated(capsys):
    exit_code, results = run_check(capsys, "matmul")
    assert (exit_code, results["matmul"]["problems"]) == (0, 11)
