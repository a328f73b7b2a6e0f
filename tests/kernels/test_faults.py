"""Kinds of fault that other MoE kernels have shipped. Those of launching are in test_launch.py and test_gpu.py."""

import pytest
import torch

from moe_finalize import ExpertNorm, moe_finalize_routing

from .. import oracle
from ..cases import LAYOUTS, NAN, ints, laid_out, make_call, tensor_names


@pytest.mark.usefixtures("frees_memory")
@pytest.mark.parametrize("strides", [(2**30, 1), (2**31, 1), (1, 2**29)], ids=["rows", "wide_stride", "columns"])
def test_offsets_past_32_bits(runner, strides):
    buffer = torch.empty_strided((3, 8), strides, dtype=torch.float16, device=runner.device)  # free on a CPU
    buffer[2] = torch.arange(8)
    assert runner(expanded_x=buffer, expanded_row_idx=ints([[2]]), drop_pad_mode=2).tolist() == [list(range(8))]


@pytest.mark.usefixtures("frees_memory")
@pytest.mark.parametrize("name", ["expanded_x", "x1", "bias", "scales", "expert_idx", "expanded_row_idx"])
def test_offsets_past_32_bits_in_each_tensor(runner, name):
    call = make_call(3, 2, 8, 3, torch.float16, scales=torch.float16, matrix_index=True)
    small = call[name]
    far = torch.empty_strided(small.shape, (2**30, *small.stride()[1:]), dtype=small.dtype, device=runner.device)
    oracle.assert_same(runner(**call | {name: far.copy_(small)}), oracle.expected(**call))


@pytest.mark.usefixtures("frees_memory")
def test_a_gap_between_experts_past_32_bits(runner):
    buffer = torch.empty_strided((2, 2, 8), (2**31 + 64, 8, 1), dtype=torch.float16, device=runner.device)
    buffer[1, 1] = torch.arange(8)
    assert runner(expanded_x=buffer, expanded_row_idx=ints([[3]]), drop_pad_mode=3).tolist() == [list(range(8))]


@pytest.mark.parametrize("capacity", [3, 7, 1023, 2**15 + 1, 2**28 - 1, 2**29])
def test_a_row_finds_its_expert_in_the_largest_buffers(runner, capacity):
    experts = min(2**30 // capacity, 2**20)
    buffer = torch.arange(experts, dtype=torch.float32, device=runner.device)[:, None, None].expand(-1, capacity, 1)
    rows = [capacity - 1, capacity, (experts - 1) * capacity - 1, (experts - 1) * capacity, experts * capacity - 1]
    result = runner(expanded_x=buffer, expanded_row_idx=ints(rows), drop_pad_mode=3)
    assert result.flatten().tolist() == [row // capacity for row in rows]


@pytest.mark.parametrize("value", [2**32 + 1, 2**32 - 1, -(2**32) + 1, 2**63 - 1])
@pytest.mark.parametrize("name", ["expanded_row_idx", "expert_idx"])
def test_a_wide_index_is_not_cut_short(runner, name, value):
    call = make_call(1, 2, index=torch.int64, matrix_index=True)
    call[name][0, 0] = value
    is_dropped = name == "expert_idx" and value < 0
    assert oracle.expected(**call).isnan().all() != is_dropped
    runner.check(call)


@pytest.mark.parametrize("skip", ["x1", "x2"])
@pytest.mark.parametrize("hidden", [7, 1000])
def test_in_place_adds_each_element_once(runner, hidden, skip):
    call = make_call(3, 2, hidden)
    wanted = oracle.expected(**call)
    moved = runner.move(call)
    assert moe_finalize_routing(**moved, out=moved[skip], backend=runner.backend) is moved[skip]
    oracle.assert_same(moved[skip], wanted)


def test_a_dropped_slot_is_not_multiplied_by_zero(runner):
    rows = torch.tensor([[3.0] * 8, [NAN] * 8])
    result = runner(expanded_x=rows, expanded_row_idx=ints([0, -1]), scales=torch.tensor([[1.0, 0.0]]), drop_pad_mode=2)
    assert result.tolist() == [[3.0] * 8]


@pytest.mark.parametrize("mode", range(4))
def test_a_rank_that_received_no_rows(runner, mode):
    x1 = torch.randn(2, 8)
    call = {"expanded_x": torch.empty(0, 8), "expanded_row_idx": ints([[-1, -1]] * 2), "drop_pad_mode": mode}
    oracle.assert_same(runner(**call, x1=x1), x1)
    oracle.assert_same(runner(**call, bias=torch.empty(0, 8), expert_idx=ints([[0, 0]] * 2)), torch.zeros(2, 8))


@pytest.mark.parametrize("hidden", [1, 7, 896, 2880, 3584])
def test_hidden_need_not_divide_the_tile(runner, hidden):
    runner.check(make_call(2, 2, hidden))


@pytest.mark.parametrize("top_k", range(1, 6))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_are_honoured_for_every_k(runner, layout, top_k):
    call = make_call(2, top_k, 16, mode=top_k % 4, matrix_index=True, dropped=0.2)
    names = tensor_names(call)
    for strided in [names] if runner.compiles else [[name] for name in names]:
        runner.check(call | {name: laid_out(call[name], layout) for name in strided})


def test_the_sum_is_not_kept_in_bf16(runner):
    rows = torch.tensor([[1.0], [2.0**-9], [-1.0]], dtype=torch.bfloat16)
    assert runner(expanded_x=rows, expanded_row_idx=ints([[0, 1, 2]]), drop_pad_mode=2).item() == 2.0**-9


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_norm_does_not_flush_a_subnormal_mean_square(runner, dtype):
    rows = torch.full((2, 1, 16), 1e-20, dtype=dtype)
    # The squares keep 16 bits, so the result is exactly 1 in bf16, though not in fp32.
    result = runner(x=rows, expert_norm=ExpertNorm(eps=0.0), out_dtype=torch.bfloat16)
    assert result.tolist() == [[1.0] * 16] * 2


def test_bias_is_weighted_and_not_read_at_a_sentinel(runner):
    call = {"expanded_x": torch.zeros(4, 8), "bias": torch.ones(4, 8), "scales": torch.full((1, 4), 0.25)}
    call["drop_pad_mode"] = 2
    assert (runner(**call, expanded_row_idx=ints([0, 1, 2, 3]), expert_idx=ints([[0, 1, 2, 3]])) == 1).all()
    assert (runner(**call, expanded_row_idx=ints([0, 1, 2, -1]), expert_idx=ints([[0, 1, 2, 4]])) == 0.75).all()
