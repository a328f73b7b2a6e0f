"""Lets vLLM's CUDA wheel run on its CPU platform, with its Triton experts in the interpreter. Import it first.

The stand-ins are the compiled operators, in PyTorch, and the switches in which that platform differs from CUDA's.
"""

import os
import tempfile

from . import offline  # noqa: F401

# With no visible device, vLLM keeps Triton although that has no driver.
os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1")
# FlashInfer's import would write into the home folder.
os.environ.setdefault("FLASHINFER_WORKSPACE_BASE", os.environ.get("XDG_CACHE_HOME", tempfile.gettempdir()))

import torch
from torch.nn.functional import scaled_dot_product_attention, silu
from vllm import _cpu_ops, _custom_ops
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.platforms.cpu import CpuPlatform

from .routing import align_blocks
from .watching import marked


def moe_sum(rows, out, ids, expert_map):
    if ids is not None:
        kept = ids >= 0 if expert_map is None else (ids >= 0) & (expert_map[ids] >= 0)
        rows = rows.where(kept[..., None], 0)
    out.copy_(rows.float().sum(1))


def silu_and_mul(out, both):
    gate, up = both.chunk(2, dim=-1)
    out.copy_(silu(gate) * up)


def topk_softmax(weights, ids, token_expert_indices, logits, renormalize=False, *rest, **more):
    chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(chosen.values / chosen.values.sum(-1, keepdim=True) if renormalize else chosen.values)
    ids.copy_(chosen.indices)


def moe_align_block_size(ids, experts, block, sorted_slots, block_experts, total, expert_map=None, *rest, **more):
    local_ids = ids if expert_map is None else expert_map[ids].where(ids >= 0, -1)
    align_blocks(local_ids, block, sorted_slots, block_experts, total)


def cache_keys_and_values(key, value, key_cache, value_cache, slots, *rest, **more):
    (tokens,) = torch.nonzero(slots >= 0, as_tuple=True)
    page, row = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[page, :, row], value_cache[page, :, row] = key[tokens], value[tokens]


def attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **rest):
    starts = query_start_loc.tolist()
    for start, end, length, pages in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        pages = pages[: -(-length // key_cache.shape[2])]
        keys, values = (torch.cat([*cache[pages]], dim=1)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        by_head = query[start:end].transpose(0, 1)
        result = scaled_dot_product_attention(by_head, keys, values, visible, scale=scale, enable_gqa=True)
        output[start:end] = result.transpose(0, 1)


def define(name, schema, function):
    torch.library.define(name, schema)
    torch.library.impl(name, "cpu", function)


define(
    "_moe_C::moe_sum",
    "(Tensor rows, Tensor(a!) out, Tensor? ids, Tensor? expert_map) -> ()",
    marked("launch moe_sum", moe_sum),
)
define("_C::silu_and_mul", "(Tensor(a!) out, Tensor both) -> ()", silu_and_mul)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
_custom_ops.topk_softmax, _custom_ops.moe_align_block_size = topk_softmax, moe_align_block_size
_cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = cache_keys_and_values, attention
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **settings: None


def layers_operator(runner):
    """The CPU platform would trace into the layer."""
    return torch.ops.vllm.moe_forward if runner.shared_experts is None else torch.ops.vllm.moe_forward_shared


def keeping_vllms_compiler(config, update=CpuPlatform.check_and_update_config):
    """The CPU platform would use plain Inductor, which has no cache of whole graphs."""
    update(config)
    if config.model_config is not None and not config.model_config.enforce_eager:
        settings = config.compilation_config
        settings.mode, settings.compile_sizes, settings.ir_enable_torch_wrap = CompilationMode.VLLM_COMPILE, [], True


TritonExperts._supports_current_device = staticmethod(lambda: True)
MoERunner._select_forward = layers_operator
CpuPlatform.check_and_update_config = staticmethod(keeping_vllms_compiler)
FixFunctionalizationPass.__call__ = lambda self, graph: None  # it names compiled operators that are not here
