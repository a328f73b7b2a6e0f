"""How a batch is cut into tiles for an NPU's vector cores, and what fits their unified buffer (UB)."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ...core.problem import BATCH_LIMITS, Problem
from ...kernels.operands import BIASES, OUTPUTS, SKIPS, TOTALS
from ...kernels.tile.parameters import HELD_LINE
from ..base import cdiv, settings
from ..chips import Chip

UB_BLOCK_BYTES = 32  # the UB is addressed in these
UB_PADDING_BYTES = 8192  # for rounding each buffer up, and for scalars
SUM_BYTES = 12 * 1024  # for the partial sums of a held row
MOST_BUFFERS = 4
# The batch sizes up to each of these get a tile of their own.
SPREAD_LIMITS = (4, 8, 12, 16, 24, BATCH_LIMITS[0])


class AscendConfig(NamedTuple):
    block: int  # columns per tile; what H leaves over is one shorter tile
    buffers: int = 2  # for each transfer
    spread: int = 0  # up to 32 tokens get narrower tiles, as long as that makes at most so many in all
    narrowest: int = 1024  # columns below which no tile is narrowed
    gathers: bool = False  # load element by element, as A2 and A3 must for a sum over strided rows


def rule(problem: Problem, chip: Chip) -> AscendConfig:
    """The widest tile. Only a whole row's leftover room goes to more buffers."""
    hidden = problem.sizes.hidden
    buffers = max((n for n in range(2, MOST_BUFFERS + 1) if hidden <= columns_that_fit(problem, chip, n)), default=2)
    config = AscendConfig(hidden, buffers, gathers=problem.needs_whole_row and _pads_elements(problem, chip))
    if problem.sizes.batch_class == 0 and not problem.needs_whole_row:
        config = config._replace(spread=chip.cores, narrowest=settings("ascend")["defaults"]["decode_shortest_tile"])
    return fitted(config, problem, chip)


def candidates(problem: Problem, chip: Chip) -> Iterator[AscendConfig]:
    space, usual = settings("ascend")["search"], rule(problem, chip)
    for tiles, buffers in product(space["tiles_per_token"], space["buffers"]):
        block = max(space["shortest_tile"], cdiv(problem.sizes.hidden, tiles))
        yield fitted(usual._replace(block=block, buffers=buffers), problem, chip)


def refinements(config: AscendConfig) -> Iterator[AscendConfig]:
    space = settings("ascend")["search"]
    if config.spread:
        for tiles, narrowest in product(space["decode_tiles_per_core"], space["decode_shortest_tile"]):
            yield config._replace(spread=config.spread * tiles, narrowest=narrowest)


def why_unusable(config: AscendConfig, problem: Problem, chip: Chip) -> str | None:
    if not 2 <= config.buffers <= MOST_BUFFERS or config.spread < 0 or config.narrowest < 1:
        return f"2 to {MOST_BUFFERS} buffers, a spread of at least 0 and a narrowest of at least 1"
    hidden, room = problem.sizes.hidden, columns_that_fit(problem, chip, config.buffers)
    if not 1 <= config.block <= hidden or _with_tail(config.block, hidden) > room:
        return f"a block of 1 to H columns that, with its tail, is at most the {room} that the UB holds"
    if config.gathers != (problem.needs_whole_row and _pads_elements(problem, chip)):
        return "gathers for a sum over strided rows on A2 and A3, and only there"
    if problem.needs_whole_row and config.block not in _blocks_of_lines(hidden):
        return f"for a sum over H, a block out of {', '.join(map(str, _blocks_of_lines(hidden)))}"
    return None


