"""The plugin for SGLang. The adapters have the signatures of SGLang 1.0.1."""

from types import ModuleType

import torch
from torch import Tensor

from ..core.arguments import Call, ExpertNorm, checked_value, flatten
from . import ascend
from .merges import LeftToEngine, merge
from .patching import after_import
from .plugin import Plugin
from .report import NORM, Report
from .samples import GateWeight, Ids, Index, MarkedIds, MarkedIndex, Out, PerToken, Rows, Scales, Tokens, Weight

_MOE, _LAYERS, _NPU = "sglang.kernels.ops.moe", "sglang.srt.layers.moe", "sglang.srt.hardware_backend.npu.moe.routing"
_MARLIN = f"{_LAYERS}.fused_moe_triton.fused_marlin_moe"
_MOST_DEPENDENT_TOKENS = 32  # above that, the combine of SGLang's Triton runner launches plainly
_OTHER_SIZES = "the sizes that it is given are not those of its tensors"
_ADVICE = "If the experts merge inside their own kernels, try --moe-runner-backend triton, or marlin for 4-bit weights."
PLUGIN = Plugin(
    Report("sglang", advice=_ADVICE),
    reports_after=("sglang.srt.managers.scheduler:Scheduler.run_batch",),  # the server's first batch is its warm-up
    leaves_alone=(
        "sglang.srt.lora.moe.base_gemm_provider.base:MoeBaseProvider.finalize",
        "sglang.srt.lora.marlin_lora_temp.moe_runner:fused_experts_experimental_sgl_marlin_lora",
        "sglang.srt.models.inkling_common.inkling2_moe:Inkling2Experts.forward",
        "sglang.srt.layers.muse_spark.muse_spark_bf16_moe:MuseSpark1xBf16Experts._forward_triton_interleaved",
        f"{_LAYERS}.moe_runner.flashinfer_trtllm:run_cuda_mxfp4_decode_moe",
    ),
)
ON_CUDA = Plugin(PLUGIN.report)  # for a function that SGLang has on no other platform


def register() -> None:
    """The entry point in `sglang.srt.plugins`. SGLang's registry of hooks would import every target at once."""
    if PLUGIN.install():
        after_import(_MARLIN, _install_if_on_cuda)
        after_import("torch_npu", _advise_for_ascend)
        after_import("sglang.srt.model_executor.model_runner", _install_the_next_norm)


def _install_the_next_norm(model_runner: ModuleType) -> None:
    """Before any model is built, since a boundary keeps the functions that it was built with."""
    try:
        from . import sglang_layer
    except Exception as error:  # that module builds on the engine's classes before any digest is compared
        PLUGIN.report.gave_up(NORM, f"this version of the engine has other layer boundaries: {error}")
    else:
        sglang_layer.install(PLUGIN.report, moe_combine_topk)


def _install_if_on_cuda(marlin: ModuleType) -> None:
    if getattr(marlin, "_is_cuda", True):
        ON_CUDA.install()


def _advise_for_ascend(torch_npu: object) -> None:
    PLUGIN.report.advice = "If the experts merge inside their communication, try --moe-a2a-backend none."


def _scaled(factor: object) -> dict[str, object]:
    return {"routed_scale": checked_value("routed_scale", factor)}


def _scaled_and_dependent(factor: object) -> dict[str, object]:
    """SGLang gives these a dependent launch on every chip that has one. Other chips ignore the keyword."""
    return {"routed_scale": checked_value("routed_scale", factor), "dependent_launch": True}


@PLUGIN.takes_over(f"{_MOE}.moe_finalize_fuse_shared:moe_finalize_fuse_shared", returns=True, switches_launch=True)
def moe_finalize_fuse_shared(
    gemm2_out: Rows,
    expanded_idx_to_permuted_idx: MarkedIndex,
    expert_weights: Scales,
    shared_output: PerToken | None,
    top_k: int,
    enable_pdl: bool = False,
    out: Out | None = None,
    routing_ready: bool = True,
) -> Call:
    if shared_output is not None and shared_output.shape[1] != gemm2_out.shape[1]:  # the rows are padded
        gemm2_out = gemm2_out[:, : shared_output.shape[1]]
    index = expanded_idx_to_permuted_idx.view(expert_weights.shape[0], top_k)
    launch = {"dependent_launch": bool(enable_pdl), "routing_ready": bool(routing_ready)}
    return merge(gemm2_out, index, expert_weights, None, out, launch, x1=shared_output, out_dtype=torch.bfloat16)


