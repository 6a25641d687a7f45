"""The process-wide configuration of the tests, and the fixtures that several packages share."""

import os

# These must be set before JAX is imported. The sharding tests need eight devices, and optimization
# level 0 compiles small programs faster.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["KERAS_BACKEND"] = "jax"
os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_force_host_platform_device_count=8",
        "--xla_backend_optimization_level=0",
        os.environ.get("XLA_FLAGS", ""),
    ]
)

import jax
import pytest

from jconv import algorithms
from jconv.autotuning import autotuner, worker
from jconv.benchmarking import cross_compile
from jconv.core.target import Target
from tests.support import fake_kernels

jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    """Give each test an empty autotuning cache and its own worker process."""
    monkeypatch.setenv("JCONV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("JCONV_TRIALS", raising=False)
    monkeypatch.setattr(autotuner, "_transient_failures", {})
    yield
    worker.stop_worker()


@pytest.fixture
def install_fake_kernels(monkeypatch):
    """A function that registers the fake kernels with the given names before all algorithms.

    It unregisters the generated CPU kernels, so that the default is lax, as on an accelerator.
    """
    remaining_algorithms = {
        name: algorithm
        for name, algorithm in algorithms.ALGORITHMS.items()
        if not algorithm.is_generated
    }
    monkeypatch.setattr(worker, "COMMAND", fake_kernels.COMMAND)

    def install_kernels(*names):
        fakes = {name: fake_kernels.KERNELS[name] for name in names}
        monkeypatch.setattr(algorithms, "ALGORITHMS", fakes | remaining_algorithms)

    yield install_kernels
    jax.clear_caches()


@pytest.fixture
def select_for_platform(monkeypatch):
    """A function that makes the CPU run the algorithms that jconv selects for another platform."""

    def set_platform(platform):
        jax.clear_caches()
        monkeypatch.setattr(Target, "from_device", lambda *args, **kwargs: Target(platform))

    original = vars(Target)["from_device"]
    yield set_platform
    if vars(Target)["from_device"] is not original:
        jax.clear_caches()


@pytest.fixture
def assert_no_races(capfd):
    """Fail if a Pallas interpreter reports a data race. jax 0.11.2 only prints the report."""
    yield
    assert "RACE DETECTED" not in capfd.readouterr().out


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu-checks",
        action="store_true",
        help="fail if the CUDA compiler is missing, instead of skipping the tests that need it",
    )


def pytest_configure(config):
    if config.getoption("--require-gpu-checks") and not cross_compile.is_available():
        raise pytest.UsageError("--require-gpu-checks needs the test-cuda extra")
