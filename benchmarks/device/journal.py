"""The files of a device run: a log of its measurements, and an archive of its autotuning cache."""

from __future__ import annotations

import contextlib
import json
import shutil
import threading
from pathlib import Path

from jconv.cli.terminal import JsonObject

LOG_NAME = "results.jsonl"
ARCHIVE_NAME = "cache.zip"


def read_records(output_directory: Path) -> list[JsonObject]:
    """The records in the log, oldest first, without a line that a killed process left partial."""
    records = []
    for line in (output_directory / LOG_NAME).read_text("utf-8").splitlines():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return records


class Journal:
    """The records of this run and of earlier runs in ``output_directory``, shared by threads.

    Each record has a ``kind`` and a ``key``, which identify it. That of a measurement also has a
    ``status``: "passed"; "failed" or "timeout"; or "unavailable", if lax failed or memory ran out.

    Attributes:
        cache_directory: Receives the archived cache. It has too many files to be an output itself.
        lock: Must be held to write to ``cache_directory``.
    """

    def __init__(self, output_directory: Path, cache_directory: Path, retries_failed: bool) -> None:
        self.cache_directory = cache_directory
        self.lock = threading.RLock()
        self._log_path = output_directory / LOG_NAME
        self._archive_path = output_directory / ARCHIVE_NAME
        output_directory.mkdir(parents=True, exist_ok=True)
        records = read_records(output_directory) if self._log_path.exists() else []
        if retries_failed:
            # Every job runs again, and restores the cache from the records that remain.
            records = [
                record
                for record in records
                if record["kind"] != "job" and record.get("status", "passed") == "passed"
            ]
            self._archive_path.unlink(missing_ok=True)
        self._records = {(record["kind"], record["key"]): record for record in records}
        temporary_path = self._log_path.with_suffix(".tmp")
        temporary_path.write_text("".join(json.dumps(each) + "\n" for each in records), "utf-8")
        temporary_path.replace(self._log_path)
        if self._archive_path.exists():
            shutil.unpack_archive(self._archive_path, cache_directory)

    def get_record(self, kind: str, key: str) -> JsonObject | None:
        return self._records.get((kind, key))

    def list_records(self) -> list[JsonObject]:
        with self.lock:
            return list(self._records.values())

    def add_record(self, kind: str, key: str, fields: JsonObject) -> JsonObject:
        record = {"kind": kind, "key": key, **fields}
        with self.lock, self._log_path.open("a", encoding="utf-8") as log:
            log.write(json.dumps(record) + "\n")
            self._records[kind, key] = record
        return record

    def archive_cache(self) -> None:
        with self.lock:
            temporary_name = str(self._archive_path.with_suffix(".tmp"))
            path = shutil.make_archive(temporary_name, "zip", self.cache_directory)
            Path(path).replace(self._archive_path)
