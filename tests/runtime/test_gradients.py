"""Gradients: their values, what they keep, and under compilers."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moe_finalize import (
    ExpertNorm,
    SpecialExperts,
    Workload,
    compat,
    moe_finalize_routing,
    moe_finalize_routing_v1,
    moe_sum,
    plan,
)
from moe_finalize.core.arguments import tensors_in
from moe_finalize.runtime import adjoints, gradients, norm_adjoint
from moe_finalize.tuning.workload import map_tensors

from ..cases import EXTRAS, FLOATS, LAYOUTS, NAN, ints, laid_out, make_call, with_special_experts
from ..conftest import needs_gpu
from ..refusals import INVALID, refusal

ALL_EXTRAS = EXTRAS[-2]
CLOSED_EXTRAS = ALL_EXTRAS | {"constant_experts": 0}
ROW_SUMS = {"norm": "per-expert", "gate_logit": True}
both_ways = pytest.mark.parametrize("derived", [False, True], ids=["closed", "derived"])
both_closed_forms = pytest.mark.usefixtures("either_closed_form")


def leaves(call):
    """The call with every floating tensor requiring grad, and those tensors."""
    found = []

    def leaf(tensor):
        if tensor.is_floating_point():
            found.append(tensor := tensor.detach().clone().requires_grad_())
        return tensor

    return map_tensors(leaf, call), found


def plain_formula(expanded_x, expanded_row_idx, x1, x2, bias, scales, expert_idx, drop_pad_mode, **extras):
    """Token by token in float64, touching only what is kept."""
    index = expanded_row_idx.t() if drop_pad_mode < 2 else expanded_row_idx
    rows, special = expanded_x.double().flatten(0, -2), extras.get("special_experts", SpecialExperts())
    tokens = []
    for i, (row_ids, experts) in enumerate(zip(index.tolist(), expert_idx.tolist(), strict=True)):
        total = x1[i].double() * (extras["x1_gate"][i].double().sigmoid() if "x1_gate" in extras else 1) + x2[i]
        for k, (row, expert) in enumerate(zip(row_ids, experts, strict=True)):
            if expert in range(*special.copy or (0, 0)):
                value = special.x[i].double()
            elif expert in range(*special.constant or (0, 0)):
                c = expert - special.constant[0]
                value = special.alpha1[c].double() * special.x[i] + special.alpha2[c].double() * special.v[c]
            elif expert in range(*special.zero or (0, 0)) or not 0 <= row < extras.get("num_valid_rows", len(rows)):
                continue
            else:
                value = rows[row]
            value = value + bias[expert] if expert < len(bias) else value
            total = total + value * scales[i, k] * extras.get("routed_scale", 1)
        tokens.append(total)
    return torch.stack(tokens)


@pytest.mark.parametrize(
    "extras", [(), ("zero", "copy"), ("zero", "copy", "constant")], ids=["plain", "closed", "derived"]
)
@pytest.mark.parametrize("mode", range(4))
def test_gradients_are_those_of_the_plain_formula(runner, mode, extras):
    if runner.compiles and len(extras) == 2 and runner.device == "cpu":
        pytest.skip("a stand-in would only compile one more forward kernel")
    call = make_call(6, 3, 8, mode, torch.float32, dropped=0.3, matrix_index=True)
    index = call["expanded_row_idx"]
    index[index > index.max() // 2] = index.max()  # repeated
    if extras:
        call = with_special_experts(call, extras, seed=mode)
        call |= {"routed_scale": 2.5, "x1_gate": torch.tensor([-200, -1, 0, 0.5, 3, 200]), "num_valid_rows": 17}
    upstream = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    (ours, our_leaves), (plain, plain_leaves) = leaves(runner.move(call)), leaves(call)
    out = moe_finalize_routing(**ours, backend=runner.backend)
    found = torch.autograd.grad(out, our_leaves, upstream.to(out.device))
    wanted = torch.autograd.grad(plain_formula(**plain), plain_leaves, upstream.double())
    for ours, theirs in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs)


@both_closed_forms
def test_a_repeated_rows_gradient_is_summed_in_fp32():
    rows = torch.ones(1, 8, dtype=torch.bfloat16, requires_grad=True)
    moe_finalize_routing(rows, torch.zeros(1000, 1, dtype=torch.int32), drop_pad_mode=2).sum().backward()
    assert (rows.grad == 1000).all()


@pytest.mark.parametrize("name", ["expanded_x", "x1", "x2", "bias", "scales"])
def test_no_interface_cuts_a_result_off_from_the_graph(name):
    call = make_call(mode=0)
    del call["drop_pad_mode"]
    call[name].requires_grad_()
    v1 = [call[name] for name in ("expanded_x", "x1", "x2", "bias", "scales", "expanded_row_idx", "expert_idx")]
    run = plan(**call, drop_pad_mode=0).run
    for function in (
        lambda: moe_finalize_routing(**call, drop_pad_mode=0),
        lambda: run(**call),
        lambda: moe_finalize_routing_v1(*v1),
    ):
        with torch.no_grad():
            assert not function().requires_grad  # and the cache is warm
        assert torch.autograd.grad(function().sum(), call[name])[0].any()
    out = torch.zeros(3, 24)
    assert refusal(moe_finalize_routing, **call, drop_pad_mode=0, out=out) == (INVALID, "out")
    assert not out.any()


def test_gradients_of_moe_sum_of_no_rows_and_of_gradients():
    x, scales = torch.randn(3, 2, 4, requires_grad=True), torch.rand(3, 2, requires_grad=True)
    (of_x,) = torch.autograd.grad(moe_sum(x, scales).sum(), x, create_graph=True)
    assert torch.equal(of_x, scales[..., None].expand_as(x))
    assert (torch.autograd.grad(of_x.sum(), scales)[0] == 4).all()
    rows = torch.empty(0, 4, requires_grad=True)
    out = moe_finalize_routing(rows, ints([[-1, -1]] * 3), scales=scales, drop_pad_mode=2)
    assert [gradient.abs().sum() for gradient in torch.autograd.grad(out.sum(), (rows, scales))] == [0, 0]


def test_gradients_in_ordinary_training_code():
    rows, residual = torch.ones(2, 4, requires_grad=True), torch.ones(1, 4, requires_grad=True)
    with torch.autograd.graph.save_on_cpu():
        hidden = residual * 3
        hidden += moe_finalize_routing(rows, ints([[0, 1]]), hidden, hidden, drop_pad_mode=2)
        hidden.sum().backward()
    assert (rows.grad == 1).all()
    assert (residual.grad == 9).all()


def test_an_unused_input_of_the_operator_gets_no_gradient():
    rows, x = torch.ones(1, 4, requires_grad=True), torch.ones(1, 4, requires_grad=True)
    torch.ops.moe_finalize.finalize(rows, ints([0]), expert_idx=ints([[3]]), special_x=x, zero=[0, 1]).sum().backward()
    assert (rows.grad.tolist(), x.grad) == ([[1] * 4], None)


def random_like(out):
    return torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)


def assert_both_ways_agree(call, tensors, upstream=None):
    """A gradient that can be differentiated again is derived from the reference."""
    out = moe_finalize_routing(**call)
    upstream = random_like(out) if upstream is None else upstream
    closed = torch.autograd.grad(out, tensors, upstream, retain_graph=True)
    torch.testing.assert_close(closed, torch.autograd.grad(out, tensors, upstream, create_graph=True))
    return closed


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", range(5))
@pytest.mark.parametrize("bags", [True, False])
def test_the_closed_form_in_many_pieces(mode, dtype, bags, monkeypatch):
    monkeypatch.setattr(adjoints, "SMALLEST_PIECE", 1)
    monkeypatch.setattr(adjoints, "DEVICES_WITH_BAGS", ("cpu",) * bags)
    for fields in (CLOSED_EXTRAS, {"scales_dtype": None, "copy_experts": 2}):
        workload = Workload(75, 3, 19, mode, dtype, bias=True, skips=2, experts=4, dropped=0.3, **fields)
        assert_both_ways_agree(*leaves(workload.arguments("cpu") | {"out_dtype": FLOATS[mode % 3], "backend": "torch"}))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", range(5))
def test_the_cpu_kernel_gives_the_operators_gradients_in_one_go(mode, dtype, monkeypatch):
    pytest.importorskip("numba")
    workload = Workload(200, 3, 9, mode, dtype, bias=True, skips=1, experts=4, dropped=0.3, routed_scale=2.5)
    call, tensors = leaves(workload.arguments("cpu"))
    out = moe_finalize_routing(**call, backend="torch")
    wanted = torch.autograd.grad(out, tensors, random_like(out))
    monkeypatch.setattr(gradients, "_of_slots", None)
    found = torch.autograd.grad(moe_finalize_routing(**call), tensors, random_like(out))
    assert torch.equal(found[0], wanted[0])
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
@both_closed_forms
def test_any_strides(layout):
    call, tensors = leaves(make_call(5, 3, mode=3, dropped=0.3, matrix_index=True))
    upstream = laid_out(random_like(call["x1"]), layout)
    assert_both_ways_agree(map_tensors(lambda tensor: laid_out(tensor, layout), call), tensors, upstream)


@both_closed_forms
def test_a_dropped_slot_passes_no_nan_on():
    rows, bias = torch.ones(2, 4, requires_grad=True), torch.ones(2, 4, requires_grad=True)
    scales = torch.tensor([[2.0, NAN], [NAN, NAN]], requires_grad=True)
    index, experts = ints([[1, -1], [-1, 0]]), ints([[1, 0], [0, -1]])
    out = moe_finalize_routing(rows, index, None, None, bias, scales, experts, 2)
    out.backward(torch.tensor([[1.0], [NAN]]).expand(2, 4))
    assert rows.grad.tolist() == bias.grad.tolist() == [[0] * 4, [2] * 4]
    assert scales.grad.tolist() == [[8, 0], [0, 0]]


@both_ways
@both_closed_forms
def test_a_bad_slot_takes_no_gradient_from_the_rest_of_its_token(derived):
    rows, x1, scales = (torch.ones(1, 2, requires_grad=True) for _ in range(3))
    out = moe_finalize_routing(rows, ints([[0, 9]]), x1, scales=scales, drop_pad_mode=2)
    found = torch.autograd.grad(out.sum(), (rows, x1, scales), create_graph=derived)
    assert out.isnan().all()
    assert torch.cat(found).tolist() == [[1, 1], [1, 1], [2, 0]]


@both_ways
@both_closed_forms
def test_a_zero_probability_still_has_a_gradient(derived):
    rows = torch.tensor([[3.0, 3.0], [NAN, 1.0]], requires_grad=True)
    probs = torch.tensor([[2.0, 0.0, 0.0, 0.0]], requires_grad=True)
    out = compat.npu_moe_token_unpermute(rows, ints([0, 0, 1, -1]), probs)
    of_rows, of_probs = torch.autograd.grad(out.sum(), (rows, probs), create_graph=derived)
    assert of_probs.tolist() == [[6, 6, 0, 0]]  # unless its row is unwritten or missing
    assert of_rows.tolist() == [[2, 2], [0, 0]]


@both_ways
@both_closed_forms
def test_an_overflow_in_a_kept_row_shows_in_its_probabilitys_gradient(derived):
    """A loss scaler looks for it there."""
    rows, probs = torch.tensor([[torch.inf, 1.0]]), torch.tensor([[2.0, 0.0]], requires_grad=True)
    out = compat.npu_moe_token_unpermute(rows, ints([0, 0]), probs)
    assert torch.autograd.grad(out.sum(), probs, create_graph=derived)[0].tolist() == [[torch.inf, 0]]


@both_closed_forms
def test_long_sums_are_in_fp32_and_the_same_on_any_number_of_threads():
    slots = ints([[0, 1]] * 1000)
    call, tensors = leaves(make_call(1000, 2, 256, skips=0, matrix_index=True) | {"expert_idx": slots})
    out = moe_finalize_routing(**call | {"expanded_row_idx": slots})
    upstream, threads, runs = random_like(out), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            runs.append(torch.autograd.grad(out, tensors, upstream, retain_graph=True))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *runs))
    exact = (call["scales"].double().t() @ upstream.double()).bfloat16()
    torch.testing.assert_close([gradient[:2] for gradient in runs[0][:2]], [exact, exact])


@pytest.mark.parametrize("extras", [CLOSED_EXTRAS, ALL_EXTRAS, ROW_SUMS], ids=["closed", "derived", "norm"])
@both_closed_forms
def test_each_gradient_alone_is_right_and_saves_nothing_that_it_can_do_without(extras):
    workload = Workload(8, 4, 16, dtype=torch.float32, bias=True, skips=2, experts=4, **extras)
    call, tensors = leaves(workload.arguments("cpu"))
    upstream = random_like(call["x1"])
    together = torch.autograd.grad(moe_finalize_routing(**call), tensors, upstream)
    for alone, wanted in zip(tensors, together, strict=True):
        for tensor in tensors:
            tensor.requires_grad_(tensor is alone)
        out = moe_finalize_routing(**call)
        torch.testing.assert_close(torch.autograd.grad(out, alone, upstream, retain_graph=True)[0], wanted)
        for saved in out.grad_fn.saved_tensors:
            if saved.is_floating_point() and saved is not alone:
                saved.data *= 2  # unseen by autograd
                assert not torch.equal(torch.autograd.grad(out, alone, upstream, retain_graph=True)[0], wanted)
                saved.data /= 2


@both_ways
@pytest.mark.parametrize("name", ["x1", "expanded_x"])
def test_rows_that_no_gradient_reads_may_be_overwritten(name, derived):
    call = {"expanded_x": torch.ones(6, 8), "x1": torch.ones(3, 8)}
    leaf = call[name].requires_grad_()
    call[name] = leaf.clone()
    out = moe_finalize_routing(**call, expanded_row_idx=torch.arange(6).view(3, 2), drop_pad_mode=2)
    call["expanded_x"].fill_(NAN)
    assert (torch.autograd.grad(out.sum(), leaf, create_graph=derived)[0] == 1).all()


@pytest.mark.parametrize("name", ["x1_gate", "routed_scale"])
def test_an_operand_that_the_closed_form_does_not_know_is_derived(name, monkeypatch):
    call, tensors = leaves(Workload(8, 2, 3, skips=2, x1_gate=True, routed_scale=2.5).arguments("cpu"))
    wanted = torch.autograd.grad(moe_finalize_routing(**call).sum(), tensors)
    monkeypatch.setattr(gradients, "_IN_FORMULAS", set(gradients._IN_FORMULAS) - {name})
    for closed_form in ("_of_skips", "_of_slots"):
        monkeypatch.delattr(gradients, closed_form)
    out = moe_finalize_routing(**call)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), tensors), wanted)


@pytest.mark.parametrize(("tokens", "hidden"), [(0, 8), (3, 0)])
@pytest.mark.parametrize("mode", [2, 3])
def test_an_empty_batch_has_zeros_at_both_orders(tokens, hidden, mode):
    call, tensors = leaves(make_call(tokens, 2, hidden, mode, matrix_index=True) | {"x1_gate": torch.ones(tokens)})
    closed = assert_both_ways_agree(call, tensors)
    first = torch.autograd.grad(moe_finalize_routing(**call).square().sum(), tensors, create_graph=True)
    second = torch.autograd.grad(sum(gradient.sum() for gradient in first), tensors)
    zeros = [torch.zeros_like(tensor) for tensor in tensors]
    torch.testing.assert_close((closed, first, second), (zeros,) * 3)


class Work(TorchDispatchMode):
    """Records each call, inside the gradients' operators too."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "moe_finalize":
            with self:
                return (vars(adjoints) | vars(norm_adjoint))[f"_{function.__name__.partition('.')[0]}"](*args)
        self.calls.append(function)
        return function(*args, **kwargs or {})


