"""Importing this registers `experts_implementation="moe_finalize"` with Hugging Face transformers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import wrapt
from torch import Tensor

from .api import moe_finalize_routing, moe_sum
from .core.arguments import ExpertNorm
from .core.checks import ROW_SUM_LIMIT
from .core.errors import MoeFinalizeError, invalid
from .core.problem import Mode
from .core.routing import route
from .core.torch_internals import has_hooks

try:
    from transformers import PreTrainedModel
    from transformers.integrations import moe
    from transformers.integrations.finegrained_fp8 import FP8Experts
except ImportError as error:
    raise ImportError(
        "moe_finalize.transformers needs transformers 5.12 or later: install moe-finalize with the extra [transformers]"
    ) from error

__all__ = ["experts_forward"]

# Multiplies each row by its own expert's matrix, given every expert's.
Project = Callable[[Tensor, Tensor], Tensor]
Merge = Callable[..., Tensor]  # our call on the experts' rows, which still lacks the keywords that both paths share
# The norms that the merge takes over, by the classes of the experts and of the norm.
_NORMS: dict[tuple[str, str], dict[str, Any]] = {
    ("MuseSparkExperts", "MuseSparkTextInputScaledRMSNorm"): {"weight_offset": 1.0, "weight_first": True},
    ("ErgoExperts", "ErgoExpertNorm"): {"round_rows": True},
}


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, backend: str = "auto"
) -> Tensor:
    """An experts module's forward: transformers' matrix products, then one launch for everything after them."""
    path = _batched if _prefers_batched(experts, hidden_states, top_k_index) else _grouped
    # Versions without the flag may pass a remote expert, whose id is the local expert count, at any time.
    has_remote = getattr(experts, "_is_expert_parallel", True)
    norm = _known_norm(experts) if _has_norm(experts) else None
    merge = path(experts, hidden_states, top_k_index, has_remote, norm)
    return merge(scales=top_k_weights, out_dtype=hidden_states.dtype, backend=backend, expert_norm=norm)


def _has_norm(experts: Any) -> bool:
    return bool(getattr(experts, "has_post_expert_norm", False))


def _known_norm(experts: Any) -> ExpertNorm | None:
    """The norm after each expert, if the merge can take it over: an unchanged module of a model that we know."""
    module = getattr(experts, "post_expert_norm", None)
    fields = _NORMS.get((type(experts).__name__, type(module).__name__))
    if module is None or fields is None or not type(module).__module__.startswith("transformers.models."):
        return None
    # A hook, a wrapper or a sharded weight has to see the module called.
    is_wrapped = "forward" in vars(module) or "_apply_post_expert_norm" in vars(experts)
    is_plain = type(module.weight) is torch.nn.Parameter and module.weight.shape[-1] <= ROW_SUM_LIMIT
    if is_wrapped or has_hooks(module) or not is_plain:
        return None
    return ExpertNorm(module.weight, module.eps, **fields)


def _prefers_batched(experts: Any, hidden: Tensor, ids: Tensor) -> bool:
    """The default decodes on an accelerator with batched products: they launch less, and never wait for the device."""
    if hasattr(moe, "get_best_experts_implementation"):
        return bool(moe.get_best_experts_implementation(experts, hidden, ids) == "batched_mm")
    # Older versions switch inside `generate`, and only for their own name. A slot costs a copy of its expert.
    return not (hidden.is_cpu or hidden.requires_grad) and ids.numel() <= experts.num_experts


def _batched(experts: Any, hidden: Tensor, ids: Tensor, has_remote: bool, norm: ExpertNorm | None) -> Merge:
    if has_remote:  # -1 drops the slot, and still indexes a matrix
        ids = ids.masked_fill(ids >= experts.num_experts, -1)
    row_experts = ids.flatten()

    def project(rows: Tensor, matrices: Tensor) -> Tensor:
        if experts.is_transposed:
            return torch.bmm(rows.unsqueeze(1), matrices[row_experts]).squeeze(1)
        return torch.bmm(matrices[row_experts], rows.unsqueeze(2)).squeeze(2)

    rows, bias = _run_experts(experts, hidden.repeat_interleave(ids.shape[1], 0), row_experts, project, norm)
    return partial(moe_sum, rows.unflatten(0, ids.shape), bias=bias, expert_idx=ids)


def _grouped(experts: Any, hidden: Tensor, ids: Tensor, has_remote: bool, norm: ExpertNorm | None) -> Merge:
    count = experts.num_experts
    index, tokens, ends = route(ids, count)
    # Remote slots sort last, into rows that no product writes. The merge never reads those, but gradients would.
    guards_gradients = has_remote and torch.is_grad_enabled()
    row_experts = unwritten = None
    if guards_gradients or experts.has_bias or (_has_norm(experts) and norm is None):
        row_experts = torch.searchsorted(
            ends, torch.arange(tokens.shape[0], device=ends.device, dtype=ends.dtype), right=True
        )
        unwritten = (row_experts == count).unsqueeze(1) if guards_gradients else None
        row_experts = row_experts.clamp(max=count - 1) if has_remote else row_experts

    def cleared(rows: Tensor) -> Tensor:
        return rows if unwritten is None else rows.masked_fill(unwritten, 0)

    def project(rows: Tensor, matrices: Tensor) -> Tensor:
        return cleared(_grouped_mm(cleared(rows), matrices if experts.is_transposed else matrices.mT, ends))

    rows, bias = _run_experts(experts, hidden[tokens], row_experts, project, norm)
    needed_ids = None if bias is None and norm is None else ids
    return partial(moe_finalize_routing, rows, index, bias=bias, expert_idx=needed_ids, drop_pad_mode=Mode.DROPLESS_ROW)


def _grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """PyTorch's grouped product needs every row to be a multiple of 16 bytes. transformers has a loop for the rest."""
    is_aligned = all(size * matrices.element_size() % 16 == 0 for size in matrices.shape[1:])
    product = moe._grouped_mm if is_aligned else torch.ops.transformers.grouped_mm_fallback
    out: Tensor = product(rows.to(matrices.dtype), matrices, ends)
    return out


