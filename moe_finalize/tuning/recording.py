"""The calls that a program really makes: from a function that is run, or from a file that it has written."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path

from ..core.errors import MoeFinalizeError, cannot, invalid
from ..core.files import read_limited
from ..core.problem import Problem
from . import journal
from .workload import Workload

_recorded: set[tuple[str, Workload]] = set()


def workloads_of(problems: Iterable[Problem]) -> list[Workload]:
    return list(dict.fromkeys(_at_one_token(problem) for problem in problems if problem.sizes.hidden))


def record(problem: Problem) -> None:
    """If the environment names a file, add the call's workload to it. Several processes may share the file."""
    if not (name := os.environ.get("MOE_FINALIZE_RECORD")):
        return
    try:
        if (entry := (name, _at_one_token(problem))) not in _recorded:
            _recorded.add(entry)
            journal.append(Path(name).expanduser(), entry[1].as_json())
    except (OSError, MoeFinalizeError) as error:  # the call itself needs neither the file nor a workload
        warnings.warn(f"moe-finalize could not record a call in {name}: {error}", stacklevel=1)


def read_workloads(path: Path) -> list[Workload]:
    try:
        content = read_limited(path)
    except FileNotFoundError:
        cure = f"Run your program with MOE_FINALIZE_RECORD={path} first, and an engine with MOE_FINALIZE_PLUGIN=1 too"
        raise cannot(f"{path} does not exist. {cure}. It is made at the first call that reaches moe-finalize") from None
    except OSError as error:
        raise cannot(f"{path} cannot be read as a file of recorded calls: {error.strerror}") from None
    except ValueError as error:
        raise cannot(f"{path} cannot be read as a file of recorded calls: {error}") from None
    workloads = []
    for number, entry in journal.parse(content):
        if isinstance(entry, bytes) and entry.startswith(b"{") and b"}" not in entry:
            warnings.warn(f"{path}, line {number}, is cut short, as by a kill, and is left out", stacklevel=1)
        else:
            workloads.append(_workload_from(entry, f"{path}, line {number}"))
    if not workloads:
        raise invalid(str(path), "at least one call", "none")
    return list(dict.fromkeys(workloads))


def _workload_from(entry: object, where: str) -> Workload:
    if not isinstance(entry, dict) or not entry.keys() >= {"hidden", "top_k"}:
        raise cannot(f"{where}: expected a call on each line, in UTF-8, as MOE_FINALIZE_RECORD writes them")
    if unknown := entry.keys() - {field.name for field in fields(Workload)}:
        raise cannot(f"{where}: {', '.join(sorted(unknown))} is unknown. If a newer version wrote it, upgrade")
    try:
        return Workload.from_json(entry)
    except (ValueError, TypeError) as error:
        raise cannot(f"{where}: {getattr(error, 'message', error)}") from None


def _at_one_token(problem: Problem) -> Workload:
    return replace(Workload.like(problem), tokens=1)
