"""A GPU that executes nothing, for `python -m bench host_cost`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from moe_finalize.backends import selection
from moe_finalize.backends.base import Kernel
from moe_finalize.backends.gpu.cuda import CudaBackend
from moe_finalize.core.problem import Problem
from moe_finalize.plugins import takeover

from .stub_driver import Stub


class _ForCpuTensors(CudaBackend):
    def prepare(self, problem: Problem) -> Kernel:
        return super().prepare(problem._replace(device=torch.device("cuda", 0)))


@contextmanager
def no_op_driver() -> Iterator[None]:
    """An H100 on which every launch succeeds at once. Both sides ask it for the device and the stream."""
    chip = SimpleNamespace(name="none", gcnArchName="none", major=9, minor=0, multi_processor_count=132)
    chip.max_threads_per_multi_processor = 2048
    with TemporaryDirectory() as folder, ExitStack() as stack:
        Stub(Path(folder))
        cuda = {"current_device": lambda: 0, "get_device_properties": lambda _: chip, "device": lambda _: ExitStack()}
        stack.enter_context(patch.dict(os.environ, TRITON_LIBCUDA_PATH=folder))
        stack.enter_context(patch.multiple(torch.cuda, get_device_capability=lambda _: (9, 0), **cuda))  # type: ignore[call-overload]
        stack.enter_context(patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True))
        triton.runtime.driver.set_active(CudaDriver())  # for good: kernels ask it to unload them at exit
        stack.enter_context(patch.object(selection, "select", return_value=_ForCpuTensors()))
        stack.enter_context(patch.object(takeover, "load_kernels"))  # or it compiles for sizes that are not timed
        yield
