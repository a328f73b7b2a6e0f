"""`plan`, `run` and the cache."""

import copy
import gc
import itertools
import pickle
import sys
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from moe_finalize import ExpertNorm, moe_finalize_routing, moe_sum, plan
from moe_finalize.plans import cache, cached_plan
from moe_finalize.runtime import direct, dispatch

from .. import oracle
from ..cases import laid_out, make_call, tensor_names, with_special_experts
from ..refusals import INVALID, NULL, TILING, refusal


def tensors_of(call):
    return {name: call[name] for name in tensor_names(call)}


def test_a_plan_runs_on_other_tensors(runner):
    out = torch.full((3, 24), 7.0, device=runner.device)
    planned = plan(**runner.move(make_call(mode=1)), out=out, backend=runner.backend)
    assert planned.workspace_size == 0
    assert (out == 7).all()
    call = make_call(mode=1, seed=1)
    wanted = oracle.expected(**call, out_dtype=torch.float32)
    assert planned.run(**runner.move(tensors_of(call)), out=out) is out
    oracle.assert_same(out, wanted)
    unaligned = {name: laid_out(tensor, "unaligned") for name, tensor in tensors_of(call).items()}
    oracle.assert_same(planned.run(**runner.move(unaligned)), wanted)


def test_run_refuses_what_was_not_planned():
    call = make_call(skips=1)
    run, tensors = plan(**call).run, tensors_of(call)
    for tokens in (3, 4, 3, 4):  # the cache now has a launch for the other size too
        moe_finalize_routing(**make_call(tokens, skips=1), out_dtype=torch.bfloat16)
        run(**tensors)
    for change, wanted in [
        ({"x1": None}, (NULL, "x1")),
        ({"x1": "x1"}, (INVALID, "x1")),
        ({"x2": call["x1"]}, (TILING, "x2")),
        ({"x1": laid_out(call["x1"], "padded")}, (TILING, "x1")),
        ({"scales": call["scales"].half()}, (INVALID, "scales")),
        ({"out": call["x1"].float()}, (INVALID, "out")),
        ({"out": call["x1"][:2]}, (TILING, "out")),
        ({"out": call["bias"]}, (INVALID, "out")),
        (tensors_of(make_call(4, skips=1)), (TILING, "expanded_x")),
    ]:
        assert refusal(run, **tensors | change) == wanted


@pytest.mark.parametrize("numbers", [(), (1e-2,), (1e-6, 1.0)])
def test_run_refuses_a_norm_with_other_numbers(numbers):
    rows, weight = torch.full((1, 1, 8), 0.1), torch.zeros(8)
    run = plan(rows, expert_norm=ExpertNorm(weight, 1e-2, 1.0)).run
    result = run(rows, None, expert_norm=ExpertNorm(weight + 1, 1e-2, 1.0))
    torch.testing.assert_close(result, torch.full((1, 8), 2**0.5))
    assert refusal(run, rows, None, expert_norm=ExpertNorm(weight, *numbers)) == (TILING, "expert_norm")
    assert refusal(run, rows, None, expert_norm=ExpertNorm(eps=1e-2)) == (NULL, "expert_norm.weight")


def engine_call(tokens, mode, spare_rows=0, **more):
    call = make_call(tokens, 2, 16, mode, matrix_index=True, dropped=0.2, seed=tokens, **more)
    if spare_rows:
        call["expanded_x"] = torch.nn.functional.pad(call["expanded_x"], (0, 0, 0, spare_rows * (mode % 2 == 0)))
    return call


FORMS = {
    **{f"mode {mode}": partial(make_call, top_k=2, hidden=16, mode=mode) for mode in range(4)},
    **{f"2-D index, mode {mode}": lambda n, mode=mode: engine_call(n, mode, n % 5) for mode in range(4)},
    "k": partial(make_call, top_k=3, hidden=16, mode=0, skips=0, bias=False, scales=None),
    "sum": lambda n: {"x": laid_out(torch.randn(n, 2, 16), "outer_slice"), "x1": torch.randn(n, 16)},
    "extras": lambda n: with_special_experts(engine_call(n, 2)) | {"routed_scale": n / 2, "num_valid_rows": n},
    "sliced capacity": lambda n: engine_call(n, 3) | {"expanded_x": torch.randn(3, 40, 16).bfloat16()[:, : n + 1]},
}


