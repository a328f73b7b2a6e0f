"""What the machine code says of a kernel's bandwidth on a large batch. These are counts, and not timings."""

import re

from ...backends.base import cdiv
from ...backends.chips import Chip
from ...backends.gpu.tiling import GpuConfig
from ...core.problem import Problem
from ...kernels.operands import OPERANDS, OUTPUTS
from . import sass

SCHEDULERS = 4  # in an SM. Each has a quarter of the registers, and issues one warp's instruction in a cycle
REGISTER_STEP = 8  # a thread's registers are allocated in these
# The warps and the blocks that an SM holds.
_RESIDENT = {"sm_86": (48, 16), "sm_87": (48, 16), "sm_89": (48, 24), "sm_120": (48, 24)}
_USUALLY_RESIDENT = (64, 32)
# GB/s and GHz of an H100 SXM and a B200.
_SPEEDS = {"sm_90": (3350, 1.98), "sm_100": (8000, 1.965)}
# Integers, comparisons, selections and conversions share a pipe that takes two cycles for a warp.
_HALF_RATE = re.compile(r"(IADD|ISETP|IABS|LOP|PLOP|SHF|LEA|PRMT|SEL|FSEL|FSETP|MOV|CS2R|VI|I2F|F2I|F2F|R2P|P2R)")


def with_throughput(
    counts: sass.Counts, code: list[sass.Instruction], problem: Problem, config: GpuConfig, chip: Chip
) -> sass.Counts:
    blocks = blocks_per_sm(counts.registers, config.warps, chip)
    # A tile may end past H. Its threads there run every instruction, and move nothing.
    columns = config.tokens * problem.sizes.hidden / cdiv(problem.sizes.hidden, config.block)
    used_share = columns / (config.tokens * config.block)
    # Only the rows count: the L2 holds what tokens share, and the skips come with the first group alone.
    rows_share = config.group * problem.dtype.itemsize / sum(_bytes_per_column(problem, config.group).values())
    threads = blocks * config.warps * chip.lanes
    in_flight = round(threads * sass.most_bytes_in_flight(code) * used_share * rows_share)
    # The loads of unaligned rows cannot be told from those of the routing.
    counts = counts._replace(blocks_per_sm=blocks, bytes_in_flight_per_sm=in_flight if problem.vectorized else None)
    if chip.arch not in _SPEEDS:
        return counts

    turns = max(1, problem.sizes.top_k // config.group - 1)  # the loop has the whole groups after the first
    every = sass.executed(code, turns, lambda step: True)
    half_rate = sass.executed(code, turns, lambda step: bool(_HALF_RATE.match(step.opcode)))
    issue_cycles = config.warps * max(every, 2 * half_rate) / SCHEDULERS
    gigabytes_per_second, gigahertz = _SPEEDS[chip.arch]
    sizes = _bytes_per_column(problem, problem.sizes.top_k)
    sizes |= {name: problem.matrices[name].dtype.itemsize for name in problem.present(OUTPUTS)}
    moved = columns * sum(size for name, size in sizes.items() if OPERANDS[name].is_per_token or name == "expanded_x")
    memory_cycles = moved / (gigabytes_per_second / gigahertz / chip.cores)
    return counts._replace(issue_time_over_memory_time=round(issue_cycles / memory_cycles, 2))


def blocks_per_sm(registers: int, warps: int, chip: Chip) -> int:
    """Our kernels take too little shared memory for that to count."""
    most_warps, most_blocks = _RESIDENT.get(chip.arch, _USUALLY_RESIDENT)
    per_warp = cdiv(registers, REGISTER_STEP) * REGISTER_STEP * chip.lanes
    resident_warps = min(most_warps, chip.registers // SCHEDULERS // per_warp * SCHEDULERS)
    return min(most_blocks, resident_warps // warps)


def _bytes_per_column(problem: Problem, slots: int) -> dict[str, int]:
    """What a token loads from each tensor, with so many slots. `special_x` takes the place of a row."""
    return {
        name: matrix.dtype.itemsize * (slots if OPERANDS[name].is_per_slot else 1)
        for name, matrix in problem.wide.items()
        if name not in ("special_x", *OUTPUTS)
    }
