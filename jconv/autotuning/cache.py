"""The autotuning cache: one JSON file for each record, in the user's directory or in the package.

The directory of a device kind holds::

    trials/<problem>.json               timings, valid for one revision of each algorithm
    <versions>/checks/<algorithm>.json  validation results, valid for one set of versions
    <versions>/failures/<problem>.json  candidates that failed on a problem under those versions

A file is replaced atomically, so processes need no locks. A missing or corrupt file is a cache
miss, never an error. Each format version has its own directory, so none reads or overwrites the
files of another.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jconv import algorithms
from jconv.algorithms.candidate import Candidate
from jconv.autotuning import cache_key
from jconv.autotuning.cache_key import JsonObject, JsonValue
from jconv.core.problem import Problem
from jconv.core.target import Target

FORMAT_VERSION = 2
# Read-only records that are distributed with jconv, in the same layout as the user's cache.
BUNDLED_CACHE_DIRECTORY = Path(__file__).with_name("bundled")

# The text of files that could not be written, which stays valid for this process.
_unwritten_files: dict[Path, str] = {}


class BenchmarkResult(NamedTuple):
    """The time of a candidate and of the baseline on one problem, or the candidate's failure."""

    seconds: float = math.inf
    baseline_seconds: float = 0.0
    failure: str | None = None

    @property
    def speedup(self) -> float:
        """Over the baseline; 0 for a failure."""
        return self.baseline_seconds / self.seconds

    def __str__(self) -> str:
        if self.failure:
            return f"failed in autotuning: {self.failure}"
        return f"ran at {self.speedup:.2f}× lax's speed in autotuning"


