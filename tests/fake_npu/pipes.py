"""The order that flags and barriers put on a vector core's pipes, which otherwise run side by side."""

import numpy as np

SCALAR, VECTOR, LOAD, STORE = PIPES = ("S", "V", "MTE2", "MTE3")


class FlagFault(Exception):
    """A wait that would hang, or a flag that would release the wrong wait."""


class Pipes:
    """Vector clocks: each pipe numbers its instructions, and knows how many of each pipe's have finished."""

    def __init__(self, in_order):
        self._in_order = in_order  # the pipes that finish an instruction before they start the next
        self._issued = np.zeros(len(PIPES), np.int64)
        self._finished = {pipe: np.zeros_like(self._issued) for pipe in PIPES}
        self._flags = {}  # those that are set, each with what has finished by then

    def issue(self, pipe):
        """The place of the new instruction's pipe in PIPES, its number, and what is sure to have finished before it."""
        finished, place = self._known_to(pipe), PIPES.index(pipe)
        if pipe in self._in_order:
            finished[place] = self._issued[place]
        self._issued[place] += 1
        return place, self._issued[place], finished

    def barrier(self, pipe):
        if pipe == "ALL":
            self._finished = {each: self._issued.copy() for each in PIPES}
        else:
            place = PIPES.index(pipe)
            self._finished[pipe][place] = self._issued[place]

    def set_flag(self, source, target, event):
        if (source, target, event) in self._flags:
            raise FlagFault(f"flag {event} from {source} to {target} is set twice")
        finished, place = self._known_to(source), PIPES.index(source)
        finished[place] = self._issued[place]
        self._flags[source, target, event] = finished

    def wait_flag(self, source, target, event):
        if (source, target, event) not in self._flags:
            raise FlagFault(f"{target} hangs on flag {event} from {source}, which nothing has set")
        self._finished[target] = np.maximum(self._finished[target], self._flags.pop((source, target, event)))

    def finish(self):
        if self._flags:
            raise FlagFault(f"flags are left set for the next kernel: {list(self._flags)}")

    def _known_to(self, pipe):
        """The scalar unit issues everything, so its waits hold for all. Its own accesses still need a flag."""
        return np.maximum(self._finished[pipe], self._finished[SCALAR])
