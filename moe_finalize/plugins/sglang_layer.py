"""Holds a layer's merge back until SGLang's next boundary, where it is one launch with the residual add and the norm.

From the experts to the end of their layer, the unwritten output passes only through tested code that does not read it.
The layer then hands on a `DeferredFinalize`, which the engine itself completes for any reader but that norm.
"""

import threading
from collections.abc import Callable
from functools import partial, wraps
from itertools import pairwise
from typing import Any

from sglang.srt.layers.layer_boundary.output import DeferredFinalize
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.arguments import Call
from .patching import Function, replace
from .report import Report
from .sglang_norm import NAME, fused_tail
from .sglang_readers import is_hooked, obstacle_between, obstacle_in_model, parts_of

_MODELS = "sglang.srt.models.qwen3_moe:Qwen3Moe", "sglang.srt.models.glm4_moe:Glm4Moe"
_COMBINE = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe:moe_combine_topk"
_NEXT_INPUT = "sglang.srt.layers.layer_boundary.fusions.allreduce:fused_attn_input"
_report: Report


class HeldMerge(DeferredFinalize, frozen=True):  # type: ignore[call-arg, misc]
    """The rows are a new tensor in each call of the experts, so this reference keeps them as they are."""

    rows: Tensor
    out: Tensor
    scale: float | None
    combine: Function
    tail: Function

    def complete(self) -> Any:
        return self.combine(self.rows, self.out, self.scale)


class Link:
    """A layer and the one after it in the same pipeline stage."""

    def __init__(self, layer: Any, following: Any) -> None:
        self._layer, self._following = layer, following
        self._judge()

    def _judge(self) -> None:
        obstacle = obstacle_between(self._layer, self._following)
        if obstacle:
            _report.left(NAME, obstacle)
        self._parts = None if obstacle else parts_of(self._layer, self._following)

    def may_hold(self) -> bool:
        if self._parts is not None and self._parts != parts_of(self._layer, self._following):
            self._judge()
        if self._parts is None:
            return False
        if has_reader := is_hooked(self._parts):
            _report.left(NAME, "a hook may read the sum")
        return not has_reader


class _Thread(threading.local):
    links: dict[Any, Link] | None = None  # by layer, while a tested model's own loop runs
    may_hold = False
    held: HeldMerge | None = None


thread = _Thread()


def _links_of(model: Any) -> dict[Any, Link]:
    """A stage's last layer has none, so the final norm and the next stage get a finished merge."""
    if obstacle := obstacle_in_model(model):
        _report.left(NAME, obstacle)
        return {}
    layers = (model.layers[number] for number in range(model.start_layer, model.end_layer))
    return {layer: Link(layer, following) for layer, following in pairwise(layers)}


def _linking_its_layers(original: Function) -> Function:
    @wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        if (links := self.__dict__.get("_moe_finalize_links")) is None:
            links = self.__dict__["_moe_finalize_links"] = _links_of(self)
        before, thread.links = thread.links, links
        try:
            return original(self, *args, **kwargs)
        finally:
            thread.links = before

    return forward


def _handing_the_merge_on(original: Function) -> Function:
    @wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not thread.links or (link := thread.links.get(self)) is None or not link.may_hold():
            return original(self, *args, **kwargs)
        thread.may_hold = True
        try:
            result, held = original(self, *args, **kwargs), thread.held
        finally:
            thread.may_hold, thread.held = False, None
        if held is None:
            return result
        _, _, batch = args  # as the tested loops call it
        return _recorded(held, result, batch.residual_stream)

    return forward


def _recorded(held: HeldMerge, result: object, stream: Any) -> Any:
    """Puts the merge in the place of its unwritten output, and returns the engine's handle for it."""
    pending, out = stream.pending, held.out
    is_pending = pending is not None and pending.owed is None and pending.value is result
    is_output = isinstance(result, Tensor) and result.data_ptr() == out.data_ptr() and result.shape == out.shape
    if not (is_pending and is_output):
        raise RuntimeError("moe-finalize held back a merge whose output the layer has read. Unset MOE_FINALIZE_PLUGIN.")
    stream.pending = None
    return stream.record(held, pending.update)


def _holding(adapter: Callable[..., Call], combine: Function) -> Function:
    tail = fused_tail(combine, adapter, _report)

    @wraps(combine)
    def moe_combine_topk(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not thread.may_hold:
            return combine(*args, **kwargs)
        thread.may_hold = False
        try:
            (rows, *_, out), _, _ = adapter(*args, **kwargs)
            scale = kwargs["routed_scaling_factor"]  # as the tested runner calls it
        except Exception:  # there is no merge to hold, and the plain takeover says why
            return combine(*args, **kwargs)
        thread.held = HeldMerge(rows=rows, out=out, scale=scale, combine=combine, tail=tail)
        return out

    return moe_combine_topk


def _taking_a_held_merge(original: Function) -> Function:
    @wraps(original)
    def fused_attn_input(*args: Any, **kwargs: Any) -> Any:
        if len(args) < 2 or not isinstance(args[1], HeldMerge):
            return original(*args, **kwargs)
        plan, held, residual, _, addition = args  # a merge is held only where this function is the tested one
        if addition is not None:
            return None  # so the engine completes the merge
        return held.tail(held.rows, held.out, held.scale, residual, plan.norm)

    return fused_attn_input


def install(report: Report, adapter: Callable[..., Call]) -> None:
    """`adapter` is that of `moe_combine_topk`, which has been taken over already."""
    global _report
    _report = report
    missing = partial(report.left, NAME, "this version of the engine has other layers")
    replace(_COMBINE, partial(_holding, adapter), missing)
    replace(_NEXT_INPUT, _taking_a_held_merge, missing)
    for family in _MODELS:
        replace(f"{family}Model.forward", _linking_its_layers, missing)
        replace(f"{family}DecoderLayer.forward", _handing_the_merge_on, missing)
