"""The GPU kernels on CPU tensors, through Triton's interpreter. Slow; for checking."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.problem import Problem
from .. import triton_internals
from ..chips import INTERPRETER, Chip
from ..specialization import Variant
from ..triton_backend import TRITON_LOCK, scenarios
from .tiling import GpuTiling


class InterpreterBackend(GpuTiling):
    name = "interpreter"

    def chip(self, device: torch.device) -> Chip:
        return INTERPRETER

    def load(self, variant: Variant, problem: Problem, chip: Chip) -> triton_internals.GridLaunch:
        function = getattr(scenarios, variant.kernel_name)

        def launch(
            programs: int, layout: tuple[int, ...], tensors: Sequence[Tensor], out: Tensor, values: list[float]
        ) -> None:
            with TRITON_LOCK:
                triton_internals.interpret(function, variant, programs, (*values, *layout))

        return launch


BACKEND = InterpreterBackend()
