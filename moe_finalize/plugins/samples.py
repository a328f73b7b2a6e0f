"""Small seeded arguments for an engine's function, in the form of a real call.

An adapter annotates each parameter that holds or follows the batch with one of the types at the end of this file. The
type carries the method that makes a small value like the real one. Every other parameter keeps its real value.
"""

import inspect
import math
import typing
from collections.abc import Callable
from typing import Annotated, Any

import torch
from torch import Tensor

from ..core.problem import Problem
from .merges import NextNorm, Tail

TOKENS = 6
EXPERTS = 4  # where no tensor says how many there are


def seeded(generator: torch.Generator, *shape: int) -> Tensor:
    """Normal values. Engines change torch's default dtype and device, so both are stated."""
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


class Sample:
    """The routing of a few tokens. Two samples of one problem make equal values, in tensors of their own.

    The first token keeps every slot, the second drops them all, and the others drop every third.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._generator = problem, torch.Generator().manual_seed(0)
        top_k, remote = problem.sizes.top_k, problem.options.zero
        self._experts = remote[0] if remote else problem.sizes.num_experts or EXPERTS
        self._dropped = (torch.arange(TOKENS * top_k, device="cpu") % 3 == 2).view(TOKENS, top_k)
        self._dropped[0], self._dropped[1] = False, True
        self._ids = torch.randint(self._experts, self._dropped.shape, generator=self._generator, device="cpu")
        # Sorted by expert with the dropped slots last, as the engines have them.
        self._index = self._ids.where(~self._dropped, self._experts).flatten().argsort().argsort().view_as(self._ids)

    def tokens(self, real: int) -> int:
        return TOKENS

    def rows(self, real: Tensor) -> Tensor:
        slots = self._ids.shape if real.dim() == 3 else (self._ids.numel(),)
        return self._wide(slots, real)

    def per_token(self, real: Tensor) -> Tensor:
        return self._wide((TOKENS,), real)

    def zeros_per_token(self, real: Tensor) -> Tensor:
        return self.per_token(real).zero_()

    def weight(self, real: Tensor) -> Tensor:
        return seeded(self._generator, *real.shape).to(real)

    def gate_weight(self, real: Tensor) -> Tensor:
        """Small enough for the sigmoid not to saturate."""
        return self.weight(real) / math.sqrt(real.shape[-1])

    def scales(self, real: Tensor) -> Tensor:
        return _per_slot(seeded(self._generator, *self._ids.shape).sigmoid(), real)

    def masked_scales(self, real: Tensor) -> Tensor:
        return self.scales(real) * _per_slot(~self._dropped, real)

    def index(self, real: Tensor) -> Tensor:
        return _per_slot(self._index, real)

    def marked_index(self, real: Tensor) -> Tensor:
        return _per_slot(self._index.where(~self._dropped, -1), real)

    def offsets(self, real: Tensor) -> Tensor:
        return torch.full_like(real, int((~self._dropped).sum()))

    def expert_map(self, real: Tensor) -> Tensor:
        """The even ids are this rank's."""
        ids = torch.arange(2 * self._experts, device="cpu")
        return (ids // 2).where(ids % 2 == 0, -1).to(real)

    def mapped_ids(self, real: Tensor) -> Tensor:
        return _per_slot(2 * self._ids + self._dropped if self._problem.has("expert_map") else self._ids, real)

    def marked_ids(self, real: Tensor) -> Tensor:
        if self._problem.has("expert_map"):
            return self.mapped_ids(real)
        return _per_slot(self._ids.where(~self._dropped, self._experts if self._problem.options.zero else -1), real)

    def tail(self, shared: Tensor | None, scale: float, norm: NextNorm | None = None) -> Tail:
        if norm is not None:
            residual, weight = self.per_token(norm.residual), None if norm.weight is None else self.weight(norm.weight)
            norm = norm._replace(residual=residual, weight=weight, out=torch.empty_like(residual))
        return None if shared is None else self.per_token(shared), scale, norm

    def _wide(self, outer: tuple[int, ...], real: Tensor) -> Tensor:
        """Random rows, which are padded if the real ones are."""
        width = real.shape[-1]
        padding = real.stride(-2) - width
        stored = width + padding if 0 < padding < width else width
        return seeded(self._generator, *outer, stored).to(real)[..., :width]


def _per_slot(values: Tensor, real: Tensor) -> Tensor:
    return (values.flatten() if real.dim() == 1 else values).to(real)


def makers_of(adapter: Callable[..., object]) -> dict[str, Callable[[Sample, Any], object]]:
    """The function that each parameter's annotation carries, also where that is optional."""
    makers = {}
    for name, parameter in inspect.signature(adapter).parameters.items():
        for annotation in (parameter.annotation, *typing.get_args(parameter.annotation)):
            if typing.get_origin(annotation) is Annotated:
                makers[name] = annotation.__metadata__[0]
    return makers


def shrunk(adapter: Callable[..., object], real: inspect.BoundArguments, sample: Sample) -> inspect.BoundArguments:
    makers, values = makers_of(adapter), real.arguments.copy()
    for name, value in real.arguments.items():
        if name in makers and value is not None:
            values[name] = makers[name](sample, value)
    return inspect.BoundArguments(real.signature, values)


Tokens = Annotated[int, Sample.tokens]
Rows = Annotated[Tensor, Sample.rows]  # one for each slot
PerToken = Annotated[Tensor, Sample.per_token]
Out = PerToken  # random too, so that a function which adds to its output is found out
PartlyWrittenOut = Annotated[Tensor, Sample.zeros_per_token]  # the engine passes over a token that keeps no slot
Weight = Annotated[Tensor, Sample.weight]  # of a norm
GateWeight = Annotated[Tensor, Sample.gate_weight]
Scales = Annotated[Tensor, Sample.scales]
MaskedScales = Annotated[Tensor, Sample.masked_scales]  # 0 drops a slot
Index = Annotated[Tensor, Sample.index]
MarkedIndex = Annotated[Tensor, Sample.marked_index]  # -1 drops a slot
Offsets = Annotated[Tensor, Sample.offsets]  # the last is the number of rows that count
ExpertMap = Annotated[Tensor, Sample.expert_map]
Ids = Annotated[Tensor, Sample.mapped_ids]  # only a map drops a slot
MarkedIds = Annotated[Tensor, Sample.marked_ids]  # without a map, -1 or an id past this rank's drops a slot
