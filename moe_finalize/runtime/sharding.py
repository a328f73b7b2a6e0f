"""A call on DTensors: choose how the ranks divide the work, have torch move the operands, and run on the local parts.

This happens above autograd, so the local call is an ordinary one, with the ordinary backward. torch's
`register_sharding` would not do: it gives every rank the same numbers, and counts a skip once by dividing it, which
rounds. This module is imported when the first DTensor arrives.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..core.arguments import Arguments, Options, Result, result_from, tensors_in
from ..core.checks import check_call, check_outputs_need_no_gradient
from ..core.errors import invalid
from ..core.problem import Scenario, Sizes
from ..core.torch_internals import is_watched
from ..kernels.operands import EPILOGUE_INPUTS, OPERANDS, OUTPUTS, ROW_LIMITS, Role, results_of
from .gradients import operands_read, without_epilogue

# How the ranks along one dimension of the mesh divide the work: by token, by column, by the terms of a sum, or not.
Split = Literal["N", "H", "sum", "none"]
Placements = tuple[Placement, ...]

_LINEAR = (Role.ROWS, Role.ADDEND, Role.OUTPUT)  # the result is linear in the first two together


class _Layout(NamedTuple):
    """Where a tensor lies during the local call, and where the local backward leaves its gradient."""

    mesh: DeviceMesh
    values: Placements
    gradient: Placements

    def of_gradient(self) -> "_Layout":
        return _Layout(self.mesh, self.gradient, self.values)


def run_sharded(arguments: Arguments, run_locally: Callable[[Arguments], Result]) -> Result:
    rows = arguments.tensors["expanded_x"]
    epilogue = [name for name in (*arguments.tensors, *arguments.numbers) if name in EPILOGUE_INPUTS]
    if epilogue and isinstance(rows, DTensor) and any(map(_is_sum, rows.placements)):
        # Only whole sums may be normalised. Merging first makes the all-reduce K times smaller than that of the rows.
        sizes, _ = check_call(arguments), _checked_mesh(arguments)
        options = arguments.options._replace(out_dtype=sizes.out_dtype)
        total = _run_divided(without_epilogue(arguments)._replace(options=options), run_locally)
        tensors = {name: tensor for name, tensor in arguments.tensors.items() if name in (*epilogue, *OUTPUTS)}
        numbers = {name: number for name, number in arguments.numbers.items() if name in epilogue}
        second = Options(Scenario.TOKEN_ORDER, backend=options.backend)
        arguments = Arguments({"expanded_x": total.unsqueeze(1), **tensors}, numbers, second)
    return _run_divided(arguments, run_locally)


def _run_divided(arguments: Arguments, run_locally: Callable[[Arguments], Result]) -> Result:
    sizes, mesh = check_call(arguments), _checked_mesh(arguments)
    if is_watched():
        _cache_graphs_by_rank()
    tensors, options = cast(dict[str, DTensor], dict(arguments.tensors)), arguments.options
    if "expanded_row_idx" in tensors and tensors["expanded_row_idx"].dim() == 1:
        tensors["expanded_row_idx"] = replicated_as(tensors["expanded_row_idx"], sizes.index_shape)
        options = options._replace(drop_pad_mode=int(sizes.scenario))
    allowed = _allowed_splits(arguments)
    splits = [_choose(tensors, sizes, allowed, mesh_dim) for mesh_dim in range(mesh.ndim)]
    layouts = {
        name: _layout(name, _letters(name, tensor.dim(), sizes), splits, mesh) for name, tensor in tensors.items()
    }
    result_layout, outputs = _layout("out", ("N", "H"), splits, mesh), {}
    for name in results_of(arguments.numbers):
        if name in tensors:
            outputs[name] = tensors[name]
            if tensors[name].placements != result_layout.values:
                del tensors[name]

    parts: dict[str, Tensor] = {name: _ToLocal.apply(tensor, layouts[name]) for name, tensor in tensors.items()}
    for name, output in outputs.items():
        if name not in parts and output.dtype != sizes.out_dtype:  # or its part would be rounded twice
            parts[name] = _ToLocal.apply(torch.zeros_like(output), result_layout)
    local = Arguments(parts, arguments.numbers, options._replace(out_dtype=sizes.out_dtype))
    if sizes.scenario is Scenario.TOKEN_ORDER and "N" in splits:
        local = _counting_rows_from(_first_token(sizes.num_tokens, splits, mesh) * sizes.top_k, local)
    shape, read, results = (sizes.num_tokens, sizes.hidden), _read_in_backward(arguments), []
    for name, part in zip(results_of(arguments.numbers), tensors_in(run_locally(local)), strict=True):
        result: DTensor = _FromLocal.apply(part, result_layout, shape, result_layout.values, read)
        if name in outputs:
            if name not in tensors:
                outputs[name].to_local().copy_(_local_part(result, outputs[name].placements))
            torch.autograd.graph.increment_version(outputs[name])
        results.append(outputs.get(name, result))
    return result_from(results)


def replicated_as(flat_index: Tensor, shape: tuple[int, int]) -> DTensor:
    """A DTensor's whole index on every rank, as a matrix. Its shards need not have been whole tokens."""
    given = cast(DTensor, flat_index)
    everywhere = (Replicate(),) * given.device_mesh.ndim
    # The local tensor is viewed, since DTensor's own `view` never returns for an empty one.
    return DTensor.from_local(_moved(given, everywhere).to_local().view(shape), given.device_mesh, everywhere)


