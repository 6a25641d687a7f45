"""Markdown tables of benchmark results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jconv.cli.terminal import JsonObject

Cell = str | float | None  # None is a figure that was not measured


def _format_cell(cell: Cell, significant_digits: int) -> str:
    if cell is None:
        return "not measured"
    if isinstance(cell, str):
        return cell
    if cell >= 10:
        return f"{cell:.0f}"
    return f"{cell:.{significant_digits - 1 if cell >= 1 else 2}f}"


def format_table(rows: Sequence[Mapping[str, Cell]], significant_digits: int = 3) -> str:
    """Return ``rows`` as a Markdown table, without the columns that have no measurement."""
    if not rows:
        return ""
    headers = [header for header in rows[0] if any(row[header] is not None for row in rows)]
    lines = [headers, ["---"] * len(headers)]
    lines += [[_format_cell(row[header], significant_digits) for header in headers] for row in rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def format_environment(results: JsonObject) -> str:
    """Return a line with the machine and the versions of the stored ``results``."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"{results['machine']}; {versions}.\n"
