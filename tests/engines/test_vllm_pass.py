"""Which graphs our pass joins to the next norm."""

import pytest

pytestmark = pytest.mark.engines
READ, LAUNCH = "something else reads the layer's sum", "its weight or its residual would need a launch"
JOINED = "Inductor joins it to a quantiser or to other arithmetic"


def test_it_fuses_only_where_that_is_right_and_saves_a_launch(run_vllm):
    run = run_vllm(f"{__package__}.vllm_graphs:outcomes")
    assert run.returned == {
        **dict.fromkeys(("a norm", "Gemma's", "Gemma's in bf16", "no weight", "a GEMM as a sum"), True),
        "a second reader": READ,
        "a reader of a view": READ,
        **dict.fromkeys(("a quantiser", "vLLM's quantiser", "arithmetic before a GEMM"), JOINED),
        "a part of the row": "it takes the variance of a part of the row",
        "another width": "its rows are not of the layer's form",
        "a late residual": LAUNCH,
        "a rounded weight": LAUNCH,
        "a step between": "",
        "a wide row": "its rows are wider than 127",
        "an untested manager": "",
    }
    untested = "PostGradPassManager.uuid is not the code that it was tested with"
    assert run.our_lines == [f"moe-finalize leaves the next norm alone: {untested}"]
