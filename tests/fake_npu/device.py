"""An NPU as torch_npu and CANN show it, below triton-ascend's native launcher. CPU tensors stand in for its own."""

import ctypes
import struct
import sys
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.ascend import driver, launcher

from moe_finalize.backends import selection
from moe_finalize.backends.ascend import backend as ascend
from moe_finalize.plans.cache import forget_plans
from moe_finalize.tools.offline.ascend import running_compiler_by

from ..stand_ins import extent, give_tensors_a_device_index, watch_launches
from .cann import SYNC_ADDRESS, native_launcher
from .host import build_library

ND_FORMAT = 2
_kernels = []  # a function's handle is its place here
_C_TYPES = {
    launcher.POINTER: ctypes.c_void_p,
    launcher.I32: ctypes.c_int32,
    launcher.I64: ctypes.c_int64,
    launcher.F32: ctypes.c_float,
}


class Launch(NamedTuple):
    grid: tuple
    stream: int
    device: int
    packed: bytes  # the arguments, as CANN is given them


class FakeNpu(threading.local):
    arch = "Ascend910B2"
    vector_cores = 4  # few, so that small tests loop
    stream = 7
    executes = True
    _device = 0
    _tensors = ()

    def __init__(self, launches):
        self.launches = launches

    @contextmanager
    def installed(self, cann, patch):
        self._patch_torch(patch)
        patch.setenv("ASCEND_HOME_PATH", str(cann))
        patch.setenv("TRITON_NPU_COMPILER_PATH", str(cann))
        patch.setenv("TRITON_CACHE_DIR", str(cann / "cache"))  # its binaries are for the host
        create = SimpleNamespace(create_launcher=partial(self._launcher, native_launcher(cann)))
        native = SimpleNamespace(get_arch=lambda: self.arch, load_kernel_binary=self._load)
        patch.setattr(driver.NPUUtils, "_load_mod", lambda utils: native)
        patch.setattr(driver.NPUUtils, "_build_or_get_cached_so", lambda utils: __file__)
        # Not cached, or the first test's count of cores would hold for all.
        patch.setattr(driver.NPUUtils, "_get_device_core", driver.NPUUtils._get_device_core.__wrapped__)
        patch.setattr(driver, "get_runtime", lambda *arguments: (create, None))
        patch.setattr(triton.runtime.driver, "_active", driver.NPUDriver())
        patch.setattr(selection, "_native", lambda device: "ascend")
        patch.setattr(ascend.BACKEND, "_loaded", {})
        watch_launches(patch, ascend.AscendBackend, self._touching)
        forget_plans()
        try:
            with running_compiler_by(_compile_for_host):
                yield self
        finally:
            forget_plans()

    def _patch_torch(self, patch):
        def properties(index):
            return SimpleNamespace(cube_core_num=self.vector_cores // 2, vector_core_num=self.vector_cores)

        npu = SimpleNamespace(current_device=lambda: self._device, device=self._on, get_device_properties=properties)
        streams = SimpleNamespace(_npu_getCurrentRawStreamNoWait=lambda index: self.stream + 100 * index)
        torch_npu = SimpleNamespace(_C=streams, get_npu_format=lambda tensor: getattr(tensor, "format", ND_FORMAT))
        patch.setattr(torch, "npu", npu, raising=False)
        give_tensors_a_device_index(patch)
        patch.setitem(sys.modules, "torch_npu", torch_npu)
        patch.setitem(sys.modules, "torch_npu._C", streams)

    def elements_of_rows_read(self):
        """By the kernel that was loaded last, in all its launches."""
        return (ctypes.c_int64 * 3).in_dll(_kernels[-1][0], "touched")[2]

    @contextmanager
    def _touching(self, problem, tensors):
        self._tensors = list(tensors.values())
        yield

    @contextmanager
    def _on(self, index):
        previous, self._device = self._device, index
        try:
            yield
        finally:
            self._device = previous

    def _load(self, name, binary, shared, device, mix_mode):
        assert mix_mode == "aiv"  # vector cores only
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(binary)
            file.flush()
            _kernels.append((ctypes.CDLL(file.name), device))
        return "module", len(_kernels) - 1, 0, 0, 0

    def _launcher(self, runtime, spec, argument_types):
        assert (spec["workspace_size"], spec["coalesce_factor"]) == (0, 1)  # no scratch memory; the grid is ours

        native = runtime.module.create_launcher(spec, argument_types)
        kinds = [kind for kind, _ in argument_types if kind != launcher.CONSTEXPR]
        # The lock and the workspace, the kernel's own, and the grid.
        types = [ctypes.c_void_p] * 2 + [_C_TYPES[kind] for kind in kinds] + [ctypes.c_int32] * 3
        sync = SYNC_ADDRESS.to_bytes(8, sys.byteorder) if spec["flags"] & launcher.FFTS else b""

        def launch(*arguments):
            native(*arguments)
            function, programs, stream, packed = runtime.last_launch()
            library, device = _kernels[function]
            assert device == self._device
            assert packed.startswith(sync)
            values = [kind(value) for kind, value in zip(types, unpack(packed[len(sync) :], types), strict=True)]
            self.launches.append(Launch(tuple(value.value for value in values[-3:]), stream, device, packed))
            tensors = iter(self._tensors)
            lengths = [0, 0, *(extent(next(tensors)) if kind == launcher.POINTER else 0 for kind in kinds)]
            for program in range(programs if self.executes else 0):
                everything = [*values, *map(ctypes.c_int32, (program, 0, 0))]
                pointers = (ctypes.c_void_p * len(everything))(*map(ctypes.addressof, everything))
                culprit = library.run_program(pointers, (ctypes.c_int64 * len(lengths))(*lengths))
                assert not culprit, f"an address outside argument {culprit}"

        return launch


def unpack(packed, types):
    """Each value lies at the next multiple of its size."""
    return struct.unpack_from("".join(kind._type_ for kind in types), packed)


def _compile_for_host(command, environment):
    build_library(Path(command[1]).read_text(), Path(command[command.index("-o") + 1] + ".o"))
    return SimpleNamespace(stdout=b"", stderr=b"")
