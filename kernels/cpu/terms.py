"""The arithmetic of one term, a vector at a time, and the sums over H.

`static_dtype` is the call's common dtype where a loop is compiled for it, and then every vector is whole and
contiguous. It is 0 in the general loop. All loops give the same bits.
"""

import math
from typing import Any

import numpy as np
from numba import literal_unroll

from ..operands import BIASES
from . import emitter, vectors
from .emitter import CACHE_LINE, DTYPES, LANES
from .records import Record
from .vectors import inlined, pasted, read_float, read_vector, spread, write_vector

FP16, BF16, FP32, PAIRS = map(DTYPES.index, ("float16", "bfloat16", "float32", emitter.PAIRS))
AHEAD = 1536  # bytes to prefetch. A bare sum of 3000 tokens takes 1.2 to 1.6 times as long with 384, or with none
ZERO, ONE = np.float32(0), np.float32(1)
# What a loop is compiled to do with a slot's row before it scales it. Each allows for those before it.
NO_STEP, BIAS, NORM = range(3)

Vector = Any


@inlined
def item_size(static_dtype: int) -> int:
    return 4 if static_dtype == FP32 else 2


@inlined
def read_row(call: Record, term: Record, column: int, static_dtype: int) -> Vector:
    return _read(call, term.row, term.dtype, term.size, term.step, column, static_dtype)


@inlined
def load(call: Record, row: int, matrix: Record, column: int, static_dtype: int) -> Vector:
    """The vector at that column of the matrix's row at that address."""
    return _read(call, row, matrix.dtype, matrix.size, matrix.inner, column, static_dtype)


@inlined
def _read(call: Record, row: int, dtype: int, size: int, step: int, column: int, static_dtype: int) -> Vector:
    if static_dtype:
        return read_vector(row + column * item_size(static_dtype), static_dtype)
    return vectors.read_part(row + column * step, dtype, step, size, call.hidden - column)


@inlined
def load_factor(call: Record, row: int, matrix: Record, column: int, static_dtype: int) -> Vector:
    """As `load`, for a factor, which need not have the common dtype. `static_dtype` is pairs or 0."""
    if static_dtype and matrix.dtype == BF16 and matrix.inner == 2:
        vectors.prefetch(row + 2 * column + AHEAD, 2 * LANES)
        return read_vector(row + 2 * column, PAIRS)
    if static_dtype and matrix.dtype == FP32 and matrix.inner == 4:
        vectors.prefetch(row + 4 * column + AHEAD, 4 * LANES)
        return vectors.paired(read_vector(row + 4 * column, FP32))
    address, count = row + column * matrix.inner, call.hidden - column
    factor = vectors.read_seldom(address, matrix.dtype, matrix.inner, matrix.size, count)
    return vectors.paired(factor) if static_dtype else factor


@inlined
def store(call: Record, row: int, matrix: Record, column: int, static_dtype: int, value: Vector, streams: bool) -> None:
    if static_dtype:
        write_vector(row + column * item_size(static_dtype), static_dtype, streams and row % CACHE_LINE == 0, value)
    else:
        vectors.write_part(row + column * matrix.size, matrix.dtype, matrix.size, call.hidden - column, value)


@inlined
def paired_columns(call: Record) -> int:
    """How many columns the loops for pairs of bf16 can take."""
    count: int = call.hidden // LANES * LANES if call.common_dtype == BF16 else 0
    return count