@pytest.mark.parametrize("form", FORMS)
def test_one_plan_serves_every_size_of_a_class_with_no_new_check(runner, form, monkeypatch, empty_cache):
    runner.check(FORMS[form](4))
    monkeypatch.setattr(dispatch, "checked_problem", lambda *arguments: pytest.fail("checked again"))
    for tokens in (2, 3, 4, 3) if runner.backend == "ascend" else (2, 7, 32, 7):  # its classes are narrower
        runner.check(FORMS[form](tokens))
    assert [len(plans) for plans in cache.shared.plans.values()] == [1]


def transposed(call, *names):
    return call | {name: laid_out(call[name], "transposed") for name in names}


GROWING_STRIDES = {
    "scales": lambda n: transposed(engine_call(n, 2), "scales"),
    "all, in column order": lambda n: transposed(call := engine_call(n, 1), *tensor_names(call)),
    "rows by slot": lambda n: {"x": torch.randn(2, n, 16).transpose(0, 1)},
    "a workspace as wide as the batch": lambda n: {"x": torch.randn(n, 2, 16 + 4 * n)[..., :16]},
}


@pytest.mark.parametrize("form", GROWING_STRIDES)
def test_one_plan_serves_strides_that_follow_n(runner, form, monkeypatch, empty_cache):
    for tokens in (3, 4):
        runner.check(GROWING_STRIDES[form](tokens))
    monkeypatch.setattr(dispatch, "checked_problem", lambda *arguments: pytest.fail("checked again"))
    for tokens in (2, 3, 4, 2) if runner.backend == "ascend" else (2, 7, 32, 3, 7):
        runner.check(GROWING_STRIDES[form](tokens))
    assert [len(plans) for plans in cache.shared.plans.values()] == [1]


@pytest.mark.usefixtures("frees_memory")
def test_a_plan_for_any_strides_notices_what_its_kernel_cannot_take(runner, empty_cache):
    for stride in (64, 72, 80, 67, 2**31 + 8):  # the last two are unaligned, and need 64 bits
        rows = torch.empty_strided((2, 64), (stride, 1), dtype=torch.float16, device=runner.device)
        rows[0], rows[1] = 1, 2
        assert runner(expanded_x=rows, expanded_row_idx=torch.tensor([[0, 1]] * 3), drop_pad_mode=2).eq(3).all()


def test_a_kernel_for_contiguous_scales_never_gets_strided_ones(runner, empty_cache):
    call = {"x": torch.ones(3, 2, 8), "scales": torch.arange(6.0).view(3, 2)}
    strided = call | {"scales": laid_out(call["scales"], "every_other")}
    for each in (strided, call, strided):  # the second leaves the strides free, and gets the plan's first kernel
        runner.check(each)


def test_a_plan_for_any_strides_still_checks_out(empty_cache):
    workspace, out = torch.zeros(4096), torch.zeros(2, 8)
    for stride in (16, 32, 2048):
        moe_sum(rows := workspace.as_strided((2, 2, 8), (8, stride, 1)), out=out)
    assert refusal(moe_sum, rows, out=workspace[2048:2064].view(2, 8)) == (INVALID, "out")
    assert refusal(moe_sum, rows, out=out[:1].expand(2, 8)) == (INVALID, "out")


def test_a_call_in_place_keeps_its_plan_beside_one_in_inference_mode(empty_cache):
    rows, skip = torch.ones(2, 2, 8), torch.ones(2, 8)
    for mode in (False, True, False):
        with torch.inference_mode(mode):
            moe_sum(rows, x1=skip, out=skip)
    assert [[each.form.strides[1] for each in plans] for plans in cache.shared.plans.values()] == [[[8, 1]] * 2]


@pytest.mark.parametrize("form", FORMS)
def test_a_plan_made_at_any_size_is_right_at_every_other(runner, form, empty_cache):
    for first in (0, 1):
        cache.forget_plans()
        for tokens in (first, 3, 1, 0, 33):
            runner.check(FORMS[form](tokens))


def test_a_plan_made_for_a_buffer_of_one_row_finds_the_others(runner, empty_cache):
    rows = torch.arange(24.0).view(3, 8)
    for count in (1, 3):
        runner.check({"expanded_x": rows[:count], "expanded_row_idx": torch.tensor([[count - 1]]), "drop_pad_mode": 2})


