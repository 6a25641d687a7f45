"""`jconv inspect`."""

import json
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest

from jconv import cli
from jconv.benchmarking import cross_compile, memory_traffic


def test_memory_traffic_excludes_workspaces():
    hlo = """HloModule step
ENTRY %main {
  %x = bf16[4,8]{1,0} parameter(0)
  %conv = (f32[4,2]{1,0}, u8[999]{0}) custom-call(%x), custom_call_target="conv"
  %y = f32[4,2]{1,0} get-tuple-element(%conv), index=0
  %z = f32[4,2]{1,0} custom-call(%y)
  ROOT %mask = pred[4,2]{1,0} fusion(%y, %z), kind=kLoop
}"""
    traffic = memory_traffic.count_memory_traffic(types.SimpleNamespace(as_text=lambda: hlo))
    assert traffic._asdict() == {"bytes": (64 + 32) + (32 + 32) + (32 + 32 + 8), "launches": 3}


def test_missing_compiler_is_a_usage_error(capsys, monkeypatch):
    monkeypatch.setattr(cross_compile, "is_available", lambda: False)
    assert cli.main(["inspect"]) == 2
    assert "test-cuda" in capsys.readouterr().err


@pytest.mark.compile
@pytest.mark.skipif(not cross_compile.is_available(), reason="needs jax[cuda13]")
def test_json_report_describes_the_compiled_kernel():
    # A subprocess, because Mosaic GPU dumps no kernel that this process has already compiled.
    flags = "--spatial 16x16 --cin 64 --cout 64 --kernel 3 --groups 64 --pass forward --json"
    command = [sys.executable, "-m", "jconv", "inspect", *shlex.split(flags)]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    (layer,) = report["layers"]
    (kernel,) = layer["kernels"]
    assert (kernel["algorithm"], kernel["spill_bytes"]) == ("hopper_depthwise", 0)
    assert 0 < kernel["occupancy"] <= 1
    assert layer["jconv"]["bytes"] >= layer["least_bytes"] == 2 * (2 * 16 * 16 * 64 + 3 * 3 * 64)
    assert "hopper_depthwise" in cli.inspect._format_report(report)[1].columns[2].cells
