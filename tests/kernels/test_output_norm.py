"""The norm of the finished row: `total` has the plain call's bits, and `normed` is within its bound of float64."""

import numpy as np
import pytest
import torch

from moe_finalize import NormedTotal, OutputNorm, moe_finalize_routing, moe_sum, plan

from .. import oracle
from ..cases import FLOATS, NAN, ints, laid_out, make_call, with_special_experts, zeros
from ..refusals import INVALID, TILING, refusal
from .test_row_sums import LIMIT, UNIT, random, tokens_of, with_gate, with_norm


def with_output_norm(call, dtype=torch.bfloat16, **fields):
    weight = random(call["expanded_x"].shape[-1], dtype=dtype) if dtype else None
    return call | {"output_norm": OutputNorm(weight, **fields)}


def without_it(call):
    return {name: value for name, value in call.items() if name != "output_norm"}


def assert_is_the_norm(result, norm):
    """The bound of docs/reference.md, which holds for a sum over H in any order."""
    normed, total = (tensor.cpu().double() for tensor in result)
    gain = 1 if norm.weight is None else norm.weight.cpu().double() + norm.weight_offset
    exact = total / (total.square().mean(1, keepdim=True) + norm.eps).sqrt() * gain
    info = torch.finfo(result.normed.dtype)
    error = (total.shape[1] / 2 + 16) * UNIT * exact.abs()
    assert torch.equal(normed.isnan(), exact.isnan())
    assert not ((normed - exact).abs() > error + (exact.abs() + error).clamp(min=info.tiny) * info.eps / 2).any()


@pytest.mark.parametrize(
    ("mode", "dtype", "hidden", "top_k", "weight"),
    [
        (2, FLOATS[1], 2880, 4, FLOATS[1]),
        (1, FLOATS[0], 7, 3, FLOATS[2]),
        (3, FLOATS[2], 200, 19, None),
        (0, FLOATS[1], LIMIT, 1, FLOATS[0]),
    ],
)
def test_the_total_is_the_plain_calls_and_the_norm_is_within_its_bound(runner, mode, dtype, hidden, top_k, weight):
    call = make_call(2, top_k, hidden, mode, dtype, dropped=0.3, matrix_index=True)
    call = with_output_norm(call, weight, eps=0.25, weight_offset=1.0)
    result = runner(**call)
    assert type(result) is NormedTotal
    oracle.assert_same(result.total, oracle.expected(**without_it(call)))
    assert_is_the_norm(result, call["output_norm"])


@pytest.mark.parametrize("others", ["special experts", "a norm and a gate"])
def test_beside_the_other_extras(runner, others):
    call = make_call(3, 3, 136, dropped=0.3, matrix_index=True) | {"routed_scale": 2.5, "num_valid_rows": 8}
    call = with_special_experts(call) if others == "special experts" else with_gate(with_norm(call, "ergo"))
    call = with_output_norm(call)
    result = runner(**call)
    oracle.assert_same(result.total, runner(**without_it(call)))
    assert_is_the_norm(result, call["output_norm"])


def test_the_same_bits_in_any_batch_and_config_and_in_a_launch_of_its_own(runner):
    call = with_output_norm(make_call(34, 3, 1088, dropped=0.2, matrix_index=True))
    # In fp32, the last bit of the sum of the squares shows.
    call["output_norm"] = call["output_norm"]._replace(out=torch.empty(34, 1088))
    whole = [tensor.clone() for tensor in runner(**call)]
    call["output_norm"] = call["output_norm"]._replace(out=torch.empty(5, 1088))
    part = tokens_of(without_it(call), slice(2, 7)) | {"output_norm": call["output_norm"]}
    oracle.assert_same(runner(**part).normed, whole[0][2:7])
    oracle.assert_same(runner(x=whole[1][2:7, None], output_norm=call["output_norm"]).normed, whole[0][2:7])
    if runner.backend in ("cuda", "interpreter"):
        part = runner.move(part)
        run = plan(**part, backend=runner.backend, config={"group": 1, "shares_routing": True, "fences": False}).run
        del part["drop_pad_mode"]
        oracle.assert_same(run(**part).normed, whole[0][2:7])


