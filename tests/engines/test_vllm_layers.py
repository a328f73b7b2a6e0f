"""Single layers of vLLM, on the experts that its oracle chooses for a GPU. docs/engines.md sums these counts up."""

import pytest
import torch

from .runs import Run

pytestmark = pytest.mark.engines
TRTLLM, BOTH = "trtllm-gen's finalize", "the routed scale and the shared expert"
ADVICE = "If the experts merge inside their own kernels, try --moe-backend triton, or marlin for 4-bit weights."
V2, V3 = "DeepSeek-V2", "DeepSeek-V3"
FLASHINFER, TRITON, MONOLITHIC = ("H100", "bf16", V3), ("H100", "block fp8", V3), ("B200", "bf16", V3)


def fused(merge):
    return f"moe-finalize is running {merge} with {BOTH}. A layer saves up to 2 launches."


def stock_of(run):
    return Run(run.folder / "stock", run.model)


def assert_within_rounding(ours, stock):
    rounding = 2 * torch.finfo(stock.dtype).eps * float(stock.abs().max())
    torch.testing.assert_close(ours, stock, rtol=0, atol=rounding)


def with_a_norm(run):
    """The part of a run that `then_a_norm` adds. It must give the stock norm and the stock residual."""
    folder = run.folder / "normed"
    for ours, stock in zip(torch.load(folder / "outputs.pt"), torch.load(folder / "stock.pt"), strict=True):
        for pair in zip(ours, stock, strict=True):
            assert_within_rounding(*pair)
    return Run(folder, run.model)


@pytest.fixture
def run_layer(run_vllm):
    """Each run must give the stock outputs. The engine rounds three times, and we do once."""

    def run(chip, weights, family, *changes, **settings):
        run = run_vllm("plain", layer=[chip, weights, family, changes], **settings)
        for ours, stock in zip(*(torch.load(side.folder / "outputs.pt") for side in (run, stock_of(run))), strict=True):
            assert_within_rounding(ours, stock)
        return run

    return run


def calls_with_a_shared_expert(run):
    return [call for call in run.calls if "x1" in call["tensors"]]


# The method and the experts that vLLM chooses for each layer, and their merge.
DEFAULTS = {
    FLASHINFER: ("UnquantizedFusedMoEMethod", "FlashInferCuteDSLSm90Experts", "moe_unpermute"),
    TRITON: ("Fp8MoEMethod", "TritonExperts", "moe_sum"),
    ("H100", "channel fp8", V3): ("CompressedTensorsW8A8Fp8MoEMethod", "TritonExperts", "moe_sum"),
    ("H100", "int4", V3): ("CompressedTensorsWNA16MoEMethod", "HummingIndexedExperts", "moe_fused_mul_sum"),
    ("B200", "int4", V3): ("CompressedTensorsWNA16MoEMethod", "MarlinExperts", "moe_sum"),
    MONOLITHIC: ("UnquantizedFusedMoEMethod", "TrtLlmBf16ExpertsMonolithic", TRTLLM),
    ("B200", "NVFP4", V3): ("ModelOptNvFp4FusedMoE", "TrtLlmNvFp4ExpertsMonolithic", TRTLLM),
    ("B200", "NVFP4", V2): ("ModelOptNvFp4FusedMoE", "TrtLlmNvFp4ExpertsModular", TRTLLM),
    ("B200", "packed NVFP4", V3): ("CompressedTensorsW4A4Nvfp4MoEMethod", "TrtLlmNvFp4ExpertsMonolithic", TRTLLM),
    ("B200", "packed NVFP4", V2): ("CompressedTensorsW4A4Nvfp4MoEMethod", "TrtLlmNvFp4ExpertsModular", TRTLLM),
    ("B200", "MXFP4", V2): ("Mxfp4MoEMethod", "TrtLlmMxfp4Mxfp8ExpertsModular", TRTLLM),
}


@pytest.mark.parametrize("layer", DEFAULTS, ids=" ".join)
def test_the_default_experts_make_one_launch_for_three(layer, run_layer, replay_compiled):
    run, (*classes, merge) = run_layer(*layer, then_a_norm=True), DEFAULTS[layer]
    assert run.returned == classes
    assert stock_of(run).tails == {(merge, "mul_", "add")}
    assert run.tails == with_a_norm(run).tails == {("ours",)}
    assert run.our_lines == [fused(merge)]
    assert {bool(call["options"]["dependent_launch"]) for call in run.calls} == {merge in ("moe_unpermute", TRTLLM)}
    replay_compiled(run.calls)


