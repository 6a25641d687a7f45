"""Validate every kernel on the attached device, then tune and time layers and whole networks.

The run stops at its time limit with exit code 3, and resumes from the same output directory.
"""

from __future__ import annotations

import argparse
import fnmatch
import importlib.metadata
import os
import platform
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

import jconv
from benchmarks.device import programs, report, stages
from benchmarks.device.jobs import DeviceRun
from benchmarks.device.journal import Journal
from benchmarks.device.pool import Access, DeadlineError, WorkerPool
from benchmarks.device.programs import LayerProgram, NetworkProgram
from benchmarks.support import networks
from jconv.api import explain
from jconv.autotuning import cache_key, worker
from jconv.benchmarking import workloads
from jconv.core.target import Target

EXIT_FAILURES = 1
EXIT_ERROR = 2
EXIT_UNFINISHED = 3
REPORT_NAME = "report.md"
_DEFAULT_NETWORKS = ("ResNet-18", "MobileNetV2", "ConvNeXt-Atto")


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--minutes", type=float, default=7, help="the time limit; default: 7")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="default: one per core")
    parser.add_argument("--stage", action="append", choices=stages.STAGES, help="default: all")
    parser.add_argument(
        "--table", type=Path, default=workloads.SUITE_PATH, help="default: the suite"
    )
    parser.add_argument(
        "--only", action="append", metavar="PATTERN", help="a layer's name or family; default: all"
    )
    parser.add_argument(
        "--network",
        action="append",
        choices=networks.NETWORKS,
        help=f"default: {', '.join(_DEFAULT_NETWORKS)}",
    )
    parser.add_argument("--network-batch", type=int, default=128, help="default: 128")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument(
        "--retry-failed", action="store_true", help="repeat what did not pass in earlier runs"
    )
    args = parser.parse_args(argv)
    if min(args.workers, args.network_batch) < 1:
        parser.error("--workers and --network-batch must be at least 1")
    return args


def _select_layers(args: argparse.Namespace, on_cpu: bool) -> list[LayerProgram]:
    layers = [
        LayerProgram(row, jnp.dtype(args.dtype))
        for row in workloads.read_workloads(args.table, on_cpu)
        if any(fnmatch.filter([row.name, row.family], each) for each in args.only or ["*"])
    ]
    if not layers:
        raise ValueError(f"--only {args.only} matches no name or family in {args.table}")
    return programs.interleave_families(layers)


def _record_environment(journal: Journal, target: Target, dtype: str) -> None:
    """Raises ``ValueError`` if ``journal`` has the records of another device, version or dtype."""
    key = f"{target.device_kind}, {cache_key.make_version_key(target.platform)}, {dtype}"
    earlier_keys = [each["key"] for each in journal.list_records() if each["kind"] == "environment"]
    if earlier_keys == [key]:
        return
    if earlier_keys:
        raise ValueError(
            f"output_directory has the results of {earlier_keys[0]}, not {key}; use a new one"
        )
    versions = {
        "Python": platform.python_version(),
        "jconv": jconv.__version__,
        "jax": jax.__version__,
    }
    versions |= {each.name: each.version for each in importlib.metadata.distributions(name="torch")}
    fields = {"machine": target.device_kind, "platform": target.platform, "dtype": dtype}
    journal.add_record("environment", key, fields | {"versions": versions})


def _run_stages(args: argparse.Namespace, journal: Journal, pool: WorkerPool) -> None:
    start = time.monotonic()
    # A worker queries the device, so that this process does not initialize and hold it.
    target = pool.workers[0].send_request(
        Access.NONE, worker.STARTUP_TIMEOUT_SECONDS, explain.get_attached_target
    )
    if target.platform == "tpu":  # only one process can open it
        del pool.workers[1:]
    _record_environment(journal, target, args.dtype)
    on_cpu = target.platform == "cpu"
    network_programs = [
        NetworkProgram(name, networks.NETWORKS[name], args.network_batch, jnp.dtype(args.dtype))
        for name in args.network or _DEFAULT_NETWORKS
    ]
    reported_cases = [] if on_cpu else programs.make_reported_cases()  # up to 11 GB in one array
    layers = _select_layers(args, on_cpu)
    all_stages = stages.Stages(
        DeviceRun(journal, target), pool, layers, network_programs, reported_cases
    )
    for name in args.stage or stages.STAGES:
        print(f"[{time.monotonic() - start:3.0f} s] {name} on {target.device_kind}", flush=True)
        stages.STAGES[name](all_stages)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse_arguments(argv)
    pool = WorkerPool(args.workers, 60 * args.minutes)
    exit_code = 0
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["JCONV_CACHE_DIR"] = cache_directory  # the workers inherit it
        journal = Journal(args.output_directory, Path(cache_directory), args.retry_failed)
        try:
            _run_stages(args, journal, pool)
        except (DeadlineError, KeyboardInterrupt):
            exit_code = EXIT_UNFINISHED
        except (ValueError, OSError, worker.WorkerError) as error:
            print(f"error: {error}", file=sys.stderr)
            return EXIT_ERROR
        finally:
            pool.stop_workers()
            journal.archive_cache()
    if records := journal.list_records():
        summary = report.summarize_records(records)
        if summary["failure_counts"]:
            exit_code = exit_code or EXIT_FAILURES
        text = report.format_report(summary)
        (args.output_directory / REPORT_NAME).write_text(text, "utf-8")
        print(f"\n{text}")
    is_unfinished = exit_code == EXIT_UNFINISHED
    print("Unfinished; run the same command to resume." if is_unfinished else "Finished.")
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
