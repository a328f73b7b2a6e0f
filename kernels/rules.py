"""Which slots are dropped, and which are the caller's mistake. Every back end runs these very functions.

Triton and Numba compile them, and the reference calls them on (N, K) tensors. So they import nothing, call nothing, and
use only comparisons and bitwise operators. None stands for what a call does not have.
"""

from typing import Any

Value = Any  # a number or a flag for one slot, or a tensor of them. It is quoted below, or Triton would look it up


def classify_slot(
    row: "Value",
    expert: "Value",
    has_weight: "Value",
    valid_rows: "Value",
    zero_start: "Value",
    zero_end: "Value",
    copy_start: "Value",
    copy_end: "Value",
    constant_start: "Value",
    constant_end: "Value",
) -> "tuple[Value, Value, Value]":
    """Whether the slot wants a row of the buffer, whether it reads `x` instead, and whether as a constant expert."""
    wants_row = row != -1
    constant = wants_row ^ wants_row  # false, in the right shape
    reads_x = constant
    if expert is not None:
        wants_row = wants_row & (expert >= 0)
    if has_weight is not None:
        wants_row = wants_row & has_weight
    if valid_rows is not None:
        wants_row = wants_row & (row < valid_rows)
    if zero_start is not None:
        if zero_end is None:  # the range is open
            wants_row = wants_row & (expert < zero_start)
        else:
            wants_row = wants_row & ((expert < zero_start) | (expert >= zero_end))
    if constant_start is not None:
        constant = (expert >= constant_start) & (expert < constant_end)
        reads_x = constant
    if copy_start is not None:
        reads_x = reads_x | ((expert >= copy_start) & (expert < copy_end))
    return wants_row & ~reads_x, reads_x, constant


def is_looked_up(wants_row: "Value", expert: "Value", num_mapped: "Value") -> "Value":
    """Whether `expert_map` is read for the slot. If so, the mapped id takes the place of `expert` from here on."""
    return wants_row & (expert < num_mapped)


def resolve_slot(
    wants_row: "Value",
    reads_x: "Value",
    looked_up: "Value",
    row: "Value",
    num_rows: "Value",
    expert: "Value",
    num_experts: "Value",
) -> "tuple[Value, Value, Value]":
    """Whether the slot reads its row, whether it reads a bias, and whether it is bad, which makes its token NaN."""
    reads_row = wants_row & ((row >= 0) & (row < num_rows))
    if looked_up is not None:
        wants_row = wants_row & (expert >= 0)
        reads_row = reads_row & looked_up & wants_row
    biased = reads_row | reads_x
    if num_experts is not None:
        biased = biased & (expert < num_experts)
        reads_row = reads_row & biased
    return reads_row, biased, wants_row & ~reads_row
