"""The Ascend kernels, executed as the compiler plans them: at the UB's real addresses, and with the pipes' flags."""

import re
from functools import partial

import pytest
import torch

from moe_finalize import moe_finalize_routing
from moe_finalize.tuning.workload import map_tensors

from .. import oracle
from ..cases import make_call, with_special_experts
from ..fake_npu.memory import Race, StrayAccess
from ..fake_npu.pipes import LOAD, SCALAR, VECTOR, FlagFault, Pipes
from .test_output_norm import assert_is_the_norm, with_output_norm
from .test_row_sums import assert_within_bound, with_gate, with_norm

pytestmark = pytest.mark.ascend
A2, ASCEND_950 = CHIPS = ("Ascend910B2", "Ascend950PR_9579")
TOKENS = 9  # so that a core comes back to the first of four buffers
BAD_TOKEN = 3


@pytest.fixture
def execute(monkeypatch):
    from ..fake_npu.planned_device import PlannedDevice  # not at the top: it needs Triton

    def execute(call, chip, edit=str, **settings):
        """One token gets rows past the buffer. With it, the call must reach every operation of the plan."""
        with monkeypatch.context() as patch, PlannedDevice(chip, settings, edit).installed(patch) as device:
            result = moe_finalize_routing(**with_bad_token(call), backend="ascend")
        assert device.never_executed == []
        return result

    return execute


def with_bad_token(call):
    index = call["expanded_row_idx"].clone()
    index[BAD_TOKEN] = 10**6
    return call | {"expanded_row_idx": index}


def routed_call(hidden, top_k=3, **options):
    return make_call(TOKENS, top_k, hidden, dropped=0.3, matrix_index=True, **options)


def assert_near_oracle(result, call):
    assert result[BAD_TOKEN].isnan().all()
    mended = result.clone()
    mended[BAD_TOKEN] = oracle.expected(**call)[BAD_TOKEN]  # the bound is for finite results
    assert_within_bound(mended, call)


def check_plain_merge(execute, chip, edit=str):
    """Two whole tiles and a tail of 44 columns."""
    call = routed_call(300, skips=0, bias=False)
    oracle.assert_same(execute(call, chip, edit, block=128, buffers=2), oracle.expected(**with_bad_token(call)))


def check_gate_logit(execute, chip, edit=str):
    """Three whole tiles and a tail of 10 columns."""
    call = with_gate(routed_call(202, skips=1, bias=False))
    assert_near_oracle(execute(call, chip, edit, block=64, buffers=3), call)


def check_norm_in_place(execute, chip, edit=str):
    """The sum over H has two groups of lines, three lines after them and ten columns after those."""
    call = with_norm(routed_call(2250, top_k=2, skips=1), "shared")
    before = map_tensors(torch.clone, call)
    execute(call | {"out": call["x1"]}, chip, edit, block=448, buffers=2)
    assert_near_oracle(call["x1"], before)


@pytest.mark.parametrize("chip", CHIPS)
def test_the_plain_merge_with_a_tail_and_dropped_slots(execute, chip):
    check_plain_merge(execute, chip)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_bias_and_special_experts_in_place(execute, chip):
    call = with_special_experts(routed_call(100, top_k=4, dtype=torch.float16))
    wanted = oracle.expected(**with_bad_token(call))
    execute(call | {"out": call["x1"]}, chip, block=64, buffers=4)
    oracle.assert_same(call["x1"], wanted)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_gate_logit(execute, chip):
    check_gate_logit(execute, chip)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_norm_of_each_row_in_place(execute, chip):
    check_norm_in_place(execute, chip)


@pytest.mark.parametrize("chip", CHIPS)
def test_an_output_norm_with_both_outputs_in_the_skips_places(execute, chip):
    call = routed_call(202, bias=False)
    wanted = oracle.expected(**with_bad_token(call))
    call = with_output_norm(call, eps=0.25, weight_offset=1.0, out=call["x2"])
    result = execute(call | {"out": call["x1"]}, chip, block=64, buffers=2)
    assert result.normed is call["x2"]
    oracle.assert_same(call["x1"], wanted)
    assert_is_the_norm(result, call["output_norm"])


def test_a_flag_there_and_back_orders_the_scalar_units_access_for_a_third_pipe():
    """A2's plan relies on this for a norm with a tail of one column."""
    pipes = Pipes(in_order=(SCALAR,))
    scalar, access, _ = pipes.issue(SCALAR)
    for source, target in ((SCALAR, VECTOR), (VECTOR, SCALAR)):
        assert pipes.issue(LOAD)[2][scalar] < access
        pipes.set_flag(source, target, 0)
        pipes.wait_flag(source, target, 0)
    assert pipes.issue(LOAD)[2][scalar] == access


