"""The rules on index values. Checking them waits for the device, so an ordinary call does not."""

import torch

from ..kernels.operands import OPERANDS
from .arguments import Arguments
from .errors import invalid
from .problem import Sizes
from .reference import decode, index_by_token


def check_index_values(arguments: Arguments, sizes: Sizes) -> None:
    # Without what is read by expert, a slot is bad for its row or for an id outside the map.
    tensors = {name: tensor for name, tensor in arguments.tensors.items() if not OPERANDS[name].is_per_expert}
    rows, ids = index_by_token(tensors, sizes).long(), tensors.get("expert_idx")
    slots = decode(arguments._replace(tensors=tensors), sizes)
    lowest = -1 if sizes.scenario.padded or tensors["expanded_row_idx"].dim() == 2 or arguments.options.ranges else 0
    bad_row = slots.bad | (rows == -1) & (lowest == 0) & (True if ids is None else ids >= 0)
    rules = [("expanded_row_idx", rows, bad_row, f"{lowest} to {sizes.num_rows - 1}")]
    if ids is not None and slots.experts is not None:
        if sizes.num_experts is not None:
            name = "expert_map" if "expert_map" in tensors else "expert_idx"
            bad_expert = slots.reads_row & (slots.experts >= sizes.num_experts)
            rules.append((name, slots.experts, bad_expert, f"at most {sizes.num_experts - 1}"))
        if "expert_map" in tensors:
            count = len(tensors["expert_map"])
            rules.insert(0, ("expert_idx", ids, slots.bad & (ids >= count), f"at most {count - 1}"))

    found = torch.stack([bad for _, _, bad, _ in rules], dim=2).nonzero()
    if len(found) > 0:
        token, slot, rule = found[0].tolist()
        name, values, _, expected = rules[rule]
        raise invalid(name, expected, f"{values[token, slot].item()} at token {token}, slot {slot}")
