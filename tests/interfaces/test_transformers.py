"""`experts_implementation="moe_finalize"` against transformers' own implementations."""

import inspect
import itertools
import json
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

transformers = pytest.importorskip("transformers")

from transformers.distributed import DistributedConfig  # noqa: E402
from transformers.integrations import moe  # noqa: E402

from bench.timed import transformers_step  # noqa: E402
from moe_finalize import transformers as adapter  # noqa: E402

from ..conftest import needs_gpu, toolchain  # noqa: E402
from ..processes import ROOT, python  # noqa: E402

pytestmark = toolchain
OURS = "moe_finalize"
moe.ALL_EXPERTS_FUNCTIONS.register("interpreted", partial(adapter.experts_forward, backend="interpreter"))

E, K, H, INNER = 8, 3, 32, 16
COMMON = {"vocab_size": 64, "hidden_size": H, "num_hidden_layers": 2, "num_experts_per_tok": K}
COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": INNER, "initializer_range": 0.1}
MODELS = {
    "qwen3_moe": {"num_experts": E, "moe_intermediate_size": INNER},
    "gpt_oss": {"num_local_experts": E, "head_dim": 16},
    "deepseek_v3": {"n_routed_experts": E, "moe_intermediate_size": INNER, "first_k_dense_replace": 0}
    | {"n_group": 2, "topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16},
}
PROMPT = torch.arange(10).view(2, 5) * 5
FLAGS = ["has_gate", "has_bias", "is_transposed", "is_concatenated", "has_post_expert_norm"]
FLAGS = [flag for flag in FLAGS if flag in inspect.signature(moe.use_experts_implementation).parameters]
EVERY_FORM = [dict(zip(FLAGS, on, strict=True)) for on in itertools.product((False, True), repeat=len(FLAGS))]


def tiny_model(name):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name, **COMMON, **MODELS[name])
    )
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):  # they start as zeros
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def tiny_experts(implementation=OURS, **flags):
    @moe.use_experts_implementation(**flags)
    class Experts(torch.nn.Module):
        num_experts, act_fn = E, staticmethod(torch.nn.functional.silu)

        def __init__(self, config):
            super().__init__()
            up = ("gate_up_proj", H, 2 * INNER) if flags.get("has_gate", True) else ("up_proj", H, INNER)
            for name, inputs, outputs in (up, ("down_proj", INNER, H)):
                shape = (inputs, outputs) if flags.get("is_transposed") else (outputs, inputs)
                self.register_parameter(name, torch.nn.Parameter(torch.randn(E, *shape) / inputs**0.5))
                if flags.get("has_bias"):
                    self.register_parameter(f"{name}_bias", torch.nn.Parameter(torch.randn(E, outputs)))
            if flags.get("has_post_expert_norm"):
                self.gain = torch.nn.Parameter(torch.rand(E, H))

        def _apply_gate(self, rows):
            gate, up = rows.chunk(2, -1) if self.is_concatenated else (rows[:, ::2], rows[:, 1::2])
            return self.act_fn(gate) * up

        def _apply_post_expert_norm(self, rows, ids):
            return torch.nn.functional.rms_norm(rows, (H,)) * self.gain[ids]

    torch.manual_seed(0)
    return Experts(SimpleNamespace(_experts_implementation=implementation))


def routed(tokens=5, dtype=torch.float32):
    torch.manual_seed(1)
    weights, ids = torch.rand(tokens, E).topk(K)
    return torch.randn(tokens, H, dtype=dtype), ids, weights.to(dtype)


def with_gradients(experts, hidden, ids, weights, kept=1):
    hidden, weights = hidden.clone().requires_grad_(), weights.clone().requires_grad_()
    out = experts(hidden, ids, weights * kept)
    upstream = torch.linspace(-1, 1, out.numel()).view_as(out)
    return out, *torch.autograd.grad(out, (hidden, weights, *experts.parameters()), upstream)


