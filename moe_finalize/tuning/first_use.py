"""What the environment may ask of a cold call: to record its workload, and to tune it."""

import os
import warnings
from dataclasses import replace
from typing import Any

from ..backends import configs, selection, tables
from ..backends.base import Backend, TunableBackend
from ..core.errors import MoeFinalizeError
from ..core.problem import Problem
from .recording import record
from .tune import DEFAULT_TOKENS, fits_the_interpreter
from .workload import Workload

_given_up: set[tuple[str, tables.Key]] = set()


def record_and_tune(problem: Problem, backend: Backend) -> None:
    if problem.has_work:
        record(problem)
        if os.environ.get("MOE_FINALIZE_AUTOTUNE") == "1" and isinstance(backend, TunableBackend):
            _tune_batch_class(problem, backend)


def _tune_batch_class(problem: Problem, backend: TunableBackend[Any]) -> None:
    """The sweep runs on tensors of the tuner's own."""
    chip = backend.chip(problem.device)
    if problem.options.config or not problem.vectorized or configs.choose(backend, problem, chip).exact:
        return
    tokens = [n for n in DEFAULT_TOKENS if problem.with_tokens(n).sizes.batch_class == problem.sizes.batch_class]
    if chip.is_emulated:
        tokens = [problem.sizes.num_tokens] if fits_the_interpreter(problem) else []
    key = (backend.name, tables.Key.of(problem))
    if tokens and key not in _given_up and not selection.is_capturing(problem.device):
        from .sweep import Sweep  # it needs Triton

        try:
            job = [replace(Workload.like(problem), tokens=count) for count in tokens]
            Sweep(selection.load_triton(backend.name), problem.device, tables.user_directory()).run([job])
        except (OSError, RuntimeError, MoeFinalizeError) as error:  # a folder, a table, memory or a size
            _given_up.add(key)
            warnings.warn(f"moe-finalize could not tune on first use, and goes on untuned: {error}", stacklevel=1)
