"""Our kernels in place, under the executor's race detectors, in the layouts where threads share elements."""

import pytest
import torch

from moe_finalize import plan

from .. import oracle
from ..cases import make_call
from ..kernels.test_row_sums import assert_within_bound, with_gate, with_norm

pytestmark = pytest.mark.toolchain
BF16, FP32 = torch.bfloat16, torch.float32


@pytest.mark.parametrize(
    ("extra", "hidden", "rows", "skips", "out", "config"),
    [
        pytest.param(None, 520, BF16, BF16, "x1", {"block": 256, "tokens": 2, "warps": 1}, id="few threads"),
        pytest.param(None, 64, BF16, BF16, "x2", {"block": 64, "tokens": 1, "warps": 8}, id="replicas"),
        pytest.param(None, 64, BF16, FP32, "x1", {"block": 64, "tokens": 2, "warps": 8}, id="wide skip, replicas"),
        pytest.param(None, 1024, FP32, BF16, "x2", {"block": 1024, "tokens": 1, "warps": 4}, id="narrow skip"),
        pytest.param(with_norm, 8, BF16, BF16, "x2", {}, id="norm, replicas"),
        pytest.param(with_norm, 1040, BF16, FP32, "x1", {"group": 2}, id="norm, wide skip"),
        pytest.param(with_gate, 2048, BF16, FP32, "x1", {"block": 64}, id="gate, replicas"),
    ],
)
def test_no_race_reaches_the_output(fake_gpu, extra, hidden, rows, skips, out, config):
    call = make_call(3, 3, hidden, dtype=rows, bias=extra is with_norm, dropped=0.3, matrix_index=True)
    call |= {name: call[name].to(skips) for name in ("x1", "x2")}
    if extra:
        call = with_norm(call, "shared") if extra is with_norm else with_gate(call)
    result = call[out].clone()
    in_place = call | {out: result, "out": result}
    run = plan(**in_place, config=config, backend="cuda").run
    del in_place["drop_pad_mode"]
    run(**in_place)
    if extra:
        assert_within_bound(result, call)
    else:
        oracle.assert_same(result, oracle.expected(**call, out_dtype=skips))
