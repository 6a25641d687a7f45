"""How generated kernels are loaded and called, and what runs where they cannot."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import P

import jconv
from jconv.core.target import Target
from jconv.cpu_kernels.codegen.kernel import Kernel, Stage
from jconv.cpu_kernels.runtime import calling, compiler, registry
from jconv.dispatch import selection
from jconv.dispatch.report import record_selections
from tests.support.helpers import assert_trees_close, list_passes, make_normal_arrays, run_lax_conv
from tests.support.meshes import EXPLICIT, shard_arrays

X, W = make_normal_arrays((8, 9, 9, 8), (3, 3, 8, 8))


def run_step(layer, x, w):
    y, pull_back = jax.vjp(layer, x, w)
    return y, pull_back(y)


def run_python(code, *args):
    environment = os.environ | {"XLA_FLAGS": ""}  # the default optimization level
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.check_output(command, env=environment, text=True)


def test_failed_allocation_is_an_error():
    float32 = np.dtype(np.float32)
    stage = Stage(lambda builder: builder.allocate_scratch(1 << 58), task_count=4)
    dtypes = {"x": float32, "output": float32}
    kernel = Kernel("too_large", registry.get_host_machine(), float32, dtypes, [stage])
    types = dict.fromkeys(dtypes, calling.BufferType((1,), float32, (0,)))
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED: jconv could not allocate"):
        jax.block_until_ready(calling.call_kernel(kernel, types, {"x": np.ones(1, float32)}))
    assert_trees_close(jconv.conv(X, W), run_lax_conv(X, W))


def test_kernels_load_into_a_fragmented_address_space():
    """Each hole fits one section of a kernel, and is 3 GiB from the next."""
    code = """if True:
        import mmap, numpy, jconv
        mappings = []
        for size in range(20, 50):
            holes = []
            for _ in range(200):
                mappings.append(mmap.mmap(-1, 3 << 30, prot=0))
                holes.append(mmap.mmap(-1, mmap.PAGESIZE))
            del holes
            y = jconv.conv(numpy.ones((1, size, 3), "f4"), numpy.ones((3, 3, 2), "f4"), stride=2)
        print(y[0, 1, 0])
    """
    assert run_python(code) == "9.0\n"


@pytest.fixture
def fresh_registry():
    def clear_caches():
        registry.get_host_machine.cache_clear()
        registry.get_unavailable_reason.cache_clear()
        jax.clear_caches()

    clear_caches()
    yield
    clear_caches()


@pytest.mark.parametrize(
    ("target", "name", "value", "reason"),
    [
        (registry, "_query_ffi_version", lambda: (1, 0), "do not know version 1.0 of XLA's FFI"),
        (compiler.platform, "machine", lambda: "riscv64", "must be AArch64, or x86-64 with AVX2"),
        (compiler.sys, "platform", "win32", "must be Linux or macOS, not win32"),
    ],
)
@pytest.mark.usefixtures("fresh_registry")
def test_unsupported_system_runs_a_portable_algorithm(monkeypatch, target, name, value, reason):
    with monkeypatch.context() as patch:
        patch.setattr(target, name, value)
        assert reason in registry.get_unavailable_reason()
    (selection,) = jconv.explain(jconv.conv, X, W)
    assert selection.algorithm == "lax"
    assert reason in dict(selection.rejected)["direct"]
    assert_trees_close(run_step(jconv.conv, X, W), run_step(run_lax_conv, X, W))


@pytest.mark.parametrize("implementation", [None, "direct", "winograd"])
def test_export_loads_without_jconv(tmp_path, implementation):
    layer = functools.partial(jconv.conv, implementation=implementation)
    with record_selections() as selections:
        exported = jax.export.export(jax.jit(lambda x, w: run_step(layer, x, w)[1][1].sum()))(X, W)
    assert all("exported program" in dict(each.rejected)["direct"] for each in selections)
    (tmp_path / "step").write_bytes(exported.serialize())
    np.savez(tmp_path / "arguments", X, W)
    code = """if True:
        import pathlib, sys, jax, numpy
        directory = pathlib.Path(sys.argv[1])
        exported = jax.export.deserialize(bytearray((directory / "step").read_bytes()))
        print(exported.call(*numpy.load(directory / "arguments.npz").values()))
        assert "jconv" not in sys.modules
    """
    expected = float(run_step(run_lax_conv, X, W)[1][1].sum())
    assert float(run_python(code, tmp_path)) == pytest.approx(expected, rel=1e-4)


def test_symbolic_sizes_run_a_portable_algorithm():
    shape = jax.export.symbolic_shape("n, 9, 9, 8")
    (selected,) = jconv.explain(jconv.conv, X, W)
    problem = selected.problem.replace_geometry(batch=shape[0])
    assert (
        dict(selection.select_algorithm(problem, Target("cpu"), None).rejected)["direct"]
        == "needs static sizes"
    )


def test_persistent_compilation_cache(tmp_path):
    code = """if True:
        import sys, jax, numpy, jconv
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        x, w = numpy.ones((2, 9, 9, 8), "f4"), numpy.ones((3, 3, 8, 8), "f4")
        dw = jax.jit(jax.grad(lambda w, x: jconv.conv(x, w, activation="relu").sum()))(w, x)
        print(numpy.asarray(dw)[1, 1, 0, 0], any("cache_hits" in event for event in events))
    """
    assert run_python(code, tmp_path).split() == ["162.0", "False"]
    assert run_python(code, tmp_path).split() == ["162.0", "True"]


def test_hundreds_of_shapes():
    def convolve_prefixes(x, w):
        return [jconv.conv(x[:, :size], w, padding="CAUSAL")[0, -1] for size in range(1, 201)]

    x, w = make_normal_arrays((1, 200, 2), (2, 2, 3))
    expected = run_lax_conv(x, w, padding=[(1, 0)])[0]
    assert_trees_close(np.stack(jax.jit(convolve_prefixes)(x, w)), expected)


def test_kernels_run_inside_scan():
    def run_layers(layer, x, weights):
        return jax.lax.scan(lambda x, w: (jax.nn.relu(layer(x, w / 8)), None), x, weights)[0]

    weights = np.stack([W, -W, W[::-1]])
    actual, expected = (
        functools.partial(run_step, functools.partial(run_layers, layer))
        for layer in (jconv.conv, run_lax_conv)
    )
    assert {algorithm for _, algorithm in list_passes(actual, X, weights)} == {"direct"}
    assert_trees_close(actual(X, weights), expected(X, weights))


@pytest.mark.parametrize("uses_shard_map", [False, True])
def test_kernels_run_on_every_shard(uses_shard_map):
    mesh, args = shard_arrays(EXPLICIT, [X, W], [P("d"), P()])
    layer = jconv.conv
    if uses_shard_map:
        layer = jax.shard_map(layer, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
    with jax.set_mesh(mesh):
        step = jax.jit(functools.partial(run_step, layer)).lower(*args).compile()
    assert step.as_text().count('custom_call_target="jconv_direct_') == 2
    assert "all-gather" not in step.as_text()
    assert_trees_close(step(*args), run_step(run_lax_conv, X, W))
