"""The two sums that the gradients are made of: over the slots that name a row, and over a row's columns.

Both add in fp32, a piece at a time, and never wait for the device. They are operators, so that a compiler sees one
call each, and not loops whose length it would have to know.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..backends.base import cdiv
from ..core.arguments import pack
from ..core.problem import Mode
from ..core.reference import gather
from .adjoint_kernel import by_kernel

# An eighth in fp32 is a quarter of the whole in bf16. The dot products have more room: no rows' gradient is there yet.
SUM_PIECES, DOT_PIECES = 8, 4
SMALLEST_PIECE = 2**17  # elements; below it, the time goes into torch's calls
LARGEST_CPU_PIECE = 2**20  # stays in the cache, and the allocator reuses its pages
COLUMN_STEP = 32  # a cache line of bf16
# Where `embedding_bag` is known to be there, and not to wait.
DEVICES_WITH_BAGS = ("cpu", "cuda")

Found = TypeVar("Found")
Summer = Callable[[Tensor], Tensor]  # from (N + 1, columns) to (rows, columns), both in fp32


def piece_length(length: int, elements_each: int, pieces: int, device: torch.device) -> int:
    elements = max(length * elements_each // pieces, SMALLEST_PIECE)
    return cdiv(min(elements, LARGEST_CPU_PIECE) if device.type == "cpu" else elements, max(elements_each, 1))


def _by_kernel(
    name: str, upstream: Tensor, buffer: Tensor, rows: Tensor, weights: Tensor | None, backend: str
) -> Tensor | None:
    """Each of the two sums is a gradient of the bare merge."""
    tensors = (buffer, rows, None, None, None, weights, None, None)
    found = by_kernel(pack(tensors, (Mode.DROPLESS_ROW, None, None, backend), {}), [name], upstream)
    return found[name] if found else None


def _sum_by_row(
    upstream: Tensor, rows: Tensor, weights: Tensor | None, count: int, dtype: torch.dtype, backend: str
) -> Tensor:
    """(count, H): row r is the sum of `weights[i, k] * upstream[i]` where `rows[i, k]` is r. -1 names no row."""
    num_tokens, hidden = upstream.shape
    if 0 in (num_tokens, hidden, count):
        return upstream.new_zeros((count, hidden), dtype=dtype)
    stand_in = upstream.new_empty((), dtype=dtype).expand(count, hidden)
    if (result := _by_kernel("expanded_x", upstream, stand_in, rows, weights, backend)) is not None:
        return result

    slots, flat = torch.arange(rows.numel(), device=rows.device), rows.flatten()
    dropped = flat < 0
    # A slot with no row adds zeros, from a token after the last. Each to another row, or one sum would be very long.
    tokens = (slots // rows.shape[1]).masked_fill_(dropped, num_tokens)
    weights = None if weights is None else weights.flatten().masked_fill(dropped, 0)
    summer = _by_bags if rows.device.type in DEVICES_WITH_BAGS else _by_additions
    add_up = summer(torch.where(dropped, slots % count, flat), tokens, weights, count)

    # Pieces of columns, since only the device knows which slots a piece of rows would need.
    width = piece_length(hidden, count + num_tokens, SUM_PIECES, rows.device)
    width = min(cdiv(width, COLUMN_STEP) * COLUMN_STEP, hidden)
    source = upstream.new_zeros((num_tokens + 1, width), dtype=torch.float32)
    of_tokens, result = source[:-1], upstream.new_empty((count, hidden), dtype=dtype)
    for start in (*range(0, hidden - width, width), hidden - width):  # the last may overlap the one before it
        of_tokens.copy_(upstream.narrow(1, start, width))
        result.narrow(1, start, width).copy_(add_up(source))
    return result


def _by_bags(rows: Tensor, tokens: Tensor, weights: Tensor | None, count: int) -> Summer:
    """Each row's slots are added in their own order, so every run gives the same bits."""
    rows, order = rows.sort(stable=True)
    starts = torch.searchsorted(rows, torch.arange(count, device=rows.device))
    tokens, weights = tokens[order], None if weights is None else weights[order]
    return lambda source: embedding_bag(tokens, source, starts, mode="sum", per_sample_weights=weights)


def _by_additions(rows: Tensor, tokens: Tensor, weights: Tensor | None, count: int) -> Summer:
    factors = 1 if weights is None else weights.unsqueeze(1)
    return lambda source: source.new_zeros((count, source.shape[1])).index_add_(0, rows, source[tokens].mul_(factors))


def _dot_by_slot(upstream: Tensor, buffer: Tensor, rows: Tensor, backend: str) -> Tensor:
    """(N, K), in fp32: the dot product of `upstream[i]` with the row `rows[i, k]` of `buffer`."""
    if buffer.dim() == 2 and (result := _by_kernel("scales", upstream, buffer, rows, None, backend)) is not None:
        return result
    result = upstream.new_empty(rows.shape, dtype=torch.float32)
    step = piece_length(rows.shape[0], (rows.shape[1] + 1) * upstream.shape[1], DOT_PIECES, rows.device)
    for of_tokens, its_rows, dots in zip(upstream.split(step), rows.split(step), result.split(step), strict=True):
        # No matrix product, whose precision is the user's setting.
        torch.sum(gather(buffer, its_rows).float().mul_(of_tokens.float().unsqueeze(1)), 2, out=dots)
    return result


_library = torch.library.Library("moe_finalize", "FRAGMENT")


def register(schema: str, run: Callable[..., Found], fake: Callable[..., Found]) -> Callable[..., Found]:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator: Callable[..., Found] = getattr(torch.ops.moe_finalize, name).default
    torch.library.register_fake(f"moe_finalize::{name}", fake, lib=_library)
    return operator


sum_by_row = register(
    "sum_by_row(Tensor upstream, Tensor rows, Tensor? weights, SymInt count, ScalarType dtype, str backend) -> Tensor",
    _sum_by_row,
    lambda upstream, rows, weights, count, dtype, backend: upstream.new_empty((count, upstream.shape[1]), dtype=dtype),
)
dot_by_slot = register(
    "dot_by_slot(Tensor upstream, Tensor buffer, Tensor rows, str backend) -> Tensor",
    _dot_by_slot,
    lambda upstream, buffer, rows, backend: upstream.new_empty(rows.shape, dtype=torch.float32),
)
