"""The plugins in the engines' own wheels: through their loaders, and called from the modules that use each function."""

import logging
import os
import pkgutil
import sys
from contextlib import nullcontext
from importlib import import_module
from logging.handlers import BufferingHandler
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from moe_finalize import ExpertNorm, GateLogit, moe_sum
from moe_finalize.plugins import sglang, vllm
from moe_finalize.plugins.takeover import Takeover

from .. import oracle
from ..processes import ROOT, python
from . import runs

pytestmark = [pytest.mark.engines, pytest.mark.usefixtures("loaded")]
N, K, H, E = 7, 3, 24, 8
LOCAL = E // 2
GARBAGE = 2**31 - 5
# The other functions' modules need more than the engines' wheels, and have their tests beside this file.
ELSEWHERE = ("flashinfer", "vllm_ascend", "npu", "marlin")
TARGETS = [
    target for target in vllm.PLUGIN.takeovers | sglang.PLUGIN.takeovers if not any(map(target.count, ELSEWHERE))
]


def in_vllm(module):
    return import_module(f"vllm.model_executor.layers.fused_moe.{module}")


def runner_of_sglang(module):
    return import_module(f"sglang.srt.layers.moe.moe_runner.{module}")


def kernels_of_sglang(module):
    return import_module(f"sglang.kernels.ops.moe.{module}")


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """Loads the plugins with the switch off and then on. Some of their users are imported before, and some after."""
    import_module(".offline", __package__)
    seen = SimpleNamespace(log=BufferingHandler(1000))

    def load():
        for_vllm, for_sglang = import_module("vllm.plugins"), import_module("sglang.srt.plugins")
        for_vllm.plugins_loaded = for_sglang._plugins_loaded = False
        for_vllm.load_general_plugins()
        for_sglang.load_plugins()
        return [pkgutil.resolve_name(target) for target in TARGETS]

    caches = runs.caches_in(tmp_path_factory.mktemp("caches"))
    with mock.patch.dict(os.environ, caches), pytest.MonkeyPatch.context() as patch:  # SGLang's import sets variables
        for name in ("MOE_FINALIZE_PLUGIN", "VLLM_PLUGINS", "SGLANG_PLUGINS"):
            patch.delenv(name, raising=False)
        seen.originals = [pkgutil.resolve_name(target) for target in TARGETS]
        in_vllm("experts.cutlass_moe"), runner_of_sglang("flashinfer_trtllm")
        for plugin in (vllm.PLUGIN, sglang.PLUGIN):
            plugin.report.log.addHandler(seen.log)
            plugin.report.log.setLevel(logging.INFO)
        seen.off = load()
        patch.setenv("MOE_FINALIZE_PLUGIN", "1")
        seen.on, seen.again = load(), load()
        seen.at_load = [record.getMessage() for record in seen.log.buffer]
        patch.setattr(Takeover, "compare", lambda *arguments: None)  # here the originals have no device to run on
        yield seen


class Layer:
    """One rank's routing. Whatever belongs to a dropped slot is garbage: its row, its weight and its index."""

    def __init__(self, drops=True, dtype=torch.bfloat16):
        torch.manual_seed(0)
        self.ids = torch.rand(N, E).topk(K).indices
        self.map = torch.tensor([-1, 2, 0, -1, 3, -1, -1, 1], dtype=torch.int32)
        self.ids[2] = self.ids[5, 1] = -1  # a padding token, and a padding slot
        self.local_ids = self.map[self.ids].where(self.ids >= 0, -1) if drops else self.ids.clamp(0, LOCAL - 1).int()
        self.kept = self.local_ids >= 0
        self.by_token = torch.randn(N, K, H).where(self.kept[..., None], torch.nan).to(dtype)
        self.weights = torch.rand(N, K).where(self.kept, torch.nan)
        self.past_end = self.local_ids.where(self.kept, LOCAL)
        order = self.past_end.flatten().argsort(stable=True)
        self.rows, self.index = self.by_token.flatten(0, 1)[order], order.argsort().int().view(N, K)
        self.unwritten_index, self.marked_index = (self.index.where(self.kept, mark) for mark in (GARBAGE, -1))
        self.out = torch.full((N, H), torch.nan, dtype=dtype)

    def check(self, result, weighted=True, **more):
        scales = self.weights if weighted else None
        wanted = oracle.expected(x=self.by_token, scales=scales, expert_idx=self.local_ids, **more)
        assert wanted.isfinite().all()
        oracle.assert_same(result, wanted)

    def check_row_sums(self, result, **more):
        """A sum over H has no one right order, so the bits are those of our own call, which other tests bound."""
        wanted = moe_sum(self.by_token, self.weights, expert_idx=self.local_ids, **more)
        assert wanted.isfinite().all()
        oracle.assert_same(result, wanted)


