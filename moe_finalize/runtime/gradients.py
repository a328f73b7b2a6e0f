"""Gradients: in closed form, or for other operands and higher orders as autograd's derivative of the reference.

The NaN of a token with a bad slot counts as one more term, so the token's other terms keep their gradients.
"""

from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..core.arguments import Arguments, Result, pack, result_from, tensors_in
from ..core.checks import check_call, check_outputs_need_no_gradient
from ..core.problem import Scenario, Sizes
from ..core.reference import Slots, decode, gather, merge, outputs_from
from ..kernels.operands import BIASES, EPILOGUE_INPUTS, GAINS, OPERANDS, OUTPUTS, SKIPS, Role, results_of
from .adjoint_kernel import by_kernel
from .adjoints import dot_by_slot, sum_by_row
from .norm_adjoint import through_norm

# A call with any operand but the routing, the addends and these is derived from the reference.
_IN_FORMULAS = (
    *("expanded_x", "special_x", "scales", "routed_scale"),
    *("x1_gate", "gate_x", "gate_weight"),
    *("norm_eps", "norm_offset", *GAINS),
)


def with_gradient(arguments: Arguments, run: Callable[[], Result]) -> Result:
    """The result of `run`, which autograd cannot see into, as a function of the call's tensors."""
    check_outputs_need_no_gradient(arguments.tensors)
    return result_from(_Finalize.apply(arguments, run, *arguments.tensors.values()))


class _Finalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: Arguments, run: Callable[[], Result], *tensors: Tensor) -> tuple[Tensor, ...]:
        named, results = arguments.tensors, tensors_in(run())
        ctx.needed = [name for name, need in zip(named, ctx.needs_input_grad[2:], strict=True) if need]
        # What no gradient reads is not kept, so callers may free it or write over it.
        read = _operands_read_by((*named, *arguments.numbers), tuple(ctx.needed))
        saved = {name: tensor for name, tensor in (named | {"out": results[-1]}).items() if name in read}
        ctx.saved_names = list(saved)
        ctx.save_for_backward(*saved.values())
        ctx.kinds = {name: (tensor.shape, tensor.dtype) for name, tensor in named.items()}
        ctx.others = arguments._replace(tensors={})
        ctx.set_materialize_grads(len(results) == 1)  # zeros through an unused epilogue could become NaN
        return results

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, upstream = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True)), upstreams[-1]
        arguments, found = ctx.others._replace(tensors=tensors), {}
        if "out" in tensors and upstreams[0] is not None:
            found = _of_epilogue(arguments, ctx.needed, upstreams[0])
            if upstream is not None:
                found["out"] = found["out"] + upstream
            upstream = found["out"]
        if upstream is not None and (needed := [name for name in ctx.needed if name not in EPILOGUE_INPUTS]):
            for name, (shape, dtype) in ctx.kinds.items():
                if name not in tensors:
                    stand_in = torch.zeros((), dtype=dtype, device=upstream.device).expand(shape)
                    tensors[name] = stand_in.detach().requires_grad_(name in needed)
            found |= gradients(without_epilogue(arguments), needed, upstream)
        return None, None, *map(found.get, ctx.kinds)


def without_epilogue(arguments: Arguments) -> Arguments:
    """The call that gives the sum alone, as a new tensor."""
    left_out = (*EPILOGUE_INPUTS, *OUTPUTS)
    tensors = {name: tensor for name, tensor in arguments.tensors.items() if name not in left_out}
    numbers = {name: number for name, number in arguments.numbers.items() if name not in left_out}
    return Arguments(tensors, numbers, arguments.options)


def _of_epilogue(arguments: Arguments, needed: list[str], upstream: Tensor) -> dict[str, Tensor]:
    """Of the sum, as "out", and of the weight. These steps can be differentiated again, and the rounding is passed."""
    if not torch.is_grad_enabled() and (by_the_kernel := _of_epilogue_by_kernel(arguments, needed, upstream)):
        return by_the_kernel
    row, upstream, numbers = arguments.tensors["out"].float(), upstream.float(), arguments.numbers
    factor = (row.square().mean(1, keepdim=True) + numbers["output_eps"]).rsqrt()
    unit, found = row * factor, {}
    if "output_weight" in needed:
        found["output_weight"] = (upstream * unit).sum(0)
    if (weight := arguments.tensors.get("output_weight")) is not None:
        upstream = upstream * (weight.float() + numbers.get("output_offset", 0.0))
    return found | {"out": (upstream - unit * (upstream * unit).mean(1, keepdim=True)) * factor}


