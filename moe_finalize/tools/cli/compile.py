"""Compile, with no device, the kernel that a call would launch."""

import argparse
from importlib import import_module

from ...backends.chips import Chip
from ...core.errors import cannot
from . import explain
from .output import print_facts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    explain.add_arguments(parser, compiles=True)


def run(arguments: argparse.Namespace) -> int:
    (problem, *others), chip = explain.problems_from(arguments), arguments.target
    if others:
        raise cannot(
            f"compile builds one kernel, and {arguments.calls} has {1 + len(others)} calls: keep one line of it"
        )
    if not isinstance(chip, Chip) or chip.is_emulated:
        raise cannot("compile is for accelerators: give --target a GPU or an NPU")
    config = explain.explain(problem, chip)
    report = import_module(f"moe_finalize.tools.offline.{chip.backend}").build(problem, config, chip, arguments.out)
    counts = {name: value for name, value in report._asdict().items() if value is not None}
    print_facts({**counts, "files": arguments.out})
    return 0
