"""What the real Ascend compiler plans for the kernels that the launcher would pick. Needs no NPU and no CANN."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moe_finalize.backends import selection
from moe_finalize.backends.ascend.tiling import columns_that_fit
from moe_finalize.backends.chips import CHIPS as ALL_CHIPS
from moe_finalize.core.checks import checked_problem
from moe_finalize.core.keywords import arguments_of
from moe_finalize.tools.cli import main
from moe_finalize.tools.models import MODELS
from moe_finalize.tuning.workload import Workload

from ..cases import EXTRAS, FLOATS, TAILS

pytestmark = pytest.mark.ascend
CHIPS = ("Ascend910B2", "Ascend910_9382", "Ascend950PR_9579")
SHAPES = {name: Workload(tokens=1, **model._asdict()) for name, model in MODELS.items()}
AWKWARD = [(7, 8), (16_384, 8), (2048, 257), (8192, 16), (4099, 2), (3919, 4), (2881, 1)]


def on_each_chip(cases):
    """A3 plans as A2 does, so it takes only every fourth case."""
    return [(case, chip) for chip in CHIPS for case in list(cases)[:: 4 if chip == CHIPS[1] else 1]]


@pytest.fixture
def offline():
    from moe_finalize.tools.offline import ascend

    return ascend


@pytest.fixture
def plan_for(offline, tmp_path):
    def plan_for(problem, chip, **changes):
        config = selection.load_triton("ascend").default_config(problem, ALL_CHIPS[chip])._replace(**changes)
        return offline.build(problem, config, ALL_CHIPS[chip], tmp_path)

    return plan_for


def assert_sound(report):
    assert report.ub_used_bytes <= report.ub_available_bytes
    assert report.double_buffered
    assert report.dropped_slots_skipped
    assert report.fused_multiply_adds == 0


@pytest.mark.parametrize(("name", "chip"), on_each_chip(SHAPES))
def test_models_cost_what_the_vendors_kernel_does(name, chip, plan_for, tmp_path):
    # Each shape takes every mode on each chip; dtypes, inputs and batch sizes rotate.
    turn = list(SHAPES).index(name) + CHIPS.index(chip)
    for mode in range(4):
        dtype, scales_dtype = FLOATS[(turn + mode) % 3], FLOATS[turn % 3]
        workload = replace(SHAPES[name], mode=mode, dtype=dtype, scales_dtype=scales_dtype)
        if (turn + mode) % 2:
            workload = replace(workload, bias=True, skips=2, index_dtype=torch.int64)
        report = plan_for(replace(workload, tokens=(1, 9363)[mode // 2]).problem(), chip)
        assert_sound(report)
        assert report.transfers_per_slot == 1 + workload.bias
        casts = ["cast"] * (1 + workload.bias) * (dtype != torch.float32)
        assert report.vector_operations_per_slot.split(", ") == [*casts, *["add"] * workload.bias, "multiply", "add"]
    for log in tmp_path.glob("*.log"):
        assert not re.search(r"memref<1x\w+, #hivm.address_space<ub>", log.read_text()), "a scalar in the vector pipe"
    for planned in tmp_path.glob("*.hivm.mlir"):
        assert "_by_scalar" not in planned.read_text()


@pytest.mark.parametrize(("shape", "chip"), on_each_chip(AWKWARD), ids=str)
def test_awkward_shapes_fit(shape, chip, plan_for):
    hidden, top_k = shape
    for dtype, full in ((torch.bfloat16, True), (torch.float32, True), (torch.float16, False)):
        workload = Workload(hidden, top_k, 4096, top_k % 4, dtype, bias=full, skips=2 * full)
        assert_sound(plan_for(workload.problem(), chip))


@pytest.mark.parametrize("chip", CHIPS[::2])
@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_the_widest_tile_of_each_form_fits(dtype, chip, plan_for):
    for bias, skips, strided in itertools.product((False, True), range(3), (False, True)):

        def problem(hidden, bias=bias, skips=skips, strided=strided):
            call = Workload(hidden, 4, 4096, 2, dtype, bias, skips).arguments("meta")
            if strided:
                call["expanded_x"] = call["expanded_x"].t().contiguous().t()
            return checked_problem(arguments_of(**call, out_dtype=torch.float32 if strided or bias else dtype))

        buffers = 2 + (skips + bias + CHIPS.index(chip)) % 3
        widest = columns_that_fit(problem(64), ALL_CHIPS[chip], buffers)
        assert_sound(plan_for(problem(widest), chip, buffers=buffers))


@pytest.mark.parametrize(("extras", "chip"), on_each_chip(EXTRAS), ids=str)
def test_the_extras_fit(extras, chip, plan_for):
    for dtype, full in ((torch.bfloat16, True), (torch.float32, True), (torch.float16, False)):
        workload = Workload(64, 12, 4096, dtype=dtype, bias=full, skips=2 * full)
        workload = replace(workload, **extras)
        widest = columns_that_fit(workload.problem(), ALL_CHIPS[chip])
        assert_sound(plan_for(replace(workload, hidden=widest).problem(), chip))


@pytest.mark.parametrize("chip", CHIPS)
def test_sums_over_h_fit_up_to_the_limit(chip, plan_for):
    everything = Workload(16_384, 8, bias=True, skips=2, gate_logit=True, norm="per-expert")
    workloads = [
        Workload(8192, 8, skips=1, norm="per-expert", round_rows=True),
        Workload(4096, 8, norm="shared", weight_first=True),
        Workload(4096, 10, skips=1, gate_logit=True),
        everything,
        Workload(8448, 2, dtype=torch.float32, skips=1, norm="plain"),
        replace(everything, hidden=16_383, dtype=torch.float32),
        replace(everything, norm=None, constant_experts=4),
    ]
    for workload in workloads[::3] if chip == CHIPS[1] else workloads:  # A3 plans as A2 does
        assert_sound(plan_for(workload.problem(), chip))
    call = everything.arguments("meta")
    call["expanded_x"] = call["expanded_x"].t().contiguous().t()
    assert_sound(plan_for(checked_problem(arguments_of(**call)), chip))


@pytest.mark.parametrize("chip", CHIPS[::2])
def test_the_tails_fit_up_to_the_limit(chip, plan_for):
    everything = Workload(16_384, 8, bias=True, skips=2, gate_logit=True, norm="per-expert", output_norm="weighted")
    for workload in (*(Workload(**tail) for tail in TAILS.values()), everything):
        assert_sound(plan_for(workload.problem(), chip))


@pytest.mark.parametrize(("chip", "rounding"), [(CHIPS[0], r"vcast .* outs\(.*xbf16"), (CHIPS[2], r"truncf .*xbf16>")])
def test_the_compiler_keeps_the_norms_rounding_and_estimates_no_root(chip, rounding, plan_for, tmp_path):
    call = Workload(4096, 8, norm="plain", round_rows=True).arguments("meta")
    plan_for(checked_problem(arguments_of(**call, out_dtype=torch.float32)), chip)
    log = (tmp_path / "finalize_dropless_row.log").read_text()
    assert re.search(rounding, log)
    assert not re.search(r"vrsqrt|vrec\b", log)


def test_the_table_of_counts_is_what_the_compiler_plans():
    from bench.static.ascend_counts import table

    assert "\n".join(table()) in (Path(__file__).parents[2] / "docs/devices.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("chip", CHIPS[::2])
def test_a_gate_never_makes_the_scalar_unit_wait(chip, plan_for):
    call = Workload(4096, 10, 4096, skips=1, x1_gate=True).arguments("meta")
    report = plan_for(checked_problem(arguments_of(**call | {"x1_gate": call["x1_gate"].double()})), chip)
    assert_sound(report)
    assert report.waits_for_vector_pipe == 0


def test_the_950s_llvm_ir_multiplies_and_adds_apart_with_cann_9_3s_routines(offline, plan_for, tmp_path):
    assert plan_for(Workload(4096, 8, 4096, bias=True).problem(), CHIPS[2]).fused_multiply_adds == 0
    llvm_ir = (tmp_path / "finalize_dropless_row.ll").read_text()
    assert re.search(r"llvm\.hivm\.vmuls?\..*llvm\.hivm\.vadd\.", llvm_ir, re.DOTALL)
    assert offline.FUSED.search(re.sub(r"\.vmuls?\.", ".vmula.", llvm_ir))
    assert "O0.bc" not in (tmp_path / "finalize_dropless_row.hivm.mlir").read_text()


def test_the_report_sees_tiles_that_are_too_wide(plan_for):
    full = Workload(7168, 8, 4096, bias=True, skips=2)
    assert not plan_for(full.problem(), CHIPS[0], block=7168).double_buffered
    with pytest.raises(RuntimeError, match="ub overflow"):
        plan_for(replace(full, hidden=16_384).problem(), CHIPS[0], block=16_384)


def test_the_report_sees_a_transfer_outside_its_guard(offline):
    hoisted = """func.func @k() {
  scf.for %k = %c0_i32 to %c8_i32 step %c1_i32 {
    hivm.hir.load ins(%row) outs(%buffer)
    scf.for %zero = %c0_i32 to %70 step %c1_i32 {
      hivm.hir.vadd
    }
  }
}"""
    assert offline.read_slot_loop(hoisted, "k", 0, 2)[:2] == (False, False)


def test_only_the_missing_last_stage_is_excused(offline):
    missing = "[ERROR] Cannot find bisheng under $PATH\n[ERROR] Failed to run BiShengIR pipeline\n"
    assert offline.other_failures(missing) == []
    assert offline.other_failures(missing + "loc(1): error: bad operand") == ["loc(1): error: bad operand"]
    assert offline.other_failures("[ERROR] Failed to run BiShengIR pipeline")
    assert offline.other_failures("Segmentation fault")


@pytest.mark.parametrize("chip", CHIPS)
def test_the_compile_command(chip, tmp_path, capsys):
    shape = ["--hidden", "7168", "--top-k", "8", "--tokens", "4096", "--bias", "--skips", "1"]
    assert main(["compile", "--target", chip, *shape, "--out", str(tmp_path)]) == 0
    facts = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert facts["config"].startswith("block=7168 buffers=3" if "950" in chip else "block=3584 buffers=2")
    assert facts["tile from N=1"] == "1024 columns, 4 buffers"
    assert "1792 columns, 4 buffers" in facts.values()
    assert 0 < int(facts["ub used bytes"]) < int(facts["ub available bytes"])
    assert ("bisheng" in facts["stopped"]) != (tmp_path / "finalize_dropless_row.npubin").exists()
    assert {".ttadapter", ".mlir"} <= {path.suffix for path in tmp_path.iterdir()}
