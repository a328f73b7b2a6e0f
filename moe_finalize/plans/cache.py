"""A cache of plans. The functions and the operator share one; a `Plan` and a plugin's function each have their own."""

import threading
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor, is_grad_enabled

from ..backends.base import Backend
from ..core.arguments import VENDOR_TENSORS, Arguments, Call, Result, Values, pack
from ..core.problem import Problem
from ..kernels.operands import OPERANDS
from .cached_plan import CachedPlan
from .form import form_of

# The oldest goes first. Kernels stay loaded, so a plan that is needed again costs no compilation.
MAX_KEYS = 256
MAX_PLANS_PER_KEY = 32

_lock = threading.Lock()
recorders: dict[object, list[tuple[Backend, Problem]]] = {}  # while there are any, no call is warm
_address_of = Tensor.data_ptr

# Takes a call that needs a gradient, and the function that launches it.
Differentiate = Callable[[Arguments, Callable[[], Result]], Result]


class PlanCache:
    def __init__(self, any_size: bool = True) -> None:
        """Without `any_size`, a plan serves only the shapes for which it was made."""
        # A key holds the options, and says which operands are present. Its plans differ in their forms.
        self.plans: dict[Values, tuple[CachedPlan, ...]] = {}
        self._any_size = any_size

    def __reduce__(self) -> tuple[object, ...]:
        """A copy starts empty, since a loaded kernel must never be copied."""
        return PlanCache, (self._any_size,)

    def run_warm(
        self, tensors: Values, options: Values, extras: Mapping[str, object], differentiate: Differentiate | None = None
    ) -> Result | None:
        """None for a call that the checks have to see first, or that needs a gradient which nobody will provide."""
        try:
            candidates = self.plans[_key(tensors, options, extras)]
        except (KeyError, TypeError):  # what cannot be hashed is no option
            return None
        values = (*tensors, *extras.values()) if extras else tensors
        for plan in candidates:
            present = plan.pick_tensors(values)
            if plan.matches(*present):
                addresses = [*map(_address_of, present)]
                batch = plan.find(present, addresses)
                if batch is None or recorders:
                    return None
                if not (plan.needs_gradient and is_grad_enabled()):
                    return plan.run(batch, present, addresses, plan.pick_numbers(values))
                run = partial(plan.run, batch, present, addresses, plan.pick_numbers(values))
                return differentiate(pack(tensors, options, extras), run) if differentiate else None
        return None

    def bind(self, call: Call, arguments: Arguments, problem: Problem, backend: Backend) -> Callable[[], Result]:
        """Make sure that a checked call has its plan and its kernel. The function that is returned launches it."""
        key, tensors = _key(*call), tuple(arguments.tensors.values())
        known = self.plans.get(key, ())
        plan = next((plan for plan in known if plan.matches(*tensors)), None)
        if plan is None:
            # With H = 0, no element count would tell N.
            form = form_of(arguments.tensors, problem.sizes.scenario, self._any_size and problem.sizes.hidden > 0)
            for other in known:
                if form.differs_in_strides_alone(other.form):
                    form = form.joined_with(other.form)
            plan = CachedPlan(form, arguments.tensors, problem, backend, (*VENDOR_TENSORS, *call[2]))
            self._add(key, plan)
        return plan.bind(tensors, tuple(arguments.numbers.values()), problem)

    def _add(self, key: Values, plan: CachedPlan) -> None:
        """It takes the place of those that leave fewer strides free."""
        with _lock:
            others = [other for other in self.plans.pop(key, ()) if not plan.form.differs_in_strides_alone(other.form)]
            self.plans[key] = (plan, *others)[:MAX_PLANS_PER_KEY]
            if len(self.plans) > MAX_KEYS:
                del self.plans[next(iter(self.plans))]


shared = PlanCache()


def forget_plans() -> None:
    with _lock:
        shared.plans.clear()


def problems_of(function: Callable[[], object]) -> list[tuple[Backend, Problem]]:
    """Run it, and describe each call that it makes, through any interface."""
    token = object()
    seen = recorders[token] = []
    try:
        function()
    finally:
        del recorders[token]
    return seen


def _key(tensors: Values, options: Values, extras: Mapping[str, object]) -> Values:
    _, index, x1, x2, bias, scales, expert_idx, out = tensors
    # The types too: True == 1 == 1.0, and only one of them is a mode or a K.
    key: Values = (
        options,
        type(options[0]),
        type(options[1]),
        index is None,
        x1 is None,
        x2 is None,
        bias is None,
        scales is None,
        expert_idx is None,
        out is None,
    )
    if extras:
        for name, value in extras.items():
            key += (name,) if name in OPERANDS else (name, value)
    return key
