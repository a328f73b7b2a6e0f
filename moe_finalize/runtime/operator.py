"""The operator as PyTorch knows it: torch.ops.moe_finalize.finalize, and one more for each set of outputs.

An operator is known by its leading arguments: the outputs that it writes, then the operands of an epilogue.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from string import ascii_lowercase
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling

from ..core import torch_internals
from ..core.arguments import (
    Arguments,
    Call,
    Result,
    checked_value,
    is_integer,
    is_traced_number,
    pack,
    result_from,
    tensors_in,
    without_unused,
)
from ..core.checks import check_call, is_addressable
from ..core.errors import invalid, mismatched, missing
from ..core.problem import Scenario
from ..kernels.operands import EPILOGUE_INPUTS, OPERANDS, OPTIONS, OUTPUTS, TABLE, TOTALS, results_of
from .direct import run_directly
from .gradients import in_plain_operators, with_gradient

_NAMES = tuple(
    row.name for row in TABLE if row.name not in (*OUTPUTS, *EPILOGUE_INPUTS) and getattr(row, "is_registered", True)
)
_DEFAULTS = tuple(OPTIONS[name].default if name in OPTIONS else None for name in _NAMES)
_VENDOR_COUNT = _NAMES.index("backend") + 1
_NUMBER_TYPES = {"int64": "SymInt?", "float32": "float?"}


def _declaration(name: str) -> str:
    if name in OPTIONS:
        return f"{OPTIONS[name].type} {name}={OPTIONS[name].default!r}".replace("'", '"')
    return f"{'Tensor?' if OPERANDS[name].is_tensor else _NUMBER_TYPES[OPERANDS[name].dtypes[0]]} {name}=None"


_SCHEMA = ", ".join(("Tensor expanded_x", "Tensor? expanded_row_idx", *map(_declaration, _NAMES[2:])))
_library = torch.library.Library("moe_finalize", "DEF")


def call_operator(arguments: Arguments) -> Result:
    """Through the dispatcher, where autograd, tracers and tensor subclasses can see the call."""
    tensors, options = arguments.tensors, arguments.options
    mode = options.drop_pad_mode
    if "expanded_row_idx" not in tensors and mode is not Scenario.TOKEN_ORDER:
        raise missing("expanded_row_idx")  # to the operator, it would mean moe_sum
    if not (mode is None or is_integer(mode)):
        raise mismatched("drop_pad_mode", "0, 1, 2 or 3", repr(mode))
    named: dict[str, object] = {name: getattr(options, name) for name in OPTIONS}
    named = {**named, **tensors, **arguments.numbers}
    named["drop_pad_mode"] = None if mode is None or mode is Scenario.TOKEN_ORDER else int(mode)
    named["k"] = int(options.k) if is_integer(options.k) else options.k
    if options.zero is not None and options.zero[1] is None:
        named["zero"] = options.zero[:1]  # a list of integers cannot hold None
    if is_traced_number(named.get("routed_scale")):
        named["scales"], named["routed_scale"] = _with_routed_scale(arguments), None
    results, given = results_of(arguments.numbers), [name for name in OUTPUTS if name in tensors]
    inputs = EPILOGUE_INPUTS if len(results) > 1 else ()

    def run(leading: "tuple[str, ...]") -> Any:  # quoted, or torch 2.6 cannot trace the definition
        return _operators[leading](*[named.get(name) for name in (*leading, *_NAMES)])

    if not given:
        return result_from(tensors_in(run(inputs)))
    dtype = options.out_dtype or tensors.get("out", tensors["expanded_x"]).dtype
    # The transforms of torch.func know no custom operator that writes.
    if not is_dynamo_compiling() and torch_internals.may_be_transformed() and set(given) <= set(results):
        named["out_dtype"] = dtype
        made = dict(zip(results, tensors_in(run(inputs)), strict=True))
        for name in given:
            if tensors[name].dtype != dtype:
                raise invalid(name, f"the sum's dtype, {dtype}, under a torch.func transform", tensors[name].dtype)
        return result_from([tensors[name].copy_(new) if name in given else new for name, new in made.items()])
    for name in results:
        if name not in given:
            named[name] = tensors["expanded_x"].new_empty(tensors[given[0]].shape, dtype=dtype)
    run((*(name for name in OUTPUTS if name in named), *inputs))
    return result_from([cast(Tensor, named[name]) for name in results])


def call_sharded(arguments: Arguments) -> Result:
    from .sharding import run_sharded  # it imports torch.distributed.tensor, which is slow to load

    return run_sharded(arguments, call_operator)


def _with_routed_scale(arguments: Arguments) -> Tensor:
    """The product that the kernel would form. A graph cannot hand an operator a float that it does not know."""
    tensors, options = arguments.tensors, arguments.options
    factor = torch.as_tensor(arguments.numbers["routed_scale"]).float()
    if "scales" in tensors:  # a wrong dtype stays, for the checks to find
        scales = tensors["scales"]
        return scales.float() * factor if scales.dtype in (torch.float16, torch.bfloat16, torch.float32) else scales
    index = tensors.get("expanded_row_idx")
    if index is None:
        shape = tensors["expanded_x"].shape[:2]
    elif index.dim() == 1:
        shape = index.view(-1, options.k or 1).shape
    else:
        shape = (index.t() if options.drop_pad_mode in (0, 1) else index).shape
    return factor.to(tensors["expanded_x"].device).expand(shape)


def _call_of(leading: tuple[str, ...], values: Sequence[object]) -> Call:
    """From an operator's arguments. The dispatcher leaves out trailing defaults."""
    out, extras = None, {}
    if leading:
        pairs = zip(leading, values, strict=False)
        extras = {name: checked_value(name, value) for name, value in pairs if value is not None}
        out, values = extras.pop("out", None), values[len(leading) :]
    vendors = [*values[:_VENDOR_COUNT], *_DEFAULTS[len(values) : _VENDOR_COUNT]]
    *tensors, mode, k, out_dtype, backend = vendors
    for position in range(_VENDOR_COUNT, len(values)):
        name, value = _NAMES[position], values[position]
        if value is not _DEFAULTS[position]:
            if name == "zero" and len(bounds := cast(Sequence[int], value)) == 1:
                value = bounds[0], None
            extras[name] = checked_value(name, value)
    if "num_valid_rows" in extras:
        extras.pop("valid_row_count", None)
    mode = Scenario.TOKEN_ORDER if tensors[1] is None and mode is None else mode
    return (*tensors, out), (mode, k, out_dtype, backend), without_unused(extras)


