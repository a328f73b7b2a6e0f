"""The operator under compilers and tracers."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from moe_finalize import (
    Mode,
    MoeFinalizeError,
    SpecialExperts,
    Workload,
    compat,
    moe_finalize_routing,
    moe_sum,
    plan,
)
from moe_finalize.core.keywords import arguments_of
from moe_finalize.runtime import operator as library

from .. import oracle
from ..cases import EXTRAS, NAN, ints, laid_out, make_call
from ..refusals import INVALID, TILING, refusal
from .test_gradients import leaves

ALL_EXTRAS = EXTRAS[-2]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def test_a_watched_plan_still_refuses_other_shapes():
    run = plan(torch.ones(4, 8), ints([0, 1, 2, 3])).run
    assert refusal(make_fx(lambda rows, index: run(rows, index)), torch.ones(2, 8), ints([0, 1])) == (
        TILING,
        "expanded_x",
    )


def test_a_tangent_is_refused_not_dropped():
    call = make_call()
    moe_finalize_routing(**call)
    with forward_ad.dual_level():
        call["x1"] = forward_ad.make_dual(call["x1"], call["x2"])
        assert refusal(moe_finalize_routing, **call) == (INVALID, "x1")


@pytest.mark.parametrize("extras", [{}, ALL_EXTRAS, {"mode": 4}], ids=["plain", "extras", "sum"])
@pytest.mark.parametrize("into_out", [False, True])
def test_opcheck(extras, into_out, monkeypatch):
    call = Workload(16, 2, 3, dtype=torch.float32, bias=True, skips=2, experts=4, **extras).arguments("cpu")
    seen = []
    with monkeypatch.context() as patch:
        patch.setitem(library._operators, ("out",) if into_out else (), lambda *arguments: seen.append(arguments))
        library.call_operator(arguments_of(**call | {"out": torch.empty(3, 16)} if into_out else leaves(call)[0]))
    operators = torch.ops.moe_finalize
    results = torch.library.opcheck((operators.finalize_out if into_out else operators.finalize).default, *seen)
    assert set(results.values()) == {"SUCCESS"}


def test_the_operator_takes_keywords_and_defaults():
    call = make_call()
    oracle.assert_same(torch.ops.moe_finalize.finalize(**call), oracle.expected(**call))
    torch.ops.moe_finalize.finalize_out(out := torch.empty(3, 24), **call, routed_scale=2.0)
    oracle.assert_same(out, oracle.expected(**call, routed_scale=2.0, out_dtype=torch.float32))


def test_inductor_compiles_every_interface_once_for_any_n():
    def merges(call, flat):
        rows, index, x1, scales = call["expanded_x"], call["expanded_row_idx"], call["x1"], call["scales"]
        special = SpecialExperts(x1, copy=(1, 3))
        in_place = x1 * 2
        moe_finalize_routing(rows, index, in_place, drop_pad_mode=2, out=in_place, num_valid_rows=rows.shape[0] - 1)
        return (
            moe_finalize_routing(**call) * 2,
            in_place,
            moe_finalize_routing(
                rows, flat, drop_pad_mode=Mode.DROPLESS_COLUMN, k=2, x1=x1, x1_gate=scales[:, 0], routed_scale=2.5
            ),
            moe_sum(rows.view(-1, 2, 24), scales, expert_idx=call["expert_idx"], special_experts=special),
            compat.npu_moe_finalize_routing(rows, x1, None, None, scales, flat, None),
            compat.npu_moe_token_unpermute(rows, flat, scales),
        )

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(merges, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (5, 7, 40, 300):
        call = make_call(tokens, matrix_index=True)
        flat = call["expanded_row_idx"].flatten().clone()
        for found, wanted in zip(compiled(call, flat), merges(call, flat), strict=True):
            oracle.assert_same(found, wanted)
    assert counter.frame_count == 1


def test_a_compiled_plan():
    call = make_call(mode=0)
    del call["drop_pad_mode"]
    run = plan(**call, drop_pad_mode=0).run
    oracle.assert_same(
        torch.compile(lambda: run(**call), backend="aot_eager", fullgraph=True)(), oracle.expected(**call)
    )


class Merge(torch.nn.Module):
    def forward(self, rows, index, scales):
        return moe_finalize_routing(rows, index, scales=scales, drop_pad_mode=2, backend="interpreter")


def export(strict):
    def trace(module, example):
        tokens = torch.export.Dim("tokens")
        shapes = ({0: torch.export.Dim("rows")}, {0: tokens}, {0: tokens})
        return torch.export.export(module, example, dynamic_shapes=shapes, strict=strict).module()

    return trace


JIT_TRACE = pytest.param(
    lambda module, example: torch.jit.trace(module, example),
    marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace"),
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [export(True), export(False), lambda module, example: make_fx(module)(*example), JIT_TRACE],
    ids=["export-strict", "export", "make_fx", "jit"],
)
def test_tracers_record_the_call_even_with_a_warm_cache(trace):
    example, later = (
        tuple(make_call(tokens, matrix_index=True)[name] for name in ("expanded_x", "expanded_row_idx", "scales"))
        for tokens in (3, 5)
    )
    Merge()(*example)
    oracle.assert_same(trace(Merge(), example)(*later), Merge()(*later))


def test_autocast_and_inference_mode_change_nothing(runner):
    call = make_call(dtype=torch.float32)
    with torch.autocast(torch.device(runner.device).type, torch.bfloat16), torch.inference_mode():
        runner.check(call)


def test_meta_and_fake_tensors():
    call = Workload(16, 2, 3, **ALL_EXTRAS).arguments("meta")
    out = moe_finalize_routing(**call, out_dtype=torch.float16)
    assert (out.shape, out.dtype, out.is_meta) == ((3, 16), torch.float16, True)
    assert moe_finalize_routing(**call, out=out) is out
    with FakeTensorMode():
        assert moe_sum(torch.empty(3, 2, 16)).shape == (3, 16)
        assert refusal(moe_sum, torch.empty(3, 2, 16), torch.empty(3, 3)) == (TILING, "scales")


def test_a_lazily_negated_view_is_read_as_its_values(runner):
    call = make_call(dtype=torch.float32)
    runner.check(call | {"x1": laid_out(call["x1"], "every_other")})  # the same strides, cached
    moved = runner.move(call)
    negated = torch.complex(moved["x2"], -moved["x1"]).conj().imag
    assert negated.is_neg()
    oracle.assert_same(runner(**moved | {"x1": negated}), oracle.expected(**call))


class TestCompat:
    @pytest.mark.parametrize("mode", range(4))
    def test_finalize_routing(self, mode):
        call = make_call(4, 3, mode=mode, dropped=0.2)
        order = [call[name] for name in ("expanded_x", "x1", "x2", "bias", "scales", "expanded_row_idx")]
        for keyword in ("export_for_source_row", "expert_for_source_row"):
            out = compat.npu_moe_finalize_routing(*order, **{keyword: call["expert_idx"]}, drop_pad_mode=mode, k=7)
            oracle.assert_same(out, oracle.expected(**call))

    @pytest.mark.parametrize(("mode", "wanted"), [(0, [1, 6]), (None, [1, 6]), (2, [3, 4])])
    def test_any_row_count_and_an_index_past_the_end(self, mode, wanted):
        rows, index = torch.tensor([[1.0], [2.0], [4.0]]), ints([0, 1, 3, 2])
        out = compat.npu_moe_finalize_routing(rows, None, None, None, None, index, None, mode, 2)
        assert out.flatten().tolist() == wanted

    def test_unpermute(self):
        rows = torch.tensor([[1.0], [NAN], [4.0]], dtype=torch.bfloat16)
        probs = torch.tensor([[0.5, 0.0], [2.0, 1.0], [1.0, -0.0]])
        out = compat.npu_moe_token_unpermute(rows, ints([0, 1, 2, 3, -1, 1]), probs, restore_shape=torch.Size([3, 1]))
        assert (out.flatten().tolist(), out.dtype) == ([0.5, 8, 0], torch.bfloat16)
        assert compat.npu_moe_token_unpermute(rows, ints([2, 0])).flatten().tolist() == [4, 1]

    def test_a_zero_probability_drops_its_slot_in_the_kernels(self, runner):
        call = runner.move({"rows": torch.tensor([[3.0], [NAN]]), "index": ints([[0, 1, 1]] * 2)})
        call |= runner.move({"probs": torch.tensor([[1e-40, 0.0, -0.0], [-2.0, 0.0, -0.0]])})
        out = torch.ops.moe_finalize.finalize(
            call["rows"],
            call["index"],
            scales=call["probs"],
            drop_pad_mode=2,
            backend=runner.backend,
            drops_zero_scales=True,
        )
        oracle.assert_same(out, torch.tensor([[1e-40], [-2.0]]) * 3)

    def test_refusals_use_the_vendors_names(self):
        rows, index, unpermute = torch.ones(4, 8), ints([0, 1, 2, 3]), compat.npu_moe_token_unpermute
        assert refusal(unpermute, rows, index, padded_mode=True) == (INVALID, "padded_mode")
        assert refusal(unpermute, rows[None], index) == (TILING, "permuted_tokens")
        assert refusal(unpermute, rows, index.view(2, 2)) == (TILING, "sorted_indices")
        assert refusal(unpermute, rows, index, torch.ones(4)) == (TILING, "probs")
        assert refusal(unpermute, rows, index, torch.ones(4, 0)) == (TILING, "probs")
        finalize = compat.npu_moe_finalize_routing
        assert refusal(finalize, rows, None, rows, None, None, index, None) == (TILING, "skip1")
        assert refusal(finalize, rows, None, None, None, None, index, None, k=3) == (TILING, "expanded_src_to_dst_row")
        assert refusal(finalize, rows, None, None, None, None, index, None, 4) == (TILING, "drop_pad_mode")


@pytest.mark.parametrize("mode", ["2-D", "1-D"])
def test_two_sizes_known_only_at_run_time_are_compared_then(mode):
    def merge(rows, index, scales, counts):
        some, others = counts.tolist()
        torch._check(some >= 0), torch._check(others >= 0)
        if mode == "1-D":
            rows, index = rows[: 2 * some], index.flatten()[: 2 * some]
        return moe_finalize_routing(
            rows, index if mode == "1-D" else index[:some], scales=scales[:others], drop_pad_mode=2
        )

    compiled = torch.compile(merge, backend="aot_eager", fullgraph=True)
    given = (torch.ones(6, 8), torch.arange(6).view(3, 2), torch.ones(3, 2))
    assert compiled(*given, torch.tensor([2, 2])).tolist() == [[2] * 8] * 2
    with pytest.raises(MoeFinalizeError, match="expanded_row_idx"):
        compiled(*given, torch.tensor([3, 2]))
