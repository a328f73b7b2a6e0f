"""What test_recipe.py runs in its copy, which has the skip `x3`, the bias `bias2` and the output `copy_out`."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from moe_finalize import ExpertNorm, Workload, check_indices, moe_finalize_routing, moe_sum, plan
from moe_finalize.tools.cli import main

from . import oracle
from .cases import NAN, laid_out, make_call, with_special_experts
from .refusals import INVALID, TILING, refusal

N, K, H, E = 3, 2, 136, 3


def new_inputs(x3_dtype=torch.float32, bias2_dtype=torch.float16):
    generator = torch.Generator().manual_seed(1)
    x3, bias2 = torch.randn(N, H, generator=generator), torch.randn(E, H, generator=generator)
    return {"x3": x3.to(x3_dtype), "bias2": bias2.to(bias2_dtype)}


def as_the_oracle_knows_it(call):
    """The same fp32 additions in the same order, with what comes before each new operand already added."""
    call = dict(call)
    x3, bias2, bias = call.pop("x3"), call.pop("bias2"), call.get("bias")
    skips = sum(call.pop(name).float() for name in ("x1", "x2") if name in call)
    call |= {"x1": skips + x3.float(), "bias": bias2}
    if bias is not None:
        index, ids, rows = call["expanded_row_idx"], call["expert_idx"], call["expanded_x"].float().clone()
        rows[index[index >= 0]] += bias[ids[index >= 0]]
        call["expanded_x"] = rows
    return call


def check(runner, call, out_dtype, copy_dtype):
    total = oracle.expected(**as_the_oracle_knows_it(call), out_dtype=torch.float32)
    guarded = torch.full((N, H + 8), 7.0, dtype=copy_dtype)
    moved = runner.move(call | {"copy_out": guarded[:, :H], "guarded": guarded})
    guarded = moved.pop("guarded")
    for _ in ("cold", "warm"):
        oracle.assert_same(
            moe_finalize_routing(**moved, out_dtype=out_dtype, backend=runner.backend), total.to(out_dtype)
        )
        oracle.assert_same(guarded, torch.nn.functional.pad(total.to(copy_dtype), (0, 8), value=7.0))


def test_in_the_rows_dtype_and_layout(runner):
    call = make_call(N, K, H, matrix_index=True, dropped=0.3) | new_inputs(torch.bfloat16, torch.bfloat16)
    check(runner, call, torch.bfloat16, torch.bfloat16)


@pytest.mark.parametrize("odd_one", ["x3", "bias2", "copy_out"])
def test_one_operand_in_another_dtype(runner, odd_one):
    if runner.compiles:
        pytest.skip("the next test compiles mixed dtypes")
    dtypes = dict.fromkeys(("x3", "bias2", "copy_out"), torch.bfloat16) | {odd_one: torch.float32}
    call = make_call(N, K, H, matrix_index=True) | new_inputs(dtypes["x3"], dtypes["bias2"])
    check(runner, call, torch.bfloat16, dtypes["copy_out"])


def test_alone_in_mixed_dtypes_and_layouts_with_an_id_outside_the_new_bias(runner):
    call = with_special_experts(make_call(N, K, H, skips=0, matrix_index=True), ("copy",))
    x3, bias2 = new_inputs().values()
    call |= {"bias": None, "x3": laid_out(x3, "transposed"), "bias2": laid_out(bias2, "odd_padded")}
    call["expert_idx"][0, 0], call["expanded_row_idx"][0, 0] = 10**6, 0
    assert oracle.expected(**as_the_oracle_knows_it(call))[0].isnan().all()
    check(runner, call, torch.float16, torch.float32)
    assert refusal(check_indices, **call) == (INVALID, "expert_idx")


def test_under_a_norm_and_with_each_output_in_a_skips_place(runner):
    call = make_call(N, K, H, dtype=torch.float32, matrix_index=True) | new_inputs() | {"expert_norm": ExpertNorm()}
    wanted = oracle.expected(**as_the_oracle_knows_it(call))
    moved = runner.move(call)
    moe_finalize_routing(**moved, out=moved["x3"], copy_out=moved["x1"], backend=runner.backend)
    torch.testing.assert_close(moved["x3"].cpu(), wanted)
    oracle.assert_same(moved["x1"], moved["x3"])


def test_refusals():
    call, spare = make_call(N, K, H, matrix_index=True) | new_inputs(), torch.zeros(N, H)
    moe_finalize_routing(**call, out=torch.zeros(N, H), copy_out=spare)  # so that the overlaps below meet a warm plan
    for changes, wanted in [
        ({"x3": call["x3"][:2]}, (TILING, "x3")),
        ({"x3": call["x3"].double()}, (INVALID, "x3")),
        ({"bias2": call["bias2"][:2]}, (TILING, "bias2")),
        ({"bias": None, "expert_idx": None}, (TILING, "expert_idx")),
        ({"copy_out": spare[:, :8]}, (TILING, "copy_out")),
        ({"copy_out": laid_out(spare, "transposed")}, (INVALID, "copy_out")),
        ({"copy_out": call["bias2"]}, (INVALID, "copy_out")),
        ({"copy_out": spare, "out": spare}, (INVALID, "out")),
        ({"copy_out": spare, "x3": call["x3"].clone().requires_grad_()}, (INVALID, "copy_out")),
    ]:
        assert refusal(moe_finalize_routing, **call | changes) == wanted


def test_a_plan_and_a_traced_program_write_the_new_output():
    rows, x3 = torch.ones(N, K, H), torch.ones(N, H)

    def merge(copy_out):
        return moe_sum(rows, x3=x3, copy_out=copy_out)

    planned = plan(rows, x3=x3, copy_out=torch.empty(N, H))
    compiled = torch.compile(merge, backend="aot_eager", fullgraph=True)
    for function in (merge, compiled, lambda copy_out: planned.run(rows, None, x3=x3, copy_out=copy_out)):
        copy_out = torch.full((N, H), NAN)
        assert function(copy_out).eq(3).all()
        assert copy_out.eq(3).all()
        assert copy_out._version > 0
    assert "(Tensor(a!) copy_out, Tensor(b!) out, " in str(torch.ops.moe_finalize.finalize_copy_out_out.default._schema)
    assert "copy_out" not in str(torch.ops.moe_finalize.finalize_out.default._schema)


@pytest.mark.parametrize("derived", [False, True])
def test_gradients(derived):
    ids = torch.tensor([[0, 1], [2, 0], [1, 1]])
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((N, K, H), (N, K), (N, H), (E, H))]
    rows, scales, x3, bias2 = leaves
    ours = moe_sum(rows, scales, expert_idx=ids, x3=x3, bias2=bias2)
    plain, upstream = x3 + ((rows + bias2[ids]) * scales[..., None]).sum(1), torch.randn(N, H)
    found = torch.autograd.grad(ours, leaves, upstream, create_graph=derived)
    torch.testing.assert_close(found, torch.autograd.grad(plain, leaves, upstream), rtol=1e-4, atol=1e-4)


def test_dtensors():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        rows = distribute_tensor(torch.ones(N, K, H), mesh, [Shard(2)])
        x3 = distribute_tensor(torch.ones(N, H), mesh, [Replicate()])
        result = moe_sum(rows, x3=x3)
        assert result.placements == (Shard(1),)
        assert result.full_tensor().eq(3).all()
        assert refusal(moe_sum, rows, copy_out=x3) == (INVALID, "copy_out")
    finally:
        dist.destroy_process_group()


def test_workloads_and_flags(capsys):
    workload = Workload(H, K, inputs=("x3", "bias2", "copy_out"), dtypes=(("x3", torch.float32),), experts=4)
    assert Workload.like(workload.problem()).problem() == workload.problem()
    assert main(["explain", "--hidden", "64", "--top-k", "2", "--tokens", "1", "--with", "x3", "bias2"]) == 0
    assert "with bias2 scales x3" in capsys.readouterr().out
