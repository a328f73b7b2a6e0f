"""SGLang's merge, residual add and RMSNorm as one function, which is taken over like one of the engine's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from ..core.arguments import Call, checked_value
from ..core.problem import Problem
from ..runtime.direct import run_directly
from .comparison import why_different
from .patching import Function
from .report import Report
from .samples import Sample
from .takeover import Takeover, engine_only

NAME = "moe_combine_topk with the residual and the next norm"


def fused_tail(combine: Function, adapter: Callable[..., Call], report: Report) -> Function:
    """Returns `tail(rows, out, scale, residual, norm)`, which gives the normalised rows and the new residual.

    `combine` is the engine's `moe_combine_topk`, and `adapter` ours for it.
    """

    def engines(rows: Tensor, out: Tensor, scale: float | None, residual: Tensor, norm: Any) -> Any:
        return norm(combine(rows, out, scale), residual)

    def ours(rows: Tensor, out: Tensor, scale: float | None, residual: Tensor, norm: Any) -> Call:
        """It writes the two tensors that the engine's norm writes on a GPU, so each lives as long as it did."""
        _, options, extras = adapter(rows, out, scale)
        eps = checked_value("output_eps", norm.variance_epsilon)
        extras = {**extras, "output_eps": eps, "output_weight": norm.weight.data, "normed": out}
        return (rows, None, residual, None, None, None, None, residual), options, extras

    return _TailTakeover(NAME, ours, report, returns=True, saves=1, switches_launch=True).wrap(engines)


class _TailTakeover(Takeover):
    def compare(
        self, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any], tail: object, problem: Problem
    ) -> str | None:
        """Both results count. The norm's weight is seeded too, since one of ones would hide a fault."""
        rows, out, scale, residual, norm = args

        def results_of(function: Function) -> Any:
            sample = Sample(problem)
            tensors = sample.rows(rows), sample.per_token(out), scale, sample.per_token(residual)
            return functional_call(_Caller(function, norm), {"norm.weight": sample.weight(norm.weight)}, tensors)

        try:
            with engine_only():
                engines = results_of(original)
            ours = results_of(lambda *small: run_directly(*self.adapter(*small)))
            if (found := [each.dtype for each in engines]) != (dtypes := [each.dtype for each in ours]):
                return f"the engine's results are {found}, and ours {dtypes}"
            return why_different(ours, engines, *dtypes, problem.dtype)
        except Exception as error:
            return f"a call on seeded inputs raises {error!r}"


class _Caller(torch.nn.Module):
    """Lets `functional_call` lend the norm another weight for a whole function."""

    def __init__(self, function: Function, norm: torch.nn.Module) -> None:
        super().__init__()
        self.function, self.norm = function, norm

    def forward(self, *args: object) -> Any:
        return self.function(*args, self.norm)
