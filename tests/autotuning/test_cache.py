"""The cache's files: their validity across versions, corruption and concurrent writers."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jconv.algorithms.candidate import Candidate
from jconv.autotuning import cache, cache_key
from jconv.autotuning.cache import BenchmarkResult
from jconv.core.target import Target
from tests.autotuning.conftest import (
    CPU,
    explain_conv,
    forbid_worker,
    list_timing_files,
    lower_conv,
)

# Written by jconv 0.2.0 for the problem of `explain_conv`. It has "slow" validated and fastest.
FORMAT_1_CACHE = Path(__file__).with_name("data") / "format_1"
CANDIDATE = Candidate("correct")
TIMING = BenchmarkResult(0.5, 1.0)


@pytest.fixture
def problem(install_validated):
    """The problem of `explain_conv`, with a cached timing that selects a fake kernel."""
    install_validated("correct")
    result = explain_conv().problem
    cache.write_benchmark_result(result, CPU, CANDIDATE, TIMING)
    assert explain_conv().algorithm == "correct"
    return result


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.json")}


def test_timing_record_has_the_documented_format(problem):
    (path,) = list_timing_files()
    entry = {"algorithm": "correct", "revision": 1, "config": "", "batch": 2}
    assert json.loads(path.read_text()) == {
        "version": 2,
        "problem": cache_key.make_cache_key(problem),
        "candidates": [entry | {"seconds": 0.5, "lax_seconds": 1.0}],
    }


@pytest.mark.usefixtures("worker_requests")
def test_format_1_records_are_neither_read_nor_modified(install_fake_kernels):
    install_fake_kernels("slow")
    root = Path(os.environ["JCONV_CACHE_DIR"])
    (stored_directory,) = FORMAT_1_CACHE.iterdir()
    shutil.copytree(FORMAT_1_CACHE, root)
    shutil.copytree(stored_directory, root / f"cpu_{cache_key.make_version_key('cpu')}")
    original_files = read_files(root)
    assert cache.read_validation_result(CPU, "slow") is None
    assert cache.read_benchmark_results(explain_conv().problem, CPU) == {}
    cache.write_validation_result(CPU, "slow", True)
    assert "0.50× lax's speed" in dict(lower_conv().rejected)["slow"]
    assert original_files.items() < read_files(root).items()

    # Not even at a path of the current format.
    (path,) = cache.get_cache_directory(CPU).glob("*/checks/slow.json")
    shutil.copy(stored_directory / "checks/slow.json", path)
    assert cache.read_validation_result(CPU, "slow") is None


def test_timings_survive_an_upgrade_and_validation_does_not(problem, monkeypatch):
    failure = BenchmarkResult(failure="crashed")
    with monkeypatch.context() as patch:
        patch.setattr(cache_key, "__version__", "99.0")
        assert explain_conv().algorithm == "lax"
        cache.write_validation_result(CPU, "correct", True)
        assert explain_conv().algorithm == "correct"
        cache.write_benchmark_result(problem, CPU, CANDIDATE, failure)
        assert cache.read_benchmark_results(problem, CPU) == {CANDIDATE: failure}
    assert cache.read_benchmark_results(problem, CPU) == {CANDIDATE: TIMING}


def test_each_revision_of_an_algorithm_has_its_own_timing(problem, monkeypatch):
    slower = BenchmarkResult(2.0, 1.0)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_get_revision", lambda algorithm: 2)
        assert cache.read_benchmark_results(problem, CPU) == {}
        cache.write_benchmark_result(problem, CPU, CANDIDATE, slower)
        assert cache.read_benchmark_results(problem, CPU) == {CANDIDATE: slower}
    assert cache.read_benchmark_results(problem, CPU) == {CANDIDATE: TIMING}


def test_corrupt_timing_record_is_a_miss_and_is_replaced(problem):
    (path,) = list_timing_files()
    record = json.loads(path.read_text())
    (entry,) = record["candidates"]
    changes = [{"seconds": 0.0}, {"seconds": "fast"}, {"lax_seconds": -1.0}, {"algorithm": []}]
    records = [record | {"candidates": [None, entry | change]} for change in changes]
    records += [record | {key: 7} for key in record]
    for content in [b"", b"\xff\x00", b"[" * 100_000, *(json.dumps(r).encode() for r in records)]:
        path.write_bytes(content)
        assert cache.read_benchmark_results(problem, CPU) == {}
        cache.write_benchmark_result(problem, CPU, CANDIDATE, TIMING)
        assert cache.read_benchmark_results(problem, CPU) == {CANDIDATE: TIMING}


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2, "passed": 3}', '{"version": 9}'])
def test_corrupt_validation_record_is_a_miss_and_is_replaced(text):
    cache.write_validation_result(CPU, "correct", True)
    (path,) = cache.get_cache_directory(CPU).glob("*/checks/correct.json")
    path.write_text(text)
    assert cache.read_validation_result(CPU, "correct") is None
    cache.write_validation_result(CPU, "correct", True)
    assert cache.read_validation_result(CPU, "correct") is True


@pytest.mark.usefixtures("worker_requests")
def test_unwritable_cache_costs_one_benchmark_per_process(install_validated, monkeypatch, caplog):
    install_validated("correct")
    (cache.get_cache_directory(CPU) / "trials").write_text("a file, not a directory")
    assert lower_conv().algorithm == "correct"
    assert "JCONV_CACHE_DIR" in caplog.text
    forbid_worker(monkeypatch)
    assert lower_conv().algorithm == "correct"


@pytest.mark.usefixtures("problem")
def test_user_records_override_bundled_records(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "BUNDLED_CACHE_DIRECTORY", Path(os.environ["JCONV_CACHE_DIR"]))
    monkeypatch.setenv("JCONV_CACHE_DIR", str(tmp_path / "empty"))
    assert explain_conv().algorithm == "correct"
    assert cache.read_validation_result(Target("cpu", "another kind"), "correct") is None
    cache.write_validation_result(CPU, "correct", False)
    assert explain_conv().algorithm == "lax"


def test_concurrent_writers_never_expose_a_partial_record():
    cache.write_validation_result(CPU, "shared", True)
    (path,) = cache.get_cache_directory(CPU).glob("*/checks/shared.json")

    def write_and_read(index):
        cache.write_validation_result(CPU, "shared", True, "text " * 50 * index)
        return json.loads(path.read_text())["passed"]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(300)))
    assert list(path.parent.iterdir()) == [path]
