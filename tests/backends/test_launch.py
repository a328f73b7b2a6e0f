"""The `cuda` back end as the driver sees it. The fake GPU also refuses any launch that a real one would."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

from moe_finalize import compat, moe_finalize_routing, moe_sum, plan, warmup
from moe_finalize.core.problem import BATCH_LIMITS
from moe_finalize.kernels.operands import OPERANDS
from moe_finalize.tools.cli import main
from moe_finalize.tuning.workload import Workload

from .. import oracle
from ..cases import laid_out, make_call, tensor_names
from ..fake_gpu.device import DEPENDENT_LAUNCH

pytestmark = pytest.mark.toolchain


def run(call, **more):
    return moe_finalize_routing(**call, **more, backend="cuda")


def check(call):
    oracle.assert_same(run(call), oracle.expected(**call))


def unfilled(workload):
    """A call of any size whose pages are never touched."""
    call = workload.arguments("meta")
    return call | {name: torch.empty(call[name].shape, dtype=call[name].dtype) for name in tensor_names(call)}


def test_arguments_grid_and_block(fake_gpu):
    call = make_call(5, 3, 640, 3, matrix_index=True)
    # Every stride differs from every other, so that no two arguments can swap unseen.
    for gap, name in enumerate(tensor_names(call), 1):
        call[name] = torch.nn.functional.pad(call[name], (0, 8 * gap))[..., : call[name].shape[-1]]
    call["expanded_x"] = call["expanded_x"].repeat(1, 2, 2)[:, :6, :640]
    out = run(call)

    (launch,) = fake_gpu.launches
    tensors = {name: tensor for name in OPERANDS if (tensor := (call | {"out": out}).get(name)) is not None}
    assert list(launch.arguments.items()) == [
        *((name, tensor.data_ptr()) for name, tensor in tensors.items()),
        *((f"{name}_outer", tensor.stride(-2)) for name, tensor in tensors.items()),
        ("num_experts", 4),
        ("capacity_reciprocal", 2**33 // 6 + 1),
        ("capacity_shift", 33),
        ("expert_gap", 6 * 1280),
        ("num_tokens", 5),
        ("num_rows", 4 * 6),
        ("num_tiles", 5 * 2),
        ("num_programs", 5 * 2),
    ]
    assert launch.module.kernel.name == "finalize_drop_pad_row"
    assert (launch.grid, launch.block, launch.attributes) == ((5 * 2, 1, 1), (256, 1, 1), {DEPENDENT_LAUNCH: 1})
    oracle.assert_same(out, oracle.expected(**call))


def test_absent_inputs_are_not_passed(fake_gpu):
    check(make_call(skips=0, bias=False, scales=None))
    assert fake_gpu.launches[0].arguments.keys() & set(OPERANDS) == {"expanded_x", "expanded_row_idx", "out"}


@pytest.mark.parametrize("capability", [(8, 0), (10, 0), (12, 0)], ids=str)
def test_compiles_for_the_devices_chip(fake_gpu, capability):
    fake_gpu.capability = capability
    check(make_call(5, 3, 640, 1, dropped=0.3))
    check(make_call(33, 17, 24, 2, torch.float16, dropped=0.3))
    assert {divmod(module.kernel.metadata.target.arch, 10) for module in fake_gpu.loaded} == {capability}


def test_each_call_takes_the_stream_that_is_current(fake_gpu):
    call = make_call()
    planned = plan(**call, backend="cuda")
    streams = [0x7F00_0000_1000, 0, 0x7F00_0000_2000]
    for fake_gpu.streams[0] in streams:
        run(call)
        planned.run(**{name: call[name] for name in tensor_names(call)})
    assert [launch.stream for launch in fake_gpu.launches] == [stream for stream in streams for _ in range(2)]


@pytest.mark.parametrize("current", [0, 1])
def test_runs_on_the_tensors_device_with_its_own_kernel_and_stream(fake_gpu, current):
    fake_gpu.streams.update({0: 100, 1: 101})
    with fake_gpu.device(current):
        for index in (1, 0, 1, 0):
            check(fake_gpu.place(make_call(), index))
            assert fake_gpu.current_device() == current
    assert [module.device for module in fake_gpu.loaded] == [1, 0]
    assert [(launch.module.device, launch.stream) for launch in fake_gpu.launches] == [(1, 101), (0, 100)] * 2


@pytest.mark.parametrize("through", ["function", "plan"])
@pytest.mark.parametrize("name", [*tensor_names(make_call()), "out"])
def test_a_kernel_for_aligned_tensors_never_gets_an_unaligned_one(fake_gpu, name, through):
    call = make_call(hidden=512)
    wanted = oracle.expected(**call)
    tensors = {name: call[name] for name in tensor_names(call)} | {"out": torch.empty_like(wanted)}
    launch = plan(**call | tensors, backend="cuda").run if through == "plan" else lambda **tensors: run(call | tensors)
    for given in (tensors, tensors | {name: laid_out(tensors[name], "unaligned")}, tensors):
        given["out"].fill_(torch.nan)
        oracle.assert_same(launch(**given), wanted)
    aligned, unaligned, again = (launch.module for launch in fake_gpu.launches)
    assert again is aligned
    assert (unaligned is not aligned) == OPERANDS[name].is_wide


@pytest.mark.parametrize("mode", range(4))
def test_a_model_needs_at_most_four_kernels(fake_gpu, mode):
    fake_gpu.executes = False
    edges = [*BATCH_LIMITS, *(2**power for power in range(1, 16))]
    sizes = {65_536, *range(1, 40), *(edge + step for edge in edges for step in (-1, 0, 1))}
    for tokens in sizes:
        run(unfilled(Workload(64, 2, tokens, mode, bias=True, skips=1)))
    assert len(fake_gpu.launches) == len(sizes)
    assert len(fake_gpu.compiled) <= 4
    assert len(fake_gpu.loaded) <= 4


@pytest.mark.parametrize("mode", [0, 2])
def test_the_grid_is_legal_and_covers_65536_tokens(fake_gpu, mode):
    fake_gpu.executes = False
    run(unfilled(Workload(7168, 1, 65_536, mode)))
    (launch,) = fake_gpu.launches
    config = launch.module.kernel.compiled_from.constants[1,].config
    assert launch.grid == (triton.cdiv(65_536, config.tokens) * triton.cdiv(7168, config.block), 1, 1)


def contiguous(tokens, mode):
    return make_call(tokens, 2, 16, mode)


def transposed(tokens, mode):
    call = make_call(tokens, 2, 16, mode, matrix_index=True)
    return call | {name: laid_out(call[name], "transposed") for name in tensor_names(call)}


def odd_padded(tokens, mode):
    call = make_call(tokens, 2, 16, mode, matrix_index=True)
    return call | {name: laid_out(call[name], "odd_padded") for name in tensor_names(call)}


def index_from_the_other_order(tokens, mode):
    # With one token, contiguous() returns the transposed view itself.
    call = make_call(tokens, 2, 16, mode, matrix_index=True)
    other_order = call["expanded_row_idx"].t().clone(memory_format=torch.contiguous_format)
    return call | {"expanded_row_idx": other_order.t().contiguous()}


def sliced_capacity(tokens, mode):
    # From one row per expert to the whole buffer, where the gap between experts closes.
    return contiguous(tokens, mode) | {"expanded_x": torch.empty(3, 300, 16, dtype=torch.bfloat16)[:, :tokens]}


@pytest.mark.parametrize(
    ("build", "mode", "example_tokens"),
    [
        *((contiguous, mode, tokens) for mode in (0, 2) for tokens in (0, 1, 8)),
        *((transposed, mode, 8) for mode in (0, 2)),
        *((odd_padded, mode, tokens) for mode in (0, 2) for tokens in (1, 8)),
        *((index_from_the_other_order, mode, tokens) for mode in (0, 2) for tokens in (1, 8)),
        *((sliced_capacity, mode, tokens) for mode in (1, 3) for tokens in (1, 8, 300)),
    ],
)
def test_after_warmup_nothing_compiles_or_loads(fake_gpu, build, mode, example_tokens):
    fake_gpu.executes = False
    warmup(**build(example_tokens, mode), max_tokens=300, backend="cuda")
    assert not fake_gpu.launches
    before = len(fake_gpu.compiled), len(fake_gpu.loaded)
    for tokens in range(1, 301):
        run(build(tokens, mode))
        assert (len(fake_gpu.compiled), len(fake_gpu.loaded)) == before, f"at N = {tokens}"
    assert len(fake_gpu.launches) == 300


def test_after_warmup_a_rank_may_receive_no_rows(fake_gpu):
    call = make_call(dropped=1.0, matrix_index=True)
    rows = laid_out(call["expanded_x"], "odd_padded")
    warmup(**call | {"expanded_x": rows}, backend="cuda", max_tokens=8)
    compiled = len(fake_gpu.compiled)
    for count in (0, 1):
        check(call | {"expanded_x": rows[:count]})
    assert len(fake_gpu.compiled) == compiled


def test_warmup_of_a_function_covers_every_interface_that_it_calls(fake_gpu):
    def layer(tokens):
        call = make_call(tokens, skips=0, bias=False)
        rows, index, scales = call["expanded_x"], call["expanded_row_idx"], call["scales"]
        moe_sum(rows.view(tokens, 2, -1), scales)
        compat.npu_moe_token_unpermute(rows, index, scales)
        compat.npu_moe_finalize_routing(rows, None, None, None, scales, index, None)
        torch.ops.moe_finalize.finalize(**call, routed_scale=2.0)

    layer(2)  # that these are cached must not hide them
    warmup(layer, 2, max_tokens=40)
    compiled = len(fake_gpu.compiled)
    for tokens in (1, 3, 33, 40):
        layer(tokens)
    assert len(fake_gpu.compiled) == compiled == 4 * 2


def test_warmup_loads_on_the_tensors_device(fake_gpu):
    warmup(**fake_gpu.place(make_call(), 1), max_tokens=1, backend="cuda")
    assert [module.device for module in fake_gpu.loaded] == [1]


@pytest.mark.parametrize(("tokens", "hidden"), [(0, 8), (3, 0)])
def test_an_empty_call_compiles_and_launches_nothing(fake_gpu, tokens, hidden):
    assert run(make_call(tokens, 2, hidden)).shape == (tokens, hidden)
    assert not fake_gpu.compiled
    assert not fake_gpu.launches


def test_threads_compile_and_load_a_kernel_once(fake_gpu, monkeypatch):
    calls = [make_call(2 + seed % 3, seed=seed) for seed in range(6)]
    start, compile = threading.Barrier(len(calls)), triton.compile

    def slow_compile(*arguments):
        time.sleep(0.2)  # a cached compile could end before another thread gets here
        return compile(*arguments)

    def work(call):
        start.wait()
        check(call)

    monkeypatch.setattr(triton, "compile", slow_compile)
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(work, calls))
    assert (len(fake_gpu.compiled), len(fake_gpu.loaded), len(fake_gpu.launches)) == (1, 1, len(calls))


@pytest.mark.parametrize("backend", ["auto", "cuda"])
@pytest.mark.parametrize("stage", ["compile", "load", "launch"])
def test_a_failure_raises_with_no_fallback_and_is_not_remembered(fake_gpu, monkeypatch, stage, backend):
    def refuse(*arguments):
        raise RuntimeError("refused by the compiler")

    call, out = fake_gpu.place(make_call(), 1), torch.full((3, 24), 7.0, dtype=torch.bfloat16)
    with monkeypatch.context() as patch:
        patch.setattr(*(triton, "compile", refuse) if stage == "compile" else (fake_gpu, f"{stage}_fails", True))
        with pytest.raises(RuntimeError, match="refused by"):
            moe_finalize_routing(**call, **fake_gpu.place({"out": out}, 1), backend=backend)
    assert (out == 7).all()
    assert fake_gpu.current_device() == 0
    moe_finalize_routing(**call, **fake_gpu.place({"out": out}, 1), backend=backend)
    oracle.assert_same(out, oracle.expected(**call))
    assert len(fake_gpu.launches) == 1


@pytest.mark.parametrize(
    ("capability", "tokens", "mode", "flags", "options"),
    [
        ((9, 0), 4096, 2, [], {}),
        ((10, 0), 1, 1, ["--bias", "--skips=2", "--dtype=float16"], {"bias": True, "skips": 2, "dtype": torch.half}),
    ],
)
def test_the_compile_command_writes_the_cubin_that_the_call_loads(
    fake_gpu, tmp_path, capability, tokens, mode, flags, options
):
    fake_gpu.capability, fake_gpu.executes = capability, False
    run(unfilled(Workload(7168, 8, tokens, mode, **options)))
    shape = ["--hidden=7168", "--top-k=8", f"--tokens={tokens}", f"--mode={mode}"]
    assert main(["compile", "--target=sm_{}{}".format(*capability), *shape, *flags, f"--out={tmp_path}"]) == 0
    (cubin,) = tmp_path.glob("*.cubin")
    assert cubin.read_bytes() == fake_gpu.launches[0].module.cubin
