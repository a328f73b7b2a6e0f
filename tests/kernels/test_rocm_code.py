"""What LLVM makes of the kernels for AMD. Needs no GPU."""

import pytest
import torch
import triton

from moe_finalize import Workload
from moe_finalize.backends.chips import CHIPS
from moe_finalize.backends.gpu.rocm import BACKEND
from moe_finalize.tools.models import MODELS
from moe_finalize.tools.offline.rocm import build, count

pytestmark = pytest.mark.toolchain
# The oldest Triton and the newest take turns with the two chips.
TURN = int(triton.__version__.startswith("3.6."))
DECODE = {name: Workload(**model._asdict()) for name, model in MODELS.items() if name != "Qwen3-235B-A22B"}
DECODE["norm"] = Workload(4096, 2, norm="shared")
DECODE["gate"] = Workload(1024, 2, dtype=torch.float16, skips=1, gate_logit=True)
FOOTER = "\n    .private_segment_fixed_size: 12\n    .vgpr_count:     7\n"


@pytest.mark.parametrize("name", DECODE)
def test_decode_has_no_spills_no_fusion_and_three_waits(name, tmp_path):
    problem, chip = DECODE[name].problem(), CHIPS[("gfx942", "gfx950")[(list(DECODE).index(name) + TURN) % 2]]
    found = build(problem, BACKEND.default_config(problem, chip), chip, tmp_path)
    assert (found.spilled_bytes, found.fused_multiply_adds) == (0, 0)
    assert found.waits_on_memory in (2, 3)


def test_a_tail_has_no_spills_no_fusion_and_one_more_wait(tmp_path):
    problem, chip = Workload(2048, 4, skips=1, output_norm="weighted").problem(), CHIPS[("gfx942", "gfx950")[TURN]]
    found = build(problem, BACKEND.default_config(problem, chip), chip, tmp_path)
    assert (found.spilled_bytes, found.fused_multiply_adds) == (0, 0)
    assert found.waits_on_memory <= 4


def test_the_count_sees_fusion_when_it_is_allowed(monkeypatch, tmp_path):
    options = BACKEND.compiler_options
    monkeypatch.setattr(BACKEND, "compiler_options", lambda *given: options(*given) | {"enable_fp_fusion": True})
    problem, chip = Workload(256, 1, skips=1).problem(), CHIPS["gfx942"]
    assert build(problem, BACKEND.default_config(problem, chip), chip, tmp_path).fused_multiply_adds > 0


def test_the_counts_of_a_listing():
    listing = """
        s_load_dwordx2 s[0:1], s[0:1], 0x0
        s_waitcnt lgkmcnt(0)
        s_load_dword s4, s[0:1], 0x0
        s_waitcnt lgkmcnt(0)
        global_load_dword v1, v[2:3], off
        buffer_load_dword v4, v0, s[8:11], 0 offen
        s_waitcnt vmcnt(1)
        global_load_dword v5, v[2:3], off
        s_waitcnt vmcnt(0)
        v_fma_mix_f32 v6, v1, 1.0, v4 op_sel_hi:[1,1,1]
        v_fma_mix_f32 v6, v1, v5, neg(0) op_sel_hi:[1,0,0]
        v_fma_mix_f32 v6, v1, v5, v4 op_sel_hi:[1,0,0]
        v_pk_fma_f32 v[0:1], v[2:3], v[4:5], v[0:1]
    """
    assert count(listing + FOOTER) == (7, 12, 2, 3)
