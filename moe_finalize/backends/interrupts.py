"""An exception from a signal's handler, as for Ctrl-C or a timeout, would break Numba for good while it loads."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


@contextmanager
def interrupts_put_off() -> Iterator[None]:
    """The program's own handlers run once the block is over."""
    is_main = threading.current_thread() is threading.main_thread()  # no handler runs in any other
    found = ((number, signal.getsignal(number)) for number in signal.valid_signals())
    handlers: dict[int, Callable[..., object]] = {
        number: handler for number, handler in found if is_main and callable(handler)
    }
    received: dict[int, FrameType | None] = {}
    for number in handlers:
        signal.signal(number, received.setdefault)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with ExitStack() as due:  # each runs, even if another raises
            for number, frame in reversed(received.items()):
                due.callback(handlers[number], number, frame)
