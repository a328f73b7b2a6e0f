"""CPU tensors pass for those of a gfx942. Nothing here executes machine code."""

import ctypes
import subprocess
from contextlib import nullcontext
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.amd import driver

from moe_finalize.backends import selection, triton_internals
from moe_finalize.backends.gpu import rocm
from moe_finalize.backends.triton_backend import scenarios

from ..stand_ins import give_tensors_a_device_index

STREAM = 0x5EED
LAUNCH_FAILED = 719
_SCALARS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


def show_to_torch(patch, arch="gfx942"):
    """The back ends start with nothing loaded, compared or said."""
    chip = SimpleNamespace(name="Fake Instinct", gcnArchName=f"{arch}:sramecc+:xnack-", multi_processor_count=304)
    give_tensors_a_device_index(patch)
    patch.setattr(torch.cuda, "get_device_properties", lambda device: chip)
    patch.setattr(selection, "is_amd", lambda device: device.type == "cpu")
    patch.setattr(rocm, "BACKEND", rocm.RocmBackend())
    patch.setattr(rocm, "GUARDED", rocm.GuardedBackend(rocm.BACKEND))
    for cached in (rocm._chip, selection.warn_of_torch, selection._why_no_triton_for_rocm):
        cached.cache_clear()


def interpret(variant, programs, values):
    """With the interpreter's own sums across lanes, which are far quicker there."""
    spec = variant.spec._replace(chip=variant.spec.chip._replace(is_emulated=True))
    triton_internals.interpret(getattr(scenarios, variant.kernel_name), variant._replace(spec=spec), programs, values)


class StubHip:
    """A launch is interpreted with the parameters that Triton's C launcher gave to HIP."""

    def __init__(self, directory, patch):
        self.compiled, self.launches, self.launch_fails = [], [], False
        path, source = directory / "libamdhip64.so", Path(__file__).with_name("libamdhip64.c")
        subprocess.run(["cc", "-shared", "-fPIC", f"-I{driver.include_dirs[0]}", source, "-o", path], check=True)
        self._library = ctypes.CDLL(str(path))
        self._callbacks = {
            "on_load": CFUNCTYPE(c_size_t, c_void_p)(self._on_load),
            "on_launch": CFUNCTYPE(c_int, c_size_t, c_uint, c_uint, c_size_t, POINTER(c_void_p))(self._on_launch),
        }
        for name, callback in self._callbacks.items():
            c_void_p.in_dll(self._library, name).value = ctypes.cast(callback, c_void_p).value

        real_compile = rocm.RocmBackend.compile

        def compile(backend, variant, chip):
            self.compiled.append((variant, real_compile(backend, variant, chip)))
            return self.compiled[-1][1]

        patch.setattr(rocm.RocmBackend, "compile", compile)
        patch.setenv("TRITON_LIBHIP_PATH", str(path))
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "device", nullcontext)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
        patch.setattr(triton.runtime.driver, "_active", driver.HIPDriver())

    def unload(self):
        for _, kernel in self.compiled:
            kernel.module = None  # or it asks for the driver when it is collected

    def _on_load(self, image):
        binary = self.compiled[-1][1].asm["hsaco"]
        return len(self.compiled) if ctypes.string_at(image, len(binary)) == binary else 0

    def _on_launch(self, function, programs, threads, stream, pointers):
        if self.launch_fails:
            return LAUNCH_FAILED
        variant, _ = self.compiled[function - 1]
        types = [_SCALARS.get(field.type, ctypes.c_uint64) for field in variant.parameters if field.is_passed]
        interpret(variant, programs, [kind.from_address(pointers[i]).value for i, kind in enumerate(types)])
        self.launches.append((threads // variant.spec.config.warps, stream))
        return 0
