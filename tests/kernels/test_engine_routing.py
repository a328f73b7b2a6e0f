"""Routing and buffers as engines have them: ids of -1, an expert map, a padded `out`, and mixed dtypes."""

import itertools
import random

import pytest
import torch

from moe_finalize import Mode, MoeFinalizeError, check_indices, compat, moe_finalize_routing, moe_sum, plan

from .. import oracle
from ..cases import FLOATS, NAN, ints, laid_out, make_call, with_special_experts
from ..refusals import INVALID, TILING, refusal
from .test_extras import as_sum

GARBAGE = (-7, 10**6, 0, 2**31 - 1)


def on_one_rank(call, index=torch.int32):
    """Global ids and a map. What is not this rank's has garbage for its index, and what has index -1 a stale id."""
    generator, local = torch.Generator().manual_seed(1), call["expert_idx"]
    count = len(call["bias"])
    expert_map = torch.full((3 * count,), -1, dtype=index)
    owners = torch.randperm(3 * count, generator=generator)
    expert_map[owners[:count]] = torch.arange(count, dtype=index)

    def garbage():
        return torch.tensor(GARBAGE)[torch.randint(len(GARBAGE), local.shape, generator=generator)].to(local.dtype)

    dropped, way = local == count, torch.randint(3, local.shape, generator=generator)
    ways = torch.stack([garbage(), torch.full_like(local, -1), torch.full_like(local, owners[-1])])
    ids = torch.where(dropped, ways.gather(0, way[None])[0], owners[local].to(local.dtype))
    flip = torch.t if call["drop_pad_mode"] < 2 else torch.clone
    rows = torch.where(dropped & (way > 0), garbage(), flip(call["expanded_row_idx"]))
    return call | {"expanded_row_idx": flip(rows), "expert_idx": ids, "expert_map": expert_map}


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("mode", Mode)
def test_an_id_of_minus_one_drops_its_slot_whatever_its_index(runner, mode, bias):
    rows = torch.ones(4, 8)
    call = {"expanded_x": rows, "expert_idx": ints([[0, -1], [-1, 0]]), "drop_pad_mode": mode}
    call |= {"expanded_row_idx": ints([[0, 1], [-7, 2]]), "scales": torch.tensor([[1, NAN], [NAN, 1]])}
    call |= {"bias": rows[:1]} if bias else {}
    assert runner(**call).unique().tolist() == [1 + bias]
    check_indices(**call)


def test_compat_reads_the_ids_only_for_a_bias_as_the_vendor_does():
    rows, ids = torch.ones(2, 8), ints([[0, -1]])
    out = compat.npu_moe_finalize_routing(rows, None, None, None, torch.ones(1, 2), ints([0, 1]), ids)
    assert (out == 2).all()


@pytest.mark.parametrize(("mode", "top_k", "index"), [(0, 2, torch.int64), (2, 3, torch.int32), (3, 8, torch.int32)])
@pytest.mark.parametrize("bias", [False, True])
def test_an_expert_map_gives_what_local_ids_do(runner, mode, top_k, index, bias):
    local = make_call(9, top_k, 40, mode, dropped=0.5, matrix_index=True)
    call = on_one_rank(local, index)
    call["expert_map"] = laid_out(call["expert_map"], "every_other") if mode == 0 else call["expert_map"]
    if not bias:
        del call["bias"], local["bias"]
    oracle.assert_same(oracle.expected(**call), oracle.expected(**local))
    assert not oracle.expected(**call).isnan().any()
    runner.check(call)
    check_indices(**call)


def test_an_expert_map_in_moe_sum_with_special_experts_and_many_tokens(runner):
    expert_map = ints([1, -1, 0])  # the special ids, from 3, lie outside it
    for tokens in (6, 40):
        call = with_special_experts(make_call(tokens, 3, 520, matrix_index=True))
        call["expanded_row_idx"] = call["expanded_row_idx"] % (3 * tokens)
        assert not oracle.expected(**call, expert_map=expert_map).isnan().any()
        runner.check(as_sum(call) | {"expert_map": expert_map})


@pytest.mark.parametrize(
    ("expert", "name", "value"),
    [(3, "expert_idx", 3), (2**32, "expert_idx", 2**32), (2, "expert_map", 9)],
)
def test_an_id_outside_the_map_or_mapped_outside_the_bias_makes_its_token_nan(runner, expert, name, value):
    call = make_call(3, 2, index=torch.int64, matrix_index=True) | {"expert_map": ints([1, 0, 9])}
    call["expert_idx"] %= 2
    call["expert_idx"][1, 1] = expert
    assert runner(**call).isnan().sum(1).tolist() == [0, 24, 0]
    with pytest.raises(MoeFinalizeError, match=f"^{name}:.*got {value} at token 1, slot 1"):
        check_indices(**call)


