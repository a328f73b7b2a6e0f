"""vLLM's MoE layer and the `fused_add_rms_norm` after it as one operator, which vllm_pass.py puts into a graph.

The layer offers the residual and the norm to its merge. If the merge does not take them, one more launch finishes the
row. Only vLLM's import of its runner imports this file.
"""

from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.utils.torch_utils import direct_register_custom_op

from ..core.arguments import Call
from .merges import NextNorm, add_tail, merge, with_tail
from .patching import Function, replace
from .report import NORM, Report
from .samples import PerToken, Weight
from .takeover import Takeover
from .tested import why_untested
from .vllm_layer import compiled_layer_of

_CONFIGURE = "vllm.compilation.passes.pass_manager:PostGradPassManager.configure"
_finish: Function


def run_layer_and_norm(
    hidden_states: Tensor,
    router_logits: Tensor,
    input_ids: Tensor | None,
    layer_name: moe_runner._layer_name_type,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
) -> tuple[Tensor, Tensor]:
    """The residual is only read, since an autotuner may run the merge more than once."""
    layer = compiled_layer_of(moe_runner.get_layer_from_name(moe_runner._resolve_layer_name(layer_name)))
    normed = hidden_states.new_empty(hidden_states.shape)
    norm = NextNorm(residual, weight, eps, weight_offset, normed, _engines_norm)
    shared, routed = layer.run(hidden_states, router_logits, input_ids, norm)
    if layer.is_taken:
        return normed, routed
    normed, total = _finish(routed, shared, layer.scale, residual, weight, eps, weight_offset)
    return normed, total


def _engines_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    normed, total = ir.ops.fused_add_rms_norm(x, residual, weight, eps)
    return normed, total


def _engines_finish(
    routed: Tensor,
    shared: Tensor | None,
    scale: float,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
) -> tuple[Tensor, Tensor]:
    return NextNorm(residual, weight, eps, offset, None, _engines_norm).in_the_engine(add_tail(routed, shared, scale))


def _our_finish(
    routed: PerToken,
    shared: PerToken | None,
    scale: float,
    residual: PerToken,
    weight: Weight | None,
    eps: float,
    offset: float,
) -> Call:
    """A merge of one row for each token."""
    norm = NextNorm(residual, weight, eps, offset, None, _engines_norm)
    return with_tail(merge(routed.unsqueeze(1), None, None, None, None), shared, scale, norm)


def _adding_our_pass(report: Report, original: Function) -> Function:
    @wraps(original)
    def configure(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if reason := why_untested(type(self)):
            report.gave_up(NORM, reason)
            return
        from .vllm_pass import NormPass  # it imports Inductor

        self.add(NormPass(report))  # after vLLM's own, which have the first choice of norms

    return configure


def install(report: Report) -> None:
    global _finish
    _finish = Takeover("fused_add_rms_norm", _our_finish, report, returns=True).wrap(_engines_finish)
    direct_register_custom_op(
        "moe_finalize_layer_and_norm",
        run_layer_and_norm,
        fake_impl=lambda rows, *rest: (rows.new_empty(rows.shape), rows.new_empty(rows.shape)),
        tags=(torch.Tag.needs_exact_strides,),
    )
    on_missing = partial(report.gave_up, NORM, "this version of the engine has no pass manager")
    replace(_CONFIGURE, partial(_adding_our_pass, report), on_missing)
