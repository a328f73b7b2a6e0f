"""From a router's choice of experts to the rows that they compute, and the index that merges those."""

from typing import NamedTuple

import torch
from torch import Tensor

from .arguments import is_integer
from .checks import SIZE_LIMIT
from .errors import invalid, mismatched


class Routing(NamedTuple):
    index: Tensor  # type: ignore[assignment]  # (N, K), int64: each slot's row, or -1
    tokens: Tensor  # (N*K,), or (E, C) with a capacity; int64: each row's token
    ends: Tensor  # (E,), int32: one past each expert's last row


def route(expert_idx: Tensor, num_experts: int, capacity: int | None = None) -> Routing:
    """Sort the slots by expert, keeping their order within each. It never waits for the device.

    `hidden[routing.tokens]` is the experts' input. Merge their output by `routing.index`, in `Mode.DROPLESS_ROW`, or
    with a capacity in `Mode.DROP_PAD_ROW`.

    Args:
        expert_idx: (N, K). An id outside 0 to `num_experts` - 1, such as -1, drops its slot.
        capacity: the rows of each expert. Its later slots are dropped, and its unused rows name token 0.
    """
    _check_ids(expert_idx)
    num_experts, capacity = _checked_sizes(num_experts, capacity)
    # Dropped slots get the id `num_experts`, so that they sort last.
    ids = expert_idx.flatten().clamp(-1, num_experts) % (num_experts + 1)
    sorted_ids, order = ids.sort(stable=True)
    experts = torch.arange(num_experts, dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    rows, tokens = torch.arange(order.shape[0], device=ids.device), order // expert_idx.shape[1]
    dropped = sorted_ids == num_experts

    if capacity is not None:
        starts = torch.nn.functional.pad(ends, (1, 0))
        places = rows - starts[sorted_ids]
        dropped |= places >= capacity
        rows = sorted_ids.long() * capacity + places
        # What is dropped is written to one spare row at the end.
        spare = num_experts * capacity
        tokens = tokens.new_zeros(spare + 1).scatter(0, rows.masked_fill(dropped, spare), tokens)
        tokens = tokens[:spare].view(num_experts, capacity)
        ends = (experts * capacity + starts.diff().clamp(max=capacity)).int()
    index = torch.empty_like(order).scatter_(0, order, rows.masked_fill(dropped, -1))
    return Routing(index.view(expert_idx.shape), tokens, ends)


def _check_ids(expert_idx: object) -> None:
    if not isinstance(expert_idx, Tensor) or expert_idx.dtype not in (torch.int32, torch.int64):
        raise invalid("expert_idx", "an int32 or int64 tensor", getattr(expert_idx, "dtype", type(expert_idx).__name__))
    if hasattr(expert_idx, "device_mesh"):  # only the caller knows whether the rows are a rank's own or everybody's
        raise invalid("expert_idx", "a plain tensor, from to_local() or full_tensor()", "a DTensor")
    if expert_idx.dim() != 2 or expert_idx.shape[1] == 0:
        raise mismatched("expert_idx", "shape (N, K) with K of at least 1", tuple(expert_idx.shape))


def _checked_sizes(num_experts: int, capacity: int | None) -> tuple[int, int | None]:
    """As Python's integers, since NumPy's would wrap round."""
    if not is_integer(num_experts) or not 1 <= num_experts <= SIZE_LIMIT:
        raise mismatched("num_experts", f"an integer from 1 to {SIZE_LIMIT}", repr(num_experts))
    num_experts = int(num_experts)
    if is_integer(capacity) and type(capacity) is not int:
        capacity = int(capacity)
    is_size = is_integer(capacity) or isinstance(capacity, torch.SymInt)
    if capacity is not None and not (is_size and 0 <= capacity * num_experts <= SIZE_LIMIT):
        raise mismatched("capacity", f"None, or an integer of 0 or more that makes at most {SIZE_LIMIT} rows", capacity)
    return num_experts, capacity
