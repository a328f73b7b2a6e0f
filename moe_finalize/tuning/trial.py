"""One workload's tensors, on which candidates are checked and timed."""

from collections.abc import Callable
from typing import Any

import torch

from ..backends import pytorch
from ..backends.base import Config, TunableBackend
from ..core.arguments import Result, pack, tensors_in
from ..core.checks import checked_problem
from ..core.keywords import call_of, with_config
from ..kernels.operands import results_of
from ..plans.cache import PlanCache
from .timing import Timing, copies_of, time_calls
from .workload import Workload


class WrongResult(Exception):
    pass


class Trial:
    def __init__(self, workload: Workload, backend: TunableBackend[Any], device: torch.device) -> None:
        self._backend, self._device, self._chip = backend, device, backend.chip(device)
        call = workload.arguments(device)
        cases = [call]
        if (index := call["expanded_row_idx"]) is not None:
            cases.append(call | {"expanded_row_idx": index.where(index % 5 != 1, -1)})
        problem = self._problem = workload.problem()
        # A sigmoid or a sum over H may differ between back ends, but not between the configs of one.
        is_exact = not (problem.has("x1_gate") or problem.needs_whole_row)
        default = None if is_exact else backend.default_config(problem, self._chip)
        shape = workload.tokens, workload.hidden
        dtypes = {name: problem.matrices[name].dtype for name in results_of(problem.numbers)}
        self._results = {name: torch.empty(shape, dtype=dtype, device=device) for name, dtype in dtypes.items()}
        self._checks = [(case, self._expected(case, default)) for case in cases]
        self._copies = copies_of(call | self._results)

    def measure(self, config: Config) -> Timing:
        for call, expected in self._checks:
            if not all(map(torch.equal, self._run_into_nan(call, config), expected)):
                raise WrongResult("its result differs from the reference")
        repeats = 2 if self._chip.is_emulated else 15
        calls = [self._bound(call, config) for call in self._copies]
        return time_calls(calls, self._device, repeats, self._copies[0]["expanded_x"])

    def _run_into_nan(self, call: dict[str, Any], config: Config | None) -> tuple[torch.Tensor, ...]:
        """So that a config which leaves something unwritten is found out."""
        results = {name: torch.full_like(tensor, torch.nan) for name, tensor in self._results.items()}
        return tensors_in(self._bound(call | results, config)())

    def _bound(self, keywords: dict[str, Any], config: Config | None) -> Callable[[], Result]:
        """With no config, the reference runs. Its cache is a new one, or each candidate would stay."""
        others = {name: keywords[name] for name in self._results if name != "out"}  # these have no keyword
        tensors, options, extras = call_of(**{name: value for name, value in keywords.items() if name not in others})
        if self._problem.options.drops_zero_scales:
            others["drops_zero_scales"] = True
        config = config and self._backend.as_requested(config, self._problem, self._chip)
        call = with_config((tensors, options, {**extras, **others}), config and config._asdict())
        arguments, backend = pack(*call), pytorch.BACKEND if config is None else self._backend
        return PlanCache().bind(call, arguments, checked_problem(arguments), backend)

    def _expected(self, call: dict[str, Any], default: Config | None) -> tuple[torch.Tensor, ...]:
        """The reference's results. Or the default config's, once they are found to be close to those."""
        references = self._run_into_nan(call, None)
        if default is None:
            return references
        results = self._run_into_nan(call, default)
        # With `round_rows`, a row's last bit may differ too.
        step = max(torch.finfo(tensor.dtype).eps for tensor in (*references, call["expanded_x"]))
        for found, reference in zip(results, references, strict=True):
            tolerance = max(4 * step, 2**-14) * reference.float().abs().max()
            if not (found.float() - reference.float()).abs().max() <= tolerance:
                raise RuntimeError("the default config's result is far from the reference's")
        return results
