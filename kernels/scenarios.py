"""The entry kernels. A scenario is a way to read a slot's index and a way to find its row."""

import triton
import triton.language as tl

from .ascend.schedule import finalize_tiles_apart, finalize_whole_tokens
from .gpu.schedule import finalize_tiles
from .tile.addressing import (
    index_in_column_order,
    index_in_row_order,
    index_in_token_order,
    row_in_flat_buffer,
    row_in_padded_buffer,
)


@triton.jit
def finalize(call: tl.tuple, spec: tl.constexpr, read_index: tl.constexpr, locate_row: tl.constexpr) -> None:
    if spec.chip.ub_bytes == 0:
        finalize_tiles(call, spec, read_index, locate_row)
    elif spec.needs_whole_row:
        finalize_whole_tokens(call, spec, read_index, locate_row)
    else:
        finalize_tiles_apart(call, spec, read_index, locate_row)


@triton.jit
def finalize_dropless_column(call: tl.tuple, spec: tl.constexpr) -> None:
    finalize(call, spec, index_in_column_order, row_in_flat_buffer)


@triton.jit
def finalize_drop_pad_column(call: tl.tuple, spec: tl.constexpr) -> None:
    finalize(call, spec, index_in_column_order, row_in_padded_buffer)


@triton.jit
def finalize_dropless_row(call: tl.tuple, spec: tl.constexpr) -> None:
    finalize(call, spec, index_in_row_order, row_in_flat_buffer)


@triton.jit
def finalize_drop_pad_row(call: tl.tuple, spec: tl.constexpr) -> None:
    finalize(call, spec, index_in_row_order, row_in_padded_buffer)


@triton.jit
def finalize_token_order(call: tl.tuple, spec: tl.constexpr) -> None:
    finalize(call, spec, index_in_token_order, row_in_padded_buffer)
