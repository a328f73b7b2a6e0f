"""Generate text with a real model (a 2.5 GB download), and compare with the stock implementation."""

from copy import deepcopy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_finalize.transformers  # noqa: F401 (registers "moe_finalize")

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
torch.set_grad_enabled(False)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)
chat = [{"role": "user", "content": "Why is the sky blue? Answer in one sentence."}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
layers = [module for module in model.modules() if hasattr(module, "has_gate")]
assert layers, "this version of transformers runs Granite without the experts interface: upgrade it"
STOCK, OURS = model.config._experts_implementation, "moe_finalize"


def generate(implementation: str) -> str:
    model.set_experts_implementation(implementation)
    tokens = model.generate(**prompt, max_new_tokens=64, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


text = generate(OURS)
print(text)
assert text == generate(STOCK)
print("fp32: the stock text")

# Layer by layer on the same inputs: through a whole model, one changed routing choice outweighs any rounding.
model.bfloat16()
inputs = {}
hooks = [layer.register_forward_pre_hook(inputs.__setitem__) for layer in layers]
model(**prompt)
for hook in hooks:  # or a copy of one layer would take every layer with it
    hook.remove()
errors = {STOCK: [], OURS: []}
for layer, (hidden, ids, weights) in inputs.items():
    exact = deepcopy(layer).double()
    exact.config._experts_implementation = "eager"
    wanted = exact(hidden.double(), ids, weights.double())
    for implementation, found in errors.items():
        model.set_experts_implementation(implementation)
        found.append((layer(hidden, ids, weights) - wanted).norm() / wanted.norm())
for implementation, found in errors.items():
    print(f"bf16, {implementation}: relative error {sum(found) / len(found):.3e}, mean of {len(found)} layers")
