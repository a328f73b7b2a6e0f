"""Tuning on first use must not fail the call that starts it."""

import pytest
import torch

from moe_finalize import moe_sum
from moe_finalize.tuning import first_use, sweep


def test_a_sweep_that_runs_out_of_memory_fails_no_call_and_is_not_tried_again(monkeypatch, empty_cache):
    sweeps = []

    def run(self, jobs):
        sweeps.append(jobs)
        raise torch.OutOfMemoryError("no room for the tuner's tensors")

    monkeypatch.setenv("MOE_FINALIZE_AUTOTUNE", "1")
    monkeypatch.setattr(first_use, "_given_up", set())
    monkeypatch.setattr(sweep.Sweep, "run", run)
    with pytest.warns(UserWarning, match="goes on untuned: no room"):
        assert moe_sum(torch.ones(1, 2, 64), backend="interpreter").eq(2).all()
    assert moe_sum(torch.ones(2, 2, 64), backend="interpreter").eq(2).all()
    assert len(sweeps) == 1
