"""torch_npu's functions, on any device: `from moe_finalize import compat as torch_npu`."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .core.arguments import is_integer
from .core.errors import MoeFinalizeError, invalid, mismatched, missing, renamed
from .runtime.dispatch import execute

__all__ = ["npu_moe_finalize_routing", "npu_moe_token_unpermute"]

_FINALIZE_NAMES = {
    "expanded_x": "expanded_permuted_rows",
    "expanded_row_idx": "expanded_src_to_dst_row",
    "x1": "skip1",
    "x2": "skip2",
    "expert_idx": "export_for_source_row",
}
_UNPERMUTE_NAMES = {"expanded_x": "permuted_tokens", "expanded_row_idx": "sorted_indices", "scales": "probs"}
_execute: Callable[..., Tensor] = execute  # these calls have one result


def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None = None,
    drop_pad_mode: int | None = 0,
    k: int | None = 1,
    *,
    expert_for_source_row: Tensor | None = None,
) -> Tensor:
    """As on the Ascend 950: the buffer has any number of rows, and in modes 0 and 2 an index past it is dropped.

    The vendor's schema spells the expert ids `export_for_source_row`, and its manual `expert_for_source_row`.
    """
    if expert_for_source_row is not None and export_for_source_row is not None:
        raise invalid("expert_for_source_row", "None, since export_for_source_row is given", "a tensor")
    experts = export_for_source_row if expert_for_source_row is None else expert_for_source_row
    experts = None if bias is None else experts  # the vendor reads them only for the bias, so no id drops a slot
    rows, mode = expanded_permuted_rows, 0 if drop_pad_mode is None else drop_pad_mode
    try:
        index = _as_matrix(expanded_src_to_dst_row, scales, 1 if k is None else k, column_order=mode in (0, 1))
        extras = _within_buffer(rows) if mode in (0, 2) else {}
        return _execute((rows, index, skip1, skip2, bias, scales, experts, None), (mode, None, None, "auto"), extras)
    except MoeFinalizeError as error:
        raise renamed(error, _FINALIZE_NAMES) from None


def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """out[i] = sum over k of probs[i, k] * permuted_tokens[sorted_indices[i * K + k]]; K is 1 without `probs`.

    As on A2 and A3, a slot is dropped if its index is past the buffer or its probability is exactly 0: vllm-ascend
    points remote slots at any row and relies on that. The vendor ignores `restore_shape` too.
    """
    if padded_mode:
        raise invalid("padded_mode", "False, the only value that the vendor supports", padded_mode)
    try:
        index = _as_matrix(sorted_indices, probs, 1, column_order=False)
        extras = {**_within_buffer(permuted_tokens), "drops_zero_scales": probs is not None}
        return _execute((permuted_tokens, index, None, None, None, probs, None, None), (2, None, None, "auto"), extras)
    except MoeFinalizeError as error:
        raise renamed(error, _UNPERMUTE_NAMES) from None


def _as_matrix(index: object, scales: object, k: int, *, column_order: bool) -> Tensor:
    """The engines' form, in which the buffer's length is free."""
    if index is None:
        raise missing("expanded_row_idx")
    if not isinstance(index, Tensor):
        raise invalid("expanded_row_idx", "a tensor", type(index).__name__)
    if scales is not None:
        k = scales.shape[1] if isinstance(scales, Tensor) and scales.dim() == 2 else 1  # else the checks object
        if k == 0:
            raise mismatched("scales", "K of at least 1", "K = 0")
    elif not is_integer(k) or k < 1:
        raise mismatched("k", "an integer of at least 1", repr(k))
    else:
        k = int(k)
    if index.dim() != 1 or index.shape[0] % k != 0:
        raise mismatched("expanded_row_idx", f"shape (N*K,) with K = {k}", tuple(index.shape))
    tokens = index.shape[0] // k
    shape = (k, tokens) if column_order else (tokens, k)
    if hasattr(index, "device_mesh"):  # a DTensor
        from .runtime.sharding import replicated_as

        return replicated_as(index, shape)
    return index.view(shape)


def _within_buffer(rows: object) -> dict[str, object]:
    """The extra that drops a slot whose index is past the buffer."""
    return {"valid_row_count": rows.shape[0]} if isinstance(rows, Tensor) and rows.dim() == 2 else {}