def backward_calls(workload):
    call, tensors = leaves(workload.arguments("meta"))
    out = moe_finalize_routing(**call)
    with Work() as work:
        torch.autograd.grad(out, tensors, torch.empty_like(out))
    return work.calls


@pytest.mark.parametrize(("bags", "extras"), [(True, CLOSED_EXTRAS), (False, CLOSED_EXTRAS), (True, ROW_SUMS)])
def test_the_backward_reads_no_value_on_the_host_and_has_no_loop_over_slots(bags, extras, monkeypatch):
    """A meta tensor has no values, so whatever would wait for a device fails on it."""
    monkeypatch.setattr(adjoints, "DEVICES_WITH_BAGS", ("meta",) * bags)
    few, many = (backward_calls(Workload(4096, k, 4096, bias=True, skips=2, **extras)) for k in (8, 1024))
    assert torch.ops.aten.sum.IntList_out in few
    assert len(many) <= len(few)


@needs_gpu
def test_the_backward_does_not_wait_for_a_gpu():
    def in_quarters(tensor):
        """A sum over H is then exact, in whichever order the GPU takes it."""
        return (tensor * 4).round() / 4 if tensor.dtype == torch.bfloat16 else tensor

    workload = Workload(512, 4, 700, bias=True, skips=2, dropped=0.3, **CLOSED_EXTRAS)
    call, tensors = leaves(map_tensors(in_quarters, workload.arguments("cuda")))
    out = moe_finalize_routing(**call)
    upstream = in_quarters(random_like(out))
    wanted = assert_both_ways_agree(call, tensors, upstream)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = torch.autograd.grad(out, tensors, upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, found, wanted))