def poison_unwritten_rows(patch):
    """Grouped products now leave NaN past their last group, forwards and backwards. Returns how many rows, by call."""
    grouped_mm, counts = moe._grouped_mm, []

    def poisoned(rows, matrices, offs):
        unwritten = (torch.arange(len(rows)) >= offs[-1]).unsqueeze(1)
        counts.append(int(unwritten.sum()))
        rows = rows.clone()
        if rows.requires_grad:
            rows.register_hook(lambda gradient: gradient.masked_fill(unwritten, torch.nan))
        return grouped_mm(rows, matrices, offs).masked_fill(unwritten, torch.nan)

    patch.setattr(moe, "_grouped_mm", poisoned)
    return counts


@pytest.fixture(params=["grouped", "batched"])
def path(request, monkeypatch):
    """A CPU would always take the grouped one."""
    monkeypatch.setattr(adapter, "_prefers_batched", lambda *_: request.param == "batched")
    return request.param


@pytest.mark.parametrize(
    ("implementation", "device"), [(OURS, "cpu"), ("interpreted", "cpu"), pytest.param(OURS, "cuda", marks=needs_gpu)]
)
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_stock_logits(name, implementation, device, path, monkeypatch):
    model, prompt = tiny_model(name).to(device), PROMPT.to(device)
    wanted = model(prompt).logits
    layers, run_experts = [], adapter._run_experts
    monkeypatch.setattr(adapter, "_run_experts", lambda *call: layers.append(call[0]) or run_experts(*call))
    model.set_experts_implementation(implementation)
    assert_close(model(prompt).logits, wanted)
    assert len(layers) == COMMON["num_hidden_layers"]


@pytest.mark.parametrize("flags", EVERY_FORM, ids=lambda flags: "+".join(filter(flags.get, flags)) or "none")
@pytest.mark.parametrize("parallel", [False, True], ids=["whole", "sharded"])
def test_flags_and_gradients(flags, parallel, path, monkeypatch):
    hidden, ids, weights = routed()
    remote = (ids % 3 == 0) & parallel
    remote[0] = parallel  # a token with nothing here
    # To the reference, a remote slot is an ordinary one whose weight is a constant zero.
    stock = tiny_experts("batched_mm", **flags)
    wanted = with_gradients(stock, hidden, ids, weights, kept=~remote)
    experts, ids = tiny_experts(**flags), ids.masked_fill(remote, E)
    experts._is_expert_parallel = parallel
    poison_unwritten_rows(monkeypatch)
    assert_close(with_gradients(experts, hidden, ids, weights), wanted)
    with torch.no_grad():  # which clears no rows
        assert_close(experts(hidden, ids, weights), wanted[0])


@torch.no_grad()
def test_a_rank_with_no_slots_gives_zeros(path, monkeypatch):
    hidden, ids, weights = routed()
    experts = tiny_experts(has_bias=True)
    experts._is_expert_parallel = True
    poison_unwritten_rows(monkeypatch)
    assert experts(hidden, torch.full_like(ids, E), weights).eq(0).all()


@torch.no_grad()
def test_autocast(path):
    experts, (hidden, ids, weights) = tiny_experts(has_bias=True), routed()
    experts.down_proj.zero_()  # leaves the fp32 bias, which meets bf16 rows
    bias = experts.down_proj_bias.copy_(experts.down_proj_bias.bfloat16())
    with torch.autocast("cpu"):
        out = experts(hidden, ids, weights)
    assert_close(out, (bias[ids] * weights[..., None]).sum(1))


@torch.no_grad()
def test_compiles_whole(path):
    experts, call = tiny_experts(has_bias=True), routed()
    experts._is_expert_parallel = True
    torch.compiler.reset()
    assert_close(torch.compile(experts, fullgraph=True, backend="aot_eager")(*call), experts(*call))


def test_reads_no_value_on_the_host(path):
    """Meta tensors have none to read."""
    experts = tiny_experts(has_bias=True).to("meta", torch.bfloat16)
    experts._is_expert_parallel = True
    assert experts(*(tensor.to("meta") for tensor in routed(dtype=torch.bfloat16))).shape == (5, H)


@pytest.mark.parametrize(
    ("device", "tokens", "training", "batched"),
    [("meta", 1, False, True), ("meta", E, False, False), ("meta", 1, True, False), ("cpu", 1, False, False)],
)
def test_path_where_transformers_has_no_rule(device, tokens, training, batched, monkeypatch):
    monkeypatch.delattr(moe, "get_best_experts_implementation", raising=False)
    hidden, ids, _ = routed(tokens)
    assert adapter._prefers_batched(tiny_experts(), hidden.to(device).requires_grad_(training), ids) == batched


