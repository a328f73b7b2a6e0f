"""Every measurement, saved as it is made: a line of JSON each, and a CSV made from them."""

import csv
import io
import itertools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from ..backends.tables import replace_file
from . import journal
from .timing import Timing


class Record(NamedTuple):
    setting: dict[str, Any]  # device, versions, workload, stage and config: equal settings are not measured twice
    date: str
    status: str  # "measured", "interpreted", "wrong" or "failed"
    microseconds: list[float] | None
    error: str

    @property
    def timing(self) -> Timing | None:
        return Timing(*self.microseconds) if self.microseconds else None


class Measurements:
    def __init__(self, table: Path, *, fresh: bool) -> None:
        self._path, self.csv_path = table.with_suffix(".jsonl"), table.with_suffix(".csv")
        self._lock = FileLock(table.with_suffix(".lock"))
        self._known = {} if fresh else {_identity(record.setting): record for record in self._read()}

    def find(self, setting: dict[str, Any]) -> Record | None:
        return self._known.get(_identity(setting))

    def add(self, record: Record) -> None:
        self._known[_identity(record.setting)] = record
        with self._lock:
            journal.append(self._path, record._asdict())

    def write_csv(self) -> None:
        with self._lock:
            rows = [_row(record) for record in self._read()]
            text = io.StringIO()
            writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)))
            writer.writeheader()
            writer.writerows(rows)
            replace_file(self.csv_path, text.getvalue())

    def _read(self) -> list[Record]:
        return [Record(**entry) for entry in journal.read(self._path) if _is_record(entry)]  # others are measured again


def _is_record(entry: object) -> bool:
    match entry:
        case {"setting": dict(), "date": str(), "status": str(), "microseconds": times, "error": str(), **rest} if (
            not rest
        ):
            is_timing = isinstance(times, list) and len(times) == len(Timing._fields)
            return times is None or (
                is_timing and all(type(time) in (int, float) for time in times) and 0 < times[0] < math.inf
            )
    return False


def _identity(setting: dict[str, Any]) -> str:
    return json.dumps(setting, sort_keys=True)


def _row(record: Record) -> dict[str, Any]:
    times = dict(itertools.zip_longest(("median_us", "p10_us", "p90_us"), record.microseconds or ()))
    row = {"date": record.date, "status": record.status, **times, **record.setting, "error": record.error}
    # A spreadsheet would run text that starts like a formula.
    return {
        column: f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
        for column, value in row.items()
    }
