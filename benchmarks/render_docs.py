"""Rewrite the documentation's tables and chart from the results in benchmarks/results/.

A generated section is the text between `<!-- generated: NAME -->` and `<!-- end -->`, where NAME
is a key of SECTIONS. In every table, a cell holds one figure and higher is better.
"""

from __future__ import annotations

import functools
import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.device import report
from benchmarks.support.results import load_results
from benchmarks.support.tables import Cell, format_environment, format_table
from jconv.cli.terminal import JsonObject

ROOT = Path(__file__).resolve().parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
CHART_PATH = ROOT / "docs" / "speed.svg"

_GENERATED_SECTION = re.compile(r"<!-- generated: (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def _get_ratio(row: JsonObject, name: str, baseline: str, metric: str = "seconds") -> float | None:
    """Return the ``metric`` of ``baseline`` over that of ``name``, if ``row`` has both."""
    values = row.get(metric, {})
    return values[baseline] / values[name] if name in values and baseline in values else None


def _get_speedups(rows: Iterable[JsonObject], name: str, baseline: str) -> list[float]:
    return [row["seconds"][baseline] / row["seconds"][name] for row in rows]


def _get_mean_speedup(rows: Iterable[JsonObject], name: str, baseline: str) -> float:
    return statistics.geometric_mean(_get_speedups(rows, name, baseline))


def _load_layers_by_family() -> dict[str, list[JsonObject]]:
    layers_by_family: dict[str, list[JsonObject]] = {}
    for layer in load_results("layers")["layers"].values():
        layers_by_family.setdefault(layer["family"].replace("_", " "), []).append(layer)
    return layers_by_family


def render_summary() -> str:
    network_rows = [
        {
            "Unedited Flax network with `accelerate`": name,
            "× stock Flax": _get_ratio(row, "accelerate", "stock"),
            "× PyTorch": _get_ratio(row, "accelerate", "torch"),
            "× `torch.compile`": _get_ratio(row, "accelerate", "torch_compile"),
        }
        for name, row in load_results("networks")["networks"].items()
    ]
    family_rows: list[dict[str, Cell]] = [
        {
            "Single layers": f"{family} ({len(layers)})",
            "× lax, worst": min(_get_speedups(layers, "jconv", "stock")),
            "× lax, best": max(_get_speedups(layers, "jconv", "stock")),
            "× PyTorch, worst": min(_get_speedups(layers, "jconv", "torch")),
            "× PyTorch, best": max(_get_speedups(layers, "jconv", "torch")),
        }
        for family, layers in _load_layers_by_family().items()
    ]
    return f"{format_table(network_rows, 2)}\n{format_table(family_rows, 2)}"


def render_network_speed() -> str:
    results = load_results("networks")
    placements = {
        "accelerate": "around the step",
        "inside_grad": "inside `grad`",
        "fast_math": "around the step, `fast_math`",
    }
    rows = [
        {
            "Network": f"{name}, {row['image_size']}×{row['image_size']}",
            "`accelerate`": placement,
            "Images/s": row["batch"] / row["seconds"][key],
            "× stock Flax": _get_ratio(row, key, "stock"),
            "× PyTorch": _get_ratio(row, key, "torch"),
            "× `torch.compile`": _get_ratio(row, key, "torch_compile"),
        }
        for name, row in results["networks"].items()
        for key, placement in placements.items()
        if key in row["seconds"]
    ]
    return f"{format_table(rows)}\n{format_environment(results)}"


def render_network_cost() -> str:
    networks = load_results("networks")["networks"]
    rows = [
        {
            "Network": name,
            "Compile speed, × stock Flax": _get_ratio(
                row, "accelerate", "stock", "compile_seconds"
            ),
            "Memory reduction": _get_ratio(row, "accelerate", "stock", "peak_bytes"),
        }
        for name, row in networks.items()
    ]
    seconds = [row["compile_seconds"]["accelerate"] for row in networks.values()]
    compile_range = f"A step compiles in {min(seconds):.0f} to {max(seconds):.0f} s.\n"
    return f"{format_table(rows)}\n{compile_range}"


def render_layers() -> str:
    results = load_results("layers")
    all_layers = list(results["layers"].values())
    rows: list[dict[str, Cell]] = [
        {
            "Family": f"{family} ({len(layers)})",
            "× lax": _get_mean_speedup(layers, "jconv", "stock"),
            "× PyTorch": _get_mean_speedup(layers, "jconv", "torch"),
            "× PyTorch, worst": min(_get_speedups(layers, "jconv", "torch")),
            "× PyTorch, best": max(_get_speedups(layers, "jconv", "torch")),
            "× PyTorch, with `fast_math`": _get_mean_speedup(layers, "fast_math", "torch"),
        }
        for family, layers in (_load_layers_by_family() | {"all": all_layers}).items()
    ]
    seconds = max(layer["compile_seconds"]["jconv"] for layer in all_layers)
    compile_limit = f"Without `fast_math`, a step compiles in at most {seconds:.2f} s.\n"
    return f"{format_table(rows)}\n{compile_limit}{format_environment(results)}"


def render_layouts_and_dtypes() -> str:
    results = load_results("layouts_and_dtypes")
    rows = [
        {"Layer": f"`{name}`"} | {variant: 1 / ratio for variant, ratio in time_ratios.items()}
        for name, time_ratios in results["time_ratios"].items()
    ]
    return f"{format_table(rows, 2)}\n{format_environment(results)}"


def render_cases(benchmark_name: str) -> str:
    results = load_results(benchmark_name)
    rows = [
        {"Case": case["name"], "Baseline": case["baseline"], "× baseline": 1 / case["time_ratio"]}
        for case in results["cases"]
    ]
    return f"{format_table(rows, 2)}\n{format_environment(results)}"


def render_litert() -> str:
    results = load_results("litert")
    row = {"Layers": f"{results['dtype']}, batch {results['batch']}"}
    row |= {f"× {name}": mean for name, mean in results["geometric_mean_speedup"].items()}
    return f"{format_table([row])}\n{format_environment(results)}"


def render_gpu_memory_traffic() -> str:
    results = load_results("gpu_memory_traffic")
    rows = [
        {
            "Family": family.replace("_", " "),
            "Traffic efficiency, kernels": f"{1 / row['jconv']['bytes_over_minimum']:.0%}",
            "Traffic efficiency, lax": f"{1 / row['lax']['bytes_over_minimum']:.0%}",
            "Launch reduction": row["lax"]["launches"] / row["jconv"]["launches"],
        }
        for family, row in results["families"].items()
    ]
    return f"{format_table(rows, 2)}\n{format_environment(results)}"


def render_device_speed() -> str:
    try:
        return report.format_speedups(load_results("device"))
    except FileNotFoundError:
        return "No kernel has run on a GPU or TPU, so there are no timings.\n"


SECTIONS: dict[str, Callable[[], str]] = {
    "summary": render_summary,
    "network_speed": render_network_speed,
    "network_cost": render_network_cost,
    "layers": render_layers,
    "layouts_and_dtypes": render_layouts_and_dtypes,
    "slow_lax_cases": functools.partial(render_cases, "slow_lax_cases"),
    "handwritten_layers": functools.partial(render_cases, "handwritten_layers"),
    "litert": render_litert,
    "gpu_memory_traffic": render_gpu_memory_traffic,
    "device_speed": render_device_speed,
}


def render_page(text: str) -> str:
    """Return the Markdown ``text`` with its generated sections up to date."""

    def render_section(match: re.Match[str]) -> str:
        return f"<!-- generated: {match[1]} -->\n{SECTIONS[match[1]]()}<!-- end -->"

    return _GENERATED_SECTION.sub(render_section, text)


def draw_chart(path: Path) -> None:
    """Save a bar chart of the speed of jconv and stock JAX, relative to PyTorch, at ``path``."""
    import matplotlib
    from matplotlib.figure import Figure

    # Each group's label, its stored rows, and the key of jconv's time in them.
    groups = [
        (name, [row], "accelerate") for name, row in load_results("networks")["networks"].items()
    ]
    groups += [(f"{name} layers", rows, "jconv") for name, rows in _load_layers_by_family().items()]
    jconv_speeds, stock_speeds = {}, {}
    for index, (_, rows, key) in enumerate(groups):
        jconv_speeds[index - 0.2] = _get_mean_speedup(rows, key, "torch")
        if "stock" in rows[0]["seconds"]:
            stock_speeds[index + 0.2] = _get_mean_speedup(rows, "stock", "torch")

    figure = Figure((7.5, 0.8 + 0.33 * len(groups)), layout="constrained", facecolor="white")
    axes = figure.subplots()
    series = ("jconv", "#1565c0", jconv_speeds), ("stock JAX", "#b0b7bd", stock_speeds)
    for label, color, speeds in series:
        bars = axes.barh(list(speeds), list(speeds.values()), 0.4, color=color, label=label)
        axes.bar_label(bars, fmt="{:.2g}×", padding=3, fontsize=8)
    axes.set_xscale("log")
    axes.axvline(1, color="#c62828", linewidth=1, label="PyTorch", zorder=0)
    axes.set_yticks(range(len(groups)), [label for label, _, _ in groups])
    axes.invert_yaxis()
    axes.set_xlabel("Speed of a float32 training step on a CPU (PyTorch = 1)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jconv"}):
        figure.savefig(path, metadata={"Date": None})


def update_pages() -> None:
    for page in PAGES:
        page.write_text(render_page(page.read_text("utf-8")), "utf-8")


def main() -> None:
    update_pages()
    draw_chart(CHART_PATH)


if __name__ == "__main__":
    main()
