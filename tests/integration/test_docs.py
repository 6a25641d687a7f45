"""The Python in the documentation runs. The blocks of a page share one namespace."""

import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[2]
BLOCKS_BY_PAGE = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}
# The pages that import other libraries than JAX, Flax and Optax.
MARKS_BY_PAGE = {"recipes.md": pytest.mark.integration}


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=MARKS_BY_PAGE.get(page, ())) for page in BLOCKS_BY_PAGE]
)
def test_code_blocks_run(page):
    namespace = {}
    with jax.numpy_rank_promotion("allow"):
        for block in BLOCKS_BY_PAGE[page]:
            exec(block, namespace)
    assert any("jconv" in block for block in BLOCKS_BY_PAGE[page])
