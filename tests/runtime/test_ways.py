"""Calls that must go through the dispatcher, or must not be seen, although their tensors are plain."""

import numpy as np
import pytest
import torch

from moe_finalize import check_indices, moe_finalize_routing, moe_sum, warmup
from moe_finalize.plans.cache import problems_of


def test_functionalize_writes_an_out_from_outside_the_transform():
    rows, out = torch.ones(3, 2, 8), torch.zeros(3, 8)
    assert torch.func.functionalize(lambda factor: moe_sum(rows, out=out) * factor)(torch.tensor(3.0)).eq(6).all()
    assert out.eq(2).all()


def test_a_subclass_that_needs_a_gradient_keeps_its_type(empty_cache):
    class Marked(torch.Tensor):
        pass

    rows = torch.ones(3, 2, 8).as_subclass(Marked).requires_grad_()
    assert [type(moe_sum(rows)) for _ in ("cold", "warm")] == [Marked] * 2


def test_grad_mode_inside_inference_mode_records_nothing():
    rows = torch.ones(3, 2, 8, requires_grad=True)
    with torch.inference_mode(), torch.enable_grad():
        for _ in ("cold", "warm"):
            assert moe_sum(rows, torch.ones(3, 2), out=torch.empty(3, 8)).eq(2).all()


def test_a_backward_pass_gets_pythons_integers():
    rows = torch.ones(6, 8, requires_grad=True)
    options = moe_finalize_routing(
        rows, torch.arange(6), drop_pad_mode=np.int64(2), k=np.int8(2)
    ).grad_fn.others.options
    assert (type(options.drop_pad_mode), type(options.k)) == (int, int)


@pytest.mark.parametrize("function", [check_indices, warmup])
def test_keywords_that_the_function_would_refuse(function):
    rows, index = torch.ones(2, 8), torch.arange(2)
    for extra in ({"config": {}}, {"expanded_x": rows}):
        with pytest.raises(TypeError):
            function(rows, index, **extra)


@pytest.mark.toolchain
def test_the_calls_of_a_sweep_on_first_use_are_not_the_programs(monkeypatch, tables, empty_cache):
    monkeypatch.setenv("MOE_FINALIZE_AUTOTUNE", "1")
    assert len(problems_of(lambda: moe_sum(torch.ones(1, 1, 8), backend="interpreter"))) == 1
    assert any(tables.glob("*.json"))
