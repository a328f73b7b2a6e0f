"""Runs our Triton kernels inside an engine, in the interpreter, and notes what the engine's process launches.

Each process appends to files in the folder that $ENGINE_RUN names.
"""

import itertools
import os
from functools import wraps
from pathlib import Path

import torch
from torch.profiler import record_function

from moe_finalize.backends import selection
from moe_finalize.backends.gpu.interpreter import InterpreterBackend
from moe_finalize.tuning import journal

OURS, SECOND_GEMM, NEXT_NORM, ALL_REDUCE = "launch ours", "launch second GEMM", "next norm", "all-reduce"
# PyTorch's operators that launch nothing.
VIEWS = {"view", "view_as", "reshape", "select", "slice", "squeeze", "unsqueeze", "as_strided", "alias", "detach"}
VIEWS |= {"empty", "empty_like", "empty_strided", "new_empty", "contiguous", "flatten", "lift_fresh"}
PRODUCTS = ("aten::linear", "aten::mm", "aten::addmm", "aten::matmul")
# For the engines' Triton GEMMs. The interpreter is fastest with few tiles.
LARGE_TILES = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}
_calls = itertools.count()


def folder():
    return Path(os.environ["ENGINE_RUN"])


def marked(label, function):
    """To the profiler, all that the function does is then one event. A label that starts with "launch" is one."""

    @wraps(function)
    def wrapper(*args, **kwargs):
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        with record_function(label(*args, **kwargs) if callable(label) else label):
            return function(*args, **kwargs)

    return wrapper


def mark_kernel(kernel, name):
    """For an engine's Triton kernel, whose interpreter calls PyTorch many times."""
    kernel.run = marked(f"launch {name}", kernel.run)


def use_our_triton_kernels():
    """Each launch is saved with its inputs and its result, to be replayed on the compiled kernels."""
    prepare = InterpreterBackend.prepare

    def prepare_watched(backend, problem):
        kernel = prepare(backend, problem)

        def enqueue(launch, tensors, out, values):
            named = {name: tensor for name, tensor in zip(problem.matrices, tensors, strict=False) if name != "out"}
            numbers = dict(zip(problem.numbers, values[len(problem.matrices) :], strict=True))
            normed = named.pop("normed", None)
            named = {name: tensor.clone() for name, tensor in named.items()}  # a skip may be an output too
            launch(tensors, out, values)
            options = problem.options._asdict() | {"drop_pad_mode": int(problem.options.drop_pad_mode)}
            call = {"tensors": named, "numbers": numbers, "options": options, "result": out, "normed": normed}
            torch.save(call, folder() / f"call-{os.getpid()}-{next(_calls)}.pt")

        return lambda *batch: marked(OURS, lambda *given: enqueue(kernel(*batch), *given))

    InterpreterBackend.prepare = prepare_watched
    selection._native = lambda device: "interpreter"


def counting(step):
    """Wraps an engine's step. For each MoE layer it notes the launches after the second GEMM."""

    @wraps(step)
    def wrapper(*args, **kwargs):
        result, launches = _profiled(step, args, kwargs)
        for tail in _tails(launches):
            journal.append(folder() / f"tails-{os.getpid()}.jsonl", tail)
        return result

    return wrapper


def counted(function, *args, **kwargs):
    """The result of a call, and all that it launches."""
    result, launches = _profiled(function, args, kwargs)
    return result, [_short(name) for name in launches]


def _profiled(function, args, kwargs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(*args, **kwargs)
    roots = [event for event in profile.events() if event.cpu_parent is None]
    return result, _launches(sorted(roots, key=lambda event: event.time_range.start))


def _short(name):
    return name.removeprefix("launch ").removeprefix("aten::")


def _launches(events):
    for event in events:
        name = event.name
        if "cpp_fused" in name:  # first, since Inductor names a kernel after its neighbours too
            yield "launch Inductor"
        elif name.startswith("launch ") or name == NEXT_NORM:
            yield name
        elif "all_reduce" in name or "allreduce" in name:
            yield ALL_REDUCE
        elif not name.startswith("aten::"):
            yield from _launches(event.cpu_children)
        elif name == "aten::to":
            yield from ["launch cast"] if event.cpu_children else []  # without a child, it returns its argument
        elif name.removeprefix("aten::") not in VIEWS:
            yield name


def _tails(launches):
    """From each second GEMM to the all-reduce. On one rank, to the next norm, or past it if that is compiled."""
    tail = None
    for name in launches:
        if name == SECOND_GEMM:
            tail = []
        elif tail is not None and name in (ALL_REDUCE, NEXT_NORM, *PRODUCTS):
            yield tail
            tail = None
        elif tail is not None:
            tail.append(_short(name))
    if tail is not None:
        yield tail
