"""Each CPU kernel is compiled once, for every call, and kept in Numba's cache."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

from ...kernels import operands, rules
from ...kernels.cpu import schedule
from ..interrupts import interrupts_put_off
from . import threads

Source = Callable[[int, int, int], None]
# Numba's settings that change the machine code, apart from those that name the CPU.
_CODE_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")


def _digest_of_sources() -> str:
    """The table and the rules may have been imported long ago, so what is in memory counts for them too."""
    files = [*sorted(Path(schedule.__file__).parent.glob("*.py")), Path(operands.__file__)]
    codes = [function.__code__ for function in vars(rules).values() if isinstance(function, FunctionType)]
    in_memory = repr((operands.TABLE, [(code.co_code, code.co_consts, code.co_names) for code in codes]))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files)) + in_memory.encode()).hexdigest()


_SOURCES = _digest_of_sources()  # now, while they are what was imported: an upgrade may come before the first backward


def function_of(kernel: Source) -> threads.Function:
    return threads.function_at(compiled(kernel).address)  # Numba never unloads code


@cache
@interrupts_put_off()
def compiled(kernel: Source) -> Any:
    # Numba's cache watches only the function's own file, and machines that share an index may swap their code. But it
    # names its files after the function, so all that decides the code goes into that name.
    settings = [getattr(numba.config, name, None) for name in _CODE_SETTINGS]
    target = repr((_SOURCES, numba.__version__, cpu_target.target_context.codegen().magic_tuple(), settings))
    kernel.__qualname__ = f"{kernel.__name__}_{hashlib.sha256(target.encode()).hexdigest()[:16]}"
    build = partial(numba.cfunc, "void(int64, int64, intp)", error_model="numpy", _nrt=False)
    with suppress(Exception):
        return build(cache=True)(kernel)
    with suppress(Exception):  # a file in the cache is damaged
        FunctionCache(kernel).flush()
        return build(cache=True)(kernel)
    return build()(kernel)  # no folder can be written. Any other error comes again here
