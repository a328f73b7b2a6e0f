"""The search.

A job is one table entry: a workload, or several that share its key, at some batch sizes of one class.
"""

import math
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from datetime import date
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import joblib
import torch
import triton

from ..backends import configs, selection, tables
from ..backends.base import Config
from ..backends.chips import Chip
from ..backends.specialization import Variant
from ..backends.triton_backend import CompiledBackend, TritonBackend, scenarios
from ..backends.triton_internals import digest_of
from ..core.problem import Scenario
from ..core.version import __version__
from ..plans.cache import forget_plans
from .measurements import Measurements, Record
from .result import Outcome, Result, Timings
from .timing import METHOD, Timing, require_graphs
from .trial import Trial, WrongResult
from .workload import Workload

FINALISTS = 3
LEAST_GAIN = 0.01  # however steady the timings


class _OutOfTime(Exception):
    pass


class Sweep:
    def __init__(
        self,
        backend: TritonBackend[Any],
        device: torch.device,
        directory: Path,
        budget: float | None = None,
        fresh: bool = False,
        forced: dict[str, Any] | None = None,
    ) -> None:
        require_graphs(device)  # now, or every candidate would be recorded as failed
        self._backend, self._device, self._chip = backend, device, backend.chip(device)
        self._deadline = time.monotonic() + (budget or math.inf)
        self._forced = forced or {}
        self._measures = not self._chip.is_emulated
        self._versions = {"moe_finalize": __version__, "torch": str(torch.__version__), "triton": triton.__version__}
        self._table = tables.path_for(self._chip, directory)
        if self._table.exists():
            tables.read(self._table, backend.config_type)  # refuse a damaged one before the work, not after
        directory.mkdir(parents=True, exist_ok=True)
        self._measurements = Measurements(self._table, fresh=fresh)
        self._trials: dict[Workload, Trial] = {}
        self._compiled: set[Variant] = set()

    def run(self, jobs: list[list[Workload]], progress: Callable[[str, int, int], None] | None = None) -> Result:
        outcomes: list[Outcome] = []
        try:
            with suppress(_OutOfTime):
                for job in jobs:
                    if progress:
                        name = configs.describe_key(tables.Key.of(job[0].problem()))
                        progress(f"{name}, N={sorted({workload.tokens for workload in job})}", len(outcomes), len(jobs))
                    outcomes.append(self._tune(job))
        finally:
            self._measurements.write_csv()
        return Result(outcomes, len(outcomes) == len(jobs), self._measures, self._table, self._measurements.csv_path)

    def _tune(self, job: list[Workload]) -> Outcome:
        backend, chip, problem = self._backend, self._chip, job[0].problem()
        self._trials.clear()
        default = configs.override(backend, problem, chip, backend.default_config(problem, chip), self._forced)
        timings = self._time_all(job, "search", [default, *backend.candidates(problem, chip)])
        if default not in timings:
            raise RuntimeError(
                f"the default config failed: {self._measurements.csv_path} has the error; retry with --fresh"
            )
        timings |= self._time_all(job, "search", backend.refinements(_fastest(timings)[0], problem, chip))

        # The fastest of many was also lucky, so the decision rests on new timings.
        finals = self._time_all(job, "final", [default, *_fastest(timings)[:FINALISTS]])
        finals.setdefault(default, timings[default])
        winner = next((config for config in _fastest(finals) if beats(finals[config], finals[default])), default)

        key, tokens = tables.Key.of(problem), [workload.tokens for workload in job]
        if not key.drops and any(workload.dropped for workload in job):  # the user knows more than the call shows
            key = key._replace(drops=None)
        best, usual = ([round(timing.median, 3) for timing in finals[config]] for config in (winner, default))
        evidence = {
            "measured": self._measures,
            "tokens": tokens,
            "dropped": fmean(workload.dropped for workload in job),
            "microseconds": best,
            "default_microseconds": usual,
            "date": self._measurements.find(self._setting(job[0], "final", default)).date,  # type: ignore[union-attr]
            "versions": self._versions,
            "method": METHOD if self._measures else "wall-clock time in Triton's interpreter; says nothing of a device",
        }
        tables.store(self._table, chip, key, winner, evidence)
        configs.forget_tables()
        forget_plans()
        return Outcome(key, tokens, winner, best, usual, timings, job)

    def _time_all(self, job: list[Workload], stage: str, candidates: Iterable[Config]) -> Timings:
        problem = job[0].problem()
        forced = dict.fromkeys(type(config)(**config._asdict() | self._forced) for config in candidates)
        allowed = [config for config in forced if not self._backend.why_unusable(config, problem, self._chip)]
        new = [config for config in allowed if not self._measurements.find(self._setting(job[-1], stage, config))]
        requested = partial(self._backend.as_requested, problem=problem, chip=self._chip)
        variants = {config: self._backend.variant(problem, requested(config), self._chip) for config in new}
        with warnings.catch_warnings(), closing(self._compile_ahead(variants)) as compiled:
            warnings.filterwarnings("ignore", module="joblib")  # it objects to being stopped early
            for config in compiled:
                self._time(job, stage, config)
        return {config: timings for config in allowed if (timings := self._time(job, stage, config))}

    def _compile_ahead(self, variants: dict[Config, Variant]) -> Generator[Config, None, None]:
        """Yield each config once other processes have put its kernel into Triton's disk cache."""
        missing = [variant for variant in variants.values() if variant not in self._compiled]
        done: Iterator[None] = iter(())
        if len(missing) > 1 and isinstance(self._backend, CompiledBackend):
            tasks = (joblib.delayed(_compile)(variant, self._chip) for variant in missing)
            done = joblib.Parallel(n_jobs=min(joblib.cpu_count(), 16), return_as="generator")(tasks)
        for config, variant in variants.items():
            if variant not in self._compiled:
                next(done, None)
                self._compiled.add(variant)
            yield config
        next(done, None)  # exhausted, it leaves its workers for the next stage

    def _time(self, job: list[Workload], stage: str, config: Config) -> list[Timing] | None:
        timings = []
        for workload in job:
            setting = self._setting(workload, stage, config)
            timing = (self._measurements.find(setting) or self._measure(workload, config, setting)).timing
            if timing is None:
                return None
            timings.append(timing)
        return timings

    def _measure(self, workload: Workload, config: Config, setting: dict[str, Any]) -> Record:
        if time.monotonic() > self._deadline:
            raise _OutOfTime
        if workload not in self._trials:
            self._trials[workload] = Trial(workload, self._backend, self._device)
        today = date.today().isoformat()
        try:
            timing = self._trials[workload].measure(config)
            record = Record(setting, today, "measured" if self._measures else "interpreted", list(timing), "")
        except torch.OutOfMemoryError:
            raise  # not the candidate's fault
        except Exception as error:
            status = "wrong" if isinstance(error, WrongResult) else "failed"
            record = Record(setting, today, status, None, " ".join(str(error).split())[-500:] or type(error).__name__)
        self._measurements.add(record)
        if record.error and self._device.type != "cpu":
            # Raises if the candidate broke the device's context, which would fail all the rest unjustly.
            torch.get_device_module(self._device).synchronize(self._device)
        return record

    def _setting(self, workload: Workload, stage: str, config: Config) -> dict[str, Any]:
        source = digest_of(getattr(scenarios, Scenario(workload.mode).kernel_name))
        where = {"device": self._chip.name, **self._versions, "kernel_source": source}
        chosen = {f"config_{name}": value for name, value in config._asdict().items()}
        return {**workload.as_json(), "stage": stage, **chosen, **where}


def beats(challenger: list[Timing], holder: list[Timing]) -> bool:
    """By more than the noise: half the spread of each."""
    noise = sum(fmean((t.high - t.low) / 2 / t.median for t in timings) for timings in (challenger, holder))
    return _score(challenger) * (1 + max(noise, LEAST_GAIN)) < _score(holder)


def _score(timings: list[Timing]) -> float:
    return geometric_mean(timing.median for timing in timings)


def _fastest(timings: Timings) -> list[Config]:
    return sorted(timings, key=lambda config: _score(timings[config]))


def _compile(variant: Variant, chip: Chip) -> None:
    backend: Any = selection.load_triton(chip.backend)
    with suppress(Exception):  # it fails again where it is measured, and is recorded there
        backend.compile(variant, chip)
