"""The end of a token, under every schedule."""

import triton
import triton.language as tl

from .addressing import address
from .norm import gain_of, inverse_rms
from .numbers import multiply_onward, widen


@triton.jit
def finish(
    call: tl.tuple, spec: tl.constexpr, token: tl.tensor, columns: tl.tensor, mask: tl.tensor, total: tl.tensor
) -> None:
    """Write these columns of the sum to each output. An output may be a skip, so their loads must all have come."""
    for i in tl.static_range(len(spec.totals)):
        tl.store(address(call, tl.constexpr(spec.totals[i]), token, columns), total, mask)


@triton.jit
def as_written(call: tl.tuple, spec: tl.constexpr, total: tl.tensor) -> tl.tensor:
    """The output norm sees the sum as `out` holds it, so a norm that is launched apart gives the same bits."""
    return widen(total.to(call.out.dtype.element_ty), spec)


@triton.jit
def read_output_weight(call: tl.tuple, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The columns stand in for an absent one."""
    return columns if call.output_weight is None else tl.load(address(call, "output_weight", 0, columns), mask)


@triton.jit
def normed_tile(call: tl.tuple, spec: tl.constexpr, row: tl.tensor, squares: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """From a tile of the written row, and the sum of the whole row's squares."""
    value = multiply_onward(row, inverse_rms(spec, squares, call.output_eps), spec)
    if call.output_weight is not None:
        value = multiply_onward(value, gain_of(spec, weight, call.output_offset), spec)
    return value