def _of_epilogue_by_kernel(arguments: Arguments, needed: list[str], upstream: Tensor) -> dict[str, Tensor] | None:
    """It is the norm of a merge whose one slot is the sum. That way holds no copy of the sum in fp32."""
    tensors, numbers = arguments.tensors, arguments.numbers
    norm: dict[str, object] = {"norm_weight": tensors.get("output_weight"), "norm_eps": numbers["output_eps"]}
    norm["norm_offset"] = numbers.get("output_offset", 0.0)
    options = Scenario.TOKEN_ORDER, None, None, arguments.options.backend
    merge = pack((tensors["out"].unsqueeze(1), *[None] * 7), options, norm)
    wants_weight = "output_weight" in needed
    if not (found := by_kernel(merge, ["expanded_x", "norm_weight"] if wants_weight else ["expanded_x"], upstream)):
        return None
    return {"out": found["expanded_x"].squeeze(1)} | ({"output_weight": found["norm_weight"]} if wants_weight else {})


def operands_read(present: Collection[str], needed: Collection[str]) -> set[str]:
    """Those whose values the needed gradients read. Any tensor of the same shape and dtype may stand for the others."""
    rows = [OPERANDS[name] for name in present if name not in EPILOGUE_INPUTS]
    of_slots = [row for row in rows if (row.multiplies or row.name) not in SKIPS]
    weights = [row for row in of_slots if row.role is Role.ROUTING or (row.role is Role.FACTOR and not row.multiplies)]
    is_linear = not any(row.role is Role.NORM for row in rows)
    read = [OPERANDS[name] for name in present if name in EPILOGUE_INPUTS]
    read += [OPERANDS["out"]] if read else []  # every gradient passes through the epilogue, which reads the sum
    for gradient in (row for row in rows if row.name in needed):
        term = gradient.multiplies or gradient.name
        read += [row for row in rows if term in (row.name, row.multiplies) and row is not gradient]
        if term in SKIPS:
            read += [gradient] if gradient.multiplies else []  # a gate is not linear
        elif is_linear and gradient not in weights:
            read += weights
        else:  # a weight multiplies every term of its slot, and whatever enters a norm meets all the rest
            read += of_slots
    return {row.name for row in read}


_operands_read_by = lru_cache(maxsize=256)(operands_read)  # a tenth of a forward and backward on one token


def gradients(arguments: Arguments, needed: list[str], upstream: Tensor) -> dict[str, Tensor]:
    others = [OPERANDS[name] for name in (*arguments.tensors, *arguments.numbers) if name not in _IN_FORMULAS]
    has_norm = "norm_eps" in arguments.numbers
    is_unknown = any(row.role not in (Role.ROUTING, Role.ADDEND) for row in others)
    if torch.is_grad_enabled() or is_unknown or (has_norm and arguments.options.drops_zero_scales):
        return _derived(arguments, check_call(arguments), needed, upstream)
    found = _of_skips(arguments, needed, upstream)
    if rest := [name for name in needed if name not in found]:
        by_operators = _of_normed_slots if has_norm else _of_slots
        found |= by_kernel(arguments, rest, upstream) or by_operators(arguments, check_call(arguments), rest, upstream)
    return found


