"""The measurements of a device run. Each is skipped if the journal has its record."""

from __future__ import annotations

import dataclasses
import hashlib
import time
from collections.abc import Callable

from benchmarks.device import jax_requests, torch_requests
from benchmarks.device.jax_requests import RankedCandidate
from benchmarks.device.journal import Journal
from benchmarks.device.pool import Access, PoolWorker
from benchmarks.device.programs import NetworkProgram, Program
from jconv import algorithms
from jconv.algorithms.candidate import Candidate
from jconv.autotuning import cache, cache_key, measurement
from jconv.autotuning.cache import BenchmarkResult
from jconv.autotuning.validation_cases import ValidationCase
from jconv.autotuning.worker import WorkerError, WorkerTimeoutError, WorkerUnavailableError
from jconv.cli.terminal import JsonObject
from jconv.core.problem import Problem
from jconv.core.target import Target

COMPILE_TIMEOUT_SECONDS = 120
NETWORK_COMPILE_TIMEOUT_SECONDS = 300
RUN_TIMEOUT_SECONDS = 30  # a hang blocks every other worker for this long
MAX_TIMEOUT_COUNT = 2  # after which an algorithm is no longer run
# Of a whole program against lax in the same dtype; single passes have tighter tolerances.
_MAX_PROGRAM_ERROR = 0.05


class _BaselineError(Exception):
    """lax failed, which is no fault of the candidate."""


