"""`benchmarks.tune_device` and `benchmarks.apply_device_results`, on the CPU with fake kernels."""

import json
import threading
import time
import zipfile

import pytest
from flax import linen

from benchmarks import apply_device_results, render_docs, tune_device
from benchmarks.device import cost_fit, jax_requests, journal, programs, report, stages
from benchmarks.device.pool import Access, DeadlineError, DeviceLock, PoolWorker, WorkerPool
from benchmarks.support import networks, results
from benchmarks.tune_device import EXIT_ERROR, EXIT_FAILURES, EXIT_UNFINISHED
from jconv import algorithms
from jconv.algorithms.candidate import Candidate
from jconv.autotuning import cache, measurement, reference, timing, validation_cases, worker
from jconv.benchmarking import workloads
from tests.autotuning.conftest import CPU
from tests.support import fake_kernels


class TinyNetwork(networks.FlaxNetwork):
    image_size: int = 4

    @linen.compact
    def __call__(self, x):
        return linen.BatchNorm(False)(linen.Conv(4, (3, 3), use_bias=False)(x))[:, 0, 0]


class ThreadWorker:
    """Runs requests in this process, and lists their functions in ``requests``."""

    def __init__(self, requests):
        self.requests = requests

    def send_request(self, timeout, function, *args):
        self.requests.append(function)
        return worker.run_in_thread(timeout, function, *args)

    def terminate(self):
        pass


def generate_first_case(name, target):
    return validation_cases.generate_validation_cases(algorithms.ALGORITHMS[name], target)[:1]


@pytest.fixture
def run_device(tmp_path, monkeypatch):
    """A function that runs the given stages on one layer. It returns the exit code."""
    table = tmp_path / "layers.csv"
    table.write_text("name,family,spatial,cin,cout,kernel\ntiny,dense,6,4,4,3\n")
    monkeypatch.setattr(jax_requests, "generate_cases", generate_first_case)
    monkeypatch.setitem(networks.NETWORKS, "tiny network", TinyNetwork)
    monkeypatch.setattr(stages.Stages, "_time_torch_programs", lambda *_: None)

    def run_stages(*stage_names, options=("--workers=1",)):
        args = [str(tmp_path / "output"), f"--table={table}", "--dtype=float32", *options]
        args += ["--network=tiny network", "--network-batch=2"]
        return tune_device.main([*args, *(f"--stage={name}" for name in stage_names)])

    return run_stages


@pytest.fixture
def thread_requests(monkeypatch):
    requests = []
    monkeypatch.setattr(worker, "start_worker", lambda *_: ThreadWorker(requests))
    monkeypatch.setattr(timing, "WALL_TIMER", fake_kernels.FakeTimer())
    monkeypatch.setattr(reference, "TOLERANCES", {"float32": 5e-4})  # fewer problems to generate
    monkeypatch.setenv("JCONV_TRIALS", "0")  # as in a worker
    return requests


@pytest.fixture
def shorten_hangs(monkeypatch):
    """Only the kernel that hangs gets a short timeout, so that a slow machine fails no other."""
    send_request = PoolWorker.send_request

    def send_with_timeout(self, access, timeout, function, *args):
        is_hang = function is measurement.compile_candidate and args[2] == Candidate("hangs")
        return send_request(self, access, 0.5 if is_hang else timeout, function, *args)

    monkeypatch.setattr(PoolWorker, "send_request", send_with_timeout)


def list_records(tmp_path, kind):
    return [each for each in journal.read_records(tmp_path / "output") if each["kind"] == kind]


@pytest.mark.usefixtures("shorten_hangs")
def test_crash_hang_and_wrong_result_fail_only_their_kernels(
    install_fake_kernels, run_device, tmp_path
):
    install_fake_kernels("wrong", "correct", "crashes", "hangs")
    assert run_device("validation", options=["--workers=2"]) == EXIT_FAILURES
    cases = {each["algorithm"]: each for each in list_records(tmp_path, "case")}
    assert "exited with code 11" in cases["crashes"]["failure"]
    assert "differs from lax" in cases["wrong"]["failure"]
    assert (cases["hangs"]["status"], cases["correct"]["status"]) == ("timeout", "passed")
    checks = zipfile.Path(tmp_path / "output" / journal.ARCHIVE_NAME).glob("**/checks/*.json")
    has_passed = {path.stem: json.loads(path.read_text())["passed"] for path in checks}
    assert has_passed == {"wrong": False, "correct": True, "crashes": False, "hangs": False}


@pytest.mark.exhaustive
@pytest.mark.usefixtures("shorten_hangs")
def test_every_stage_survives_faulty_kernels_in_worker_processes(
    install_fake_kernels, run_device, tmp_path
):
    install_fake_kernels("crashes", "hangs", "wrong", "multi_config")
    assert run_device(options=["--workers=2"]) == EXIT_FAILURES
    records = journal.read_records(tmp_path / "output")
    assert sum(each.get("status") == "timeout" for each in records) <= 3
    summary = report.summarize_records(records)["programs"]
    assert summary["tiny"]["jconv"]["algorithms"] == ["multi_config"]
    assert summary["tiny network"]["jconv"]["status"] == "passed"


