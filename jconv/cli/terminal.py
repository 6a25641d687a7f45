"""Progress on standard error, and reports on standard output."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

JsonObject = dict[str, Any]

_REDIRECTED_OUTPUT_WIDTH = 200


def track_progress[T](items: Sequence[T], get_label: Callable[[T], str] = str) -> Iterator[T]:
    """Yield ``items``, and show ``get_label(item)`` in a progress bar or, in a log, as a line."""
    console = Console(stderr=True, markup=False, highlight=False)
    progress_bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        auto_refresh=False,  # a refresh thread would take a core from the timed code
        disable=not console.is_terminal,
    )
    with progress_bar:
        task = progress_bar.add_task("", total=len(items))
        for index, item in enumerate(items):
            progress_bar.update(task, completed=index, description=get_label(item), refresh=True)
            if not console.is_terminal:
                console.print(f"[{index + 1}/{len(items)}] {get_label(item)}")
            yield item


def make_table(*headers: str, numeric: Sequence[str] = ()) -> Table:
    """Return an empty table with ``headers``. Those in ``numeric`` are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    return table


def format_skipped_layers(layers: Iterable[JsonObject]) -> list[str]:
    """Return a line for each of a report's ``layers`` that has a ``"skipped"`` reason."""
    return [
        f"Skipped {layer['name']}: {layer['skipped']}" for layer in layers if "skipped" in layer
    ]


def print_sections(*sections: Table | str) -> None:
    """Print each of ``sections`` on a new line, without interpreting markup."""
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = _REDIRECTED_OUTPUT_WIDTH
    for section in sections:
        console.print(section)


def print_report(
    report: JsonObject, format_report: Callable[[JsonObject], Sequence[Table | str]], as_json: bool
) -> None:
    """Print ``report`` as JSON if ``as_json``, and otherwise as ``format_report(report)``."""
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_sections(*format_report(report))