@pytest.mark.parametrize("form", FORMS)
def test_a_warm_plan_refuses_tensors_that_disagree_on_n(form):
    call, longer = FORMS[form](4), FORMS[form](5)
    function = moe_sum if "x" in call else moe_finalize_routing
    for each in (call, longer):
        function(**each)
    for name in tensor_names(call):
        is_free = name == "bias" or (name == "expanded_x" and form not in ("mode 0", "mode 2", "k"))
        if not is_free:
            assert refusal(function, **call | {name: longer[name]})[0] == TILING


def test_a_plan_notices_what_its_kernel_cannot_take(runner):
    index = torch.tensor([[0, 3], [1, 2]])
    for stride in (16, 17):  # the gap between experts is no longer aligned
        rows = torch.ones(64).as_strided((2, 2, 8), (stride, 8, 1))
        assert runner(expanded_x=rows, expanded_row_idx=index, drop_pad_mode=3).eq(2).all()
    for count in (4, 2**32 + 1):  # the row count needs 64 bits
        assert runner(expanded_x=torch.ones(1, 8).expand(count, 8), expanded_row_idx=index, drop_pad_mode=2).eq(2).all()
    for index in (torch.full((2, 64), -1)[:, :3], torch.full((2, 3), -1)):  # with no expert, nothing is left free
        assert not runner(expanded_x=torch.empty(0, 4, 8), expanded_row_idx=index, drop_pad_mode=1).any()


@pytest.mark.parametrize("extras", [{}, {"x1_gate": torch.zeros(3), "routed_scale": 2.0}], ids=["plain", "extras"])
def test_a_plan_keeps_its_kernel_when_the_cache_forgets_it(extras, monkeypatch):
    call = make_call() | extras
    run = plan(**call).run
    cache.forget_plans()
    monkeypatch.setattr(direct, "record_and_tune", lambda *arguments: pytest.fail("a run asked for a kernel"))
    for _ in range(2):
        oracle.assert_same(run(**tensors_of(call)), oracle.expected(**call))


def test_overlap_is_found_at_a_size_that_the_plan_was_not_made_for():
    workspace = torch.zeros(64, 16)
    for tokens in (2, 8):
        rows, index = workspace[: 2 * tokens, :8], torch.arange(2 * tokens).view(-1, 2)
        call = partial(moe_finalize_routing, rows, index, drop_pad_mode=2)
        after, last_row = (workspace[start:].view(-1, 8)[:tokens] for start in (2 * tokens, 2 * tokens - 1))
        call(out=after)
        assert refusal(call, out=last_row) == (INVALID, "out")


def test_a_tensor_that_came_twice_may_come_as_two(runner):
    call = runner.move(make_call())
    for x2 in (call["x1"], call["x2"], call["x1"], call["x2"].float()[:2]):
        if x2.shape == call["x1"].shape:
            oracle.assert_same(runner(**call | {"x2": x2}), oracle.expected(**call | {"x2": x2}))
        else:
            assert refusal(runner, **call | {"x2": x2}) == (INVALID, "x2")


def test_the_functions_and_the_operator_share_the_cache(empty_cache):
    call = make_call()
    with torch.inference_mode():  # elsewhere the dispatcher's state gives the operator a plan of its own
        moe_finalize_routing(**call)
        torch.ops.moe_finalize.finalize(**call)
    assert [len(plans) for plans in cache.shared.plans.values()] == [1]


@contextmanager
def calls_made():
    """How often each of the package's functions runs."""
    counts = Counter()
    sys.setprofile(lambda frame, event, _: counts.update([frame.f_code.co_name] * (event == "call")))
    try:
        yield counts
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_call_does_each_step_once(needs_gradient, empty_cache):
    call = make_call() | {"backend": "torch"}
    call["scales"].requires_grad_(needs_gradient)
    steps = ("run_warm", "pack", "check_call", "select")
    with calls_made() as cold:
        moe_finalize_routing(**call)
    with calls_made() as warm:
        assert moe_finalize_routing(**call).requires_grad == needs_gradient
    assert [cold[step] for step in steps] == [1, 1, 1, 1]
    assert [warm[step] for step in steps] == [1, needs_gradient, 0, 0]


