"""Each bad argument gets its code and its name, with a cold cache or a warm one, and `out` stays as it was."""

import pickle
import random
import re

import numpy as np
import pytest
import torch

from moe_finalize import (
    ExpertNorm,
    GateLogit,
    MoeFinalizeError,
    OutputNorm,
    check_indices,
    moe_finalize_routing,
    moe_finalize_routing_v1,
    plan,
    warmup,
)
from moe_finalize.backends import selection
from moe_finalize.core.arguments import tensors_in
from moe_finalize.kernels.operands import OPERANDS, OUTPUTS
from moe_finalize.plans.cache import forget_plans
from moe_finalize.tuning.workload import map_tensors

from .. import oracle
from ..cases import ints, make_call, with_special_experts, zeros
from ..refusals import INVALID, NULL, TILING, refusal

N, K, H, E = 3, 2, 24, 3


BAD = [
    (NULL, "expanded_x", {"expanded_x": None}),
    (NULL, "expanded_row_idx", {"expanded_row_idx": None}),
    (INVALID, "expanded_x", {"expanded_x": np.zeros((N * K, H))}),
    (INVALID, "expanded_x", {"expanded_x": zeros(N * K, H, dtype=torch.float64)}),
    (INVALID, "expanded_x", {"expanded_x": zeros(N * K, H).to_sparse()}),
    (INVALID, "expanded_row_idx", {"expanded_row_idx": [0, 1, 2, 3, 4, 5]}),
    (INVALID, "expanded_row_idx", {"expanded_row_idx": zeros(N * K, dtype=torch.int16)}),
    (INVALID, "x1", {"x1": zeros(N, H, dtype=torch.float16)}),
    (INVALID, "x1", {"x1": zeros(N, H).to("meta")}),
    (INVALID, "x1", {"x1": torch.nested.as_nested_tensor(zeros(N, H), layout=torch.jagged)}),
    (INVALID, "x2", {"x2": zeros(N, H, dtype=torch.float32)}),
    (INVALID, "bias", {"bias": zeros(E, H, dtype=torch.float32)}),
    (INVALID, "scales", {"scales": zeros(N, K, dtype=torch.float64)}),
    (INVALID, "scales", {"scales": 1.0}),
    (INVALID, "expert_idx", {"expert_idx": zeros(N, K, dtype=torch.uint8)}),
    (INVALID, "out", {"out": zeros(N, H, dtype=torch.int16)}),
    (INVALID, "out", {"out": zeros(H, N).t()}),
    (INVALID, "out", {"out": zeros(N, H).requires_grad_()}),
    (INVALID, "out_dtype", {"out_dtype": torch.float64}),
    (INVALID, "out_dtype", {"out_dtype": "bfloat16"}),
    (INVALID, "out_dtype", {"out_dtype": torch.float32}),
    (INVALID, "backend", {"backend": "cuda"}),
    (INVALID, "backend", {"backend": "triton"}),
    (INVALID, "backend", {"backend": ["torch"]}),
    *((TILING, "drop_pad_mode", {"drop_pad_mode": mode}) for mode in (-1, 4, 2.0, True, "2", [2], torch.tensor(2))),
    (TILING, "drop_pad_mode", {"drop_pad_mode": None}),
    (TILING, "drop_pad_mode", {"drop_pad_mode": None, "expanded_row_idx": zeros(N, K, dtype=torch.int32)}),
    *((TILING, "k", {"k": k}) for k in (0, -2, 3, 2.0, "2")),
    (TILING, "expanded_row_idx", {"expanded_row_idx": zeros(N * K + 1, dtype=torch.int32)}),
    (TILING, "expanded_row_idx", {"expanded_row_idx": zeros(K, N, dtype=torch.int32)}),
    (TILING, "expanded_row_idx", {"expanded_row_idx": zeros(1, N, K, dtype=torch.int32)}),
    (TILING, "expanded_row_idx", {"scales": None, "k": 4}),
    (TILING, "expanded_x", {"expanded_x": zeros(N * K + 1, H)}),
    (TILING, "expanded_x", {"expanded_x": zeros(N, K, H)}),
    (TILING, "expanded_x", {"expanded_x": zeros()}),
    (TILING, "expanded_x", {"drop_pad_mode": 3}),
    (TILING, "expanded_x", {"drop_pad_mode": 3, "expanded_x": zeros(1, 6, H), "bias": None}),
    (TILING, "x1", {"x1": zeros(N + 1, H)}),
    (TILING, "x1", {"x1": None}),
    (TILING, "x2", {"x2": zeros(H)}),
    (TILING, "bias", {"bias": zeros(E, H + 1)}),
    (TILING, "bias", {"bias": zeros(H)}),
    (TILING, "bias", {"bias": zeros(K - 1, H)}),
    (TILING, "bias", {"drop_pad_mode": 3, "expanded_x": zeros(E + 1, 2, H)}),
    (TILING, "scales", {"scales": zeros(N * K)}),
    (TILING, "scales", {"scales": zeros(N, 0), "k": None}),
    (TILING, "expert_idx", {"expert_idx": None}),
    (TILING, "expert_idx", {"expert_idx": zeros(K, N, dtype=torch.int32)}),
    (TILING, "out", {"out": zeros(N, H + 1)}),
]


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(("code", "name", "change"), BAD)
def test_bad_arguments(code, name, change, warm):
    call = make_call(N, K, H) | {"out": zeros(N, H), "k": K}
    forget_plans()
    if warm:
        moe_finalize_routing(**call)
    call["out"].fill_(7)
    for function in (moe_finalize_routing, plan):
        assert refusal(function, **call | change) == (code, name)
    assert (call["out"] == 7).all()


