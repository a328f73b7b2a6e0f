"""The unified buffer (UB) and the tensors, with a check of each access for its bounds and its order."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from .arithmetic import STORED_AS, from_stored, to_stored
from .pipes import PIPES

UB_BLOCK_BYTES = 32
_USERS = (*PIPES, "another core")


class Race(Exception):
    """Two accesses to one place, of which one writes, with nothing to order them."""


class StrayAccess(Exception):
    """An address outside the UB, a buffer or a tensor, or one that a pipe cannot start at."""


class Memory:
    """Bytes, and for each granule of them the number of each pipe's last read and last write."""

    def __init__(self, name, data, granule):
        self.name, self.data, self._granule = name, data, granule
        shape = (len(_USERS), -(-len(data) // granule))
        self._last = {"read": np.zeros(shape, np.int64), "write": np.zeros(shape, np.int64)}

    def record(self, kind, addresses, instruction):
        place, number, finished = instruction
        granules = addresses.ravel() // self._granule
        allowed = np.append(finished, 0)[:, None]  # nothing orders two cores
        for earlier in ("write", "read") if kind == "write" else ("write",):
            last = self._last[earlier][:, granules]
            unordered = last > allowed
            unordered[place] &= last[place] != number  # an instruction may work in place
            if unordered.any():
                other = _USERS[unordered.any(axis=1).argmax()]
                raise Race(f"a {kind} by {PIPES[place]} races with a {earlier} by {other} in {self.name}")
        self._last[kind][place, granules] = number

    def pass_to_next_core(self):
        for last in self._last.values():
            last[-1] = last.any(axis=0)
            last[:-1] = 0


class View(NamedTuple):
    """A memref. Its offset and strides count elements from `start`."""

    memory: Memory
    owner: str  # the buffer or tensor that it must stay within
    start: int  # of the owner, in bytes
    length: int  # of the owner, in elements
    element: str
    offset: int = 0
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    def offset_of(self, indices):
        return self.offset + sum(index * stride for index, stride in zip(indices, self.strides, strict=True))

    def positions(self):
        return self.offset + _positions(self.shape, self.strides)

    def read(self, positions, instruction):
        return from_stored(self._elements("read", positions, instruction)[positions], self.element)

    def write(self, positions, values, instruction):
        self._elements("write", positions, instruction)[positions] = to_stored(values, self.element)

    def check_alignment(self):
        if (address := self.start + self.offset * STORED_AS[self.element].itemsize) % UB_BLOCK_BYTES:
            raise StrayAccess(f"address {address} does not start a block of the UB")

    def _elements(self, kind, positions, instruction):
        stored, positions = STORED_AS[self.element], np.asarray(positions)
        if positions.size and not 0 <= positions.min() <= positions.max() < self.length:
            raise StrayAccess(f"a {kind} outside {self.owner}")
        self.memory.record(kind, self.start + positions * stored.itemsize, instruction)
        return np.frombuffer(self.memory.data, stored, self.length, self.start)


def new_unified_buffer(size):
    """These bytes are NaN in each float type, so a result shows any that were read before they were written."""
    return Memory("the UB", np.full(size, 0xFF, np.uint8), UB_BLOCK_BYTES)


def buffer_at(unified_buffer, address, shape, element):
    length = math.prod(shape)
    if not 0 <= address <= len(unified_buffer.data) - length * STORED_AS[element].itemsize:
        raise StrayAccess(f"the buffer at {address} lies outside the UB")
    return View(unified_buffer, f"the buffer at {address}", address, length, element, 0, shape, dense_strides(shape))


def dense_strides(shape, step=1):
    return tuple(step * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@cache
def _positions(shape, strides):
    return np.tensordot(np.array(strides, np.int64), np.indices(shape), 1)