def _of_skips(arguments: Arguments, needed: list[str], upstream: Tensor) -> dict[str, Tensor]:
    tensors, backend = arguments.tensors, arguments.options.backend
    found: dict[str, Tensor] = {name: upstream for name in SKIPS if name in needed}
    of_gate = {"x1_gate", "gate_x", "gate_weight"}.intersection(needed)
    if ("x1_gate" not in tensors and "gate_x" not in tensors) or not (of_gate or "x1" in needed):
        return found
    if "x1_gate" in tensors:
        logit = tensors["x1_gate"].float().reshape(upstream.shape[0], 1)
    else:
        hidden, weight = tensors["gate_x"], tensors["gate_weight"].reshape(1, upstream.shape[1])
        its_row = upstream.new_zeros((upstream.shape[0], 1), dtype=torch.int64)  # the weight's only one
        logit = dot_by_slot(hidden, weight, its_row, backend)
    factor = logit.sigmoid()
    if "x1" in needed:
        found["x1"] = (upstream * factor).to(tensors["x1"].dtype)
    if of_gate:
        of_logit = _dot_by_token(upstream, tensors["x1"], backend) * (factor * (-logit).sigmoid())
    if "x1_gate" in needed:
        found["x1_gate"] = of_logit.reshape(tensors["x1_gate"].shape)
    if "gate_x" in needed:
        found["gate_x"] = (of_logit * weight).to(hidden.dtype)
    if "gate_weight" in needed:
        of_weight = sum_by_row(hidden, its_row, of_logit, 1, weight.dtype, backend)
        found["gate_weight"] = of_weight.view(tensors["gate_weight"].shape)
    return found


def _of_normed_slots(arguments: Arguments, sizes: Sizes, needed: list[str], upstream: Tensor) -> dict[str, Tensor]:
    tensors, numbers, options = arguments
    slots, biases = decode(arguments, sizes), [tensors[name] for name in BIASES if name in tensors]
    bias = sum((other.float() for other in biases[1:]), biases[0]) if biases else None
    gain = next((tensors[name] for name in GAINS if name in tensors), None)
    groups = ("scales",), ("expanded_x",), BIASES, GAINS
    results = through_norm(
        *(upstream, tensors["expanded_x"], slots.rows.where(slots.reads_row, -1), slots.weights, slots.experts),
        *(bias, gain, numbers.get("norm_offset", 0.0), numbers["norm_eps"], options.weight_first, options.round_rows),
        [any(name in needed for name in group) for group in groups],
    )
    pairs = ((name, result) for group, result in zip(groups, results, strict=True) for name in group)
    found = {name: result.view(tensors[name].shape) for name, result in pairs if name in needed}
    if "scales" in needed and "routed_scale" in numbers:
        found["scales"] = found["scales"] * numbers["routed_scale"]
    return found


def _of_slots(arguments: Arguments, sizes: Sizes, needed: list[str], upstream: Tensor) -> dict[str, Tensor]:
    """The rows' gradient comes last, so that it is not there beside the others' temporaries."""
    tensors, slots, found = arguments.tensors, decode(arguments, sizes), {}

    def summed(name: str, rows: Tensor, wanted: Tensor, count: int) -> Tensor:
        like, backend = tensors[name], arguments.options.backend
        return sum_by_row(upstream, rows.where(wanted, -1), slots.weights, count, like.dtype, backend).view(like.shape)

    if "scales" in needed:
        dots = _dots(arguments, _with_zero_scales(arguments, sizes) or slots, upstream)
        if arguments.options.drops_zero_scales:
            dots = dots.where(slots.reads_row | slots.reads_x | dots.isfinite(), 0)
        found["scales"] = dots * arguments.numbers["routed_scale"] if "routed_scale" in arguments.numbers else dots
    if "special_x" in needed:
        weights = slots.reads_x.float() if slots.weights is None else slots.weights.where(slots.reads_x, 0)
        product = (upstream * weights.sum(1, keepdim=True)).to(tensors["special_x"].dtype)
        found["special_x"] = product.where(slots.reads_x.any(1, keepdim=True), 0)
    for name in BIASES:
        if name in needed and slots.experts is not None:
            found[name] = summed(name, slots.experts, slots.biased, tensors[name].shape[0])
    if "expanded_x" in needed:
        found["expanded_x"] = summed("expanded_x", slots.rows, slots.reads_row, sizes.num_rows)
    return found


