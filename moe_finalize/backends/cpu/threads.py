"""The threads that run the CPU kernel: torch's own wherever that is safe, since a second pool would fight them.

Numba's are never used. One of its pools aborts when two threads call at once, and another after a fork.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int64
from pathlib import Path
from threading import Lock, Thread

import torch

# The kernel as C sees it: (the first worker, the one after the last, the call's record). ctypes releases the GIL.
# Declared argument types would double the cost of a call, so numbers are passed as `c_int64`.
Function = Callable[[c_int64, c_int64, object], None]
function_at = ctypes.CFUNCTYPE(None)  # from its address
_ZERO, _ONE = c_int64(0), c_int64(1)
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process


class TorchThreads:
    min_bytes = 2**17  # that a worker must move to be worth waking

    def __init__(self) -> None:
        folder = Path(torch.__file__).parent / "lib"
        library = next(path for path in folder.glob("*torch_cpu.*") if path.suffix in (".so", ".dylib", ".dll"))
        self._parallel_for = ctypes.CDLL(str(library)).torch_parallel_for  # in the stable C interface, from 2.10

    def run(self, function: Function, workers: int, call: object, tensors: object) -> None:
        if self._parallel_for(_ZERO, c_int64(workers), _ONE, function, call):
            raise RuntimeError("torch could not run the kernel on its threads")


class PythonThreads:
    min_bytes = 2**22

    def run(self, function: Function, workers: int, call: object, tensors: object) -> None:
        is_over, busy = False, [Lock() for _ in range(workers - 1)]

        def do(worker: int, held: object) -> None:  # after a second Ctrl-C, the tensors must outlive the worker
            with busy[worker]:
                if not is_over:
                    function(c_int64(worker), c_int64(worker + 1), call)

        started = []
        try:
            with suppress(RuntimeError):  # if no more threads can start, this one does the rest
                for worker in range(workers - 1):
                    (thread := Thread(target=do, args=(worker, tensors))).start()
                    started.append(thread)
            function(c_int64(len(started)), c_int64(workers), call)
            for thread in started:
                thread.join()
        finally:  # after Ctrl-C too, nothing is written once the call has ended
            is_over = True
            for lock in busy:
                with lock:
                    pass


def _was_forked() -> bool:
    """The fork may have come before this module was imported."""
    with suppress(OSError):
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    return False


def _choose() -> TorchThreads | PythonThreads:
    # In a forked child, GNU OpenMP waits for ever for its parent's threads.
    with suppress(StopIteration, OSError, AttributeError):
        if not _was_forked():
            return TorchThreads()
    return PythonThreads()


def _after_fork() -> None:
    global current
    current = PythonThreads()


current = _choose()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
