"""What a type checker knows of each result. mypy reads this file, and nothing runs it."""

from typing import assert_type

from torch import Tensor

from moe_finalize import NormedTotal, OutputNorm, moe_finalize_routing, moe_sum, plan


def results(rows: Tensor, index: Tensor, norm: OutputNorm) -> None:
    assert_type(moe_finalize_routing(rows, index, routed_scale=2.0), Tensor)
    assert_type(moe_finalize_routing(rows, index, output_norm=None), Tensor)
    assert_type(moe_finalize_routing(rows, index, output_norm=norm), NormedTotal)
    assert_type(moe_sum(rows), Tensor)
    assert_type(moe_sum(rows, x1=rows, output_norm=norm), NormedTotal)
    assert_type(plan(rows, index).run(rows, index), Tensor)
    assert_type(plan(rows, index, output_norm=norm).run(rows, index, output_norm=norm), NormedTotal)
    moe_sum(rows, routed_scales=2.0)  # type: ignore[call-overload]
