"""The way to a kernel that goes round PyTorch's dispatcher."""

from collections.abc import Callable, Mapping

from ..backends import selection
from ..backends.base import Backend
from ..core.arguments import Arguments, Call, Result, Values, pack
from ..core.checks import SIZE_LIMIT, checked_problem
from ..core.problem import Problem, describe
from ..plans.cache import PlanCache, recorders, shared
from ..tuning.first_use import record_and_tune


def run_directly(tensors: Values, options: Values, extras: Mapping[str, object]) -> Result:
    """Launch on real tensors, unseen by autograd and tracers."""
    if (out := shared.run_warm(tensors, options, extras)) is not None:
        return out
    arguments = pack(tensors, options, extras)
    return bind(shared, (tensors, options, extras), arguments, checked_problem(arguments))()


def bind(plans: PlanCache, call: Call, arguments: Arguments, problem: Problem) -> Callable[[], Result]:
    """Take a cold call from its checks to its plan. The function that is returned launches it."""
    backend = selection.select(arguments.options.backend, problem.device)
    for seen in list(recorders.values()):
        seen.append((backend, problem))
    record_and_tune(problem, backend)
    return plans.bind(call, arguments, problem, backend)


def examples_of(arguments: Arguments) -> list[tuple[Backend, Problem]]:
    """The call as it is, and as an example of larger ones."""
    problem = checked_problem(arguments)
    backend = selection.select(arguments.options.backend, problem.device)
    return [(backend, problem), (backend, describe(arguments, problem.sizes, as_example=True))]


def load_kernels(examples: list[tuple[Backend, Problem]], max_tokens: int | None = None) -> bool:
    """For calls like these, at every batch size up to `max_tokens`. False if a kernel fails to load."""
    all_loaded = True
    distinct = {(backend, repr(example)): (backend, example) for backend, example in examples if example.sizes.hidden}
    for backend, example in distinct.values():
        first_of_each_class = [size for size in backend.first_sizes if size <= (max_tokens or SIZE_LIMIT)]
        for problem in (example.with_one_token(), *map(example.with_tokens, first_of_each_class)):
            record_and_tune(problem, backend)
            backend.prepare(problem)
            all_loaded &= not backend.failed_to_load(problem)
    return all_loaded