def test_only_the_switch_changes_an_engine_and_only_once(loaded):
    assert loaded.off == loaded.originals
    assert [function.__wrapped__ for function in loaded.on] == loaded.originals
    assert loaded.again == loaded.on
    assert loaded.at_load == []


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_loading_a_plugin_imports_nothing_of_its_engine(engine):
    program = f"""if True:
        import os, sys
        os.environ["MOE_FINALIZE_PLUGIN"] = "1"
        from moe_finalize.plugins.{engine} import PLUGIN, register
        register()
        print(PLUGIN.install(), {{"vllm", "sglang", "flashinfer", "triton"}} & sys.modules.keys())
    """
    assert python("-c", program, cwd=ROOT) == "False set()\n"


def test_no_module_keeps_an_original(loaded):
    named = zip(TARGETS, loaded.originals, strict=True)
    originals = {id(original) for target, original in named if target.startswith(f"{original.__module__}:")}
    modules = [module for name, module in sys.modules.items() if name.startswith(("vllm.", "sglang."))]
    assert [(m.__name__, name) for m in modules for name, value in vars(m).items() if id(value) in originals] == []


@pytest.mark.parametrize("drops", [False, True])
def test_vllm_moe_sum(drops):
    layer, experts = Layer(drops), in_vllm("experts.triton_moe").TritonExperts
    with torch.inference_mode():
        experts.moe_sum(None, layer.by_token, layer.out, layer.ids, layer.map if drops else None)
    layer.check(layer.out, weighted=False)


@pytest.mark.parametrize("drops", [False, True])
def test_vllm_masked_moe_sum(drops):
    layer, function = Layer(drops), in_vllm("experts.gpt_oss_triton_kernels_moe").masked_moe_sum
    assert function(layer.by_token, layer.local_ids if drops else None, layer.out) is None
    layer.check(layer.out, weighted=False)


@pytest.mark.parametrize("has_map", [False, True])
def test_vllm_ep_gather(has_map):
    layer, reduce = Layer(), in_vllm("experts.deep_gemm_moe").deepgemm_unpermute_and_reduce
    ids, expert_map = (layer.ids, layer.map) if has_map else (layer.local_ids, None)
    padded = torch.zeros(N, H + 8, dtype=torch.bfloat16)
    reduce(layer.rows, ids, layer.weights, layer.unwritten_index, expert_map, padded[:, :H])
    layer.check(padded[:, :H])
    assert not padded[:, H:].any()


def test_vllm_ep_gather_without_an_index():
    layer = Layer()
    layer.by_token, layer.weights, layer.local_ids = layer.by_token[:, :1], layer.weights[:, :1], layer.local_ids[:, :1]
    in_vllm("experts.deep_gemm_moe").ep_gather(
        layer.by_token[:, 0], layer.local_ids, layer.weights, input_index=None, expert_map=None, output_tensor=layer.out
    )
    layer.check(layer.out)


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize(("user", "shape"), [("cutlass_moe", (N * K, H)), ("fused_humming_moe", (N, K, H))])
def test_vllm_moe_unpermute(user, shape, drops):
    layer = Layer(drops)
    offsets = torch.tensor([(layer.past_end < expert).sum() for expert in range(LOCAL + 1)])
    in_vllm(f"experts.{user}").moe_unpermute(
        out=layer.out,
        permuted_hidden_states=layer.rows.view(shape),
        topk_weights=layer.weights,
        inv_permuted_idx=layer.index.flatten(),
        expert_first_token_offset=offsets if drops else None,
    )
    layer.check(layer.out)


@pytest.mark.parametrize("weighted", [False, True])
def test_vllm_weight_and_reduce(weighted):
    layer, reduction = Layer(drops=False), in_vllm("topk_weight_and_reduce").TopKWeightAndReduceContiguous()
    rows, out = (layer.by_token, layer.out) if weighted else (layer.by_token.flatten(0, 1), None)
    result = reduction.apply(out, rows, layer.weights, layer.ids, apply_router_weight_on_input=not weighted)
    layer.check(result, weighted)
    assert out is None or result is out


@pytest.mark.parametrize("sorted_rows", [False, True])
@pytest.mark.parametrize("shape", [None, (H,), (LOCAL, H)])
def test_vllm_fused_post_expert_finalize(shape, sorted_rows):
    layer, function = Layer(), in_vllm("post_expert_norm").fused_post_expert_finalize
    weight, first = shape and torch.randn(shape).bfloat16(), shape == (H,)
    rows, index = (layer.rows, layer.unwritten_index) if sorted_rows else (layer.by_token, None)
    routing = {"topk_ids": layer.ids, "expert_map": layer.map, "permuted_idx": index, "round_routes": not first}
    assert function(rows, weight, layer.weights, 0.25, 1.0, first, layer.out, **routing) is layer.out
    layer.check_row_sums(layer.out, expert_norm=ExpertNorm(weight, 0.25, 1.0, first, not first))