def replacing(pattern, replacement="", count=0):
    return partial(re.sub, pattern, replacement, count=count)


def without_flags(source, target):
    return replacing(rf"hivm\.hir\.\w+_flag\[<PIPE_{source}>, <PIPE_{target}>.*")


def without_barriers(pipe):
    return replacing(rf"hivm\.hir\.pipe_barrier\[<PIPE_{pipe}>\]")


def with_buffers_moved(distance):
    def edit(text):
        for name in set(re.findall(r"pointer_cast\((%\w+)", text)):
            text = re.sub(rf"({name} = arith.constant )(\d+)", lambda old: f"{old[1]}{int(old[2]) + distance}", text)
        return text

    return edit


def with_one_place_for_fp32_tiles(text):
    tile = r"pointer_cast\(%\w+\) : memref<128xf32"
    return re.sub(tile, re.search(tile, text)[0], text)


FIRST_SET = r"hivm\.hir\.set_flag.*\n"
# Each is a fault to put into the plain merge's plan, with what must be said of it.
FAULTS = {
    "a row is used before it arrives": (without_flags("MTE2", "V"), Race, "read by V races with a write by MTE2"),
    "a row arrives over one in use": (without_flags("V", "MTE2"), Race, "write by MTE2 races with a .* in the UB"),
    "a tile leaves before it is ready": (without_flags("V", "MTE3"), Race, "read by MTE3 races with a write by V"),
    "a tile is replaced as it leaves": (without_flags("MTE3", "V"), Race, "write by V races with a read by MTE3"),
    "NaN may overtake the sum": (without_barriers("MTE3"), Race, "write by MTE3 in the tensor out"),
    "two cores take the same tiles": (
        replacing(r"hivm\.hir\.get_block_idx -> ", "arith.constant 0 : "),
        Race,
        "write by another core in the tensor out",
    ),
    "a flag is not set": (replacing(FIRST_SET, count=1), FlagFault, "hangs on flag"),
    "a flag is set twice": (replacing(FIRST_SET, r"\g<0>\g<0>", count=1), FlagFault, "set twice"),
    "the last flags are not waited for": (replacing(r"\n  hivm\.hir\.wait_flag.*"), FlagFault, "left set"),
    "buffers lie past the UB": (with_buffers_moved(256 * 1024), StrayAccess, "outside the UB"),
    "buffers lie between blocks": (with_buffers_moved(16), StrayAccess, "does not start a block"),
    "a bad slot's row is read": (replacing("cmpi slt", "cmpi ne"), StrayAccess, "outside the tensor expanded_x"),
}
# These need what only one chip's plan has, or a held row.
OTHER_FAULTS = {
    "vector operations overlap": (check_plain_merge, A2, without_barriers("V"), Race, "by V races with a .* by V"),
    "a sum is read too early": (check_gate_logit, A2, without_flags("V", "S"), Race, "read by S races with a write"),
    "a root is read too early": (check_norm_in_place, A2, without_flags("S", "V"), Race, "by V races with a .* by S"),
    "a tile is put past its held row": (
        check_gate_logit,
        A2,
        replacing(r"(memref\.subview %\w+\[)%\w+", r"\g<1>192"),
        StrayAccess,
        "write outside the buffer",
    ),
    "a mask has one lane too many": (
        check_plain_merge,
        ASCEND_950,
        replacing(r"constant_mask \[44\]", "constant_mask [45]"),
        StrayAccess,
        "outside the buffer",
    ),
    "the zeros are never written": (
        check_plain_merge,
        A2,
        replacing(r"hivm\.hir\.vbrc ins\(%\w+ : f32\).*"),
        AssertionError,
        "Greatest absolute difference: nan",
    ),
    "two buffers in use share an address": (
        check_plain_merge,
        A2,
        with_one_place_for_fp32_tiles,
        AssertionError,
        "Mismatched elements",
    ),
}
CONTROLS = {f"{name}-{chip}": (check_plain_merge, chip, *fault) for name, fault in FAULTS.items() for chip in CHIPS}
CONTROLS |= OTHER_FAULTS


@pytest.mark.parametrize(("check", "chip", "edit", "error", "message"), CONTROLS.values(), ids=CONTROLS)
def test_a_fault_in_the_plan_is_found(execute, check, chip, edit, error, message):
    with pytest.raises(error, match=message):
        check(execute, chip, edit)
