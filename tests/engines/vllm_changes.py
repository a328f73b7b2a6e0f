"""Faults put into vLLM or into the plugin before a run."""

import sys
from functools import wraps

from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.plugins import load_general_plugins


def _layer():
    load_general_plugins()
    return sys.modules["moe_finalize.plugins.vllm_layer"].Layer


def forget_that_the_merge_took_the_tail():
    """The add after the merge then counts the shared expert twice."""
    _layer().is_taken = property(lambda self: False, lambda self, value: None)


def leave_out_the_scale():
    tail = _layer().tail
    _layer().tail = lambda self: (tail(self)[0], 1.0)


def halve_in_the_sum():
    """`moe_sum` keeps its signature and takes half. Its caller's GEMM doubles, so the engine is still right."""
    whole, gemm = _custom_ops.moe_sum, triton_moe.invoke_fused_moe_triton_kernel

    @wraps(whole)
    def moe_sum(input, output, topk_ids=None, expert_map=None):
        whole(input / 2, output, topk_ids, expert_map)

    def doubling_gemm(rows, weights, out, *rest, **more):
        gemm(rows * 2 if len(rows) > len(out) else rows, weights, out, *rest, **more)

    _custom_ops.moe_sum, triton_moe.invoke_fused_moe_triton_kernel = moe_sum, doubling_gemm


def scale_after_the_sum():
    """The experts keep their signature and their result, but touch the output after the merge."""

    def finalize(self, expert_output, output, topk_ids=None, expert_map=None):
        self.moe_sum(expert_output * 2, output, topk_ids, expert_map)
        output /= 2

    triton_moe.TritonExperts._finalize_expert_output = finalize


def change_the_runner():
    forward = moe_runner.MoERunner.forward
    moe_runner.MoERunner.forward = lambda self, *args, **kwargs: forward(self, *args, **kwargs)
