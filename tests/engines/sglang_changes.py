"""Faults put into SGLang or into the plugin before a run."""

from functools import wraps

from moe_finalize.plugins import sglang
from moe_finalize.plugins.takeover import Takeover

from .sglang_stand_ins import fused_moe


def leave_out_the_scale():
    sglang._scaled = lambda factor: {}
    Takeover.compare = lambda *arguments: None  # it would find the fault first


def halve_in_the_combine():
    """The combine keeps its signature and takes half. Its caller's GEMM doubles, so the engine is still right."""
    whole, gemm = fused_moe.moe_combine_topk, fused_moe.invoke_fused_moe_kernel

    @wraps(whole)
    def moe_combine_topk(intermediate_cache3, *rest, **more):
        return whole(intermediate_cache3 / 2, *rest, **more)

    def doubling_gemm(rows, weights, bias, out, *rest, **more):
        gemm(rows * 2 if out.ndim == 3 else rows, weights, bias, out, *rest, **more)

    fused_moe.moe_combine_topk, fused_moe.invoke_fused_moe_kernel = moe_combine_topk, doubling_gemm
