import jax
import pytest

import jconv
from jconv.autotuning import cache, timing, worker
from jconv.core.target import Target
from tests.support import fake_kernels
from tests.support.helpers import make_normal_arrays

CPU = Target("cpu", "cpu")
ARGS = make_normal_arrays((2, 6, 4), (3, 4, 4))


def explain_conv(*args, **options):
    """The selection for one forward pass, from the cache as it is."""
    (selection,) = jconv.explain(jconv.conv, *(args or ARGS), **options)
    return selection


def lower_conv(*args, **options):
    """The selection for one forward pass, after a lowering that may autotune it."""
    jax.jit(lambda x, w: jconv.conv(x, w, **options)).lower(*(args or ARGS))
    return explain_conv(*args, **options)


def list_timing_files():
    return sorted(cache.get_cache_directory(CPU).glob("trials/*"))


def forbid_worker(monkeypatch):
    monkeypatch.setattr(worker, "run_in_worker", lambda *_: pytest.fail("the worker was called"))


@pytest.fixture
def install_validated(install_fake_kernels):
    """A function that installs fake kernels as validated, so only autotuning finds their faults."""

    def install(*names):
        install_fake_kernels(*names)
        for name in names:
            cache.write_validation_result(CPU, name, True)

    return install


@pytest.fixture
def worker_requests(monkeypatch):
    """Replaces the worker with a thread and the fake timer. The list of requests that it gets."""
    requests = []

    def run_request(platform, timeout, function, *args):
        requests.append((function, args))
        return worker.run_in_thread(timeout, function, *args)

    monkeypatch.setattr(worker, "run_in_worker", run_request)
    monkeypatch.setattr(timing, "WALL_TIMER", fake_kernels.FakeTimer())
    return requests
