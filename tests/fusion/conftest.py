import jax
import pytest

from jconv.fusion import operations


@pytest.fixture(autouse=True, scope="module")
def fuse_small_arrays():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operations, "MIN_ELEMENT_COUNT", 256)
        yield
    jax.clear_caches()