def get_cache_directory(target: Target) -> Path:
    """The user's cache directory for the device kind of ``target``."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = os.path.expanduser(os.environ.get("JCONV_CACHE_DIR") or cache_home / "jconv")
    return root / _get_device_subdirectory(target)


def check_writable(target: Target) -> None:
    """Raise ``OSError`` unless the cache directory of ``target`` can be written."""
    directory = get_cache_directory(target)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(
            f"the autotuning cache cannot be written ({error}); set JCONV_CACHE_DIR to move it"
        ) from None


def read_validation_result(target: Target, algorithm: str) -> bool | None:
    """Whether ``algorithm`` passed validation on ``target``; None on a cache miss."""
    for record in _read_records(target, _get_validation_path(target, algorithm)):
        if isinstance(has_passed := record.get("passed"), bool):
            return has_passed
    return None


def write_validation_result(
    target: Target, algorithm: str, has_passed: bool, detail: str = ""
) -> None:
    """Store whether ``algorithm`` passed validation on ``target``. May raise ``OSError``."""
    path = _get_validation_path(target, algorithm)
    _write_record(target, path, {"passed": has_passed, "detail": detail})


def read_benchmark_results(problem: Problem, target: Target) -> dict[Candidate, BenchmarkResult]:
    """The results for ``problem`` of the current revision of each algorithm.

    The user's results override the bundled ones, and a failure overrides a timing.
    """
    results: dict[Candidate, BenchmarkResult] = {}
    for path in (_get_failures_path(problem, target), _get_timings_path(problem)):
        for record in _read_problem_records(problem, target, path):
            for entry in _get_entries(record):
                if parsed := _parse_entry(entry):
                    results.setdefault(*parsed)
    return results


def write_benchmark_result(
    problem: Problem, target: Target, candidate: Candidate, result: BenchmarkResult
) -> None:
    """Add the ``result`` of ``candidate`` to the record of ``problem``. May raise ``OSError``."""
    identity: JsonObject = {
        "algorithm": candidate.algorithm,
        "revision": _get_revision(candidate.algorithm),
        "config": candidate.config_name,
    }
    entry = identity | {"batch": int(problem.geometry.batch)}
    if result.failure:
        path = _get_failures_path(problem, target)
        entry["failure"] = result.failure
    else:
        path = _get_timings_path(problem)
        entry |= {"seconds": result.seconds, "lax_seconds": result.baseline_seconds}
    record = _read_record_for_update(problem, target, path)
    # Entries of other revisions are kept for the other installations that share the directory.
    other_entries = [
        other for other in _get_entries(record) if not identity.items() <= other.items()
    ]
    _write_record(target, path, record | {"candidates": [*other_entries, entry]})


def read_skip_reason(problem: Problem, target: Target) -> str | None:
    """Why autotuning found ``problem`` not worth benchmarking on ``target``, if it did."""
    for record in _read_problem_records(problem, target, _get_timings_path(problem)):
        if isinstance(reason := record.get("skip_reason"), str):
            return reason
    return None


def write_skip_reason(problem: Problem, target: Target, reason: str) -> None:
    """Store the ``reason`` that ``problem`` is not worth benchmarking. May raise ``OSError``."""
    path = _get_timings_path(problem)
    record = _read_record_for_update(problem, target, path)
    _write_record(target, path, record | {"skip_reason": reason})


def _get_revision(algorithm: str) -> int:
    return algorithms.ALGORITHMS[algorithm].revision


def _get_entries(record: JsonObject) -> list[JsonObject]:
    entries = record.get("candidates")
    if not isinstance(entries, list):
        return []
    return [entry for entry in entries if isinstance(entry, dict)]


def _parse_entry(entry: JsonValue) -> tuple[Candidate, BenchmarkResult] | None:
    """None for a corrupt ``entry``, or for one of an unknown algorithm or of another revision."""
    match entry:
        case {"algorithm": str(name), "revision": revision, "config": str(config_name)} if (
            name in algorithms.ALGORITHMS and revision == _get_revision(name)
        ):
            candidate = Candidate(name, config_name)
        case _:
            return None
    match entry:
        case {"failure": str(failure)} if failure:
            return candidate, BenchmarkResult(failure=failure)
        case {"seconds": float(seconds), "lax_seconds": float(baseline_seconds)} if (
            0 < seconds < math.inf and 0 < baseline_seconds < math.inf
        ):
            return candidate, BenchmarkResult(seconds, baseline_seconds)
    return None


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name)


def _get_device_subdirectory(target: Target) -> Path:
    return Path(f"v{FORMAT_VERSION}", _sanitize_name(str(target.device_kind)))


def _get_version_subdirectory(target: Target) -> Path:
    return Path(_sanitize_name(cache_key.make_version_key(target.platform)))


def _get_validation_path(target: Target, algorithm: str) -> Path:
    return _get_version_subdirectory(target) / "checks" / f"{algorithm}.json"


def _get_failures_path(problem: Problem, target: Target) -> Path:
    return _get_version_subdirectory(target) / "failures" / cache_key.make_file_name(problem)


def _get_timings_path(problem: Problem) -> Path:
    return Path("trials", cache_key.make_file_name(problem))


def _read_file(path: Path) -> JsonObject:
    """The record in ``path``; empty if it is missing, corrupt or of another format version."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        record = json.loads(_unwritten_files.get(path) or path.read_bytes())
        if isinstance(record, dict) and record.get("version") == FORMAT_VERSION:
            return record
    return {}


def _read_records(target: Target, relative_path: Path) -> Iterator[JsonObject]:
    """The user's record at ``relative_path``, then the bundled one."""
    if target.device_kind is None:
        return
    # All processes of a program must select alike, and only an explicit directory counts as shared.
    if target.process_count <= 1 or os.environ.get("JCONV_CACHE_DIR"):
        yield _read_file(get_cache_directory(target) / relative_path)
    yield _read_file(BUNDLED_CACHE_DIRECTORY / _get_device_subdirectory(target) / relative_path)


def _read_problem_records(
    problem: Problem, target: Target, relative_path: Path
) -> list[JsonObject]:
    key = cache_key.make_cache_key(problem)
    records = _read_records(target, relative_path)
    return [record for record in records if record.get("problem") == key]


def _read_record_for_update(problem: Problem, target: Target, relative_path: Path) -> JsonObject:
    key = cache_key.make_cache_key(problem)
    record = _read_file(get_cache_directory(target) / relative_path)
    return record if record.get("problem") == key else {"problem": key}


def _write_record(target: Target, relative_path: Path, record: JsonObject) -> None:
    """After an ``OSError``, ``record`` is still read by this process."""
    path = get_cache_directory(target) / relative_path
    text = json.dumps({"version": FORMAT_VERSION, **record}, indent=2) + "\n"
    _unwritten_files[path] = text
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory) / path.name
        temporary_path.write_text(text)
        temporary_path.replace(path)
    _unwritten_files.pop(path, None)
