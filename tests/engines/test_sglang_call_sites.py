"""SGLang's own callers of the functions that we replace. sglang_call_sites.py makes the calls and checks the values."""

import pytest

from moe_finalize.plugins import takeover

pytestmark = pytest.mark.engines


@pytest.fixture
def run(run_sglang):
    return lambda name, **settings: run_sglang(f"{__package__}.sglang_call_sites:{name}", **settings)


@pytest.mark.parametrize(
    ("top_k", "scale", "stock"), [(3, 2.5, ["Triton sum", "sgl_kernel sum"]), (2, None, ["add", "add"])]
)
def test_a_token_has_the_same_bits_among_32_and_33(top_k, scale, stock, run):
    launches = run("combine", top_k=top_k, scale=scale).returned
    assert launches == {"32": [[stock[0]], ["ours"]], "33": [[stock[1]], ["ours"]]}


def test_marlins_sum_is_ours(run, replay_compiled):
    found = run("marlin", scale=2.5)
    assert found.returned == {tokens: [["sgl_kernel sum"], ["ours"]] for tokens in ("2", "40")}
    assert found.our_lines == []
    replay_compiled(found.calls)


def test_no_warning_misses_marlins_sum_off_cuda(run):
    found = run("marlin_off_cuda")
    assert (found.returned, found.our_lines) == (False, [])


def test_the_lora_provider_uses_none_of_ours(run):
    assert run("lora_finalize").returned == {"64": ["small finalize"], "65": ["post_reorder"], "alone": ["ours"]}


def test_the_marlin_lora_runner_uses_none_of_ours(run):
    found = run("marlin_lora")
    assert (found.returned, found.our_lines) == ({"512": ["sum"], "513": ["Triton sum"]}, [])


def test_each_caller_that_is_left_alone_exists_and_is_wrapped(run):
    found = run("callers_left_alone")
    assert (set(found.returned), found.our_lines) == ({takeover.__file__}, [])


@pytest.mark.parametrize("runner", ["triton", "marlin"])
def test_the_advice_names_a_flag_that_exists(runner, run):
    found = run("settings_after", flags=["--moe-runner-backend", runner], is_npu=False)
    assert found.returned[0] == runner
    assert found.our_lines[0].endswith("try --moe-runner-backend triton, or marlin for 4-bit weights.")
