"""num_valid_rows, routed_scale, x1_gate, special experts and moe_sum, on every back end."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_finalize import (
    ExpertNorm,
    MoeFinalizeError,
    SpecialExperts,
    Workload,
    check_indices,
    moe_finalize_routing,
    moe_sum,
    plan,
    warmup,
)
from moe_finalize.tuning.workload import map_tensors

from .. import oracle
from ..cases import (
    EXTRAS,
    FLOATS,
    LAYOUTS,
    NAN,
    ints,
    laid_out,
    make_call,
    with_special_experts,
    with_strides_of_their_own,
    zeros,
)
from ..refusals import INVALID, NULL, TILING, refusal

KINDS = [("zero",), ("copy",), ("constant",), ("zero", "copy", "constant")]


def as_sum(call):
    """A mode-2 call with nothing dropped, as arguments of moe_sum."""
    call = dict(call)
    index = call.pop("expanded_row_idx")
    del call["drop_pad_mode"]
    return call | {"x": call.pop("expanded_x")[index]}


@pytest.mark.parametrize("form", [int, np.int64, ints, lambda count: ints([count], torch.int64)])
def test_num_valid_rows(runner, form):
    call = make_call(4, 3, matrix_index=True)
    call["expanded_x"][7:] = NAN
    call["expanded_row_idx"][0, 0] = 10**6  # past the buffer too: dropped, not a mistake
    for count in (7, 0):
        assert not runner(**call, num_valid_rows=form(count)).isnan().any()
        runner.check(call | {"num_valid_rows": form(count)})
    runner.check(call | {"num_valid_rows": form(2**31 - 1)})


def test_a_wide_count_of_valid_rows_is_not_cut_short(runner):
    assert runner(x=torch.ones(1, 3, 8), num_valid_rows=ints([2**32 + 1], torch.int64)).eq(3).all()


@pytest.mark.parametrize("scales", [None, torch.bfloat16])
def test_routed_scale(runner, scales):
    for value in (2.5, 0.1, -3, 0.0):
        runner.check(make_call(dtype=torch.float32, scales=scales, dropped=0.3) | {"routed_scale": value})


def test_the_sigmoid_is_within_its_bound_whatever_the_batch(runner):
    gates = torch.cat([torch.linspace(-20, 20, 61), torch.tensor([0, -87, 87, -200, 200, -torch.inf, torch.inf])])
    result = runner.sigmoid(gates).flatten()
    assert (result.double() - gates.double().sigmoid()).abs().max() <= 2.0**-21
    assert result[-4:].tolist() == [0, 1, 0, 1]
    assert runner.sigmoid(torch.tensor([NAN])).isnan().all()
    oracle.assert_same(torch.cat([runner.sigmoid(part) for part in gates.split(5)]).flatten(), result)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_x1_gate(runner, dtype):
    gate = torch.tensor([-1.5, 0.0, 3.0], dtype=dtype)
    for shaped in (gate, gate[:, None], laid_out(gate, "every_other")):
        runner.check(make_call() | {"x1_gate": shaped})


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kinds", KINDS, ids="+".join)
def test_special_experts(runner, kinds, bias):
    for mode in (0, 3):
        call = with_special_experts(make_call(6, 4, 40, mode, dropped=0.2), kinds, seed=mode)
        if not bias:
            del call["bias"]
        assert not oracle.expected(**call).isnan().any()
        runner.check(call)
        check_indices(**call)


def test_each_tensor_is_read_with_its_own_strides(runner):
    call = make_call(6, 4, matrix_index=True)
    call["special_experts"] = with_special_experts(call)["special_experts"]
    call["expert_idx"] = torch.arange(24).view(6, 4) % 10  # every row of every table is read
    call |= {"x1_gate": torch.linspace(-3, 2, 6), "expert_map": ints([2, 0, 3, 1])}
    assert not oracle.expected(**call).isnan().any()
    runner.check(with_strides_of_their_own(call))


def test_special_experts_by_hand(runner):
    def rows(*values):
        return torch.tensor(values, dtype=torch.float32)[:, None].expand(-1, 8).contiguous()

    special = SpecialExperts(rows(3), (3, 4), range(1, 2), [4, 6], alpha1=rows(0, 2), alpha2=rows(0, 5), v=rows(0, 7))
    result = runner(
        expanded_x=rows(100),
        expanded_row_idx=ints([[0, -1, 0, 99]]),
        bias=rows(1000, 10),
        expert_idx=ints([[0, 1, 3, 5]]),
        scales=torch.tensor([[1.0, 2.0, NAN, 0.5]]),
        drop_pad_mode=2,
        routed_scale=2,
        special_experts=special,
    )
    assert (result == 2 * ((100 + 1000) + 2 * (3 + 10) + 0.5 * (2 * 3 + 5 * 7))).all()


def test_a_range_of_special_experts_may_start_at_zero(runner):
    special = SpecialExperts(zero=(0, 1))
    assert runner(x=torch.ones(1, 3, 8), expert_idx=ints([[0, 1, 2]]), special_experts=special).eq(2).all()


def test_x_is_not_used_by_a_token_without_special_slots(runner):
    call = make_call()
    tables = dict.fromkeys(("alpha1", "alpha2", "v"), torch.full((1, 24), NAN).bfloat16())
    special = SpecialExperts(torch.full_like(call["x1"], NAN), copy=(8, 9), constant=(9, 10), **tables)
    oracle.assert_same(runner(**call, special_experts=special), oracle.expected(**call))


@pytest.mark.parametrize("layout", [None, "transposed", "outer_slice"])
@pytest.mark.parametrize(("tokens", "top_k"), [(5, 3), (1, 3), (5, 1), (0, 2)])
def test_moe_sum(runner, tokens, top_k, layout):
    call = as_sum(make_call(tokens, top_k, 40, matrix_index=True))
    if layout:
        call["x"] = laid_out(call["x"], layout)
    runner.check({"x": call["x"]})
    call["expert_idx"][::2, 0], call["x"][::2, 0] = -1, NAN
    runner.check(call)
    assert not runner(**call).isnan().any()


@st.composite
def combinations(draw):
    dense = draw(st.booleans())
    call = make_call(
        tokens=draw(st.sampled_from([1, 3, 33])),
        top_k=draw(st.sampled_from([1, 2, 5])),
        hidden=draw(st.sampled_from([7, 16, 136])),
        mode=2 if dense else draw(st.integers(0, 3)),
        dtype=draw(st.sampled_from(FLOATS)),
        skips=draw(st.integers(1, 2)),
        scales=draw(st.sampled_from([None, *FLOATS])),
        index=draw(st.sampled_from([torch.int32, torch.int64])),
        dropped=0 if dense else 0.3,
        matrix_index=True,
    )
    call = as_sum(call) if dense else call
    if kinds := draw(st.sampled_from([*KINDS[::-1], None])):
        rows = {"expanded_x": call["x"]} if dense else {}
        call = with_special_experts(call | rows, kinds, draw(st.integers(0, 9)))
        call = {name: value for name, value in call.items() if name not in rows}
    extras = {"routed_scale": 1.7, "num_valid_rows": ints([4]), "x1_gate": torch.linspace(-3, 2, len(call["x1"]))}
    call |= {name: value for name, value in extras.items() if draw(st.booleans())}
    if draw(st.booleans()):
        del call["bias"]
    if draw(st.booleans()):
        return call
    layouts = st.none() | st.sampled_from(LAYOUTS)
    return map_tensors(lambda tensor: laid_out(tensor, layout) if (layout := draw(layouts)) else tensor, call)


def test_random_combinations(runner):
    @settings(max_examples=20 if runner.compiles else 50)
    @given(combinations())
    def check(call):
        runner.check(call)

    check()


@pytest.mark.toolchain
@pytest.mark.parametrize("extras", EXTRAS[-2:], ids=" ".join)
def test_after_warmup_no_size_or_number_compiles(fake_gpu, extras):
    def call(tokens, **numbers):
        return Workload(64, 2, tokens, experts=4, **extras).arguments("cpu") | numbers | {"backend": "cuda"}

    warmup(**call(2, routed_scale=1.0, num_valid_rows=1), max_tokens=40)
    compiled = len(fake_gpu.compiled)
    for tokens, scale, valid in ((1, 2.5, 0), (2, 1, 16), (33, -0.5, 2**40)):
        moe_finalize_routing(**call(tokens, routed_scale=scale, num_valid_rows=valid))
    assert len(fake_gpu.compiled) == compiled
    assert (fake_gpu.launches[-1].arguments["routed_scale"], fake_gpu.launches[-1].arguments["valid_row_count"]) == (
        -0.5,
        2**40,
    )


def test_plans_keep_their_numbers_unless_given_others(runner):
    call = with_special_experts(make_call(matrix_index=True)) | {"routed_scale": 2.0, "num_valid_rows": 4}
    run = plan(**runner.move(call), backend=runner.backend).run
    tensors = runner.move(
        {name: call[name] for name in call.keys() - {"drop_pad_mode", "routed_scale", "num_valid_rows"}}
    )
    oracle.assert_same(run(**tensors), oracle.expected(**call))
    others = {"routed_scale": 3.0, "num_valid_rows": 2}
    oracle.assert_same(run(**tensors, **others), oracle.expected(**call | others))
    moved = {"special_experts": tensors["special_experts"]._replace(zero=(50, 51))}
    fewer = {"special_experts": tensors["special_experts"]._replace(zero=None)}
    assert refusal(run, **tensors | moved) == refusal(run, **tensors | fewer) == (TILING, "special_experts")
    assert refusal(run, **tensors, x1_gate=tensors["scales"][:, 0]) == (TILING, "x1_gate")


def test_a_plan_for_moe_sum():
    x = torch.randn(3, 2, 8)
    oracle.assert_same(plan(x).run(x, None), oracle.expected(x=x))


GOOD = with_special_experts(make_call()) | {"routed_scale": 2.0, "num_valid_rows": 6, "x1_gate": zeros(3)}


def special(**changes):
    return {"special_experts": GOOD["special_experts"]._replace(**changes)}


@pytest.mark.parametrize(
    ("code", "name", "change"),
    [
        *(
            (INVALID, "routed_scale", {"routed_scale": value})
            for value in ("2", True, NAN, 1e39, torch.tensor(2.0), 1j)
        ),
        *(
            (INVALID, "num_valid_rows", {"num_valid_rows": value})
            for value in (6.0, True, zeros(1), ints([6]).to("meta"))
        ),
        *((TILING, "num_valid_rows", {"num_valid_rows": value}) for value in (-1, 2**63, ints([6, 6]))),
        *((INVALID, "x1_gate", {"x1_gate": value}) for value in (1.0, ints([1, 1, 1]))),
        *((TILING, "x1_gate", {"x1_gate": zeros(*shape)}) for shape in ((), (4,), (3, 2), (1, 3), (3, 1, 1))),
        (TILING, "x1", {"x1": None, "x2": None}),
        (INVALID, "special_experts", {"special_experts": {"zero": (0, 1)}}),
        (TILING, "expert_idx", {"expert_idx": None, "bias": None}),
        *(
            (INVALID, "special_experts.zero", special(zero=value))
            for value in (6, (6,), (6.0, 8.0), range(6, 10, 2), "68")
        ),
        *((TILING, "special_experts.zero", special(zero=value)) for value in ((8, 8), (9, 8), (-1, 0), (8, 2**31))),
        (TILING, "special_experts.copy", special(zero=(5, 9))),
        (NULL, "special_experts.x", special(x=None)),
        (TILING, "special_experts.x", special(x=zeros(4, 24))),
        (INVALID, "special_experts.x", special(x=zeros(3, 24).float())),
        (NULL, "special_experts.v", special(v=None)),
        (TILING, "special_experts.alpha1", special(alpha1=zeros(2))),
        (TILING, "special_experts.constant", special(constant=None)),
        (INVALID, "out", {"out": GOOD["special_experts"].x}),
    ],
)
def test_bad_values_are_named_even_after_a_good_call(code, name, change):
    out = zeros(3, 24)
    moe_finalize_routing(**GOOD, out=out)
    out.fill_(7)
    for function in (moe_finalize_routing, plan):
        assert refusal(function, **GOOD | {"out": out} | change) == (code, name)
    assert (out == 7).all()


def test_moe_sum_names_its_own_arguments():
    assert refusal(moe_sum, None) == (NULL, "x")
    assert refusal(moe_sum, zeros(3, 24)) == (TILING, "x")
    assert refusal(moe_sum, zeros(3, 0, 24)) == (TILING, "x")
    assert refusal(moe_sum, zeros(3, 2, 24), zeros(2, 3)) == (TILING, "scales")


def test_check_indices_knows_the_valid_rows():
    call = make_call(matrix_index=True)
    call["expanded_row_idx"][1, 1] = 99
    check_indices(**call, num_valid_rows=6)
    with pytest.raises(MoeFinalizeError, match="got 99 at token 1, slot 1"):
        check_indices(**call, num_valid_rows=100)


@pytest.mark.parametrize(("end", "wanted"), [(None, [1.0, 1.0]), (2**30, [2.0, 2.0]), (2**30 - 1, [2.0, 3.0])])
def test_only_a_range_with_no_end_is_open(runner, end, wanted):
    ids = torch.tensor([[0, -5, 2**30 + 7], [2**30 - 1, 7, 2**63 - 1]])
    result = runner(x=torch.ones(2, 3, 8), expert_idx=ids, special_experts=SpecialExperts(zero=(8, end)))
    oracle.assert_same(result[:, 0], torch.tensor(wanted))


def test_an_open_range_through_the_operator_and_its_gradient():
    rows, ids = torch.ones(1, 3, 8, requires_grad=True), ints([[0, -5, 2**30 + 7]])
    merge = partial(moe_sum, expert_idx=ids, special_experts=SpecialExperts(zero=(8, None)))
    as_registered = partial(torch.ops.moe_finalize.finalize, expanded_row_idx=None, expert_idx=ids, zero=[8])
    for function in (merge, torch.compile(merge, backend="aot_eager", fullgraph=True), as_registered):
        assert (result := function(rows)).eq(1).all()
        assert torch.autograd.grad(result.sum(), rows)[0][0, :, 0].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    "ranges", [{"zero": (8, None), "copy": (20, 30)}, {"copy": (8, None)}, {"zero": (None, 8)}, {"zero": (8,)}], ids=str
)
def test_only_zero_may_be_open_and_it_lies_above_the_others(ranges):
    call = {"x": torch.ones(1, 1, 8), "expert_idx": ints([[0]])}
    moe_sum(**call, special_experts=SpecialExperts(torch.ones(1, 8), zero=(8, None), copy=(4, 8)))
    with pytest.raises(MoeFinalizeError, match="special_experts"):
        moe_sum(**call, special_experts=SpecialExperts(torch.ones(1, 8), **ranges))


@pytest.mark.parametrize(
    "extras",
    [
        {},
        {"bias": torch.zeros(2, 8)},
        {"expert_map": ints([0, -7])},
        {"expert_norm": ExpertNorm(torch.ones(2, 8), 0.0)},
    ],
    ids=" ".join,
)
def test_any_negative_id_drops_its_slot(runner, extras):
    rows = torch.tensor([1.0, 7.0, NAN]).view(1, 3, 1).expand(2, 3, 8)
    ids = torch.tensor([[0, -2, -(2**31)], [0, 1 if "expert_map" in extras else -(2**40), -1]])
    assert runner(x=rows, expert_idx=ids, **extras).eq(1).all()
    check_indices(rows, expert_idx=ids, **extras)