def test_a_mode_that_only_equals_a_cached_one():
    call = make_call(mode=1)
    moe_finalize_routing(**call)
    assert refusal(moe_finalize_routing, **call | {"drop_pad_mode": True}) == (TILING, "drop_pad_mode")


def test_a_wrong_row_count_points_to_the_engines_form():
    with pytest.raises(MoeFinalizeError, match=r"expected shape \(N\*K, H\).*got \(7, 24\).*2-D expanded_row_idx"):
        moe_finalize_routing(**make_call() | {"expanded_x": zeros(7, H)})


def test_the_error_is_a_value_error_that_pickles():
    error = pickle.loads(pickle.dumps(MoeFinalizeError(TILING, "k: expected 1, got 2")))
    assert isinstance(error, ValueError)
    assert (error.code, str(error)) == (TILING, "k: expected 1, got 2 (error 561002)")


def test_v1_names_its_own_arguments():
    call = make_call(mode=0)
    del call["drop_pad_mode"]
    call["expanded_expert_idx"] = call.pop("expert_idx")
    for name in call.keys() - {"x2"}:
        assert refusal(moe_finalize_routing_v1, **call | {name: None}) == (NULL, name)
    wrong = {"expanded_expert_idx": ints([0])}
    assert refusal(moe_finalize_routing_v1, **call | wrong) == (TILING, "expanded_expert_idx")
    assert moe_finalize_routing_v1(**call | {"x2": None}).shape == (N, H)


def test_sizes_past_the_limits_are_refused_at_once():
    one = zeros(1, 1)
    assert refusal(moe_finalize_routing, one.expand(1, 2**30 + 1), ints([0])) == (TILING, "expanded_x")
    assert refusal(moe_finalize_routing, one.expand(2**29, 3, 1), ints([0]), drop_pad_mode=1) == (TILING, "expanded_x")
    index = ints([[0]]).expand(2**29, 3)
    assert refusal(moe_finalize_routing, one, index, drop_pad_mode=2) == (TILING, "expanded_row_idx")


def test_too_many_slots_are_refused_by_a_warm_plan_too(empty_cache):
    rows, index = zeros(1, 1).to("meta"), ints([[0]]).to("meta")
    assert moe_finalize_routing(rows, index.expand(2**28, 3), drop_pad_mode=2).shape == (2**28, 1)
    assert refusal(moe_finalize_routing, rows, index.expand(2**29, 3), drop_pad_mode=2) == (TILING, "expanded_row_idx")


@pytest.mark.parametrize("max_tokens", [0, 1.5, "8"])
def test_bad_max_tokens(max_tokens):
    assert refusal(warmup, **make_call(), max_tokens=max_tokens) == (TILING, "max_tokens")


