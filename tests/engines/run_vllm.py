"""Generates with `vllm.LLM`, or runs one layer. runs.py starts this program, and vLLM's workers import it."""

from . import vllm_stand_ins  # noqa: F401

# isort: split
import os
import pkgutil

import torch._inductor.config
from vllm import LLM, SamplingParams
from vllm.model_executor.layers import fused_moe, layernorm
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.utils import system_utils
from vllm.v1.worker.cpu_worker import CPUWorker

from . import offline, runs, watching
from .tiny_models import NEW_TOKENS, PROMPTS


def which_gemm(rows, weights, out, *rest, **more):
    """The first reads a row for each token, and the second one for each slot."""
    return watching.SECOND_GEMM if len(rows) > len(out) else "launch first GEMM"


watching.use_our_triton_kernels()
triton_moe.invoke_fused_moe_triton_kernel = watching.marked(which_gemm, triton_moe.invoke_fused_moe_triton_kernel)
layernorm.RMSNorm.forward = watching.marked(watching.NEXT_NORM, layernorm.RMSNorm.forward)
CPUWorker.execute_model = watching.counting(CPUWorker.execute_model)
CPUWorker._should_warm_up_model = lambda self: True  # as on a GPU
torch._inductor.config.cpp.enable_kernel_profile = True
fused_moe._config = watching.LARGE_TILES


def generate(checkpoint, setup=(), dtype="float32", experts="triton", compiled=False, workers="fork", **settings):
    """`setup` names functions, as "module:name" in this folder, that change the engine first."""
    for name in setup:
        pkgutil.resolve_name(f"{__package__}.{name}")()
    # The CPU platform would always spawn, and each worker would take seconds to import the engine again.
    system_utils._maybe_force_spawn = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD=workers)
    if not compiled:
        torch.compiler.set_stance("force_eager")  # the router would wait for Inductor
    llm = LLM(
        checkpoint,
        dtype=dtype,
        skip_tokenizer_init=True,
        enforce_eager=not compiled,
        max_model_len=64,
        max_num_seqs=2,
        max_num_batched_tokens=64,
        max_logprobs=-1,
        kv_cache_memory_bytes=2**24,
        kernel_config={"moe_backend": experts, "enable_jit_warmup": False},
        compilation_config={"custom_ops": ["none"]},
        **settings,
    )
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, logprobs=-1)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], greedy, use_tqdm=False)
    offline.assert_no_other_host_can_connect()
    outputs = [result.outputs[0] for result in results]
    return [
        (list(output.token_ids), [[step[token].logprob for token in sorted(step)] for step in output.logprobs])
        for output in outputs
    ]


if __name__ == "__main__":
    from . import vllm_layers  # here, since the workers do not need it

    def generate_or_compare(checkpoint, layer=None, **settings):
        return generate(checkpoint, **settings) if layer is None else vllm_layers.compare(*layer, **settings)

    runs.serve(generate_or_compare)
