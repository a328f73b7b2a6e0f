"""What the tensors of all the calls that one plan serves have in common."""

from typing import NamedTuple

from torch import Tensor

from ..core.problem import Scenario
from ..core.torch_internals import Pattern
from ..kernels.operands import OPERANDS


class Form(NamedTuple):
    """An entry for each tensor. None stands for a size or a stride that is free to change."""

    kinds: list[object]
    shapes: list[Pattern]
    strides: list[Pattern]

    def differs_in_strides_alone(self, other: "Form") -> bool:
        return (self.kinds, self.shapes) == (other.kinds, other.shapes) and self.strides != other.strides

    def joined_with(self, other: "Form") -> "Form":
        """The form that leaves free each stride on which the two disagree."""
        strides = [
            [ours if ours == theirs else None for ours, theirs in zip(*patterns, strict=True)]
            for patterns in zip(self.strides, other.strides, strict=True)
        ]
        return self._replace(strides=strides)


def form_of(tensors: dict[str, Tensor], scenario: Scenario, any_size: bool) -> Form:
    """For `any_size`, it frees N and the row count, and the strides that follow them in a contiguous tensor."""
    form = Form([], [], [])
    for name, tensor in tensors.items():
        shape: Pattern = [*tensor.shape]
        strides: Pattern = [*tensor.stride()]
        if any_size and (free := _free_dimension(name, tensor, scenario)) is not None:
            shape[free] = None
            strides[:free] = [None] * free
        form.kinds.append((tensor.dtype, tensor.device))
        form.shapes.append(shape)
        form.strides.append(strides)
    return form


def _free_dimension(name: str, tensor: Tensor, scenario: Scenario) -> int | None:
    if name == "expanded_x":
        has_capacity = tensor.dim() == 3 and scenario is not Scenario.TOKEN_ORDER
        return 1 if has_capacity else 0
    if name == "expanded_row_idx" and scenario.column_order:
        return tensor.dim() - 1
    return 0 if OPERANDS[name].is_per_token else None