def _run_experts(
    experts: Any, rows: Tensor, row_experts: Tensor | None, project: Project, norm: ExpertNorm | None
) -> tuple[Tensor, Tensor | None]:
    """Each row through its expert, and the (E, H) bias that is left for the merge to add."""
    rows = project(rows, experts.gate_up_proj if experts.has_gate else experts.up_proj)
    if experts.has_bias:
        first_bias = (experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias)[row_experts]
        # Selective checkpointing keeps the product, and refuses one that was written to.
        rows = (rows + first_bias).to(rows.dtype) if torch.is_grad_enabled() else rows.add_(first_bias)
    rows = project(experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows), experts.down_proj)
    bias = experts.down_proj_bias.to(rows.dtype) if experts.has_bias else None  # they differ under autocast
    if _has_norm(experts) and norm is None:  # the model's own, which must see the bias
        return experts._apply_post_expert_norm(rows if bias is None else rows + bias[row_experts], row_experts), None
    return rows, bias


def _is_ours(setting: object) -> bool:
    function = moe.ALL_EXPERTS_FUNCTIONS.get(setting)
    return getattr(function, "func", function) is experts_forward  # also as a `partial`, under any name


def _not_for_fp8(setting: object) -> MoeFinalizeError:
    """FP8 experts look the setting up in a registry of their own, and would fail in the first forward pass."""
    expected = "one of transformers' own, since this model has FP8 experts"
    return invalid("experts_implementation", expected, repr(setting))


def _when_set(check: Callable[..., str], model: Any, args: Any, kwargs: Any) -> str:
    setting = check(*args, **kwargs)
    if _is_ours(setting) and any(isinstance(module, FP8Experts) for module in model.modules()):
        raise _not_for_fp8(setting)
    return setting


def _when_quantized(build: Callable[..., None], experts: Any, args: Any, kwargs: Any) -> None:
    """`from_pretrained` puts these experts in after the setting is made, and before it reads any weight."""
    config = args[0] if args else kwargs.get("config")
    if _is_ours(setting := getattr(config, "_experts_implementation", None)):
        raise _not_for_fp8(setting)
    build(*args, **kwargs)


moe.ALL_EXPERTS_FUNCTIONS.register("moe_finalize", experts_forward)
wrapt.wrap_function_wrapper(PreTrainedModel, "get_correct_experts_implementation", _when_set)
wrapt.wrap_function_wrapper(FP8Experts, "__init__", _when_quantized)
