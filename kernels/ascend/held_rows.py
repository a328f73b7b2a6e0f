"""Rows held for a sum over H on an NPU. Each arrives a tile at a time, and stays in the unified buffer (UB) in fp32.

So each row is read once, the order of a sum follows H alone, and the transfers' buffers stay small at H = 16,384.
A held row is a pair: its whole lines, and the columns that they leave over. Were it a vector, A2 would copy all of it
to put a tile in.
"""

import triton
import triton.language as tl

from ..tile.parameters import HELD_LINE

try:
    from triton.language.extra.cann.extension import extract_slice, insert_slice
except ImportError:  # only triton-ascend has them, and only it compiles this file
    extract_slice = insert_slice = None

LINE = tl.constexpr(HELD_LINE)
LINES_SUMMED = tl.constexpr(16)  # side by side


@triton.jit
def new_row(spec: tl.constexpr, filling: tl.constexpr) -> tl.tuple:
    lines = tl.full((max(1, spec.hidden // LINE), LINE), filling, tl.float32)
    return lines, tl.full((max(1, spec.hidden % LINE),), filling, tl.float32)


@triton.jit
def take(held: tl.tuple, tile: tl.tuple) -> tl.tensor:
    columns, line = tile
    if columns.numel < LINE:
        return held[1]
    else:
        return tl.reshape(extract_slice(held[0], [line, 0], [columns.numel // LINE, LINE], [1, 1]), columns.shape)


@triton.jit
def put(held: tl.tuple, tile: tl.tuple, values: tl.tensor) -> tl.tuple:
    if values.numel < LINE:
        return held[0], values
    else:
        lines = tl.reshape(values, (values.numel // LINE, LINE))
        return insert_slice(held[0], lines, [tile[1], 0], [values.numel // LINE, LINE], [1, 1]), held[1]


@triton.jit
def each_tile(step: tl.constexpr, call: tl.tuple, spec: tl.constexpr, state: tl.tuple, rest: tl.tuple) -> tl.tuple:
    """`state`, after `step` has had each tile of a row. A tile is its columns and its first line."""
    lines: tl.constexpr = spec.hidden // LINE
    if lines > 0:
        for line in range(0, lines, spec.config.block // LINE):
            state = step(call, spec, state, (line * LINE + tl.arange(0, spec.config.block), line), *rest)
    if spec.hidden % LINE > 0:
        state = step(call, spec, state, (lines * LINE + tl.arange(0, spec.hidden % LINE), lines), *rest)
    return state


@triton.jit
def sum_of(held: tl.tuple, spec: tl.constexpr, squared: tl.constexpr) -> tl.tensor:
    """Groups of lines are added in turn and then across. The lines and the columns left over follow."""
    lines: tl.constexpr = spec.hidden // LINE
    grouped: tl.constexpr = lines // LINES_SUMMED * LINES_SUMMED
    total = 0.0
    if grouped > 0:
        sums = _summands(held, 0, LINES_SUMMED * LINE, squared)
        for line in range(LINES_SUMMED, grouped, LINES_SUMMED):
            sums += _summands(held, line, LINES_SUMMED * LINE, squared)
        total = tl.sum(sums)
    if lines > grouped:
        total += tl.sum(_summands(held, grouped, (lines - grouped) * LINE, squared))
    if spec.hidden % LINE > 0:
        total += tl.sum(_summands(held, lines, spec.hidden % LINE, squared))
    return total


@triton.jit
def _summands(held: tl.tuple, line: tl.tensor, width: tl.constexpr, squared: tl.constexpr) -> tl.tensor:
    values = take(held, (tl.arange(0, width), line))
    return values * values if squared else values
