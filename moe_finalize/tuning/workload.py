"""A call described by numbers, and tensors that make it: for the commands and the benchmark."""

import itertools
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ..backends.base import cdiv
from ..core.arguments import (
    VENDOR_TENSORS,
    ExpertNorm,
    GateLogit,
    OutputNorm,
    SpecialExperts,
    as_python_number,
    checked_value,
    is_integer,
)
from ..core.checks import SIZE_LIMIT, checked_problem
from ..core.errors import mismatched
from ..core.keywords import arguments_of
from ..core.problem import Problem, Scenario, dtype_name
from ..kernels.operands import CONSTANT_TENSORS, INDICES, OPERANDS, SPECIAL_KINDS, TENSORS, Role

USUAL_EXPERTS = 128
MOST_EXPERTS = 4096  # in a workload made after a call: each costs the routing a random number for every token
# The tensors that are keywords of their own.
OPTIONAL_INPUTS = tuple(name for name in TENSORS[2:-1] if not OPERANDS[name].label)
NORM_WEIGHTS = {"shared": "norm_weight", "per-expert": "norm_weight_per_expert"}
NORMS = ("plain", *NORM_WEIGHTS)
OUTPUT_NORMS = ("plain", "weighted")
_SWITCHES = ("weight_first", "round_rows", "routing_ready", "drops_zero_scales")  # options of a call, by the same names
_DTYPE_FIELDS = ("dtype", "scales_dtype", "index_dtype")
_RANGES = {"hidden": (1, SIZE_LIMIT), "top_k": (1, 1024), "tokens": (0, SIZE_LIMIT), "experts": (1, 2**14)}
_RANGES |= {"mode": (0, len(Scenario) - 1), "skips": (0, 2)} | {f"{kind}_experts": (0, 2**14) for kind in SPECIAL_KINDS}


