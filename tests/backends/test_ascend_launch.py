"""The device side of the `ascend` back end, on a fake NPU. The `runner` fixture checks its results."""

import ctypes
import re

import pytest
import torch
import triton

from moe_finalize import MoeFinalizeError, moe_finalize_routing, plan, warmup
from moe_finalize.backends import selection
from moe_finalize.backends.chips import CHIPS
from moe_finalize.core.checks import checked_problem
from moe_finalize.core.keywords import arguments_of
from moe_finalize.tuning.workload import Workload

from .. import oracle
from ..cases import laid_out, make_call, tensor_names
from ..conftest import ascend, needs_npu
from ..kernels.test_row_sums import assert_within_bound, with_gate, with_norm
from ..runners import Runner

HOST = Runner("ascend")


def test_missing_torch_npu_or_triton_ascend_says_what_to_install(monkeypatch):
    monkeypatch.delattr(torch, "npu", raising=False)
    with pytest.raises(MoeFinalizeError, match=r"\[ascend\].*torch_npu"):
        HOST(**make_call())
    monkeypatch.setattr(selection, "find_spec", lambda name: None if "ascend" in name else name)
    with pytest.raises(MoeFinalizeError, match=r"triton-ascend.*\[ascend\]"):
        selection.load_triton("ascend")


@ascend
def test_missing_cann_says_what_to_install(fake_npu, monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH")
    with pytest.raises(MoeFinalizeError, match=r"CANN toolkit.*set_env\.sh"):
        HOST(**make_call())


@ascend
@pytest.mark.parametrize("chip", ["Ascend910B2", "Ascend910_9382", "Ascend950PR_9579"])
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 7168), (3, 4099), (33, 4099), (2, 7)])
def test_split_tiles_and_tails_in_place(fake_npu, chip, tokens, hidden):
    fake_npu.arch, fake_npu.vector_cores = chip, 48
    call = make_call(tokens, 3, hidden, 1, index=torch.int64, dropped=0.4)
    call["expanded_x"] = laid_out(call["expanded_x"], "outer_slice")
    wanted = oracle.expected(**call)
    oracle.assert_same(HOST(**call, out=call["x1"]), wanted)


@ascend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_tile_of_a_core_starts_from_zero(fake_npu, dtype):
    HOST.check(make_call(9, 2, 4096, dtype=dtype, skips=0, bias=False))


@ascend
def test_the_audit_stops_an_address_outside_a_tensor(fake_npu, monkeypatch):
    from ..fake_npu import device

    monkeypatch.setattr(device, "extent", lambda tensor: tensor.numel() - 1)
    with pytest.raises(AssertionError, match="an address outside"):
        HOST(**make_call())


@ascend
def test_the_grid_is_the_vector_cores(fake_npu):
    fake_npu.executes, fake_npu.vector_cores = False, 48
    call = Workload(7168, 8, 9363, dropped=1.0, experts=8).arguments("meta")
    call |= {name: torch.empty_like(call[name], device="cpu") for name in tensor_names(call)}
    moe_finalize_routing(**call, backend="ascend")
    assert fake_npu.launches[-1].grid == (48, 1, 1)


@ascend
def test_runs_on_the_tensors_device_and_its_current_stream(fake_npu):
    call = make_call()
    for name in tensor_names(call):
        call[name].device_index = 1
    for fake_npu.stream in (3, 4):
        oracle.assert_same(moe_finalize_routing(**call, backend="ascend"), oracle.expected(**call))
    assert [launch[1:3] for launch in fake_npu.launches] == [(103, 1), (104, 1)]
    assert torch.npu.current_device() == 0


@ascend
@pytest.mark.parametrize("mode", [0, 3])
def test_after_warmup_nothing_compiles(fake_npu, monkeypatch, mode):
    warmup(**make_call(4, mode=mode), backend="ascend", max_tokens=300)
    assert not fake_npu.launches
    monkeypatch.setattr(triton, "compile", lambda *arguments: pytest.fail("compiled after warmup"))
    for tokens in (1, 2, 32, 33, 72, 257, 300):
        HOST.check(make_call(tokens, mode=mode))


@ascend
def test_each_small_batch_gets_its_own_tile_and_warmup_covers_them(fake_npu, monkeypatch):
    fake_npu.vector_cores = 48
    warmup(**make_call(4, 2, 4096), backend="ascend", max_tokens=32)
    monkeypatch.setattr(triton, "compile", lambda *arguments: pytest.fail("compiled after warmup"))
    for tokens in (2, 12, 13, 24, 25, 32):
        HOST.check(make_call(tokens, 2, 4096))
    assert [launch.grid[0] for launch in fake_npu.launches] == [2 * 4, 12 * 4, 13 * 2, 24 * 2, 25, 32]