def test_vllm_fused_post_expert_finalize_ignores_ids_that_nothing_needs():
    layer, function = Layer(drops=False), in_vllm("post_expert_norm").fused_post_expert_finalize
    function(layer.by_token, None, layer.weights, 0.25, 0.0, False, layer.out, topk_ids=torch.full((N, K), -1))
    layer.check_row_sums(layer.out, expert_norm=ExpertNorm(eps=0.25))


@pytest.mark.parametrize("has_map", [False, True])
def test_vllm_moe_fused_mul_sum_only_in_hummings_experts(has_map):
    layer, function = Layer(), in_vllm("experts.fused_humming_moe").moe_fused_mul_sum
    ids, expert_map = (layer.ids, layer.map) if has_map else (layer.local_ids, None)
    assert function(layer.by_token, layer.weights, layer.out, ids, expert_map) is layer.out
    layer.check(layer.out)
    assert function.__wrapped__ is in_vllm("moe_fused_mul_sum").moe_fused_mul_sum


@pytest.mark.parametrize(("has_shared", "padding"), [(False, 0), (True, 0), (True, 8)])
def test_sglang_moe_finalize_fuse_shared(has_shared, padding):
    layer, user = Layer(), runner_of_sglang("flashinfer_trtllm")
    rows = torch.nn.functional.pad(layer.rows, (0, padding, 0, 5), value=torch.nan)
    shared, layer.weights = torch.randn(N, H).bfloat16() if has_shared else None, layer.weights.bfloat16()
    deferred = user.FlashInferTrtllmDeferredFinalizeOutput(rows, layer.weights, layer.marked_index.flatten(), K)
    layer.check(user.finalize_flashinfer_trtllm_deferred_output(deferred, shared), x1=shared)


def test_sglang_moe_finalize_fuse_shared_into_padded_rows():
    layer, out = Layer(), torch.zeros(N, H + 8, dtype=torch.bfloat16)[:, :H]
    gemm = (layer.rows, layer.weights, layer.marked_index)
    assert runner_of_sglang("flashinfer_trtllm")._finalize_in_order(gemm, top_k=K, out=out) is out
    layer.check(out)


@pytest.fixture
def dispatcher(monkeypatch):
    """SGLang's runners wrap their result in a class whose module needs torchvision."""
    stand_in = SimpleNamespace(StandardCombineInput=SimpleNamespace)
    monkeypatch.setitem(sys.modules, "sglang.srt.layers.moe.token_dispatcher.standard", stand_in)


def running_state(layer, **more):
    output = {"hidden_states_shape": (N, H), "hidden_states_device": "cpu", "hidden_states_dtype": torch.bfloat16}
    return output | {"topk_ids": layer.local_ids, "topk_weights": layer.weights} | more


def test_sglang_ep_gather(dispatcher):
    layer = Layer()
    state = running_state(layer, contig_mode=True, output_index=layer.unwritten_index)
    gemm, config = SimpleNamespace(hidden_states=layer.rows.clone()), SimpleNamespace(routed_scaling_factor=None)
    layer.check(runner_of_sglang("deep_gemm_sm120").maybe_post_permute(gemm, config, state).hidden_states)
    gather = kernels_of_sglang("ep_moe_kernels").ep_gather
    for factor in (None, 2.5):
        gather(layer.rows, layer.local_ids, layer.weights, layer.unwritten_index, layer.out, factor)
        layer.check(layer.out, routed_scale=factor)


@pytest.mark.parametrize("shape", [(24, H), (4, 6, H), (2, 12, H)], ids=["flat", "by expert", "fewer experts than K"])
def test_sglang_post_reorder_deepgemm(shape, dispatcher, monkeypatch):
    layer, user = Layer(), runner_of_sglang("deep_gemm")
    monkeypatch.setattr(user, "use_symmetric_memory", lambda *args, **kwargs: nullcontext())
    monkeypatch.setattr(user, "get_parallel", lambda: SimpleNamespace(tp_group=None))
    monkeypatch.setattr(user, "is_allocation_symmetric", lambda: False)
    rows = torch.nn.functional.pad(layer.rows, (0, 0, 0, 24 - N * K), value=torch.nan).view(shape)
    state = running_state(layer, src2dst=layer.marked_index.flatten(), topk_ids=torch.full((N, K), -1))  # never read
    config = SimpleNamespace(no_combine=False, top_k=K, routed_scaling_factor=2.5)
    merged = user.post_permute_deep_gemm_to_standard(SimpleNamespace(hidden_states=rows), None, config, state)
    layer.check(merged.hidden_states, routed_scale=2.5)


