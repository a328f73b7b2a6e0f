"""What may be different about a single layer. Each function changes it before both the stock run and ours."""

import copy
import os
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
from flashinfer.autotuner import AutoTuner, autotune
from vllm import ir
from vllm.model_executor.layers.fused_moe.runner import moe_runner, shared_experts

from moe_finalize.backends import selection
from moe_finalize.plugins import takeover, vllm_trtllm

from . import flashinfer_stand_ins
from .watching import marked


def _experts(layer):
    return layer._quant_method.moe_kernel.fused_experts


def hold_half_of_the_experts(layer):
    """The slots of the others are dropped, as under expert parallelism."""
    _experts(layer).local_num_experts //= 2


def hold_one_expert(layer):
    """Six seeded tokens would all pass this one by."""
    _experts(layer).local_num_experts, _experts(layer).ep_rank = 1, 2


def cut_into_chunks_of_4(layer):
    experts = _experts(layer)
    experts._get_chunk_size = experts._max_supported_tokens = lambda *sizes: 4


def depend_up_to_2_tokens(layer):
    vllm_trtllm.MOST_DEPENDENT_TOKENS = 2


def also_call_the_inner_method(layer):
    """As some models do. It returns the shared and the routed output apart."""

    def forward(x, logits):
        return torch.stack([type(layer).forward(layer, x, logits), *layer._forward_impl(x, logits, x)])

    layer.forward = forward


def leave_the_merge_of_5_tokens_to_the_engine(layer):
    """As after a failed comparison elsewhere, that merge never looks at the layer's offer."""

    def forward(x, logits):
        with takeover.engine_only() if len(x) == 5 else nullcontext():
            return type(layer).forward(layer, x, logits)

    layer.forward = forward


class OutputReady:
    """The event of a second stream that is slow: the shared output is NaN until someone waits for it."""

    def __init__(self, outputs):
        self.outputs = outputs

    def record(self, stream):
        self.tensor, self.values = self.outputs[0], self.outputs[0].clone()
        self.tensor.fill_(torch.nan)

    def wait(self, stream):
        marked("launch wait", self.tensor.copy_)(self.values)


def share_on_a_second_stream_up_to_4_tokens(layer):
    os.environ["VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD"] = "4"
    shared_experts.current_platform = SimpleNamespace(is_cuda_alike=lambda: True)
    shared_experts.current_stream, torch.cuda.stream = Mock(), nullcontext
    shared = layer.shared_experts
    shared._stream, shared._input_ready_event = Mock(), [Mock()]
    shared._output_ready_event = [OutputReady(shared._output)]


def tune_in_each_call(layer):
    """FlashInfer's autotuner makes the scratch tensors. Its copies for a cold cache and its timing are left out."""

    def time_tactic(self, runner, inputs, tactic, *rest, **more):
        runner(inputs, tactic=tactic)
        with patch.object(selection, "is_capturing", return_value=True):
            runner(inputs, tactic=tactic)
        return 1.0

    def forward(x, logits):
        AutoTuner.get().clear_cache()
        with autotune():
            return type(layer).forward(layer, x, logits)

    flashinfer_stand_ins.sm90_fused_moe.CuteDslFusedMoESm90Runner.get_valid_tactics = lambda *given: [-1]
    AutoTuner._profile_single_kernel, layer.forward = time_tactic, forward
    AutoTuner._prepare_input_tensors_with_batches = lambda self, tensors, config: [tensors]
    torch.cuda.is_current_stream_capturing = lambda: False


def capture_the_first_call(layer):
    answers = iter([True])
    selection.is_capturing = lambda device: next(answers, False)


def double_the_weights_until_the_finalize(layer):
    """The engine is still right, but what trtllm-gen hands over when it stops means something else."""
    stopped, finalize = flashinfer_stand_ins.trtllm_stopped, flashinfer_stand_ins.trtllm_finalize

    def doubled(**given):
        rows, weights, index = stopped(**given)
        return [rows, weights * 2, index]

    flashinfer_stand_ins.trtllm_stopped = doubled
    flashinfer_stand_ins.trtllm_finalize = lambda rows, weights, *rest: finalize(rows, weights / 2, *rest)


def negate_the_norm(layer):
    """As another provider's kernel might differ, which no digest sees."""
    native = ir.ops.fused_add_rms_norm.impls["native"]
    original = native.impl_fn

    def negated(*arguments):
        normed, total = original(*arguments)
        return -normed, total

    native.impl_fn = negated


def transform_the_input(layer):
    layer.routed_input_transform = torch.nn.Tanh()


def transform_the_output(layer):
    layer.routed_output_transform = torch.nn.Tanh()


def subclass_the_runner(layer):
    class NegatingRunner(moe_runner.MoERunner):
        def apply_routed_output_transform(self, fused_output):
            return -fused_output

    layer.__class__ = NegatingRunner


def gather_from_two_ranks(layer):
    """Both ranks have the same tokens."""
    layer.moe_config.moe_parallel_config.pcp_size = 2
    group = SimpleNamespace(all_gather=lambda x, dim: torch.cat([x, x]))
    group.reduce_scatter = lambda x, dim: torch.add(*x.chunk(2))
    moe_runner.get_pcp_group = lambda: group


def overlap_two_batches(layer):
    layer.enable_dbo = True


def ask_to_defer_the_merge(layer):
    """The model would then take the rows itself, for some batches. Its other calls come to the layer."""
    type(layer.moe_config).use_deferred_moe_finalize = True
    layer.moe_config.limit_deferred_moe_finalize(0)


def enable_lora(layer):
    layer.moe_config.is_lora_enabled = True


def add_lora_for_5_tokens(layer):
    """Adding it to a layer that has already run gives that a new kernel."""
    method = layer.routed_experts.quant_method
    kernels = {False: method.moe_kernel, True: copy.copy(method.moe_kernel)}

    def forward(x, logits):
        layer.moe_config.is_lora_enabled, method.moe_kernel = len(x) == 5, kernels[len(x) == 5]
        return type(layer).forward(layer, x, logits)

    layer.forward = forward


def set_a_hook(layer):
    def merge_and_negate(unfinalized, output):
        rows, index = unfinalized.gemm2_permuted, unfinalized.expanded_idx_to_permuted_idx
        output.copy_(-flashinfer_stand_ins.weighted_sum(rows, index, unfinalized.expert_weights))

    _experts(layer).post_gemm2_hook = marked("launch hook", merge_and_negate)
