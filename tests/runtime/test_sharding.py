"""DTensors, on two gloo processes that meet in a file. One spawn runs every case."""

import json
import os
import random
import sys
import traceback
from datetime import timedelta
from functools import partial
from itertools import product
from operator import is_
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import moe_finalize
from moe_finalize import ExpertNorm, GateLogit, MoeFinalizeError, SpecialExperts, compat, moe_finalize_routing, moe_sum
from moe_finalize.core.arguments import VENDOR_TENSORS, Arguments, Options
from moe_finalize.core.problem import Scenario
from moe_finalize.kernels.operands import OPERANDS, Operand, Role

from ..cases import make_call, with_special_experts
from ..oracle import assert_same, expected
from ..processes import ROOT, python

if not (dist.is_available() and dist.is_gloo_available()):
    pytest.skip("needs torch.distributed with gloo", allow_module_level=True)

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

CASES = {}
WIDE = ("expanded_x", "x", "x1", "x2", "bias", "special_x", "alpha1", "alpha2", "v")
PER_TOKEN = ("x", "x1", "x2", "scales", "expert_idx", "x1_gate", "special_x")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def case(function):
    CASES[function.__name__] = function
    return function


def full_call(mode, tokens=5, hidden=7, *, flat=False, seed=0):
    """Every operand. Small whole numbers and gates of 0, 0.5 or 1 make each sum exact, in any order."""
    call = make_call(tokens, 3, hidden, min(mode, 2) if mode == 4 else mode, torch.float32, dropped=0.2, seed=seed)
    call = with_special_experts(call, seed=seed)
    call = {
        name: (value * 2).round().clamp(-4, 4) if is_float(value) else value for name, value in leaves(call).items()
    }
    call |= {"x1_gate": torch.tensor([0.0, 200, 0, -200, 0])[:tokens], "routed_scale": 2.0}
    call["expert_map"] = torch.tensor([2, -1, 0])
    count = max(0, call["expanded_x"][..., 0].numel() - 2)
    call["num_valid_rows"] = torch.tensor([count]) if seed % 2 else count
    if seed % 3 == 0:
        call["x1_gate"] = call["x1_gate"][:, None]
    if mode == 4:
        del call["expanded_row_idx"], call["drop_pad_mode"]
        call["x"] = call.pop("expanded_x").nan_to_num(1).view(tokens, 3, hidden)
        call["scales"] = call["scales"].nan_to_num(1)
    elif not flat:
        call["expanded_row_idx"] = call["expanded_row_idx"].view((3, tokens) if mode < 2 else (tokens, 3))
    return call


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def leaves(call):
    special = call.pop("special_experts")._asdict()
    return call | {"special_x": special.pop("x")} | special


def nested(call):
    call = dict(call)
    if "special_x" in call:
        fields = [call.pop(name) for name in ("special_x", *SpecialExperts._fields[1:])]
        call["special_experts"] = SpecialExperts(*fields)
    return call


def merge(call):
    return (moe_sum if "x" in call else moe_finalize_routing)(**nested(call))


