"""Whether an output shares memory with another tensor of its call."""

from collections.abc import Sequence

from torch import Tensor

from ..kernels.operands import SKIPS
from .errors import invalid, label


def check_overlap(
    names: Sequence[str], outputs: Sequence[int], tensors: Sequence[Tensor], addresses: list[int], spans: list[int]
) -> None:
    """`outputs` are positions, which come after the inputs'.

    `spans` are at least the tensors' extents in bytes, so most pairs need no closer look.
    """
    for written in outputs:
        start = addresses[written]
        end = start + spans[written]
        for position in range(written):
            address = addresses[position]
            if address < end and address + spans[position] > start:
                name, tensor, out = names[position], tensors[position], tensors[written]
                # Each element of a skip is read before it is written, by the program that writes it.
                if name in SKIPS and (tensor is out or _is_laid_out_as(tensor, out)):
                    continue
                if tensor.numel() and out.numel() and _shares_a_byte(tensor, out, start - address):
                    expected = f"memory of its own, or exactly that of {' or '.join(SKIPS)}"
                    raise invalid(names[written], expected, f"an overlap with {label(name)}")


def span_of(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    return _span(_dimensions(tensor), tensor.itemsize) if tensor.numel() else 0


def _is_laid_out_as(tensor: Tensor, out: Tensor) -> bool:
    steps_agree = all(size == 1 or a == b for size, a, b in zip(out.shape, tensor.stride(), out.stride(), strict=True))
    return tensor.data_ptr() == out.data_ptr() and tensor.dtype == out.dtype and steps_agree


def _shares_a_byte(tensor: Tensor, out: Tensor, first: int) -> bool:
    """`out` starts `first` bytes after the tensor."""
    dimensions, size = _dimensions(tensor), tensor.itemsize
    if out.is_contiguous():
        return _touches(dimensions, size, first, first + out.nbytes)
    pitch, width = out.stride(0) * out.itemsize, out.shape[1] * out.itemsize
    # Columns of one workspace: if each step of the tensor is a whole number of out's rows, one row speaks for all.
    within_row = [(stride, count) for stride, count in dimensions if stride % pitch]
    if width <= -first % pitch <= pitch - _span(within_row, size):
        return False
    starts = range(first, first + out.shape[0] * pitch, pitch)
    return any(_touches(dimensions, size, start, start + width) for start in starts)


def _dimensions(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, size) of each dimension that moves through memory, the largest stride first."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted(((stride * tensor.itemsize, size) for stride, size in pairs if stride > 0), reverse=True)


def _span(dimensions: list[tuple[int, int]], element_size: int) -> int:
    return sum(stride * (size - 1) for stride, size in dimensions) + element_size


def _touches(dimensions: list[tuple[int, int]], element_size: int, start: int, end: int) -> bool:
    """Whether an element lies in the bytes [start, end), counted from the tensor's first."""
    if not dimensions:
        return start < element_size and end > 0
    (stride, size), inner = dimensions[0], dimensions[1:]
    first = max(0, (start - _span(inner, element_size)) // stride + 1)
    last = min(size - 1, (end - 1) // stride)
    return any(_touches(inner, element_size, start - i * stride, end - i * stride) for i in range(first, last + 1))
