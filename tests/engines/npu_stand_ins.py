"""torch_npu's two merges in plain PyTorch, and a rank's rows for them. Nothing here calls our package."""

import sys
from unittest.mock import MagicMock

import torch

from .. import oracle
from .watching import marked

N, K, H, LOCAL = 7, 3, 24, 4


def weighted_sum(rows, index, weights, skips_zeros):
    """Slot by slot, in fp32. An index outside the rows drops its slot."""
    weights = torch.ones(len(index), 1) if weights is None else weights
    sums = torch.zeros(len(weights), rows.shape[1])
    for slot, (row, weight) in enumerate(zip(index.tolist(), weights.flatten().tolist(), strict=True)):
        if 0 <= row < len(rows) and not (skips_zeros and weight == 0):
            sums[slot // weights.shape[1]] += weight * rows[row].float()
    return sums.to(rows.dtype)


def install(chip):
    """A2 and A3 pass over a slot whose weight is 0, and the 950 multiplies by it."""

    def unpermute(permuted_tokens, sorted_indices, probs=None, restore_shape=None):
        return weighted_sum(permuted_tokens, sorted_indices, probs, skips_zeros=chip != "950")

    def finalize(rows, *, skip1, skip2, bias, scales, expanded_src_to_dst_row, export_for_source_row, drop_pad_mode):
        assert (skip1, skip2, bias, drop_pad_mode) == (None, None, None, 2)
        return weighted_sum(rows, expanded_src_to_dst_row, scales, skips_zeros=False)

    torch_npu = sys.modules.setdefault("torch_npu", MagicMock())
    torch_npu.npu_moe_token_unpermute = marked("launch unpermute", unpermute)
    torch.ops.npu.npu_moe_finalize_routing = marked("launch finalize", finalize)


class Rank:
    """What the second GEMM leaves. A remote slot has the index -1 and the weight 0, and no one has written its row."""

    def __init__(self, has_remote=True, skips_zeros=False):
        """For a merge that skips a weight of 0, one token's remote slots keep the index of their unwritten rows."""
        torch.manual_seed(0)
        ids = torch.rand(N, 2 * LOCAL).topk(K).indices
        ids[2] = torch.arange(LOCAL, LOCAL + K)  # a token with no expert here
        is_kept = ids < LOCAL if has_remote else torch.ones(N, K, dtype=torch.bool)
        self.ids = ids.where(is_kept, -1).int()
        self.by_token = torch.randn(N, K, H).where(is_kept[..., None], torch.nan).bfloat16()
        self.weights = torch.rand(N, K) * is_kept
        order = ids.flatten().argsort(stable=True)
        self.rows = self.by_token.flatten(0, 1)[order]
        has_index = is_kept.clone()
        has_index[2] |= skips_zeros
        self.index = order.argsort().where(has_index.flatten(), -1).int()

    def check(self, result, weights):
        """`weights` are as the merge has read them: the engine may have rounded them first."""
        wanted = oracle.expected(x=self.by_token, scales=weights, expert_idx=self.ids)
        assert wanted.isfinite().all()
        oracle.assert_same(result, wanted)