def test_missing_triton_says_what_to_install(monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    forget_plans()
    with pytest.raises(MoeFinalizeError, match=r"\[cuda\]"):
        moe_finalize_routing(**make_call(), backend="interpreter")


def test_an_old_triton_is_refused(monkeypatch, empty_cache):
    monkeypatch.setattr("triton.__version__", "3.2.0")
    with pytest.raises(MoeFinalizeError, match=r"3\.6 or later.*got 3\.2\.0"):
        moe_finalize_routing(**make_call(), backend="interpreter")


def test_out_may_come_from_inference_mode(runner):
    with torch.inference_mode():
        out = torch.empty(N, H, device=runner.device)
    oracle.assert_same(runner(**make_call(), out=out), oracle.expected(**make_call(), out_dtype=torch.float32))


def test_autograd_notices_that_out_was_overwritten(runner):
    call = runner.move(make_call())
    weight = torch.ones_like(call["x1"], requires_grad=True)
    loss = (weight * call["x1"]).sum()
    moe_finalize_routing(**call, out=call["x1"], backend=runner.backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


INPUTS = [operand for operand in OPERANDS.values() if operand.is_tensor and operand.name not in OUTPUTS]


def call_with(operand):
    """A call that has this row of the table, and its tensor. A new input needs a place in one of these calls."""
    call = make_call(N, K, H, matrix_index=True)
    for extras in (
        with_special_experts(call) | {"x1_gate": zeros(N, 1), "num_valid_rows": ints([5])},
        {"x1_gate": GateLogit(zeros(N, H), zeros(1, H)), "expert_norm": ExpertNorm(zeros(H))},
        {"expert_map": ints([2, 0, 1]), "expert_norm": ExpertNorm(zeros(E, H))},
        {"output_norm": OutputNorm(zeros(H))},
    ):
        keyword, _, field = (operand.label or operand.name).partition(".")
        value = (call | extras).get(keyword)
        tensor = getattr(value, field, None) if field else value
        if torch.is_tensor(tensor) and tensor.dim() == len(operand.shape):
            return call | extras, tensor
    pytest.fail(f"no call here has {operand.name}")


class TestOverlap:
    @pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
    @pytest.mark.parametrize("operand", INPUTS, ids=lambda operand: operand.name)
    def test_out_may_touch_an_input_but_not_overlap_it(self, operand, warm):
        call, tensor = call_with(operand)
        wanted = tensors_in(moe_finalize_routing(**call))[-1]
        workspace, start = torch.zeros(4096, dtype=torch.uint8), 1024

        def view_at(offset, like):
            return workspace[offset : offset + like.nbytes].view(like.dtype).view_as(like)

        inside = view_at(start, tensor)
        call = map_tensors(lambda each: inside if each is tensor else each, call)

        def run_into(offset):
            forget_plans()
            inside.copy_(tensor)
            if warm:
                moe_finalize_routing(**call, out=view_at(0, wanted))
            return tensors_in(moe_finalize_routing(**call, out=view_at(offset, wanted)))[-1]

        # Each offset is a multiple of 16, so that the warm call differs in nothing but an address.
        just_before, just_after = start - wanted.nbytes, start + (tensor.nbytes + 15) // 16 * 16
        allowed, refused = [just_before, just_after], [just_before + 16, just_after - 16]
        (allowed if operand.name in ("x1", "x2") else refused).append(start)
        for offset in allowed:
            oracle.assert_same(run_into(offset), wanted)
        message = f"^out:.*overlap with {re.escape(operand.label or operand.name)} .error 161002"
        for offset in refused:
            inside.copy_(tensor)
            before = workspace.clone()
            with pytest.raises(MoeFinalizeError, match=message):
                run_into(offset)
            assert torch.equal(workspace, before)

    def test_the_same_address_is_not_enough(self):
        call = make_call(4, 1, 4)
        assert refusal(moe_finalize_routing, **call, out=call["expanded_x"]) == (INVALID, "out")
        assert refusal(moe_finalize_routing, **call, out=call["x1"].view(torch.float16)) == (INVALID, "out")
        assert refusal(moe_finalize_routing, **call | {"x1": call["x1"].t()}, out=call["x1"]) == (INVALID, "out")

    def test_views_of_one_workspace_are_refused_exactly_when_they_share_an_element(self):
        chance = random.Random(0)
        workspace, positions = torch.zeros(400), torch.arange(400)
        outcomes = set()
        for _ in range(400):
            view = (2, 3, 4), [chance.choice([0, 1, 2, 5, 12, 30]) for _ in range(3)], chance.randrange(20)
            start = chance.randrange(100)
            shared = any(start <= position < start + 4 for position in positions.as_strided(*view).flatten())
            out = workspace[start : start + 4].view(1, 4)
            try:
                moe_finalize_routing(workspace.as_strided(*view), ints([0]), drop_pad_mode=3, out=out)
            except MoeFinalizeError:
                assert shared
            else:
                assert not shared
            outcomes.add(shared)
        assert outcomes == {False, True}


class TestCheckIndices:
    @pytest.mark.parametrize("mode", range(4))
    def test_names_the_first_bad_token_and_slot(self, mode):
        call = make_call(N, K, H, mode)
        check_indices(**call)
        for token, slot in ((2, 0), (1, 1)):
            call["expanded_row_idx"][slot * N + token if mode < 2 else token * K + slot] = 99
        with pytest.raises(MoeFinalizeError, match=r"^expanded_row_idx:.*got 99 at token 1, slot 1"):
            check_indices(**call)

    def test_minus_one_is_for_drop_pad_and_the_engines_form(self):
        check_indices(**make_call(mode=3, dropped=1.0))
        check_indices(**make_call(mode=2, dropped=1.0, matrix_index=True))
        assert refusal(check_indices, **make_call(mode=2, dropped=1.0)) == (INVALID, "expanded_row_idx")

    @pytest.mark.parametrize(("mode", "bias", "value"), [(2, True, E), (3, False, E)])
    def test_a_kept_slots_expert(self, mode, bias, value):
        call = make_call(mode=mode) | ({} if bias else {"bias": None})
        call["expert_idx"][2, 1] = value
        with pytest.raises(MoeFinalizeError, match=f"^expert_idx:.*got {value} at token 2, slot 1"):
            check_indices(**call)
