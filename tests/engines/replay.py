"""Replays the calls that an engine has made on the compiled kernels."""

import torch

from moe_finalize.core.arguments import VENDOR_OPTIONS, VENDOR_TENSORS
from moe_finalize.core.problem import Scenario
from moe_finalize.runtime.dispatch import execute

from .. import oracle


def replay(calls, device):
    """Each must give the interpreter's bits. On a CPU, this needs the fixture `fake_gpu`."""
    assert calls
    for call in calls:
        named = {name: tensor.to(device) for name, tensor in call["tensors"].items()} | call["numbers"]
        named |= call["options"] | {"backend": "cuda", "out": torch.full_like(call["result"], torch.nan, device=device)}
        if named["drop_pad_mode"] == Scenario.TOKEN_ORDER:
            named["drop_pad_mode"] = Scenario.TOKEN_ORDER  # the number alone is no mode
        tensors, options = (
            tuple(named.pop(name, None) for name in names) for names in (VENDOR_TENSORS, VENDOR_OPTIONS)
        )
        result = execute(tensors, options, {name: value for name, value in named.items() if value is not None})
        if call["normed"] is not None:
            normed, result = result
            torch.testing.assert_close(normed.cpu(), call["normed"])  # the order of the squares' sum is the back end's
        oracle.assert_same(result.cpu(), call["result"])
