"""Whole models in `sglang.Engine`, on its Triton runner as on an H100. docs/engines.md has these counts of launches.

No run sets a log level, so each line that they find is one that a user sees.
"""

import json

import pytest

from moe_finalize.plugins import tested

pytestmark = pytest.mark.engines
BOTH = "scaled and shared"
ROUNDING = 2**-8  # of a log-probability: four steps of fp16, to which the engine's GEMMs round even an fp32 model
RUNNING = "moe-finalize is running moe_combine_topk. That is one launch for the engine's one, so a layer saves none."
WITH_THE_NORM = (
    "moe-finalize is running moe_combine_topk with the residual and the next norm; moe_combine_topk."
    " A layer saves up to 1 launch."
)
STOCK_SUMS = ("Triton sum", "sgl_kernel sum")  # up to 32 tokens, and above
# Each model, its flags, and what follows its sum. By default, GLM's shared expert is one more slot of that sum.
LAYERS = pytest.mark.parametrize(
    ("model", "flags", "after"),
    [
        pytest.param("plain", {}, (), id="plain"),
        pytest.param(BOTH, {}, (), id="shared as a slot"),
        pytest.param(BOTH, {"disable_shared_experts_fusion": True}, ("add",), id="shared apart"),
    ],
)


# What becomes of the first layer's merge under each change of sglang_readers.py. Under any other it is never held.
HELD = {
    "plain": {
        "nothing": "fused",
        "captured hidden states": "fused",  # Qwen3 captures the new residual
        "an addition to the residual": "finished",
        "an unnoticed hook": "fused, and NaN was read",
        "an unnoticed copy": "refused",
    },
    BOTH: {"nothing": "fused", "captured hidden states": "finished"},
}


@LAYERS
def test_the_sum_is_ours_at_every_batch_size(model, flags, after, run_sglang, replay_compiled):
    run = run_sglang(model, setup=["sglang_readers:try_them_in_the_warm_up"], **flags)
    run.assert_stock_answers(ROUNDING)
    # The first layer takes the next norm unless an add reads its sum. The last layer never does.
    assert run.tails == ({("ours", *after, "norm")} if after else {("ours",), ("ours", "norm")})
    assert run.our_lines == [RUNNING if after else WITH_THE_NORM]
    sizes = [len(call["result"]) for call in run.calls]
    assert min(sizes) < 32 < max(sizes)
    assert [call["options"]["dependent_launch"] for call in run.calls] == [size <= 32 for size in sizes]
    plain = [call for call in run.calls if "output_eps" not in call["numbers"]]
    assert len(plain) == (len(sizes) if after else len(sizes) / 2)
    replay_compiled(run.calls)

    outcomes = json.loads((run.folder / "readers.json").read_bytes())
    assert outcomes == dict.fromkeys(outcomes, "never held") | ({} if after else HELD[model])


@LAYERS
def test_the_stock_engine_picks_its_sum_by_the_batch_size(model, flags, after, run_sglang):
    run = run_sglang(model, plugin="0", **flags)
    run.assert_stock_answers(ROUNDING)
    assert run.tails == {(name, *after, "norm") for name in STOCK_SUMS}
    assert run.our_lines == []


def test_these_tests_notice_a_missing_scale(run_sglang):
    with pytest.raises(AssertionError, match="not close"):
        run_sglang(BOTH, setup=["sglang_changes:leave_out_the_scale"]).assert_stock_answers(100 * ROUNDING)


def test_a_combine_that_means_something_else_is_left_alone_with_all_that_it_calls(run_sglang):
    run = run_sglang(BOTH, setup=["sglang_changes:halve_in_the_combine"])
    run.assert_stock_answers(ROUNDING)
    assert run.tails == {("div", name, "norm") for name in STOCK_SUMS}
    (line,) = run.our_lines
    assert line.startswith("moe-finalize runs nothing: ")
    for name in ("moe_combine_topk", "moe_combine_topk with the residual and the next norm"):
        assert f"it leaves {name}, since our result is off the engine's" in line


def test_the_comparison_checks_both_results_with_a_seeded_weight(run_sglang):
    run = run_sglang(f"{__package__}.sglang_readers:compare_norms")
    assert run.returned == {
        "stock": ["ours"],
        "squared weight": ["Triton sum", "norm"],
        "old residual": ["Triton sum", "norm"],
    }


def test_the_stored_digests_are_those_of_the_installed_sglang(run_sglang):
    current = run_sglang(f"{__package__}.sglang_digests:current_digests", plugin="0").returned
    assert current == {path: digests for path, digests in tested.stored().items() if path.startswith("sglang.")}
    assert all(digest for digests in current.values() for digest in digests.values())
