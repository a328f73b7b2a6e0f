"""The hook on trtllm-gen's experts, with several layers in one process. These need no engine."""

from types import SimpleNamespace

import pytest
import torch

from moe_finalize.plugins import vllm_trtllm
from moe_finalize.plugins.report import Report

SCALE = 2.0


class Runner:
    """Each token has one slot, whose row is the token itself. The hook is handed a weight of `weight_for_the_hook`."""

    is_monolithic, routed_scaling_factor = False, SCALE

    def __init__(self, hidden, weight_for_the_hook=1.0):
        self.experts, self.weight_for_the_hook = SimpleNamespace(post_gemm2_hook=None), weight_for_the_hook
        self._quant_method = SimpleNamespace(moe_kernel=SimpleNamespace(fused_experts=self.experts))
        self.moe_config = SimpleNamespace(hidden_dim=hidden, experts_per_token=1, in_dtype=torch.float32, num_experts=2)
        self.routed_experts = SimpleNamespace(forward_modular=self._forward_impl)

    def _forward_impl(self, x, *routing):
        output = x.clone()
        if hook := self.experts.post_gemm2_hook:
            index, weights = torch.arange(len(x))[:, None], torch.full((len(x), 1), self.weight_for_the_hook)
            hook(SimpleNamespace(gemm2_permuted=x, expanded_idx_to_permuted_idx=index, expert_weights=weights), output)
        return output


@pytest.fixture(autouse=True)
def nothing_compared_yet(monkeypatch):
    monkeypatch.setattr(vllm_trtllm, "_is_ours", {})
    monkeypatch.setattr(vllm_trtllm, "_disagrees", set())


def result_of(runner):
    """The value of a call on ones, and whether the merge says that it has applied the scale."""
    offer = SimpleNamespace(is_taken=False, saves=1, norm=None, tail=lambda: (None, SCALE, None))
    hook = vllm_trtllm.GemmHook(runner, offer, has_shared=False, report=Report("engine", ""))
    result = hook.forward(torch.ones(3, runner.moe_config.hidden_dim), None, None, None)
    return result.unique().item(), offer.is_taken


def test_experts_that_disagree_in_one_form_keep_their_merge_in_every_form():
    agreeing = Runner(hidden=8)
    assert result_of(agreeing) == (SCALE, True)
    assert result_of(Runner(hidden=16, weight_for_the_hook=3.0)) == (1, False)
    assert result_of(agreeing) == (1, False)
