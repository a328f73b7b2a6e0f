"""The gradients through a norm on each row, in fp32 and a piece of the slots at a time.

For one slot, let v be its row with the bias, g the gain, s its weight, d the upstream row and r the inverse root:

    of s:  r * D,  where D is the sum over H of d * g * v
    of v:  a * d * g - b * v,  where a = s * r and b = a * r * r * D / H. If g comes first, b is multiplied by g * g
    of g:  a * d * v,  less b * v * v * g if g comes first
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..core.reference import gather
from .adjoints import piece_length, register

PIECES = 32  # six such pieces in fp32 are three eighths of the whole in bf16


def _through_norm(
    upstream: Tensor,
    buffer: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    experts: Tensor | None,
    bias: Tensor | None,
    gain: Tensor | None,
    offset: float,
    eps: float,
    weight_first: bool,
    round_rows: bool,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    """Of the weights, the buffer as a matrix, the bias and the gain. A row of -1 drops its slot."""
    of_weights, of_rows, of_bias, of_gain = _zeros(upstream, buffer, rows, bias, gain, wanted)
    wants_weights, wants_rows, wants_bias, wants_gain = wanted
    hidden, top_k = upstream.shape[1], rows.shape[1]
    # In the order of their rows, so that the slots which share one are neighbours. Dropped ones come first.
    rows, slots = rows.flatten().sort(stable=True)
    ids = torch.zeros_like(rows) if experts is None else experts.take(slots)
    # Whatever a dropped slot computes goes into the spare last row of each result.
    is_kept = rows >= 0
    row_places, bias_places = rows.where(is_kept, len(of_rows) - 1), ids.where(is_kept, len(of_bias) - 1)
    gain_places = ids.clamp(max=len(of_gain) - 2).where(is_kept, len(of_gain) - 1)  # a shared gain is one row
    scales = upstream.new_ones(len(rows), dtype=torch.float32) if weights is None else weights.take(slots)
    runs = _Runs(rows, hidden)

    def add_piece(piece: slice) -> None:
        row = gather(buffer, rows[piece].clamp(min=0)).float()
        if bias is not None:
            row += gather(bias, ids[piece])
        given = gather(upstream, slots[piece] // top_k).float()
        its_gain = gain if gain is None or gain.dim() == 1 else gather(gain, ids[piece])
        if its_gain is not None:
            its_gain = its_gain.float() + offset if offset else its_gain.float()
        has_late_gain = its_gain is not None and not weight_first
        gained = row if its_gain is None else row * its_gain

        factor = (vector_norm(row if has_late_gain else gained, dim=1, keepdim=True).square() / hidden + eps).rsqrt()
        dots = (given * gained).sum(1, keepdim=True) * factor  # not `vecdot`, which autocast runs in 16 bits
        if wants_weights and round_rows:
            of_weights[slots[piece]] = (given * (gained * factor).to(buffer.dtype)).sum(1)
        elif wants_weights:
            of_weights[slots[piece]] = dots[:, 0]
        forward = scales[piece, None] * factor
        of_gained, backward = given.mul_(forward), forward * factor * dots / -hidden
        if not has_late_gain:
            of_gained.addcmul_(gained, backward)
        if wants_gain:
            of_gain.index_add_(0, gain_places[piece], of_gained * row)
        of_row = of_gained if its_gain is None else of_gained.mul_(its_gain)
        if has_late_gain:
            of_row.addcmul_(row, backward)
        if wants_bias:
            of_bias.index_add_(0, bias_places[piece], of_row)
        if wants_rows:
            of_rows.index_copy_(0, row_places[piece], runs.summed(piece, of_row).to(buffer.dtype))

    step = piece_length(len(rows), hidden, PIECES, rows.device)
    for start in range(0, len(rows) if hidden else 0, step):
        add_piece(slice(start, start + step))
    of_weights[slots] = of_weights[slots].where(is_kept, 0)
    return of_weights, of_rows[:-1], of_bias[:-1], of_gain[:-1]


class _Runs:
    """Adds up the slots that name one row, from piece to piece."""

    def __init__(self, rows: Tensor, hidden: int) -> None:
        is_repeat = (rows == rows.roll(1)) & (torch.arange(len(rows), device=rows.device) > 0)
        # Only a CPU can find out without waiting that there is nothing to add.
        self._has_repeats = not rows.is_cpu or bool(is_repeat[rows >= 0].any())
        self._is_repeat, self._carried = is_repeat, rows.new_zeros(hidden, dtype=torch.float32)

    def summed(self, piece: slice, terms: Tensor) -> Tensor:
        """For each slot, the sum of its whole run so far. So the last piece that has the row writes the right one."""
        if not self._has_repeats:
            return terms
        is_repeat = self._is_repeat[piece]
        run = (~is_repeat).cumsum(0)  # 0 goes on from the last piece
        sums = terms.new_zeros((len(terms) + 1, terms.shape[1]))
        sums[0] = self._carried
        terms = gather(sums.index_add_(0, run, terms), run)
        self._carried = terms[-1].clone()
        return terms


def _zeros(
    upstream: Tensor, buffer: Tensor, rows: Tensor, bias: Tensor | None, gain: Tensor | None, wanted: list[bool]
) -> tuple[Tensor, ...]:
    """Each matrix has a spare last row, and one that is not wanted has no other."""

    def like(tensor: Tensor | None, is_wanted: bool, dtype: torch.dtype) -> Tensor:
        count = math.prod(tensor.shape[:-1]) if is_wanted and tensor is not None else 0
        return upstream.new_zeros((count + 1, upstream.shape[1]), dtype=dtype)

    matrices = map(like, (buffer, bias, gain), wanted[1:], (buffer.dtype, torch.float32, torch.float32))
    return upstream.new_zeros(rows.numel(), dtype=torch.float32), *matrices


def _fake(*values: Any) -> tuple[Tensor, ...]:
    upstream, buffer, rows, _, _, bias, gain, *_, wanted = values
    of_weights, *matrices = _zeros(upstream, buffer, rows, bias, gain, wanted)
    return of_weights, *(matrix[:-1] for matrix in matrices)


through_norm = register(
    "through_norm(Tensor upstream, Tensor buffer, Tensor rows, Tensor? weights, Tensor? experts, Tensor? bias, "
    "Tensor? gain, float offset, float eps, bool weight_first, bool round_rows, bool[] wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _through_norm,
    _fake,
)
