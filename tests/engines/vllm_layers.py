"""One real MoE layer from vLLM's factory, run before and after the plugin is loaded. That is faster than a model."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.logger import configure_logging
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config
from vllm.model_executor.warmup.flashinfer_autotune_cache import resolve_flashinfer_autotune_file
from vllm.plugins import load_general_plugins

from bench.timed import vllm_runner
from moe_finalize.plugins.vllm import PLUGIN

from . import flashinfer_stand_ins, vllm_layer_changes, vllm_quantized_stand_ins, watching
from .vllm_chips import choosing_for

EXPERTS = 16


class Gate(nn.Linear):
    def forward(self, x):
        return super().forward(x), None


def compressed_tensors(format, weights, inputs=None):
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return CompressedTensorsConfig.from_config({"format": format, "config_groups": {"experts": scheme}})


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
FP8 = {"num_bits": 8, "type": "float"}
WEIGHTS = {
    "bf16": lambda: None,
    "block fp8": lambda: Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128]),
    "channel fp8": lambda: compressed_tensors(
        "float-quantized", FP8 | {"strategy": "channel"}, FP8 | {"strategy": "token", "dynamic": True}
    ),
    "int4": lambda: compressed_tensors("pack-quantized", INT4),
    "NVFP4": lambda: ModelOptNvFp4Config(is_checkpoint_nvfp4_serialized=True),
    "packed NVFP4": lambda: compressed_tensors("nvfp4-pack-quantized", FP4, FP4),
    "MXFP4": Mxfp4Config,
}


def arguments_of(family, hidden):
    """What each family's block gives the factory, as far as it bears on the choice of experts or on the tail."""
    qwen3 = {"gate": Gate(hidden, EXPERTS)}
    shared = qwen3 | {"shared_experts": nn.Linear(hidden, hidden)}
    scaled = shared | {"routed_scaling_factor": 2.5, "routed_scale_mode": RoutedScaleMode.OUTPUT_FP16_GUARD}
    deepseek = scaled | {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1, "scoring_func": "sigmoid"}
    deepseek |= {"e_score_correction_bias": torch.zeros(EXPERTS), "router_logits_dtype": torch.float32}
    return {
        "Qwen3": qwen3,
        "Qwen3.5": shared,
        "DeepSeek-V2": scaled | {"renormalize": False},  # trtllm-gen cannot route this itself
        "DeepSeek-V3": deepseek,
        "GLM-4.5": deepseek | {"routed_scale_mode": RoutedScaleMode.OUTPUT, "gate": None},
        "GLM-5": deepseek | {"routed_scale_mode": RoutedScaleMode.ROUTER, "reduce_results": False},
    }[family]


def build(chip, weights, family, hidden):
    sizes = {"num_experts": EXPERTS, "top_k": 3, "hidden_size": hidden, "intermediate_size": 128}
    with choosing_for(chip):
        layer = FusedMoEFactory(**sizes, **arguments_of(family, hidden), quant_config=WEIGHTS[weights](), prefix="moe")
        experts = layer.routed_experts
        for name, parameter in experts.named_parameters():
            is_drawn = parameter.is_floating_point() and "scale" not in name
            parameter.data.copy_(torch.randn(parameter.shape) / 16 if is_drawn else torch.ones(parameter.shape))
        experts.quant_method.process_weights_after_loading(experts)
    return layer


def outputs_of(layer, inputs, folder):
    """After a warm-up on zeros, as in the engine. The launches are noted in the folder."""
    folder.mkdir(exist_ok=True)
    os.environ["ENGINE_RUN"] = str(folder)
    layer(*map(torch.zeros_like, inputs[0]))
    torch.save([watching.counting(layer)(*given) for given in inputs], folder / "outputs.pt")


@contextmanager
def on_one_rank(dtype, experts):
    """Gives vLLM's config, under which layers can be built and run."""
    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, dtype))
    flashinfer_stand_ins.switch_on()
    vllm_quantized_stand_ins.switch_on()
    config = VllmConfig(kernel_config={"moe_backend": experts}, compilation_config={"custom_ops": ["none"]})
    configure_logging(config.logging_config)
    with set_current_vllm_config(config), set_forward_context(None, config), torch.inference_mode():
        init_distributed_environment(1, 0, (watching.folder() / "store").as_uri(), 0, "gloo")
        initialize_model_parallel()
        yield config


def run_with_a_norm(layer, inputs, folder):
    """The operator that our pass would put into a graph. Its stock outputs are a Gemma norm's of the stock layer's."""
    norm = GemmaRMSNorm(inputs[0][0].shape[1], eps=0.01)
    norm.weight.data.normal_()
    outputs = torch.load(folder / "stock/outputs.pt")
    residuals = [torch.randn_like(output) * output.std() for output in outputs]
    expected = [norm(*pair) for pair in zip(outputs, residuals, strict=True)]

    def operator(x, logits, residual):
        arguments = x, logits, None, layer._encode_layer_name(), residual, norm.weight, norm.variance_epsilon, 1.0
        return torch.ops.vllm.moe_finalize_layer_and_norm(*arguments)

    outputs_of(operator, [(*given, row) for given, row in zip(inputs, residuals, strict=True)], folder / "normed")
    torch.save(expected, folder / "normed/stock.pt")


def compare(
    chip, weights, family, changes=(), batches=(1, 5), dtype="bfloat16", experts="auto", hidden=256, then_a_norm=False
):
    """Returns the classes that vLLM has chosen. `changes` names functions of vllm_layer_changes.py."""
    torch.compiler.set_stance("force_eager")  # the router would wait for Inductor
    folder = watching.folder()
    with on_one_rank(dtype, experts):
        inputs = [(torch.randn(tokens, hidden), torch.randn(tokens, EXPERTS).float()) for tokens in batches]
        layer = build(chip, weights, family, hidden)
        for name in changes:
            getattr(vllm_layer_changes, name)(layer)
        outputs_of(layer, inputs, folder / "stock")
        load_general_plugins()
        outputs_of(layer, inputs, folder)
        PLUGIN.report.sum_up()
        if then_a_norm:
            run_with_a_norm(layer, inputs, folder)
    return [type(part).__name__ for part in (layer._quant_method, layer._quant_method.moe_kernel.fused_experts)]


def autotune_files():
    """Where vLLM keeps FlashInfer's tuning, before and after the plugin is loaded."""
    runner = SimpleNamespace(vllm_config=VllmConfig())
    stock = resolve_flashinfer_autotune_file(runner)
    load_general_plugins()
    return str(stock), str(resolve_flashinfer_autotune_file(runner))


def launches_in_the_benchmark():
    with vllm_runner.layers() as layers:
        for call in layers.values():
            call()  # the first loads the kernels
        return {name: watching.counted(call)[1] for name, call in layers.items()}
