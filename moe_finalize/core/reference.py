"""The operator in plain PyTorch, on any device, with the kernels' bits. Gradients are derived from it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.operands import BIASES, CONSTANT_TENSORS, OPERANDS, SKIPS, SPECIAL_KINDS, TOTALS
from ..kernels.rules import classify_slot, is_looked_up, resolve_slot
from .arguments import Arguments
from .problem import Scenario, Sizes
from .torch_internals import may_be_transformed


class Slots(NamedTuple):
    """(N, K) tensors, or None where a call needs none. A slot that does not read a tensor has index 0 into it."""

    reads_row: Tensor
    reads_x: Tensor
    constant: Tensor
    biased: Tensor
    bad: Tensor  # its indices are the caller's mistake: the token becomes NaN
    rows: Tensor
    experts: Tensor | None  # after the map
    constant_rows: Tensor | None
    weights: Tensor | None  # fp32, with the routed scale; 0 for a slot that reads nothing

    def part(self, *where: slice) -> "Slots":
        return Slots._make(None if field is None else field[where] for field in self)


def index_by_token(tensors: Mapping[str, Tensor], sizes: Sizes) -> Tensor:
    """Each slot's row, as (N, K)."""
    if sizes.scenario is Scenario.TOKEN_ORDER:
        return torch.arange(sizes.num_tokens * sizes.top_k, device=tensors["expanded_x"].device).view(-1, sizes.top_k)
    index = tensors["expanded_row_idx"].view(sizes.index_shape)
    return index.t() if sizes.scenario.column_order else index


def decode(arguments: Arguments, sizes: Sizes, keeps_gradient: Tensor | None = None) -> Slots:
    """Decide what each slot reads. A slot that `keeps_gradient` is not dropped for a zero scale."""
    tensors, options = arguments.tensors, arguments.options
    rows = index_by_token(tensors, sizes).long()
    experts = tensors["expert_idx"].long() if "expert_idx" in tensors else None
    has_weight = None
    if options.drops_zero_scales:
        has_weight = (tensors["scales"] != 0) | (False if keeps_gradient is None else keeps_gradient)
    limit = (
        tensors["num_valid_rows"].view(()) if "num_valid_rows" in tensors else arguments.numbers.get("valid_row_count")
    )
    bounds = [bound for kind in SPECIAL_KINDS for bound in options.ranges.get(kind, (None, None))]
    wants_row, reads_x, constant = classify_slot(rows, experts, has_weight, limit, *bounds)

    looked_up = None
    if experts is not None and "expert_map" in tensors:
        looked_up = is_looked_up(wants_row, experts, tensors["expert_map"].shape[0])
        experts = tensors["expert_map"][experts.where(looked_up, 0)].long().where(looked_up, experts)
    num_experts = sizes.num_experts if any(OPERANDS[name].is_per_expert for name in tensors) else None
    reads_row, biased, bad = resolve_slot(wants_row, reads_x, looked_up, rows, sizes.num_rows, experts, num_experts)

    weights = _weights(arguments, rows)
    return Slots(
        *(reads_row, reads_x, constant, biased, bad),
        rows=rows.where(reads_row, 0),
        experts=None if experts is None else experts.where(biased, 0),
        constant_rows=(tensors["expert_idx"] - options.constant[0]) * constant if options.constant else None,
        weights=None if weights is None else weights.where(reads_row | reads_x, 0),
    )


def merge(arguments: Arguments, sizes: Sizes, slots: Slots, group: int) -> Tensor:
    """The fp32 result, from `group` slots at a time. Each multiply and add is a call: torch's combined ones fuse."""
    tensors = arguments.tensors
    if "x1" in tensors:
        total = tensors["x1"].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    else:
        total = slots.rows.new_zeros((slots.rows.shape[0], sizes.hidden), dtype=torch.float32)
    if "x1_gate" in tensors:
        total = _multiply(total, _sigmoid(tensors["x1_gate"].float().reshape(-1, 1)))
    if "gate_x" in tensors:
        total = _multiply(total, _sigmoid(_sum_over_h(tensors["gate_x"].float() * tensors["gate_weight"].float())))
    for name in SKIPS[1:]:
        if name in tensors:
            total = _add(total, tensors[name])
    for start in range(0, sizes.top_k, group):
        for term in _terms(arguments, sizes, slots.part(slice(None), slice(start, start + group))).unbind(1):
            total = _add(total, term)
    return total.masked_fill_(slots.bad.any(1, keepdim=True), torch.nan)


def outputs_from(total: Tensor, arguments: Arguments, sizes: Sizes) -> dict[str, Tensor]:
    """What each output gets, before it is rounded."""
    outputs = dict.fromkeys(TOTALS, total)
    if "output_eps" in arguments.numbers:
        outputs["normed"] = epilogue(total.to(sizes.out_dtype), arguments)
    return outputs


