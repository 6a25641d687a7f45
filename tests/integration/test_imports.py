"""The packages form layers without import cycles, and slow imports are deferred."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A package imports only from those listed before it.
PACKAGES = (
    "version cpu_kernels core algorithms autotuning dispatch primitive fusion "
    "quantization lax_rewrite "
    "api linen nnx benchmarking cli"
)
ORDER = ["pallas_kernels", *(f"jconv.{package}" for package in PACKAGES.split())]


def get_layer_index(module):
    return next(
        (index for index, package in enumerate(ORDER) if f"{module}.".startswith(f"{package}.")),
        None,
    )


def test_packages_import_only_from_lower_layers():
    edges = []
    for path in [*ROOT.glob("jconv/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and not module.startswith("jconv.__"):
                edges += [(module, f"{node.module}.{alias.name}") for alias in node.names]
    internal_edges = [
        (importer, imported)
        for importer, imported in edges
        if imported.startswith(("jconv.", "pallas_kernels."))
    ]
    assert (
        internal_edges
        and [
            (importer, imported)
            for importer, imported in internal_edges
            if get_layer_index(imported) > get_layer_index(importer)
        ]
        == []
    )


def test_importing_jconv_loads_no_optional_library():
    code = "import sys, jconv; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "jconv" in loaded
    assert not {"flax", "rich", "llvmlite", "jax.experimental.pallas"} & set(loaded)
