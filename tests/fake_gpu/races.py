"""Which accesses nothing orders. The executor runs threads in step, so its results alone would hide every race."""

import numpy as np

from .memory import Fault

WARP = 32
_NOBODY = np.iinfo(np.int32).max


class Clock:
    """When each lane last met its block and its warp. An access precedes every meeting with a later time."""

    def __init__(self, num_lanes, threads):
        self.now = 0
        self.blocks, in_block = np.divmod(np.arange(num_lanes), threads)
        self.warps = self.blocks * threads + in_block // WARP
        self.block_barrier, self.warp_barrier, self.shuffle = np.zeros((3, num_lanes), np.int32)

    def tick(self, meeting, active):
        self.now += 1
        meeting[active] = self.now


class _Accesses:
    """For each cell, the lowest and highest lane whose access no later one is known to follow, and the last time."""

    def __init__(self, clock, cells):
        self._clock = clock
        self.low, self.high = np.zeros((2, cells), np.int32)
        self.time = np.full(cells, -1, np.int32)

    def split(self, parts):
        self.low, self.high, self.time = (each.repeat(parts) for each in (self.low, self.high, self.time))

    def unordered(self, lanes, cells):
        clock, time = self._clock, self.time[cells]
        found = time >= clock.block_barrier[lanes]
        if found.any():
            low, high, warp = self.low[cells], self.high[cells], clock.warps[lanes]
            same_warp = (clock.warps[low] == warp) & (clock.warps[high] == warp)
            found &= ((low != lanes) | (high != lanes)) & ~(same_warp & (time < clock.warp_barrier[lanes]))
        return found

    def add(self, lanes, cells, unordered):
        kept = cells[unordered]
        low, high = self.low[kept], self.high[kept]
        self.low[cells], self.high[cells], self.time[cells] = _NOBODY, 0, self._clock.now
        self.low[kept], self.high[kept] = low, high
        np.minimum.at(self.low, cells, lanes)
        np.maximum.at(self.high, cells, lanes)


class SharedRaces:
    """Shared memory that faults when two threads use a byte with no barrier between, and one of them changes it."""

    def __init__(self, memory, clock, num_blocks, size):
        self._memory, self._clock = memory, clock
        self._cell = 32  # bytes that share a record: as many as the narrowest access so far
        self._size = size + -size % self._cell
        self._reads, self._writes = (_Accesses(clock, num_blocks * self._size // self._cell) for _ in range(2))

    def load(self, lanes, addresses, size):
        """The bytes, and which of them nobody wrote, or None."""
        data = self._memory.load(self._clock.blocks[lanes], addresses, size)
        lanes, cells = self._cells(lanes, addresses, size)
        self._refuse(self._writes.unordered(lanes, cells), cells, "a read after another thread's write")
        self._reads.add(lanes, cells, self._reads.unordered(lanes, cells))
        unwritten = self._writes.time[cells] < 0
        return data, unwritten.repeat(self._cell).reshape(data.shape) if unwritten.any() else None

    def store(self, lanes, addresses, data):
        where, size = (self._clock.blocks[lanes], addresses), data.shape[1]
        before = self._memory.load(*where, size)
        self._memory.store(*where, data)
        lanes, cells = self._cells(lanes, addresses, size)
        self._refuse(self._reads.unordered(lanes, cells), cells, "a write after another thread's read")
        unordered = self._writes.unordered(lanes, cells)
        # Replicas write equal values on purpose.
        differs = (self._memory.load(*where, size) != data).ravel()
        differs |= unordered.repeat(self._cell) & (before != data).ravel()
        if differs.any():
            self._refuse(differs.reshape(-1, self._cell).any(1), cells, "two threads write different values")
        self._writes.add(lanes, cells, unordered)

    def _cells(self, lanes, addresses, size):
        if size < self._cell:
            self._reads.split(self._cell // size)
            self._writes.split(self._cell // size)
            self._cell = size
        first = (self._clock.blocks[lanes] * self._size + addresses.astype(np.uint32)) // self._cell
        count = size // self._cell
        return lanes.astype(np.int32).repeat(count), (first[:, None] + np.arange(count)).ravel()

    def _refuse(self, racing, cells, what):
        if racing.any():
            block, byte = divmod(cells[racing][0] * self._cell, self._size)
            raise Fault(f"a race in shared memory, at byte {byte} of block {block}: {what}, with no barrier between")


class InPlaceRaces:
    """Finds the reads of an output that are not ordered before every other thread's write of that element.

    A shuffle counts as a barrier of its warp, because Triton hands a loaded element to its writer in one.
    """

    def __init__(self, clock, start, length, itemsize):
        self._clock, self._start, self._length, self._itemsize = clock, start, length, itemsize
        # For each element: its lowest and highest writer, and when they last met their block and warp before writing.
        self._low, self._block_met, self._warp_met = np.full((3, length // itemsize), _NOBODY, np.int32)
        self._high = np.full(length // itemsize, -1, np.int32)
        self._reads = []

    def note_load(self, lanes, addresses, size, instruction):
        if self._inside(addresses).any():
            self._reads.append((instruction, lanes, addresses, size, self._clock.now))

    def note_store(self, lanes, addresses, size):
        inside, clock = self._inside(addresses), self._clock
        elements = self._elements(addresses[inside], size)
        lanes, elements = lanes[inside].astype(np.int32).repeat(elements.shape[1]), elements.ravel()
        np.minimum.at(self._low, elements, lanes)
        np.maximum.at(self._high, elements, lanes)
        np.minimum.at(self._block_met, elements, clock.block_barrier[lanes])
        np.minimum.at(self._warp_met, elements, np.maximum(clock.warp_barrier[lanes], clock.shuffle[lanes]))

    def racing_loads(self):
        """Their instructions, once the kernel has ended."""
        return [instruction for instruction, *read in self._reads if self.racing_bytes(*read).any()]

    def racing_bytes(self, lanes, addresses, size, time):
        inside, clock = self._inside(addresses), self._clock
        elements, lanes = self._elements(addresses[inside], size), lanes[inside, None]
        low, high = self._low[elements], self._high[elements]
        racing = (high >= 0) & ((low != lanes) | (high != lanes))
        if racing.any():
            low = np.minimum(low, high)
            for team, met in ((clock.blocks, self._block_met), (clock.warps, self._warp_met)):
                racing &= (team[low] != team[lanes]) | (team[high] != team[lanes]) | (met[elements] <= time)
        found = np.zeros((len(addresses), size), bool)
        found[inside] = racing.repeat(min(size, self._itemsize), axis=1)
        return found

    def _inside(self, addresses):
        return (addresses >= self._start) & (addresses < self._start + self._length)

    def _elements(self, addresses, size):
        first = (addresses.astype(np.int64) - self._start) // self._itemsize
        # A load from a tensor that only overlaps the output may run past its end.
        return np.minimum(first[:, None] + np.arange(max(1, size // self._itemsize)), len(self._high) - 1)
