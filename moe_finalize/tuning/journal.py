"""A file that survives a kill at any moment: a line of JSON for each entry, on the disk as soon as it is added."""

import json
import os
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def append(path: Path, entry: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" + json.dumps(entry))  # the newline first: it ends a line that a kill cut short
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> list[Any]:
    return [entry for _, entry in parse(path.read_bytes()) if not isinstance(entry, bytes)] if path.exists() else []


def parse(content: bytes) -> Iterator[tuple[int, Any]]:
    """The number of each line that is not blank, with its entry, or with its bytes if it is not JSON."""
    for number, line in enumerate(content.splitlines(), 1):
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError):
            if text := line.removeprefix(BOM_UTF8).strip():
                yield number, text
