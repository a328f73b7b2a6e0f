"""Which tile a batch gets on an NPU. The plans in tests/kernels show that it fits."""

import json

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from moe_finalize.backends import tables as stored
from moe_finalize.backends.ascend.tiling import AscendConfig, at_batch_size, candidates, refinements, rule, why_unusable
from moe_finalize.backends.chips import CHIPS
from moe_finalize.tools.models import MODELS
from moe_finalize.tuning.workload import Workload

NPUS = [chip for chip in CHIPS.values() if chip.backend == "ascend"]
NPUS.append(NPUS[0]._replace(cores=40))  # the 910B4


@pytest.mark.parametrize("name", MODELS)
def test_a_small_batch_gives_a_core_one_tile_and_a_token_spreads(name):
    model = MODELS[name]
    problem = Workload(model.hidden, model.top_k, bias=model.bias, skips=model.skips).problem()
    for chip in NPUS:
        whole = rule(problem.with_tokens(4096), chip).block
        for tokens in range(1, 33):
            sized = problem.with_tokens(tokens)
            block = at_batch_size(rule(sized, chip), sized).block
            assert model.hidden % block == 0
            assert tokens * model.hidden // block <= chip.cores or block == whole
            assert tokens > 8 or block < model.hidden or model.hidden < 2048


@given(st.integers(1, 40_000), st.integers(1, 40), st.booleans(), st.sampled_from(NPUS), st.integers(0, 2))
def test_every_tile_on_offer_fits_at_every_batch_size(hidden, tokens, bias, chip, skips):
    problem = Workload(hidden, 2, tokens, 2, torch.float16, bias, skips).problem()
    usual = rule(problem, chip)
    for config in (usual, *candidates(problem, chip), *refinements(usual)):
        assert why_unusable(config, problem, chip) is None
        assert why_unusable(at_batch_size(config, problem), problem, chip) is None


@given(st.integers(1, 16_384), st.sampled_from(NPUS), st.sampled_from([None, "per-expert"]), st.booleans())
@example(16_383, NPUS[0], "per-expert", True)
def test_every_sum_over_h_has_a_tile(hidden, chip, norm, is_strided):
    extras = {"gate_logit": True, "norm": norm, "constant_experts": 0 if norm else 2}
    problem = Workload(hidden, 2, 4, 2, torch.float32, True, 2, **extras).problem()
    rows = problem.matrices["expanded_x"]._replace(inner_stride=1 + is_strided)
    problem = problem._replace(matrices={**problem.matrices, "expanded_x": rows})
    assert why_unusable(rule(problem, chip), problem, chip) is None


def test_the_search_covers_every_depth_of_buffers():
    assert {config.buffers for config in candidates(Workload(7168, 8, 4096).problem(), NPUS[0])} == {2, 3, 4}


def test_a_table_with_a_block_alone_keeps_its_meaning(tmp_path):
    problem, path = Workload(7168, 8, 1).problem(), stored.path_for(NPUS[0], tmp_path)
    entry = {"key": stored.Key.of(problem)._asdict(), "config": {"block": 3584}}
    path.write_text(json.dumps({"format": 1, "arch": NPUS[0].arch, "entries": [entry]}))
    (config,) = stored.read(path, AscendConfig).values()
    assert at_batch_size(config, problem)[:2] == (3584, 2)


@pytest.mark.parametrize("field", [{"buffers": 1}, {"buffers": 5}, {"spread": -1}, {"narrowest": 0}, {"block": 0}])
def test_a_setting_out_of_range_is_refused(field):
    assert why_unusable(AscendConfig(64)._replace(**field), Workload(64, 2).problem(), NPUS[0])
