"""From a token's routing to the list of its terms, so that the loops over its columns have nothing to decide."""

import numpy as np
from numba import literal_unroll

from .. import rules
from ..operands import BIASES, SKIPS
from .records import TERM_BYTES, Record, term_at
from .terms import ONE, ZERO
from .vectors import inlined, read_float, read_integer

_NO_RANGES = (None,) * 6

for _rule in (rules.classify_slot, rules.is_looked_up, rules.resolve_slot):
    inlined(_rule)


@inlined
def decode(call: Record, token: int, first: int, is_plain: bool) -> tuple[int, bool]:
    """Write the skips and then the slots from that address on. Gives their end, and whether a slot was bad."""
    end = first
    for name in literal_unroll(SKIPS):
        if call.matrices[name].dtype:
            _start_term(term_at(end), call[name], call.matrices[name], token)
            end += TERM_BYTES
    if is_plain:  # compiled apart, which takes a tenth off a call at H = 1536
        return _decode_slots(call, token, end, False)
    return _decode_slots(call, token, end, True)


@inlined
def _decode_slots(call: Record, token: int, end: int, has_extras: bool) -> tuple[int, bool]:
    """Without `has_extras`, only the index decides what a slot reads."""
    matrices, has, is_bad = call.matrices, call.has, False
    index, ids, scales, table = matrices.expanded_row_idx, matrices.expert_idx, matrices.scales, matrices.expert_map
    valid_rows = call.valid_row_count if has_extras and has.valid_row_count else None
    if has_extras and matrices.num_valid_rows.dtype:
        valid_rows = read_integer(call.num_valid_rows, matrices.num_valid_rows.dtype)
    num_experts = call.num_experts if has_extras and has.num_experts else None
    zero_end = None if has.zero_start and not has.zero_end else call.zero_end
    ranges = call.zero_start, zero_end, call.copy_start, call.copy_end, call.constant_start, call.constant_end
    for k in range(call.top_k):
        row, expert, scale = token * call.top_k + k, 0, ONE
        if index.dtype:
            row = read_integer(call.expanded_row_idx + token * index.outer + k * index.inner, index.dtype)
        if scales.dtype:
            scale = read_float(call.scales + token * scales.outer + k * scales.inner, scales.dtype)
        looked_up = None
        if has_extras:
            if ids.dtype:
                expert = read_integer(call.expert_idx + token * ids.outer + k * ids.inner, ids.dtype)
            has_weight = (scale != ZERO) | (call.drops_zero_scales == 0)
            wants_row, reads_x, constant = rules.classify_slot(row, expert, has_weight, valid_rows, *ranges)
            if table.dtype:
                looked_up = rules.is_looked_up(wants_row, expert, call.num_mapped)
            if table.dtype and looked_up:
                expert = read_integer(call.expert_map + expert * table.inner, table.dtype)
        else:
            wants_row, reads_x, constant = rules.classify_slot(row, None, None, None, *_NO_RANGES)
        reads_row, biased, bad = rules.resolve_slot(
            wants_row, reads_x, looked_up, row, call.num_rows, expert, num_experts
        )
        is_bad |= bad
        term = term_at(end)
        if reads_row:
            _start_term(term, call.expanded_x, matrices.expanded_x, row)
            if call.expert_gap:
                term.row += row // call.capacity * call.expert_gap
        elif reads_x:
            _start_term(term, call.special_x, matrices.special_x, token)
        else:
            continue
        _find_experts_rows(call, term, expert, biased and has_extras)
        term.constant = expert - call.constant_start if constant else -1
        term.scale = scale * np.float32(call.routed_scale) if has.routed_scale else scale
        if has_extras:
            term.slot, term.index, term.expert = k, row, expert
        end += TERM_BYTES
    return end, is_bad


@inlined
def _start_term(term: Record, address: int, matrix: Record, outer: int) -> None:
    term.row, term.scale = address + outer * matrix.outer, ONE
    term.dtype, term.size, term.step = matrix.dtype, matrix.size, matrix.inner


@inlined
def _find_experts_rows(call: Record, term: Record, expert: int, biased: bool) -> None:
    """An absent tensor has the address 0 and no strides, so its rows are at 0 too."""
    for name in literal_unroll(BIASES):
        term[name] = call[name] + expert * call.matrices[name].outer if biased else 0
    own_weight = call.norm_weight_per_expert + expert * call.matrices.norm_weight_per_expert.outer
    term.norm_weight = own_weight or call.norm_weight