def spread(tensor, mesh, placements):
    """Without a collective. The terms of a partial sum differ from rank to rank."""
    part = tensor
    for dim, at in enumerate(placements):
        rank, ranks = mesh.get_local_rank(dim), mesh.size(dim)
        if at.is_shard():
            chunk = -(-part.shape[at.dim] // ranks)
            part = part[(slice(None),) * at.dim + (slice(rank * chunk, (rank + 1) * chunk),)]
        elif at.is_partial():
            part = part + (ranks - 1 if rank == 0 else -1) if at.reduce_op == "avg" or rank == 0 else part * 0 - 1
    part = part.clone(memory_format=torch.contiguous_format)
    return DTensor.from_local(part, mesh, placements, shape=tensor.shape, stride=tensor.contiguous().stride())


def placed(call, mesh, placements):
    """What `placements` does not name is replicated."""
    return {
        name: spread(value, mesh, [placements.get(name, Replicate())]) if torch.is_tensor(value) else value
        for name, value in call.items()
    }


def anywhere(tensor, mesh, rng):
    choices = [Replicate(), *map(Shard, range(tensor.dim())), *([Partial(), Partial("avg")] * is_float(tensor))]
    placements = [rng.choice(choices) for _ in range(mesh.ndim)]
    if Partial() in placements:  # torch refuses two kinds of reduction in one tensor
        placements = [Partial() if at.is_partial() else at for at in placements]
    return spread(tensor, mesh, placements)


def layouts(call):
    """The placements that need no collective, each with that of its result."""
    by_token = dict.fromkeys(PER_TOKEN, Shard(0)) | {"expanded_row_idx": Shard(int(call.get("drop_pad_mode", 2) < 2))}
    yield by_token, Shard(0)
    yield {name: Shard(call[name].dim() - 1) for name in WIDE if name in call}, Shard(1)
    yield dict.fromkeys(("expanded_x", "x"), Partial()), Partial()
    yield dict.fromkeys(("expanded_x", "x", "x1", "bias", "v"), Partial()), Partial()


def derivatives(call, upstream, run=merge, orders=1):
    """The result, its gradients, and those of their squares."""
    inputs = [value.requires_grad_() for value in call.values() if is_float(value)]
    found = [run(call)]
    found += torch.autograd.grad(found[0], inputs, upstream, create_graph=orders > 1)
    if orders > 1:
        squares = [each for each in found[1:] if each.requires_grad]
        found += torch.autograd.grad(squares, inputs, [each.detach() for each in squares], allow_unused=True)
    return [each for each in found if each is not None]


def assert_as_plain(call, sharded, place_upstream, run=merge, orders=1):
    wanted = expected(**nested(call))
    upstream = torch.arange(wanted.numel()).view(wanted.shape) % 5 - 2.0
    found = derivatives(sharded, place_upstream(upstream), run, orders)
    assert_same(found[0].full_tensor(), wanted)
    plain = derivatives({name: v.clone() if is_float(v) else v for name, v in call.items()}, upstream, merge, orders)
    for each, its_plain in zip(found, plain, strict=True):
        assert_same(each.full_tensor(), its_plain)
    return found


@case
def the_three_layouts_need_no_collective(mesh):
    for mode in range(5):
        call = full_call(mode, seed=mode)
        for placements, of_result in layouts(call):
            sharded = placed(call, mesh, placements)
            with CommDebugMode() as collectives:
                assert merge(sharded).placements == (of_result,)
            assert collectives.get_total_counts() == 0
            found = assert_as_plain(call, sharded, partial(spread, mesh=mesh, placements=[Replicate()]))
            for gradient, given in zip(found[1:], filter(is_float, sharded.values()), strict=True):
                assert gradient.placements == (
                    Replicate() if given.placements[0].is_partial() else given.placements[0],
                )


@case
def any_placements(mesh, count=60):
    rng = random.Random(0)
    meshes = [mesh, mesh, init_device_mesh("cpu", (mesh.size() // 2, 2))]
    for seed in range(count):
        tokens, hidden = rng.choice([(5, 7), (4, 6), (1, 7), (5, 1)])  # uneven, even, and empty on a rank
        call = full_call(seed % 5, tokens, hidden, flat=rng.random() < 0.5, seed=seed)
        place = partial(anywhere, mesh=rng.choice(meshes), rng=rng)
        assert_as_plain(call, {name: place(v) if torch.is_tensor(v) else v for name, v in call.items()}, place)


@case
def a_norm_or_a_fused_gate_sees_whole_rows(mesh):
    def with_norm(call):
        norm = ExpertNorm(call["weight"], weight_offset=1.0, weight_first=True)
        return moe_sum(call["x"], x1=call["x1"], expert_idx=call["ids"], expert_norm=norm)

    def with_gate(call):
        return moe_sum(call["x"], x1=call["x1"], x1_gate=GateLogit(call["hidden"], call["weight"]))

    torch.manual_seed(0)
    common, upstream = {"x": torch.randn(5, 2, 7), "x1": torch.randn(5, 7)}, torch.randn(5, 7)
    ids, hidden = torch.randint(3, (5, 2)), torch.randn(5, 7)
    for run, own, of_partial in (
        (with_norm, {"weight": torch.randn(7), "ids": ids}, Replicate()),
        (with_norm, {"weight": torch.randn(3, 7), "ids": ids}, Replicate()),
        (with_gate, {"weight": torch.randn(7), "hidden": hidden}, Partial()),
        (with_gate, {"weight": torch.randn(1, 7), "hidden": hidden}, Partial()),
    ):
        call = common | own
        wanted = derivatives({name: value.clone() for name, value in call.items()}, upstream, run)
        for at, of_result in ((Shard(0), Shard(0)), (Shard(2), Replicate()), (Partial(), of_partial)):
            sharded = placed(call, mesh, {"x": at, "weight": Shard(call["weight"].dim() - 1)})
            found = derivatives(sharded, spread(upstream, mesh, [Replicate()]), run)
            assert found[0].placements == (of_result,)
            torch.testing.assert_close([each.full_tensor() for each in found], wanted)


@case
def the_output_norm_sees_whole_sums(mesh):
    def tail(call, normed=None, **outputs):
        return moe_sum(call["x"], x1=call["x1"], output_norm=moe_finalize.OutputNorm(call["w"], out=normed), **outputs)

    def both_results(call):
        normed, total = tail(call)
        return normed + 2 * total

    torch.manual_seed(0)
    call, upstream = {"x": torch.randn(5, 2, 7), "x1": torch.randn(5, 7), "w": torch.randn(7)}, torch.randn(5, 7)
    wanted = derivatives({name: value.clone() for name, value in call.items()}, upstream, both_results)
    for at, of_result in ((Shard(0), Shard(0)), (Shard(2), Replicate()), (Partial(), Replicate())):
        placements = {"x": at, "w": Shard(0)}
        found = derivatives(placed(call, mesh, placements), spread(upstream, mesh, [Replicate()]), both_results)
        assert found[0].placements == (of_result,)
        torch.testing.assert_close([each.full_tensor() for each in found], wanted)
        for of_outputs, dtype in product((Replicate(), Shard(0), Shard(1)), (torch.float32, torch.float16)):
            sharded = placed(call, mesh, placements | {"x1": of_outputs})
            outputs = spread(torch.ones(5, 7, dtype=dtype), mesh, [of_outputs]), sharded["x1"]
            assert all(map(is_, tail(sharded, outputs[0], out=outputs[1]), outputs))
            plain = tail(call, torch.ones(5, 7, dtype=dtype))
            torch.testing.assert_close([each.full_tensor() for each in outputs], [*plain])


@case
def second_order_gradients(mesh):
    call = full_call(2)
    for placements, _ in layouts(call):
        place = partial(spread, mesh=mesh, placements=[Partial()])
        assert_as_plain(call, placed(call, mesh, placements), place, orders=2)


@case
def second_order_gradients_where_a_rank_has_no_token_or_no_column(mesh):
    """Only some inputs need a gradient, so the ranks agree on the collectives only if their graphs are alike."""
    for tokens, hidden in ((1, 7), (5, 1)):
        call = full_call(2, tokens, hidden)
        for (placements, _), name in product(list(layouts(call))[:2], ("bias", "scales", "x2")):
            found = []
            for given in (placed(call, mesh, placements), dict(call)):
                inputs = [given[each].detach().requires_grad_() for each in ("expanded_x", name)]
                result = merge(given | {"expanded_x": inputs[0], name: inputs[1]})
                first = torch.autograd.grad(result, inputs, result.detach(), create_graph=True)
                again = [each for each in first if each.requires_grad]
                second = torch.autograd.grad(again, inputs, again, allow_unused=True) if again else ()
                found.append([each.full_tensor() if isinstance(each, DTensor) else each for each in (*first, *second)])
            torch.testing.assert_close(*found, equal_nan=True)


@case
def an_empty_flat_index(mesh):
    for at in (Replicate(), Shard(0)):
        rows, index = (spread(each, mesh, [at]) for each in (torch.ones(0, 8), torch.zeros(0).int()))
        for mode in (0, 2):
            assert moe_finalize_routing(rows, index, drop_pad_mode=mode, k=2).shape == (0, 8)
            assert compat.npu_moe_finalize_routing(rows, *[None] * 4, index, None, mode, 2).shape == (0, 8)


@case
def valid_rows_count_from_the_first_token_of_all(mesh):
    for count in range(12):
        for given in (count, torch.tensor(count)):
            call = {"x": torch.ones(5, 2, 1), "num_valid_rows": given}
            assert_same(merge(placed(call, mesh, {"x": Shard(0)})).full_tensor(), expected(**call))


@case
def a_bad_slot_spoils_its_token_alone(mesh):
    call = {"expanded_x": torch.ones(6, 4), "bias": torch.ones(2, 4), "drop_pad_mode": 2}
    call["expanded_row_idx"], call["expert_idx"] = torch.tensor([[[6], [5], [0]], [[0], [1], [2]]])
    for placements, _ in layouts(call):
        assert_same(merge(placed(call, mesh, placements)).full_tensor()[:, 3], torch.tensor([torch.nan, 2, torch.nan]))


@case
def out_keeps_its_placement(mesh):
    call = full_call(2)
    for placements, _ in layouts(call):
        for at in (Replicate(), Shard(0), Shard(1), Partial()):
            sharded = placed(call, mesh, placements | {"x1": at})
            for out in (spread(torch.ones(5, 7).half(), mesh, [at]), sharded["x1"]):
                version = out._version
                assert merge(sharded | {"out": out}) is out
                assert (out.placements, out._version > version) == ((at,), True)
                assert_same(out.full_tensor().float(), expected(**nested(call)))


@case
def every_interface(mesh):
    call = make_call(5, 3, 7, 0, torch.float32)
    rows, index, *_, scales, _ = given = [call[name] for name in VENDOR_TENSORS[:-1]]
    planned = moe_finalize.plan(*given, 0)

    def into_out(*tensors):
        torch.ops.moe_finalize.finalize_out(out := tensors[2].clone(), *tensors, 0)
        return out

    interfaces = [
        torch.inference_mode()(lambda *tensors: moe_finalize_routing(*tensors, 0)),
        planned.run,
        lambda *tensors: torch.ops.moe_finalize.finalize(*tensors, 0),
        into_out,
        lambda rows, index, *rest: moe_finalize.moe_finalize_routing_v1(rows, *rest[:4], index, rest[4]),
        lambda rows, index, *rest: compat.npu_moe_finalize_routing(rows, *rest[:4], index, rest[4]),
    ]
    sharded = [spread(tensor, mesh, [Shard(0)]) for tensor in given]
    for interface in interfaces:
        assert_same(interface(*sharded).full_tensor(), expected(**call))
    found = compat.npu_moe_token_unpermute(sharded[0], sharded[1], sharded[5])
    assert_same(found.full_tensor(), expected(expanded_x=rows, expanded_row_idx=index, scales=scales, drop_pad_mode=2))


@case
def a_zero_scale_has_no_gradient_if_any_column_is_not_finite(mesh):
    call = {"rows": torch.tensor([[1, torch.nan]]), "index": torch.tensor([0]), "probs": torch.zeros(1, 1)}
    rows, index, probs = placed(call, mesh, {"rows": Shard(1)}).values()
    compat.npu_moe_token_unpermute(rows, index, probs.requires_grad_()).sum().backward()
    assert probs.grad.full_tensor().item() == 0


@case
def compiled(mesh):
    call = full_call(4, seed=1)
    place = partial(spread, mesh=mesh, placements=[Replicate()])
    run = torch.compile(merge, backend="aot_eager", fullgraph=True, dynamic=False)
    by_token, _, summed, _ = (placements for placements, _ in layouts(call))
    assert_as_plain(call, placed(call, mesh, summed), place, run)
    with torch.inference_mode():
        sharded = placed(call, mesh, by_token)
        run(sharded | {"out": sharded["x1"]})
        assert_same(sharded["x1"].full_tensor(), expected(**nested(call)))


@case
def a_rank_does_not_load_the_graph_of_another(mesh):
    call = placed({"x": torch.ones(2, 2, 1), "num_valid_rows": 3}, mesh, {"x": Shard(0)})
    torch.compiler.config.cache_key_tag = ""  # as before any other case
    for turn in range(mesh.size()):
        if turn == mesh.get_local_rank():
            found = torch.compile(moe_sum, fullgraph=True)(**call)
        dist.barrier()
    assert found.full_tensor().tolist() == [[2], [1]]


@case
def an_overwritten_operand_is_noticed_if_a_gradient_needs_it(mesh):
    call = {"x": torch.ones(4, 2, 2), "scales": torch.ones(4, 2), "x1": torch.ones(4, 2)}
    for wanted, overwritten in (("scales", "x"), ("x", "scales"), ("x1", "x"), ("scales", "x1")):
        sharded = placed(call, mesh, dict.fromkeys(call, Shard(0)))
        sharded[wanted].requires_grad_()
        total = merge(sharded).sum()
        sharded[overwritten].mul_(5)
        if "x1" in (wanted, overwritten):
            total.backward()
            assert sharded[wanted].grad.full_tensor().eq(1 if wanted == "x1" else 2).all()
        else:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                total.backward()


@case
def what_the_rules_do_not_know(mesh):
    from moe_finalize.runtime.sharding import run_sharded

    def with_norm(local):
        rows = local.tensors["expanded_x"]
        return (rows / rows.abs().amax(-1, keepdim=True) * local.tensors["new"]).sum(1)

    def with_first_tokens(local):
        rows = local.tensors["expanded_x"]
        return rows.sum(1) * (torch.arange(len(rows)) < local.tensors["new"])[:, None]

    rows, options = torch.arange(1.0, 41).view(5, 2, 4), Options(Scenario.TOKEN_ORDER)
    for operand, value, run, of_tokens in (
        (Operand("new", Role.NORM, ("H",), ("float32",)), torch.arange(4.0), with_norm, Shard(0)),
        (Operand("new", Role.ROUTING, ("1",), ("int64",)), torch.tensor([4]), with_first_tokens, Replicate()),
    ):
        call = {"expanded_x": rows, "new": value}
        for at in (Shard(0), Shard(2), Partial()):
            with patch.dict(OPERANDS, new=operand):
                found = run_sharded(Arguments(placed(call, mesh, {"expanded_x": at}), {}, options), run)
            assert found.placements == (of_tokens if at == Shard(0) else Replicate(),)
            assert_same(found.full_tensor(), run(Arguments(call, {}, options)))


@case
def refusals(mesh):
    call = {"expanded_x": torch.ones(6, 8), "expanded_row_idx": torch.arange(6).view(3, 2), "drop_pad_mode": 2}
    sharded, skip = placed(call, mesh, {}), torch.ones(3, 8)
    whole = spread(skip, mesh, [Replicate()])
    for changes, message in (
        ({"x1": skip}, "x1: expected a DTensor, as expanded_x is"),
        ({"expanded_x": call["expanded_x"]}, "expanded_x: expected a DTensor, as expanded_row_idx is"),
        ({"x1": spread(skip, init_device_mesh("cpu", (1, mesh.size())), [Replicate()] * 2)}, "x1: expected the mesh"),
        ({"x1": spread(torch.ones(4, 8), mesh, [Shard(0)])}, r"\(3, 8\), got \(4, 8\)"),
        ({"out": spread(skip, mesh, [Partial("avg")])}, "out: expected the placements"),
        ({"out": whole, "x1": whole.clone().requires_grad_()}, "since x1 requires grad"),
    ):
        with pytest.raises(MoeFinalizeError, match=message):
            merge(sharded | changes)
    assert whole.full_tensor().eq(1).all()
    for function in (moe_finalize.plan, moe_finalize.warmup, moe_finalize.check_indices):
        with pytest.raises(MoeFinalizeError, match=r"a plain dense tensor.*got a DTensor"):
            function(**sharded)
    with pytest.raises(MoeFinalizeError, match=r"expert_idx: .*full_tensor"):
        moe_finalize.route(sharded["expanded_row_idx"], 6)
    first_alone = DeviceMesh("cpu", [0])
    if dist.get_rank() > 0:
        with pytest.raises(MoeFinalizeError, match="a mesh that holds this rank"):
            moe_sum(DTensor.from_local(torch.ones(1, 1, 1), first_alone))


@case
def the_example_in_the_docs(mesh):
    example = (ROOT / "docs/examples/sharded.py").read_text(encoding="utf-8")
    exec(compile(example, "sharded.py", "exec"), namespace := {"__name__": "example"})
    namespace["layer"](mesh)


def run_cases(rank, ranks, folder):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    mesh, outcomes = init_device_mesh("cpu", (ranks,)), {}
    for name, function in CASES.items():
        try:
            function(mesh)
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


# One test, or each of pytest-xdist's workers would spawn its own pair.
def test_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(run_cases, (2, tmp_path), nprocs=2)
    outcomes = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    failures = [f"{name}: {text}" for rank in outcomes for name, text in rank.items() if text != "passed"]
    assert not failures, "\n".join(failures)
    assert [list(rank) for rank in outcomes] == [list(CASES)] * 2


@pytest.mark.parametrize("rank", range(4))
def test_valid_rows_where_two_dimensions_of_the_mesh_divide_the_tokens(rank):
    """The call needs no collective, so one process can be each of the four ranks."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
    try:
        rows = spread(torch.ones(5, 2, 1), init_device_mesh("cpu", (2, 2)), [Shard(0)] * 2)
        tokens = ([0, 1], [2], [3], [4])[rank]
        for count in range(11):
            wanted = expected(x=torch.ones(5, 2, 1), num_valid_rows=count)
            assert_same(moe_sum(rows, num_valid_rows=count).to_local(), wanted[tokens])
    finally:
        dist.destroy_process_group()


def test_plain_calls_do_not_load_dtensor():
    program = """if True:
        import sys, torch, moe_finalize.compat
        moe_finalize.moe_sum(torch.ones(1, 1, 1, requires_grad=True))
        print("torch.distributed.tensor" in sys.modules)
    """
    assert python("-c", program, cwd=ROOT) == "False\n"
