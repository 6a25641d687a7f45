"""Benchmark results, stored as JSON in benchmarks/results/ with the machine and the versions."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import jax

import jconv
from jconv.cli.terminal import JsonObject

RESULTS_DIRECTORY = Path(__file__).resolve().parents[1] / "results"


def add_store_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--store", action="store_true", help="replace the results stored in benchmarks/results/"
    )


def describe_machine() -> str:
    """Return the default device's kind or, for a CPU, its model and the number of usable cores."""
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    if platform.system() != "Linux":
        return f"{platform.processor()}, {os.cpu_count()} cores"
    match = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{match[1] if match else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def store_results(name: str, results: JsonObject, packages: Sequence[str] = ()) -> None:
    """Write ``results`` to ``<name>.json``, with the versions of jax, jconv and ``packages``."""
    versions = {
        "Python": platform.python_version(),
        "jconv": jconv.__version__,
        "jax": jax.__version__,
        **{package: importlib.metadata.version(package) for package in packages},
    }
    write_results(name, {"machine": describe_machine(), "versions": versions, **results})


def write_results(name: str, document: JsonObject) -> None:
    """Write ``document`` to ``<name>.json``, with floats rounded to four significant digits."""
    rounded = json.loads(json.dumps(document), parse_float=lambda text: float(f"{float(text):.4g}"))
    text = json.dumps(rounded, indent=1, ensure_ascii=False)
    (RESULTS_DIRECTORY / f"{name}.json").write_text(text + "\n", "utf-8")


def load_results(name: str) -> JsonObject:
    """Return what `store_results` wrote under ``name``."""
    return json.loads((RESULTS_DIRECTORY / f"{name}.json").read_text("utf-8"))
