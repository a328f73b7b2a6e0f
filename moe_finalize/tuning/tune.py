"""`tune`: from what a user names to the jobs of a sweep."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..backends import configs, selection, tables
from ..backends.base import TunableBackend
from ..backends.selection import is_capturing
from ..core.arguments import as_python_number, is_integer
from ..core.errors import ToolError, cannot, invalid
from ..core.problem import Problem
from ..plans.cache import problems_of
from .recording import workloads_of
from .result import Result
from .workload import Workload

# Both ends of the decode class, and one size from each other class.
DEFAULT_TOKENS = (1, 32, 128, 1024, 4096)
INTERPRETER_TOKENS = (1,)
INTERPRETER_ELEMENTS = 2**20  # N * K * H: about a minute's sweep
INTERPRETER_SLOTS = 2**8
_SUGGEST_DROPPED = (
    "a call has an expert map, a row limit or ids that drop slots, but does not show how many. This times routing "
    "that drops none. With experts on 8 ranks, for example, add --dropped 0.875, or in Python dropped=0.875"
)
_NO_CALLS = (
    "the function made no call of moe-finalize, so there is nothing to tune. A model of transformers needs "
    "`import moe_finalize.transformers` and experts_implementation='moe_finalize'. For an engine, record its calls "
    "with MOE_FINALIZE_RECORD, and give them to `moe-finalize tune --calls`"
)


def tune(
    workloads: Workload | Iterable[Workload] | Callable[..., object],
    *args: Any,
    tokens: Sequence[int] | None = None,
    directory: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    fresh: bool = False,
    dependent_launch: bool = False,
    dropped: float | None = None,
    progress: Callable[[str, int, int], None] | None = None,
    **kwargs: Any,
) -> Result:
    """Find the fastest config for each kind of call and batch class, on the current accelerator or in the interpreter.

    `tune(function, *args, **kwargs)` runs the function once, and tunes every kind of call that it makes.
    `tune(workloads)` tunes calls that are described by numbers.

    Args:
        tokens: the batch sizes to time. By default, some from every class.
        directory: for the table and the measurements. By default, the one that the launcher reads.
        budget: seconds after which to stop. The same call resumes.
        fresh: measure again what earlier sweeps measured.
        dependent_launch: tune with programmatic dependent launch on.
        dropped: the share of slots that the routing drops, which no call shows.
        progress: called with the current job's name, the jobs done, and their number.
    """
    if not callable(workloads) and (args or kwargs):
        raise TypeError(f"tune() got arguments that only a function takes: {(*args, *kwargs)}")
    sizes = list(tokens) if isinstance(tokens, Iterable) else []
    if tokens is not None and not (sizes and all(is_integer(count) and count > 0 for count in sizes)):
        raise _refused("tokens", "a list of batch sizes of at least 1", tokens)
    seconds, device = as_python_number(budget), selection.local_device()
    if budget is not None and (seconds is None or not seconds > 0):
        raise _refused("budget", "a positive number of seconds", repr(budget))
    if is_capturing(device):
        raise RuntimeError("tuning cannot run during graph capture")

    if callable(workloads):
        calls = problems_of(partial(workloads, *args, **kwargs))
        if not calls:
            raise cannot(_NO_CALLS)
        with_settings = [problem.device for backend, problem in calls if isinstance(backend, TunableBackend)]
        if not with_settings and not isinstance(selection.automatic(device)[0], TunableBackend):
            names = " and ".join(sorted({repr(backend.name) for backend, _ in calls}))
            warnings.warn(
                f"nothing is tuned: these calls run on the back end {names}, which has no settings", stacklevel=2
            )
            return Result([], finished=True, measured=False, table=None, csv=None)
        device = next((each for each in with_settings if each.type != "cpu"), device)
        workloads = tunable(workloads_of(problem for _, problem in calls))

    backend, device = selection.for_this_machine(device)
    interpreted = backend.chip(device).is_emulated
    sizes = sizes or list(INTERPRETER_TOKENS if interpreted else DEFAULT_TOKENS)
    given = list(workloads) if isinstance(workloads, Iterable) else [workloads]
    if strangers := [each for each in given if not isinstance(each, Workload)]:
        raise _refused("workloads", "a function, a Workload or several", type(strangers[0]).__name__)
    if dependent_launch and not backend.chip(device).has_dependent_launch:
        raise cannot(f"a dependent launch needs an NVIDIA GPU from sm_90, and this is {backend.chip(device).name}")
    if dropped is not None:
        given = [replace(workload, dropped=dropped) for workload in given]
    elif any(not workload.dropped and workload.problem().suggests_drops for workload in given):
        warnings.warn(_SUGGEST_DROPPED, stacklevel=2)

    # Workloads that differ only in what the table's key leaves out share an entry, so they are one job.
    jobs: dict[tables.Key, dict[Workload, None]] = {}
    for workload, count in itertools.product(given, map(int, sizes)):
        sized = replace(workload, tokens=count)
        problem = sized.problem()
        if not problem.vectorized:
            raise _refused("hidden", "rows that are a multiple of 16 bytes (others follow the rule)", sized.hidden)
        if interpreted and not fits_the_interpreter(problem):
            limits = f"N*K of at most {INTERPRETER_SLOTS} and N*K*H of at most {INTERPRETER_ELEMENTS}"
            expected = f"{limits}, since there is no accelerator and the interpreter is slow"
            raise _refused("tokens", expected, f"N={count} K={sized.top_k} H={sized.hidden}")
        jobs.setdefault(tables.Key.of(problem), {})[sized] = None

    from .sweep import Sweep  # it needs Triton

    folder = tables.user_directory() if directory is None else Path(directory).expanduser()
    forced: dict[str, Any] = {"dependent_launch": True} if dependent_launch else {}
    return Sweep(backend, device, folder, seconds, fresh, forced).run([[*job] for job in jobs.values()], progress)


def _refused(name: str, expected: str, got: object) -> ToolError:
    return cannot(invalid(name, expected, got).message)


def tunable(workloads: list[Workload]) -> list[Workload]:
    """Of the workloads that a program makes, those that a table can serve."""
    found = []
    for workload in workloads:
        if (problem := workload.problem()).vectorized:
            found.append(workload)
        else:
            name = configs.describe_key(tables.Key.of(problem))
            warnings.warn(
                f"{name} is not tuned: rows that are unaligned or not contiguous follow the rule", stacklevel=2
            )
    if not found:
        raise cannot("none of these calls can be tuned: that needs contiguous rows on 16-byte boundaries")
    return found


def fits_the_interpreter(problem: Problem) -> bool:
    slots = problem.sizes.num_tokens * problem.sizes.top_k
    return slots <= INTERPRETER_SLOTS and slots * problem.sizes.hidden <= INTERPRETER_ELEMENTS
