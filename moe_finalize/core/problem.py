"""The frozen description of a checked call."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from enum import IntEnum
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.operands import OPERANDS, ROW_LIMITS, TENSORS, Role, results_of
from .arguments import Arguments, Options

VECTOR_BYTES = 16
# A model has one config, and so one compiled kernel, per class of batch sizes.
BATCH_LIMITS = (32, 256, 2048)


class Mode(IntEnum):
    """The values of `drop_pad_mode`. An index in column order is (K, N), and one in row order (N, K)."""

    DROPLESS_COLUMN = 0
    DROP_PAD_COLUMN = 1
    DROPLESS_ROW = 2
    DROP_PAD_ROW = 3


class Scenario(IntEnum):
    """What has a kernel of its own: each mode, and `moe_sum`."""

    DROPLESS_COLUMN = Mode.DROPLESS_COLUMN
    DROP_PAD_COLUMN = Mode.DROP_PAD_COLUMN
    DROPLESS_ROW = Mode.DROPLESS_ROW
    DROP_PAD_ROW = Mode.DROP_PAD_ROW
    TOKEN_ORDER = 4  # an (N, K, H) buffer and no index

    @property
    def padded(self) -> bool:
        return self in (Scenario.DROP_PAD_COLUMN, Scenario.DROP_PAD_ROW, Scenario.TOKEN_ORDER)

    @property
    def column_order(self) -> bool:
        return self in (Scenario.DROPLESS_COLUMN, Scenario.DROP_PAD_COLUMN)

    @property
    def kernel_name(self) -> str:
        return f"finalize_{self.name.lower()}"


class Sizes(NamedTuple):
    """What the checks find."""

    scenario: Scenario
    num_tokens: int
    top_k: int
    hidden: int
    num_rows: int
    num_experts: int | None  # None where no tensor tells
    dtype: torch.dtype  # of the rows
    out_dtype: torch.dtype

    @property
    def batch_class(self) -> int:
        return bisect_left(BATCH_LIMITS, self.num_tokens)

    @property
    def index_shape(self) -> tuple[int, int]:
        """Of `expanded_row_idx` as a matrix: (K, N) in column order, or (N, K) in row order."""
        return (self.top_k, self.num_tokens) if self.scenario.column_order else (self.num_tokens, self.top_k)


class Matrix(NamedTuple):
    """A tensor as a kernel sees it. The strides are in elements."""

    dtype: torch.dtype
    columns: int
    outer_stride: int
    inner_stride: int
    address_aligned: bool
    capacity: int = 1  # C of an (E, C, H) buffer
    expert_gap: int = 0  # in such a buffer, between one expert's last row and the next one's first

    @property
    def vectorizes(self) -> bool:
        """Whether each row is a whole number of aligned vectors."""
        step = gcd(self.columns, self.outer_stride, self.expert_gap) * self.dtype.itemsize
        return self.address_aligned and self.inner_stride == 1 and step % VECTOR_BYTES == 0


class Problem(NamedTuple):
    """All that decides which kernel runs, and with which parameters apart from the operands' values."""

    sizes: Sizes
    matrices: Mapping[str, Matrix]  # of the tensors that are present, in the table's order. The results always are
    numbers: tuple[str, ...]  # the names of the numbers that are present
    options: Options
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return self.sizes.dtype

    @property
    def wide(self) -> dict[str, Matrix]:
        return {name: matrix for name, matrix in self.matrices.items() if OPERANDS[name].is_wide}

    def has(self, name: str) -> bool:
        return OPERANDS[name].name in self.matrices or name in self.numbers

    def present(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(filter(self.has, names))

    @property
    def has_work(self) -> bool:
        return self.sizes.num_tokens > 0 and self.sizes.hidden > 0 and self.device.type != "meta"

    @property
    def needs_whole_row(self) -> bool:
        return needs_whole_row((*self.matrices, *self.numbers))

    @property
    def holds_whole_row(self) -> bool:
        """Whether it has a norm, which needs a row again once its sum is known. A gate's logit does not."""
        return any(OPERANDS[name].role in (Role.NORM, Role.EPILOGUE) for name in self.numbers)

    @property
    def suggests_drops(self) -> bool:
        """Whether it has an operand that is there to drop slots, as under expert parallelism. An index is none."""
        ids_have_other_use = self.options.copy or self.options.constant or "num_experts" in self.bounds
        only_drops = self.has("expert_idx") and not ids_have_other_use
        return bool(only_drops or self.options.zero or self.present(("expert_map", *ROW_LIMITS)))

    @property
    def vectorized(self) -> bool:
        return all(matrix.vectorizes for matrix in self.wide.values())

    @property
    def bounds(self) -> dict[str, int]:
        """What a kernel compares an expert id with, by the names of its parameters."""
        bounds = {}
        if any(OPERANDS[name].is_per_expert for name in self.matrices):
            bounds["num_experts"] = self.sizes.num_experts
        if "expert_map" in self.matrices:
            bounds["num_mapped"] = self.matrices["expert_map"].columns
        for kind, (start, end) in self.options.ranges.items():
            bounds[f"{kind}_start"], bounds[f"{kind}_end"] = start, end
        return {name: bound for name, bound in bounds.items() if bound is not None}

    def with_tokens(self, num_tokens: int) -> "Problem":
        """The same model and layouts at another batch size. Good for choosing a kernel, not for launching it."""
        return self._replace(sizes=self.sizes._replace(num_tokens=num_tokens))

    def with_one_token(self) -> "Problem":
        """A single row has no outer stride, and is contiguous even when transposed, so its kernel may differ."""
        if self.needs_whole_row:
            return self.with_tokens(1)
        matrices = dict(self.matrices)
        for name, matrix in self.matrices.items():
            is_row = OPERANDS[name].is_per_token
            if is_row and not (name == "expanded_row_idx" and self.sizes.scenario.column_order):
                matrices[name] = matrix._replace(outer_stride=0)
            if (is_row or (name == "expanded_x" and self.sizes.top_k == 1)) and matrix.outer_stride == 1:
                matrices[name] = matrices[name]._replace(inner_stride=1)
        return self.with_tokens(1)._replace(matrices=matrices)


def describe(arguments: Arguments, sizes: Sizes, *, as_example: bool = False) -> Problem:
    """Describe checked arguments. An example stands for larger ones, so the stride of its only row counts."""
    tensors = arguments.tensors
    # The order of a sum over H follows the alignment, so there a single token must look like any other batch.
    keeps_stride = as_example or needs_whole_row((*tensors, *arguments.numbers))
    matrices = {name: matrix_of(name, tensor, sizes, keeps_stride) for name, tensor in tensors.items()}
    for name in results_of(arguments.numbers):
        matrices.setdefault(name, Matrix(sizes.out_dtype, sizes.hidden, sizes.hidden, 1, True))
    matrices = {name: matrices[name] for name in TENSORS if name in matrices}
    return Problem(sizes, matrices, tuple(arguments.numbers), arguments.options, tensors["expanded_x"].device)


def matrix_of(name: str, tensor: Tensor, sizes: Sizes, keeps_stride: bool) -> Matrix:
    """Of `sizes` it reads only what is the same at every N. Views would be shorter, but cost 2 µs each."""
    shape: tuple[int, ...] = tensor.shape
    strides = tensor.stride()
    if name == "expanded_row_idx" and len(shape) == 1:
        columns = shape[0] // sizes.top_k if sizes.scenario.column_order else sizes.top_k
        shape, strides = (shape[0] // max(columns, 1), columns), (columns * strides[0], strides[0])
    elif OPERANDS[name].shape[-1] == "1":
        shape, strides = (tensor.numel(), 1), (strides[0] if strides else 0, 1)
    elif len(shape) == 1:
        shape, strides = (1, *shape), (0, *strides)

    # The stride of a dimension of one element is arbitrary, and must not pick the kernel.
    # The buffer's rows come and go with the routing, not with N, so its stride always counts.
    outer = strides[-2] if shape[-2] > 1 or keeps_stride or name == "expanded_x" else 0
    inner = strides[-1] if shape[-1] > 1 else 1
    is_aligned = tensor.data_ptr() % VECTOR_BYTES == 0
    if len(shape) == 3 and shape[0] > 1 and shape[1] > 0:
        return Matrix(tensor.dtype, shape[-1], outer, inner, is_aligned, shape[1], strides[0] - shape[1] * outer)
    return Matrix(tensor.dtype, shape[-1], outer, inner, is_aligned)


def needs_whole_row(operands: Iterable[str]) -> bool:
    """Whether a call with these has a sum over H."""
    return any(OPERANDS[name].needs_whole_row for name in operands)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