def test_an_expert_map_through_every_interface_and_in_gradients():
    local = make_call(9, 3, dtype=torch.float32, dropped=0.5, matrix_index=True)
    call, wanted = on_one_rank(local), oracle.expected(**local)
    tensors = {name: value for name, value in call.items() if name != "drop_pad_mode"}
    compiled = torch.compile(moe_finalize_routing, backend="aot_eager", fullgraph=True)
    for out in (plan(**call).run(**tensors), torch.ops.moe_finalize.finalize(**call), compiled(**call)):
        oracle.assert_same(out, wanted)
    leaves = [local[name].requires_grad_() for name in ("expanded_x", "bias", "scales")]
    found, expected = (torch.autograd.grad(moe_finalize_routing(**each).sum(), leaves) for each in (call, local))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("code", "name", "change"),
    [
        (INVALID, "expert_map", {"expert_map": torch.ones(3)}),
        (INVALID, "expert_map", {"expert_map": [0, 1]}),
        (TILING, "expert_map", {"expert_map": ints([[0, 1]])}),
        (TILING, "expert_map", {"expert_map": ints([])}),
        (TILING, "expert_idx", {"expert_idx": None, "bias": None}),
    ],
)
def test_a_bad_map(code, name, change):
    assert refusal(moe_finalize_routing, **make_call() | {"expert_map": ints([0, 1, 2])} | change) == (code, name)


@pytest.mark.parametrize(("rows", "x1", "x2"), [FLOATS, FLOATS[1:] + FLOATS[:1], FLOATS[2:] + FLOATS[:2]])
def test_skips_and_bias_in_other_dtypes(runner, rows, x1, x2):
    call = make_call(3, 2, 528, dtype=rows, matrix_index=True, dropped=0.2)
    call |= {"x1": call["x1"].to(x1) / 3, "x2": call["x2"].to(x2) / 3, "bias": call["bias"].to(x2) / 3}
    runner.check(call)
    runner.check(as_sum(call))


@pytest.mark.parametrize("padding", [3, 16])
def test_out_with_padded_rows(runner, padding):
    for tokens, in_place in ((3, False), (1, False), (5, True)):
        call = make_call(tokens, matrix_index=True)
        wanted = oracle.expected(**call)
        wide = torch.full((tokens, 24 + padding), 7.0, dtype=torch.bfloat16, device=runner.device)
        out = wide[:, :24]
        oracle.assert_same(runner(**call | ({"x1": out.copy_(call["x1"])} if in_place else {}), out=out), wanted)
        assert (wide[:, 24:] == 7).all()


def test_other_strides_of_out_are_refused():
    call, wide = make_call(matrix_index=True), torch.zeros(3, 48, dtype=torch.bfloat16)
    for out in (wide[:, ::2], wide[:1, :24].expand(3, 24), wide.as_strided((3, 24), (23, 1))):
        assert refusal(moe_finalize_routing, **call, out=out) == (INVALID, "out")
    assert refusal(moe_finalize_routing, **make_call(), out=wide[:, :24]) == (INVALID, "out")  # a 1-D index


def test_a_padded_out_is_refused_exactly_when_it_shares_an_element():
    chance, outcomes = random.Random(0), set()
    workspace, positions = torch.zeros(400), torch.arange(400)
    for _ in range(600):
        pitch = chance.choice([5, 8, 12])
        rows = (3, 2, 3), [chance.choice([0, 1, 2, pitch, 2 * pitch, 30]) for _ in range(3)], chance.randrange(30)
        out = (3, 3), (pitch, 1), chance.randrange(40)
        shared = bool(torch.isin(positions.as_strided(*rows).flatten(), positions.as_strided(*out).flatten()).any())
        try:
            moe_sum(workspace.as_strided(*rows), out=workspace.as_strided(*out))
            outcomes.add((shared, "ran"))
        except MoeFinalizeError:
            outcomes.add((shared, "refused"))
    assert outcomes == {(False, "ran"), (True, "refused")}


def test_the_rows_of_a_padded_out_are_measured_in_its_own_dtype():
    workspace = torch.zeros(2, 16)
    out, halves = workspace[:, :8], workspace.view(torch.float16)[:, None]
    assert refusal(moe_sum, halves[..., 8:16], out=out) == (INVALID, "out")  # the second half of each of its rows
    assert moe_sum(halves[..., 16:24].fill_(3), out=out).eq(3).all()


def test_messages_name_the_likely_mistake():
    rows, index, weights = torch.ones(6, 8).half(), torch.arange(6), torch.ones(3, 2)
    with pytest.raises(
        MoeFinalizeError, match=r"^drop_pad_mode:.*DROPLESS_ROW.*row order.*DROPLESS_COLUMN.*column order"
    ):
        moe_finalize_routing(rows, index, scales=weights)
    for each, mode in itertools.product((index, index.view(3, 2)), (None, 2)):
        with pytest.raises(MoeFinalizeError, match=r"^x1:.*scales="):
            moe_finalize_routing(rows, each, weights, drop_pad_mode=mode)
    with pytest.raises(MoeFinalizeError, match=r"^expanded_x:.*mode 3, Mode.DROP_PAD_ROW"):
        moe_finalize_routing(rows.view(3, 2, 8), index.view(3, 2), drop_pad_mode=2)
    assert moe_finalize_routing(rows, index).shape == (6, 8)  # with K = 1 the orders agree
