"""What ptxas makes of the kernels that the launcher would pick. Needs no GPU."""

from dataclasses import replace
from itertools import product

import pytest
import torch
import triton

from moe_finalize import Workload
from moe_finalize.backends.chips import CHIPS
from moe_finalize.backends.gpu.cuda import BACKEND
from moe_finalize.tools.models import MODELS
from moe_finalize.tools.offline import sass
from moe_finalize.tools.offline.cuda import build

from ..cases import EXTRAS, FLOATS, TAILS

pytestmark = pytest.mark.toolchain
ARCHES = ("sm_80", "sm_90", "sm_100", "sm_120")
# The oldest Triton and the newest take turns through the large grids. Each still meets every row and every column.
TURN = int(triton.__version__.startswith("3.6."))
FULL = {"bias": True, "skips": 2}
# Those of MODELS, and the shapes of Muse Spark and Ergo.
SHAPES = sorted({(model.hidden, model.top_k) for model in MODELS.values()} | {(4096, 8), (8192, 8)})
# By K and skips, from `python -m bench sass`: SGLang 1.0.1's stall cycles at N = 1.
SGLANG_CYCLES = {
    (1, 1): 179,
    (2, 0): 212,
    (4, 0): 315,
    (6, 1): 439,
    (8, 0): 516,
    (8, 1): 535,
    (10, 1): 647,
    (12, 0): 711,
}
# A thread's instructions at N = 4096 in version 0.1.0, which ran them all whatever was dropped.
UNBRANCHED = {
    "DeepSeek-V3": 384,
    "DeepSeek-V4-Flash": 303,
    "gpt-oss-120b": 340,
    "Mixtral-8x7B": 188,
    "LongCat-Flash": 521,
}


@pytest.fixture
def counts(tmp_path):
    def of(workload, arch="sm_90", **config):
        problem, target = workload.problem(), CHIPS[arch]
        found = build(problem, BACKEND.default_config(problem, target)._replace(**config), target, tmp_path)
        assert (found.spilled_bytes, found.fused_multiply_adds) == (0, 0)
        return found

    return of


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("name", MODELS)
def test_models_make_two_trips(counts, name, arch):
    turn = list(MODELS).index(name) + ARCHES.index(arch)
    tokens, other_tokens = (1, 4096) if (turn + TURN) % 2 else (4096, 1)
    model = Workload(tokens=tokens, **MODELS[name]._asdict())
    # The full operator too; over the models and targets it takes every mode and dtype.
    full = replace(model, **FULL, tokens=other_tokens, mode=turn % 4, dtype=FLOATS[turn % 3])
    assert [counts(workload, arch).trips_to_memory for workload in (model, full)] == [2, 2]


@pytest.mark.parametrize(("shape", "mode"), list(product(SHAPES, range(5)))[TURN::2], ids=str)
def test_two_trips_at_decode_with_a_bias_both_skips_a_gate_and_copy_experts(counts, shape, mode):
    assert counts(Workload(*shape, 32, mode, **FULL, x1_gate=True, copy_experts=8)).trips_to_memory == 2


@pytest.mark.parametrize("mode", [2, 4])
@pytest.mark.parametrize(
    ("hidden", "top_k", "extras"),
    [
        (7168, 8, {"routed_scale": 2.5, "skips": 1}),
        (4096, 10, {"x1_gate": True}),
        (6144, 12, {"routed_scale": 6.0, "copy_experts": 256}),
    ],
)
def test_two_trips_in_the_real_merges(counts, hidden, top_k, extras, mode):
    assert counts(Workload(hidden, top_k, mode=mode, **extras)).trips_to_memory <= 2  # moe_sum may need one


def test_the_settings_are_what_saves_those_trips(counts):
    crowded = Workload(6144, 12, mode=4, **FULL, x1_gate=True, copy_experts=8)
    assert counts(crowded, fences=False, shares_routing=False).trips_to_memory > 2


@pytest.mark.parametrize("name", MODELS)
def test_fewer_stall_cycles_than_sglang(counts, name):
    model = MODELS[name]._replace(bias=False)
    found = counts(Workload(**model._asdict()), dependent_launch=False)  # SGLang's were counted without it
    assert found.stall_cycles <= 0.8 * SGLANG_CYCLES[model.top_k, model.skips]


@pytest.mark.parametrize("name", UNBRANCHED)
def test_seven_dropped_slots_of_eight_halve_the_instructions(counts, name):
    found = counts(Workload(tokens=4096, **MODELS[name]._asdict()))
    assert (7 * found.instructions_with_all_dropped + found.instructions) / 8 <= UNBRANCHED[name] / 2


