"""The reference as a back end, for every device that has no kernel."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..core.arguments import Arguments
from ..core.problem import Problem
from ..core.reference import decode, merge, outputs_from
from .base import Backend, Kernel

# Slots are gathered together up to this many elements: on few tokens, the time goes into torch's calls.
GROUP_ELEMENTS = 2**17


class TorchBackend(Backend):
    name = "torch"
    has_kernel = False

    def prepare(self, problem: Problem) -> Kernel:
        self.refuse_config(problem)
        return lambda num_tokens, num_rows, matrices: partial(_launch, problem, num_tokens, num_rows)


@torch.inference_mode()  # in which any output may be written
def _launch(
    problem: Problem, num_tokens: int, num_rows: int, tensors: Sequence[Tensor], out: Tensor, values: list[float]
) -> None:
    sizes = problem.sizes._replace(num_tokens=num_tokens, num_rows=num_rows)
    named = dict(zip(problem.matrices, tensors, strict=False), out=out)
    numbers = dict(zip(problem.numbers, values[len(problem.matrices) :], strict=True))
    arguments = Arguments(named, numbers, problem.options)
    total = merge(arguments, sizes, decode(arguments, sizes), group=max(1, GROUP_ELEMENTS // out.numel()))
    outputs = outputs_from(total, arguments, sizes)
    for name in problem.present(outputs):
        named[name].copy_(outputs[name])


BACKEND = TorchBackend()
