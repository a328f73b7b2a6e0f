"""Ascend: run triton-ascend as far as it goes, and read its plan for the unified buffer (UB)."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton

from ...backends.ascend.backend import BACKEND, AscendConfig
from ...backends.ascend.tiling import at_batch_size
from ...backends.chips import Chip
from ...core.problem import Problem
from ...kernels.operands import OPERANDS, Role

CANN_VERSION = "9.3.0"  # planned for where there is no CANN: the one that triton-ascend recommends
_run = subprocess.run  # the real one, whoever has taken its place
# After this pass, buffers are placed and pipes synchronised, but loops and operations are still legible.
_LEGIBLE_PASS = "hivm-graph-sync-solver"
_NO_LAST_STAGE = "Cannot find bisheng"
# What the toolchain goes on to say for that reason alone. For the 950 it also suspects a stack overflow.
_ITS_CONSEQUENCES = re.compile(
    r"bisheng under|binary path of the BiSheng|execute bisheng|Failed to compile BiShengLIR|External hivmc run fails"
    r"|Failed to run BiShengIR|VF stack overflow suspected"
)
# A guard runs from 0 to a flag. The loop over k ends at a constant; that over tiles starts elsewhere.
_GUARD = re.compile(r"= %c0_i32 to %\d+ step %c1_i32")
FUSED = re.compile(r"[._]v?(?:mula|madd|axpy|fma|fmuladd)\w*\b")
_LOAD = re.compile(r"hivm\.hir\.load |ExtractedLoadOrStore")  # a transfer, or a loop that gathers
_A2_OPERATION = re.compile(r"hivm\.hir\.(v\w+|copy)\b")
_950_OPERATION = re.compile(r"= (?:arith|math)\.(?!constant)(\w+).*vector<\d+x(?:bf|f)\d+>")
_OPERATIONS = {"cast": ("vcast", "extf"), "add": ("vadd", "addf"), "multiply": ("vmul", "mulf")}  # on A2 and the 950
_OPERATION_NAMES = {spelling: name for name, spellings in _OPERATIONS.items() for spelling in spellings}


class Report(NamedTuple):
    ub_used_bytes: int
    ub_available_bytes: int
    double_buffered: bool  # every transfer of a slot has the config's buffers, with no retry and no buffer reused
    dropped_slots_skipped: bool  # no transfer of a slot has left the loop that guards it
    transfers_per_slot: int
    vector_operations_per_slot: str
    vector_passes_per_tile: int  # with every slot kept
    waits_for_vector_pipe: int  # places where the scalar unit, which issues the transfers, does so
    fused_multiply_adds: int
    stopped: str


def build(problem: Problem, config: AscendConfig, chip: Chip, directory: Path) -> Report:
    """Write the lowered kernel, the planned IR, the toolchain's log and, with CANN, the binary into `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    stem = directory / problem.sizes.scenario.kernel_name
    variant = BACKEND.variant(problem, config, chip)
    compiled = at_batch_size(config, problem)
    logs: list[str] = []

    def run_planner(command: list[str], environment: dict[str, str] | None) -> subprocess.CompletedProcess[bytes]:
        """triton-ascend's own command, made to tell what it did."""
        shutil.copy(command[1], stem.with_suffix(".ttadapter"))
        with tempfile.TemporaryDirectory() as scratch:
            tell = ["--enable-print-memory-allocated-size", f"--mlir-print-ir-after={_LEGIBLE_PASS}"]
            done = _run([*command, *tell, f"--save-temps={scratch}"], env=environment, cwd=scratch, capture_output=True)
            for pattern, suffix in (("*.opt.mlir", ".hivm.mlir"), ("*.ll", ".ll")):  # only the 950 gets to LLVM IR
                stem.with_suffix(suffix).unlink(missing_ok=True)
                for found in Path(scratch).glob(pattern):
                    shutil.copy(found, stem.with_suffix(suffix))
        logs.append((done.stdout + done.stderr).decode(errors="replace"))
        stem.with_suffix(".log").write_text(logs[-1], encoding="utf-8")
        done.check_returncode()
        return done

    try:
        with without_device(), running_compiler_by(run_planner):
            kernel = BACKEND.compile(variant, chip)
        stem.with_suffix(".npubin").write_bytes(kernel.asm["npubin"])
        stopped = "at the end: the binary is built"
    except triton.TritonError:
        if not logs:
            raise
        if problems := other_failures(logs[-1]):
            raise RuntimeError("\n".join([f"bishengir-compile failed; its log is {stem}.log", *problems])) from None
        stopped = "before machine code, which needs CANN's bisheng compiler; all earlier stages passed"

    by_tile = [row for row in map(OPERANDS.__getitem__, problem.wide) if not row.is_per_slot]
    skip_transfers = sum(row.role not in (Role.ROWS, Role.OUTPUT) for row in by_tile)
    skip_transfers *= 2 if problem.sizes.hidden % compiled.block else 1  # the tail has its own
    used = re.findall(r"Allocated UB size = (\d+) bits", logs[-1])
    available = re.findall(r'"UB_SIZE", (\d+)', stem.with_suffix(".hivm.mlir").read_text(encoding="utf-8"))
    lines = _functions(logs[-1])[stem.name].splitlines()
    last_stage = next(path for path in map(stem.with_suffix, (".ll", ".hivm.mlir")) if path.exists())
    return Report(
        int(used[0]) // 8,
        int(available[0]) // 8,
        *read_slot_loop(logs[-1], stem.name, skip_transfers, compiled.buffers),
        count_passes(lines),
        sum("wait_flag[<PIPE_V>, <PIPE_S>" in line for line in lines),
        len(FUSED.findall(last_stage.read_text(encoding="utf-8"))),
        stopped,
    )