def _checked_mesh(arguments: Arguments) -> DeviceMesh:
    tensors = arguments.tensors
    first, mesh = next((name, each.device_mesh) for name, each in tensors.items() if isinstance(each, DTensor))
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):  # nothing says whether it is the same on each rank
            raise invalid(name, f"a DTensor, as {first} is (DTensor.from_local makes one)", "a plain tensor")
        if tensor.device_mesh != mesh:
            raise invalid(name, f"the mesh of {first}, {mesh}", tensor.device_mesh)
        if name in OUTPUTS and name not in results_of(arguments.numbers):
            raise invalid(name, "None, since a call on DTensors writes only what it returns", "a tensor")
        if name in OUTPUTS and not all(type(at) in (Replicate, Shard) or _is_sum(at) for at in tensor.placements):
            raise invalid(name, 'the placements Replicate, Shard or Partial("sum")', tensor.placements)
    check_outputs_need_no_gradient(tensors)
    if mesh.get_coordinate() is None:
        raise invalid(first, "a mesh that holds this rank", mesh)
    return mesh


def _cache_graphs_by_rank() -> None:
    """A traced graph holds this rank's share, but torch's cache on disk would hand it to every rank of the host."""
    config, suffix = getattr(torch.compiler, "config", None), f" moe_finalize rank {torch.distributed.get_rank()}"
    if config and hasattr(config, "cache_key_tag") and not config.cache_key_tag.endswith(suffix):
        config.cache_key_tag += suffix


def _read_in_backward(arguments: Arguments) -> list[Tensor]:
    """The operands on whose values a needed gradient depends."""
    tensors = {name: tensor for name, tensor in arguments.tensors.items() if name not in OUTPUTS}
    read = operands_read((*tensors, *arguments.numbers), [name for name in tensors if tensors[name].requires_grad])
    return [tensor for name, tensor in tensors.items() if name in read]


def _allowed_splits(arguments: Arguments) -> tuple[Split, ...]:
    tensors = arguments.tensors
    operands = [OPERANDS[name] for name in (*tensors, *arguments.numbers) if name not in ROW_LIMITS]
    # Any other count might count tokens, and a rank counts from its own first.
    if any(operand.role is Role.ROUTING and operand.shape in ((), ("1",)) for operand in operands):
        return ()
    # A zero scale has a gradient only if its whole row is finite.
    tests_rows = arguments.options.drops_zero_scales and tensors["scales"].requires_grad and torch.is_grad_enabled()
    if tests_rows or any(operand.role in (Role.NORM, Role.EPILOGUE) for operand in operands):
        return ("N",)
    return ("N", "sum") if any(operand.needs_whole_row for operand in operands) else ("N", "H", "sum")


def _letters(name: str, ndim: int, sizes: Sizes) -> tuple[str, ...]:
    """The name of each dimension. Any token may read any row by an index, so such rows have no N."""
    if name == "expanded_x" and sizes.scenario is Scenario.TOKEN_ORDER:
        return ("N", "K", "H")
    letters = OPERANDS[name].shape
    if name == "expanded_row_idx" and sizes.scenario.column_order:
        return letters[::-1]
    if letters[-1] == "1" and ndim < len(letters):
        letters = letters[:-1]
    return (("",) * ndim + letters)[len(letters) :]  # matched from the right, as in broadcasting


