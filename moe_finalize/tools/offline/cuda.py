"""CUDA: each stage of a kernel's compilation, down to its machine code."""

import subprocess
from pathlib import Path

import triton

from ...backends.chips import Chip
from ...backends.gpu.cuda import BACKEND
from ...backends.gpu.tiling import GpuConfig
from ...core.problem import Problem
from . import sass
from .stages import write_stages
from .throughput import with_throughput


def build(problem: Problem, config: GpuConfig, chip: Chip, directory: Path) -> sass.Counts:
    """Write each stage of the compilation into `directory`."""
    kernel = BACKEND.compile(BACKEND.variant(problem, config, chip), chip)
    cubin = write_stages(kernel, "ptx", "cubin", directory)
    listing = disassemble(cubin)
    cubin.with_suffix(".sass").write_text(listing, encoding="utf-8")
    return with_throughput(sass.count(listing), sass.instructions(listing), problem, config, chip)


def disassemble(cubin: Path) -> str:
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.absolute()]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout
