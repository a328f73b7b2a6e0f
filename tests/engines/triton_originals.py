"""Compares each plugin function with its original in Triton, in the interpreter. It needs a process of its own."""

import inspect

import torch

from bench.peers.interpreted import interpreted

# Other forms in which the engines call them. Each must pass the plugin's own comparison.
FORMS = {
    "vllm masked_moe_sum": [{"topk_ids": None}],
    "vllm ep_gather": [{"expert_map": None}],
    "vllm moe_fused_mul_sum": [{"expert_map": None}, {"expert_map": None, "topk_ids": None}],
    "vllm fused_post_expert_finalize": [
        {"weight": None},
        {"topk_ids": torch.zeros(5, 3).int(), "expert_map": torch.zeros(8).int()},
        {"topk_ids": torch.zeros(5, 3).int(), "weight": torch.ones(4, 128), "weight_first": False},
        {"permuted_idx": torch.zeros(5, 3).int(), "routed": torch.ones(15, 128)},
    ],
    "sglang ep_gather": [{"routed_scaling_factor": 2.5}],
    "sglang post_reorder_deepgemm": [{"down_output": torch.ones(4, 5, 128)}],
    "sglang fused_post_expert_norm_weighted_sum": [{"apply_norm": False}, {"slot_expert_ids": None}],
    "sglang moe_combine_topk": [{"routed_scaling_factor": None, "intermediate_cache3": torch.ones(5, 2, 128)}],
}

if __name__ == "__main__":
    with interpreted():
        from bench.timed import plugins
        from moe_finalize.tools.models import Model

        for target in (target for target in plugins.TAKEOVERS if plugins.label(target) in plugins.IN_TRITON):
            # This one is in Triton for bf16 only. It rounds twice, and the interpreter rounds towards zero.
            dtype, error = (torch.bfloat16, 2**-5) if target.endswith("gate_add") else (torch.float32, 2e-6)
            given = plugins.arguments(target, Model(128, 8, 3), 5, torch.device("cpu"), dtype)
            theirs = plugins.triton_original(target, False)
            ours = plugins.through_plugin(target, theirs)
            results = (plugins.result_of(function, given) for function in (ours, theirs))
            torch.testing.assert_close(*results, rtol=0, atol=error)
            for changes in FORMS.get(plugins.label(target), ()):
                ours(**inspect.signature(theirs).bind(*given).arguments | changes)
            print(target)