NORMS = [{"norm": "plain"}] + [
    {"norm": norm, "weight_first": first} for norm in ("shared", "per-expert") for first in (False, True)
]


@pytest.mark.parametrize("norm", NORMS, ids=str)
@pytest.mark.parametrize(("mode", "repeats"), [(0, False), (3, True), (4, False)])
@both_closed_forms
def test_a_norm_and_a_logit_in_closed_form_and_many_pieces(norm, mode, repeats, monkeypatch):
    monkeypatch.setattr(adjoints, "SMALLEST_PIECE", 1)
    extras = {"gate_logit": True, "routed_scale": 2.5, "dropped": 0.3 * (mode != 4), **norm}
    call = Workload(72, 3, 21, mode, torch.float32, bias=True, skips=2, experts=4, **extras).arguments("cpu")
    call["expert_norm"] = call["expert_norm"]._replace(weight_offset=float(mode))
    if repeats:  # runs of many lengths, some of which span several pieces
        call["expanded_row_idx"].clamp_(max=call["expanded_row_idx"].max() // 2)
        call["expanded_row_idx"][0] = 10**6  # a bad token
    call, tensors = leaves(call)
    out = moe_finalize_routing(**call)
    wanted = torch.autograd.grad(out, tensors, random_like(out), create_graph=True)
    monkeypatch.delattr(gradients, "_derived")
    torch.testing.assert_close(torch.autograd.grad(out, tensors, random_like(out)), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("norm", NORMS, ids=str)
def test_the_cpu_kernels_loops_for_bf16_give_a_norms_gradients(norm):
    workload = Workload(200, 3, 7, bias=True, skips=1, experts=4, dropped=0.3, gate_logit=True, **norm)
    call, tensors = leaves(workload.arguments("cpu"))
    found, wanted = (
        torch.autograd.grad(moe_finalize_routing(**call, backend=backend), tensors, random_like(call["x1"]))
        for backend in ("auto", "torch")
    )
    for ours, theirs in zip(found, wanted, strict=True):  # a sum may round the other way in its last place
        torch.testing.assert_close(ours, theirs, rtol=2 * torch.finfo(ours.dtype).eps, atol=1e-4)


@both_closed_forms
def test_a_weight_meets_its_rounded_row_and_a_dropped_row_passes_no_nan_through_a_norm():
    rows, scales = torch.tensor([[NAN] * 3, [1.0, 2, 4]]).bfloat16(), torch.tensor([[NAN, 1.0]])
    call, tensors = leaves(
        {"expanded_x": rows, "scales": scales, "expert_norm": ExpertNorm(torch.ones(3), round_rows=True)}
    )
    out = moe_finalize_routing(**call, expanded_row_idx=ints([[-1, 1]]), drop_pad_mode=2, out_dtype=torch.float32)
    of_rows, of_scales, of_gain = torch.autograd.grad(out.sum(), tensors)
    assert of_scales.tolist() == [[0, out.sum().item()]]
    assert (of_rows[0].eq(0).all(), of_rows[1].isfinite().all(), of_gain.isfinite().all()) == (True, True, True)


@both_ways
@both_closed_forms
def test_a_sliced_bias_under_a_norm_has_one_gradient_on_many_threads(derived):
    bias, threads = torch.randn(2, 256)[:, ::2].requires_grad_(), torch.get_num_threads()
    out = moe_sum(torch.randn(2048, 2, 128), bias=bias, expert_idx=ints([[0, 1]] * 2048), expert_norm=ExpertNorm())
    upstream, runs = random_like(out), []
    try:
        for count in (1, 2, 2, 3):
            torch.set_num_threads(count)
            runs += torch.autograd.grad(out, bias, upstream, retain_graph=True, create_graph=derived)
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(run, runs[0]) for run in runs)


@pytest.mark.parametrize("extras", [ALL_EXTRAS, ROW_SUMS | {"output_norm": "weighted"}], ids=["extras", "norms"])
def test_torch_func_gives_autograds_gradients_also_for_a_batch_of_any_one_input(extras):
    workload = Workload(8, 2, 5, dtype=torch.float32, bias=True, skips=2, experts=4, dropped=0.3, **extras)
    call, tensors = leaves(workload.arguments("cpu"))

    def loss(*given):
        swapped = map_tensors(
            lambda tensor: dict(zip(map(id, tensors), given, strict=True)).get(id(tensor), tensor), call
        )
        return sum((each * upstream).sum() for each in tensors_in(moe_finalize_routing(**swapped)))

    upstream = random_like(call["x1"])
    of_all = torch.func.grad(loss, tuple(range(len(tensors))))
    wanted = torch.autograd.grad(loss(*tensors), tensors)
    for position, tensor in enumerate(tensors):
        batched = [torch.stack([2 * each, each]) if each is tensor else each for each in tensors]
        found = torch.vmap(of_all, tuple(0 if i == position else None for i in range(len(tensors))))(*batched)
        torch.testing.assert_close([each[1] for each in found], wanted, rtol=1e-4, atol=1e-4)


def test_torch_func_treats_a_bad_slot_and_a_zero_probability_as_autograd_does():
    rows = torch.tensor([[1.0, 2], [NAN, 0]])
    out, pull_back = torch.func.vjp(lambda rows: moe_finalize_routing(rows, ints([[0, 9]]), drop_pad_mode=2), rows)
    assert out.isnan().all()
    assert pull_back(torch.ones(1, 2))[0].tolist() == [[1, 1], [0, 0]]
    of_probs = torch.func.grad(lambda probs: compat.npu_moe_token_unpermute(rows, ints([0, 1]), probs).sum())
    assert of_probs(torch.zeros(1, 2)).tolist() == [[3, 0]]


@pytest.mark.parametrize("round_rows", [False, True])
@both_closed_forms
def test_autocast_changes_no_gradient(round_rows):
    extras = ROW_SUMS | {"round_rows": round_rows, "output_norm": "weighted"}
    call, tensors = leaves(Workload(64, 2, 5, dtype=torch.float32, bias=True, skips=2, **extras).arguments("cpu"))
    normed, _ = moe_finalize_routing(**call)
    wanted = torch.autograd.grad(normed, tensors, random_like(normed), retain_graph=True)
    with torch.autocast("cpu"):
        found = torch.autograd.grad(normed, tensors, random_like(normed))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_a_hessian_is_the_plain_formulas():
    x = torch.randn(2, 2, 3)
    ours, plain = (lambda x: moe_sum(x).pow(3).sum()), (lambda x: x.sum(1).pow(3).sum())
    torch.testing.assert_close(torch.func.hessian(ours)(x), torch.func.hessian(plain)(x))


def test_a_batch_of_upstream_gradients():
    x, scales = torch.randn(3, 2, 4), torch.rand(3, 2)
    found = torch.autograd.functional.jacobian(moe_sum, (x, scales), vectorize=True)
    wanted = torch.autograd.functional.jacobian(lambda x, scales: (x * scales[..., None]).sum(1), (x, scales))
    torch.testing.assert_close(found, wanted)


def assert_compiles_once(function, calls, backend):
    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for turn, (call, tensors) in enumerate(map(leaves, calls)):
        with torch._dynamo.config.patch(capture_scalar_outputs=True, error_on_recompile=turn > 0):
            found, wanted = (
                torch.autograd.grad(out, tensors, random_like(out)) for out in (compiled(call), function(call))
            )
        torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    "extras", [CLOSED_EXTRAS, ALL_EXTRAS, ROW_SUMS | {"skips": 1}], ids=["closed", "derived", "norm"]
)
def test_compiled_gradients_at_any_n(extras):
    calls = [Workload(16, 2, tokens, bias=True, experts=4, **extras).arguments("cpu") for tokens in (5, 9)]
    assert_compiles_once(lambda call: moe_finalize_routing(**call), calls, "aot_eager")


@pytest.mark.parametrize("unknown", ["rows", "rows, derived", "tokens"])
def test_compiled_gradients_of_a_size_known_only_at_run_time(unknown, monkeypatch):
    def merge(call):
        count = call["count"].item()
        torch._check(count >= 0)
        rows, index, scales = call["expanded_x"], call["expanded_row_idx"], call["scales"]
        if unknown == "tokens":
            return moe_finalize_routing(rows, index[:count], scales=scales[:count], drop_pad_mode=2)
        return moe_finalize_routing(rows[:count], index.where(index < count, -1), scales=scales, drop_pad_mode=2)

    if "derived" in unknown:
        monkeypatch.setattr(gradients, "_IN_FORMULAS", ())
    call = make_call(5, skips=0, bias=False, matrix_index=True)
    assert_compiles_once(merge, [call | {"count": torch.tensor(count)} for count in (4, 1, 0)], "aot_eager")
