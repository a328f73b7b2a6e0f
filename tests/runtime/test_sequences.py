"""Sequences of nearly equal calls. A cache that takes one call for its neighbour gives a wrong result here.

A call is made from its settings, and each step changes one setting. The values are new at every step.
"""

import random
from contextlib import suppress

import pytest
import torch
from torch.nn.functional import pad

from moe_finalize import ExpertNorm, GateLogit, MoeFinalizeError, SpecialExperts, moe_finalize_routing, moe_sum
from moe_finalize.plans.cache import forget_plans

from .. import oracle
from ..cases import FLOATS, LAYOUTS, laid_out
from ..conftest import needs_numba
from ..kernels.test_row_sums import assert_within_bound
from ..runners import Runner

GRAD_MODES = {"on": torch.enable_grad, "off": torch.no_grad, "inference": torch.inference_mode}
# The values of each setting, by the kind of change. The first is the default, and None leaves an argument out.
CHOICES = {
    "N": {"tokens": (3, 0, 1, 2, 4, 5, 33)},
    "rows": {"rows": (None, 0, 1, 6, 7)},  # or the capacity of each expert. By default it follows N
    "size": {"top_k": (2, 1, 3), "hidden": (16, 7, 72), "experts": (3, 4)},
    "form": {"mode": (2, 0, 1, 3, "sum"), "index_dimensions": (2, 1), "flat_buffer": (False, True)},
    "option": {
        "k": (None, 1, 2),
        "out_dtype": (None, *FLOATS),
        "routed_scale": (None, 2.5, -0.5, 1),
        "dependent_launch": (None, False, True),
        "eps": (1e-6, 0.5, None),
        "weight_offset": (0.0, 1.0),
        "weight_first": (False, True),
        "round_rows": (False, True),
    },
    "input": {
        **dict.fromkeys(("x1", "x2", "bias", "scales", "expert_idx"), (True, False)),
        "expert_map": (False, True),
        "num_valid_rows": (None, 2, 5, "tensor"),
        "gate": (None, "vector", "column", "logit"),
        "norm": (None, "plain", "shared", "per expert"),
        "zero": (None, (4, 5), (4, 6), (10, None)),
        "copy": (None, (6, 7), (6, 8)),
        "constant": (None, (8, 10), (9, 10)),
    },
    "out": {"out": (None, "own", "padded", "x1", "x2", "within the rows")},
    "grad mode": {"grad_mode": tuple(GRAD_MODES)},
}
# Each tensor has these settings too, under the key (its name, the setting).
TENSOR_CHOICES = {
    "layout": (None, *(layout for layout in LAYOUTS if layout != "unaligned"), "broadcast"),
    "unaligned": (False, True),
    "dtype": (0, 1, 2),  # a place in the list of its dtypes
    "requires_grad": (False, True),
    "longer": (False, True),  # by one token or row, which is usually a mistake
}
DEFAULTS = {name: values[0] for settings in CHOICES.values() for name, values in settings.items()}
OF_MEMORY = ["N", "N", "N", "rows", "layout", "layout", "layout", "unaligned"]
OF_ANYTHING = [*OF_MEMORY, *CHOICES, *TENSOR_CHOICES, "input", "input", "option"]


