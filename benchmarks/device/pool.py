"""Worker processes that compile in parallel and share one device, until a deadline.

Each job runs in a thread of this process and sends requests to one worker. The device lock is in
this process too, so a worker that crashes or hangs cannot keep it.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from jconv.autotuning import worker, worker_config

# Jobs that ran out of memory are retried with the worker count divided by this.
_RETRY_DIVISOR = 4


class DeadlineError(Exception):
    """The time limit of the run has passed, which is no fault of the request."""


class Access(enum.Enum):
    """How a request uses the device."""

    NONE = enum.auto()  # tracing, and compilation without XLA's autotuning
    SHARED = enum.auto()  # computation that is not timed
    EXCLUSIVE = enum.auto()  # timing


class DeviceLock:
    """A readers-writer lock that prefers writers, so that timing is never starved."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._holder_counts: collections.Counter[Access] = collections.Counter()
        self._waiting_writer_count = 0

    def _is_available(self, access: Access) -> bool:
        if access is Access.NONE:
            return True
        if access is Access.SHARED:
            return not (self._holder_counts[Access.EXCLUSIVE] or self._waiting_writer_count)
        return not (self._holder_counts[Access.EXCLUSIVE] or self._holder_counts[Access.SHARED])

    @contextlib.contextmanager
    def acquire(self, access: Access) -> Iterator[None]:
        with self._condition:
            self._waiting_writer_count += access is Access.EXCLUSIVE
            self._condition.wait_for(lambda: self._is_available(access))
            self._waiting_writer_count -= access is Access.EXCLUSIVE
            self._holder_counts[access] += 1
        try:
            yield
        finally:
            with self._condition:
                self._holder_counts[access] -= 1
                self._condition.notify_all()


class PoolWorker:
    """One worker process of ``pool``. It starts on the first request, and again after an error.

    Attributes:
        is_alone: Whether no other worker has device memory.
    """

    def __init__(self, pool: WorkerPool) -> None:
        self.is_alone = False
        self._pool = pool
        self._process: worker.WorkerProcess | None = None

    def send_request[T](
        self, access: Access, timeout: float, function: Callable[..., T], *args: object
    ) -> T:
        """``function(*args)``, with the errors of ``worker.run_in_worker`` or ``DeadlineError``."""
        self._pool.check_deadline()
        if self._process is None:
            self._process = worker.start_worker(None, worker_config.get_current_config())
        with self._pool.device_lock.acquire(access):
            self._pool.check_deadline()
            timeout = min(timeout, self._pool.deadline - time.monotonic())
            try:
                return self._process.send_request(timeout, function, *args)
            except (worker.WorkerError, worker.WorkerUnavailableError):
                self._process = None  # it has been terminated
                self._pool.check_deadline()
                raise

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
        self._process = None


type Job = Callable[[PoolWorker], None]


class WorkerPool:
    """``worker_count`` workers, whose requests fail after ``timeout`` seconds from now."""

    def __init__(self, worker_count: int, timeout: float) -> None:
        self.deadline = time.monotonic() + timeout
        self.device_lock = DeviceLock()
        self.workers = [PoolWorker(self) for _ in range(worker_count)]

    def check_deadline(self) -> None:
        if time.monotonic() >= self.deadline:
            raise DeadlineError

    def run_jobs(self, jobs: Sequence[Job], max_worker_count: int | None = None) -> None:
        """Start ``jobs`` in order, on at most ``max_worker_count`` workers, and wait for them.

        A job that raises ``WorkerUnavailableError`` is run again with fewer, new workers, since
        JAX's allocator never returns device memory.

        Raises:
            DeadlineError: A job was interrupted or not started.
            WorkerUnavailableError: A job raised it with only one worker.
        """
        workers = self.workers[:max_worker_count]
        while jobs := self._run_once(jobs, workers):
            self.stop_workers()
            workers = workers[: max(1, len(workers) // _RETRY_DIVISOR)]

    def _run_once(self, jobs: Sequence[Job], workers: Sequence[PoolWorker]) -> list[Job]:
        """Returns the jobs to retry."""
        queue, retried_jobs = collections.deque(jobs), []

        def run_queued_jobs(pool_worker: PoolWorker) -> None:
            pool_worker.is_alone = len(workers) == 1
            while True:
                try:
                    job = queue.popleft()
                except IndexError:
                    return
                try:
                    job(pool_worker)
                except worker.WorkerUnavailableError:
                    if pool_worker.is_alone:
                        raise
                    retried_jobs.append(job)

        with ThreadPoolExecutor(len(workers)) as executor:
            try:
                list(executor.map(run_queued_jobs, workers))
            except BaseException:
                self.deadline = time.monotonic()  # so that the other threads send no more requests
                raise
        return retried_jobs

    def stop_workers(self) -> None:
        """Terminate every process, which releases its device memory."""
        for pool_worker in self.workers:
            pool_worker.stop()