@ascend
@pytest.mark.parametrize("chip", ["Ascend910B2", "Ascend910_9382", "Ascend950PR_9579"])
def test_the_native_launcher_packs_what_the_planned_kernel_takes(fake_npu, chip, tmp_path):
    from moe_finalize.tools.offline import ascend as offline

    from ..fake_npu.cann import SYNC_ADDRESS
    from ..fake_npu.device import unpack

    # An odd number of 32-bit values comes before a 64-bit one, which must then be padded.
    fake_npu.arch, fake_npu.executes = chip, False
    rows, index, out = torch.ones(5, 3, 40), torch.zeros(7, 2, dtype=torch.int64), torch.empty(7, 40)
    call = {"expanded_x": rows, "expanded_row_idx": index, "out": out, "drop_pad_mode": 3, "routed_scale": 2.5}
    moe_finalize_routing(**call, backend="ascend")

    problem = checked_problem(arguments_of(**call))
    offline.build(problem, selection.load_triton("ascend").default_config(problem, CHIPS[chip]), CHIPS[chip], tmp_path)
    planned = (tmp_path / "finalize_drop_pad_row.hivm.mlir").read_text()
    kinds = re.findall(r"%arg\d+: (\w+)", re.search(r"func @finalize_drop_pad_row\((.*)\) attributes", planned)[1])
    types = {"memref": ctypes.c_void_p, "i64": ctypes.c_int64, "i32": ctypes.c_int32, "f32": ctypes.c_float}
    sync = () if "950" in chip else (SYNC_ADDRESS,)
    inputs = (rows.data_ptr(), index.data_ptr(), out.data_ptr(), 2.5)
    strides, batch = (40, 2, 40), (-(-(2**32) // 3), 32, 0, 7, 15, 7, 4)
    packed = unpack(fake_npu.launches[-1].packed, [types[kind] for kind in kinds])
    assert packed == (*sync, 0, 0, *inputs, *strides, *batch, 4, 1, 1)


@ascend
@pytest.mark.parametrize(("hidden", "norm"), [(2111, "per expert, first"), (2111, None), (16_384, "ergo")])
def test_a_sum_over_h_reads_each_row_once_and_has_one_order(fake_npu, hidden, norm):
    call = with_gate(make_call(9, 2, hidden, dropped=0.3, matrix_index=True))
    call = with_norm(call, norm) if norm else call
    wanted = HOST(**call, out_dtype=torch.float32)
    assert fake_npu.elements_of_rows_read() == (call["expanded_row_idx"] != -1).sum() * hidden
    assert_within_bound(wanted, call)
    tensors = {name: value for name, value in call.items() if name != "drop_pad_mode"}
    narrow = plan(**call, out_dtype=torch.float32, backend="ascend", config={"block": 128, "buffers": 3})
    oracle.assert_same(narrow.run(**tensors), wanted)
    call["expanded_x"] = laid_out(call["expanded_x"], "every_other")
    oracle.assert_same(HOST(**call, out=call["x1"]), wanted.bfloat16())


@ascend
def test_it_runs_where_cuda_seems_to_be_there_too(fake_npu, monkeypatch):
    """As after torch_npu's `transfer_to_npu`."""
    for name in ("ascend", "nvidia"):
        found = triton.backends.backends.get(name) or triton.backends.backends["ascend"]
        monkeypatch.setitem(triton.backends.backends, name, found)
        monkeypatch.setattr(found.driver, "is_active", lambda: True)
    triton.runtime.driver.set_active(None)
    with pytest.raises(RuntimeError, match="2 active drivers"):
        triton.runtime.driver.active  # noqa: B018
    HOST.check(make_call())


@ascend
def test_the_scalar_units_sigmoid_and_fp64(fake_npu):
    generator = torch.Generator().manual_seed(0)
    small = torch.randn(2000, generator=generator, dtype=torch.float64) * 10.0 ** torch.linspace(-12, 0, 2000)
    ties = torch.arange(1, 65, dtype=torch.float64) * 2.0**-19 - 40  # every other one lies between two fp32 numbers
    extremes = torch.tensor([5e-324, -1e-40, 1e39, -1e300, torch.inf, -torch.inf, torch.nan], dtype=torch.float64)
    gates = torch.cat([torch.linspace(-120, 120, 20_001, dtype=torch.float64), small, ties, extremes])
    result = HOST.sigmoid(gates).flatten()
    oracle.assert_same(result, HOST.sigmoid(gates.float()).flatten())
    exact = gates.float().double().sigmoid()
    torch.testing.assert_close(result.double(), exact, rtol=2.0**-23, atol=2.0**-126, equal_nan=True)


@ascend
def test_a_private_storage_format_is_refused_even_when_cached(fake_npu):
    call = make_call()
    HOST.check(call)
    call["x1"].format = 29  # FRACTAL_NZ
    with pytest.raises(MoeFinalizeError, match=r"^x1: expected the ND format"):
        HOST(**call)


@pytest.mark.npu
@needs_npu
def test_graph_capture_on_a_real_npu():
    npu = Runner("ascend", "npu")
    warmup(**npu.move(make_call(4)), max_tokens=128)
    captured, later = npu.move(make_call(72)), make_call(72, dropped=0.3, seed=1)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        out = moe_finalize_routing(**captured)
    for name in tensor_names(later):
        captured[name].copy_(later[name])
    graph.replay()
    oracle.assert_same(out, oracle.expected(**later))
