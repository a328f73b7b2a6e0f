"""How a plugin takes over one function of an engine, and when it leaves a call to the engine.

An adapter has the signature of the engine's function, with the types of samples.py, and returns our `Call` for it. It
may make views, but it must launch nothing and read no tensor's values.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Protocol

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..backends import selection
from ..core.arguments import Call, pack, tensors_in
from ..core.checks import checked_problem
from ..core.errors import MoeFinalizeError
from ..core.problem import Problem
from ..core.torch_internals import is_watched
from ..plans.cache import PlanCache
from ..runtime.direct import bind, examples_of, load_kernels, run_directly
from .comparison import engines_tail, why_different
from .merges import LeftToEngine, NextNorm, Tail, output_of, with_tail
from .patching import Function
from .report import Report
from .samples import Sample, shrunk

FIRST_MET_IN_A_GRAPH = "their form was first met during graph capture, where it cannot be compared with the engine's"


class Offer(Protocol):
    """A layer's offer to have the merge into `destination` apply the layer's tail too."""

    destination: Tensor | None
    is_taken: bool  # whether the last merge into it has done so
    norm: NextNorm | None  # the last part of the tail

    @property
    def saves(self) -> int:
        """The launches that the engine would make for the tail."""

    def tail(self) -> Tail:
        """The current stream may read the tensor once this has returned."""


class _Thread(threading.local):
    is_engines = False  # the running call was left to the engine, and so is every function that it calls
    offer: Offer | None = None


thread = _Thread()


@contextmanager
def engine_only() -> Iterator[None]:
    before, thread.is_engines = thread.is_engines, True
    try:
        yield
    finally:
        thread.is_engines = before


def left_alone(original: Function) -> Function:
    """The function, with none of ours inside it. It may call one at some batch sizes only, and so change the bits."""

    @wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        with engine_only():
            return original(*args, **kwargs)

    return function


@dataclass
class Takeover:
    """One function of an engine, and what has been found out about its calls."""

    name: str
    adapter: Callable[..., Call]
    report: Report
    returns: bool = False  # whether the engine's function returns its result
    saves: int = 0  # the launches that it makes beyond one
    switches_launch: bool = False  # whether it has a dependent launch at some batch sizes only

    def __post_init__(self) -> None:
        self._warm = PlanCache()  # of the calls whose kernels are loaded for every N
        # By kind, and None for one that is ours. It holds for every N, or a token's bits would follow the batch.
        self._why_left: dict[object, str | None] = {}
        self._disagrees = False

    def wrap(self, original: Function) -> Function:
        if (found := _bare_signature(original)) != (expected := _bare_signature(self.adapter)):
            self.report.gave_up(self.name, f"its signature is now {found}, and was {expected}")
            return left_alone(original)
        adapter, returns, run_warm, engines = self.adapter, self.returns, self._warm.run_warm, left_alone(original)

        @wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            if is_watched():
                if not is_dynamo_compiling():  # which cannot trace a logger
                    self.report.left(self.name, "a tracer or a dispatch mode is at work")
                return original(*args, **kwargs)
            if thread.is_engines or self._disagrees:
                return engines(*args, **kwargs)
            try:
                call = adapter(*args, **kwargs)
            except Exception as reason:  # it has launched nothing, so the engine may run, or object in its own words
                self.report.left(self.name, reason)
                return engines(*args, **kwargs)
            offer, tail = thread.offer, None
            try:
                if offer is not None and offer.destination is not None and output_of(call) is offer.destination:
                    offer.is_taken, tail = False, offer.tail()
                    call = with_tail(call, *tail)
                if (out := run_warm(*call)) is None:
                    out = self._run_cold(call, partial(self.compare, original, args, kwargs, tail))
                    self.report.running(self.name, self.saves + (offer.saves if tail and offer else 0), *(tail or ()))
            except (MoeFinalizeError, LeftToEngine) as reason:  # raised before anything is written
                if not self._disagrees:
                    self.report.left(self.name, reason)
                return engines(*args, **kwargs)
            if tail and offer:
                offer.is_taken, out = True, offer.destination  # with a norm, our result is a pair
            return out if returns else None

        return function

    def _run_cold(self, call: Call, compare: Callable[[Problem], str | None]) -> Any:
        """An engine warms up at a few sizes and then captures graphs at others, so a first call loads every kernel."""
        tensors, options, extras = call
        rows = tensors[0]
        if isinstance(rows, Tensor) and not has_kernel(rows):
            raise LeftToEngine(f"there is no kernel for {rows.device}")
        if is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in (*tensors, *extras.values())):
            raise LeftToEngine("it needs a gradient")
        if absent := [name for name, value in extras.items() if value is None]:  # its plan would ignore a later value
            raise LeftToEngine(f"{absent[0]} is None")
        arguments = pack(*_launched_as_in_the_engine(call))
        problem = checked_problem(arguments)
        if (kind := _kind_of(problem)) not in self._why_left:
            is_capturing = selection.is_capturing(problem.device)
            if not is_capturing and (difference := compare(problem)):
                self._disagrees = True
                self.report.gave_up(self.name, difference)
                raise LeftToEngine(difference)
            self._why_left[kind] = FIRST_MET_IN_A_GRAPH if is_capturing else None
        if reason := self._why_left[kind]:
            raise LeftToEngine(reason)

        examples = examples_of(arguments)
        if self.switches_launch:
            other_launch = {**extras, "dependent_launch": not extras["dependent_launch"]}
            examples += examples_of(pack(tensors, options, other_launch))
        if not load_kernels(examples):
            reason = self._why_left[kind] = "a kernel for their form fails to compile or load"
            raise LeftToEngine(reason)
        return bind(self._warm, call, arguments, problem)()

    def compare(
        self, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any], tail: Tail | None, problem: Problem
    ) -> str | None:
        """How the engine's function differs from ours on small inputs of this form. An engine's own prove nothing."""
        real, sample = inspect.signature(self.adapter).bind(*args, **kwargs), Sample(problem)
        try:
            for_us, for_engine = shrunk(self.adapter, real, sample), shrunk(self.adapter, real, Sample(problem))
            call = self.adapter(*for_us.args, **for_us.kwargs)
            checked_problem(pack(*call))
            engines_out = output_of(self.adapter(*for_engine.args, **for_engine.kwargs))
            with engine_only():
                returned = original(*for_engine.args, **for_engine.kwargs)
        except Exception as error:
            return f"a call on seeded inputs raises {error!r}"
        theirs: Any = returned if self.returns else engines_out
        kind = tuple if "output_eps" in call[2] else Tensor
        if (returned is not None) != self.returns or not isinstance(theirs, kind):
            return f"the engine's function returns a {type(returned).__name__}"

        dtype = (merged := tensors_in(theirs)[-1]).dtype
        if tail:
            tail = sample.tail(*tail)
            call, theirs = with_tail(call, *tail), engines_tail(merged, *tail)
        ours = run_directly(*_launched_as_in_the_engine(call))
        if (our_dtype := tensors_in(ours)[-1].dtype) != dtype:
            return f"the engine's result is {dtype}, and ours {our_dtype}"
        return why_different(ours, theirs, dtype, problem.dtype)


def _launched_as_in_the_engine(call: Call) -> Call:
    """Plainly, unless the adapter says otherwise. The next kernel may count on that, so our rule has no say."""
    tensors, options, extras = call
    return call if "dependent_launch" in extras else (tensors, options, {**extras, "dependent_launch": False})


def has_kernel(rows: Tensor) -> bool:
    """On an accelerator, the engine's kernel is faster than plain PyTorch."""
    return rows.is_cpu or selection.select("auto", rows.device).has_kernel


def _kind_of(problem: Problem) -> object:
    """What a comparison stands for: every batch size, layout and kind of launch."""
    dtypes = tuple((name, matrix.dtype) for name, matrix in problem.matrices.items())
    options = problem.options._replace(dependent_launch=None, routing_ready=False)
    return problem.sizes.hidden, problem.sizes.top_k, dtypes, problem.numbers, options, problem.device


def _bare_signature(function: Callable[..., object]) -> str:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return "unknown"
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))