@pytest.mark.parametrize("extras", [{}, FULL | {"x1_gate": True, "copy_experts": 8}], ids=["bare", "everything"])
@pytest.mark.parametrize(("routing_ready", "trips"), [(False, 2), (True, 1)])
def test_trips_after_the_wait_for_the_producer(routing_ready, trips, extras, tmp_path):
    problem, target = Workload(7168, 8, **extras).problem(), CHIPS["sm_90"]
    problem = problem._replace(options=problem.options._replace(routing_ready=routing_ready))
    build(problem, BACKEND.default_config(problem, target)._replace(dependent_launch=True), target, tmp_path)
    code = sass.instructions(next(tmp_path.glob("*.sass")).read_text())
    wait = [step.opcode for step in code].index("ACQBULK")
    early = [step.opcode for step in code[:wait] if step.opcode.startswith("LDG")]
    assert bool(early) == routing_ready
    assert not any(".64" in opcode or ".128" in opcode for opcode in early)  # ptxas lifted no row above it
    assert sass.trips(code[wait:]) == trips


@pytest.mark.parametrize(("hidden", "top_k"), [(7, 8), (7169, 16), (64, 16), (2048, 1024)])
def test_awkward_shapes_neither_spill_nor_fuse(counts, hidden, top_k):
    assert counts(Workload(hidden, top_k, 4096, mode=1, **FULL, index_dtype=torch.int64)).instructions


@pytest.mark.parametrize("extras", EXTRAS, ids=" ".join)
@pytest.mark.parametrize(("arch", "tokens"), [("sm_90", 1), ("sm_100", 4096), ("sm_120", 1)])
def test_the_extras_neither_spill_nor_fuse(counts, extras, arch, tokens):
    assert counts(replace(Workload(6144, 12, tokens, **FULL), **extras), arch).instructions


@pytest.mark.parametrize("arch", ARCHES)
def test_sums_over_h_at_decode(counts, arch):
    muse_spark = Workload(4096, 8, norm="shared", weight_first=True)
    found = counts(muse_spark, arch)
    assert found.trips_to_memory == 2
    assert arch != "sm_90" or found.stall_cycles <= 2100
    assert counts(Workload(4096, 10, gate_logit=True), arch).trips_to_memory == 2
    # The rows and weights of Ergo's 8 slots are more than an SM's registers hold, so they come in groups. vLLM's kernel
    # waits for an id and then for a row in each of 8 turns. The count has the first group and one turn of the loop.
    ergo = Workload(8192, 8, skips=1, norm="per-expert", round_rows=True)
    groups = 8 // BACKEND.default_config(ergo.problem(), CHIPS[arch]).group
    assert 2 + (counts(ergo, arch).trips_to_memory - 2) * (groups - 1) < 2 * 8


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("name", TAILS)
def test_a_tail_has_two_trips_at_decode_and_two_blocks_later(counts, name, arch):
    if (list(TAILS).index(name) + ARCHES.index(arch) + TURN) % 2:
        assert counts(Workload(**TAILS[name]), arch).trips_to_memory == 2
    else:
        assert counts(Workload(**TAILS[name], tokens=4096), arch).blocks_per_sm >= 2


def test_the_widest_tail_does_not_spill(counts):
    assert counts(Workload(16_384, 8, skips=1, output_norm="weighted")).instructions


# Each model's whole merge, then shapes that the rule was not made for.
MERGES = {name: Workload(**model._asdict()) for name, model in MODELS.items()} | {
    "Qwen3.5-397B": Workload(4096, 10, gate_logit=True),
    "LongCat-Flash": Workload(6144, 12, routed_scale=6.0, copy_experts=256),
    "Nemotron-3-Super": Workload(1024, 22, routed_scale=5.0),
    "Muse-Spark": Workload(4096, 8, norm="shared", weight_first=True),
    "Ergo": Workload(8192, 8, skips=1, norm="per-expert", round_rows=True),
    "H1536-K6": Workload(1536, 6),
    "H5000-K3": Workload(5000, 3),
    "H2048-K8 with a norm": Workload(2048, 8, norm="shared", weight_first=True),
}
H100_NEEDS = 15 * 1024  # bytes in flight on each SM: its share of the bandwidth, times the latency


@pytest.mark.parametrize(("arch", "most_issue_time"), [("sm_90", 0.6), ("sm_100", 0.9)])
@pytest.mark.parametrize("name", MERGES)
def test_large_batches_can_keep_memory_busy(counts, name, arch, most_issue_time):
    tokens = (256, 4096)[(list(MERGES).index(name) + ARCHES.index(arch) + TURN) % 2]
    found = counts(replace(MERGES[name], tokens=tokens), arch)
    assert found.blocks_per_sm >= 2
    assert arch != "sm_90" or found.bytes_in_flight_per_sm >= 2 * H100_NEEDS
    if (name, arch) == ("Ergo", "sm_100"):  # it rounds each row and widens it again, which nothing does in pairs
        most_issue_time = 1.1
    assert found.issue_time_over_memory_time < most_issue_time