@pytest.mark.parametrize(
    ("layer", "merge"), [(("H100", "bf16", "Qwen3.5"), "moe_unpermute"), (("B200", "NVFP4", "GLM-5"), TRTLLM)]
)
def test_a_shared_expert_alone_with_slots_dropped(layer, merge, run_layer, replay_compiled):
    run = run_layer(*layer, "hold_half_of_the_experts")
    assert stock_of(run).tails == {(merge, "add")}
    assert run.tails == {("ours",)}
    assert run.our_lines == [f"moe-finalize is running {merge} with the shared expert. A layer saves up to 1 launch."]
    replay_compiled(run.calls)


def test_flashinfers_merge_is_ours_without_a_tail_too(run_layer):
    run = run_layer("H100", "bf16", "Qwen3", then_a_norm=True)
    assert with_a_norm(run).tails == {("ours",)}
    assert (stock_of(run).tails, run.tails) == ({("moe_unpermute",)}, {("ours",)})


def test_the_autotuners_scratch_outputs_get_no_tail_and_no_wait(run_layer):
    run = run_layer(*FLASHINFER, "tune_in_each_call", "share_on_a_second_stream_up_to_4_tokens", batches=[3])
    assert {tail for tail in run.tails if "wait" in tail} == {("wait", "ours", "wait")}
    assert {tail[0] for tail in run.tails} == {"wait", "ours"}
    assert sum(len(call["result"]) == 3 for call in calls_with_a_shared_expert(run)) == 2  # with the warm-up
    assert run.our_lines == [fused("moe_unpermute")]


@pytest.mark.parametrize(("plugin", "files"), [("0", 1), ("1", 2)])
def test_flashinfers_tuning_is_kept_apart_from_the_stock_engines(plugin, files, run_vllm):
    assert len(set(run_vllm(f"{__package__}.vllm_layers:autotune_files", plugin).returned)) == files


@pytest.mark.parametrize("layer", [TRITON, MONOLITHIC], ids=" ".join)
def test_the_merge_waits_for_the_second_stream_only_if_that_was_used(layer, run_layer):
    """The second wait is the engine's own."""
    run = run_layer(*layer, "share_on_a_second_stream_up_to_4_tokens", batches=[1, 5, 2], then_a_norm=True)
    assert run.tails == with_a_norm(run).tails == {("wait", "ours", "wait"), ("ours",)}


@pytest.mark.parametrize("weights", ["NVFP4", "MXFP4"])
def test_each_chunk_gets_its_own_shared_rows(weights, run_layer, replay_compiled):
    run = run_layer(
        "B200", weights, V2, "cut_into_chunks_of_4", "depend_up_to_2_tokens", batches=[10], then_a_norm=True
    )
    assert run.tails == with_a_norm(run).tails == {("ours",)}
    launches = {(len(call["result"]), call["options"]["dependent_launch"]) for call in calls_with_a_shared_expert(run)}
    assert launches == {(4, False), (2, True)}
    replay_compiled(run.calls)


@pytest.mark.parametrize(("layer", "merge"), [(TRITON, "ours"), (MONOLITHIC, TRTLLM)])
def test_outside_our_operator_the_merge_has_no_tail_and_no_hook(layer, merge, run_layer):
    assert run_layer(*layer, "also_call_the_inner_method").tails == {("ours",), (merge, "stack")}


def test_the_tail_is_added_when_a_later_merge_does_not_take_it(run_layer):
    run = run_layer(*FLASHINFER, "leave_the_merge_of_5_tokens_to_the_engine")
    assert run.tails == {("ours",), ("moe_unpermute", "add")}


def test_one_more_launch_finishes_the_row_after_the_engines_merge(run_layer):
    run = run_layer(*MONOLITHIC, "double_the_weights_until_the_finalize", then_a_norm=True)
    assert with_a_norm(run).tails == {(TRTLLM, "ours")}


