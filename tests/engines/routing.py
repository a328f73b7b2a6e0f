"""The compiled kernel with which both engines sort the slots for their Triton GEMMs, in PyTorch."""


def align_blocks(local_ids, block, sorted_slots, block_experts, total):
    """Each expert's slots, padded to whole blocks. A negative id gets none."""
    flat, start = local_ids.flatten(), 0
    sorted_slots.fill_(len(flat))
    block_experts.fill_(-1)
    for expert in flat[flat >= 0].unique().tolist():
        (slots,) = (flat == expert).nonzero(as_tuple=True)
        end = start + -(-len(slots) // block) * block
        sorted_slots[start : start + len(slots)] = slots
        block_experts[start // block : end // block] = expert
        start = end
    total.fill_(start)