@pytest.mark.parametrize("has_bias", [False, True])
@torch.no_grad()
def test_bf16_is_closer_to_float64_than_stock(has_bias, path):
    hidden, ids, weights = routed(256, torch.bfloat16)
    ours, stock, exact = (tiny_experts(n, has_bias=has_bias).bfloat16() for n in (OURS, f"{path}_mm", "batched_mm"))
    wanted = exact.double()(hidden.double(), ids, weights.double())
    our_error, stock_error = ((run(hidden, ids, weights) - wanted).norm() / wanted.norm() for run in (ours, stock))
    assert our_error < stock_error < torch.finfo(torch.bfloat16).eps


def run_rank(rank, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    patch = pytest.MonkeyPatch()
    patch.setenv("LOCAL_RANK", str(rank))
    patch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cpu"))  # else a GPU each is expected
    counts = poison_unwritten_rows(patch)
    fields = inspect.signature(DistributedConfig).parameters
    settings = {"ep_size": 2, "tp_plan": {}} if "ep_size" in fields else {"enable_expert_parallel": True}
    if "tp_size" in fields:
        settings["tp_size"] = 2
    for name in ("qwen3_moe", "gpt_oss"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder / name, distributed_config=DistributedConfig(**settings), experts_implementation=OURS
        )
        counts.clear()
        with torch.no_grad():
            assert_close(model(PROMPT).logits, torch.load(folder / f"{name}.pt"))
        assert min(counts) > 0
    torch.distributed.destroy_process_group()


def test_two_expert_parallel_processes_match_one(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")  # with which transformers loads shards
    for name in ("qwen3_moe", "gpt_oss"):
        model = tiny_model(name)
        torch.save(model(PROMPT).logits.detach(), tmp_path / f"{name}.pt")
        model.save_pretrained(tmp_path / name)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("WORLD_SIZE", "2")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)


def test_a_missing_transformers_names_the_extra():
    program = """if True:
        import sys
        sys.modules["transformers"] = None
        import moe_finalize
        try:
            import moe_finalize.transformers
        except ImportError as error:
            print(error)
    """
    assert "extra [transformers]" in python("-c", program, cwd=ROOT)


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@torch.no_grad()
def test_the_benchmarks_rival_has_the_stock_bits(weight_dtype, monkeypatch):
    def rival(rows, index, bias, scales, **options):
        order = index.flatten().argsort()
        return transformers_step.stock_combine(rows, order, scales, bias, routed(64)[1].flatten()[order])

    monkeypatch.setattr(adapter, "moe_finalize_routing", rival)
    hidden, ids, weights = routed(64)
    call = hidden.bfloat16(), ids, weights.to(weight_dtype)
    assert torch.equal(*(tiny_experts(name, has_bias=True).bfloat16()(*call) for name in (OURS, "grouped_mm")))


def test_the_benchmark_writes_its_results(tmp_path, monkeypatch):
    small = {"num_hidden_layers": 1, "hidden_size": 64, "moe_intermediate_size": INNER, "num_experts": E}
    monkeypatch.setattr(transformers_step, "DECODER", small)
    transformers_step.main(["--tokens", "2", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "transformers.json").read_text())["results"]
    normed = sum(family in transformers.CONFIG_MAPPING for family in ("muse_spark_text", "ergo"))
    assert [result["step"] for result in results] == ["combine"] * (3 + normed) + ["decode"]


def test_experts_of_a_width_that_grouped_products_refuse():
    settings = COMMON | MODELS["qwen3_moe"] | {"moe_intermediate_size": 18}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("qwen3_moe", **settings))
    found = {}
    for name in ("eager", OURS):
        model.set_experts_implementation(name)
        logits = model(PROMPT).logits
        found[name] = logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))
    assert_close(found[OURS], found["eager"])


NORMED = {
    "muse_spark_text": {"num_local_experts": E, "moe_hidden_size": 16},
    "ergo": {"num_experts": E, "first_dense_intermediate_size": INNER, "shared_intermediate_size": INNER},
}