def epilogue(total: Tensor, arguments: Arguments) -> Tensor:
    """The norm of the rounded sum, in fp32."""
    row, numbers = total.float(), arguments.numbers
    row = row * (_sum_over_h(row * row) / row.shape[1] + numbers["output_eps"]).rsqrt()
    weight = arguments.tensors.get("output_weight")
    return row if weight is None else row * (weight.float() + numbers.get("output_offset", 0.0))


def _terms(arguments: Arguments, sizes: Sizes, slots: Slots) -> Tensor:
    """(N, slots, H), in fp32."""
    tensors = arguments.tensors

    def read(name: str, rows: Tensor, wanted: Tensor) -> Tensor:
        return gather(tensors[name], rows).float().masked_fill_(~wanted.unsqueeze(2), 0)

    term = read("expanded_x", slots.rows, slots.reads_row)
    if "special_x" in tensors:
        x = tensors["special_x"].unsqueeze(1).float().where(slots.reads_x.unsqueeze(2), 0)
        if slots.constant_rows is not None:
            alpha1, alpha2, v = (read(name, slots.constant_rows, slots.constant) for name in CONSTANT_TENSORS)
            x = torch.where(slots.constant.unsqueeze(2), alpha1 * x + alpha2 * v, x)
        term = _add(term, x)  # one of the two is zero
    for name in BIASES:
        if name in tensors and slots.experts is not None:
            term = _add(term, read(name, slots.experts, slots.biased))
    if "norm_eps" in arguments.numbers:
        weight = tensors.get("norm_weight")
        if "norm_weight_per_expert" in tensors and slots.experts is not None:
            weight = read("norm_weight_per_expert", slots.experts, slots.biased)
        term = _normalized(term, weight, slots.reads_row.unsqueeze(2), arguments, sizes)
    return term if slots.weights is None else _multiply(term, slots.weights.unsqueeze(2))


def _add(own: Tensor, other: Tensor) -> Tensor:
    """In place, except under a transform: `vmap` may have given only `other` a batch."""
    return own + other if may_be_transformed() else own.add_(other)


def _multiply(own: Tensor, other: Tensor) -> Tensor:
    return own * other if may_be_transformed() else own.mul_(other)


def _normalized(rows: Tensor, weight: Tensor | None, kept: Tensor, arguments: Arguments, sizes: Sizes) -> Tensor:
    numbers, options = arguments.numbers, arguments.options
    # A dropped slot gets harmless factors, so that neither its term nor its gradient is NaN.
    gain = None if weight is None else (weight.float() + numbers.get("norm_offset", 0.0)).where(kept, 0)
    if gain is not None and options.weight_first:
        rows = rows * gain
    mean = _sum_over_h(rows * rows) / sizes.hidden
    rows = rows * (mean + numbers["norm_eps"]).where(kept, 1).rsqrt()
    if gain is not None and not options.weight_first:
        rows = rows * gain
    return rows.to(sizes.dtype).float() if options.round_rows else rows


def _sum_over_h(values: Tensor) -> Tensor:
    """Neighbours in pairs, and those sums again. The order of `sum` depends on the batch and the threads."""
    while values.shape[-1] != 1:
        if values.shape[-1] % 2 or values.shape[-1] == 0:
            values = torch.nn.functional.pad(values, (0, 2 - values.shape[-1] % 2))
        values = values[..., ::2] + values[..., 1::2]
    return values


def gather(buffer: Tensor, rows: Tensor) -> Tensor:
    """A new contiguous tensor, with a row of `buffer` in place of each element of `rows`."""
    if math.prod(buffer.shape[:-1]) == 0:  # then no slot reads it
        return buffer.new_zeros((*rows.shape, buffer.shape[-1]))
    # The fastest, but it may copy a strided buffer whole, and it has no second derivative for an empty result.
    if buffer.is_contiguous() and not (torch.is_grad_enabled() and _is_known_empty(rows, buffer)):
        return torch.embedding(buffer.flatten(0, -2), rows)
    found = buffer[rows] if buffer.dim() == 2 else buffer[rows // buffer.shape[1], rows % buffer.shape[1]]
    return found.contiguous()


def _is_known_empty(*tensors: Tensor) -> bool:
    """A symbolic size is not asked, since it may be known only at run time."""
    return any(isinstance(count := tensor.numel(), int) and count == 0 for tensor in tensors)


def _weights(arguments: Arguments, like: Tensor) -> Tensor | None:
    scales = arguments.tensors["scales"].float() if "scales" in arguments.tensors else None
    if "routed_scale" not in arguments.numbers:
        return scales
    factor = torch.full_like(like, arguments.numbers["routed_scale"], dtype=torch.float32)
    return factor if scales is None else scales * factor


def _sigmoid(gate: Tensor) -> Tensor:
    # On a CPU, torch.sigmoid rounds the last elements of a tensor otherwise than the rest.
    small = torch.where(gate >= 0, -gate, gate).exp()
    return torch.where(gate >= 0, 1.0, small) / (1 + small)