def _run(leading: tuple[str, ...], *values: object) -> Result:
    result = run_directly(*_call_of(leading, values))
    return None if "out" in leading else result


def _fake(leading: tuple[str, ...], *values: object) -> Result:
    arguments = pack(*_call_of(leading, values))
    sizes, rows = check_call(arguments), arguments.tensors["expanded_x"]
    if "out" in leading:
        return None
    shape = sizes.num_tokens, sizes.hidden
    return result_from([rows.new_empty(shape, dtype=sizes.out_dtype) for _ in results_of(leading)])


def _needs_gradient(names: Sequence[str], values: Sequence[object]) -> bool:
    """Derivatives that autograd would lose in silence are refused."""
    needs_gradient, has_tangents = False, torch_internals.may_have_tangents()
    for name, value in zip(names, values, strict=False):
        if isinstance(value, Tensor):
            if has_tangents and unpack_dual(value).tangent is not None:
                raise invalid(name, "no tangent, since only reverse-mode gradients are supported", "a dual tensor")
            needs_gradient |= value.requires_grad and torch.is_grad_enabled()
    return needs_gradient


def _below_autograd(operator: Callable[..., Any], leading: tuple[str, ...], values: Sequence[object]) -> Any:
    if torch_internals.below_autograd is None:
        return _run(leading, *values)
    with torch_internals.below_autograd():
        return operator(*values)


# Not `register_autograd`, which drops a tangent in silence where no input requires grad.
def _with_autograd(operator: Callable[..., Any], leading: tuple[str, ...], *values: object) -> Any:
    if torch_internals.holds_dtensor(values):
        result = call_sharded(pack(*_call_of(leading, values)))
        return None if "out" in leading else result
    if _needs_gradient(leading + _NAMES, values):
        arguments = pack(*_call_of(leading, values))
        if any(map(torch_internals.is_under_func_grad, arguments.tensors.values())):
            return in_plain_operators(arguments)
        return with_gradient(arguments, partial(_below_autograd, operator, leading, values))
    if "out" in leading and any(map(_may_be_misplaced, outputs := values[: leading.index("out") + 1])):
        return _through_copies(partial(_below_autograd, operator, leading), outputs, values[len(outputs) :])
    return _below_autograd(operator, leading, values)


def _may_be_misplaced(output: object) -> bool:
    """With a dynamic N, Inductor 2.13 has any operator write `buffer[1]` at the place of `buffer[0]`."""
    if not isinstance(output, Tensor):
        return False
    offset: object = output.storage_offset()  # Dynamo cannot ask for it, so that is done here
    return isinstance(offset, torch.SymInt) or (offset != 0 and not is_addressable(output))


def _through_copies(run: Callable[[Sequence[object]], None], outputs: Sequence[Any], rest: Sequence[object]) -> None:
    written = [each.new_empty(each.shape) if _may_be_misplaced(each) else each for each in outputs]
    run((*written, *rest))
    for output, new in zip(outputs, written, strict=True):
        if new is not output:
            output.copy_(new)


def _register(outputs: tuple[str, ...], inputs: tuple[str, ...]) -> Callable[..., Any]:
    """The operator that writes these outputs and has this epilogue. With no output, it returns new tensors."""
    leading, results = outputs + inputs, results_of(inputs)
    name = "_".join(("finalize", *(outputs or results[:-1])))
    written = [f"Tensor({alias}!) {output}" for alias, output in zip(ascii_lowercase, outputs, strict=False)]
    # They come before an argument that has no default, so they have none either. The one that all need is required.
    read = [_declaration(name).removesuffix("=None") for name in inputs]
    read = [text if OPERANDS[name].needs else text.replace("?", "") for name, text in zip(inputs, read, strict=True)]
    returned = "()" if outputs else "Tensor" if len(results) == 1 else f"({', '.join(['Tensor'] * len(results))})"
    # Any strides would do, but each row of an output must stay contiguous.
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
    _library.define(f"{name}({', '.join((*written, *read, _SCHEMA))}) -> {returned}", tags=tags)
    operator: Callable[..., Any] = getattr(torch.ops.moe_finalize, name).default
    _library.impl(name, partial(_run, leading), "CompositeExplicitAutograd")
    _library.impl(name, partial(_with_autograd, operator, leading), "Autograd")
    torch.library.register_fake(f"moe_finalize::{name}", partial(_fake, leading), lib=_library)
    return operator


def _register_all() -> dict[tuple[str, ...], Callable[..., Any]]:
    """One for each set of outputs, so that a new output changes no schema that exists."""
    operators = {}
    for inputs in ((), EPILOGUE_INPUTS):
        operators[inputs] = _register((), inputs)
        for count in range(len(TOTALS)):
            for others in combinations(TOTALS[:-1], count):
                outputs = tuple(name for name in OUTPUTS if name in (*others, *results_of(inputs)))
                operators[outputs + inputs] = _register(outputs, inputs)
    return operators


_operators = _register_all()