def test_run_resumes_with_more_configs_and_its_results_are_applied(
    install_fake_kernels, run_device, thread_requests, tmp_path, monkeypatch
):
    install_fake_kernels("wrong", "multi_config")
    monkeypatch.setattr(
        algorithms,
        "ALGORITHMS",
        {name: algorithms.ALGORITHMS[name] for name in ("wrong", "multi_config", "lax")},
    )
    with monkeypatch.context() as patch:
        patch.setattr(stages.Stages, "_time_variants", raise_deadline_error)
        assert run_device("validation", "layers") == EXIT_UNFINISHED
    assert thread_requests.count(jax_requests.benchmark_candidate) == 3
    assert run_device("validation", "layers") == EXIT_FAILURES
    assert thread_requests.count(jax_requests.benchmark_candidate) == 3
    assert "| dense (1) | 1.25 |" in (tmp_path / "output" / "report.md").read_text()

    assert run_device("layers", "configs") == EXIT_FAILURES
    assert "| dense (1) | 4.00 |" in (tmp_path / "output" / "report.md").read_text()
    timings = {
        (each["algorithm"], each["estimated_cycles"], each.get("seconds"))
        for each in list_records(tmp_path, "candidate")
    }
    assert timings == {
        ("wrong", None, None),
        ("multi_config", 100, 0.8),
        ("multi_config", 200, 0.25),
    }
    thread_requests.clear()
    assert run_device("validation", "layers", "configs") == EXIT_FAILURES
    assert len(thread_requests) == 1  # for the device
    assert run_device("validation", options=["--workers=1", "--retry-failed"]) == EXIT_FAILURES
    assert thread_requests.count(measurement.get_mismatch) == 1
    assert run_device(options=["--dtype=float16"]) == EXIT_ERROR
    assert len(list((tmp_path / "output").iterdir())) == 3

    page, log = tmp_path / "page.md", tmp_path / "output" / journal.LOG_NAME
    page.write_text("<!-- generated: device_speed -->\n<!-- end -->")
    monkeypatch.setattr(render_docs, "PAGES", [page])
    monkeypatch.setattr(results, "RESULTS_DIRECTORY", tmp_path)
    monkeypatch.setattr(cache, "BUNDLED_CACHE_DIRECTORY", tmp_path / "bundled")
    with pytest.raises(SystemExit):
        apply_device_results.main([str(log.parent)])
    log.write_text(log.read_text().replace('"platform": "cpu"', '"platform": "cuda"') + '{"kind')
    apply_device_results.main([str(log.parent)])
    assert "| dense (1) | 4.00 |" in page.read_text()
    assert cache.read_validation_result(CPU, "multi_config") is True
    fits = results.load_results("device")["cost_fits"]
    assert [fit["first_config_efficiency"] for fit in fits] == [0.25 / 0.8] * 3


def raise_deadline_error(*args):
    raise DeadlineError


@pytest.mark.exhaustive
def test_network_is_tuned_then_compared_with_stock_flax(
    install_fake_kernels, run_device, thread_requests, tmp_path
):
    install_fake_kernels("correct")
    assert run_device("validation", "networks") == 0
    stock, accelerated = list_records(tmp_path, "program")
    assert (stock["seconds"], accelerated["seconds"]) == (1.0, 0.5)
    assert accelerated["algorithms"] == ["correct"]
    assert accelerated["error"] < 1e-5


def test_request_that_reaches_the_deadline_is_not_a_failure(thread_requests):
    pool = WorkerPool(2, timeout=0.05)
    job = lambda each: each.send_request(Access.EXCLUSIVE, 60, time.sleep, 1)  # noqa: E731
    with pytest.raises(DeadlineError):
        pool.run_jobs([job] * 4)
    assert len(thread_requests) <= 1


def test_job_without_memory_is_retried_with_fewer_workers():
    attempts = []

    def run_job(pool_worker):
        attempts.append(pool_worker.is_alone)
        if not pool_worker.is_alone:
            raise worker.WorkerUnavailableError("RESOURCE_EXHAUSTED")

    WorkerPool(16, timeout=60).run_jobs([run_job])
    assert attempts == [False, False, True]


def test_timing_never_overlaps_other_use_of_the_device():
    lock, active, overlaps = DeviceLock(), [], set()
    barrier = threading.Barrier(4, timeout=60)

    def use_device():
        with lock.acquire(Access.SHARED):
            barrier.wait()  # which needs all threads to hold the lock together
        for access in [Access.SHARED, Access.EXCLUSIVE] * 10:
            with lock.acquire(access):
                active.append(access)
                time.sleep(0.001)
                overlaps.add(tuple(active))
                active.remove(access)

    WorkerPool(4, timeout=60).run_jobs([lambda _: use_device()] * 4)
    assert {each for each in overlaps if Access.EXCLUSIVE in each} == {(Access.EXCLUSIVE,)}


def test_first_layers_cover_every_family():
    suite = workloads.read_workloads(workloads.SUITE_PATH, on_cpu=False)
    layers = programs.interleave_families([programs.LayerProgram(each, None) for each in suite])
    families = {each.family for each in suite}
    assert {each.family for each in layers[: len(families)]} == families
    assert len(layers) == len(suite)


def test_fit_recovers_the_overhead_and_the_scale_from_kernel_times():
    records = [
        {"status": "passed", "algorithm": "kernel", "pass": "forward", "problem": str(cycles)}
        | {"rank": 0, "estimated_cycles": cycles, "seconds": 1.0}
        | {"launches": [["copy", 4e-6], ["kernel", cycles * 6e-10]]}
        for cycles in (1e4, 1e5, 1e6)
    ]
    (fit,) = cost_fit.fit_cost_models(records)
    assert (fit.overhead_seconds, fit.seconds_per_cycle) == pytest.approx((4e-6, 6e-10))
    assert fit.median_error < 1e-6
