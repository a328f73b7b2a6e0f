"""SGLang's callers of the functions that we replace, each in a run of its own. Each returns what was launched."""

import argparse
import logging
import pkgutil
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from sglang.kernels.ops.lora.moe import finalize as lora_kernels
from sglang.kernels.ops.moe import ep_moe_kernels
from sglang.srt.layers.moe.token_dispatcher import StandardDispatchOutput, ascend_ops
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from bench.peers.interpreted import interpreted
from moe_finalize.plugins.sglang import PLUGIN
from moe_finalize.plugins.takeover import engine_only

from .. import oracle
from . import npu_stand_ins
from .sglang_stand_ins import fused_moe
from .watching import SECOND_GEMM, counted, mark_kernel, marked

MARLIN = "sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe"
K, H, E = 3, 32, 4


def load():
    logging.basicConfig(level=logging.INFO)
    load_plugins()
    torch.manual_seed(0)


def warm(call):
    """The result and the launches of a second call. The first may compare."""
    call()
    return counted(call)


def stock_and_ours(call):
    """Both results, and both lists of launches."""
    with engine_only():
        stock = counted(call)
    return zip(stock, warm(call), strict=True)


def combine(top_k, scale):
    load()
    rows, launches = torch.randn(33, top_k, H).bfloat16(), {}
    wanted = oracle.expected(x=rows, routed_scale=scale)
    for tokens in (32, 33):
        out = torch.empty(tokens, H, dtype=torch.bfloat16)
        _, launches[tokens] = stock_and_ours(partial(fused_moe.moe_combine_topk, rows[:tokens], out, scale))
        oracle.assert_same(out, wanted[:tokens])
    return launches


def on_cuda(module, rows):
    """A module of Marlin's as CUDA imports it. Its second GEMM gives `rows`."""

    def gemm(inputs, out, *rest, size_m, size_n, **more):
        return rows.flatten(0, 1)[:size_m] if size_n == H else out

    with patch("sglang.srt.utils.is_cuda", lambda: True):
        marlin = import_module(module)
    marlin.moe_wna16_marlin_gemm = marked(SECOND_GEMM, gemm)
    marlin.silu_and_mul = marlin.get_scalar_type = marlin.marlin_make_workspace = MagicMock()
    return marlin


def after_the_gemms(launches):
    return launches[len(launches) - launches[::-1].index("second GEMM") :]


def routing(tokens):
    return torch.ones(tokens, K), torch.zeros(tokens, K, dtype=torch.int32)