def test_sglang_keeps_a_call_with_a_lora_delta():
    layer, reorder = Layer(), kernels_of_sglang("ep_moe_kernels").post_reorder_deepgemm
    with pytest.raises(ValueError, match="lora_delta must be contiguous"):  # the engine's own words
        reorder(layer.rows, layer.out, layer.index, layer.ids, layer.weights, K, N, H, 1.0, lora_delta=layer.rows)


@pytest.mark.parametrize("factor", [None, 2.5])
def test_sglang_moe_combine_topk(factor):
    layer, function = Layer(drops=False), runner_of_sglang("triton_utils.fused_moe").moe_combine_topk
    assert function(layer.by_token, layer.out, factor, no_combine=True).isnan().all()
    layer.check(function(layer.by_token, layer.out, factor), weighted=False, routed_scale=factor)


def test_sglang_moe_sum_reduce_triton():
    layer = Layer(drops=False)
    runner_of_sglang("triton_utils.fused_moe").moe_sum_reduce_triton(layer.by_token, layer.out, 2.5)
    layer.check(layer.out, weighted=False, routed_scale=2.5)


# The users of the rest need sgl_kernel or torchvision, so these call them where they are defined.
def test_sglang_post_reorder_for_cutlass_moe():
    layer, reorder = Layer(), kernels_of_sglang("ep_moe_kernels").post_reorder_for_cutlass_moe
    ids = layer.past_end.where(layer.ids >= 0, -1)
    reorder(layer.rows, layer.out, layer.unwritten_index.flatten(), ids, layer.weights, LOCAL, K, N, H, 2.5)
    layer.check(layer.out, routed_scale=2.5)


def test_sglang_post_reorder():
    layer = Layer(drops=False, dtype=torch.float16)
    layer.check(kernels_of_sglang("inkling_moe").post_reorder(layer.rows, layer.index.flatten(), layer.weights))


def test_sglang_norms_with_a_weight_for_each_expert():
    layer, module, weight = Layer(), kernels_of_sglang("ep_moe_kernels"), torch.randn(LOCAL, H).bfloat16()
    rest = (layer.past_end.where(layer.ids >= 0, -3), layer.weights, weight, 0.25)
    norm = ExpertNorm(weight, 0.25, round_rows=True)
    layer.check_row_sums(module.expert_rmsnorm_weighted_sum(layer.by_token, *rest), expert_norm=norm)
    indexed = module.expert_rmsnorm_weighted_sum_indexed(layer.rows, layer.unwritten_index, *rest)
    layer.check_row_sums(indexed, expert_norm=norm)


def test_sglang_fused_post_expert_norm_weighted_sum():
    layer, weight = Layer(), torch.randn(H).bfloat16()
    function = kernels_of_sglang("muse_spark_post_expert_finalize_triton").fused_post_expert_norm_weighted_sum
    given = (layer.by_token, layer.weights, weight)
    normed = function(*given, slot_expert_ids=layer.local_ids)
    layer.check_row_sums(normed, expert_norm=ExpertNorm(weight, 1e-8, weight_first=True))
    layer.check(function(*given, apply_norm=False, slot_expert_ids=layer.local_ids, out=layer.out))


@pytest.mark.parametrize("padding", [0, 8])
def test_sglang_moe_finalize_gate_add(padding):
    layer, function = Layer(), kernels_of_sglang("moe_finalize_gate_add").moe_finalize_gate_add
    (hidden, shared), weight, pad = torch.randn(2, N, H).bfloat16(), torch.randn(H).bfloat16(), torch.nn.functional.pad
    rows, index = pad(layer.rows, (0, padding), value=torch.nan), pad(layer.marked_index.flatten(), (0, padding))
    result = function(rows, index, pad(layer.weights, (0, 0, 0, padding)), hidden, weight, shared, K)
    layer.check_row_sums(result, x1=shared, x1_gate=GateLogit(hidden, weight))


def test_sglang_moe_topk_sum():
    layer, masked, module = Layer(drops=False), Layer(), kernels_of_sglang("moe_topk_sum")
    layer.check(module.moe_topk_sum(layer.by_token, layer.out, 2.5, threads=64), weighted=False, routed_scale=2.5)
    masked.check(module.moe_topk_sum_masked(masked.by_token, masked.local_ids, masked.out), weighted=False)


def test_the_engines_triton_kernels_give_the_same_sums():
    assert len(python("-m", "tests.engines.triton_originals", cwd=ROOT).splitlines()) == 14
