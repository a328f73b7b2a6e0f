"""Whether a back end's kernels give plain PyTorch's results on a device."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..core.arguments import ExpertNorm
from ..core.checks import checked_problem
from ..core.keywords import arguments_of
from . import pytorch
from .base import Backend

# H ends inside a tile, and spans several warps. With so many slots and a bias, the lanes share the routing.
TOKENS, TOP_K, HIDDEN = 2, 9, 1544


def why_unlike_torch(backend: Backend, device: torch.device) -> str | None:
    """It compiles two kernels and waits for the device, and leaves torch's random state alone."""
    with ThreadPoolExecutor(1) as thread:  # the caller's dispatch modes, such as fake tensors, do not reach it
        return thread.submit(_compare, backend, device).result()


def _compare(backend: Backend, device: torch.device) -> str | None:
    try:
        call = _seeded_call(device)
        # In fp32, a fused multiply-add shows.
        if not torch.equal(*(_run(each, call, torch.float32) for each in (backend, pytorch.BACKEND))):
            return "its kernel's sum differs from PyTorch's there"
        # Two slots show a sum across lanes, and compile sooner.
        call |= {name: call[name][:, :2] for name in ("expanded_row_idx", "scales", "expert_idx")}
        call["expert_norm"] = ExpertNorm()
        ours, theirs = (_run(each, call, torch.bfloat16) for each in (backend, pytorch.BACKEND))
        # The order of a sum over H may move a result to the next bf16.
        if not torch.allclose(ours.float(), theirs.float(), rtol=2**-7, atol=2**-12):
            return "its kernel's norm differs from PyTorch's there"
    except torch.OutOfMemoryError:  # it says nothing of the kernel, so a later call compares again
        raise
    except Exception as error:  # of the compiler, the C compiler, the driver or the launch
        return f"its kernel fails there: {error!r}"
    return None


def _seeded_call(device: torch.device) -> dict[str, Any]:
    generator, slots = torch.Generator().manual_seed(0), TOKENS * TOP_K

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    order = torch.arange(slots, dtype=torch.int32, device="cpu").view(TOKENS, TOP_K) * 7 % slots  # a permutation
    tensors = {
        "expanded_x": random(slots, HIDDEN).bfloat16(),
        "expanded_row_idx": order.where(order % 4 != 3, -1),
        "x1": random(TOKENS, HIDDEN).bfloat16(),
        "bias": random(TOP_K, HIDDEN).bfloat16(),
        "scales": random(TOKENS, TOP_K),
        "expert_idx": order % TOP_K,
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()} | {"drop_pad_mode": 2}


def _run(backend: Backend, call: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """With no plan, so that nothing is recorded, tuned or cached for these calls."""
    out = call["x1"].new_full((TOKENS, HIDDEN), torch.nan, dtype=dtype)
    arguments = arguments_of(**call, out=out)
    problem, tensors = checked_problem(arguments), tuple(arguments.tensors.values())
    launch = backend.prepare(problem)(TOKENS, problem.sizes.num_rows, {})
    launch(tensors, out, [*(tensor.data_ptr() for tensor in tensors), *arguments.numbers.values()])
    return out.cpu()  # type: ignore[no-any-return]
