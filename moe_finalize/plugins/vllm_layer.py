"""vLLM's MoE layer, with the merge, the routed scale and the shared expert in one launch.

A graph holds one operator, which always returns `scale * routed + shared`. Inside it, the layer offers its shared
output and its scale to the merge, where that is launched anyway, so nothing is held back. If the merge does not take
them, one more launch adds them. The operator of vllm_norm.py offers the next norm in the same way. Only vLLM's import
of its runner imports this file.
"""

import hashlib
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from vllm import envs
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.utils.torch_utils import direct_register_custom_op

from ..core.version import __version__
from .merges import WIDEST_NORMED_ROW, NextNorm, Tail, add_tail
from .patching import Function, replace
from .report import NORM, TAIL, Report, first_feature
from .takeover import thread
from .tested import why_untested
from .vllm_trtllm import GemmHook, stops_before_merge

_AUTOTUNE_CACHE_HASH = "vllm.model_executor.warmup.flashinfer_autotune_cache:flashinfer_autotune_cache_hash"
_report: Report


class Layer:
    """What is fixed for one runner while it has one kernel, and the offer of its running call."""

    def __init__(self, runner: Any, kernel: Any, is_compiled: bool) -> None:
        self.kernel, self.shared_experts, self.is_compiled = kernel, runner.shared_experts, is_compiled
        self.scale = float(runner.routed_scaling_factor)
        self._saves = (self.shared_experts is not None) + (self.scale != 1)
        self.has_scale_or_shared = has_tail = self._saves > 0
        if is_compiled:  # Inductor makes the tail one launch, and joins that to the next norm if no all-reduce follows
            config = runner.moe_config
            is_reduced = config.tp_size > 1 or config.ep_size > 1
            self._saves = int(is_reduced)
            has_tail |= not is_reduced and config.hidden_dim <= WIDEST_NORMED_ROW  # our pass may give it the norm
        obstacle = _obstacle(runner, kernel) if has_tail else None
        if obstacle:
            _report.left(TAIL if self.has_scale_or_shared else NORM, obstacle)
        self.is_fused = has_tail and not obstacle
        self.forward_impl = runner._forward_impl
        if self.is_fused and stops_before_merge(kernel):
            self.forward_impl = GemmHook(runner, self, self.shared_experts is not None, _report).forward
        self.destination: Tensor | None = None
        self.norm: NextNorm | None = None
        self.is_taken = self.is_on_second_stream = False

    @property
    def saves(self) -> int:
        """With the norm, Inductor would make the whole tail one launch."""
        return self._saves if self.norm is None else 1

    def run(
        self, hidden_states: Tensor, router_logits: Tensor, input_ids: Tensor | None, norm: NextNorm | None
    ) -> tuple[Tensor | None, Tensor]:
        """The shared and the routed output. If the offer `is_taken`, the second is the finished sum."""
        shared_input = None if self.shared_experts is None else hidden_states
        self.is_taken, self.norm = False, norm
        try:
            thread.offer = self if self.is_fused else None
            result = self.forward_impl(hidden_states, router_logits, shared_input, input_ids)
        finally:
            thread.offer = self.destination = self.norm = None
        return (None, result) if self.shared_experts is None else result

    def tail(self) -> Tail:
        """Nothing is consumed, so a merge may ask again, as it does under an autotuner."""
        if self.shared_experts is None:
            return None, self.scale, self.norm
        if self.is_on_second_stream:
            self.shared_experts.wait()
        return self.shared_experts._output[0], self.scale, self.norm  # not `output`, which clears it


def _obstacle(runner: Any, kernel: Any) -> str | None:
    """Only what the config fixes, since it is compiled into a graph. It is the same on every rank."""
    if kernel is None:
        return f"{type(runner._quant_method).__name__} has no modular kernel"
    if reason := _first_untested(runner, runner.shared_experts, runner.routed_experts, runner._quant_method, kernel):
        return reason
    experts, config = kernel.fused_experts, runner.moe_config
    if reason := _first_untested(kernel.impl, kernel.prepare_finalize, experts):
        return reason
    guards_fp16 = runner.routed_scale_mode.name == "OUTPUT_FP16_GUARD" and config.in_dtype == torch.float16
    features = {
        "latent experts": runner.routed_input_transform is not None or runner.routed_output_transform is not None,
        "padded rows": config.hidden_dim != config.hidden_dim_unpadded,
        "tokens from other ranks": runner.do_naive_dispatch_combine or config.pcp_size > 1,
        "two batches in flight": runner.enable_dbo,
        "LoRA": config.is_lora_enabled,
        "a merge of its own": config.use_deferred_moe_finalize or experts.post_gemm2_hook is not None,
        "a guard against overflow in fp16": guards_fp16 and runner.routed_scaling_factor != 1,
    }
    return first_feature("the layer", features)


def _first_untested(*parts: object) -> str | None:
    return next(filter(None, (why_untested(type(part)) for part in parts if part is not None)), None)


