"""Tables of tuned configs on disk. docs/tuning.md has the format."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from ..core.files import read_limited
from ..core.problem import BATCH_LIMITS, Problem, Scenario, dtype_name
from ..kernels.operands import FLOATS, OPERANDS
from .base import SHIPPED, C, Config
from .chips import Chip

FORMAT = 1
_MARKED_CLASS = 1  # the one batch class whose best config depends on whether slots are dropped
_CLASS_ENDS = (*BATCH_LIMITS, None)
# The inputs whose presence matters to a config. `v` stands for the three tensors of constant experts.
_KEYED = tuple(sorted(name for name, operand in OPERANDS.items() if operand.keyed))
_RETIRED_SETTINGS = ("divides",)  # stored tables may name them


class TableError(RuntimeError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"the table {path} cannot be used, and is left as it is: {cause}")


class Key(NamedTuple):
    """What a config is tuned for."""

    hidden: int
    top_k: int
    max_tokens: int | None  # the end of the batch class
    dtype: str
    mode: int
    inputs: str  # the optional ones, such as "x1 scales"
    drops: bool | None = None  # whether the call suggests dropped slots. None serves both kinds

    @classmethod
    def of(cls, problem: Problem) -> "Key":
        sizes = problem.sizes
        inputs = " ".join(problem.present(_KEYED))
        dtype = dtype_name(problem.dtype)
        key = cls(sizes.hidden, sizes.top_k, _CLASS_ENDS[sizes.batch_class], dtype, sizes.scenario.value, inputs)
        return key._replace(drops=problem.suggests_drops) if sizes.batch_class == _MARKED_CLASS else key

    def serves(self, other: "Key") -> bool:
        """Whether an entry with this key was tuned for calls with the other."""
        return self in (other, other._replace(drops=None))


def user_directory() -> Path:
    return Path(os.path.expanduser(os.environ.get("MOE_FINALIZE_TABLES") or "~/.moe-finalize"))


def path_for(chip: Chip, directory: Path) -> Path:
    return directory / f"{chip.arch}--{re.sub(r'[^A-Za-z0-9]+', '-', chip.name).strip('-')}.json"


def paths_for(chip: Chip) -> list[tuple[str, Path]]:
    """The user's tables, then the shipped ones. In each place this device's comes before others of its architecture."""

    def distance(path: Path) -> tuple[bool, bool, Path]:
        return path != path_for(chip, path.parent), chip.name not in path.stem.split("-"), path  # as with "H200" alone

    return [
        (owner, path)
        for owner, directory in (("user", user_directory()), ("shipped", SHIPPED))
        for path in sorted(directory.glob(f"{chip.arch}--*.json"), key=distance)
    ]


def read(path: Path, config_type: type[C]) -> dict[Key, C]:
    return _parse(path, config_type)[1]


def store(path: Path, chip: Chip, key: Key, config: Config, evidence: dict[str, object]) -> None:
    """Add or replace one entry. Others, and fields that this release does not know, stay."""
    from filelock import FileLock

    with FileLock(path.resolve().with_suffix(".lock")):
        table: Any = {"format": FORMAT, "backend": chip.backend, "arch": chip.arch, "device": chip.name, "entries": []}
        if path.exists():
            table = _parse(path, type(config))[0]
        # A sweep with dropped slots leaves an unmarked entry for calls that suggest none. No older one may hide it.
        replaced = (key, key._replace(drops=bool(key.drops)))
        table["entries"] = [entry for entry in table["entries"] if _key(entry) not in replaced]
        fields = {name: value for name, value in key._asdict().items() if name != "drops" or value is not None}
        table["entries"].append({"key": fields, "config": config._asdict(), **evidence})
        replace_file(path, json.dumps(table, indent=1) + "\n")


def replace_file(path: Path, text: str) -> None:
    """A reader, or a crash, finds the old content or the new. The caller holds the lock."""
    path = path.resolve()  # a link stays a link
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def config_from(fields: dict[str, object], config_type: type[C]) -> C:
    _check_names(fields, config_type, "config")
    config = config_type(**fields)
    for name, kind in config_type.__annotations__.items():
        if type(getattr(config, name)) is not kind:
            raise TypeError(f"{name} must be of type {kind.__name__}, not {getattr(config, name)!r}")
    return config


def _parse(path: Path, config_type: type[C]) -> tuple[dict[str, Any], dict[Key, C]]:
    place = ""
    try:
        table = json.loads(read_limited(path))
        if not isinstance(table, dict):
            raise TypeError("it is not a JSON object")
        if type(table["format"]) is not int:
            raise TypeError(f"format must be a whole number, not {table['format']!r}")
        if table["format"] != FORMAT:
            raise ValueError(
                f"it has format {table['format']!r}, and this release reads {FORMAT}: upgrade moe-finalize"
            )
        if not path.name.startswith(f"{table['arch']}--"):
            raise ValueError(f"it was made for {table['arch']}, which is not what its name says")
        if not isinstance(table["entries"], list):
            raise TypeError("entries must be a list")
        configs = {}
        for number, entry in enumerate(table["entries"], 1):
            place = f"entry {number}: "
            fields = {name: value for name, value in {**entry["config"]}.items() if name not in _RETIRED_SETTINGS}
            configs[_key(entry)] = config_from(fields, config_type)
    except KeyError as error:
        raise TableError(path, f"{place}the field {error} is missing") from None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise TableError(path, f"{place}{error}") from None
    return table, configs


def _key(entry: dict[str, Any]) -> Key:
    _check_names(entry["key"], Key, "key")
    key = Key(**entry["key"])
    counts_are_right = all(type(count) is int and count > 0 for count in (key.hidden, key.top_k))
    known = key.max_tokens in _CLASS_ENDS and key.dtype in FLOATS and isinstance(key.drops, bool | None)
    if not (counts_are_right and known and key.mode in range(len(Scenario)) and isinstance(key.inputs, str)):
        raise ValueError(f"no call has the key {entry['key']}")
    if unknown := set(key.inputs.split()) - set(_KEYED):
        raise ValueError(f"inputs are {' '.join(_KEYED)}, separated by spaces, and not {min(unknown)!r}")
    return key._replace(inputs=" ".join(sorted(key.inputs.split())))


def _check_names(fields: object, kind: Any, title: str) -> None:
    if not isinstance(fields, dict):
        raise TypeError(f"{title} must be an object")
    if unknown := [name for name in fields if name not in kind._fields]:
        raise TypeError(f"{title} has no field {unknown[0]!r}")
    if absent := [name for name in kind._fields if name not in fields and name not in kind._field_defaults]:
        raise TypeError(f"{title} lacks {', '.join(absent)}")
