"""`jconv bench`."""

import dataclasses
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jconv import algorithms, cli
from jconv.autotuning import timing
from jconv.autotuning.roofline import Roofline
from jconv.benchmarking import comparison, programs, workloads
from jconv.core.operands import Outputs

LAYER_FLAGS = shlex.split("--spatial 6x5 --cin 8 --cout 8 --kernel 3 --groups 8 --batch 2")
ONE_SECOND_PER_EXAMPLE = timing.Timer("fake", lambda function, first, *rest: float(len(first)))


@pytest.fixture
def fake_timer(monkeypatch):
    monkeypatch.setattr(timing, "get_platform_timer", lambda platform: ONE_SECOND_PER_EXAMPLE)


def run_bench(capsys, *args, expected_exit_code=0):
    assert cli.main(["bench", *map(str, args)]) == expected_exit_code
    return capsys.readouterr()


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([], id="conv", marks=pytest.mark.exhaustive),
        pytest.param(["--transposed", "--stride", "2", "--padding", "1"], id="transposed"),
    ],
)
def test_json_report_has_every_pass(capsys, flags):
    output = run_bench(capsys, *LAYER_FLAGS, *flags, "--implementation", "depthwise", "--json")
    report = json.loads(output.out)
    assert list(report) == [
        "device", "jax", "jconv", "dtype", "clock", "roofline", "layers", "geometric_mean_speedup",
    ]  # fmt: skip
    passes = report["layers"][0]["passes"]
    assert (tuple(passes), report["dtype"]) == (programs.PASSES, "float32")
    for name, result in passes.items():
        assert list(result) == [
            "algorithms", "jconv_seconds", "lax_seconds", "error", "roofline_share", "speedup",
        ]  # fmt: skip
        assert result["algorithms"] == ["depthwise"]
        assert result["error"] < 1e-5
        assert result["speedup"] == result["lax_seconds"] / result["jconv_seconds"]
        assert report["geometric_mean_speedup"][name] == pytest.approx(result["speedup"])
    assert "[1/1] layer" in output.err


def test_unsupported_layer_is_skipped_and_the_others_are_reported(capsys, tmp_path, fake_timer):
    table = tmp_path / "layers.csv"
    table.write_text("name,spatial,cin,cout,kernel\n[a],6x6,2,2,3\nb,6x6,2,2,9\nc,6,2,2,1\n")
    options = ["--implementation", "winograd", "--pass", "forward", "--only", "?a?", "--only", "b"]
    lines = run_bench(capsys, table, *options).out.splitlines()
    assert any(line.split()[:3] == ["[a]", "forward", "winograd"] for line in lines)
    assert [line[:9] for line in lines if line.startswith("Skipped")] == ["Skipped b"]


def test_incorrect_algorithm_has_a_large_error(capsys, monkeypatch, fake_timer):
    correct = algorithms.ALGORITHMS["lax"]
    incorrect = dataclasses.replace(
        correct, name="incorrect", run=lambda *args: Outputs(1.5 * correct.run(*args).result)
    )
    monkeypatch.setitem(algorithms.ALGORITHMS, "incorrect", incorrect)
    options = ["--implementation", "incorrect", "--pass", "forward", "--json"]
    (layer,) = json.loads(run_bench(capsys, *LAYER_FLAGS, *options).out)["layers"]
    assert layer["passes"]["forward"]["error"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--cin", "3"], "no value for spatial, cout, kernel"),
        ([*LAYER_FLAGS, "--groups", "3"], "groups=3 must divide"),
        (["layers.csv", "--cin", "3"], "flags or a table"),
        (["missing.csv"], "missing.csv"),
        (["--only", "lenet"], "'lenet' matches no name"),
        (["--implementation", "cudnn"], "implementation='cudnn' is unknown"),
        (["--sample-size", "0"], "--sample-size 0 must be at least 1"),
    ],
)
def test_invalid_arguments_exit_with_code_2(capsys, args, message):
    assert message in run_bench(capsys, *args, expected_exit_code=2).err


def test_roofline_bound_is_the_larger_of_arithmetic_and_memory_time():
    cells = {"spatial": "10", "cin": "2", "cout": "3", "kernel": "1"}
    workload = workloads.parse_workload(cells, on_cpu=True)
    cost = programs.get_minimum_cost("forward", workload, np.dtype("float32"))
    assert Roofline(1, 1e9).get_minimum_seconds(cost) == 2 * 10 * 2 * 3
    assert Roofline(1e9, 1).get_minimum_seconds(cost) == 4 * (20 + 6 + 30)


@pytest.mark.exhaustive  # test_inspect.py also runs the module
def test_package_runs_as_a_module_from_the_source_tree():
    command = [sys.executable, "-m", "jconv", "bench", "--help"]
    assert "--spatial" in subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)


def test_sampled_time_is_scaled_to_the_batch_in_json(capsys, fake_timer):
    options = ["--batch", 12, "--pass", "forward", "--sample", "--json"]
    (layer,) = json.loads(run_bench(capsys, *LAYER_FLAGS, *options).out)["layers"]
    assert (layer["estimate"], layer["timed_batch"]) == (True, 6)
    assert layer["passes"]["forward"]["jconv_seconds"] == 12


def test_sampled_time_is_marked_as_an_estimate_in_the_table(capsys, fake_timer):
    options = ["--batch", 12, "--pass", "forward", "--sample-size", 2]
    output = run_bench(capsys, *LAYER_FLAGS, *options).out
    assert "~12000.000" in output
    assert "an estimate, scaled up from a batch of 2" in output


def test_sample_of_a_large_batch_is_limited_by_its_bytes():
    cells = {"spatial": "56x56", "cin": "64", "cout": "64", "kernel": "3", "batch": "1000000"}
    workload = workloads.parse_workload(cells, on_cpu=True)
    assert comparison.get_sample_batch(workload, np.dtype("float32"), on_cpu=True) == 50
