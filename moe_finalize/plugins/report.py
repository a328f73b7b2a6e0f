"""What a plugin tells its user. Each line comes once in a process."""

import logging
import re

import torch
from torch import Tensor

TAIL = "the routed scale and the shared expert"
NORM = "the next norm"


class Report:
    def __init__(self, engine: str, advice: str) -> None:
        """`advice` names the engine's flag to change if none of our functions is called."""
        self.log = logging.getLogger(f"{engine}.plugins.moe_finalize")  # under the engine's name, to reach its handlers
        self.advice = advice
        self._said: set[str] = set()
        self._running: dict[str, tuple[int, str]] = {}  # for each function, the most launches that it saves, and how
        self._left: dict[str, str] = {}  # the first reason for each function
        self._has_summed_up = False

    def running(
        self, name: str, saves: int, shared: Tensor | None = None, scale: float = 1, norm: object = None
    ) -> None:
        tail = ["the routed scale"] * (scale != 1) + ["the shared expert"] * (shared is not None)
        tail += ["the residual", NORM] * (norm is not None)
        entry = saves, f"{name} with {_listed(tail)}" if tail else name
        self._running[name] = max(entry, self._running.get(name, entry))

    def left(self, name: str, reason: object) -> None:
        self._left.setdefault(name, str(reason))
        what = name if name in (TAIL, NORM) else f"calls of {name}"
        self._say_once(logging.INFO, f"moe-finalize leaves {what} to the engine: {reason}")

    def gave_up(self, name: str, reason: str) -> None:
        self._left[name] = reason
        self._running.pop(name, None)
        self._say_once(logging.WARNING, f"moe-finalize leaves {name} alone: {reason}")

    def sum_up(self) -> None:
        """After warm-up, in the first rank."""
        if self._has_summed_up:
            return
        self._has_summed_up = True
        if torch.distributed.is_available() and torch.distributed.is_initialized() and torch.distributed.get_rank():
            return
        log = self.log.getChild("summary")
        log.setLevel(logging.INFO)  # `sglang.Engine` shows only errors by default
        if self._running:
            savings, merges = zip(*self._running.values(), strict=True)
            log.info("moe-finalize is running %s. %s", "; ".join(merges), _savings(max(savings)))
        else:
            reasons = "; ".join(f"it leaves {name}, since {reason}" for name, reason in self._left.items())
            reasons = reasons or "the model calls no merge that it can replace"
            log.warning("moe-finalize runs nothing: %s. %s", reasons, self.advice)

    def _say_once(self, level: int, message: str) -> None:
        if (key := re.sub(r"\b\d+\b", "", message)) not in self._said:  # sizes change from call to call
            self._said.add(key)
            self.log.log(level, "%s", message)


def first_feature(owner: str, features: dict[str, object]) -> str | None:
    """The reason to leave it to the engine, if it has any of these."""
    return next((f"{owner} has {feature}" for feature, is_there in features.items() if is_there), None)


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _savings(launches: int) -> str:
    if launches == 0:
        return "That is one launch for the engine's one, so a layer saves none."
    return f"A layer saves up to {launches} launch{'es' if launches > 1 else ''}."