def values_of(settings, generator):
    """The tensors, contiguous. A gate has multiples of 1/8, so that its logit is exact in any order."""
    tokens, top_k, hidden, experts = (settings[name] for name in ("tokens", "top_k", "hidden", "experts"))
    mode, count, gate, norm = (settings[name] for name in ("mode", "rows", "gate", "norm"))

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def eighths(*shape):
        return normal(*shape).mul(4).round() / 8

    def integers(start, end, *shape):
        return torch.randint(start, end, shape, generator=generator)

    if mode == "sum":
        tensors = {"x": normal(tokens, top_k, hidden)}
    else:
        is_padded = mode in (1, 3) and not settings["flat_buffer"]
        outer = (experts, tokens if count is None else count) if is_padded else (tokens * top_k,)
        rows = normal(*outer, hidden) if is_padded or count is None else normal(count, hidden)
        index = integers(-1, rows.shape[:-1].numel(), tokens, top_k)
        if not norm:  # the bound is for finite results
            index[2:3, 0] = rows.shape[:-1].numel()
        index = (index.t() if mode in (0, 1) else index).contiguous()
        tensors = {
            "expanded_x": rows,
            "expanded_row_idx": index.flatten() if settings["index_dimensions"] == 1 else index,
        }

    ids = [-1, *range(experts), *range(experts)]
    for start, end in filter(None, (settings[kind] for kind in ("zero", "copy", "constant"))):
        ids += range(start, end or start + 2)
    constants = len(range(*settings["constant"] or (0,)))
    optional = {
        "x1": settings["x1"] and normal(tokens, hidden),
        "x2": settings["x2"] and normal(tokens, hidden),
        "bias": settings["bias"] and normal(experts, hidden),
        "scales": settings["scales"] and normal(tokens, top_k),
        "expert_idx": settings["expert_idx"] and torch.tensor(ids)[integers(0, len(ids), tokens, top_k)],
        "expert_map": settings["expert_map"] and integers(-1, experts, experts),
        "num_valid_rows": settings["num_valid_rows"] == "tensor" and integers(0, tokens * top_k + 1, 1),
        "x1_gate": gate in ("vector", "column") and eighths(tokens, *[1] * (gate == "column")),
        "gate hidden": gate == "logit" and eighths(tokens, hidden),
        "gate weight": gate == "logit" and eighths(hidden),
        "norm weight": norm in ("shared", "per expert") and normal(*[experts] * (norm == "per expert"), hidden),
        "special x": (settings["copy"] or settings["constant"]) and normal(tokens, hidden),
        **{name: constants and normal(constants, hidden) for name in ("alpha1", "alpha2", "v")},
        "out": settings["out"] in ("own", "padded") and normal(tokens, hidden),
    }
    return tensors | {name: value for name, value in optional.items() if torch.is_tensor(value)}


def shifted(tensor):
    """The same strides, one element further on in memory."""
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    memory = torch.cat([memory.new_zeros(1), memory])
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() + 1)


def tensors_of(settings, seed):
    """Each in its own dtype and layout. A float tensor has the rows' dtype unless its setting moves it on."""
    tensors, rows_dtype = {}, 1
    for name, tensor in values_of(settings, torch.Generator().manual_seed(seed)).items():
        place = settings.get((name, "dtype"), 0)
        if name in ("x", "expanded_x"):
            rows_dtype, place = rows_dtype + place, 0
        dtypes = FLOATS[rows_dtype % 3 :] + FLOATS if tensor.is_floating_point() else (torch.int32, torch.int64) * 2
        tensor = tensor.to(dtypes[place])
        if settings.get((name, "longer")):
            is_by_column = name == "expanded_row_idx" and settings["mode"] in (0, 1)
            tensor = pad(tensor, (0, 0) * (0 if is_by_column else tensor.dim() - 1) + (0, 1))
        layout = settings.get((name, "layout")) or (name == "out" and settings["out"] == "padded" and "padded")
        if layout == "broadcast":
            tensor = tensor[:1].expand_as(tensor)
        elif layout:
            tensor = laid_out(tensor, layout)
        tensors[name] = shifted(tensor) if settings.get((name, "unaligned")) else tensor
    return tensors


