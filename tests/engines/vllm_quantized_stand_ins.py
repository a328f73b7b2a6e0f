"""The compiled kernels of vLLM's quantized experts. Their GEMMs make rows up, the same ones in each call."""

from enum import Enum
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe, marlin_moe, triton_moe
from vllm.model_executor.layers.fused_moe.prepare_finalize import no_dp_ep
from vllm.model_executor.layers.quantization.utils import humming as humming_weights
from vllm.utils import humming

from .watching import SECOND_GEMM, marked


def made_up(*shape):
    """About as large as a shared expert's, once they are summed and scaled, so that neither hides the other."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])) / 4


def gemm(out):
    """The first GEMM is marked as the second too, which then starts the count of launches again."""
    return out.copy_(made_up(*out.shape))


def quantize(x, scale, quant_dtype, *rest, **more):
    if quant_dtype is None:
        return x, None
    tokens, width = x.shape
    if quant_dtype == "nvfp4":
        return x.new_zeros(tokens, width // 2, dtype=torch.uint8), x.new_ones(tokens, width // 16, dtype=torch.uint8)
    return x.to(torch.float8_e4m3fn), x.new_ones(tokens, width // 32, dtype=torch.uint8)


def repack_for_humming(layer, **rest):
    hidden, inner = layer.moe_config.hidden_dim, layer.moe_config.intermediate_size_per_partition
    common = {"num_experts": layer.local_num_experts, "pad_shape_n": 0, "pad_shape_k": 0}
    common |= {"a_dtype": humming.dtypes.bfloat16, "c_dtype": humming.dtypes.bfloat16}
    layer.humming_configs = {
        "w13": MagicMock(shape_n=2 * inner, shape_k=hidden, **common),
        "w2": MagicMock(shape_n=hidden, shape_k=inner, **common),
    }
    weights = MagicMock(weight_scale_group_size=32, weight_scale_group_size_n=0)
    layer.weight_schemas, layer.input_schemas = {"w13": weights, "w2": weights}, {"w13": SimpleNamespace(a_dtype=None)}
    layer.w13_weight, layer.w2_weight = layer.w13_weight_packed, layer.w2_weight_packed


def switch_on():
    """For one run. It also makes up the rows of Triton's GEMM, which the interpreter gets wrong in bf16."""
    launch = marked(SECOND_GEMM, gemm)
    no_dp_ep.moe_kernel_quantize_input = triton_moe.moe_kernel_quantize_input = quantize
    torch.accelerator.current_device_index = lambda: "cpu"

    triton_moe.invoke_fused_moe_triton_kernel = lambda rows, weights, out, *rest, **more: launch(out)
    _custom_ops.silu_and_mul_per_block_quant = lambda both, **rest: (both, None)

    _custom_ops.moe_wna16_marlin_gemm = lambda rows, out, *rest, **more: launch(out)
    torch.ops._C.gptq_marlin_repack = lambda packed, rows, *rest: packed.reshape(rows // 16, -1)
    marlin_moe.get_marlin_workspace = lambda device: None

    humming.dtypes = MagicMock()
    humming.GemmType = Enum("GemmType", {kind: kind for kind in ("INDEXED", "GROUPED_CONTIGUOUS", "GROUPED_MASKED")})
    humming.get_heuristics_config = lambda **rest: [(0, 2**20, {"block_shape": [16]})]
    humming.may_process_input = lambda config, inputs, **rest: (inputs, None, None)
    humming.humming_forward = lambda config, outputs, **rest: launch(outputs)
    humming_weights.convert_to_humming_moe_kernel_format = repack_for_humming
    fused_humming_moe.has_humming, fused_humming_moe.create_humming_locks = lambda: True, lambda device: None
    fused_humming_moe.moe_fused_mul_sum = marked("launch moe_fused_mul_sum", fused_humming_moe.moe_fused_mul_sum)