@PLUGIN.takes_over(f"{_MOE}.ep_moe_kernels:ep_gather")
def ep_gather(
    input_tensor: Rows,
    recv_topk_ids: MarkedIds,
    recv_topk_weight: Scales,
    input_index: Index,
    output_tensor: Out,
    routed_scaling_factor: float | None = 1.0,
) -> Call:
    factor = {} if routed_scaling_factor in (None, 1) else _scaled(routed_scaling_factor)
    return merge(input_tensor, input_index, recv_topk_weight, recv_topk_ids, output_tensor, factor)


@PLUGIN.takes_over(f"{_MOE}.ep_moe_kernels:post_reorder_deepgemm")
def post_reorder_deepgemm(
    down_output: Rows,
    output: Out,
    src2dst: MarkedIndex,
    topk_ids: Ids,
    topk_weights: Scales,
    topk: int,
    num_tokens: Tokens,
    hidden_size: int,
    routed_scaling_factor: float,
    lora_delta: Tensor | None = None,
) -> Call:
    """Only the index drops a slot: the engine's kernel never reads the ids."""
    if lora_delta is not None:
        raise LeftToEngine("adding a LoRA delta would take a second launch")
    shape = down_output.shape
    if shape[-1] != hidden_size:
        raise LeftToEngine(_OTHER_SIZES)
    # The view costs 0.5 µs. The vendor's form needs none, but takes only (E, C, H) rows with E of at least K.
    needs_no_view = len(shape) == 3 and shape[0] >= topk and topk_weights.shape == (num_tokens, topk)
    index = src2dst if needs_no_view else src2dst.view(num_tokens, topk)
    return merge(down_output, index, topk_weights, None, output, _scaled(routed_scaling_factor))


@PLUGIN.takes_over(f"{_MOE}.ep_moe_kernels:post_reorder_for_cutlass_moe")
def post_reorder_for_cutlass_moe(
    down_output: Rows,
    output: Out,
    src2dst: Index,
    topk_ids: MarkedIds,
    topk_weights: Scales,
    num_local_experts: int,
    topk: int,
    num_tokens: Tokens,
    hidden_size: int,
    routed_scaling_factor: float,
) -> Call:
    if topk_weights.shape != (num_tokens, topk) or down_output.shape[-1] != hidden_size:
        raise LeftToEngine(_OTHER_SIZES)
    extras = _scaled(routed_scaling_factor)
    extras["zero"] = (num_local_experts, None)  # those ids are remote
    return merge(down_output, src2dst, topk_weights, topk_ids, output, extras)


@PLUGIN.takes_over(f"{_MOE}.inkling_moe:post_reorder", returns=True)
def post_reorder(down_output: Rows, src2dst: Index, topk_weights: Scales) -> Call:
    return merge(down_output, src2dst, topk_weights, None, None)


@PLUGIN.takes_over(f"{_MOE}.ep_moe_kernels:expert_rmsnorm_weighted_sum_indexed", returns=True)
def expert_rmsnorm_weighted_sum_indexed(
    rows: Rows, route_index: Index, local_expert_ids: MarkedIds, route_weights: Scales, norm_scales: Weight, eps: float
) -> Call:
    return merge(rows, route_index, route_weights, local_expert_ids, None, _norm_per_expert(norm_scales, eps))


@PLUGIN.takes_over(f"{_MOE}.ep_moe_kernels:expert_rmsnorm_weighted_sum", returns=True, saves=1)
def expert_rmsnorm_weighted_sum(eo: Rows, ids: MarkedIds, rw: Scales, sc: Weight, eps: float) -> Call:
    """One launch for SGLang's two: it normalises the rows in place and then sums them."""
    return merge(eo, None, rw, ids, None, _norm_per_expert(sc, eps))


def _norm_per_expert(weight: Tensor, eps: float) -> dict[str, object]:
    return {
        "norm_weight_per_expert": weight,
        "norm_eps": checked_value("norm_eps", eps),
        "norm_offset": 0.0,
        "round_rows": True,
        "zero": (weight.shape[0], None),  # an id that has no weight is remote
    }


