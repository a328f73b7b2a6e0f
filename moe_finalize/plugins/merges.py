"""What an adapter returns: our call for a call of the engine's."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.arguments import Call, checked_value
from ..core.problem import Mode, Scenario

_TOKEN_ORDER, _FLAT, _PADDED = Scenario.TOKEN_ORDER, Mode.DROPLESS_ROW.value, Mode.DROP_PAD_ROW.value
_NO_EXTRAS: Mapping[str, object] = {}
WIDEST_NORMED_ROW = 4096  # no GPU has timed a wider one against an engine's two launches


class LeftToEngine(RuntimeError):
    """We cannot make this call in one launch. The message says why."""


class NextNorm(NamedTuple):
    """The add of the residual and the RMSNorm that follow a layer."""

    residual: Tensor
    weight: Tensor | None
    eps: float
    weight_offset: float
    out: Tensor | None
    original: Callable[[Tensor, Tensor, Tensor | None, float], tuple[Tensor, Tensor]]  # the engine's function for both

    def in_the_engine(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The normed sum, and the sum."""
        weight = self.weight
        if weight is not None and self.weight_offset:
            weight = weight.float() + self.weight_offset
        return self.original(x, self.residual, weight, self.eps)


Tail = tuple[Tensor | None, float, NextNorm | None]  # a shared expert's output, the routed scale, and the norm


def merge(
    rows: Tensor,
    index: Tensor | None,
    scales: Tensor | None,
    expert_idx: Tensor | None,
    out: Tensor | None,
    extras: Mapping[str, object] = _NO_EXTRAS,
    x1: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Call:
    """An index in row order into (rows, H) or (E, C, H), or no index and (N, K, H) rows.

    The extras are flat, none is None, and each number has been through `checked_value`. `flatten` makes them so, but
    costs up to 1.1 µs, so most adapters do without.
    """
    mode = _TOKEN_ORDER if index is None else _FLAT if rows.ndim == 2 else _PADDED
    return (rows, index, x1, None, None, scales, expert_idx, out), (mode, None, out_dtype, "auto"), extras


def mapped_by(expert_map: Tensor | None) -> Mapping[str, object]:
    """The extras of a merge that has no other."""
    return _NO_EXTRAS if expert_map is None else {"expert_map": expert_map}


def output_of(call: Call) -> object:
    return call[0][-1]


def with_tail(call: Call, shared: Tensor | None, scale: float, norm: NextNorm | None = None) -> Call:
    """The call for `scale * merge + shared`, and for the norm. The merge has no skip and no routed scale of its own."""
    (rows, index, _, *rest), options, extras = call
    if scale != 1:
        extras = {**extras, "routed_scale": checked_value("routed_scale", scale)}
    if norm is None:
        return (rows, index, shared, *rest), options, extras
    extras = {**extras, "output_eps": checked_value("output_eps", norm.eps)}
    if norm.weight is not None:
        extras.update(output_weight=norm.weight, output_offset=checked_value("output_offset", norm.weight_offset))
    if norm.out is not None:
        extras["normed"] = norm.out
    skips = (norm.residual, None) if shared is None else (shared, norm.residual)
    return (rows, index, *skips, *rest[1:]), options, extras


def add_tail(merged: Tensor, shared: Tensor | None, scale: float) -> Tensor:
    """`scale * merge + shared` after a finished merge, in at most one more launch."""
    if shared is None:
        return merged if scale == 1 else merged * scale
    return torch.add(shared, merged, alpha=scale)