@pytest.fixture(params=NORMED)
def normed_model(request):
    if request.param not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    torch.manual_seed(0)
    settings = COMMON | NORMED[request.param] | {"moe_intermediate_size": INNER, "head_dim": 16}
    config = transformers.AutoConfig.for_model(request.param, **settings, bos_token_id=None, eos_token_id=None)
    model = (transformers.AutoModelForCausalLM if request.param == "ergo" else transformers.AutoModel).from_config(
        config
    )
    norms = [module for name, module in model.named_modules() if name.endswith("post_expert_norm")]
    for norm in norms:  # they start as constants
        torch.nn.init.normal_(norm.weight, std=0.5)
    return model, norms


def logits_and_gradients(model, implementation):
    model.set_experts_implementation(implementation)
    logits = model(PROMPT)[0]
    upstream = torch.linspace(-1, 1, logits.numel()).view_as(logits)
    return logits, torch.autograd.grad(logits, list(model.parameters()), upstream / 100, materialize_grads=True)


def test_a_known_norm_is_fused_and_gives_the_stock_logits_and_gradients(normed_model, path, monkeypatch):
    model, _ = normed_model
    stock = logits_and_gradients(model, "eager")
    experts = next(module for module in model.modules() if hasattr(module, "post_expert_norm"))
    monkeypatch.setattr(type(experts), "_apply_post_expert_norm", lambda *_: pytest.fail("the norm was not fused"))
    assert_close(logits_and_gradients(model, OURS), stock)


@pytest.mark.parametrize("kind", ["forward", "backward", "global"])
def test_a_norm_with_a_hook_is_left_to_the_model(normed_model, kind, request):
    def flip(module, inputs, out):
        return out.flip(-1) if module in norms else None

    def double(module, of_inputs, of_outputs):
        return tuple(None if each is None else 2 * each for each in of_inputs)

    model, norms = normed_model
    if kind == "global":
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(flip).remove)
    for norm in norms if kind != "global" else ():
        norm.register_forward_hook(flip) if kind == "forward" else norm.register_full_backward_hook(double)
    assert_close(logits_and_gradients(model, OURS), logits_and_gradients(model, "eager"))


def test_a_layer_with_a_bias_exports_for_any_n():
    experts, tokens = tiny_experts(has_bias=True).bfloat16(), {0: torch.export.Dim("N", min=2)}
    program = torch.export.export(experts, routed(5, torch.bfloat16), dynamic_shapes=[(tokens,) * 3], strict=False)
    given = routed(9, torch.bfloat16)
    assert torch.equal(program.module()(*given), experts(*given))


def test_torch_func_and_selective_checkpointing_give_the_stock_gradients(path):
    model = tiny_model("gpt_oss")
    parameters = dict(model.named_parameters())

    def loss(given):
        return torch.func.functional_call(model, given, (PROMPT,), {"use_cache": False})[0].square().mean()

    model.set_experts_implementation("eager")
    wanted = torch.autograd.grad(loss(parameters), [*parameters.values()])
    model.set_experts_implementation(OURS)
    assert_close([*torch.func.grad(loss)(parameters).values()], wanted)
    products = [torch.ops.aten.bmm.default, torch.ops.aten._grouped_mm.default]
    keeping_products = partial(create_selective_checkpoint_contexts, products)
    checkpointed = checkpoint(loss, parameters, use_reentrant=False, context_fn=keeping_products)
    assert_close(torch.autograd.grad(checkpointed, [*parameters.values()]), wanted)


def test_fp8_experts_refuse_the_setting_when_it_is_made(monkeypatch):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    config = transformers.Qwen3MoeConfig(vocab_size=8, hidden_size=128, num_hidden_layers=1, num_attention_heads=4)
    quantize = partial(replace_with_fp8_linear, quantization_config=transformers.FineGrainedFP8Config())
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=OURS)
    with pytest.raises(ValueError, match="FP8 experts"):
        quantize(model)  # as `from_pretrained` does
    model.set_experts_implementation("eager")
    quantize(model)
    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS, "mine", partial(adapter.experts_forward, backend="torch"))
    for name in (OURS, "mine"):
        with pytest.raises(ValueError, match="FP8 experts"):
            model.set_experts_implementation(name)
    assert model.config._experts_implementation == "eager"