def fitted(config: AscendConfig, problem: Problem, chip: Chip) -> AscendConfig:
    """With the widest tile up to its own that fits the UB and, if one of a fair size can, divides H."""
    hidden, step = problem.sizes.hidden, _step(problem)
    room = columns_that_fit(problem, chip, config.buffers)
    widest = min(max(config.block, step), room)
    if problem.needs_whole_row:
        blocks = _blocks_of_lines(hidden)
        fitting = (block for block in blocks if block <= config.block and _with_tail(block, hidden) <= room)
        return config._replace(block=max(fitting, default=blocks[0]))
    if hidden <= widest:
        return config._replace(block=hidden)
    for block in range(widest // step * step, widest // 4, -step):
        if hidden % block == 0:
            return config._replace(block=block)
    return config._replace(block=min(widest, room // 2) // step * step)


def at_batch_size(config: AscendConfig, problem: Problem) -> AscendConfig:
    """The block and the buffers that are compiled in for this N. They never take more of the UB than the config's."""
    hidden, step = problem.sizes.hidden, _step(problem)
    unchanged = AscendConfig(config.block, config.buffers, gathers=config.gathers)
    if problem.sizes.batch_class > 0 or problem.needs_whole_row:
        return unchanged
    tokens = SPREAD_LIMITS[bisect_left(SPREAD_LIMITS, problem.sizes.num_tokens)]
    most = max(1, min(config.spread // tokens, hidden // config.narrowest))
    even = (hidden // tiles for tiles in range(most, most // 2, -1) if hidden % (tiles * step) == 0)
    block = next(even, cdiv(hidden, most * step) * step)
    buffers = config.buffers * _with_tail(config.block, hidden) // _with_tail(block, hidden)
    if block >= config.block or buffers < config.buffers:
        return unchanged
    return AscendConfig(block, min(buffers, MOST_BUFFERS))


def columns_that_fit(problem: Problem, chip: Chip, buffers: int = 2) -> int:
    """How many columns the UB holds with no buffer reused. The tests hold this against the compiler's own plans."""
    room = chip.ub_bytes - UB_PADDING_BYTES
    if problem.needs_whole_row:  # a norm holds a row and the token's sum. A gate's products borrow either's place
        room -= SUM_BYTES + 4 * problem.sizes.hidden * (1 + problem.has("norm_eps"))
    return room // _column_bytes(problem, chip, buffers)


def _column_bytes(problem: Problem, chip: Chip, buffers: int) -> int:
    has_registers = chip.has_vector_registers
    sizes = {name: matrix.dtype.itemsize for name, matrix in problem.wide.items()}
    if problem.has("special_x"):  # special slots transfer the biases into buffers of their own
        sizes |= {f"special {name}": sizes[name] for name in problem.present(BIASES)}
    if _pads_elements(problem, chip):
        if problem.needs_whole_row:  # every load gathers, with its offsets beside it
            return (buffers * 4 + 16) * len(sizes)
        return ((buffers + 2) * len(sizes) + 1) * UB_BLOCK_BYTES
    nan_tiles = 0
    if sizes["out"] == 2:
        nan_tiles = sum(sizes[name] for name in problem.present(TOTALS)) * (buffers if has_registers else 1)
    if problem.needs_whole_row:
        fp32_tiles = 1 if has_registers and not problem.has("special_x") else len(sizes) + 2
    elif problem.has("special_x"):
        fp32_tiles = len(sizes)
    elif has_registers:
        fp32_tiles = 1  # the sum
    else:  # the sum, a copy of each 16-bit input, and the zeros. A plain `x1` is widened straight into the sum
        is_plain = problem.present(SKIPS) == ("x1",) and not problem.has("x1_gate")
        fp32_tiles = 2 - is_plain + sum(size == 2 for name, size in sizes.items() if name not in ("x1", *OUTPUTS))
    return buffers * sum(sizes.values()) + nan_tiles + 4 * fp32_tiles


def _pads_elements(problem: Problem, chip: Chip) -> bool:
    """On A2 and A3 a strided transfer gives each element a block, and so does all that is computed from it."""
    return not chip.has_vector_registers and any(matrix.inner_stride != 1 for matrix in problem.wide.values())


def _blocks_of_lines(hidden: int) -> list[int]:
    """Those that cut a held row's whole lines evenly."""
    lines = hidden // HELD_LINE
    return [count * HELD_LINE for count in range(1, lines + 1) if lines % count == 0] or [hidden]


def _with_tail(block: int, hidden: int) -> int:
    return block + hidden % block  # the tail has buffers of its own


def _step(problem: Problem) -> int:
    return UB_BLOCK_BYTES // min(matrix.dtype.itemsize for matrix in problem.wide.values())