@inlined
def pair_gains(call: Record, after: int) -> int:
    """Widen and pair a weight that all slots share, once. Gives its address, which is the next cache line's."""
    gains = (after // CACHE_LINE + 1) * CACHE_LINE
    for column in range(0, paired_columns(call), LANES):
        weight = load_factor(call, call.norm_weight, call.matrices.norm_weight, column, PAIRS)
        write_vector(gains + 4 * column, FP32, False, weight + np.float32(call.norm_offset))
    return gains


@inlined
def gain(call: Record, term: Record, gains: int, column: int, static_dtype: int) -> Vector:
    """`gains` is what `pair_gains` gave, or 0."""
    if static_dtype and gains:
        return read_vector(gains + 4 * column, FP32)
    matrix = call.matrices.norm_weight if call.norm_weight else call.matrices.norm_weight_per_expert
    return load_factor(call, term.norm_weight, matrix, column, static_dtype) + np.float32(call.norm_offset)


@inlined
def with_bias(call: Record, term: Record, column: int, static_dtype: int) -> Vector:
    matrices, value = call.matrices, read_row(call, term, column, static_dtype)
    if not static_dtype and term.constant >= 0:
        alpha1, alpha2, v, place = matrices.alpha1, matrices.alpha2, matrices.v, term.constant
        value = value * load_factor(call, call.alpha1 + place * alpha1.outer, alpha1, column, 0)
        factor = load_factor(call, call.alpha2 + place * alpha2.outer, alpha2, column, 0)
        value = value + factor * load_factor(call, call.v + place * v.outer, v, column, 0)
    for name in literal_unroll(BIASES):
        if term[name]:
            vectors.prefetch(term[name] + 2 * column + AHEAD, 2 * LANES if static_dtype == PAIRS else 0)
            value = value + load(call, term[name], matrices[name], column, static_dtype)
    return value


@inlined
def _before_norm(call: Record, term: Record, gains: int, column: int, static_dtype: int, steps: int) -> Vector:
    value = with_bias(call, term, column, static_dtype)
    if steps == NORM and call.weight_first and term.norm_weight:
        value = value * gain(call, term, gains, column, static_dtype)
    return value


@inlined
def before_scale(
    call: Record, term: Record, gains: int, column: int, static_dtype: int, steps: int, rounds: int
) -> Vector:
    value = _before_norm(call, term, gains, column, static_dtype, steps)
    if steps == NORM:
        value = value * term.norm_factor
        if term.norm_weight and not call.weight_first:
            value = value * gain(call, term, gains, column, static_dtype)
        if rounds:
            value = vectors.rounded(value, static_dtype or term.dtype)
    return value


@inlined
def sum_over_row(vector_at: Any, call: Record, *given: Any) -> Any:
    """Of `vector_at(call, column, static_dtype, *given)`. Each lane sums its own columns, from left to right."""
    sums = spread(ZERO)
    for column in range(0, paired_columns(call), LANES):
        sums = sums + vector_at(call, column, PAIRS, *given)
    sums = vectors.unpaired(sums)
    for column in range(paired_columns(call), call.hidden, LANES):
        sums = sums + vector_at(call, column, 0, *given)
    return vectors.sum_of_lanes(sums)


@inlined
def inverse_rms(call: Record, squares: Any, eps: float) -> Any:
    return ONE / math.sqrt(squares / np.float32(call.hidden) + np.float32(eps))


@pasted
def norm_factor(call: Record, term: Record, gains: int) -> Any:
    """This also brings the row into the cache."""
    return inverse_rms(call, sum_over_row(_squares, call, term, gains), call.norm_eps)


@inlined
def _squares(call: Record, column: int, static_dtype: int, term: Record, gains: int) -> Vector:
    value = _before_norm(call, term, gains, column, static_dtype, NORM)
    return value * value


@pasted
def x1_factor(call: Record, token: int) -> Any:
    matrices = call.matrices
    if matrices.x1_gate.dtype:
        gate = read_float(call.x1_gate + token * matrices.x1_gate.outer, matrices.x1_gate.dtype)
    else:
        gate = sum_over_row(_gate_products, call, call.gate_x + token * matrices.gate_x.outer)
    small = math.exp(-abs(gate))  # cannot overflow
    return (ONE if gate >= ZERO else small) / (ONE + small)


@inlined
def _gate_products(call: Record, column: int, static_dtype: int, row: int) -> Vector:
    weight = load_factor(call, call.gate_weight, call.matrices.gate_weight, column, static_dtype)
    return load_factor(call, row, call.matrices.gate_x, column, static_dtype) * weight
