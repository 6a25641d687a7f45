"""The stages of a device run. Each distributes its jobs over the workers, and waits for them."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import itertools
from collections.abc import Callable, Sequence

from benchmarks.device import jax_requests, jobs, torch_requests
from benchmarks.device.jobs import DeviceRun
from benchmarks.device.pool import Access, PoolWorker, WorkerPool
from benchmarks.device.programs import LayerProgram, NetworkProgram, Program
from jconv import algorithms
from jconv.autotuning import cache, cache_key
from jconv.autotuning.validation_cases import ValidationCase
from jconv.autotuning.worker import WorkerError
from jconv.cli.terminal import JsonObject
from jconv.core.problem import Problem

_MAX_TORCH_WORKER_COUNT = 4  # PyTorch compiles nothing
_MAX_LARGE_PROGRAM_WORKER_COUNT = 3  # each may need a quarter of the device's memory


@dataclasses.dataclass(frozen=True)
class Stages:
    """The stages for ``layers``, ``networks`` and ``reported_cases``, which run on ``pool``."""

    run: DeviceRun
    pool: WorkerPool
    layers: Sequence[LayerProgram]
    networks: Sequence[NetworkProgram]
    reported_cases: Sequence[LayerProgram]

    def _run_jobs[T](
        self,
        label: str,
        items: Sequence[T],
        process_item: Callable[[PoolWorker, T], None],
        max_worker_count: int | None = None,
    ) -> None:
        """Call ``process_item`` for each of ``items`` that no earlier run has finished."""

        def run_job(item: T, worker: PoolWorker) -> None:
            def process_and_archive() -> JsonObject:
                worker.send_request(
                    Access.NONE, jobs.RUN_TIMEOUT_SECONDS, jax_requests.release_memory
                )
                process_item(worker, item)
                self.run.journal.archive_cache()
                return {}

            self.run.record_result(
                worker, "job", _make_job_key(label, item), {}, process_and_archive
            )

        pending = self._list_unfinished(label, items)
        if pending and max_worker_count:
            self.pool.stop_workers()  # which releases their device memory
        self.pool.run_jobs([functools.partial(run_job, each) for each in pending], max_worker_count)

    def _list_unfinished[T](self, label: str, items: Sequence[T]) -> list[T]:
        journal = self.run.journal
        return [each for each in items if not journal.get_record("job", _make_job_key(label, each))]

    def _plan_in_parallel[T, Result](
        self, function: Callable[[T], list[Result]], items: Sequence[T]
    ) -> list[list[Result]]:
        """``function(item)`` for each of ``items``, without the device; empty if it fails."""
        results: list[list[Result]] = [[] for _ in items]

        def run_job(index: int, worker: PoolWorker) -> None:
            timeout = jobs.COMPILE_TIMEOUT_SECONDS
            try:
                results[index] = worker.send_request(Access.NONE, timeout, function, items[index])
            except WorkerError as error:
                print(f"failed: planning {items[index]}: {error}", flush=True)

        self.pool.run_jobs([functools.partial(run_job, index) for index in range(len(items))])
        return results

    def validate_kernels(self) -> None:
        """Compare every kernel with lax on all of its cases, even after one has failed."""
        target, journal = self.run.target, self.run.journal
        kernels = [
            name
            for name, algorithm in algorithms.ALGORITHMS.items()
            if algorithm.kernel_platform == target.platform
        ]
        names = self._list_unfinished("validation", kernels)
        generate_cases = functools.partial(jax_requests.generate_cases, target=target)
        case_lists = self._plan_in_parallel(generate_cases, names)
        cases = itertools.chain(*case_lists)
        self.pool.run_jobs([functools.partial(self.run.validate_case, case=each) for each in cases])
        for name, kernel_cases in zip(names, case_lists):
            self._store_validation_result(name, kernel_cases)
            journal.archive_cache()
            journal.add_record("job", _make_job_key("validation", name), {})

    def _store_validation_result(self, name: str, cases: Sequence[ValidationCase]) -> None:
        journal = self.run.journal
        optional_records = [journal.get_record("case", jobs.make_case_key(each)) for each in cases]
        records = [each for each in optional_records if each and each["status"] != "unavailable"]
        failures = [f"{each['failure']}, in {each['case']}" for each in records if each["failure"]]
        if records:
            cache.write_validation_result(
                self.run.target, name, not failures, "".join(failures[:1])
            )

    def _time_variants(self, worker: PoolWorker, program: Program, *variants: str) -> None:
        for variant in ("lax", *variants):
            self.run.time_program(worker, program, variant)

    def tune_layers(self, exhaustive: bool = False) -> None:
        """Tune and time each layer on one worker, where XLA and Mosaic reuse what they compiled."""

        def tune_layer(worker: PoolWorker, layer: LayerProgram) -> None:
            request = jobs.COMPILE_TIMEOUT_SECONDS, jax_requests.list_passes, layer
            for problem in worker.send_request(Access.NONE, *request):
                self.run.tune_pass(worker, problem, exhaustive)
            self._time_variants(worker, layer, "jconv", "pallas")

        self._run_jobs("exhaustive" if exhaustive else "layer", self.layers, tune_layer)

    def time_torch_layers(self) -> None:
        self._time_torch_programs(self.layers)

    def _time_torch_programs(self, programs: Sequence[Program]) -> None:
        def time_program(worker: PoolWorker, program: Program) -> None:
            request = torch_requests.is_available, self.run.target.platform
            if worker.send_request(Access.NONE, jobs.COMPILE_TIMEOUT_SECONDS, *request):
                self.run.time_torch_program(worker, program)

        if importlib.util.find_spec("torch"):
            self._run_jobs("torch", programs, time_program, _MAX_TORCH_WORKER_COUNT)

    def tune_networks(self) -> None:
        """Tune the passes of all networks together, then time each network."""
        pending = self._list_unfinished("network", self.networks)
        pass_lists = self._plan_in_parallel(jax_requests.list_passes, pending)
        problems = dict.fromkeys(itertools.chain(*pass_lists))
        self._run_jobs(
            "pass", list(problems), lambda worker, each: self.run.tune_pass(worker, each, False)
        )
        self._run_jobs(
            "network",
            self.networks,
            lambda worker, network: self._time_variants(worker, network, "jconv"),
            _MAX_LARGE_PROGRAM_WORKER_COUNT,
        )
        self._time_torch_programs(self.networks)

    def time_reported_cases(self) -> None:
        """These are too large for the float32 reference of autotuning, so they are not tuned."""
        self._run_jobs(
            "reported",
            self.reported_cases,
            lambda worker, case: self._time_variants(worker, case, "jconv", "pallas"),
            _MAX_LARGE_PROGRAM_WORKER_COUNT,
        )


def _make_job_key(label: str, item: object) -> str:
    return f"{label} {cache_key.make_file_name(item) if isinstance(item, Problem) else item}"


# In the default order.
STAGES: dict[str, Callable[[Stages], None]] = {
    "validation": Stages.validate_kernels,
    "layers": Stages.tune_layers,
    "pytorch": Stages.time_torch_layers,
    "networks": Stages.tune_networks,
    "reported": Stages.time_reported_cases,
    "configs": functools.partial(Stages.tune_layers, exhaustive=True),
}