def arguments_of(settings, tensors):
    """Without `out` and `dependent_launch`, which the oracle does not take."""
    call = dict(tensors)
    call.pop("out", None)
    if "gate hidden" in call:
        call["x1_gate"] = GateLogit(call.pop("gate hidden"), call.pop("gate weight"))
    if settings["norm"]:
        numbers = {name: settings[name] for name in ExpertNorm._fields[1:]}
        call["expert_norm"] = ExpertNorm(call.pop("norm weight", None), **numbers)
    if any((ranges := {kind: settings[kind] for kind in ("zero", "copy", "constant")}).values()):
        tables = {name: call.pop(name, None) for name in ("alpha1", "alpha2", "v")}
        call["special_experts"] = SpecialExperts(call.pop("special x", None), **ranges, **tables)
    if settings["mode"] != "sum":
        call |= {"drop_pad_mode": settings["mode"], "k": settings["k"]}
        if settings["k"] is None and not settings["scales"] and settings["index_dimensions"] == 1:
            call["k"] = settings["top_k"]
    call = {name: settings[name] for name in ("out_dtype", "routed_scale", "num_valid_rows")} | call
    return {name: value for name, value in call.items() if value is not None}


class Call:
    def __init__(self, runner, settings, seed):
        self.runner, self.settings, self.tensors = runner, settings, tensors_of(settings, seed)
        self.moved = runner.move(self.tensors)
        self.out = self.moved.get("out", self.moved.get(settings["out"]))
        if settings["out"] == "within the rows":
            rows = next(iter(self.moved.values()))
            with suppress(RuntimeError):  # they may be too few
                self.out = rows.as_strided((settings["tokens"], settings["hidden"]), (settings["hidden"], 1))
            if self.out is not None and not torch.isin(*map(positions, (self.out, rows))).any():
                self.out = None
        for name, tensor in self.moved.items():
            if tensor.is_floating_point() and settings.get((name, "requires_grad")):
                tensor.requires_grad_()

    def run(self):
        """The result, or the error's code. Afterwards `out` and all the memory round it are as they were."""
        function = moe_sum if self.settings["mode"] == "sum" else moe_finalize_routing
        call, out = arguments_of(self.settings, self.moved), self.out
        call |= {"out": out, "dependent_launch": self.settings["dependent_launch"], "backend": self.runner.backend}
        if "out" in self.moved:
            memory_of(out).fill_(0xFF)  # NaN in every dtype
        before = None if out is None else (memory_of(out).clone(), out.detach().clone())
        try:
            with GRAD_MODES[self.settings["grad_mode"]]():
                result = function(**call)
        except MoeFinalizeError as error:
            outcome = error.code
        else:
            outcome = result.detach().to("cpu", copy=True)
            if out is None:
                wants_grad = any(tensor.requires_grad for tensor in self.moved.values())
                assert result.requires_grad == (wants_grad and self.settings["grad_mode"] == "on")
            else:
                assert result is out
                out.detach().copy_(before[1])
        assert out is None or torch.equal(memory_of(out), before[0])
        return outcome

    def check(self, result):
        call = arguments_of(self.settings, {name: tensor.detach() for name, tensor in self.tensors.items()})
        dtype = call.pop("out_dtype", (next(iter(self.tensors.values())) if self.out is None else self.out).dtype)
        if (gate := call.pop("x1_gate", None)) is not None:
            logit = gate if torch.is_tensor(gate) else gate.hidden.float() @ gate.weight.float()
            call["x1_factor"] = self.runner.factor_of(logit)
        if norm := call.get("expert_norm"):
            call["expert_norm"] = norm._replace(eps=norm.eps or torch.finfo(torch.float32).eps)
            wanted = oracle.expected(**call, out_dtype=dtype)
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
            ones = torch.ones(len(wanted), call.get("k", self.settings["top_k"]))
            assert_within_bound(result, {"scales": ones} | call)
        else:
            oracle.assert_same(result, oracle.expected(**call, out_dtype=dtype))


