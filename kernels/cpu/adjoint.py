"""The gradients of what the slots read, on a CPU. runtime/norm_adjoint.py has the formulas.

The call's `out` holds the upstream gradient. A first pass lists every token's terms and takes the sums over H. Then one
pass for each gradient adds up the slots that name each of its rows: in fp32, in their own order, on any threads.
"""

from typing import Any

import numpy as np

from . import terms
from .decoding import decode
from .emitter import LANES
from .records import PASS_BYTES, TERM_BYTES, Record, call_at, link_at, pass_at, term_at
from .terms import BIAS, FP32, NORM, ONE, ZERO, Vector, load
from .vectors import inlined, read_vector, spread, write_float, write_vector

# The kinds of pass. The first runs whether or not the scales want a gradient.
OF_SCALES, OF_ROWS, OF_BIAS, OF_GAIN = range(4)


@inlined
def _first_term(call: Record, work: Record, token: int) -> int:
    address: int = work.table + token * (call.num_skips + call.top_k) * TERM_BYTES
    return address


@inlined
def _products(call: Record, column: int, static_dtype: int, term: Record, rounds: int) -> Vector:
    value = terms.before_scale(call, term, 0, column, static_dtype, NORM if call.has.norm_eps else BIAS, rounds)
    return value * load(call, term.upstream, call.matrices.out, column, static_dtype)


@inlined
def _list_token(call: Record, work: Record, token: int) -> None:
    """Write the token's terms into the table, with their two factors, and the gradients of its scales if wanted."""
    first = _first_term(call, work, token)
    end, _ = decode(call, token, first, False)
    term_at(first).end = end
    for at in range(first + call.num_skips * TERM_BYTES, end, TERM_BYTES):
        term, dot = term_at(at), ZERO
        term.upstream = call.out + token * call.matrices.out.outer
        term.norm_factor = terms.norm_factor(call, term, 0) if call.has.norm_eps else ONE
        term.scale *= term.norm_factor
        # The rounding is passed over on the way to the row, but a scale multiplies the rounded row.
        for rounds in range(1 + call.round_rows if work.target or call.has.norm_eps else 0):
            dot = terms.sum_over_row(_products, call, term, rounds)
            if not rounds:
                term.row_factor = term.scale * term.norm_factor * dot / np.float32(-call.hidden)
        if work.target:
            routed_scale = np.float32(call.routed_scale) if call.has.routed_scale else ONE
            write_float(work.target + 4 * (token * call.top_k + term.slot), dot * routed_scale)


@inlined
def _link(call: Record, work: Record, start: int, stop: int) -> None:
    """Chain the slots that name each of these rows of the gradient. From the last, so that a chain is in order."""
    for place in range(start, stop):
        link_at(work.chains + 8 * place).first = 0
    for token in range(call.num_tokens - 1, -1, -1):
        first = _first_term(call, work, token)
        for at in range(term_at(first).end - TERM_BYTES, first + (call.num_skips - 1) * TERM_BYTES, -TERM_BYTES):
            term = term_at(at)
            place = term.index if work.kind == OF_ROWS else term.expert
            if work.kind == OF_GAIN and call.norm_weight:
                place = 0
            if start <= place < stop:
                chain = link_at(work.chains + 8 * place)
                term.next_in_chain, chain.first = chain.first, at


@inlined
def _share(call: Record, term: Record, kind: int, column: int) -> Vector:
    """What the slot adds to the gradient."""
    result = load(call, term.upstream, call.matrices.out, column, 0) * term.scale
    if not call.has.norm_eps:
        return result
    value = terms.with_bias(call, term, column, 0)
    gain: Any = terms.gain(call, term, 0, column, 0) if term.norm_weight else spread(ONE)
    if call.weight_first:
        return (result + value * gain * term.row_factor) * (value if kind == OF_GAIN else gain)
    return result * value if kind == OF_GAIN else result * gain + value * term.row_factor


@inlined
def _add_up(call: Record, work: Record, place: int, sums: int) -> None:
    """Write that row of the gradient. `sums` has room for it in fp32."""
    first = at = link_at(work.chains + 8 * place).first
    row = work.target + place * work.matrix.outer
    while True:
        following = term_at(at).next_in_chain if at else 0
        for column in range(0, call.hidden, LANES):
            total = spread(ZERO) if at == first else read_vector(sums + 4 * column, FP32)
            if at:
                total = total + _share(call, term_at(at), work.kind, column)
            if following:
                write_vector(sums + 4 * column, FP32, False, total)
            else:
                terms.store(call, row, work.matrix, column, 0, total, False)
        if not following:
            return
        at = following


def differentiate(first_worker: int, end_worker: int, address: int) -> None:
    """Do these workers' shares of the pass at `address`, which the call's record follows."""
    work, call = pass_at(address), call_at(address + PASS_BYTES)
    start, stop = first_worker * work.share, min(end_worker * work.share, work.count)
    if work.kind == OF_SCALES:
        for token in range(start, stop):
            _list_token(call, work, token)
    else:
        _link(call, work, start, stop)
        for place in range(start, stop):
            _add_up(call, work, place, work.sums + first_worker * work.sums_bytes)
