"""Generates with `sglang.Engine`, or runs a call site alone. runs.py starts this program."""

from .sglang_stand_ins import fused_moe

# isort: split
import ctypes
import itertools
import multiprocessing
import os
import pkgutil
from functools import wraps
from importlib import import_module

from sglang.kernels.ops.moe import fused_moe_triton_kernels
from sglang.srt import models
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.model_executor.model_runner import ModelRunner

from moe_finalize.plugins import sglang_layer

from . import offline, runs, watching
from .tiny_models import MODELS, NEW_TOKENS, PROMPTS

VOCABULARY = 256


def which_gemm(rows, weights, bias, out, *rest, **more):
    """The second writes (N, K, H)."""
    return watching.SECOND_GEMM if out.ndim == 3 else "launch first GEMM"


def counting_after_the_first(step):
    """The first step is the warm-up, in which the plugin makes its comparison."""
    steps = itertools.chain([step], itertools.repeat(watching.counting(step)))
    return lambda *args, **kwargs: next(steps)(*args, **kwargs)


def filling_with_nan(holding):
    """The output of a merge is NaN from the moment that it is held back. The profiler does not see `memset`."""

    def make(adapter, combine):
        hold = holding(adapter, combine)

        @wraps(hold)
        def moe_combine_topk(*args, **kwargs):
            out = hold(*args, **kwargs)
            if sglang_layer.thread.held is not None:
                ctypes.memset(out.data_ptr(), 0xFF, out.nbytes)
            return out

        return moe_combine_topk

    return make


watching.use_our_triton_kernels()
fused_moe.invoke_fused_moe_kernel = watching.marked(which_gemm, fused_moe.invoke_fused_moe_kernel)
watching.mark_kernel(fused_moe_triton_kernels._moe_sum_reduce_kernel, "Triton sum")
# A tail goes on past the norm, to the next layer's first product or to the logits. `forward` has a digest.
RMSNorm.__call__ = watching.marked("launch norm", RMSNorm.__call__)
LogitsProcessor.forward = watching.marked(watching.NEXT_NORM, LogitsProcessor.forward)
sglang_layer._holding = filling_with_nan(sglang_layer._holding)
ModelRunner.forward = counting_after_the_first(ModelRunner.forward)

# These only save time: the engine would import itself again in each of its processes, and every model in one.
multiprocessing.set_start_method = lambda *args, **kwargs: None
unused = {module.name for module in pkgutil.iter_modules(models.__path__)} - {kind for kind, _ in MODELS.values()}
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)
import_module("sglang.srt.models.registry")


def generate(checkpoint, setup=(), **settings):
    """`setup` names functions, as "module:name" in this folder, that change the engine first."""
    for name in setup:
        pkgutil.resolve_name(f"{__package__}.{name}")()
    # Over TCP, torch's store would listen on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (watching.folder() / "store").as_uri()
    engine = Engine(
        model_path=checkpoint,
        device="cpu",
        dtype="float32",
        skip_tokenizer_init=True,
        attention_backend="torch_native",
        grammar_backend="none",
        max_total_tokens=128,
        max_running_requests=2,
        context_length=64,
        **settings,
    )
    greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    scored = {"return_logprob": True, "token_ids_logprob": list(range(VOCABULARY))}
    with engine:
        engine.generate(input_ids=[3], sampling_params={"max_new_tokens": 1})  # as the server warms up
        results = engine.generate(input_ids=list(PROMPTS), sampling_params=greedy, **scored)
        offline.assert_no_other_host_can_connect()
    return [(result["output_ids"], scores_of(result)) for result in results]


def scores_of(result):
    return [[score for score, *_ in step] for step in result["meta_info"]["output_token_ids_logprobs"]]


if __name__ == "__main__":
    runs.serve(generate)
