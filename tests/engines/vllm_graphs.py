"""Small graphs round one real layer, through vLLM's pass manager. They run without Inductor's slow code generation."""

from unittest.mock import patch

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from vllm import ir
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.compilation.passes.ir.inplace_functionalization import VllmIRInplaceFunctionalizationPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config.utils import Range
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.plugins import load_general_plugins

from moe_finalize.plugins.vllm import PLUGIN

from . import vllm_layers

HIDDEN, TOKENS = 128, 3


def drawn(norm):
    norm.weight.data.normal_()
    return norm


def graphs():
    """Each is a function of the layer's sum and the residual."""
    norm, gemma, matrix = drawn(RMSNorm(HIDDEN, 0.5)), drawn(GemmaRMSNorm(HIDDEN, 0.5)), torch.randn(HIDDEN, 8) / 16
    narrow_gemma = drawn(GemmaRMSNorm(HIDDEN)).bfloat16()
    weightless, partial = RMSNorm(HIDDEN, has_weight=False), RMSNorm(HIDDEN, var_hidden_size=HIDDEN // 2)
    to_fp8 = QuantFP8(static=False, group_shape=GroupShape.PER_TOKEN)

    def quantised(x, residual):
        normed, total = norm(x, residual)
        return (normed / normed.abs().amax(1, keepdim=True)).to(torch.int8), total

    def product_of_one_token(x, residual, before=lambda normed: normed):
        normed, total = norm(x, residual)
        return (before(normed).unsqueeze(2) * matrix).sum(1), total

    def quantised_by_vllm(x, residual):
        normed, total = norm(x, residual)
        return to_fp8.forward_native(normed)[0].float(), total

    def with_weight(weight_of):
        return lambda x, residual: ir.ops.fused_add_rms_norm(x, residual, weight_of(), 1e-6)

    return {
        "a norm": lambda x, residual: norm(x.view(-1).view(-1, HIDDEN), residual),
        "Gemma's": gemma,
        "Gemma's in bf16": narrow_gemma,
        "no weight": weightless,
        "a GEMM as a sum": product_of_one_token,
        "a second reader": lambda x, residual: (x + residual, *norm(x, residual)),
        "a reader of a view": lambda x, residual: (flat := x.view(-1), *gemma(flat.view(-1, HIDDEN), residual)),
        "a quantiser": quantised,
        "vLLM's quantiser": quantised_by_vllm,
        "arithmetic before a GEMM": lambda x, residual: product_of_one_token(x, residual, lambda normed: normed * 2),
        "a part of the row": partial,
        "another width": lambda x, residual: ir.ops.fused_add_rms_norm(
            x.view(-1, 64), residual.view(-1, 64), None, 1.0
        ),
        "a late residual": lambda x, residual: norm(x, residual * 2),
        "a rounded weight": with_weight(lambda: narrow_gemma.weight + 1),
        "a step between": lambda x, residual: norm(x * 2, residual),
    }


def outcome(tail, layer, config):
    """True if the graph is fused, and otherwise what the pass has said. It must give what the eager code gives."""
    manager, targets = PostGradPassManager(), set()
    config.compilation_config.pass_config.eliminate_noops = True  # so that it has a pass of its own
    manager.configure(config)
    # vLLM's own passes have the first choice of norms. Its fusion with a quantiser is for CUDA only.
    assert "NormPass" not in [type(step).__name__ for step in manager.passes[:-1]]

    def run_passes(module, inputs):
        for step in (*manager.passes, manager.post_cleanup):
            step(module.graph)
        targets.update(node.target for node in module.graph.nodes)
        module.recompile()
        return module

    def backend(module, inputs):
        with pass_context(Range(1, 64)):
            VllmIRInplaceFunctionalizationPass(config)(module.graph)
            module.recompile()
            return aot_autograd(fw_compiler=run_passes, decompositions=select_decomp_table())(module, inputs)

    def model(x, residual):
        return tail(layer(x, x), residual)

    torch.compiler.reset()
    inputs = torch.randn(2, TOKENS, HIDDEN).unbind()
    with patch.object(PLUGIN.report, "left") as left:
        results = torch.compile(model, backend=backend, fullgraph=True)(*inputs)
    torch.testing.assert_close(results, model(*inputs))
    if torch.ops.vllm.moe_finalize_layer_and_norm.default in targets:
        return torch.ops.aten.add.Tensor not in targets  # a Gemma norm's add would be a launch
    return "; ".join(str(call.args[1]) for call in left.call_args_list)


def outcomes():
    with vllm_layers.on_one_rank("float32", "triton") as config:
        load_general_plugins()
        ir.op.set_default_torch_wrap(True)
        layer, tails = vllm_layers.build("H100", "bf16", "Qwen3", HIDDEN), graphs()
        layer(*torch.randn(2, TOKENS, HIDDEN))  # an eager call must not keep it out of the graphs
        found = {name: outcome(tail, layer, config) for name, tail in tails.items()}
        with patch("moe_finalize.plugins.vllm_pass.WIDEST_NORMED_ROW", HIDDEN - 1):
            found["a wide row"] = outcome(tails["a norm"], layer, config)
        with patch.object(PostGradPassManager, "uuid", lambda self: ""):
            found["an untested manager"] = outcome(tails["a norm"], layer, config)
    return found