@dataclasses.dataclass(frozen=True)
class DeviceRun:
    """Measures on ``target``, and stores the results in ``journal`` and in the cache."""

    journal: Journal
    target: Target

    def record_result(
        self,
        worker: PoolWorker,
        kind: str,
        key: str,
        fields: JsonObject,
        measure: Callable[[], JsonObject],
    ) -> JsonObject:
        """The record for ``kind`` and ``key``; a new one has ``fields`` and ``measure()``.

        Raises:
            WorkerUnavailableError: Memory ran out while other workers had some.
        """
        if record := self.journal.get_record(kind, key):
            return record
        start = time.monotonic()
        try:
            result = measure()
            status = "failed" if result.get("failure") else "passed"
        except WorkerError as error:
            result = {"failure": str(error)}
            status = "timeout" if isinstance(error, WorkerTimeoutError) else "failed"
        except (_BaselineError, WorkerUnavailableError) as error:
            if isinstance(error, WorkerUnavailableError) and not worker.is_alone:
                raise
            result, status = {"failure": str(error)}, "unavailable"
        if status != "passed":
            print(f"{status}: {kind} {key}: {result['failure']}", flush=True)
        result["elapsed_seconds"] = round(time.monotonic() - start, 1)  # with waits for the lock
        return self.journal.add_record(kind, key, {"status": status, **fields, **result})

    def is_excluded(self, algorithm: str) -> bool:
        """Whether ``algorithm`` has timed out too often to be run again."""
        records = [each for each in self.journal.list_records() if each.get("status") == "timeout"]
        return sum(each.get("algorithm") == algorithm for each in records) >= MAX_TIMEOUT_COUNT

    def validate_case(self, worker: PoolWorker, case: ValidationCase) -> None:
        computation, candidate = case
        args = computation, self.target, candidate

        def measure() -> JsonObject:
            worker.send_request(Access.NONE, RUN_TIMEOUT_SECONDS, jax_requests.release_memory)
            _run_baseline(worker, measurement.compute_reference, computation, self.target)
            worker.send_request(
                Access.NONE, COMPILE_TIMEOUT_SECONDS, measurement.compile_candidate, *args
            )
            mismatch = worker.send_request(
                Access.SHARED, RUN_TIMEOUT_SECONDS, measurement.get_mismatch, *args
            )
            return {"failure": mismatch}

        if not self.is_excluded(candidate.algorithm):
            fields = {"algorithm": candidate.algorithm, "case": str(case)}
            self.record_result(worker, "case", make_case_key(case), fields, measure)

    def tune_pass(self, worker: PoolWorker, problem: Problem, exhaustive: bool) -> None:
        """Benchmark the first config of each kernel, or every candidate if ``exhaustive``."""
        names = [
            name
            for name, each in algorithms.ALGORITHMS.items()
            if exhaustive or each.kernel_platform
        ]
        candidates = worker.send_request(
            Access.NONE, COMPILE_TIMEOUT_SECONDS, jax_requests.rank_candidates,
            problem, self.target, names,
        )  # fmt: skip
        for ranked in candidates:
            if (ranked.rank and not exhaustive) or self.is_excluded(ranked.candidate.algorithm):
                continue
            record = self._benchmark_candidate(worker, problem, ranked)
            if record["status"] == "unavailable":
                continue
            result = BenchmarkResult(failure=record.get("failure"))
            if record["status"] == "passed":
                result = BenchmarkResult(record["seconds"], record["lax_seconds"])
            with self.journal.lock:
                cache.write_benchmark_result(problem, self.target, ranked.candidate, result)

    def _benchmark_candidate(
        self, worker: PoolWorker, problem: Problem, ranked: RankedCandidate
    ) -> JsonObject:
        candidate = ranked.candidate
        args = problem, self.target, candidate

        def measure() -> JsonObject:
            # This generates the operands on the host, for which the lock need not be held.
            _run_baseline(
                worker, measurement.check_device_kind, problem, self.target, access=Access.NONE
            )
            _run_baseline(worker, measurement.prepare_benchmark, problem, self.target)
            is_kernel = algorithms.ALGORITHMS[candidate.algorithm].kernel_platform
            access = Access.NONE if is_kernel else Access.SHARED  # XLA autotunes its own products
            worker.send_request(
                access, COMPILE_TIMEOUT_SECONDS, measurement.compile_candidate, *args
            )
            # The first comparison loads the kernel and compiles, which need not delay others.
            if mismatch := worker.send_request(
                Access.SHARED, RUN_TIMEOUT_SECONDS, measurement.get_mismatch, *args
            ):
                return {"failure": mismatch}
            return worker.send_request(
                Access.EXCLUSIVE, RUN_TIMEOUT_SECONDS, jax_requests.benchmark_candidate, *args
            )

        fields = {
            "problem": str(problem),
            "pass": problem.conv_kind,
            "algorithm": candidate.algorithm,
            "config": candidate.config_name,
            "rank": ranked.rank,
            "estimated_cycles": ranked.estimated_cycles,
        }
        key = f"{cache_key.make_file_name(problem)} {_format_candidate(candidate)}"
        return self.record_result(worker, "candidate", key, fields, measure)

    def time_program(self, worker: PoolWorker, program: Program, variant: str) -> None:
        """Check ``variant`` of ``program`` against lax and time it, if its selections are new."""
        is_network = isinstance(program, NetworkProgram)
        compile_timeout = NETWORK_COMPILE_TIMEOUT_SECONDS if is_network else COMPILE_TIMEOUT_SECONDS
        fields: JsonObject = {"name": program.name, "family": program.family, "variant": variant}
        key = f"{program} {variant}"
        selected: list[Candidate] = []

        def measure() -> JsonObject:
            lax_record = self.journal.get_record("program", f"{program} lax")
            has_lax = lax_record and lax_record["status"] == "passed"
            _run_baseline(worker, jax_requests.prepare_arguments, program)
            if has_lax:
                _run_baseline(
                    worker, jax_requests.compile_program, program, "lax", timeout=compile_timeout
                )
            # XLA autotunes a library call on the device, while it compiles.
            has_library_call = is_network or not selected or Candidate("lax") in selected
            result = worker.send_request(
                Access.SHARED if has_library_call else Access.NONE,
                compile_timeout, jax_requests.compile_program, program, variant,
            )  # fmt: skip
            if has_lax:
                result["error"] = worker.send_request(
                    Access.SHARED, RUN_TIMEOUT_SECONDS, jax_requests.compute_error, program, variant
                )
                if not result["error"] <= _MAX_PROGRAM_ERROR:
                    return {"failure": f"differs from lax by {result['error']:.1e}"}
            return result | worker.send_request(
                Access.EXCLUSIVE, RUN_TIMEOUT_SECONDS, jax_requests.time_program,
                program, variant, self.target.platform,
            )  # fmt: skip

        if variant == "lax" and self.journal.get_record("program", key):
            return
        lowered = worker.send_request(
            Access.NONE, compile_timeout, jax_requests.lower_program, program, variant
        )
        if isinstance(lowered, str):  # no kernel supports one of the passes
            return
        if selected := lowered:
            fields["algorithms"] = sorted({candidate.algorithm for candidate in selected})
            description = " ".join(map(_format_candidate, selected))
            key += f" {hashlib.sha256(description.encode()).hexdigest()[:8]}"
        self.record_result(worker, "program", key, fields, measure)

    def time_torch_program(self, worker: PoolWorker, program: Program) -> None:
        args = program, self.target.platform

        def measure() -> JsonObject:
            worker.send_request(
                Access.SHARED, COMPILE_TIMEOUT_SECONDS, torch_requests.warm_up_program, *args
            )
            return worker.send_request(
                Access.EXCLUSIVE, RUN_TIMEOUT_SECONDS, torch_requests.time_program, *args
            )

        fields = {"name": program.name, "family": program.family, "variant": "torch"}
        self.record_result(worker, "program", f"{program} torch", fields, measure)


def make_case_key(case: ValidationCase) -> str:
    revision = algorithms.ALGORITHMS[case.candidate.algorithm].revision
    return f"{case.candidate.algorithm} r{revision} {case}"


def _format_candidate(candidate: Candidate) -> str:
    return f"{candidate} r{algorithms.ALGORITHMS[candidate.algorithm].revision}"


def _run_baseline(
    worker: PoolWorker,
    function: Callable[..., object],
    *args: object,
    access: Access = Access.SHARED,
    timeout: float = COMPILE_TIMEOUT_SECONDS,
) -> None:
    """Run ``function(*args)``, which runs no candidate. May raise ``_BaselineError``."""
    try:
        worker.send_request(access, timeout, function, *args)
    except WorkerError as error:
        raise _BaselineError(f"lax {error}") from None