def _choose(tensors: dict[str, DTensor], sizes: Sizes, allowed: Sequence[Split], mesh_dim: int) -> Split:
    """The first split that an operand already has. The rows come first, and they cost the most to move."""
    for name, tensor in tensors.items():
        placement, found = tensor.placements[mesh_dim], ""
        if type(placement) is Shard:
            found = _letters(name, tensor.dim(), sizes)[placement.dim]
        elif name == "expanded_x" and _is_sum(placement):
            found = "sum"
        if found in allowed:
            return cast(Split, found)
    return "none"


def _layout(name: str, letters: tuple[str, ...], splits: Sequence[Split], mesh: DeviceMesh) -> _Layout:
    def placed(split: Split) -> tuple[Placement, Placement]:
        if split == "none":
            return Replicate(), Replicate()
        if split in letters:
            return Shard(letters.index(split)), Shard(letters.index(split))
        if split == "sum" and OPERANDS[name].role in _LINEAR:
            return Partial(), Replicate()
        return Replicate(), Partial()  # every rank uses it for its own share of the work

    return _Layout(mesh, *zip(*map(placed, splits), strict=True))


def _is_sum(placement: Placement) -> bool:
    return type(placement) is Partial and placement.reduce_op == "sum"


def _first_token(num_tokens: int, splits: Sequence[Split], mesh: DeviceMesh) -> int:
    """Of this rank. Each dimension of the mesh in turn cuts the tokens as `torch.chunk` does."""
    first = 0
    for mesh_dim, split in enumerate(splits):
        if split == "N":
            chunk = (num_tokens + mesh.size(mesh_dim) - 1) // mesh.size(mesh_dim)
            before = min(chunk * mesh.get_local_rank(mesh_dim), num_tokens)
            first, num_tokens = first + before, min(chunk, num_tokens - before)
    return first


def _counting_rows_from(first_row: int, local: Arguments) -> Arguments:
    tensors, numbers = dict(local.tensors), dict(local.numbers)
    if "num_valid_rows" in tensors:
        tensors["num_valid_rows"] = tensors["num_valid_rows"].clamp(min=first_row) - first_row
    if "valid_row_count" in numbers:
        numbers["valid_row_count"] = cast(int, torch.sym_max(numbers["valid_row_count"] - first_row, 0))
    return local._replace(tensors=tensors, numbers=numbers)


def _local_part(tensor: DTensor, placements: Placements) -> Tensor:
    """What must become a partial sum stays whole on the first rank and is zero on the others, which is exact."""
    new_sums = [dim for dim, wanted in enumerate(placements) if _is_sum(wanted) and not _is_sum(tensor.placements[dim])]
    reachable = tuple(Replicate() if dim in new_sums else wanted for dim, wanted in enumerate(placements))
    part = _moved(tensor, reachable).to_local()
    # Zeros rather than no operand: `bias` also decides which slots are bad.
    return torch.zeros_like(part) if any(map(tensor.device_mesh.get_local_rank, new_sums)) else part


def _moved(tensor: DTensor, placements: Placements) -> DTensor:
    return tensor if tensor.placements == placements else tensor.redistribute(placements=placements)


# Each of the next two is the other's backward, so gradients of any order are right. That of `DTensor.from_local` cannot
# be differentiated where it moves data, and what it makes of a partial gradient depends on torch's version.
class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, layout: _Layout) -> Tensor:
        as_given = tuple(at if type(at) is Shard else Replicate() for at in tensor.placements)
        ctx.way_back = layout.of_gradient(), tuple(tensor.shape), as_given
        return _local_part(tensor, layout.values).detach()  # a new object, since autograd writes to it

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _FromLocal.apply(gradient, *ctx.way_back, ()), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, part: Tensor, layout: _Layout, shape: tuple[int, ...], placements: Placements, read: Sequence[Tensor]
    ) -> DTensor:
        ctx.save_for_backward(*read)  # a write to a DTensor does not show in the version of its local part
        ctx.way_back = layout.of_gradient()
        whole = torch.empty(shape, device="meta")  # the shards may be uneven, so a part does not tell
        part = part.contiguous().detach()
        tensor = DTensor.from_local(part, layout.mesh, layout.values, shape=whole.shape, stride=whole.stride())
        return _moved(tensor, placements)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None, None, None, None]:
        _ = ctx.saved_tensors  # raises if one has been overwritten
        return _ToLocal.apply(gradient, ctx.way_back), None, None, None, None
