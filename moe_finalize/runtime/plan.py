"""The vendor's two phases: plan, then run."""

from collections.abc import Mapping
from typing import Generic, TypeVar, Unpack

import torch
from torch import Tensor

from ..core.arguments import RUN_KEYWORDS, Arguments, Call, RunExtras, flatten, pack
from ..core.checks import check_outputs_need_no_gradient, checked_problem
from ..core.errors import invalid, label, mismatched, missing
from ..core.overlap import check_overlap, span_of
from ..core.torch_internals import is_watched
from ..kernels.operands import OPERANDS, OUTPUTS, SPECIAL_KINDS, TABLE, TENSORS, Role, results_of
from ..plans.cache import PlanCache
from .direct import bind
from .dispatch import differentiate, execute_cold

_NORM_SETTINGS = {row.name for row in TABLE if row.role in (Role.NORM, Role.EPILOGUE) and row.name not in TENSORS}
_Result = TypeVar("_Result")


class Plan(Generic[_Result]):
    """A checked and compiled call, to be run on any tensors of the same shapes, strides and dtypes."""

    workspace_size = 0  # bytes of scratch memory that a run needs

    def __init__(self, call: Call) -> None:
        tensors, (mode, k, _, backend), extras = call
        arguments = pack(*call)
        problem = checked_problem(arguments)
        if problem.device.type != "meta":
            _check_outputs(arguments.tensors)
        sizes = problem.sizes
        self._options = (mode, k, sizes.out_dtype, backend)
        self._dtypes = {name: problem.matrices[name].dtype for name in results_of(problem.numbers)}
        # A call would make a result in the dtype of `out`, so a run makes any other itself.
        self._odd_results = [(name, dtype) for name, dtype in self._dtypes.items() if dtype != sizes.out_dtype]
        self._shape, self._device = (sizes.num_tokens, sizes.hidden), problem.device
        self._ranges, self._planned = arguments.options.ranges, _described(arguments)
        # The numbers and options stay as planned, unless a run gives others.
        self._extras = {name: value for name, value in extras.items() if name not in TENSORS}
        self._plans = PlanCache(any_size=False)  # it gets only calls that are as planned, so a warm run needs no test
        bind(self._plans, (tensors, self._options, {**self._extras, **extras}), arguments, problem)

    def run(
        self,
        expanded_x: Tensor,
        expanded_row_idx: Tensor | None,
        x1: Tensor | None = None,
        x2: Tensor | None = None,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
        expert_idx: Tensor | None = None,
        *,
        out: Tensor | None = None,
        **extras: Unpack[RunExtras],
    ) -> _Result:
        """Enqueue the work on the current stream, and return `out` or a new tensor."""
        tensors = (expanded_x, expanded_row_idx, x1, x2, bias, scales, expert_idx, out)
        flat = self._extras
        if extras:
            given = flatten(extras, RUN_KEYWORDS)
            if extras.get("special_experts") is not None:
                ranges = {kind: given[kind] for kind in SPECIAL_KINDS if kind in given}
                if ranges != self._ranges:
                    raise mismatched("special_experts", f"the plan's ranges {self._ranges}", ranges)
            self._check_norms(given)
            flat = {**flat, **given}
        for name, dtype in self._odd_results:
            if name not in flat:
                flat = {**flat, name: torch.empty(self._shape, dtype=dtype, device=self._device)}
        result = None if is_watched() else self._plans.run_warm(tensors, self._options, flat, differentiate)
        if result is None:
            arguments = pack(tensors, self._options, flat)
            self._check_operands(arguments)
            result = execute_cold(self._plans, (tensors, self._options, flat), arguments)
        return result  # type: ignore[no-any-return]  # a cast would cost a call

    def _check_norms(self, given: Mapping[str, object]) -> None:
        """A norm always has its numbers, so one that is left out would silently become the default."""
        for name in given:
            if name in _NORM_SETTINGS and name in self._extras and given[name] != self._extras[name]:
                keyword, _, field = label(name).partition(".")
                raise mismatched(keyword, f"the plan's {field}, {self._extras[name]}", given[name])

    def _check_operands(self, arguments: Arguments) -> None:
        given = _described(arguments)
        for name in OPERANDS:
            if name in self._planned and name not in given:
                raise missing(name)
            if name in given and name not in self._planned:
                raise mismatched(name, "None, as planned", "a tensor" if name in TENSORS else "a number")
            for aspect, found in given.get(name, {}).items():
                if found != (planned := self._planned[name].get(aspect)):
                    error = mismatched if aspect in ("shape", "strides") else invalid
                    raise error(name, f"the plan's {aspect} {planned}", found)
        for name, dtype in self._dtypes.items():  # the other tensors fix their shape
            if isinstance(out := arguments.tensors.get(name), Tensor) and out.dtype != dtype:
                raise invalid(name, f"the plan's dtype {dtype}", out.dtype)


def _check_outputs(named: Mapping[str, Tensor]) -> None:
    """What a run would refuse."""
    check_outputs_need_no_gradient(named)
    tensors, outputs = [*named.values()], [i for i, name in enumerate(named) if name in OUTPUTS]
    check_overlap([*named], outputs, tensors, [tensor.data_ptr() for tensor in tensors], [*map(span_of, tensors)])


def _described(arguments: Arguments) -> dict[str, dict[str, object]]:
    results = results_of(arguments.numbers)  # a run may give them or not
    tensors = {name: _aspects(tensor) for name, tensor in arguments.tensors.items() if name not in results}
    return {**tensors, **{name: {} for name in arguments.numbers}}


def _aspects(value: object) -> dict[str, object]:
    if not isinstance(value, Tensor):
        return {"type": type(value).__name__}
    if value.layout != torch.strided or value.is_nested:
        return {"layout": value.layout}
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(value.shape, value.stride(), strict=True))
    return {"dtype": value.dtype, "device": value.device, "shape": tuple(value.shape), "strides": strides}
