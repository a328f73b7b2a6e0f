"""ROCm: each stage of a kernel's compilation, and counts from its assembly."""

import re
from pathlib import Path
from typing import NamedTuple

from ...backends.chips import Chip
from ...backends.gpu.rocm import BACKEND
from ...backends.gpu.tiling import GpuConfig
from ...core.problem import Problem
from .stages import write_stages

_FUSED = re.compile(r"v_(pk_)?(fma|mad|mac)\w*_(b?f16|f32)|v_(fma|mad)_mix|v_dot")
# With a factor of 1 or an addend of -0, it is how one plain step reads an fp16.
_ONE_STEP = re.compile(r"v_fma_mix\w* v\d+, ([^,]+, 1\.0,|1\.0,|[^,]+, [^,]+, neg\(0\))")
_FUSED_IN_A_DIVISION = 5  # they refine the quotient of a gate's sigmoid


class Counts(NamedTuple):
    registers: int
    spilled_bytes: int
    fused_multiply_adds: int
    waits_on_memory: int


def build(problem: Problem, config: GpuConfig, chip: Chip, directory: Path) -> Counts:
    """Write each stage of the compilation into `directory`."""
    kernel = BACKEND.compile(BACKEND.variant(problem, config, chip), chip)
    write_stages(kernel, "amdgcn", "hsaco", directory)
    return count(kernel.asm["amdgcn"])


def count(assembly: str) -> Counts:
    def stated(field: str) -> int:
        (value,) = re.findall(rf"\.{field}:\s+(\d+)", assembly)
        return int(value)

    code = re.findall(r"^\s+((?:[sv]|ds|global|buffer|flat)_[^;\n]*)", assembly, re.MULTILINE)
    fused = sum(bool(_FUSED.match(line)) and not _ONE_STEP.match(line) for line in code)
    fused -= _FUSED_IN_A_DIVISION * sum(line.startswith("v_div_fixup_f32") for line in code)
    return Counts(stated("vgpr_count"), stated("private_segment_fixed_size"), fused, _waits_on_memory(code))


def _waits_on_memory(code: list[str]) -> int:
    """The longest chain of loads in which each is issued after the wait for the one before, in the listing's order."""
    waits = 0
    vector: list[int] = []  # for each access in flight, the length of the chain that it ends
    scalar: list[int] = []
    has_parameters = True  # their address is in s[0:1] until those registers get another use
    for line in code:
        reads_parameters = has_parameters and line.startswith("s_load") and ", s[0:1]," in line
        if re.search(r"\bs(0\b|1\b|\[0:)", line.partition(",")[0] if reads_parameters else line):
            has_parameters = False
        if re.match(r"(global|buffer|flat)_(load|store)", line):  # one counter serves both, but no store ends a chain
            vector.append(waits + 1 if "_load" in line else 0)
        elif line.startswith("s_load") and not reads_parameters:
            scalar.append(waits + 1)
        elif line.startswith("s_waitcnt"):
            if left := re.search(r"vmcnt\((\d+)\)", line):  # they arrive in order
                arrived = max(0, len(vector) - int(left[1]))
                waits, vector = max([waits, *vector[:arrived]]), vector[arrived:]
            if "lgkmcnt(0)" in line:
                waits, scalar = max([waits, *scalar]), []
    return waits