@pytest.mark.parametrize(("layer", "merge"), [(TRITON, "moe_sum"), (MONOLITHIC, TRTLLM)])
def test_a_norm_that_means_something_else_is_the_engines(layer, merge, run_layer):
    run = run_layer(*layer, "negate_the_norm", then_a_norm=True)
    ((first, *rest),) = with_a_norm(run).tails
    assert first == merge
    assert "ours" not in rest
    assert run.our_lines[-1].startswith("moe-finalize leaves fused_add_rms_norm alone: our result is off the engine's")


def test_a_layer_with_a_new_kernel_is_judged_again(run_layer):
    assert run_layer(*MONOLITHIC, "add_lora_for_5_tokens").tails == {("ours",), (TRTLLM, "mul_", "add")}


def test_a_rank_with_one_expert_passes_the_comparison(run_layer):
    assert run_layer("B200", "NVFP4", "GLM-4.5", "hold_one_expert").our_lines == [fused(TRTLLM)]


@pytest.mark.parametrize(("weights", "experts"), [("bf16", "triton"), ("NVFP4", "marlin")])
def test_trtllm_keeps_a_merge_with_no_tail_and_the_advice_works(weights, experts, run_layer):
    run = run_layer("B200", weights, "Qwen3", then_a_norm=True)
    assert (run.tails, with_a_norm(run).tails) == ({(TRTLLM,)}, {("ours",)})
    assert run.our_lines == [f"moe-finalize runs nothing: the model calls no merge that it can replace. {ADVICE}"]
    assert run_layer("B200", weights, "Qwen3", experts=experts).tails == {("ours",)}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("double_the_weights_until_the_finalize", "our result is off the engine's by"),
        ("capture_the_first_call", "their form was first met during graph capture"),
    ],
)
def test_trtllm_keeps_its_merge_for_good(change, reason, run_layer):
    run = run_layer(*MONOLITHIC, change)
    assert run.tails == {(TRTLLM, "add")}
    assert run.our_lines[-1].startswith(f"moe-finalize runs nothing: it leaves {TRTLLM}, since {reason}")


@pytest.mark.parametrize(
    ("layer", "settings", "reason"),
    [
        (("B200", "block fp8", V3), {}, "it has not been tested with TrtLlmFp8ExpertsMonolithic"),
        (("B200", "MXFP4", V3), {}, "it has not been tested with TrtLlmMxfp4ExpertsMonolithic"),
        ((*MONOLITHIC, "subclass_the_runner"), {}, "it has not been tested with NegatingRunner"),
        ((*MONOLITHIC, "transform_the_input"), {}, "the layer has latent experts"),
        ((*MONOLITHIC, "transform_the_output"), {}, "the layer has latent experts"),
        (("B200", "NVFP4", "GLM-4.5"), {"hidden": 192}, "the layer has padded rows"),
        ((*MONOLITHIC, "gather_from_two_ranks"), {}, "the layer has tokens from other ranks"),
        ((*MONOLITHIC, "overlap_two_batches"), {}, "the layer has two batches in flight"),
        ((*MONOLITHIC, "enable_lora"), {}, "the layer has LoRA"),
        ((*MONOLITHIC, "ask_to_defer_the_merge"), {}, "the layer has a merge of its own"),
        ((*MONOLITHIC, "set_a_hook"), {}, "the layer has a merge of its own"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_layer_stays_the_engines(layer, settings, reason, run_layer):
    run = run_layer(*layer, **settings)
    assert run.tails == stock_of(run).tails
    assert run.our_lines[-1] == f"moe-finalize runs nothing: it leaves {BOTH}, since {reason}. {ADVICE}"


def test_the_guard_of_fp16_leaves_us_the_merge_alone(run_layer):
    run = run_layer(*FLASHINFER, dtype="float16")
    assert run.tails == {("ours", "mul_", "add")}
    assert run.our_lines[0].endswith("the layer has a guard against overflow in fp16")


def test_the_benchmark_of_the_host_times_three_launches_against_one(run_vllm):
    launches = run_vllm(f"{__package__}.vllm_layers:launches_in_the_benchmark", plugin="0").returned
    assert launches == {"vLLM's runner": ["ours", "mul_", "add"], "ours": ["ours"]}
