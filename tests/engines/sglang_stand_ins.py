"""Lets SGLang run on its CPU platform, with its Triton runner in the interpreter and on an H100's branches.

Import it first. The stand-ins are the compiled operators, in PyTorch, and the switches in which that platform differs.
"""

import os
import sys
from importlib import import_module
from unittest.mock import MagicMock

from . import offline  # noqa: F401

os.environ.update(SGLANG_USE_CPU_ENGINE="1", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
os.environ.update(TORCH_COMPILE_DISABLE="1")  # the CPU's router would wait for Inductor

import torch
from torch.nn.functional import silu
from transformers.utils import is_torchvision_available

from .routing import align_blocks
from .watching import LARGE_TILES, marked

sys.modules["vllm"] = None  # off CUDA, SGLang would use vLLM's operators
is_torchvision_available()  # transformers remembers the answer, and so never uses the empty one below
for name in (
    "torchvision",
    "torchvision.transforms",
    "torchvision.transforms.functional",
    "sglang.srt.multimodal.exact_gpu_image_preprocess",  # it runs torchvision as it is imported
    "sgl_kernel",
    "sgl_kernel.kvcacheio",
):
    sys.modules[name] = MagicMock()

RUNNER = "sglang.srt.layers.moe.moe_runner.triton_utils"
method = import_module("sglang.srt.layers.quantization.unquant").UnquantizedFusedMoEMethod
fused_moe, glm = import_module(f"{RUNNER}.fused_moe"), import_module("sglang.srt.models.glm4_moe")


def moe_sum_reduce(input_tensor, output_tensor, routed_scaling_factor=0):
    output_tensor.copy_(input_tensor.float().sum(1) * routed_scaling_factor)


def silu_and_mul(both, out):
    gate, up = both.chunk(2, dim=-1)
    out.copy_(silu(gate) * up)


def moe_align_block_size(ids, experts, block, sorted_slots, block_experts, total, *rest):
    align_blocks(ids, block, sorted_slots, block_experts, total)


fused_moe.moe_sum_reduce = sys.modules["sgl_kernel"].moe_sum_reduce = marked("launch sgl_kernel sum", moe_sum_reduce)
fused_moe.silu_and_mul = silu_and_mul
import_module(f"{RUNNER}.moe_align_block_size").sgl_moe_align_block_size = moe_align_block_size

# The CPU platform would loop over the experts, and SGLang registers the runner's operator for CUDA alone.
method.forward_cpu = method.forward_native = method.forward_cuda
torch.library.impl("sglang::inplace_fused_experts", "cpu", fused_moe.inplace_fused_experts.__wrapped__)
import_module(RUNNER)._config = LARGE_TILES  # the engine would look them up by the GPU's name

# As on an H100, where GLM leaves its scale to the runner and routes to its shared expert as to one more.
fused_moe._is_cuda = glm._is_cuda = True
fused_moe.is_arch_support_pdl = lambda: True
glm.get_stream = lambda name: None
glm.Glm4MoeForCausalLM.shared_experts_fusion_disable_reason = lambda *settings: None
