"""vLLM's real runner round experts that only merge, for the host time of a layer with and without our operator."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from moe_finalize.plugins.report import Report

from . import plugins

HIDDEN, TOP_K = 8, 8  # so narrow that the engine's scale and add cost only their dispatch


def _made(kind: Any, **attributes: object) -> Any:
    """Without its constructor, which needs a whole engine."""
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


def _runner(name: str, fused_experts: Callable[..., Any]) -> Any:
    from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner, SharedExperts

    rows, shared = torch.zeros(1, TOP_K, HIDDEN), torch.zeros(1, HIDDEN)
    merge = plugins.through_plugin("vllm._custom_ops:moe_sum")
    experts = SimpleNamespace(moe_problem_size=lambda *given: (1, 1, 1, 1, 1), a2_scale=None)
    experts.apply = lambda output, **rest: merge(rows, output)
    impl = SimpleNamespace(fused_experts=experts, _allocate_buffers=lambda *given: (None, None, shared, False))
    kernel = SimpleNamespace(fused_experts=experts, output_is_reduced=lambda: False)
    method = SimpleNamespace(moe_kernel=kernel, topk_indices_dtype=None)
    vars(method).update(dict.fromkeys(("is_monolithic", "skip_forward_padding", "has_unpadded_output"), False))

    def forward_modular(x: torch.Tensor, **rest: object) -> Any:
        return fused_experts(impl, x.dtype, x, *[None] * 11, output_alias=torch.empty_like(x))

    config = SimpleNamespace(hidden_dim=HIDDEN, dp_size=1, pcp_size=1, tp_size=1, ep_size=1)
    config.is_sequence_parallel = config.skip_final_all_reduce = False
    config.moe_parallel_config = SimpleNamespace(enable_eplb=False, use_fi_nvl_two_sided_kernels=False)
    unused = dict.fromkeys(("gate", "routed_input_transform", "routed_output_transform"))
    runner = _made(MoERunner, layer_name=name, moe_config=config, routed_scaling_factor=2.5, **unused)
    runner.routed_scale_mode, runner._forward_entry = RoutedScaleMode.OUTPUT, torch.ops.vllm.moe_forward_shared
    runner.router = SimpleNamespace(select_experts=lambda **given: (None, None))
    runner.routed_experts = _made(
        torch.nn.Module, quant_method=method, forward_modular=forward_modular, _ensure_moe_quant_config_init=bool
    )
    runner._shared_experts = SharedExperts(lambda x: shared, config, False, lambda: False)
    return runner


@contextmanager
def layers() -> Iterator[dict[str, Callable[[], object]]]:
    """A layer with a routed scale and a shared expert, through vLLM's `forward` and through ours. Both run our sum."""
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    from vllm.forward_context import override_forward_context
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    from moe_finalize.plugins import vllm_layer

    stock_forward, stock = MoERunner.forward, _runner("stock", FusedMoEKernelModularImpl._fused_experts)
    stock._shared_experts.maybe_forward_async = stock._shared_experts.maybe_forward_async  # before it is wrapped
    vllm_layer.install(Report("bench", ""))
    ours, x = _runner("ours", FusedMoEKernelModularImpl._fused_experts), torch.zeros(1, HIDDEN)
    context = SimpleNamespace(no_compile_layers={"stock": stock, "ours": ours}, dp_metadata=None, all_moe_layers=None)
    with override_forward_context(context), patch.object(vllm_layer, "_obstacle", return_value=None):
        yield {"vLLM's runner": partial(stock_forward, stock, x, x), "ours": partial(ours.forward, x, x)}
