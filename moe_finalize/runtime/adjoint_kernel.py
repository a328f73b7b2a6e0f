"""The way to a back end's own kernel for the gradients. So far only the CPU has one."""

from operator import attrgetter

from torch import Tensor

from ..backends import selection
from ..backends.base import Adjoint
from ..core.arguments import Arguments
from ..core.checks import checked_problem, is_addressable
from ..core.torch_internals import is_watched, may_be_transformed
from ..kernels.operands import TENSORS

MAX_PREPARED = 256
_prepared: dict[object, Adjoint | None] = {}  # the checks and the preparing would take longer than a small call
_traits = attrgetter("shape", "dtype", "device")


def by_kernel(arguments: Arguments, needed: list[str], upstream: Tensor) -> dict[str, Tensor] | None:
    """The gradients of what the slots read. None if there is no kernel, or if something must see each operator."""
    tensors, numbers, options = arguments
    if not upstream.is_cpu or is_watched() or may_be_transformed():
        return None
    if not all(map(is_addressable, (upstream, *tensors.values()))):
        return None
    # In the table's order, which the stand-ins for unsaved tensors have upset.
    tensors = {name: tensors[name] for name in TENSORS if name in tensors} | {"out": upstream.contiguous()}
    key = (options, *numbers, *tensors, *map(_traits, tensors.values()), *map(Tensor.stride, tensors.values()))
    try:
        adjoint = _prepared[key]
    except KeyError:
        if len(_prepared) >= MAX_PREPARED:
            _prepared.clear()
        problem = checked_problem(Arguments(tensors, numbers, options._replace(out_dtype=None)))
        adjoint = _prepared[key] = selection.select(options.backend, problem.device).prepare_adjoint(problem)
    return adjoint(tensors, [*numbers.values()], needed) if adjoint else None
