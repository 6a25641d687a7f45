"""Autotuning and validation through the command line."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jconv import cli
from jconv.autotuning import worker
from tests.autotuning.conftest import explain_conv, list_timing_files


def test_tune_command_with_the_real_timer(capsys, monkeypatch):
    monkeypatch.setattr(worker, "run_in_worker", lambda _, *request: worker.run_in_thread(*request))
    layer = ["--spatial", "6x6", "--cin", "4", "--cout", "4", "--kernel", "3", "--groups", "4"]
    assert cli.main(["tune", *layer, "--pass", "forward", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["layers"][0]["passes"]
    (path,) = list_timing_files()
    entries = json.loads(path.read_text())["candidates"]
    assert {entry["algorithm"] for entry in entries} == {"depthwise", "direct", "shifts", "matmul"}
    assert all(entry["seconds"] > 0 and entry["lax_seconds"] > 0 for entry in entries)
    x, w = np.ones((1, 6, 6, 4), np.float32), np.ones((3, 3, 1, 4), np.float32)
    assert explain_conv(x, w, groups=4).algorithm == row["algorithm"]
    assert cli.main(["tune", *layer, "--pass", "forward"]) == 0
    assert row["algorithm"] in capsys.readouterr().out


def test_tune_command_requires_a_writable_cache(capsys):
    Path(os.environ["JCONV_CACHE_DIR"]).write_text("a file, not a directory")
    assert cli.main(["tune"]) == 2
    assert "set JCONV_CACHE_DIR" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_check_command_leaves_a_tpu_to_the_worker():
    command = [sys.executable, "-m", "tests.autotuning.check_fake_tpu"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert re.findall(r"tpu_dense +passed +(\d+)", output) == ["10"]