@contextmanager
def without_device() -> Iterator[None]:
    """Let triton-ascend compile afresh with no NPU, and with no CANN."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = {"TRITON_COMPILE_ONLY": "1", "TRITON_CACHE_DIR": str(scratch / "cache")}
        if not os.environ.get("ASCEND_HOME_PATH"):
            write_cann_version(scratch)
            settings["ASCEND_HOME_PATH"] = str(scratch)
        stack.enter_context(mock.patch.dict(os.environ, settings))
        yield


def running_compiler_by(run: Callable[[list[str], dict[str, str] | None], object]) -> AbstractContextManager[object]:
    """Inside it, `run` gets triton-ascend's command for a kernel, and its environment. Other commands run as ever."""

    def route(command: Any, *args: Any, **kwargs: Any) -> object:
        is_ours = isinstance(command, list) and "--enable-triton-kernel-compile=true" in command
        return run(command, kwargs.get("env")) if is_ours else _run(command, *args, **kwargs)

    return mock.patch.object(subprocess, "run", route)


def write_cann_version(home: Path) -> None:
    """All of CANN that triton-ascend reads before its last stage. The version decides some of its options."""
    (home / f"{platform.machine()}-linux").mkdir()
    (home / f"{platform.machine()}-linux/ascend_toolkit_install.info").write_text(f"version={CANN_VERSION}\n")


def other_failures(log: str) -> list[str]:
    """The errors in a failed run's log, unless the missing last stage explains them all."""
    errors = [line for line in log.splitlines() if re.search(r"\[ERROR\]|\berror:", line)]
    others = [line for line in errors if not _ITS_CONSEQUENCES.search(line)]
    return others if _NO_LAST_STAGE in log else others or errors or ["it gave no reason"]


def read_slot_loop(log: str, kernel_name: str, skip_transfers: int, buffers: int) -> tuple[bool, bool, int, str]:
    functions = _functions(log)
    lines = functions[kernel_name].splitlines()
    loops = [_guard_or_block(lines, i) for i, line in enumerate(lines) if _LOAD.search(line)]
    guarded = [loop for loop in loops if _GUARD.search(loop[0])]
    body = "\n".join((guarded or loops)[0][1:])  # an ordinary slot's comes first

    operations = _A2_OPERATION.findall(body)
    for callee in re.findall(r"func\.call @(\w+)", body):  # the 950 fuses them; its first loop has each once
        operations += _950_OPERATION.findall(functions[callee].partition("vector.transfer_write")[0]) or ["copy"]
    transfers = body.count("hivm.hir.load ")
    troubled = re.search(r"may stall pipe|ub overflow|retrying with (?!enable-vf-stack-limit)", log, re.IGNORECASE)
    doubled = body.count(f"hivm.multi_buffer = {buffers}") >= transfers
    names = ", ".join(_OPERATION_NAMES.get(operation, operation) for operation in operations)
    return doubled and not troubled, len(loops) - len(guarded) <= skip_transfers, transfers, names


def count_passes(lines: list[str]) -> int:
    """Over one tile in the first loop of tiles. On the 950, a pass is a function that may fuse several operations."""
    tile_loop = [i for i, line in enumerate(lines) if "scf.for" in line][1]  # the compiler adds one over the programs
    return _passes_in(_enclosing_block(lines, tile_loop + 1)[1:])


def _passes_in(body: list[str]) -> int:
    passes, has_row, position = 0, False, 0
    while position < len(body):
        line = body[position]
        if "scf.for" in line:
            inner = _enclosing_block(body, position + 1)[1:]
            bounds = re.search(r"= %c(\d+)_i32 to %c(\d+)_i32 step %c(\d+)_i32", line)
            if bounds:
                passes += _passes_in(inner) * len(range(*map(int, bounds.groups())))
            elif not has_row and any(map(_LOAD.search, inner)):
                passes, has_row = passes + _passes_in(inner), True  # an ordinary slot enters only the first guard
            position += len(inner)
        else:
            passes += bool(_A2_OPERATION.search(line) or "func.call" in line)
        position += 1
    return passes


def _functions(log: str) -> dict[str, str]:
    """As they were first printed: a retry prints them again."""
    return dict(reversed(re.findall(r"^func\.func @(\w+)(\(.*?^\})", log, re.MULTILINE | re.DOTALL)))


def _guard_or_block(lines: list[str], position: int) -> list[str]:
    """The innermost guard round a line, or else its own block."""
    inner = position
    while _depth(lines[inner]) > 0:
        outer = next(i for i in range(inner, -1, -1) if _depth(lines[i]) < _depth(lines[inner]))
        if _GUARD.search(lines[outer]):
            return _enclosing_block(lines, inner)
        inner = outer
    return _enclosing_block(lines, position)


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip())


def _enclosing_block(lines: list[str], position: int) -> list[str]:
    depth = list(map(_depth, lines))
    start = next(i for i in range(position, -1, -1) if depth[i] < depth[position])
    end = next(i for i in range(position, len(lines)) if depth[i] < depth[position])
    return lines[start:end]
