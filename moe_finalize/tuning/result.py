"""What a sweep returns. This file needs no Triton."""

from pathlib import Path
from typing import NamedTuple

from ..backends import tables
from ..backends.base import Config
from .timing import Timing
from .workload import Workload

Timings = dict[Config, list[Timing]]  # of each config that passed, at each batch size of a job


class Outcome(NamedTuple):
    key: tables.Key
    tokens: list[int]
    config: Config
    microseconds: list[float]  # at each of `tokens`
    default_microseconds: list[float]
    candidates: Timings
    workloads: list[Workload]  # what was timed at each of `tokens`; they were judged together


class Result(NamedTuple):
    outcomes: list[Outcome]
    finished: bool  # false if the budget ran out
    measured: bool  # false in the interpreter, whose timings say nothing about a device
    table: Path | None  # both are None if the calls run on a back end that has no settings
    csv: Path | None
