"""Calls for tests, with NaN wherever nothing may be read."""

from itertools import count

import torch

from moe_finalize import SpecialExperts
from moe_finalize.tuning.workload import map_tensors

NAN = float("nan")
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
LAYOUTS = ("transposed", "padded", "odd_padded", "every_other", "unaligned", "outer_slice")
# Fields of Workload: each alone, then all.
EXTRAS = [
    {"valid_rows": "tensor"},
    {"routed_scale": 2.5},
    {"x1_gate": True},
    {"zero_experts": 8},
    {"copy_experts": 8},
    {"constant_experts": 8},
    {"inputs": ("expert_map",)},
]
EXTRAS += [{name: value for extra in EXTRAS for name, value in extra.items()}, {"mode": 4}]
# The layers' tails that the benchmark times, as fields of a Workload.
TAILS = {
    "Qwen3-30B-A3B": {"hidden": 2048, "top_k": 8, "skips": 1, "output_norm": "weighted"},
    "gpt-oss-120b": {"hidden": 2880, "top_k": 4, "skips": 1, "bias": True, "output_norm": "weighted"},
    "DeepSeek-V3": {"hidden": 7168, "top_k": 8, "skips": 2, "routed_scale": 2.5, "output_norm": "weighted"},
}


def make_call(
    tokens=3,
    top_k=2,
    hidden=24,
    mode=2,
    dtype=torch.bfloat16,
    *,
    skips=2,
    bias=True,
    scales=torch.float32,
    index=torch.int32,
    dropped=0.0,
    matrix_index=False,
    seed=0,
):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape, dtype=dtype):
        # A spread of magnitudes, so that the order of the additions shows in the result.
        exponents = torch.randint(-4, 5, shape, generator=generator)
        return (torch.randn(shape, generator=generator) * 2.0**exponents).to(dtype)

    experts = top_k + 1
    buffer_shape = (experts, tokens + 1, hidden) if mode in (1, 3) else (tokens * top_k, hidden)
    buffer = random(*buffer_shape)
    flat = buffer.flatten(0, -2)
    rows = torch.randperm(len(flat), generator=generator)[: tokens * top_k].view(tokens, top_k)
    kept = torch.rand(tokens, top_k, generator=generator) >= dropped
    flat[~torch.isin(torch.arange(len(flat)), rows[kept])] = NAN
    rows = rows.where(kept, -1).to(index)
    rows = (rows.t() if mode in (0, 1) else rows).contiguous()

    call = {"expanded_x": buffer, "expanded_row_idx": rows if matrix_index else rows.flatten(), "drop_pad_mode": mode}
    call |= {name: random(tokens, hidden) for name in ("x1", "x2")[:skips]}
    if bias:
        call["bias"] = random(experts, hidden)
        call["expert_idx"] = torch.randint(experts, kept.shape, generator=generator).where(kept, experts).to(index)
    if scales:
        call["scales"] = random(tokens, top_k, dtype=scales).where(kept, NAN)
    elif not matrix_index:
        call["k"] = top_k
    return call


def with_special_experts(call, kinds=("zero", "copy", "constant"), seed=0):
    """Half the slots become special, with wild row indices. Ids start at the last row of `bias`: some have one."""
    generator = torch.Generator().manual_seed(seed)
    ids, hidden, dtype = call["expert_idx"], call["expanded_x"].shape[-1], call["expanded_x"].dtype
    first = ids.shape[1]
    order = kinds if seed % 2 else kinds[::-1]
    fields = {kind: (first + 2 * place, first + 2 * place + 2) for place, kind in enumerate(order)}
    special = torch.rand(ids.shape, generator=generator) < 0.5
    ids = torch.where(
        special, torch.randint(first, first + 2 * len(kinds), ids.shape, generator=generator), ids % first
    )
    changes = {"expert_idx": ids.to(call["expert_idx"].dtype)}
    if "scales" in call:
        changes["scales"] = call["scales"].nan_to_num(0.75).where(special, call["scales"])
    if (index := call.get("expanded_row_idx")) is not None:
        in_order = (special.t() if call["drop_pad_mode"] < 2 else special).reshape(index.shape)
        wild = torch.tensor([-1, -7, 0, 10**6])[torch.randint(4, index.shape, generator=generator)]
        changes["expanded_row_idx"] = torch.where(in_order, wild.to(index.dtype), index)
    names = ("alpha1", "alpha2", "v") if "constant" in kinds else ()
    fields |= {name: torch.randn(2, hidden, generator=generator).to(dtype) for name in names}
    x = torch.randn(len(ids), hidden, generator=generator).to(dtype)
    return call | changes | {"special_experts": SpecialExperts(x, **fields)}


def laid_out(tensor, layout):
    """The same values, as a view of a larger buffer full of poison."""
    *outer, width = tensor.shape

    def poison(*shape):
        return torch.full(shape, NAN if tensor.is_floating_point() else 2**30, dtype=tensor.dtype)

    if layout == "transposed":
        view = poison(*reversed(tensor.shape)).permute(*reversed(range(tensor.dim())))
    elif layout == "padded":
        view = poison(*outer, width + 16)[..., :width]
    elif layout == "odd_padded":
        view = poison(*outer, width + 3)[..., :width]
    elif layout == "every_other":
        view = poison(*outer, width * 2)[..., ::2]
    elif layout == "unaligned":
        view = poison(tensor.numel() + 1)[1:].view(tensor.shape)
    elif tensor.dim() == 3:
        view = poison(outer[0], outer[1] + 2, width)[:, 1:-1]
    else:
        view = poison(len(tensor) * 2, *tensor.shape[1:])[::2]
    return view.copy_(tensor)


def with_strides_of_their_own(call):
    """No two tensors have the same step between columns, so none can be read with another's strides."""
    steps = count(1)

    def spread(tensor):
        step = next(steps)
        wide = tensor.new_full((*tensor.shape, step), NAN if tensor.is_floating_point() else 2**30)
        return wide[..., 0].copy_(tensor)

    return map_tensors(spread, call)


def tensor_names(call):
    return [name for name, value in call.items() if torch.is_tensor(value)]


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)
