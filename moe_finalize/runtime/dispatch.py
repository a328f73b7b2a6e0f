"""Which way a call goes: straight to its launch, or through PyTorch's dispatcher when something has to see it."""

from collections.abc import Callable, Mapping

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from ..core import torch_internals
from ..core.arguments import Arguments, Call, Result, Values, pack
from ..core.checks import check_call, checked_problem, first_to_need_gradient, is_addressable
from ..core.errors import invalid
from ..core.torch_internals import is_watched
from ..plans.cache import PlanCache, shared
from .direct import bind
from .gradients import with_gradient
from .operator import call_operator, call_sharded


def execute(tensors: Values, options: Values, extras: Mapping[str, object]) -> Result:
    """The way of every function. The arguments are those of `pack`."""
    if not is_watched() and (out := shared.run_warm(tensors, options, extras, differentiate)) is not None:
        return out
    return execute_cold(shared, (tensors, options, extras), pack(tensors, options, extras))


def execute_cold(plans: PlanCache, call: Call, arguments: Arguments) -> Result:
    if is_dynamo_compiling() or torch_internals.is_tracing():  # the operator checks, on sizes that are true integers
        if torch_internals.may_have_tangents():  # a compiled graph would drop them before the operator could object
            raise invalid("torch.compile", "no dual level, since only reverse-mode gradients are supported", "one")
        return call_operator(arguments)
    if torch_internals.is_dynamo_active():  # it has given up on this call, but would still compile what we reach
        out: Result = torch.compiler.disable(execute_cold)(plans, call, arguments)
        return out
    tensors = arguments.tensors
    if is_watched() or torch_internals.may_be_transformed() or not all(map(is_addressable, tensors.values())):
        check_call(arguments)  # before the schema can object in its own words
        # The operator hands DTensors on in its autograd kernel, which inference mode passes over.
        return call_sharded(arguments) if torch_internals.holds_dtensor(tensors.values()) else call_operator(arguments)
    run = bind(plans, call, arguments, checked_problem(arguments))
    return differentiate(arguments, run) if first_to_need_gradient(tensors) else run()


def differentiate(arguments: Arguments, run: Callable[[], Result]) -> Result:
    """The dispatcher knows how to enter autograd for a subclass or in a mode, and makes NumPy's integers Python's."""
    tensors, _, options = arguments
    has_plain_options = isinstance(options.drop_pad_mode, int | None) and isinstance(options.k, int | None)
    is_in_a_mode = torch.is_inference_mode_enabled() or torch_internals.may_be_transformed()
    if is_in_a_mode or has_torch_function(tuple(tensors.values())) or not has_plain_options:
        return call_operator(arguments)
    return with_gradient(arguments, run)
