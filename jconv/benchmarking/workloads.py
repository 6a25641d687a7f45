"""Layers to benchmark, and the CSV tables that list them."""

from __future__ import annotations

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Mapping
from pathlib import Path

from jconv.core import arguments, shape_inference
from jconv.core.arguments import Shape
from jconv.core.geometry import Geometry

SUITE_PATH = Path(__file__).with_name("workloads.csv")

BATCH_COLUMNS = ("batch", "cpu_batch", "accelerator_batch")
_REQUIRED_COLUMNS = ("spatial", "cin", "cout", "kernel")
_DEFAULT_CELLS = {
    "name": "layer",
    "family": "",
    "stride": "1",
    "dilation": "1",
    "groups": "1",
    "padding": "SAME",
    "transposed": "0",
    "batch": "1",
}
# Any other unknown column is an error, since it may be a misspelt option.
_IGNORED_COLUMNS = ("notes", "remarks", "comment")
_COLUMNS = (*_REQUIRED_COLUMNS, *_DEFAULT_CELLS, *BATCH_COLUMNS[1:], *_IGNORED_COLUMNS)
_BOOLEANS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
# A spreadsheet may write 64 as 64.0. With three digits, the point could separate thousands.
_INTEGER = re.compile(r"\s*(\d+)(?:\.00?)?\s*")


@dataclasses.dataclass(frozen=True)
class Workload:
    """One channels-last layer. A transposed layer maps its geometry's ``y`` to its ``x``."""

    name: str
    family: str
    geometry: Geometry
    transposed: bool = False

    @property
    def input_shape(self) -> Shape:
        return self.geometry.get_shape("y" if self.transposed else "x")

    @property
    def output_shape(self) -> Shape:
        return self.geometry.get_shape("x" if self.transposed else "y")

    def replace_batch(self, batch: int) -> Workload:
        """Return a copy with the batch size ``batch``."""
        return dataclasses.replace(self, geometry=dataclasses.replace(self.geometry, batch=batch))


def parse_workload(cells: Mapping[str, str], on_cpu: bool) -> Workload:
    """Parse ``cells``, the text of one table row by column. Empty cells take their defaults.

    ``on_cpu`` selects between the columns ``cpu_batch`` and ``accelerator_batch``.
    """
    cells = _DEFAULT_CELLS | {column: text for column, text in cells.items() if text}
    if missing := [column for column in _REQUIRED_COLUMNS if column not in cells]:
        raise ValueError(f"no value for {', '.join(missing)}")
    batch_column = "cpu_batch" if on_cpu else "accelerator_batch"
    if batch_column not in cells:
        batch_column = "batch"

    spatial_size = _parse_integers(cells, "spatial")
    rank = len(spatial_size)
    (batch,) = _parse_integers(cells, batch_column, count=1)
    (in_channels,) = _parse_integers(cells, "cin", count=1)
    (out_channels,) = _parse_integers(cells, "cout", count=1)
    (groups,) = _parse_integers(cells, "groups", count=1)
    kernel_size = _parse_integers(cells, "kernel", rank)
    stride = _parse_integers(cells, "stride", rank)
    dilation = _parse_integers(cells, "dilation", rank)
    padding: str | Shape = cells["padding"]
    if cells["padding"][0].isdigit():
        padding = _parse_integers(cells, "padding", rank, minimum=0)
    transposed_text = cells["transposed"].removesuffix(".0")
    is_transposed = _BOOLEANS[arguments.check_choice("transposed", transposed_text, _BOOLEANS)]
    if in_channels % groups or out_channels % groups:
        raise ValueError(
            f"groups={groups} must divide both cin={in_channels} and cout={out_channels}"
        )

    options = shape_inference.check_options(
        (1,) * (rank + 2), stride, padding, dilation, groups, None, None
    )
    input_shape = (batch, *spatial_size, in_channels)
    if is_transposed:
        weight_shape = (*kernel_size, out_channels // groups, in_channels)
        geometry = shape_inference.infer_transposed_shapes(
            options, input_shape, weight_shape
        ).geometry
    else:
        weight_shape = (*kernel_size, in_channels // groups, out_channels)
        geometry = shape_inference.infer_shapes(options, input_shape, weight_shape).geometry
    return Workload(cells["name"], cells["family"], geometry, is_transposed)


def _parse_integers(
    cells: Mapping[str, str], column: str, count: int | None = None, minimum: int = 1
) -> Shape:
    """Parse ``cells[column]``, such as ``56x56``. A single integer is repeated ``count`` times."""
    text = cells[column]
    matches = [_INTEGER.fullmatch(part) for part in re.split("[xX×]", text)]
    values = tuple(int(match[1]) for match in matches if match)
    has_wrong_count = count is not None and len(values) not in (1, count)
    if not all(matches) or has_wrong_count:
        requirement = "an integer"
        if count is None:
            requirement += ", or one for each axis, as in 56x56"
        elif count > 1:
            requirement += f", or {count} of them joined by x"
        raise ValueError(f"{column}={text!r} must be {requirement}")
    if min(values) < minimum:
        raise ValueError(f"{column}={text!r} must be at least {minimum}")
    return values * count if count and len(values) == 1 else values


def read_workloads(
    path: Path, on_cpu: bool, overrides: Mapping[str, str] | None = None
) -> list[Workload]:
    """Read the CSV table at ``path``. ``overrides`` replaces cells, by column, in every row.

    ``on_cpu`` selects between the columns ``cpu_batch`` and ``accelerator_batch``.
    """
    header: list[str] = []
    workloads = []
    for line_number, row in _read_nonempty_rows(path):
        try:
            if not header:
                header = _parse_header(row)
                continue
            cells = {"name": f"line {line_number}", **_map_cells(header, row), **(overrides or {})}
            workloads.append(parse_workload(cells, on_cpu))
        except ValueError as error:
            raise ValueError(f"{path}, line {line_number}: {error}") from None
    if not workloads:
        raise ValueError(f"{path} lists no layers; it needs a header and at least one row")
    return workloads


def _read_nonempty_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return the line number and the stripped cells of each row of the CSV file at ``path``."""
    try:
        text = path.read_text("utf-8-sig")
        first_line = text.lstrip().partition("\n")[0]
        delimiter = max(",;\t", key=first_line.count)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not CSV in UTF-8 ({error}); save it in that format") from None
    return [(line_number, row) for line_number, row in rows if any(row)]


def _parse_header(row: list[str]) -> list[str]:
    header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in row]
    if missing := [column for column in _REQUIRED_COLUMNS if column not in header]:
        raise ValueError(
            f"the header {row} lacks {', '.join(missing)}; the first row must name the columns"
        )
    for column in filter(None, header):
        if header.count(arguments.check_choice("column", column, _COLUMNS)) > 1:
            raise ValueError(f"the column {column!r} appears twice")
    return header


def _map_cells(header: list[str], row: list[str]) -> dict[str, str]:
    """Return the non-empty cells of ``row`` by their column name in ``header``."""
    if any(header[len(row) :]):
        raise ValueError(f"the row has {len(row)} cells, but the header has {len(header)}")
    cells = {}
    for column, cell in itertools.zip_longest(header, row, fillvalue=""):
        if cell and not column:
            raise ValueError(f"the cell {cell!r} has no column name in the header")
        if cell:
            cells[column] = cell
    return cells
