"""`output_norm` through plans, the operators, the compiler, gradients and the tools."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from moe_finalize import NormedTotal, OutputNorm, Workload, moe_finalize_routing, moe_sum, plan, tune, warmup
from moe_finalize.tools.cli import main

from .. import oracle
from ..kernels.test_row_sums import random
from ..refusals import INVALID, NULL, TILING, refusal

ROWS, SCALES, SHARED, RESIDUAL, WEIGHT = random(3, 2, 16), random(3, 2), random(3, 16), -random(3, 16) / 2, random(16)


def tail(rows, scales, shared, residual, weight, **keywords):
    return moe_sum(rows, scales, shared, residual, output_norm=OutputNorm(weight, 1e-3, 1.0), **keywords)


def plain_tail(rows, scales, shared, residual, weight):
    total = shared + residual + (rows * scales[..., None]).sum(1)
    return torch.nn.functional.rms_norm(total, total.shape[1:], weight + 1, 1e-3), total


def test_a_plan_fixes_the_weight_the_numbers_and_the_dtype():
    norm = OutputNorm(WEIGHT, 1e-3, 1.0)
    run = plan(ROWS, output_norm=norm._replace(out=torch.empty(3, 16).half())).run
    wanted = moe_sum(ROWS, output_norm=norm)
    for out in (None, torch.empty(3, 16).half(), None):
        normed, total = run(ROWS, None, output_norm=norm._replace(out=out))
        oracle.assert_same(normed, wanted.normed.half())
        oracle.assert_same(total, wanted.total)
    for changes, expected in [
        ({"eps": 1e-6}, (TILING, "output_norm")),
        ({"weight_offset": 0.0}, (TILING, "output_norm")),
        ({"weight": None}, (NULL, "output_norm.weight")),
        ({"out": torch.empty(3, 16)}, (INVALID, "output_norm.out")),
    ]:
        assert refusal(run, ROWS, None, output_norm=norm._replace(**changes)) == expected
    assert refusal(plan(ROWS).run, ROWS, None, output_norm=OutputNorm())[0] == TILING


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["normed", "total", "both"])
@pytest.mark.parametrize("way", ["eager", "twice", "compiled"])
def test_both_results_have_the_plain_formulas_gradients(used, way):
    leaves = [tensor.clone().requires_grad_() for tensor in (ROWS, SCALES, SHARED, RESIDUAL, WEIGHT)]

    def gradients(function):
        results = function(*leaves)
        loss = sum((results[i] * random(3, 16) * (i + 1)).square().sum() for i in used)
        found = torch.autograd.grad(loss, leaves, create_graph=way == "twice", materialize_grads=True)
        if way == "twice":
            return torch.autograd.grad(sum(each.square().sum() for each in found), leaves, materialize_grads=True)
        return found

    ours = torch.compile(tail, backend="aot_eager", fullgraph=True) if way == "compiled" else tail
    torch.testing.assert_close(gradients(ours), gradients(plain_tail), rtol=1e-3, atol=1e-3)


def test_the_rounding_passes_the_gradient_on_and_an_unused_norm_adds_no_nan():
    rows = ROWS.bfloat16().requires_grad_()
    (found,) = torch.autograd.grad((moe_sum(rows, output_norm=OutputNorm()).normed * WEIGHT).sum(), rows)
    exact = rows.detach().float().requires_grad_()
    (wanted,) = torch.autograd.grad((torch.nn.functional.rms_norm(exact.sum(1), (16,), eps=1e-6) * WEIGHT).sum(), exact)
    torch.testing.assert_close(found.float(), wanted, rtol=0.05, atol=0.02)
    empty = torch.zeros(1, 1, 4, requires_grad=True)
    assert torch.autograd.grad(moe_sum(empty, output_norm=OutputNorm(eps=0.0)).total.sum(), empty)[0].eq(1).all()


def test_compiled_with_the_residual_and_the_shared_output_as_its_outputs():
    def in_place(rows, scales, shared, residual):
        shared = shared * 1  # made inside the graph, as a shared expert's output is
        norm = OutputNorm(WEIGHT, 1e-3, 1.0, out=shared)
        normed, total = moe_sum(rows, scales, shared, residual, out=residual, output_norm=norm)
        return normed + 0, total

    compiled = torch.compile(in_place, fullgraph=True, dynamic=True)
    for tokens in (3, 2):
        inputs = [tensor[:tokens].clone() for tensor in (ROWS, SCALES, SHARED, RESIDUAL)]
        wanted = tail(*inputs, WEIGHT)
        torch.testing.assert_close(compiled(*inputs), tuple(wanted), rtol=0, atol=0)
        oracle.assert_same(inputs[3], wanted.total)


def test_compiled_outputs_that_are_rows_of_one_workspace():
    def merges(rows, workspace):
        moe_sum(rows, x1=workspace[0], out=workspace[1], output_norm=OutputNorm(WEIGHT, out=workspace[2]))
        moe_sum(rows, out=workspace[3])

    compiled = torch.compile(merges, fullgraph=True, dynamic=True)
    found, wanted = (RESIDUAL.repeat(4, 1, 1) for _ in range(2))
    compiled(ROWS, found)
    merges(ROWS, wanted)
    oracle.assert_same(found, wanted)


def test_a_compiled_output_at_the_start_of_its_storage_takes_no_copy():
    def merge(rows, workspace):
        moe_sum(rows, out=workspace[: rows.shape[0]])

    graph = make_fx(merge, tracing_mode="symbolic")(ROWS, torch.zeros(9, 16)).code
    assert ("finalize_out" in graph, "copy" in graph) == (True, False)


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_serves_any_n(strict, tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, rows, residual):
            return moe_sum(rows, x1=residual, output_norm=OutputNorm(eps=0.5))

    tokens = {0: torch.export.Dim("tokens")}
    program = torch.export.export(Layer(), (ROWS, RESIDUAL), dynamic_shapes=(tokens, tokens), strict=strict)
    assert "finalize_normed" in str(program.graph)
    torch.export.save(program, tmp_path / "layer.pt2")
    program = torch.export.load(tmp_path / "layer.pt2")
    inputs = ROWS.repeat(2, 1, 1), RESIDUAL.repeat(2, 1)
    torch.testing.assert_close(program.module()(*inputs), Layer()(*inputs), rtol=0, atol=0)


def test_the_operators_pass_torchs_checks():
    operators, inputs = torch.ops.moe_finalize, (1e-3, 1.0, ROWS, None)
    for operator, arguments in (
        (operators.finalize_normed, (WEIGHT.clone().requires_grad_(), *inputs)),
        (operators.finalize_normed_out, (torch.empty(3, 16), torch.empty(3, 16), WEIGHT, *inputs)),
    ):
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}
    assert "output_" not in str(operators.finalize.default._schema) + str(operators.finalize_out.default._schema)


def test_under_vmap_and_functionalize():
    def into_a_buffer(rows):
        return moe_sum(rows, output_norm=OutputNorm(WEIGHT, out=torch.empty_like(rows[:, 0])))

    wanted = into_a_buffer(ROWS)
    for found in (
        torch.func.functionalize(into_a_buffer)(ROWS),
        [each[1] for each in torch.vmap(into_a_buffer)(ROWS.expand(2, -1, -1, -1))],
    ):
        torch.testing.assert_close(tuple(found), tuple(wanted), rtol=0, atol=0)
    narrow = torch.func.functionalize(lambda rows: moe_sum(rows, output_norm=OutputNorm(out=rows[:, 0].half())))
    assert refusal(narrow, ROWS) == (INVALID, "output_norm.out")


@pytest.mark.toolchain
def test_one_launch_and_no_compilation_after_warmup(fake_gpu):
    def call(tokens):
        return Workload(512, 2, tokens, skips=2, output_norm="weighted", experts=4).arguments("cpu")

    warmup(**call(2), backend="cuda", max_tokens=40)
    compiled = len(fake_gpu.compiled)
    for count, tokens in enumerate((1, 5, 40), 1):
        assert type(moe_finalize_routing(**call(tokens), backend="cuda")) is NormedTotal
        assert (len(fake_gpu.launches), len(fake_gpu.compiled)) == (count, compiled)


@pytest.mark.toolchain
def test_a_call_is_tuned_and_found_again(tables, capsys):
    norm = OutputNorm(torch.ones(8), out=torch.empty(1, 8).half())
    (outcome,) = tune(moe_sum, torch.ones(1, 1, 8), output_norm=norm, backend="interpreter").outcomes
    assert (outcome.key.inputs, outcome.workloads[0].dtypes) == (
        "output_eps output_weight",
        (("normed", torch.float16),),
    )
    flags = "--hidden 8 --top-k 1 --tokens 1 --mode sum --scales none --dtype float32"
    assert main(["explain", "--target", "interpreter", *flags.split(), "--output-norm", "weighted"]) == 0
    assert "config from: the user table" in capsys.readouterr().out
