"""The worker subprocess, which isolates kernels that may hang, crash or corrupt the device context.

A request is a pickled ``(function, args)`` on the worker's standard input, and the response is the
pickled return value on its standard output.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, cast

from jconv.autotuning import worker_config
from jconv.autotuning.worker_config import WorkerConfig
from jconv.core.target import BACKENDS, Target

COMMAND = [
    sys.executable,
    "-P",
    "-c",
    "from jconv.autotuning import worker; worker.serve_requests()",
]
STARTUP_TIMEOUT_SECONDS = 120  # also for other requests that run no candidate
_IDLE_TIMEOUT_SECONDS = 30  # after which the worker exits and releases its device memory
_EXIT_TIMEOUT_SECONDS = 5
_MAX_MESSAGE_LENGTH = 400

# Exit code -9 is the operating system's out-of-memory killer.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"RESOURCE_EXHAUSTED|MemoryError|out.of.memory|STATUS_ALLOC_FAILED|code -9\b", re.IGNORECASE
)
# Exceeding on-chip memory is a fault of the kernel, whatever else is using the device.
_ON_CHIP_MEMORY_PATTERN = re.compile(r"\b[sv]mem\b|shared memory", re.IGNORECASE)


class WorkerError(Exception):
    """The requested function raised, crashed or timed out."""


class WorkerTimeoutError(WorkerError):
    """The requested function did not return within its timeout."""


class WorkerUnavailableError(OSError):
    """The worker did not start or ran out of memory, which is no fault of the function."""


class WorkerProcess:
    """One running worker. ``backend`` is the name of its default JAX backend."""

    def __init__(self, platform: str | None, config: WorkerConfig) -> None:
        self.config = config
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # or Ctrl-C would be recorded as a candidate's crash
            env=worker_config.make_environment(platform),
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._responses = cast(IO[bytes], self._process.stdout)
        self.backend = self.send_request(
            STARTUP_TIMEOUT_SECONDS, worker_config.apply_config, config, platform
        )

    def is_reusable(self, platform: str | None, config: WorkerConfig) -> bool:
        has_backend = platform is None or BACKENDS.get(platform, platform) == self.backend
        return self._process.poll() is None and has_backend and config == self.config

    def send_request[T](self, timeout: float, function: Callable[..., T], *args: object) -> T:
        """``function(*args)`` within ``timeout`` seconds. Any error terminates the process."""
        with ThreadPoolExecutor(1) as reader:
            try:
                pickle.dump((function, args), self._requests)
                self._requests.flush()
                return reader.submit(pickle.load, self._responses).result(timeout)
            except TimeoutError:
                self.terminate()
                raise _make_timeout_error(timeout) from None
            except (EOFError, OSError, pickle.UnpicklingError):
                raise self._make_exit_error() from None
            except BaseException:
                self.terminate()
                raise

    def _make_exit_error(self) -> Exception:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        self._log.seek(0)
        log_lines = self._log.read().decode(errors="replace").strip().splitlines()
        self.terminate()
        status = f"exited with code {self._process.returncode}"
        return _make_error(": ".join([status, *log_lines[-1:]]))

    def terminate(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._log, self._responses, self._requests):
            with contextlib.suppress(OSError):
                stream.close()


_lock = threading.RLock()
_worker_process: WorkerProcess | None = None
_idle_timer: threading.Timer | None = None


def run_in_worker[T](
    platform: str | None, timeout: float, function: Callable[..., T], *args: object
) -> T:
    """``function(*args)`` in the worker, on ``platform`` or else on JAX's default platform.

    Raises:
        WorkerError: ``function`` raised, crashed or ran for more than ``timeout`` seconds.
        WorkerUnavailableError: The worker did not start or ran out of memory.
    """
    global _worker_process, _idle_timer
    config = worker_config.get_current_config()
    with _lock:
        if _idle_timer:
            _idle_timer.cancel()
        if _worker_process and not _worker_process.is_reusable(platform, config):
            stop_worker()
        is_new = _worker_process is None
        process = _worker_process or start_worker(platform, config)
        _worker_process = None  # until it responds, as an error terminates it
        try:
            result = process.send_request(timeout, function, *args)
        except WorkerUnavailableError:
            if is_new:
                raise
            # JAX's allocator keeps what earlier requests used, in regions that may be too small.
            # That matters if the parent has preallocated most of the device.
            return run_in_worker(platform, timeout, function, *args)
        _worker_process = process
        _idle_timer = threading.Timer(_IDLE_TIMEOUT_SECONDS, stop_worker)
        _idle_timer.daemon = True
        _idle_timer.start()
        return result


def run_on_target[T](
    target: Target, timeout: float, function: Callable[..., T], *args: object
) -> T:
    """``function(*args)`` on the device of ``target``, with the errors of :func:`run_in_worker`.

    Only one process can open a TPU. If this one has, ``function`` runs in a thread instead.
    """
    if target.platform == "tpu" and target.owner_pid == os.getpid():
        return run_in_thread(timeout, function, *args)
    return run_in_worker(target.platform, timeout, function, *args)


def run_in_thread[T](timeout: float, function: Callable[..., T], *args: object) -> T:
    """``function(*args)`` outside the trace and the mesh of any program that is being lowered.

    After ``timeout`` seconds this raises ``WorkerError``, but the thread cannot be stopped.
    """
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(_make_error(_format_exception(error)))

    threading.Thread(target=run_function, daemon=True).start()
    try:
        return future.result(timeout)
    except TimeoutError:
        raise _make_timeout_error(timeout) from None


@atexit.register
def stop_worker() -> None:
    """Terminate the worker, if one is running."""
    global _worker_process
    with _lock:
        if _worker_process:
            _worker_process.terminate()
        _worker_process = None


def serve_requests() -> None:
    """The worker's main loop. It exits on an exception, which may leave the device in any state."""
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # anything else that is printed goes to the log
    requests = io.BufferedReader(io.FileIO(0))
    while requests.peek(1):
        try:
            function, args = pickle.load(requests)
            pickle.dump(function(*args), responses)
        except Exception as error:
            print(f"\n{_format_exception(error)}", file=sys.stderr, flush=True)
            os._exit(1)
        responses.flush()


def start_worker(platform: str | None, config: WorkerConfig) -> WorkerProcess:
    """A new worker, which the caller must terminate. May raise ``WorkerUnavailableError``."""
    try:
        return WorkerProcess(platform, config)
    except (WorkerError, OSError) as error:
        raise WorkerUnavailableError(f"the worker process did not start: {error}") from None


def _make_error(message: str) -> Exception:
    if _OUT_OF_MEMORY_PATTERN.search(message) and not _ON_CHIP_MEMORY_PATTERN.search(message):
        return WorkerUnavailableError(
            f"{message} (on a GPU, XLA_PYTHON_CLIENT_PREALLOCATE=false leaves memory to autotuning)"
        )
    return WorkerError(message)


def _make_timeout_error(timeout: float) -> WorkerError:
    return WorkerTimeoutError(f"ran past its time limit of {timeout:.0f} s")


def _format_exception(error: Exception) -> str:
    one_line = " ".join(str(error).split())
    return f"{type(error).__name__}: {one_line[:_MAX_MESSAGE_LENGTH]}"
