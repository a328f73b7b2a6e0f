"""An engine's adapters, and the switch that installs them."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from ..core.arguments import Call
from .patching import Function, followed_by, replace
from .report import Report
from .takeover import Takeover, left_alone

SWITCH = "MOE_FINALIZE_PLUGIN"
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")

Adapter = TypeVar("Adapter", bound=Callable[..., Call])


class Plugin:
    """A target is "module:function" or "module:Class.method"."""

    def __init__(self, report: Report, reports_after: Sequence[str] = (), leaves_alone: Sequence[str] = ()) -> None:
        """`reports_after` has the targets that end the warm-up.

        `leaves_alone` has those that call one of our functions at some batch sizes only.
        """
        self.report = report
        self.takeovers: dict[str, Takeover] = {}
        self._reports_after, self._leaves_alone = reports_after, leaves_alone
        self._is_installed = False

    def takes_over(self, target: str, **facts: Any) -> Callable[[Adapter], Adapter]:
        """Marks an adapter. The facts about the engine's function are fields of `Takeover`."""

        def add(adapter: Adapter) -> Adapter:
            self.takeovers[target] = Takeover(name_of(target), adapter, self.report, **facts)
            return adapter

        return add

    def install(self) -> bool:
        """Whether this call has installed it: it does so once, and only if the switch is on."""
        value = os.environ.get(SWITCH, "").strip().lower()
        if value not in (*_ON, *_OFF):
            self.report.gave_up("the engine", f"{SWITCH} is {value!r}, and should be 1 or 0")
        if value not in _ON or self._is_installed:
            return False
        self._is_installed = True
        for target, takeover in self.takeovers.items():
            self._replace(target, takeover.wrap)
        for target in self._leaves_alone:
            self._replace(target, left_alone)
        for target in self._reports_after:
            self._replace(target, partial(followed_by, self.report.sum_up))
        return True

    def _replace(self, target: str, make: Callable[[Function], Function]) -> None:
        replace(target, make, partial(self.report.gave_up, name_of(target), "this version of the engine has none"))


def name_of(target: str) -> str:
    """A function's name, or a method's with its class."""
    return target.partition(":")[2]