def test_one_plan_serves_an_out_whose_row_stride_follows_n(runner, monkeypatch, empty_cache):
    def check(tokens):
        rows, workspace = torch.randn(tokens, 2, 16), torch.zeros(tokens, 16 + 4 * tokens)
        moved = runner.move({"x": rows, "out": workspace[:, :16], "all": workspace})
        moe_sum(moved["x"], out=moved["out"], backend=runner.backend)
        oracle.assert_same(moved["all"].cpu(), torch.nn.functional.pad(rows[:, 0] + rows[:, 1], (0, 4 * tokens)))

    for tokens in (2, 3):
        check(tokens)
    monkeypatch.setattr(dispatch, "checked_problem", lambda *arguments: pytest.fail("checked again"))
    for tokens in (4, 2):
        check(tokens)


def test_a_plan_for_any_strides_of_out_still_checks_them(empty_cache):
    rows, index, workspace = torch.ones(2, 8), torch.arange(2), torch.zeros(64)
    for stride in (8, 12, 16):
        moe_sum(rows[:, None], out=workspace.as_strided((2, 8), (stride, 1)))
    for strides in ((4, 1), (0, 1), (16, 2)):
        assert refusal(moe_sum, rows[:, None], out=workspace.as_strided((2, 8), strides)) == (INVALID, "out")
    for tokens, stride in ((1, 12), (2, 8)):  # beside a 1-D index, only a single row may be padded
        moe_finalize_routing(rows[:tokens], index[:tokens], out=workspace.as_strided((tokens, 8), (stride, 1)))
    assert refusal(moe_finalize_routing, rows, index, out=workspace.as_strided((2, 8), (12, 1))) == (INVALID, "out")


def test_the_cache_is_bounded_and_keeps_no_tensor(monkeypatch, empty_cache):
    for module, limit in ((cache, "MAX_KEYS"), (cache, "MAX_PLANS_PER_KEY"), (cached_plan, "MAX_BATCHES")):
        monkeypatch.setattr(module, limit, 3)
    for top_k, hidden, tokens in itertools.product(range(1, 6), repeat=3):
        call = make_call(tokens, top_k, hidden) | {"k": top_k}
        moe_finalize_routing(**call, out=call["x1"])
    assert [len(plans) for plans in cache.shared.plans.values()] == [3] * 3
    assert all(len(each._batches) <= 3 for plans in cache.shared.plans.values() for each in plans)
    planned = plan(**call, out=call["x1"])
    references = [weakref.ref(tensor) for tensor in tensors_of(call).values()]
    del call
    gc.collect()
    assert all(reference() is None for reference in references)
    again = make_call(5, 5, 5)
    oracle.assert_same(planned.run(**tensors_of(again)), oracle.expected(**again))


def test_threads_share_a_cache_that_keeps_evicting(runner, monkeypatch, empty_cache):
    monkeypatch.setattr(cache, "MAX_PLANS_PER_KEY", 1)
    monkeypatch.setattr(cached_plan, "MAX_BATCHES", 2)
    calls = [make_call(2 + seed % 5, hidden=(16, 24)[seed % 2], seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda call: runner(**call), calls))
    for call, result in zip(calls, results, strict=True):
        oracle.assert_same(result, oracle.expected(**call))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_module_that_holds_a_plan_can_be_copied(runner, duplicate):
    call, module = runner.move(make_call()), torch.nn.Module()
    module.merge = plan(**call, routed_scale=2.0, backend=runner.backend)
    wanted = oracle.expected(**call, routed_scale=2.0)
    for _ in range(2):  # warm
        module.merge.run(**tensors_of(call))
    other = duplicate(module)
    oracle.assert_same(other.merge.run(**tensors_of(call)), wanted)
    assert refusal(other.merge.run, **tensors_of(runner.move(make_call(4)))) == (TILING, "expanded_x")
    del other
    gc.collect()
    oracle.assert_same(module.merge.run(**tensors_of(call)), wanted)


@pytest.mark.parametrize("layout", [None, "transposed", "outer_slice"])
def test_the_torch_back_end_needs_a_few_outputs_of_memory_whatever_k(layout):
    call = make_call(32, 32, 4096, 3)
    if layout:
        call["expanded_x"] = laid_out(call["expanded_x"], layout)
    with torch.profiler.profile(profile_memory=True) as profile:
        moe_finalize_routing(**call)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 2 * 32 * 4096 * 4