def _layer_of(runner: Any, is_compiled: bool = True) -> Layer:
    """Loading weights again, or adding LoRA, gives a runner a new kernel."""
    kernel = runner.routed_experts.quant_method.moe_kernel
    layer: Layer | None = runner.__dict__.get("_moe_finalize_layer")
    if layer is None or layer.kernel is not kernel:
        layer = runner.__dict__["_moe_finalize_layer"] = Layer(runner, kernel, is_compiled)
    return layer


def compiled_layer_of(runner: Any) -> Layer:
    """An eager call may have come first, and then the layer was judged as one that never gets a norm."""
    if not (layer := _layer_of(runner)).is_compiled:
        layer = runner.__dict__["_moe_finalize_layer"] = Layer(runner, layer.kernel, is_compiled=True)
    return layer


@torch.compiler.assume_constant_result
def _is_fused_in_graph(layer_name: str) -> bool:
    return compiled_layer_of(moe_runner.get_layer_from_name(layer_name)).is_fused


def run_layer(
    hidden_states: Tensor, router_logits: Tensor, input_ids: Tensor | None, layer_name: moe_runner._layer_name_type
) -> Tensor:
    runner = moe_runner.get_layer_from_name(moe_runner._resolve_layer_name(layer_name))
    layer = _layer_of(runner)
    if not layer.has_scale_or_shared:  # it is in the graph for the sake of a norm, which our pass has left alone
        routed: Tensor = runner._forward_impl(hidden_states, router_logits, None, input_ids)
        return routed
    shared, routed = layer.run(hidden_states, router_logits, input_ids, None)
    return routed if layer.is_taken else add_tail(routed, shared, layer.scale)


def _forward(original: Function) -> Function:
    @wraps(original)
    def forward(
        self: Any,
        hidden_states: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
        shared_experts_input: Tensor | None = None,
    ) -> Any:
        if is_dynamo_compiling():
            is_fused = _is_fused_in_graph(self.layer_name)
        else:
            is_fused = _layer_of(self, is_compiled=False).is_fused
        if not is_fused or shared_experts_input is not None or hidden_states.shape[-1] != self.moe_config.hidden_dim:
            return original(self, hidden_states, router_logits, input_ids, shared_experts_input)
        result = torch.ops.vllm.moe_finalize_layer(hidden_states, router_logits, input_ids, self._encode_layer_name())
        return self._maybe_add_zero_expert_output(self._maybe_reduce_final_output(result, None, False))

    return forward


def _noting_the_destination(original: Function) -> Function:
    @wraps(original)
    def _fused_experts(*args: Any, output_alias: Tensor | None = None, **kwargs: Any) -> Any:
        if isinstance(layer := thread.offer, Layer):
            layer.destination = output_alias  # the tensor that the layer returns, and not a workspace or a chunk
        return original(*args, output_alias=output_alias, **kwargs)

    return _fused_experts


def _noting_the_stream(original: Function) -> Function:
    @wraps(original)
    def maybe_forward_async(self: Any, shared_experts_input: Tensor) -> Any:
        is_on_second_stream = original(self, shared_experts_input)
        if isinstance(layer := thread.offer, Layer):
            layer.is_on_second_stream = is_on_second_stream
        return is_on_second_stream

    return maybe_forward_async


@cache
def revision() -> str:
    """Of the code that shapes a graph, for vLLM's caches. A checkout changes that code and keeps its version."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("vllm_*.py")))
    return f"{__version__}-{hashlib.sha256(sources).hexdigest()[:12]}"


def _with_a_suffix(original: Function) -> Function:
    @wraps(original)
    def cache_hash(*args: Any, **kwargs: Any) -> str:
        return f"{original(*args, **kwargs)}-moe-finalize-{revision()}"

    return cache_hash


def install(report: Report) -> None:
    global _report
    _report = report
    direct_register_custom_op(
        "moe_finalize_layer",
        run_layer,
        fake_impl=lambda hidden_states, *rest: hidden_states.new_empty(hidden_states.shape),
        tags=(torch.Tag.needs_exact_strides,),
    )
    moe_runner.MoERunner.forward = _forward(moe_runner.MoERunner.forward)
    FusedMoEKernelModularImpl._fused_experts = _noting_the_destination(FusedMoEKernelModularImpl._fused_experts)
    SharedExperts.maybe_forward_async = _noting_the_stream(SharedExperts.maybe_forward_async)
    # vLLM looks for a compiled graph before it traces anything. Each entry of this table is part of that key.
    envs.environment_variables["MOE_FINALIZE_GRAPH"] = revision
    # FlashInfer tunes GEMMs that stop before their merge under other keys, and vLLM tunes nothing if it finds a file.
    # If the function is gone, the digests keep us out of those experts.
    replace(_AUTOTUNE_CACHE_HASH, _with_a_suffix, on_missing=lambda: None)