@dataclass(frozen=True)
class Workload:
    hidden: int
    top_k: int
    tokens: int = 1
    mode: int = 2  # 4 is moe_sum
    dtype: torch.dtype = torch.bfloat16
    bias: bool = False
    skips: int = 0
    experts: int | None = USUAL_EXPERTS  # None where a call does not show it. Its routing then has the usual count
    scales_dtype: torch.dtype | None = torch.float32
    index_dtype: torch.dtype = torch.int32
    valid_rows: str | None = None  # num_valid_rows, as an "int" or a "tensor"
    routed_scale: float | None = None
    x1_gate: bool = False
    # How many special experts there are, with ids after the others, in this order.
    zero_experts: int = 0
    copy_experts: int = 0
    constant_experts: int = 0
    dropped: float = 0.0  # the share of slots whose index is -1
    gate_logit: bool = False  # the gate on x1 is a GateLogit
    norm: str | None = None  # one of NORMS, by its weight
    weight_first: bool = False
    round_rows: bool = False
    inputs: tuple[str, ...] = ()  # optional tensors by name, beside those that the fields above bring
    dtypes: tuple[tuple[str, torch.dtype], ...] = ()  # of the tensors whose dtype is not the usual one, by name
    output_norm: str | None = None  # one of OUTPUT_NORMS, by its weight
    dependent_launch: bool | None = None
    routing_ready: bool = False
    drops_zero_scales: bool = False  # as `npu_moe_token_unpermute` does. It is no keyword, so `arguments` lacks it
    unaligned: bool = False  # the rows of some tensor are not whole, aligned vectors
    strided: bool = False  # the rows or an addend are not even contiguous along H

    def __post_init__(self) -> None:
        for name in (*_RANGES, "routed_scale", "dropped"):
            if (number := as_python_number(getattr(self, name))) is not None:
                object.__setattr__(self, name, number)
        for name, (least, most) in _RANGES.items():
            value = self._real_experts if name == "experts" else getattr(self, name)
            self._require(name, is_integer(value) and least <= value <= most, f"an integer from {least} to {most}")
        self._require("dependent_launch", isinstance(self.dependent_launch, bool | None), "True, False or None")
        for name in ("bias", "x1_gate", "gate_logit", "unaligned", "strided", *_SWITCHES):
            self._require(name, getattr(self, name) in (False, True), "True or False")
            object.__setattr__(self, name, bool(getattr(self, name)))
        if self.routed_scale is not None:
            checked_value("routed_scale", self.routed_scale)
        for name, dtype in self._stated_dtypes().items():
            known = OPERANDS[name].dtypes if name in TENSORS else ()
            if not isinstance(dtype, torch.dtype) or dtype_name(dtype) not in known:
                raise mismatched(f"the dtype of {name}", f"one of {', '.join(known) or 'a known tensor'}", repr(dtype))
        if self.tokens * self.top_k > SIZE_LIMIT:
            raise mismatched("tokens", f"N*K of at most {SIZE_LIMIT}", self.tokens * self.top_k)
        self._require("valid_rows", self.valid_rows in (None, "int", "tensor"), "None, 'int' or 'tensor'")
        self._require("dropped", type(self.dropped) in (int, float) and 0 <= self.dropped <= 1, "a share from 0 to 1")
        norms = NORMS if self.weight_first or self.round_rows else (None, *NORMS)
        self._require("norm", self.norm in norms, f"one of {', '.join(map(str, norms))}")
        self._require("output_norm", self.output_norm in (None, *OUTPUT_NORMS), f"None, {' or '.join(OUTPUT_NORMS)}")
        are_known = isinstance(self.inputs, tuple) and set(self.inputs) <= set(OPTIONAL_INPUTS)
        self._require("inputs", are_known, f"a tuple of some of {', '.join(OPTIONAL_INPUTS)}")
        self._require(
            "drops_zero_scales", not self.drops_zero_scales or "scales" in self.tensors, "False without scales"
        )

    def _require(self, field: str, is_right: bool, expected: str) -> None:
        if not is_right:
            raise mismatched(field, expected, repr(getattr(self, field)))

    @property
    def tensors(self) -> set[str]:
        """The names of those that its calls have."""
        is_sum, has_special = self.mode == Scenario.TOKEN_ORDER, any(self._special_counts.values())
        by_field = {
            "expanded_x": True,
            "expanded_row_idx": not is_sum,
            "x1": self.skips >= 1,
            "x2": self.skips >= 2,
            "bias": self.bias,
            "scales": self.scales_dtype,
            "expert_idx": has_special or (is_sum and self.dropped),
            "num_valid_rows": self.valid_rows == "tensor",
            "x1_gate": self.x1_gate,
            "special_x": has_special,
            **dict.fromkeys(CONSTANT_TENSORS, self.constant_experts),
            **dict.fromkeys(("gate_x", "gate_weight"), self.gate_logit),
            **{name: self.norm == kind for kind, name in NORM_WEIGHTS.items()},
            "output_weight": self.output_norm == "weighted",
            "normed": self.output_norm and self._dtype_of("normed") != self._dtype_of("out"),
        }
        names = {name for name, is_there in by_field.items() if is_there} | set(self.inputs)
        return names | {needed for name in names if (needed := OPERANDS[name].needs) and needed in TENSORS}

    @classmethod
    def like(cls, problem: Problem) -> "Workload":
        sizes, scales, ranges = problem.sizes, problem.matrices.get("scales"), problem.options.ranges
        index = problem.matrices.get("expanded_row_idx") or problem.matrices.get("expert_idx")
        # An open range marks remote slots, and says nothing of how many there are.
        special: Any = {
            f"{kind}_experts": 1 if end is None else min(end - start, MOST_EXPERTS)
            for kind, (start, end) in ranges.items()
        }
        norm = next((kind for kind, name in NORM_WEIGHTS.items() if problem.has(name)), "plain")
        # Special experts' ids come after the others.
        first_special = min((start for start, _ in ranges.values()), default=None)
        experts = sizes.num_experts or first_special or problem.bounds.get("num_mapped")
        summed = [each for name, each in problem.wide.items() if OPERANDS[name].role in (Role.ROWS, Role.ADDEND)]
        by_fields = cls(
            sizes.hidden,
            sizes.top_k,
            sizes.num_tokens,
            sizes.scenario.value,
            problem.dtype,
            bias=problem.has("bias"),
            skips=problem.has("x1") + problem.has("x2"),
            experts=min(experts, MOST_EXPERTS) if experts else None,
            scales_dtype=scales.dtype if scales else None,
            index_dtype=index.dtype if index else cls.index_dtype,
            valid_rows="tensor" if problem.has("num_valid_rows") else "int" if problem.has("valid_row_count") else None,
            routed_scale=1.0 if problem.has("routed_scale") else None,
            x1_gate=problem.has("x1_gate"),
            gate_logit=problem.has("gate_x"),
            norm=norm if problem.has("norm_eps") else None,
            output_norm=OUTPUT_NORMS[problem.has("output_weight")] if problem.has("output_eps") else None,
            dependent_launch=problem.options.dependent_launch,
            unaligned=not problem.vectorized,
            strided=any(matrix.inner_stride != 1 for matrix in summed),
            **{name: getattr(problem.options, name) for name in _SWITCHES},
            **special,
        )
        # What the fields do not say goes by name.
        inputs = [name for name in problem.present(OPTIONAL_INPUTS) if name not in by_fields.tensors]
        with_out = replace(by_fields, dtypes=(("out", sizes.out_dtype),))
        usual = {name: (by_fields if name == "out" else with_out)._dtype_of(name) for name in problem.matrices}
        dtypes = [(name, matrix.dtype) for name, matrix in problem.matrices.items() if matrix.dtype != usual[name]]
        return replace(by_fields, inputs=tuple(inputs), dtypes=tuple(dtypes))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Workload":
        """The inverse of `as_json`."""

        def dtype_from(name: object) -> torch.dtype:
            if not isinstance(dtype := getattr(torch, str(name), None), torch.dtype):
                raise mismatched("dtype", "the name of a dtype", repr(name))
            return dtype

        fields = {**fields}
        fields |= {name: dtype_from(fields[name]) for name in _DTYPE_FIELDS if fields.get(name)}
        pairs = (pair.partition("=") for pair in str(fields.get("dtypes", "")).split())
        fields["dtypes"] = tuple((name, dtype_from(dtype)) for name, _, dtype in pairs)
        fields["inputs"] = tuple(str(fields.get("inputs", "")).split())
        return cls(**fields)

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self) | {"inputs": " ".join(self.inputs)}
        fields["dtypes"] = " ".join(f"{name}={dtype_name(dtype)}" for name, dtype in self.dtypes)
        return {name: dtype_name(value) if isinstance(value, torch.dtype) else value for name, value in fields.items()}

    def arguments(self, device: torch.device | str, seed: int = 0) -> dict[str, Any]:
        """Keyword arguments of `moe_finalize_routing`: random values, and rows sorted by expert."""
        made = self._random_tensors(torch.device(device), seed)
        call: dict[str, Any] = {name: made.get(name) for name in VENDOR_TENSORS if name != "out"}
        call |= {name: made[name] for name in OPTIONAL_INPUTS if name in made}
        call["drop_pad_mode"] = self.mode if "expanded_row_idx" in made else Scenario.TOKEN_ORDER
        if self._dtype_of("out") != self.dtype:
            call["out_dtype"] = self._dtype_of("out")
        if self.valid_rows == "int":
            call.setdefault("num_valid_rows", self.tokens * self.top_k)
        if self.routed_scale is not None:
            call["routed_scale"] = self.routed_scale
        if self.dependent_launch is not None:
            call["dependent_launch"] = self.dependent_launch
        if self.routing_ready:
            call["routing_ready"] = True
        if self.strided:
            call["expanded_x"] = torch.stack([call["expanded_x"]] * 2, -1)[..., 0]
        elif self.unaligned:
            call["expanded_x"] = torch.nn.functional.pad(call["expanded_x"], (0, 1))[..., :-1]
        if self.gate_logit:
            call["x1_gate"] = GateLogit(made["gate_x"], made["gate_weight"] / math.sqrt(self.hidden))
        if self.norm:
            weight = None if self.norm == "plain" else made[NORM_WEIGHTS[self.norm]]
            call["expert_norm"] = ExpertNorm(weight, weight_first=self.weight_first, round_rows=self.round_rows)
        if self.output_norm:
            call["output_norm"] = OutputNorm(made.get("output_weight"), out=made.get("normed"))
        if ranges := self._special_ranges():
            fields: dict[str, Any] = ranges | {name: made.get(name) for name in CONSTANT_TENSORS}
            call["special_experts"] = SpecialExperts(made["special_x"], **fields)
        return call

    def problem(self) -> Problem:
        problem = checked_problem(arguments_of(**self.arguments("meta")))
        return problem._replace(options=problem.options._replace(drops_zero_scales=self.drops_zero_scales))

    def _stated_dtypes(self) -> dict[str, torch.dtype]:
        scales = {"scales": self.scales_dtype} if self.scales_dtype is not None else {}
        return {"expanded_x": self.dtype, "expanded_row_idx": self.index_dtype, **scales, **dict(self.dtypes)}

    def _dtype_of(self, name: str) -> torch.dtype:
        usual = {"num_valid_rows": torch.int64, "norm_weight_per_expert": torch.float32}
        usual["normed"] = dict(self.dtypes).get("out", self.dtype)
        otherwise = self.index_dtype if OPERANDS[name].dtypes == INDICES else self.dtype
        return (usual | self._stated_dtypes()).get(name, otherwise)

    @property
    def _real_experts(self) -> int:
        return USUAL_EXPERTS if self.experts is None else self.experts

    @property
    def _special_counts(self) -> dict[str, int]:
        return {kind: getattr(self, f"{kind}_experts") for kind in SPECIAL_KINDS}

    def _special_ranges(self) -> dict[str, tuple[int, int]]:
        edges = itertools.accumulate(self._special_counts.values(), initial=max(self._real_experts, self.top_k))
        ranges = zip(SPECIAL_KINDS, itertools.pairwise(edges), strict=True)
        return {kind: (start, end) for kind, (start, end) in ranges if end > start}

    def _random_tensors(self, device: torch.device, seed: int) -> dict[str, torch.Tensor]:
        """Each in the shape that the table of operands gives it."""
        scenario, num_slots = Scenario(self.mode), self.tokens * self.top_k
        experts = max(self._real_experts, self.top_k)
        lengths = {"N": self.tokens, "K": self.top_k, "H": self.hidden, "E": experts, "rows": num_slots, "1": 1}
        lengths["constant experts"] = self.constant_experts
        lengths["all experts"] = experts + sum(self._special_counts.values())
        shapes = {
            name: [lengths[letter] for letter in OPERANDS[name].shape] for name in TENSORS if name in self.tensors
        }
        if scenario is Scenario.TOKEN_ORDER:
            shapes["expanded_x"] = [self.tokens, self.top_k, self.hidden]
        elif scenario.padded:
            shapes["expanded_x"] = [experts, cdiv(num_slots, experts), self.hidden]
        if scenario.column_order:
            shapes["expanded_row_idx"].reverse()
        made = {name: torch.empty(shape, dtype=self._dtype_of(name), device=device) for name, shape in shapes.items()}
        if device.type == "meta":
            return made

        generator = torch.Generator(device).manual_seed(seed)
        rows, ids = self._route(experts, lengths["all experts"], seed)
        integers = {
            "expanded_row_idx": rows.t() if scenario.column_order else rows,
            # With no index, only an id can drop a slot.
            "expert_idx": ids if "expanded_row_idx" in made else ids.where((rows != -1) | (ids >= experts), -1),
            "num_valid_rows": torch.tensor(num_slots, device="cpu"),
        }
        for name, tensor in made.items():
            if tensor.is_floating_point():
                tensor.normal_(generator=generator)
            else:  # any other counts up
                tensor.copy_(integers.get(name, torch.arange(tensor.numel(), device="cpu").view(tensor.shape)))
        if "scales" in made:
            made["scales"].sigmoid_()
        return made

    def _route(self, real: int, total: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """(N, K) rows and expert ids. Real routers favour some experts, so these are log-normally popular."""
        # Engines change torch's default dtype and device.
        source: Any = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float32, "device": "cpu"}
        popularity = torch.randn(total, **source).exp()
        # A few tokens at a time, since each takes a number for every expert.
        parts = popularity.expand(self.tokens, -1).split(1024)
        ids = torch.cat([torch.multinomial(part, self.top_k, generator=source["generator"]) for part in parts])
        for slot, (start, _) in zip(range(ids.numel()), self._special_ranges().values(), strict=False):
            ids.view(-1)[slot] = start  # so that each kind of special expert comes at least once
        rows = ids.flatten().argsort(stable=True).argsort().view_as(ids)
        return rows.where((torch.rand(rows.shape, **source) >= self.dropped) & (ids < real), -1), ids


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], call: dict[str, Any]) -> dict[str, Any]:
    """A call with each tensor replaced, those inside its extras too."""

    def replaced(value: Any) -> Any:
        if isinstance(value, (SpecialExperts, ExpertNorm, GateLogit, OutputNorm)):
            return type(value)._make(map(replaced, value))
        return function(value) if torch.is_tensor(value) else value

    return {name: replaced(value) for name, value in call.items()}