@PLUGIN.takes_over(f"{_MOE}.muse_spark_post_expert_finalize_triton:fused_post_expert_norm_weighted_sum", returns=True)
def fused_post_expert_norm_weighted_sum(
    expert_output: Rows,
    topk_scores: Scales,
    norm_weight: Weight | None = None,
    eps: float = 1e-8,
    weight_first: bool = True,
    apply_norm: bool = True,
    slot_expert_ids: MarkedIds | None = None,
    round_product: bool = False,
    rows: Tensor | None = None,
    out: Out | None = None,
    part: tuple[Tensor, int] | None = None,
) -> Call:
    if round_product:
        raise LeftToEngine("it rounds each weighted row before the sum")
    if rows is not None or part is not None:
        raise LeftToEngine("it writes only a range of tokens, which is known on the device alone")
    norm = ExpertNorm(norm_weight, eps, weight_first=bool(weight_first)) if apply_norm else None
    return merge(expert_output, None, topk_scores, slot_expert_ids, out, flatten({"expert_norm": norm}))


@PLUGIN.takes_over(f"{_MOE}.moe_finalize_gate_add:moe_finalize_gate_add", returns=True)
def moe_finalize_gate_add(
    gemm2_out: Rows,
    expanded_idx_to_permuted_idx: MarkedIndex,
    expert_weights: Scales,
    hidden_states: PerToken,
    gate_weight: GateWeight,
    shared_output: PerToken,
    top_k: int,
) -> Call:
    tokens, hidden = shared_output.shape
    rows = gemm2_out if gemm2_out.shape[1] == hidden else gemm2_out[:, :hidden]
    index, weights = _leading(expanded_idx_to_permuted_idx, tokens, top_k), _leading(expert_weights, tokens, top_k)
    extras = {"gate_x": hidden_states, "gate_weight": gate_weight, "dependent_launch": True}
    return merge(rows, index, weights, None, None, extras, x1=shared_output, out_dtype=shared_output.dtype)


def _leading(slots: Tensor, tokens: int, top_k: int) -> Tensor:
    """The first N·K values, as (N, K). The engine's buffer may be longer."""
    if slots.numel() != tokens * top_k:
        slots = slots.view(-1)[: tokens * top_k]
    return slots if slots.shape == (tokens, top_k) else slots.view(tokens, top_k)


@PLUGIN.takes_over(f"{_MOE}.fused_moe_triton_kernels:moe_sum_reduce_triton")
def moe_sum_reduce_triton(input: Rows, output: Out, routed_scaling_factor: float) -> Call:
    return merge(input, None, None, None, output, _scaled_and_dependent(routed_scaling_factor))


@PLUGIN.takes_over(f"{_MOE}.moe_topk_sum:moe_topk_sum", returns=True)
def moe_topk_sum(x: Rows, out: Out, scale: float = 1.0, threads: int = 256) -> Call:
    return merge(x, None, None, None, out, _scaled_and_dependent(scale))


@PLUGIN.takes_over(f"{_MOE}.moe_topk_sum:moe_topk_sum_masked", returns=True)
def moe_topk_sum_masked(x: Rows, topk_ids: MarkedIds, out: Out, scale: float = 1.0, threads: int = 256) -> Call:
    return merge(x, None, None, topk_ids, out, _scaled_and_dependent(scale))


@PLUGIN.takes_over(f"{_LAYERS}.moe_runner.triton_utils.fused_moe:moe_combine_topk", returns=True, switches_launch=True)
def moe_combine_topk(
    intermediate_cache3: Rows,
    out_hidden_states: Out,
    routed_scaling_factor: float | None,
    no_combine: bool = False,
    use_fused_moe_sum_all_reduce: bool = False,
    out_slice: Tensor | None = None,
    _use_intermediate: bool = True,
) -> Call:
    """The engine picks one of three kernels by N and K. Only this function sees every batch size."""
    if no_combine or use_fused_moe_sum_all_reduce or not _use_intermediate:
        raise LeftToEngine("the experts' GEMM has already written the output")
    extras = _scaled(1.0 if routed_scaling_factor is None else routed_scaling_factor)
    extras["dependent_launch"] = intermediate_cache3.shape[0] <= _MOST_DEPENDENT_TOKENS
    return merge(intermediate_cache3, None, None, None, out_hidden_states, extras)


# This is `sgl_kernel`'s, replaced only where Marlin's experts call it. As a PyTorch operator it launches plainly.
@ON_CUDA.takes_over(f"{_MARLIN}:moe_sum_reduce")
def marlin_sum(input_tensor: Rows, output_tensor: Out, routed_scaling_factor: float = 0) -> Call:
    return merge(input_tensor, None, None, None, output_tensor, _scaled(routed_scaling_factor))


PLUGIN.takes_over(f"{_NPU}:npu_moe_finalize_routing", returns=True)(ascend.npu_moe_finalize_routing)
PLUGIN.takes_over(f"{_NPU}:npu_moe_token_unpermute", returns=True)(ascend.npu_moe_token_unpermute)
