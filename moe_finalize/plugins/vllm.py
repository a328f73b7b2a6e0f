"""The plugin for vLLM. The adapters have the signatures of vLLM 0.36."""

from types import ModuleType

from torch import Tensor

from ..core.arguments import Call, ExpertNorm, flatten
from . import ascend
from .merges import LeftToEngine, mapped_by, merge
from .patching import after_import
from .plugin import Plugin
from .report import TAIL, Report
from .samples import (
    ExpertMap,
    Ids,
    Index,
    MarkedIds,
    MarkedIndex,
    Offsets,
    Out,
    PartlyWrittenOut,
    Rows,
    Scales,
    Tokens,
    Weight,
)
from .tested import why_untested

_MOE = "vllm.model_executor.layers.fused_moe"
_ADVICE = "If the experts merge inside their own kernels, try --moe-backend triton, or marlin for 4-bit weights."
PLUGIN = Plugin(
    Report("vllm", advice=_ADVICE),
    reports_after=(
        "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model",
        "vllm.v1.worker.cpu_worker:CPUWorker.compile_or_warm_up_model",
        "vllm_ascend.worker.worker:NPUWorker.compile_or_warm_up_model",
    ),
)


def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    if PLUGIN.install():
        after_import(f"{_MOE}.runner.moe_runner", _fuse_the_layer)
        after_import(ascend.DISPATCHER, _advise_for_ascend)


def _fuse_the_layer(runner: ModuleType) -> None:
    if reason := why_untested(getattr(runner, "MoERunner", object)):
        PLUGIN.report.gave_up(TAIL, reason)
        return
    from . import vllm_layer, vllm_norm  # they import vLLM

    vllm_layer.install(PLUGIN.report)
    vllm_norm.install(PLUGIN.report)


def _advise_for_ascend(dispatcher: ModuleType) -> None:
    PLUGIN.report.advice = "If the experts merge inside their communication, try --no-enable-expert-parallel."


@PLUGIN.takes_over("vllm._custom_ops:moe_sum")
def moe_sum(input: Rows, output: Out, topk_ids: MarkedIds | None = None, expert_map: ExpertMap | None = None) -> Call:
    return merge(input, None, None, topk_ids, output, mapped_by(expert_map))


@PLUGIN.takes_over(f"{_MOE}.experts.gpt_oss_triton_kernels_moe:masked_moe_sum")
def masked_moe_sum(intermediate: Rows, topk_ids: MarkedIds | None, output: Out) -> Call:
    return merge(intermediate, None, None, topk_ids, output)


@PLUGIN.takes_over(f"{_MOE}.deep_gemm_utils:ep_gather")
def ep_gather(
    input_tensor: Rows,
    recv_topk_ids: MarkedIds,
    recv_topk_weight: Scales,
    input_index: Index | None,
    expert_map: ExpertMap | None,
    output_tensor: Out,
) -> Call:
    rows = input_tensor.unsqueeze(1) if input_index is None else input_tensor  # then each token has one row, its own
    return merge(rows, input_index, recv_topk_weight, recv_topk_ids, output_tensor, mapped_by(expert_map))


@PLUGIN.takes_over(f"{_MOE}.moe_permute_unpermute:moe_unpermute")
def moe_unpermute(
    out: Out,
    permuted_hidden_states: Rows,
    topk_weights: Scales,
    inv_permuted_idx: Index,
    expert_first_token_offset: Offsets | None = None,
) -> Call:
    rows, offsets = permuted_hidden_states, expert_first_token_offset
    if rows.ndim != 2:  # shaped as (N, K, H), though sorted by expert
        rows = rows.view(-1, rows.shape[-1])
    local = {} if offsets is None else {"num_valid_rows": offsets[-1]}  # remote slots are sorted last
    return merge(rows, inv_permuted_idx.view_as(topk_weights), topk_weights, None, out, local)


@PLUGIN.takes_over(f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceContiguous.apply", returns=True, saves=1)
def weight_and_reduce(
    self: object,
    output: Out | None,
    fused_expert_output: Rows,
    topk_weights: Scales,
    topk_ids: Ids,
    apply_router_weight_on_input: bool,
) -> Call:
    """One launch for vLLM's two: it weights the rows in place and then sums them. The ids drop no slot here."""
    rows = fused_expert_output.view(*topk_ids.shape, fused_expert_output.shape[-1])
    return merge(rows, None, None if apply_router_weight_on_input else topk_weights, None, output)


@PLUGIN.takes_over(f"{_MOE}.post_expert_norm:fused_post_expert_finalize", returns=True)
def fused_post_expert_finalize(
    routed: Rows,
    weight: Weight | None,
    topk_weights: Scales,
    eps: float,
    gain_center: float,
    weight_first: bool,
    out: Out,
    *,
    topk_ids: Ids | None = None,
    expert_map: ExpertMap | None = None,
    permuted_idx: MarkedIndex | None = None,
    round_routes: bool = False,
) -> Call:
    if round_routes and out.dtype != routed.dtype:
        raise LeftToEngine("it rounds each row to the output's dtype, and we round to the rows'")
    reads_ids = expert_map is not None or (weight is not None and weight.ndim == 2)
    norm = ExpertNorm(weight, eps, gain_center, bool(weight_first), bool(round_routes))
    extras = flatten({"expert_norm": norm, "expert_map": expert_map})
    return merge(routed, permuted_idx, topk_weights, topk_ids if reads_ids else None, out, extras)


# Only where Humming's experts call it: they never read a token that the engine's kernel leaves unwritten.
@PLUGIN.takes_over(f"{_MOE}.experts.fused_humming_moe:moe_fused_mul_sum", returns=True)
def moe_fused_mul_sum(
    inputs: Rows,
    topk_weights: Scales,
    outputs: PartlyWrittenOut | None = None,
    topk_ids: MarkedIds | None = None,
    expert_map: ExpertMap | None = None,
    num_valid_tokens: Tensor | None = None,
) -> Call:
    if num_valid_tokens is not None:  # DeepEP's setting decides that, and not the batch
        raise LeftToEngine("it passes over the padding of a batch, which we would sum")
    return merge(inputs, None, topk_weights, topk_ids, outputs, mapped_by(expert_map))


@PLUGIN.takes_over("flashinfer.fused_moe.cute_dsl.sm90_fused_moe:moe_unpermute", switches_launch=True)
def flashinfer_unpermute(
    permuted_input: Rows,
    output: Out,
    expanded_idx_to_permuted_idx: MarkedIndex,
    topk_scales: Scales,
    num_tokens: Tokens,
    top_k: int,
    enable_pdl: bool = False,
    input_is_expanded: bool = False,
) -> Call:
    index, launch = expanded_idx_to_permuted_idx.view(num_tokens, top_k), {"dependent_launch": bool(enable_pdl)}
    if input_is_expanded:  # the rows are in token order, and the index only says which slots are dropped
        rows = permuted_input.view(num_tokens, top_k, permuted_input.shape[-1])
        return merge(rows, None, topk_scales, index, output, launch)
    return merge(permuted_input, index, topk_scales, None, output, launch)


PLUGIN.takes_over(f"{ascend.DISPATCHER}:TokenDispatcherWithAllGather.token_combine", returns=True, saves=2)(
    ascend.token_combine
)
PLUGIN.takes_over(f"{ascend.DISPATCHER}:TokenDispatcherWithAll2AllV._combine_postprocess", returns=True, saves=1)(
    ascend.combine_postprocess
)