def memory_of(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def positions(tensor):
    """Of its elements in its memory."""
    everywhere = torch.arange(tensor.untyped_storage().nbytes() // tensor.itemsize)
    return everywhere.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def one_change(call, kinds, chance):
    """A setting, a new value and its present one. Defaults are favoured, since the fast paths lie there."""
    kind = chance.choice(kinds)
    if kind in CHOICES:
        key, values = chance.choice([*CHOICES[kind].items()])
    else:
        key, values = (chance.choice([*call.tensors]), kind), TENSOR_CHOICES[kind]
    now = call.settings.get(key, values[0])
    return key, chance.choice([value for value in (values[0], *values) if value != now]), now


def walk(runner, start, kinds, steps, seed):
    """Make each call twice, with what the earlier ones left in the cache. Yields it, its change and both outcomes."""
    chance, settings, change, way_back = random.Random(seed), DEFAULTS | start, "the start", None
    for step in range(steps):
        call = Call(runner, settings, step)
        outcomes = call.run(), call.run()
        yield call, change, outcomes
        # A mistake is always taken back, and some other changes are, so that forms come again.
        if way_back and (isinstance(outcomes[0], int) or change[0][-1] == "longer" or chance.random() < 0.3):
            change, way_back = way_back, None
        else:
            key, new, old = one_change(call, kinds, chance)
            change, way_back = (key, new), (key, old)
        settings = settings | dict([change])


def follow(runner, start, changes):
    """As `walk`, with these changes."""
    settings = DEFAULTS | start
    for step, change in enumerate(changes):
        settings = settings | dict([change])
        call = Call(runner, settings, step)
        yield call, change, (call.run(), call.run())


def check_sequence(sequence):
    """Make all the calls warm, and then each one cold. Returns the number that were refused."""
    forget_plans()
    refused = 0
    for step, (call, change, warm_outcomes) in enumerate(list(sequence)):
        unusual = dict(call.settings.items() - DEFAULTS.items())
        print(f"step {step}, after {change}: {unusual}")  # pytest shows these lines on a failure
        forget_plans()
        cold = call.run()
        if isinstance(cold, int):
            assert [outcome if isinstance(outcome, int) else "accepted" for outcome in warm_outcomes] == [cold] * 2
            refused += 1
            continue
        call.check(cold)
        for warm in warm_outcomes:
            assert not isinstance(warm, int), "only the warm call is refused"
            oracle.assert_same(warm, cold)
    return refused


FORMS = {
    **{f"mode {mode}, {rank}-D": {"mode": mode, "index_dimensions": rank} for mode in range(4) for rank in (1, 2)},
    "sum": {"mode": "sum"},
}
INPUTS = {
    "bare": dict.fromkeys(("x1", "x2", "bias", "scales", "expert_idx"), False),
    "special": {"zero": (4, 6), "copy": (6, 8), "constant": (8, 10), "gate": "vector", "out": "x1"},
    "row sums": {"norm": "per expert", "gate": "logit", "expert_map": True, "num_valid_rows": "tensor", "out": "own"},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("backend", ["torch", pytest.param("cpu", marks=needs_numba)])
def test_each_call_is_right_warm_and_cold_whatever_changes(backend, form, empty_cache):
    for name, inputs in INPUTS.items():
        for kinds, steps in ((OF_ANYTHING, 40), (OF_MEMORY, 20)):
            seed = f"{backend} {form} {name} {steps}"
            assert check_sequence(walk(Runner(backend), FORMS[form] | inputs, kinds, steps, seed)) < steps / 2


def test_each_back_end_is_right_warm_and_cold_when_alignments_and_strides_change(runner, empty_cache):
    """Only compiled kernels count on an alignment. A step may compile one, so these few steps are chosen."""
    changes = [
        ("tokens", 3),
        (("expanded_x", "unaligned"), True),
        (("expanded_x", "unaligned"), False),
        ("tokens", 4),
        (("x1", "layout"), "padded"),
        (("x1", "unaligned"), True),
        (("x1", "unaligned"), False),
        (("x1", "layout"), "odd_padded"),
        ("rows", 7),
    ]
    assert check_sequence(follow(runner, {"mode": 1, "x2": False, "bias": False}, changes)) == 0
