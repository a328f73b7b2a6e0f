"""Runs the passes of the gradients' kernel."""

import struct
from collections.abc import Mapping, Sequence
from math import prod

import torch
from torch import Tensor

from ...core.problem import Problem, dtype_name
from ...kernels.cpu import adjoint
from ...kernels.cpu.emitter import DTYPES, LANES
from ...kernels.cpu.records import PASS, SPACING, TERM
from ...kernels.operands import BIASES, GAINS, SKIPS
from ..base import Adjoint, cdiv
from . import threads
from .compiling import function_of
from .records import record_of, values_layout

_KINDS = {
    "expanded_x": adjoint.OF_ROWS,
    **dict.fromkeys(BIASES, adjoint.OF_BIAS),
    **dict.fromkeys(GAINS, adjoint.OF_GAIN),
}
_pack_pass = struct.Struct(f"={PASS.itemsize // 8}q").pack


def prepare_adjoint(problem: Problem) -> Adjoint | None:
    if problem.has("special_x") or problem.options.drops_zero_scales or not problem.has_work:
        return None
    function, sizes, layout = function_of(adjoint.differentiate), problem.sizes, values_layout(problem)
    fixed, hidden, slots = (
        record_of(problem, SKIPS).tobytes()[layout.size :],
        sizes.hidden,
        sizes.num_tokens * sizes.top_k,
    )
    table_bytes = (slots + sizes.num_tokens * len(problem.present(SKIPS))) * TERM.itemsize
    chains_bytes = 8 * max(sizes.num_rows, sizes.num_experts or 0, 1)
    sums_bytes = 4 * cdiv(hidden, LANES) * LANES + SPACING

    def run(tensors: Mapping[str, Tensor], numbers: Sequence[float], needed: Sequence[str]) -> dict[str, Tensor]:
        call = layout.pack(*map(Tensor.data_ptr, tensors.values()), *numbers, 0, False) + fixed
        pool, most_workers, like = threads.current, torch.get_num_threads(), tensors["out"]
        scratch = like.new_empty(table_bytes + chains_bytes + most_workers * sums_bytes, dtype=torch.uint8)
        table, found = scratch.data_ptr(), {}
        areas = table, table + table_bytes, table + table_bytes + chains_bytes, sums_bytes

        def run_pass(kind: int, count: int, target: Tensor | None) -> None:
            workers = min(most_workers, count, (slots + count) * hidden * 2 // pool.min_bytes) or 1
            address, dtype = (0, like.dtype) if target is None else (target.data_ptr(), target.dtype)
            matrix = DTYPES.index(dtype_name(dtype)), dtype.itemsize, hidden * dtype.itemsize, dtype.itemsize
            work = _pack_pass(kind, count, cdiv(count, workers), *areas, address, *matrix)
            pool.run(function, workers, work + call, (tensors, scratch, target))

        if "scales" in needed:
            found["scales"] = like.new_zeros((sizes.num_tokens, sizes.top_k), dtype=torch.float32)
        run_pass(adjoint.OF_SCALES, sizes.num_tokens, found.get("scales"))
        for name in needed:
            if name != "scales":
                found[name] = tensors[name].new_empty(shape := tensors[name].shape)
                run_pass(_KINDS[name], prod(shape[:-1]), found[name])
        return found

    return run
