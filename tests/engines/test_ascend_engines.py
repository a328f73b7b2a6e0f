"""vllm-ascend's combines and SGLang's NPU functions, over npu_stand_ins.py. docs/engines.md has these counts.

run_vllm_ascend.py and sglang_call_sites.py make the calls. They hold both sides' values to the oracle.
"""

import pytest

from moe_finalize.plugins.ascend import DISPATCHER

from . import runs
from .npu_stand_ins import H, N

pytestmark = pytest.mark.engines
COMBINES = {
    "all-gather": "TokenDispatcherWithAllGather.token_combine",
    "all-to-all": "TokenDispatcherWithAll2AllV._combine_postprocess",
}
IN_SGLANG = f"{__package__}.sglang_call_sites"
NOTHING = "moe-finalize runs nothing:"
ADVICE = "If the experts merge inside their communication, try"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with runs.engine("tests.engines.run_vllm_ascend", tmp_path_factory.mktemp("vllm-ascend")) as run:
        yield lambda name, **settings: run(f"__main__:{name}", **settings)


def test_only_vllm_ascends_own_plugins_import_it(run):
    """Ours was loaded first, so each test below also shows that it patches after that import."""
    imported = run("imported").returned
    assert imported["by ours"] == []
    assert DISPATCHER in imported["by its own"]


def test_the_vllm_that_it_is_built_on_gets_only_the_single_functions(run):
    assert run("version_and_operator").returned == ["0.35.0", False]


@pytest.mark.parametrize(
    ("dispatcher", "chip", "stock", "saving"),
    [
        ("all-gather", "A2", ["cast", "abs", "unpermute"], "2 launches"),
        ("all-gather", "950", ["cast", "unpermute"], "2 launches"),
        ("all-to-all", "A2", ["cast", "unpermute"], "1 launch"),
        ("all-to-all", "950", ["cast", "unpermute"], "1 launch"),
    ],
)
def test_a_combine_is_one_launch(dispatcher, chip, stock, saving, run):
    found = run("combine", dispatcher=dispatcher, chip=chip)
    assert found.returned == [stock, ["ours"]]
    assert found.our_lines == [f"moe-finalize is running {COMBINES[dispatcher]}. A layer saves up to {saving}."]
    assert len(found.calls) == 3  # the comparison's, and both real ones


@pytest.mark.parametrize("dispatcher", COMBINES)
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"enable_static_kernel": True}, "enable_super_kernel is on"),  # the first turns the second on
        ({"shape": (1, N, H)}, "its result is not (N, H)"),
    ],
)
def test_super_kernels_and_3d_results_stay_with_the_engine(dispatcher, settings, reason, run):
    found = run("combine", dispatcher=dispatcher, **settings)
    stock, launches = found.returned
    assert launches == stock
    assert found.our_lines[-1].startswith(NOTHING)
    assert f"it leaves {COMBINES[dispatcher]}, since {reason}" in found.our_lines[-1]


def test_the_advice_names_a_flag_that_vllm_has(run):
    found = run("expert_parallel_after", flags=["--enable-expert-parallel", "--no-enable-expert-parallel"])
    assert found.returned is False
    (line,) = found.our_lines
    assert line.startswith(f"{NOTHING} it leaves the routed scale and the shared expert, since")
    assert line.endswith(f"{ADVICE} --no-enable-expert-parallel.")


def test_sglangs_merges_are_ours(run_sglang):
    found = run_sglang(f"{IN_SGLANG}:on_an_npu")
    assert found.returned == {
        "without_dispatcher": [["finalize"], ["ours"]],
        "all_gather": [["unpermute"], ["ours"]],
        "all_to_all": [["finalize", "finalize"], ["ours", "ours"]],
    }
    (line,) = found.our_lines
    assert line.startswith("moe-finalize is running npu_moe_finalize_routing; npu_moe_token_unpermute. ")


def test_the_advice_names_a_flag_that_sglang_has(run_sglang):
    found = run_sglang(f"{IN_SGLANG}:settings_after", flags=["--moe-a2a-backend", "none"], is_npu=True)
    assert found.returned[1] == "none"
    assert found.our_lines == [
        f"{NOTHING} the model calls no merge that it can replace. {ADVICE} --moe-a2a-backend none."
    ]
