"""The autotuning policy, with fake kernels and a fake timer in this process."""

import sys

import jax
import pytest

import jconv
from jconv.algorithms.candidate import get_eligible_algorithms
from jconv.autotuning import autotuner, benchmark_runner, cache, measurement, worker
from jconv.core.target import Target
from jconv.dispatch import selection
from tests.autotuning.conftest import (
    ARGS,
    CPU,
    explain_conv,
    forbid_worker,
    list_timing_files,
    lower_conv,
)
from tests.support.helpers import assert_trees_close, make_normal_arrays, run_lax_conv

pytestmark = pytest.mark.usefixtures("worker_requests")


def get_benchmarked_names(requests):
    return [str(args[2]) for each, args in requests if each is measurement.benchmark_candidate]


def test_first_compilation_selects_the_fastest_correct_candidate(install_validated, monkeypatch):
    install_validated("wrong", "nan", "raises", "large_workspace", "slow", "correct")
    function = jax.jit(lambda x, w: jconv.conv(x, w))
    assert "jconv_correct_forward" in function.lower(*ARGS).as_text(debug_info=True)
    assert_trees_close(function(*ARGS), run_lax_conv(*ARGS))
    forbid_worker(monkeypatch)
    selected = lower_conv()
    reasons = dict(selected.rejected)
    assert "runs correct on cpu; it ran at 2.00× lax's speed" in str(selected)
    assert "failed in autotuning: differs from lax by 1.2e-01" in reasons["wrong"]
    assert "differs from lax by inf" in reasons["nan"]
    assert "an illegal instruction" in reasons["raises"]
    assert "needs a workspace of" in reasons["large_workspace"]
    assert "0.50× lax's speed" in reasons["slow"]
    assert "1.00× lax's speed" in reasons["matmul"]  # plain JAX is always a candidate


def test_speedup_within_the_noise_margin_keeps_lax(install_validated):
    install_validated("equal_speed")
    selected = lower_conv()
    assert selected.algorithm == "lax"
    assert "1.01× lax's speed" in dict(selected.rejected)["equal_speed"]


def test_unvalidated_kernel_is_not_benchmarked(install_fake_kernels, worker_requests):
    install_fake_kernels("correct")
    selected = lower_conv()
    assert (selected.algorithm, worker_requests) == ("lax", [])
    assert "run `jconv check`" in dict(selected.rejected)["correct"]


def test_explain_starts_no_benchmark_and_a_later_call_does(install_validated, worker_requests):
    install_validated("correct")
    function = jax.jit(lambda x, w: jconv.conv(x, w))
    report = jconv.explain(function, *ARGS)
    assert (report[0].algorithm, worker_requests) == ("lax", [])
    assert "lax*" in str(report) and "will be autotuned" in str(report)
    function(*ARGS)
    report = jconv.explain(function, *ARGS)
    assert report[0].algorithm == "correct"
    assert "2.00×" in str(report) and "*" not in str(report)


def test_eager_call_inside_explain_is_not_reused_later(install_validated, worker_requests):
    install_validated("correct")

    def compute_constant():
        with jax.ensure_compile_time_eval():
            return jconv.conv(*ARGS)

    jconv.explain(compute_constant)
    assert worker_requests == []
    compute_constant()
    assert "correct" in get_benchmarked_names(worker_requests)


def test_disabling_autotuning_keeps_cached_results(install_validated, monkeypatch):
    install_validated("correct")
    lower_conv()
    monkeypatch.setenv("JCONV_TRIALS", "0")
    forbid_worker(monkeypatch)
    assert lower_conv().algorithm == "correct"
    other = lower_conv(activation="relu")
    assert other.algorithm == "lax"
    assert "JCONV_TRIALS" in dict(other.rejected)["correct"]


def test_similar_batch_sizes_share_a_result(install_validated, worker_requests):
    install_validated("correct")
    lower_conv(*make_normal_arrays((8, 6, 4), (3, 4, 4)))
    worker_requests.clear()
    assert lower_conv(*make_normal_arrays((5, 6, 4), (3, 4, 4))).algorithm == "correct"
    assert worker_requests == []
    assert explain_conv(*make_normal_arrays((9, 6, 4), (3, 4, 4))).is_autotuning_pending


def test_autotune_validates_tries_every_config_and_recompiles(
    install_validated, monkeypatch, worker_requests, capsys
):
    install_validated("wrong", "multi_config")
    for path in cache.get_cache_directory(CPU).glob("*/checks/wrong.json"):
        path.unlink()
    monkeypatch.setenv("JCONV_TRIALS", "0")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(benchmark_runner.os, "cpu_count", lambda: 16)
    step = jax.jit(jax.value_and_grad(lambda x, w: jconv.conv(x, w, activation="relu").sum(), 1))
    expected = step(*ARGS)
    report = jconv.autotune(step, *ARGS)
    assert [(each.problem.conv_kind, each.algorithm, each.setting) for each in report] == [
        ("forward", "multi_config", "fastest"),
        ("filter_grad", "multi_config", "fastest"),
    ]
    assert "failed `jconv check`" in dict(report[0].rejected)["wrong"]
    assert "jconv_fastest_" in step.lower(*ARGS).as_text(debug_info=True)
    assert_trees_close(step(*ARGS), expected)

    # Both baselines are compiled together, then the first configs and the references of both
    # passes. A second round has the other configs.
    batches = [args[0] for each, args in worker_requests if each is measurement.compile_in_parallel]
    candidate_count = len(get_benchmarked_names(worker_requests)) - 2
    assert list(map(len, batches)) == [2, candidate_count + 2, 2, 2 + 2]
    progress = capsys.readouterr().err
    assert "validating wrong" in progress
    assert f"timing candidate {candidate_count} of {candidate_count}" in progress
    forbid_worker(monkeypatch)
    assert jconv.autotune(step, *ARGS) == report


