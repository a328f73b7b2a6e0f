"""Whole models in `vllm.LLM`, mostly on its Triton experts. docs/engines.md has these counts of launches."""

import json

import pytest

from moe_finalize.plugins import tested

from ..processes import ROOT, python

pytestmark = pytest.mark.engines
BOTH, ROUNDING = "scaled and shared", 2e-5  # of a log-probability, in fp32
FUSED = "moe-finalize is running moe_sum with the routed scale and the shared expert. A layer saves up to 2 launches."
ALONE = "moe-finalize is running moe_sum. That is one launch for the engine's one, so a layer saves none."


def check(run, tail, *lines):
    run.assert_stock_answers(ROUNDING)
    assert run.tails == {tail}
    assert run.our_lines == list(lines)


def test_the_stored_digests_are_those_of_the_installed_vllm():
    program = "import json, tests.engines.renew_digests as renew; print(json.dumps(renew.current_digests()))"
    current = json.loads(python("-c", program, cwd=ROOT).splitlines()[-1])
    for kind, digests in tested.stored().items():
        assert current[kind] == digests, kind


@pytest.mark.parametrize(
    ("model", "line"),
    [
        ("plain", ALONE),
        ("shared", "moe-finalize is running moe_sum with the shared expert. A layer saves up to 1 launch."),
        (BOTH, FUSED),
    ],
)
def test_one_launch_follows_the_second_gemm(model, line, run_vllm, replay_compiled):
    check(run := run_vllm(model), ("ours",), line)
    assert {len(call["result"]) for call in run.calls} >= {2, 45}
    replay_compiled(run.calls)


def test_the_stock_engine_makes_three(run_vllm):
    check(run_vllm(BOTH, plugin="0"), ("moe_sum", "mul_", "add"))


def test_two_ranks_by_expert(run_vllm, replay_compiled):
    """Its workers are spawned, so each must load the plugin by itself."""
    run = run_vllm(BOTH, workers="spawn", tensor_parallel_size=2, enable_expert_parallel=True)
    check(run, ("ours",), FUSED)
    assert all("expert_map" in call["tensors"] for call in run.calls)
    replay_compiled(run.calls)


def test_compiled_on_two_ranks_by_tensor_with_one_cache_for_on_and_off(run_vllm, replay_compiled):
    settings = {"compiled": True, "tensor_parallel_size": 2}
    check(run_vllm(BOTH, plugin="0", **settings), ("moe_sum", "Inductor"))
    line = FUSED.replace("2 launches", "1 launch")
    check(run_vllm(BOTH, **settings), ("ours",), line)
    check(again := run_vllm(BOTH, **settings), ("ours",), line)
    assert "Directly load AOT compilation" in again.log
    replay_compiled(again.calls)


def with_the_norm(merge):
    return f"moe-finalize is running {merge} the residual and the next norm. A layer saves up to 1 launch."


def test_compiled_on_one_rank_the_merge_takes_the_next_norm(run_vllm, replay_compiled):
    line = with_the_norm("moe_sum with the routed scale, the shared expert,")
    check(run := run_vllm(BOTH, compiled=True), ("ours",), line)
    replay_compiled([call for call in run.calls if len(call["result"]) == 2])


def test_so_does_the_default_merge_of_a_model_with_no_other_tail_also_from_the_cache(run_vllm):
    settings = {"compiled": True, "setup": ["vllm_chips:as_on_an_h100"], "experts": "auto"}
    check(run_vllm("plain", **settings), ("ours",), line := with_the_norm("moe_unpermute with"))
    check(again := run_vllm("plain", **settings), ("ours",), line)
    assert "Directly load AOT compilation" in again.log


@pytest.mark.parametrize(
    ("fault", "model"), [("forget_that_the_merge_took_the_tail", "shared"), ("leave_out_the_scale", BOTH)]
)
def test_these_tests_notice_a_wrong_tail(fault, model, run_vllm):
    with pytest.raises(AssertionError, match="not close"):
        run_vllm(model, setup=[f"vllm_changes:{fault}"]).assert_stock_answers(100 * ROUNDING)


def test_a_sum_that_means_something_else_is_left_alone_inside_a_compiled_graph(run_vllm):
    run = run_vllm(BOTH, compiled=True, setup=["vllm_changes:halve_in_the_sum"])
    run.assert_stock_answers(ROUNDING)
    assert run.tails == {("div", "moe_sum", "ours")}
    assert run.our_lines[0].startswith("moe-finalize leaves moe_sum alone: our result is off the engine's by")
    assert run.our_lines[1:] == [ALONE.replace("moe_sum", "fused_add_rms_norm")]


@pytest.mark.parametrize(
    ("change", "tail", "function"),
    [
        ("scale_after_the_sum", ("mul", "ours", "div_", "mul_", "add"), "TritonExperts._finalize_expert_output"),
        ("change_the_runner", ("ours", "mul_", "add"), "MoERunner.forward"),
    ],
)
def test_untested_code_gets_the_single_function(change, tail, function, run_vllm):
    run = run_vllm(BOTH, setup=[f"vllm_changes:{change}"])
    check(run, tail, run.our_lines[0], ALONE)
    assert run.our_lines[0].endswith(f"{function} is not the code that it was tested with")


@pytest.mark.parametrize(("chip", "merge"), [("an_h100", "moe_unpermute"), ("a_b200", "trtllm-gen's finalize")])
def test_the_default_experts_for_bf16(chip, merge, run_vllm, replay_compiled):
    run = run_vllm(BOTH, setup=[f"vllm_chips:as_on_{chip}"], experts="auto")
    check(run, ("ours",), FUSED.replace("moe_sum", merge))
    assert all(call["options"]["dependent_launch"] for call in run.calls)
    replay_compiled(run.calls)
