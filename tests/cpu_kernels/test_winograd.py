"""What the shared suite's small problems do not reach in Winograd's kernels."""

import dataclasses

import numpy as np
import pytest

import jconv
from jconv.cpu_kernels.winograd import plan, toom_cook
from tests.support.helpers import check_passes, make_geometry, make_normal_arrays


@pytest.fixture(autouse=True)
def fresh_plans():
    plan.plan_pass.cache_clear()
    yield
    plan.plan_pass.cache_clear()


@pytest.fixture
def force_cells(monkeypatch):
    """A function that allows only the cell shape with the greatest ``key``."""
    list_cell_shapes = plan._list_cell_shapes

    def force(key):
        monkeypatch.setattr(
            plan, "_list_cell_shapes", lambda p: [max(list_cell_shapes(p), key=key)]
        )

    return force


def get_growth(cell_shape):
    return np.prod([transform.growth for transform in cell_shape])


@pytest.mark.parametrize("taps", range(1, toom_cook.MAX_PRODUCTS))
def test_the_matrices_give_the_correlation(taps):
    rng = np.random.default_rng(taps)
    for outputs in range(1, toom_cook.MAX_PRODUCTS + 2 - taps):
        matrices = toom_cook.get_matrices(outputs, taps)
        x, w = rng.normal(size=outputs + taps - 1), rng.normal(size=taps)
        y = matrices.outputs.T @ ((matrices.kernel @ w) * (matrices.data @ x))
        np.testing.assert_allclose(y, np.correlate(x, w), atol=1e-12)


@pytest.mark.parametrize(
    "geometry",
    [
        make_geometry((2, 40, 6), (3, 6, 5), dilation=4, padding="CAUSAL"),
        make_geometry((2, 9, 10, 6), (3, 3, 6, 5), dilation=(2, 3)),
        make_geometry((2, 9, 10, 6), (5, 5, 3, 4), groups=2),
        make_geometry((1, 11, 12, 6), (4, 3, 2, 6), stride=2, groups=3),
        make_geometry((1, 21, 12, 6), (3, 3, 6, 5), stride=(2, 1), dilation=(3, 1)),
        make_geometry((1, 5, 6, 7, 4), (3, 3, 3, 4, 3)),
    ],
    ids=str,
)
def test_largest_cells(force_cells, geometry):
    force_cells(get_growth)
    check_passes(geometry, "winograd")


@pytest.mark.parametrize("shares_weights", [False, True])
def test_depth_in_chunks(monkeypatch, shares_weights):
    monkeypatch.setattr(plan, "_list_weight_options", lambda *_: [(32, shares_weights)])
    check_passes(
        make_geometry((2, 5, 6, 260), (3, 3, 130, 150), groups=2),
        "winograd",
        conv_kinds=["forward", "input_grad"],
    )


@pytest.mark.parametrize("taps", [3, 5])
@pytest.mark.parametrize("channels", [256, 1024])
def test_the_plan_that_rounds_most_is_accurate(force_cells, taps, channels):
    force_cells(get_growth)
    geometry = make_geometry((1, 12, 12, channels), (taps, taps, channels, 8))
    check_passes(geometry, "winograd", conv_kinds=["forward"])
    long_sums = dataclasses.replace(geometry, batch=channels // 16, in_channels=8)
    check_passes(long_sums, "winograd", conv_kinds=["filter_grad"])


@pytest.mark.parametrize("means", [(1000, 0, 0), (5, 5, 5), (0, 100, 1000)])
def test_large_means_with_many_channels(means):
    def add_means(*arrays):
        return [array + np.float32(mean) for array, mean in zip(arrays, means)]

    check_passes(make_geometry((1, 9, 8, 1024), (3, 3, 1024, 8)), "winograd", add_means)


def test_finite_results_are_not_recomputed():
    """The direct stages would give small integers exactly; ragged channels must not start them."""
    x, w = (np.round(4 * array) for array in make_normal_arrays((2, 13, 11, 21), (3, 3, 21, 19)))
    y = jconv.conv(x, w, implementation="winograd")
    dw = jconv.conv_filter_grad(x, np.round(y / 64), w.shape, implementation="winograd")
    assert all((result != np.round(result)).any() for result in (y, dw))