@pytest.mark.parametrize(("hidden", "top_k", "tokens"), [(2048, 12, 256), (4096, 12, 1), (1024, 22, 256)])
def test_a_norm_of_many_slots_does_not_spill(counts, hidden, top_k, tokens):
    assert counts(Workload(hidden, top_k, tokens, norm="shared", weight_first=top_k == 12), "sm_100").instructions


@pytest.mark.parametrize(("arch", "most_issue_time"), [("sm_90", 0.6), ("sm_100", 1.1)])
def test_a_norm_in_the_default_order_has_one_more_product(counts, arch, most_issue_time):
    found = counts(Workload(4096, 8, 256, norm="shared"), arch)
    assert found.blocks_per_sm >= 2
    assert found.issue_time_over_memory_time < most_issue_time


def test_the_counts_of_throughput_by_hand(counts):
    found = counts(Workload(2048, 8, 4096), branches=True, max_registers=64)
    # 64 registers leave room for 1024 threads, each with 16 bytes of 8 rows in flight.
    assert (found.blocks_per_sm, found.bytes_in_flight_per_sm) == (8, 1024 * 16 * 8)
    # A block's four warps have a scheduler each, and move nine rows of 1024 columns.
    assert found.issue_time_over_memory_time == round(found.instructions / (9 * 2048 / (3350 / 1.98 / 132)), 2)
    looped = counts(Workload(2048, 64, 4096), group=2)  # its machine code has only a few of the 32 turns
    assert looped.instructions < found.instructions
    assert looped.issue_time_over_memory_time > 0.8 * found.issue_time_over_memory_time


def test_a_norm_in_one_block_cannot_keep_memory_busy(counts):
    found = counts(replace(MERGES["Muse-Spark"], tokens=4096), group=8, max_registers=255)
    assert found.blocks_per_sm == 1


def test_few_slots_take_few_blocks_at_decode():
    for model in (model for model in MODELS.values() if model.top_k <= 4):
        problem, chip = Workload(tokens=32, **model._asdict()).problem(), CHIPS["sm_90"]
        assert BACKEND.grid(problem, BACKEND.default_config(problem, chip), chip).size(32)[1] <= 320


def test_moe_sum_reads_no_index(counts, tmp_path):
    assert counts(Workload(2048, 8, mode=4, scales_dtype=None)).trips_to_memory == 1
    assert next(tmp_path.glob("*.sass")).read_text().count("LDG") == 8


def test_absent_inputs_cost_nothing(counts, tmp_path):
    counts(Workload(2048, 8, 1, scales_dtype=None))
    listing = next(tmp_path.glob("*.sass")).read_text()
    assert listing.count("LDG") == 8 + 8  # indices and rows
    assert "FMUL" not in listing


def listing(*lines):
    """Each line is its text, then optionally its stall cycles, the barrier that it sets and those that it waits for."""
    code = ""
    for position, line in enumerate(lines):
        text, stall, sets, waits = (line, 1, 7, 0) if isinstance(line, str) else line
        control = (stall | sets << 5 | waits << 11) << 41
        code += f"    /*{16 * position:04x}*/  {text} ; /* 0x{0:016x} */\n        /* 0x{control:016x} */\n"
    return f" Function kernel:\n  REG:40 STACK:16 SHARED:0 LOCAL:0\n Function : kernel\n{code}"


def test_the_reader_counts_along_the_branches():
    found = sass.count(
        listing(
            "HFMA2.MMA R0, -RZ, RZ, 0, 0",
            ("LDG.E R1, [R2.64]", 4, 0, 0),
            ("LDG.E R3, [R2.64]", 4, 1, 0),
            ("@P0 LDG.E.128 R4, [R2.64]", 2, 2, 0b001),  # after one wait: the second trip
            ("LDG.E.128 R8, [R2.64]", 2, 3, 0b010),  # a second wait, but still for the first trip
            "@P1 BRA 0x80",
            ("FFMA R4, R4, R6, R8", 5, 7, 0b100),
            ("LDG.E R1, [R2.64]", 1, 0, 0),  # the third, on one path only
            "STG.E [R2.64], R4",
            "EXIT",
            "BRA 0xa0",
        )
    )
    assert found == sass.Counts(40, 16, 1, 3, 21, 9, 7)
    with pytest.raises(RuntimeError, match="cannot decode"):
        sass.count(listing())


def test_the_reader_leaves_a_loop_by_a_call():
    loop = ["LDG.E R1, [R2.64]", "@P0 CALL.REL.NOINC 0x30", "BRA 0x0", "STG.E [R2.64], R4", "EXIT"]
    assert sass.count(listing(*loop)).instructions == 3
    with pytest.raises(RuntimeError, match="reaches a store"):
        sass.count(listing(loop[0], *loop[2:]))