def packed_weights():
    """In Marlin's 4-bit layout, for experts whose inner width is 64."""
    return torch.empty(E, H // 16, 256, dtype=torch.int32), torch.empty(E, 4, 2 * H, dtype=torch.int32)


def marlin(scale):
    load()
    rows = torch.randn(40, K, H).half()
    experts, scales, launches = on_cuda(MARLIN, rows).fused_marlin_moe.__wrapped__, torch.ones(1).half(), {}
    for tokens in (2, 40):
        hidden = torch.empty(tokens, H).half()
        given = (hidden, *packed_weights(), scales, scales, hidden, *routing(tokens))
        call = partial(experts, *given, workspace=scales, num_bits=4, routed_scaling_factor=scale)
        with patch("sglang.srt.layers.moe.fused_moe_triton.moe_align_block_size", return_value=(None,) * 3):
            (_, result), both = stock_and_ours(call)
        oracle.assert_same(result, oracle.expected(x=rows[:tokens], routed_scale=scale))
        launches[tokens] = list(map(after_the_gemms, both))
    return launches


def marlin_off_cuda():
    load()
    return hasattr(import_module(MARLIN), "moe_sum_reduce")


@interpreted()
def lora_finalize():
    load()
    mark_kernel(lora_kernels._small_finalize_kernel, "small finalize")
    mark_kernel(ep_moe_kernels.post_reorder_deepgemm_triton_kernel, "post_reorder")
    finalize = import_module("sglang.srt.lora.moe.base_gemm_provider.base").MoeBaseProvider.finalize
    launches = {}
    for tokens in (64, 65):
        (weights, ids), index = routing(tokens), torch.arange(tokens * K, dtype=torch.int32)
        rows, out = torch.randn(tokens * K, H), torch.empty(tokens, H)
        _, launches[tokens] = counted(finalize, None, SimpleNamespace(pair_to_row=index), rows, ids, weights, 2.5, out)
    # Outside the provider, the same call is ours.
    alone = partial(ep_moe_kernels.post_reorder_deepgemm, rows, out, index, ids, weights, K, tokens, H, 2.5)
    _, launches["alone"] = warm(alone)
    return launches


def marlin_lora():
    load()
    runner, launches = on_cuda("sglang.srt.lora.marlin_lora_temp.moe_runner", torch.randn(513, K, H)), {}
    runner.moe_align_block_size = MagicMock(return_value=(None,) * 3)
    first, second = packed_weights()
    weights = MagicMock(w13_qweight=first, w2_qweight=second)
    config = SimpleNamespace(activation="silu", routed_scaling_factor=None, num_experts=E, num_local_experts=E)
    lora = SimpleNamespace(lora_use_virtual_experts=True, max_lora_rank=8, has_active_lora=False)
    for tokens in (512, 513):
        chosen = SimpleNamespace(**dict(zip(("topk_weights", "topk_ids"), routing(tokens), strict=True)))
        batch = StandardDispatchOutput(torch.empty(tokens, H), None, chosen)
        _, all_launches = counted(runner.fused_experts_experimental_sgl_marlin_lora, batch, weights, config, lora)
        launches[tokens] = after_the_gemms(all_launches)
    return launches


def callers_left_alone():
    load()
    return [pkgutil.resolve_name(target).__code__.co_filename for target in PLUGIN._leaves_alone]


def without_dispatcher(runner):
    rank = npu_stand_ins.Rank()
    weights = rank.weights.bfloat16()
    routed = {"expanded_row_idx": rank.index, "topk_weights": weights, "topk_ids": rank.ids, "tp_all_gather": False}

    def call():
        gemm = SimpleNamespace(hidden_states=rank.rows)
        return runner.post_permute_ascend_to_standard(gemm, None, None, {"ascend_routing": routed}).hidden_states

    return call, partial(rank.check, weights=weights)


def all_gather(runner):
    rank = npu_stand_ins.Rank(skips_zeros=True)
    state = ascend_ops._AllGatherState(None, None, None, rank.weights, rank.index)
    return partial(before_the_combine, runner, rank.rows, state), partial(rank.check, weights=rank.weights)


def all_to_all(runner):
    """One merge puts this rank's rows back in the order in which they came, and another sums those that return."""
    rank = npu_stand_ins.Rank(has_remote=False)
    place = torch.randperm(len(rank.rows))
    by_expert, shape = rank.rows[place.argsort()], (npu_stand_ins.N, npu_stand_ins.H)
    state = ascend_ops._AllToAllVState(None, None, None, rank.weights, rank.ids, rank.index, shape, place.int())
    one_rank = SimpleNamespace(_alltoall_single=lambda rows, *rest: rows)

    def call():
        rows = before_the_combine(runner, by_expert, state)
        return ascend_ops.AscendOpsDispatcher._combine_alltoallv(one_rank, rows, state)

    return call, partial(rank.check, weights=rank.weights)


def before_the_combine(runner, rows, state):
    gemm, config = SimpleNamespace(hidden_states=rows), SimpleNamespace(num_local_experts=E)
    running = {"ascend_ops_forward_state": state}
    return runner.post_permute_ascend_to_ascend_ops(gemm, None, config, running).hidden_states


def on_an_npu():
    npu_stand_ins.install("A2")
    load()
    runner, launches = import_module("sglang.srt.layers.moe.moe_runner.ascend"), {}
    for site in (without_dispatcher, all_gather, all_to_all):
        call, check = site(runner)
        results, launches[site.__name__] = stock_and_ours(call)
        for result in results:
            check(result)
    PLUGIN.report.sum_up()
    return launches


def settings_after(flags, is_npu):
    """Ends a warm-up in which no merge was called."""
    if is_npu:
        npu_stand_ins.install("A2")
    load()
    PLUGIN.report.sum_up()
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    parsed = parser.parse_args(["--model-path", "any", *flags])
    return parsed.moe_runner_backend, parsed.moe_a2a_backend
