"""What may come between a merge and the next norm in SGLang, each tried on one step of a whole model."""

import json
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.layers.layer_boundary.stage import StageBoundary
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.models.glm4_moe import Glm4MoeForCausalLM
from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM
from torch.nn.modules.module import register_module_forward_hook

from moe_finalize.plugins import sglang, sglang_layer, sglang_readers
from moe_finalize.plugins.sglang_norm import fused_tail

from . import watching
from .sglang_stand_ins import fused_moe

ROUNDING = 2**-8  # the engine's GEMMs round to fp16


def try_them_in_the_warm_up():
    """A step may be repeated: it writes the same keys and values. GLM differs only in its own loop and layer."""
    Qwen3MoeForCausalLM.forward = _trying_first(Qwen3MoeForCausalLM.forward, _changes)
    Glm4MoeForCausalLM.forward = _trying_first(Glm4MoeForCausalLM.forward, _changes_of_glm)


def _trying_first(forward, changes):
    def wrapper(self, input_ids, positions, batch, *args, **kwargs):
        if not (file := watching.folder() / "readers.json").exists():
            with torch.no_grad():
                step, read = partial(self.model, input_ids, positions, batch), []
                found = {name: _outcome(self.model, step, change, read) for name, change in changes(self.model, read)}
            file.write_text(json.dumps(found))
            del self.model._moe_finalize_links
            for call in watching.folder().glob("call-*.pt"):  # only the engine's own steps are replayed
                call.unlink()
        return forward(self, input_ids, positions, batch, *args, **kwargs)

    return wrapper


def _changes(model, read):
    """Each is a name and a context. A reader appends what it has seen to `read`."""
    first, second = model.layers
    block, experts, norm = first.mlp, first.mlp.experts, second.input_layernorm

    def reader(module, inputs, output=None):
        seen = [*inputs, *(output if isinstance(output, tuple) else [output])]
        read.extend(value.clone() for value in seen if isinstance(value, torch.Tensor))

    def flag(getter, **values):
        return patch.object(sglang_readers, getter, lambda: SimpleNamespace(**values))

    yield "nothing", ExitStack()
    for name, module in {"layer": first, "block": block, "experts": experts, "method": experts.quant_method}.items():
        yield f"a hook on the {name}", module.register_forward_hook(reader)
    yield "a hook before the next layer", second.register_forward_pre_hook(reader)
    yield "a hook on the next norm", norm.register_forward_hook(reader)
    yield "a hook on every module", register_module_forward_hook(reader)
    yield "a replaced forward", patch.object(block, "forward", block.forward)
    yield "a replaced method", patch.object(experts, "forward_impl", experts.forward_impl)
    yield "a dispatcher's hook", patch.object(experts.dispatcher, "combine", experts.dispatcher.combine)
    yield "other code", patch.object(StageBoundary, "finish", _through(StageBoundary.finish))
    yield "a subclass", _of_a_subclass(block)
    yield "a quantiser", patch.dict(norm.__dict__, _quant_linear=second.self_attn.qkv_proj)
    yield "wide rows", patch.object(sglang_readers, "WIDEST_NORMED_ROW", norm.hidden_size - 1)
    yield "two ranks", flag("get_parallel", tp_size=2)
    yield "LoRA", flag("get_lora", enable_lora=True)
    yield "torch.compile", flag("get_flags", capture=SimpleNamespace(enable_torch_compile=True))
    yield "hooks after the capture", flag("get_observability", forward_hooks=[{}])
    yield "the end of a pipeline stage", patch.object(model, "end_layer", 1)
    yield "captured hidden states", _capturing(model)
    addition = partial(second.attn_boundary.prepare, post_residual_addition=torch.zeros(norm.hidden_size))
    yield "an addition to the residual", _unnoticed(patch.object(second.attn_boundary, "prepare", addition))
    yield "an unnoticed hook", _unnoticed(block.register_forward_hook(reader))
    yield "an unnoticed copy", _unnoticed(block.register_forward_hook(lambda module, inputs, output: output.clone()))


def _changes_of_glm(model, read):
    yield "nothing", ExitStack()
    yield "captured hidden states", _capturing(model)
    yield "a quantised input", patch.object(model.layers[1], "attn_quant_format", "fp8_per_token")


def _through(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


@contextmanager
def _of_a_subclass(module):
    kind = type(module)
    module.__class__ = type("Subclass", (kind,), {})
    yield
    module.__class__ = kind


@contextmanager
def _capturing(model):
    with patch.object(model, "layers_to_capture", [1]), patch.dict(model.layers[1].__dict__, _is_layer_to_capture=True):
        yield


@contextmanager
def _unnoticed(change):
    with change, patch.multiple(sglang_layer, is_hooked=lambda parts: False, obstacle_between=lambda *layers: None):
        yield


def _outcome(model, step, change, read):
    """What became of the first layer's merge. The result must be that of a step in which nothing is held."""
    read.clear()
    with change, _spy("_recorded") as recorded, _spy("complete", sglang_layer.HeldMerge) as completed:
        model.__dict__.pop("_moe_finalize_links", None)
        try:
            result = step()
        except RuntimeError as error:
            return "refused" if "held back a merge" in str(error) else repr(error)
        if not recorded.called:
            outcome = "never held"
        else:
            outcome = "finished" if completed.called else "fused"
            model._moe_finalize_links.clear()
            torch.testing.assert_close(result, step(), rtol=0, atol=ROUNDING)
    return outcome + ", and NaN was read" * any(bool(seen.isnan().any()) for seen in read)


def _spy(name, owner=sglang_layer):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def compare_norms():
    """The launches of a tail in bf16, for the engine's norm and for two that mean something else."""

    def squared_weight(norm, x, residual):
        normed, total = norm.forward_native(x, residual)
        return normed * norm.weight, total

    def old_residual(norm, x, residual):
        return norm.forward_native(x, residual)[0], residual

    def launches(forward):
        norm = RMSNorm(64, weight_dtype=torch.bfloat16)
        norm._forward_method = partial(forward, norm)
        tail = fused_tail(fused_moe.moe_combine_topk, sglang.moe_combine_topk, sglang.PLUGIN.report)
        rows, out, residual = (torch.zeros(2, *shape, dtype=torch.bfloat16) for shape in ((3, 64), (64,), (64,)))
        tail(rows, out, 2.5, residual, norm)
        return watching.counted(tail, rows, out, 2.5, residual, norm)[1]

    forwards = {"stock": RMSNorm.forward_native, "squared weight": squared_weight, "old residual": old_residual}
    return {name: launches(forward) for name, forward in forwards.items()}
