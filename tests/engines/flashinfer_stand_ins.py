"""FlashInfer's compiled MoE kernels, in PyTorch. Its Python for an H100 stays, with its autotuner."""

import inspect
import os
import sys
from functools import wraps
from importlib import import_module
from unittest.mock import MagicMock

import flashinfer
import torch
from flashinfer import fp4_quantization
from torch.nn.functional import silu
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.oracle import unquantized

from .vllm_quantized_stand_ins import made_up
from .watching import SECOND_GEMM, marked

SPARE_ROWS = 5  # the kernels pad each expert's rows to whole tiles, and never write the padding


def sort_slots(ids, first_expert, experts):
    """Each slot's row, or -1 if its expert is on another rank; and each row's slot and local expert."""
    local = ids.flatten() - first_expert
    (slots,) = torch.nonzero((local >= 0) & (local < experts), as_tuple=True)
    slots = slots[local[slots].argsort(stable=True)]
    index = torch.full_like(local, -1, dtype=torch.int32)
    index[slots] = torch.arange(len(slots), dtype=torch.int32)
    return index.view_as(ids), slots, local[slots]


def product(rows, weights, experts):
    result = torch.empty(len(rows), weights.shape[1], dtype=torch.float32)
    for expert, matrix in enumerate(weights):
        result[experts == expert] = rows[experts == expert].float() @ matrix.float().T
    return result


def weighted_sum(rows, index, weights):
    return (rows[index].float().where(index[..., None] >= 0, 0) * weights[..., None]).sum(1)


def moe_sort(token_selected_experts, local_expert_offset, num_local_experts, **rest):
    """A tile is one row here."""
    index, slots, experts = sort_slots(token_selected_experts, local_expert_offset, num_local_experts)
    return experts, None, index, slots, None, None


def first_gemm(x, weights, experts, limits, slots, tiles, topk, **rest):
    """vLLM has interleaved the up and the gate projections, 32 columns at a time."""
    up, gate = product(x[slots // topk], weights, experts).unflatten(1, (-1, 2, 32)).unbind(2)
    return (silu(gate) * up).flatten(1)


def second_gemm(rows, weights, experts, limits, slots, tiles, scales, out, use_fused_finalize, **rest):
    assert not use_fused_finalize
    out.fill_(torch.nan)
    out[slots] = product(rows, weights, experts).to(out.dtype)


def unpermute_kernel(permuted_input, output, expanded_idx_to_permuted_idx, topk_scales, input_is_expanded, **rest):
    index = expanded_idx_to_permuted_idx
    if input_is_expanded:
        index = torch.arange(index.numel()).view_as(index).where(index >= 0, -1)
    output.copy_(weighted_sum(permuted_input, index, topk_scales))


def with_signature_of(real, function):
    """The plugin then checks its adapter against FlashInfer's own parameters."""
    signature = inspect.signature(real)

    @wraps(real)
    def stand_in(*args, **kwargs):
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        return function(**given.arguments)

    return stand_in


def route(routing_logits, routing_bias, top_k, routing_method_type, routed_scaling_factor, **rest):
    """With one group of experts."""
    if routing_method_type == RoutingMethodType.DeepSeekV3:
        scores = routing_logits.float().sigmoid()
        ids = (scores + routing_bias).topk(top_k).indices
    else:
        scores = routing_logits.float().softmax(1)
        ids = scores.topk(top_k).indices
    chosen = scores.gather(1, ids)
    return ids, chosen / chosen.sum(1, keepdim=True) * (routed_scaling_factor or 1)


def trtllm_gemms(tokens, experts, hidden_states, gemm1_weights, gemm2_weights, intermediate_size, **rest):
    if gemm2_weights.itemsize == 1:
        rows = made_up(len(tokens), gemm2_weights.shape[1]).bfloat16()
    else:  # vLLM has viewed the weights in blocks
        first = gemm1_weights.view(len(gemm1_weights), 2 * intermediate_size, -1)
        second = gemm2_weights.view(len(gemm2_weights), -1, intermediate_size)
        gate, up = product(hidden_states[tokens], first, experts).chunk(2, dim=1)
        rows = product(silu(gate) * up, second, experts).to(hidden_states.dtype)
    return torch.cat([rows, rows.new_full((SPARE_ROWS, rows.shape[1]), torch.nan)])


def trtllm_stopped(local_expert_offset, local_num_experts, topk_ids=None, **given):
    ids, weights = topk_ids or route(**given)
    index, slots, experts = sort_slots(ids, local_expert_offset, local_num_experts)
    rows = trtllm_gemms(slots // ids.shape[1], experts, **given)
    return [rows, weights if topk_ids else weights.to(rows.dtype), index.flatten()]


def trtllm_finalize(rows, weights, index, output):
    merged = weighted_sum(rows, index.view_as(weights), weights).to(rows.dtype)
    return merged if output is None else output.copy_(merged)


def trtllm_moe(do_finalize, output, **given):
    stopped = marked(SECOND_GEMM, trtllm_stopped)(**given)
    return marked("launch trtllm-gen's finalize", trtllm_finalize)(*stopped, output) if do_finalize else stopped


# The modules of the two GEMMs are written in CuTe, which is not installed.
CUTE = "flashinfer.fused_moe.cute_dsl"
for gemm in ("contiguous_gather_grouped_gemm_act_fusion", "contiguous_grouped_gemm_finalize_fusion"):
    sys.modules[f"{CUTE}.sm90_{gemm}"] = sys.modules[f"{CUTE}.hopper.{gemm}"] = MagicMock()
sys.modules[f"{CUTE}.hopper.utils"] = MagicMock()

sm90_fused_moe = import_module(f"{CUTE}.sm90_fused_moe")
sm90_fused_moe.moe_sort = moe_sort
sm90_fused_moe.sm90_contiguous_gather_grouped_gemm_act_fusion = first_gemm
sm90_fused_moe.sm90_contiguous_grouped_gemm_finalize_fusion = marked(SECOND_GEMM, second_gemm)
unpermute = with_signature_of(sm90_fused_moe.moe_unpermute, unpermute_kernel)
sm90_fused_moe.moe_unpermute = marked("launch moe_unpermute", unpermute)
sm90_fused_moe.get_compute_capability = lambda device: (9, 0)
flashinfer.cute_dsl_fused_moe_bf16 = sm90_fused_moe.cute_dsl_fused_moe_bf16  # it exports this only with CuTe

for kind in ("bf16", "fp8_block_scale", "fp4_block_scale", "fp4_block_scale_routed"):
    name = f"trtllm_{kind}_moe"
    stand_in = with_signature_of(getattr(flashinfer.fused_moe, name), trtllm_moe)
    setattr(flashinfer, name, stand_in)
    setattr(flashinfer.fused_moe, name, stand_in)
unquantized.convert_moe_weights_to_flashinfer_trtllm_block_layout = lambda *weights, **rest: None
flashinfer.nvfp4_block_scale_interleave = fp4_quantization.nvfp4_block_scale_interleave = torch.flatten


def switch_on():
    """For one run. vLLM would take FlashInfer only with its kernels, and FlashInfer asks for a stream it never uses."""
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"
    torch.cuda.current_stream = lambda device=None: MagicMock()
