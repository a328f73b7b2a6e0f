"""trtllm-gen's experts in vLLM. Their merge is inside one compiled call, which stops before it if they have a hook."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends import selection
from ..core.arguments import Call, pack
from ..core.problem import BATCH_LIMITS
from ..runtime.direct import examples_of, load_kernels
from ..runtime.dispatch import execute
from .comparison import engines_tail, why_different
from .merges import Tail, merge, with_tail
from .report import Report
from .samples import seeded
from .takeover import FIRST_MET_IN_A_GRAPH, Offer, has_kernel

NAME = "trtllm-gen's finalize"
# A large grid that waits for this GEMM has hung engines (SGLang's pull request 34789), and gains nothing.
MOST_DEPENDENT_TOKENS = BATCH_LIMITS[-1]
# The model routes the seeded tokens itself. If none chose an expert of this rank, there would be nothing to compare.
TOKENS = 32

_is_ours: dict[object, bool] = {}  # by kind of layer. It never changes, or a token's bits would follow the batch
_disagrees: set[type] = set()


def stops_before_merge(kernel: Any) -> bool:
    """Other experts take a hook too, but launch more kernels to build its index."""
    return type(kernel.fused_experts).__name__.startswith("TrtLlm")


class GemmHook:
    """It is set only during our operator, so that whoever calls the experts in another way gets the engine's merge."""

    def __init__(self, runner: Any, offer: Offer, has_shared: bool, report: Report) -> None:
        self._runner, self._offer, self._has_shared, self._report = runner, offer, has_shared, report
        self._experts = runner._quant_method.moe_kernel.fused_experts
        config, self._scale = runner.moe_config, float(runner.routed_scaling_factor)
        sizes = config.hidden_dim, config.experts_per_token, config.in_dtype
        self._kind = type(self._experts), *sizes, has_shared, self._scale != 1

    def forward(self, hidden_states: Tensor, router_logits: Tensor, shared_input: Any, input_ids: Any) -> Any:
        """The runner's `_forward_impl`, with our merge if that has passed the comparison."""
        kind: object = self._kind
        if (norm := self._offer.norm) is not None:
            kind = kind, None if norm.weight is None else norm.weight.dtype
        if kind not in _is_ours:
            _is_ours[kind] = self._is_fit(hidden_states, router_logits, input_ids)
        run = partial(self._runner._forward_impl, hidden_states, router_logits, shared_input, input_ids)
        if not _is_ours[kind] or type(self._experts) in _disagrees:
            return run()
        result, merged_tokens = self._run_hooked(run, self._offer.tail, lambda call: execute(*call))
        self._offer.is_taken = merged_tokens > 0
        return result

    def _run_hooked(
        self, run: Callable[[], Any], tail: Callable[[], Tail], launch: Callable[[Call], object]
    ) -> tuple[Any, int]:
        """What `run` returns, and the number of tokens that our merge has written."""
        start = 0

        def hook(unfinalized: Any, output: Tensor) -> None:
            nonlocal start
            (shared, scale, norm), count = tail(), len(output)
            if shared is not None and count != len(shared):  # a large batch comes in chunks, in order
                shared = shared[start : start + count]
            if norm is not None and norm.out is not None and count != len(norm.out):
                norm = norm._replace(residual=norm.residual[start : start + count], out=norm.out[start : start + count])
            extras = {"dependent_launch": count <= MOST_DEPENDENT_TOKENS}
            rows, index = unfinalized.gemm2_permuted, unfinalized.expanded_idx_to_permuted_idx
            call = merge(rows, index, unfinalized.expert_weights, None, output, extras)
            launch(with_tail(call, shared, scale, norm))
            start += count

        self._experts.post_gemm2_hook = hook
        try:
            return run(), start
        finally:
            self._experts.post_gemm2_hook = None

    def _is_fit(self, hidden_states: Tensor, router_logits: Tensor, input_ids: Tensor | None) -> bool:
        """The engine's merge cannot be called alone, so the experts run twice on a few seeded tokens."""
        if not has_kernel(hidden_states):
            self._report.left(NAME, f"there is no kernel for {hidden_states.device}")
            return False
        if selection.is_capturing(hidden_states.device):
            self._report.left(NAME, FIRST_MET_IN_A_GRAPH)
            return False
        run = partial(self._run_on_seeded_tokens, hidden_states, router_logits, input_ids)
        try:
            theirs = run().clone()
            _, _, norm = tail = self._seeded_tail(theirs)
            total, _ = self._run_hooked(run, lambda: tail, _load_and_launch)
            ours = total if norm is None or norm.out is None else (norm.out, total)
            difference = why_different(ours, engines_tail(theirs, *tail), hidden_states.dtype)
        except Exception as error:
            difference = f"on seeded inputs, the experts raise {error!r}"
        if difference:
            _disagrees.add(type(self._experts))
            self._report.gave_up(NAME, difference)
        else:
            self._report.running(NAME, self._offer.saves, *tail)
        return not difference

    def _seeded_tail(self, routed: Tensor) -> Tail:
        """Its rows are of the routed sum's size, or they would hide its faults."""
        generator, size = torch.Generator().manual_seed(1), float(routed.float().std()) * self._scale
        shared, residual = (seeded(generator, 2, *routed.shape) * size).to(routed)
        if (norm := self._offer.norm) is not None:
            weight = None if norm.weight is None else seeded(generator, *norm.weight.shape).to(norm.weight)
            norm = norm._replace(residual=residual, weight=weight, out=torch.empty_like(residual))
        return shared if self._has_shared else None, self._scale, norm

    def _run_on_seeded_tokens(self, like: Tensor, real_logits: Tensor, real_ids: Tensor | None) -> Any:
        runner, config, generator = self._runner, self._runner.moe_config, torch.Generator().manual_seed(0)
        x, logits = seeded(generator, TOKENS, like.shape[-1]).to(like), seeded(generator, TOKENS, config.num_experts)
        if not runner.is_monolithic:
            weights, ids = logits.to(like.device).softmax(1).topk(config.experts_per_token)
            return runner.routed_experts.forward_modular(x, weights, ids.to(torch.int32))
        logits = logits.to(real_logits) if runner.gate is None else runner.gate(x)[0]
        input_ids = None if real_ids is None else real_ids.new_zeros(TOKENS)
        return runner.routed_experts.forward_monolithic(x, runner.router.prepare_monolithic_logits(logits), input_ids)


def _load_and_launch(call: Call) -> None:
    tensors, options, extras = call
    load_kernels(examples_of(pack(*call)), MOST_DEPENDENT_TOKENS)
    load_kernels(examples_of(pack(tensors, options, {**extras, "dependent_launch": False})))
    execute(*call)
