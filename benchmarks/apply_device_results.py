"""Bundle the cache of a `tune_device` run, fit the cost models to it, and update the docs."""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

from benchmarks import render_docs
from benchmarks.device import journal, report
from benchmarks.support import results
from jconv.autotuning import cache


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="of benchmarks.tune_device")
    directory = parser.parse_args(argv).output_directory
    records = journal.read_records(directory) if (directory / journal.LOG_NAME).exists() else []
    if not records:
        parser.error(f"{directory} has no records in {journal.LOG_NAME}")
    summary = report.summarize_records(records)
    if summary["platform"] == "cpu":
        parser.error("the results are from a CPU; they would override the heuristics on every CPU")
    shutil.unpack_archive(directory / journal.ARCHIVE_NAME, cache.BUNDLED_CACHE_DIRECTORY)
    results.write_results("device", summary)
    render_docs.update_pages()
    print(report.format_report(summary))


if __name__ == "__main__":
    main()
