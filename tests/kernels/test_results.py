"""Every back end against the oracle, bit for bit, and the oracle's order against float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_finalize import moe_finalize_routing_v1
from moe_finalize.tools.cli.check import vendor_example

from .. import oracle
from ..cases import FLOATS, LAYOUTS, ints, laid_out, make_call, tensor_names


def test_the_vendors_example(runner):
    published = [[11.67, 17.15, 21.47, 26.95], [14.10, 19.70, 24.10, 29.70], [40.65, 46.85, 51.65, 57.85]]
    call = vendor_example()
    result = runner(**call)
    torch.testing.assert_close(result, torch.tensor(published))
    order = ("expanded_x", "x1", "x2", "bias", "scales", "expanded_row_idx", "expert_idx")
    moved = runner.move(call)
    oracle.assert_same(moe_finalize_routing_v1(*(moved[name] for name in order), backend=runner.backend), result)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", range(4))
def test_modes_and_dtypes(runner, mode, dtype):
    runner.check(make_call(5, 3, 640, mode, dtype, dropped=0.3))


@pytest.mark.parametrize("scales", [None, torch.bfloat16])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("skips", range(3))
def test_absent_inputs(runner, skips, bias, scales):
    runner.check(make_call(skips=skips, bias=bias, scales=scales, dropped=0.3))


@st.composite
def calls(draw):
    call = make_call(
        tokens=draw(st.sampled_from([1, 2, 5, 33])),
        top_k=draw(st.sampled_from([1, 2, 3, 8, 17])),
        hidden=draw(st.sampled_from([1, 7, 16, 72, 130])),
        mode=draw(st.integers(0, 3)),
        dtype=draw(st.sampled_from(FLOATS)),
        skips=draw(st.integers(0, 2)),
        bias=draw(st.booleans()),
        scales=draw(st.sampled_from([*FLOATS, None])),
        index=draw(st.sampled_from([torch.int32, torch.int64])),
        dropped=draw(st.sampled_from([0.0, 0.4, 0.9])),
        matrix_index=draw(st.booleans()),
        seed=draw(st.integers(0, 99)),
    )
    for name in tensor_names(call):
        if layout := draw(st.none() | st.sampled_from(LAYOUTS)):
            call[name] = laid_out(call[name], layout)
    return call | {"out_dtype": draw(st.none() | st.sampled_from(FLOATS))}


def test_random_calls(runner):
    @settings(max_examples=20 if runner.compiles else 80)
    @given(calls())
    def check(call):
        runner.check(call)

    check()


@pytest.mark.parametrize("tokens", [33, 257, 2049])
def test_each_batch_class(runner, tokens):
    runner.check(make_call(tokens, 2, 16, 1, dropped=0.3))


@pytest.mark.parametrize("top_k", [16, 17, 24, 257, 1024])
def test_many_experts_per_token(runner, top_k):
    runner.check(make_call(2, top_k, 8, 0, torch.float32, dropped=0.1))


@pytest.mark.parametrize("dtype", FLOATS)
def test_subnormals_infinities_and_ties(runner, dtype):
    info = torch.finfo(dtype)
    values = [0, info.tiny * info.eps, info.tiny / 2, info.tiny, info.eps / 2, 1, 1 + info.eps, info.max, float("inf")]
    values = torch.tensor([*values, *(-value for value in values), float("nan")], dtype=torch.float64).to(dtype)
    rows = torch.cartesian_prod(values, values).t().contiguous()
    scales = torch.tensor([[1.0, 1.0], [0.5, 0.25], [2.0, 0.0]])
    runner.check({"expanded_x": rows, "expanded_row_idx": ints([[0, 1]] * 3), "scales": scales, "drop_pad_mode": 2})


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_scales_of_every_exponent(runner, dtype):
    patterns = (torch.arange(-256, 256)[:, None] * 128 + torch.tensor([0, 127])).to(torch.int16)
    scales = patterns.view(dtype).view(-1, 1)
    index = torch.zeros(scales.shape, dtype=torch.int32)
    runner.check({"expanded_x": torch.ones(1, 4), "expanded_row_idx": index, "scales": scales, "drop_pad_mode": 2})


def test_multiply_and_add_round_separately(runner):
    # The product is 1 + 2^-11 + 2^-24, which rounds to 1 + 2^-11. A fused add would leave 2^-24.
    factor = 1 + 2.0**-12
    result = runner(
        expanded_x=torch.full((1, 64), factor),
        expanded_row_idx=ints([0]),
        x1=torch.full((1, 64), -(1 + 2.0**-11)),
        scales=torch.tensor([[factor]]),
    )
    assert (result == 0).all()


def test_broadcast_inputs(runner):
    call = make_call(4, 3, 40)
    call |= {name: call[name][:1].expand_as(call[name]) for name in ("expanded_x", "x1", "scales", "expert_idx")}
    call["bias"] = call["bias"][:, :1].expand_as(call["bias"])
    runner.check(call)


@pytest.mark.parametrize("mode", range(4))
def test_the_engines_form_takes_any_row_count_and_few_experts(runner, mode):
    call = make_call(4, 3, 16, mode, matrix_index=True, dropped=0.3)
    call["expanded_x"] = torch.cat([call["expanded_x"].flatten(0, -2), torch.full((5, 16), torch.nan).bfloat16()])
    call["bias"], call["expert_idx"] = call["bias"][:2], call["expert_idx"] % 2
    runner.check(call)


@pytest.mark.parametrize("layout", [None, "outer_slice", "transposed"])
@pytest.mark.parametrize(("experts", "capacity"), [(1, 4), (4, 1), (2, 2)])
def test_degenerate_padded_buffers(runner, experts, capacity, layout):
    buffer = torch.arange(32.0).view(experts, capacity, 8)
    buffer = laid_out(buffer, layout) if layout else buffer
    runner.check({"expanded_x": buffer, "expanded_row_idx": ints([3, 0, 2, 1]), "drop_pad_mode": 3})


@pytest.mark.parametrize(("tokens", "hidden"), [(0, 8), (3, 0), (0, 0)])
@pytest.mark.parametrize("mode", range(4))
def test_empty_results(runner, mode, tokens, hidden):
    result = runner(**make_call(tokens, 2, hidden, mode))
    assert (result.shape, result.dtype) == ((tokens, hidden), torch.bfloat16)


@pytest.mark.parametrize("scales", [None, torch.float32])
@pytest.mark.parametrize(("name", "value"), [("expanded_row_idx", -2), ("expanded_row_idx", 6), ("expert_idx", 3)])
def test_a_bad_index_makes_its_token_nan_and_no_other(runner, name, value, scales):
    call = make_call(3, 2, matrix_index=True, scales=scales)
    call[name][1, 0] = value
    assert runner(**call).isnan().sum(1).tolist() == [0, 24, 0]
    runner.check(call)


def test_a_bad_index_makes_an_fp32_result_nan_too(runner):
    result = runner(expanded_x=torch.ones(2, 8), expanded_row_idx=ints([[0, 1], [2, 0]]), drop_pad_mode=2)
    oracle.assert_same(result, torch.tensor([[2.0] * 8, [torch.nan] * 8]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_error_against_float64(runner, dtype):
    top_k = 12
    call = make_call(4, top_k, 256, 2, dtype)
    exact = oracle.evaluate(np.float64, **call)
    floats = {name: call[name].abs() for name in tensor_names(call) if call[name].is_floating_point()}
    magnitude = oracle.evaluate(np.float64, **call | floats)
    # A term passes through at most K + 2 fp32 roundings (bias, scale, K adds), and the sum through one to `dtype`.
    steps, unit = top_k + 2, 2.0**-24
    in_fp32 = steps * unit / (1 - steps * unit) * magnitude
    info = torch.finfo(dtype)
    bound = in_fp32 + np.maximum(abs(exact) + in_fp32, info.tiny) * info.eps / 2
    assert (abs(runner(**call).double().numpy() - exact) <= bound).all()
