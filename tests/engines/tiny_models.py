"""Two-layer models with random weights, and what transformers makes of them."""

import torch

PROMPTS = ([5, 6, 7, 8, 9], list(range(10, 50)))  # together they are above 32 tokens, and each later step is below
NEW_TOKENS = 3
_COMMON = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
_COMMON |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 3}
_COMMON |= {"max_position_embeddings": 256, "initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2}
_GLM = {"head_dim": 64, "n_routed_experts": 4, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5}
# By what follows the merge: each one's type in transformers, and its own settings.
MODELS = {
    "plain": ("qwen3_moe", {"head_dim": 64, "num_experts": 4, "norm_topk_prob": True}),
    "shared": ("glm4_moe", _GLM | {"n_shared_experts": 1, "routed_scaling_factor": 1.0}),
    "scaled and shared": ("glm4_moe", _GLM | {"n_shared_experts": 1}),
}


def build(name):
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, settings = MODELS[name]
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_COMMON, **settings)).eval()


@torch.no_grad()
def stock_answers(name):
    """For each prompt, the greedy tokens and the log-probabilities of the whole vocabulary at each of them."""
    model, answers = build(name), []
    for prompt in PROMPTS:
        tokens, scores = [], []
        for _ in range(NEW_TOKENS):
            scores.append(model(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(-1))
            tokens.append(int(scores[-1].argmax()))
        answers.append((tokens, torch.stack(scores)))
    return answers
