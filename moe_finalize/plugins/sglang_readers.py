"""Whether anything in SGLang could read a layer's sum before the next layer's norm does."""

import sys
from typing import Any

from sglang.kernels.fused_op import get_fused_op_backend
from sglang.srt.layers.layer_boundary.ops import keep_output
from sglang.srt.layers.layer_boundary.residual.add_norm import NORM_QUANT_READOUT, PLAIN_ADD
from sglang.srt.layers.layernorm import is_batch_invariant_mode_enabled
from sglang.srt.layers.moe.moe_runner.triton import fused_experts_none_to_triton
from sglang.srt.runtime_context import get_flags, get_lora, get_observability, get_parallel

from ..core.torch_internals import has_hooks
from .merges import WIDEST_NORMED_ROW
from .report import first_feature
from .tested import stored, why_untested


def obstacle_in_model(model: Any) -> str | None:
    """What the engine's flags fix. Some of them act at some batch sizes only, and so keep us out at all."""
    if reason := why_untested(type(model)):
        return reason
    features = {
        "an all-reduce after the merge": get_parallel().tp_size > 1,
        "LoRA": get_lora().enable_lora,
        "torch.compile": get_flags().capture.enable_torch_compile,
        "forward hooks": get_observability().forward_hooks,  # they are registered after the graphs' capture
        "a forced back end for its operators": get_fused_op_backend() is not None,
        "deterministic inference": is_batch_invariant_mode_enabled(),
    }
    return first_feature("the model", features)


def obstacle_between(layer: Any, following: Any) -> str | None:
    """What is fixed once the model is loaded. Each part is known to be tested before its attributes are read."""
    return (
        _first_untested(layer, following)
        or _obstacle_in_block(layer.mlp)
        or _obstacle_in_experts(layer.mlp.experts)
        or _obstacle_in_boundaries(layer.ffn_boundary, following.attn_boundary)
        or _obstacle_in_norm(following.attn_boundary.norm, getattr(following, "attn_quant_format", ""))
    )


def _obstacle_in_block(block: Any) -> str | None:
    if reason := _first_untested(block):
        return reason
    if type(block).__name__ != "Glm4MoeSparseMoeBlock":  # its module need not be imported
        return None
    is_on_cuda = sys.modules[type(block).__module__]._is_cuda
    features = {
        "a shared expert that is added apart": block.num_fused_shared_experts == 0,
        "a scale that is applied apart": not (is_on_cuda or block.routed_scaling_fused_in_topk),
    }
    return first_feature("the layer", features)


def _obstacle_in_experts(experts: Any) -> str | None:
    if reason := _first_untested(experts) or _first_untested(experts.dispatcher, experts.quant_method):
        return reason
    method = experts.quant_method
    runner: Any = getattr(method, "runner", None)
    if getattr(runner, "fused_func", None) is not fused_experts_none_to_triton:
        return "the experts do not run on the Triton runner alone"
    if reason := _first_untested(runner):
        return reason
    forward = method._forward_method or method._resolve_forward_method()
    features = {
        "another platform's experts": getattr(forward, "__func__", None) is not type(method).forward_cuda,
        "experts that do not work in place": not runner.config.inplace,
        "weights from other ranks": experts._dwdp_bound,
        "tokens from other ranks": experts.dispatcher.fp4_allgather,
    }
    return first_feature("the layer", features)


def _obstacle_in_boundaries(leaving: Any, entering: Any) -> str | None:
    if reason := _first_untested(leaving, entering) or _first_untested(leaving.plan.output):
        return reason
    passes_the_sum_on = leaving.plan.fusions is None and all(map(_is_plain_exit, leaving.plan.paths.values()))
    only_adds_and_normalises = entering.declaration.read == NORM_QUANT_READOUT and all(
        path.entry.declared_sum is None for path in entering.plan.paths.values()
    )
    has_transport = leaving.declaration.row_transport is not None or entering.declaration.row_transport is not None
    if passes_the_sum_on and only_adds_and_normalises and not has_transport:
        return None
    return "the layer's boundary does more than add and normalise"


def _is_plain_exit(path: Any) -> bool:
    output = path.output
    is_changed = output.transform is not None or output.sum_impl is not None or output.update is not PLAIN_ADD
    is_moved = path.output_move is not keep_output or path.returns_over_dp or path.writes_at_handoff
    return not (is_changed or is_moved or path.exit.sum_left_to_next_input is not None)


def _obstacle_in_norm(norm: Any, quant_format: str) -> str | None:
    if reason := _first_untested(norm):
        return reason
    features = {
        f"rows wider than {WIDEST_NORMED_ROW}": norm.hidden_size > WIDEST_NORMED_ROW,
        "a quantiser": quant_format or norm._quant_linear is not None,
        "a variance over part of the row": norm.variance_size_override is not None,
        "a rounding of its own": norm.cast_x_before_out_mul or norm.fp32_residual or norm.override_orig_dtype,
        "no weight": not norm.has_weight,
    }
    return first_feature("the next norm", features)


def parts_of(layer: Any, following: Any) -> tuple[Any, ...]:
    """The modules that would see an unfinished sum, or whose call is left out. Any of them may be replaced later."""
    block = layer.mlp
    experts = getattr(block, "experts", None)
    return layer, block, experts, getattr(experts, "quant_method", None), following, following.attn_boundary.norm


def is_hooked(parts: tuple[Any, ...]) -> bool:
    """Asked at every call, since a hook may come at any time. SGLang's dumper and offloader replace `forward`."""
    if any(has_hooks(module) or "forward" in module.__dict__ for module in parts):
        return True
    return "combine" in parts[2].dispatcher.__dict__  # where a dispatcher's own hooks are


def _first_untested(*parts: object) -> str | None:
    for part in parts:
        kind = type(part)
        if reason := why_untested(kind):
            return reason
        if replaced := stored()[f"{kind.__module__}:{kind.__qualname__}"].keys() & vars(part).keys():
            return f"{kind.__name__}.{min(replaced)} is not the code that it was tested with"
    return None
