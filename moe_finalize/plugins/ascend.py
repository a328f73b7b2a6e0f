"""The adapters for vllm-ascend 0.35.0rc1 and for SGLang's NPU functions. Each engine's plugin adds its own."""

import dataclasses
import sys
from typing import Annotated, Any

from torch import Tensor

from ..core.arguments import Call
from .merges import LeftToEngine, merge
from .samples import TOKENS, Ids, Index, MaskedScales, Rows, Sample, Scales

DISPATCHER = "vllm_ascend.ops.fused_moe.token_dispatcher"


def _unpermute(rows: Tensor, index: Tensor, weights: Tensor | None) -> Call:
    """As `npu_moe_token_unpermute` on A2 and A3, where a weight of 0 drops its slot. So does an index of -1, for us."""
    extras = {"valid_row_count": rows.shape[0], "drops_zero_scales": weights is not None}
    return merge(rows, _by_token(index, weights), weights, None, None, extras)


def _by_token(index: Tensor, weights: Tensor | None) -> Tensor:
    return index.view(-1, 1) if weights is None else index.view_as(weights)


def _combine(rows: Tensor, index: Tensor, weights: Tensor, shape: tuple[int, ...]) -> Call:
    if sys.modules[DISPATCHER].get_ascend_config().ascend_compilation_config.enable_super_kernel:
        raise LeftToEngine("enable_super_kernel is on, and a Triton kernel cannot be part of one")
    if len(shape) != 2:
        raise LeftToEngine("its result is not (N, H)")
    return _unpermute(rows, index, weights)


def _small_gathered(sample: Sample, real: Any) -> object:
    return dataclasses.replace(
        real,
        topk_weights=sample.masked_scales(real.topk_weights),
        expanded_row_idx=sample.marked_index(real.expanded_row_idx),
        restore_shape=(TOKENS, real.restore_shape[1]),
    )


def _small_exchanged(sample: Sample, real: Any) -> object:
    return dataclasses.replace(
        real,
        topk_weights=sample.masked_scales(real.topk_weights),
        reversed_local_input_permutation_mapping=sample.index(real.reversed_local_input_permutation_mapping),
        hidden_shape=(TOKENS, real.hidden_shape[1]),
        hidden_shape_before_permute=(TOKENS, real.hidden_shape[1]),
    )


def token_combine(
    self: object, hidden_states: Rows, combine_metadata: Annotated[Any, _small_gathered], bias: object = None
) -> Call:
    """One launch for a cast of the weights, `abs` of the index and the merge. The engine ignores `bias` too."""
    metadata = combine_metadata
    return _combine(hidden_states, metadata.expanded_row_idx, metadata.topk_weights, metadata.restore_shape)


def combine_postprocess(
    self: object, permutated_local_input_tokens: Rows, combine_metadata: Annotated[Any, _small_exchanged]
) -> Call:
    """One launch for a cast of the weights and the merge."""
    metadata = combine_metadata
    index = metadata.reversed_local_input_permutation_mapping
    return _combine(permutated_local_input_tokens, index, metadata.topk_weights, metadata.hidden_shape)


def npu_moe_finalize_routing(
    hidden_states: Rows,
    expanded_row_idx: Index,
    topk_weights: Scales | None = None,
    topk_ids: Ids | None = None,
    drop_pad_mode: int = 2,
) -> Call:
    """Without a bias, the vendor never reads the ids."""
    if drop_pad_mode != 2:
        raise LeftToEngine("its mode is not 2")
    if expanded_row_idx.shape[0] != hidden_states.shape[0]:
        raise LeftToEngine("its index and its rows differ in number")
    return merge(hidden_states, _by_token(expanded_row_idx, topk_weights), topk_weights, None, None)


def npu_moe_token_unpermute(
    hidden_states: Rows, expanded_row_idx: Index, topk_weights: MaskedScales | None = None
) -> Call:
    return _unpermute(hidden_states, expanded_row_idx, topk_weights)
