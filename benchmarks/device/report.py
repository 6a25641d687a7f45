"""The summary of a device run's records, and its Markdown tables."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence

from benchmarks.device import cost_fit, journal
from benchmarks.support.tables import Cell, format_environment, format_table
from jconv.cli.terminal import JsonObject

# Each column's heading, the variant that it describes, and the baseline's variant.
_SPEEDUP_COLUMNS = {
    "× lax": ("jconv", "lax"),
    "× PyTorch": ("jconv", "torch"),
    "× lax, kernels only": ("pallas", "lax"),
}
_NON_LAYER_FAMILIES = ("network", "reported")


def summarize_records(records: Sequence[JsonObject]) -> JsonObject:
    """The validation counts, the last measurement of each program's variants, and the cost fits."""
    (environment,) = [each for each in records if each["kind"] == "environment"]
    validation: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    programs: dict[str, JsonObject] = {}
    for record in records:
        if record["kind"] == "case":
            validation[record["algorithm"]][record["status"]] += 1
        elif record["kind"] == "program":
            program = programs.setdefault(record["name"], {"family": record["family"]})
            program[record["variant"]] = {
                name: record[name]
                for name in ("status", "seconds", "peak_bytes", "compile_seconds", "algorithms")
                if name in record
            } | {"device_seconds": cost_fit.get_device_seconds(record)}
    return {
        **{name: environment[name] for name in ("machine", "platform", "dtype", "versions")},
        "validation": dict(sorted(validation.items())),
        "programs": dict(sorted(programs.items(), key=lambda item: (item[1]["family"], item[0]))),
        "failure_counts": collections.Counter(
            record["kind"] for record in records if record.get("status", "passed") != "passed"
        ),
        "cost_fits": [fit._asdict() for fit in cost_fit.fit_cost_models(records)],
    }


def _get_speedup(program: JsonObject, variant: str, baseline: str) -> float | None:
    """The ratio of device times if both were profiled, or else of wall times."""
    for name in ("device_seconds", "seconds"):
        seconds, baseline_seconds = (
            program.get(each, {}).get(name) for each in (variant, baseline)
        )
        if seconds and baseline_seconds:
            return baseline_seconds / seconds
    return None


def _format_family_row(label: str, programs: Sequence[JsonObject]) -> dict[str, Cell]:
    row: dict[str, Cell] = {"Training step": label}
    for heading, variants in _SPEEDUP_COLUMNS.items():
        speedups = [speedup for each in programs if (speedup := _get_speedup(each, *variants))]
        # A mean of only some layers would omit exactly those that failed.
        row[heading] = (
            statistics.geometric_mean(speedups) if len(speedups) == len(programs) else None
        )
        if heading == "× lax":
            row["× lax, worst"] = min(speedups, default=None)
    return row


def format_speedups(summary: JsonObject) -> str:
    """The geometric mean speedup of each family of layers, and the speedup of each network."""
    programs = summary["programs"]
    families: dict[str, list[JsonObject]] = collections.defaultdict(list)
    for program in programs.values():
        if program["family"] not in _NON_LAYER_FAMILIES and "jconv" in program:
            families[program["family"].replace("_", " ") or "other"].append(program)
    if families:
        families["all"] = [program for layers in families.values() for program in layers]
    rows = [_format_family_row(f"{name} ({len(each)})", each) for name, each in families.items()]
    rows += [
        _format_family_row(name, [program])
        for name, program in programs.items()
        if program["family"] == "network"
    ]
    return f"{format_table(rows)}\n{summary['dtype']}; {format_environment(summary)}"


def format_report(summary: JsonObject) -> str:
    """Every table: validation, programs, families, and the fits of the cost models."""
    validation_rows = [
        {"Kernel": name}
        | {status: str(counts.get(status, 0)) for status in ("passed", "failed", "timeout")}
        | {"no reference": str(counts.get("unavailable", 0))}
        for name, counts in summary["validation"].items()
    ]
    program_rows = [_format_program_row(*item) for item in summary["programs"].items()]
    fit_rows = [
        {
            "Kernel": fit["algorithm"],
            "Pass": fit["conv_kind"],
            "Samples": str(fit["sample_count"]),
            "Overhead, µs": fit["overhead_seconds"] * 1e6,
            "ns per estimated cycle": fit["seconds_per_cycle"] * 1e9,
            "Median error": f"{fit['median_error']:.0%}",
            "First config's efficiency": fit["first_config_efficiency"],
        }
        for fit in summary["cost_fits"]
    ]
    tables = [format_table(rows) for rows in (validation_rows, program_rows, fit_rows) if rows]
    if counts := summary["failure_counts"]:
        details = ", ".join(f"{count} of kind {kind!r}" for kind, count in counts.items())
        tables.append(f"Records in {journal.LOG_NAME} that did not pass: {details}.\n")
    return "\n".join([*tables, format_speedups(summary)])


def _format_program_row(name: str, program: JsonObject) -> dict[str, Cell]:
    lax_result = program.get("lax", {})
    lax_seconds = lax_result.get("device_seconds") or lax_result.get("seconds")
    row: dict[str, Cell] = {"Program": name, "lax, µs": lax_seconds and lax_seconds * 1e6}
    for heading, (variant, baseline) in _SPEEDUP_COLUMNS.items():
        status = program.get(variant, {}).get("status", "passed")
        row[heading] = _get_speedup(program, variant, baseline) if status == "passed" else status
    result = program.get("jconv") or program.get("pallas", {})
    return row | {"Algorithms": ", ".join(result.get("algorithms", ()))}