def test_both_outputs_in_the_skips_places_with_zeros_huge_values_and_a_bad_slot(runner):
    rows = torch.tensor([0.0, 3e38, 1e-20, 3.0]).view(4, 1).repeat(1, 72)
    x1, x2 = torch.zeros(5, 72), laid_out(torch.zeros(5, 72), "padded")
    call = {"expanded_x": rows, "expanded_row_idx": ints([[0], [1], [2], [3], [4]]), "x1": x1, "x2": x2}
    call = runner.move(call | {"out": x1, "output_norm": OutputNorm(eps=1e-40, out=x2)})
    normed, total = moe_finalize_routing(**call, drop_pad_mode=2, backend=runner.backend)
    assert (normed is call["output_norm"].out, total is call["out"]) == (True, True)
    oracle.assert_same(total, torch.cat([rows, torch.full((1, 72), NAN)]))
    # A row whose squares overflow comes out as zeros, as in any fp32 norm.
    wanted = torch.tensor([0, 0, 0.5**0.5, 1, NAN]).view(5, 1).expand(5, 72)
    torch.testing.assert_close(normed.cpu(), wanted, rtol=1e-4, atol=0, equal_nan=True)


def test_the_norm_sees_the_rounded_total_and_a_bad_token_is_nan_in_16_bits(runner):
    rows = torch.tensor([1.0, 1 + 2**-10] * 4).view(1, 8)  # the two are one in bf16
    call = {"expanded_x": rows, "expanded_row_idx": ints([[0], [1]]), "drop_pad_mode": 2, "out_dtype": FLOATS[1]}
    normed, _ = runner(**call, output_norm=OutputNorm(eps=0.0, out=torch.empty(2, 8)))
    assert len(normed[0].unique()) == 1
    assert normed[1].isnan().all()


def test_strided_inputs(runner):
    call = with_output_norm(make_call(3, 2, 72, matrix_index=True))
    norm = call["output_norm"]._replace(weight=laid_out(call["output_norm"].weight, "every_other"))
    result = runner(**call | {"x1": laid_out(call["x1"], "transposed"), "output_norm": norm})
    oracle.assert_same(result.total, oracle.expected(**without_it(call)))
    assert_is_the_norm(result, norm)


@pytest.mark.parametrize(("tokens", "hidden"), [(0, 8), (3, 0)])
def test_an_empty_call_has_two_empty_results(tokens, hidden):
    result = moe_sum(torch.ones(tokens, 2, hidden), output_norm=OutputNorm(torch.ones(hidden)))
    assert [tensor.shape for tensor in result] == [(tokens, hidden)] * 2


@pytest.mark.parametrize("given", [(), ("out",), ("normed",), ("out", "normed")], ids=str)
def test_either_output_may_be_given_at_any_size(given, empty_cache):
    for tokens in (2, 3, 3):
        buffers = {name: torch.full((tokens, 8), NAN) for name in given}
        norm = OutputNorm(eps=0.0, out=buffers.get("normed"))
        normed, total = moe_sum(torch.ones(tokens, 2, 8), out=buffers.get("out"), output_norm=norm)
        assert (normed.eq(1).all(), total.eq(2).all()) == (True, True)
        assert all(buffers[name] is {"out": total, "normed": normed}[name] for name in given)
        assert all(buffer._version > 0 for buffer in buffers.values())


@pytest.mark.parametrize(
    ("code", "name", "norm"),
    [
        (INVALID, "output_norm", zeros(24)),
        *((INVALID, "output_norm.eps", OutputNorm(eps=eps)) for eps in (-1.0, NAN, "0")),
        (INVALID, "output_norm.weight_offset", OutputNorm(zeros(24), weight_offset=np.float16("inf"))),
        *((INVALID, "output_norm.weight", OutputNorm(weight)) for weight in (1.0, ints([0] * 24))),
        *((TILING, "output_norm.weight", OutputNorm(zeros(*shape))) for shape in ((), (8,), (3, 24))),
        (TILING, "output_norm.out", OutputNorm(out=zeros(2, 24))),
        (INVALID, "output_norm.out", OutputNorm(out=zeros(24, 3).t())),
        (INVALID, "output_norm.out", OutputNorm(zeros(24).requires_grad_(), out=zeros(3, 24))),
    ],
)
def test_bad_values_are_named_even_after_a_good_call(code, name, norm):
    call = make_call()
    moe_finalize_routing(**call, output_norm=OutputNorm(zeros(24), out=zeros(3, 24)))
    assert refusal(moe_finalize_routing, **call, output_norm=norm) == (code, name)


def test_a_row_past_the_limit_and_outputs_that_overlap_are_refused():
    assert refusal(moe_sum, zeros(1, 1, LIMIT + 1), output_norm=OutputNorm()) == (TILING, "x")
    rows, skip = zeros(2, 1, 8), zeros(2, 8)
    assert refusal(moe_sum, rows, x1=skip, out=skip, output_norm=OutputNorm(out=skip)) == (INVALID, "out")
    assert refusal(moe_sum, rows, output_norm=OutputNorm(out=rows[:, 0])) == (INVALID, "output_norm.out")
    assert refusal(moe_sum, rows, output_norm=OutputNorm(skip[0], out=skip)) == (INVALID, "output_norm.out")