def _dots(arguments: Arguments, slots: Slots, upstream: Tensor) -> Tensor:
    """(N, K): the dot product of `upstream` with what each slot's weight multiplies."""
    tensors, backend = arguments.tensors, arguments.options.backend
    dots = dot_by_slot(upstream, tensors["expanded_x"], slots.rows, backend).where(slots.reads_row, 0)
    if "special_x" in tensors:
        dots = torch.where(slots.reads_x, _dot_by_token(upstream, tensors["special_x"], backend), dots)
    for name in BIASES:
        if name in tensors and slots.experts is not None:
            dots = dots + dot_by_slot(upstream, tensors[name], slots.experts, backend).where(slots.biased, 0)
    return dots


def _dot_by_token(upstream: Tensor, rows: Tensor, backend: str) -> Tensor:
    return dot_by_slot(upstream, rows, torch.arange(rows.shape[0], device=rows.device).unsqueeze(1), backend)


def _with_zero_scales(arguments: Arguments, sizes: Sizes) -> Slots | None:
    """Dropping a finite row for its zero scale changes no result, so that scale still has a gradient."""
    if not arguments.options.drops_zero_scales:
        return None
    return decode(arguments._replace(options=arguments.options._replace(drops_zero_scales=False)), sizes)


def _derived(arguments: Arguments, sizes: Sizes, needed: list[str], upstream: Tensor) -> dict[str, Tensor]:
    higher_order, tensors, keeps_gradient = torch.is_grad_enabled(), arguments.tensors, None
    if every_slot := _with_zero_scales(arguments, sizes):
        with torch.no_grad():
            keeps_gradient = _dots(arguments, every_slot, upstream).isfinite() & every_slot.reads_row
    with torch.enable_grad():
        # A view each, so that a tensor that is passed twice gets each share once.
        variables = {name: _widened(tensors[name].view_as(tensors[name])) for name in needed}
        out, _ = _traceable_merge(arguments._replace(tensors=tensors | variables), sizes, keeps_gradient)
    if not out.requires_grad:  # only what is empty wanted one
        return {name: torch.zeros_like(variable) for name, variable in variables.items()}
    found = torch.autograd.grad(
        out, [*variables.values()], upstream.float(), create_graph=higher_order, materialize_grads=True
    )
    return dict(zip(variables, found, strict=True))


def in_plain_operators(arguments: Arguments) -> Result:
    """The call as steps that `torch.func` can differentiate. It cannot enter our own backward."""
    check_outputs_need_no_gradient(arguments.tensors)
    sizes, tensors, keeps_gradient = check_call(arguments), arguments.tensors, None
    if every_slot := _with_zero_scales(arguments, sizes):
        keeps_gradient = gather(tensors["expanded_x"], every_slot.rows).isfinite().all(2) & every_slot.reads_row
    variables = {name: _widened(tensor) for name, tensor in tensors.items() if tensor.is_floating_point()}
    total, is_bad = _traceable_merge(arguments._replace(tensors=tensors | variables), sizes, keeps_gradient)
    outputs = outputs_from(torch.where(is_bad, total + torch.nan, total), arguments, sizes)
    return result_from([outputs[name].to(sizes.out_dtype) for name in results_of(arguments.numbers)])


def _widened(tensor: Tensor) -> Tensor:
    """Its gradient is then summed in fp32, and on a CPU in the same order on every run."""
    return tensor.float().contiguous()


def _traceable_merge(arguments: Arguments, sizes: Sizes, keeps_gradient: Tensor | None) -> tuple[Tensor, Tensor]:
    """The fp32 sum without the NaN of a bad slot, and (N, 1): which tokens have one."""
    # An empty batch takes no short cut: a rank whose graph differed from the others' would run other collectives.
    slots = decode(arguments, sizes, keeps_gradient)
    # With a spare row the buffer is not empty, even to a compiler that does not know its length.
    rows = torch.nn.functional.pad(arguments.tensors["expanded_x"].flatten(0, -2), (0, 0, 0, 1))
    arguments = arguments._replace(tensors=arguments.tensors | {"expanded_x": rows})
    # All slots at once: a gather each would make K gradients of the whole buffer.
    total = merge(arguments, sizes, slots._replace(bad=torch.zeros_like(slots.bad)), sizes.top_k)
    return total, slots.bad.any(1, keepdim=True)
