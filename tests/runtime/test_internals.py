"""The public ways, which a later torch or Triton gets if it has renamed a private name."""

import pytest
import torch
import triton

from moe_finalize import moe_finalize_routing, moe_sum
from moe_finalize.backends import triton_internals
from moe_finalize.core import torch_internals
from moe_finalize.plans import cache

from .. import oracle
from ..cases import laid_out, make_call, with_special_experts
from ..processes import ROOT, python
from ..refusals import INVALID, TILING, refusal

CALLS = [
    make_call(),
    make_call(5, mode=1, dropped=0.3),
    with_special_experts(make_call(mode=0)) | {"routed_scale": 2.5, "num_valid_rows": 4},
]


def check_all(backend):
    for call in CALLS * 2:
        oracle.assert_same(moe_finalize_routing(**call, backend=backend), oracle.expected(**call))


@pytest.mark.toolchain
def test_the_supported_versions_pass_every_probe(fake_gpu, monkeypatch):
    assert torch_internals._guards_work()
    assert not torch_internals.is_watched()
    assert torch_internals.below_autograd
    assert torch_internals.allocator(torch.device("cpu")).__name__ != "public"
    check_all("cuda")
    # Neither the public launch nor the launcher's Python half is used.
    monkeypatch.setattr(type(fake_gpu.compiled[0]), "__getitem__", None)
    monkeypatch.setattr(type(fake_gpu.compiled[0].run), "__call__", None)
    check_all("cuda")


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_first_call_inside_a_transform_does_not_spoil_the_probe(needs_gradient, empty_cache):
    torch_internals._guards_work.cache_clear()
    rows = torch.ones(1, 2, 4, requires_grad=needs_gradient)
    for _ in range(2):
        assert torch.vmap(lambda x: x * moe_sum(rows))(torch.ones(3, 1, 4)).eq(2).all()
        assert moe_sum(rows).requires_grad == needs_gradient
    assert torch_internals._guards_work()


@pytest.mark.toolchain
@pytest.mark.parametrize("change", ["source", "hooks", "inner launcher"])
def test_a_triton_that_is_built_otherwise_launches_all_the_same(fake_gpu, monkeypatch, change):
    if change == "source":  # it takes no notice of a replaced source
        stays = property(
            lambda kernel: kernel.__dict__["kept"], lambda kernel, src: vars(kernel).setdefault("kept", src)
        )
        monkeypatch.setattr(triton.compiler.CompiledKernel, "src", stays, raising=False)
    elif change == "hooks":
        monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", lambda metadata: None)
    else:
        monkeypatch.setattr(triton_internals, "_inner_launcher", lambda *arguments: None)
    public, real = [], triton_internals._public_launch
    monkeypatch.setattr(triton_internals, "_public_launch", lambda *arguments: public.append(1) or real(*arguments))
    check_all("cuda")
    assert len(public) == (0 if change == "inner launcher" else len(CALLS))
    assert len(fake_gpu.launches) == 2 * len(CALLS)


@pytest.mark.ascend
def test_the_public_launch_on_ascend(fake_npu, monkeypatch):
    monkeypatch.setattr(triton_internals, "_direct_launch", lambda *arguments: None)
    check_all("ascend")


@pytest.mark.toolchain
@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("how", ["added", "assigned"])
def test_a_profilers_hooks_see_even_a_warm_call(fake_gpu, monkeypatch, hook, how):
    check_all("cuda")
    seen, chain = [], getattr(triton.knobs.runtime, hook)

    def note(metadata):
        seen.append(metadata.get()["name"])

    chain.add(note) if how == "added" else monkeypatch.setattr(triton.knobs.runtime, hook, note)
    try:
        check_all("cuda")
    finally:
        chain.remove(note)
    assert seen == ["finalize_dropless_row", "finalize_drop_pad_column", "finalize_dropless_column"] * 2


def test_without_torchs_guards_a_plan_tells_the_same_forms_apart(runner, monkeypatch, empty_cache):
    monkeypatch.setattr(torch_internals, "_guards_work", lambda: False)
    for tokens in (3, 4):
        runner.check(make_call(tokens))
    assert [len(plans) for plans in cache.shared.plans.values()] == [1]
    call = make_call()
    runner.check(call | {"x1": laid_out(call["x1"], "padded")})
    runner(**call)
    assert refusal(runner, **call | {"x1": call["x1"].half()}) == (INVALID, "x1")
    assert refusal(runner, **call | {"x1": call["x1"][:, :8]}) == (TILING, "x1")
    assert refusal(runner, **call | {"x1": "x1"}) == (INVALID, "x1")


def test_a_torch_without_any_of_the_private_names():
    program = """if True:
        import operator, torch
        real = operator.attrgetter
        def attrgetter(*paths):  # torch itself needs the names, so they are hidden from our look-up alone
            return real(*(path.replace("_C.", "_renamed.") for path in paths))
        operator.attrgetter = attrgetter
        import moe_finalize
        from moe_finalize.core import torch_internals
        assert torch_internals.is_watched() and not torch_internals.below_autograd
        for tokens in (2, 3, 3):
            rows = torch.ones(tokens, 2, 4, requires_grad=True)
            out = moe_finalize.moe_sum(rows, routed_scale=3.0)
            out.sum().backward()
            print(out.unique().tolist(), rows.grad.unique().tolist(), moe_finalize.moe_sum(rows.detach()).sum().item())
    """
    assert python("-c", program, cwd=ROOT).splitlines() == [f"[6.0] [3.0] {total}" for total in (16.0, 24.0, 24.0)]