def test_other_configs_of_an_uncompetitive_algorithm_are_not_compiled(
    install_validated, worker_requests
):
    install_validated("correct", "multi_config")  # 0.5 s, and 0.8 s with the first config
    assert jconv.autotune(jconv.conv, *ARGS)[0].algorithm == "correct"
    assert "multi_config fastest" not in get_benchmarked_names(worker_requests)


@pytest.mark.parametrize(
    ("validated_name", "expected"), [("hopper_dense", ["hopper_dense"]), ("matmul", ["matmul"])]
)
def test_gpu_benchmarks_cpu_algorithms_only_where_it_has_no_kernel(validated_name, expected):
    problem, target = explain_conv().problem, Target("cuda", "NVIDIA H100", "9.0")
    eligible = get_eligible_algorithms(problem, target)
    cached = autotuner.CachedResults({validated_name: True})
    pending = autotuner.get_pending_candidates(problem, target, None, eligible, cached)
    assert [candidate.algorithm for candidate in pending] == expected


@pytest.mark.parametrize(
    ("function_name", "seconds", "reason"),
    [
        ("benchmark_baseline", 5e-6, "lax takes only 5 µs"),
        ("estimate_roofline_seconds", 0.9, "within 15% of the roofline"),
    ],
)
def test_pass_is_skipped_where_lax_leaves_little_to_gain(
    install_validated, monkeypatch, worker_requests, function_name, seconds, reason
):
    install_validated("correct")
    monkeypatch.setattr(measurement, function_name, lambda *_: seconds)
    selected = lower_conv()
    assert (selected.algorithm, get_benchmarked_names(worker_requests)) == ("lax", [])
    assert reason in dict(selected.rejected)["correct"]
    worker_requests.clear()
    assert jconv.autotune(jconv.conv, *ARGS)[0] == lower_conv() == selected
    assert worker_requests == []
    assert lower_conv(implementation="pallas").benchmark_result.speedup == 2


def test_pallas_benchmarks_a_kernel_before_running_it(install_fake_kernels):
    install_fake_kernels("wrong", "slow", "correct")
    assert lower_conv(implementation="pallas").algorithm == "slow"
    install_fake_kernels("wrong")
    with pytest.raises(ValueError, match="wrong: failed in autotuning"):
        lower_conv(implementation="pallas")


def test_out_of_memory_is_not_cached(install_validated, monkeypatch, worker_requests):
    install_validated("out_of_memory", "correct")
    selected = lower_conv()
    assert selected.algorithm == "correct"
    assert "RESOURCE_EXHAUSTED" in dict(selected.rejected)["out_of_memory"]
    worker_requests.clear()
    lower_conv()
    assert worker_requests == []
    monkeypatch.setattr(autotuner, "_transient_failures", {})  # as in a new process
    lower_conv()
    assert get_benchmarked_names(worker_requests) == ["out_of_memory"]


def test_failure_of_lax_on_one_pass_leaves_the_others_tuned(install_validated, monkeypatch):
    install_validated("correct")
    original = measurement.prepare_benchmark

    def fail_on_forward(problem, target):
        if problem.conv_kind == "forward":
            raise worker.WorkerError("no algorithm found")
        original(problem, target)

    monkeypatch.setattr(measurement, "prepare_benchmark", fail_on_forward)
    step = jax.value_and_grad(lambda x, w: jconv.conv(x, w).sum(), 1)
    with pytest.raises(OSError, match="no algorithm found"):
        jconv.autotune(step, *ARGS)
    assert [each.algorithm for each in jconv.explain(step, *ARGS)] == ["lax", "correct"]
    assert len(list_timing_files()) == 1


def test_targets_that_cannot_be_autotuned(install_fake_kernels, monkeypatch, tmp_path):
    install_fake_kernels("correct")
    monkeypatch.delenv("JCONV_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.write_validation_result(CPU, "correct", True)
    tuned_problem = lower_conv().problem
    forbid_worker(monkeypatch)

    def select_name(problem, target):
        autotuner.autotune_on_cache_miss(problem, target, None)
        cached = autotuner.load_cached_results(problem, target)
        return selection.select_algorithm(problem, target, None, cached).algorithm

    multi_process = Target("cpu", "cpu", process_count=2)
    assert select_name(tuned_problem, CPU) == "correct"
    assert select_name(tuned_problem, Target("cpu")) == "lax"
    assert select_name(tuned_problem, Target("cpu", "cpu", is_partitioned=True)) == "lax"
    assert select_name(tuned_problem, multi_process) == "lax"  # each may have its own cache
    monkeypatch.setenv("JCONV_CACHE_DIR", str(tmp_path / "jconv"))
    assert select_name(tuned_problem, multi_process) == "correct"
    assert select_name(tuned_problem.replace_geometry(batch=3), multi_process) == "lax"
    assert "jconv_correct" not in jax.export.export(jax.jit(jconv.conv))(*ARGS).mlir_module()
