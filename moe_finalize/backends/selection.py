"""Which back end runs a call. Those with a kernel are imported on first use, and Triton or Numba with them."""

import logging
import re
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from ..core.errors import invalid
from ..core.version import release_of
from . import pytorch
from .ascend import setup as ascend_setup
from .base import Backend
from .chips import ROCM_CORES
from .interrupts import interrupts_put_off

if TYPE_CHECKING:
    from .triton_backend import TritonBackend

NAMES = ("auto", "cuda", "rocm", "ascend", "cpu", "interpreter", "torch")
_TRITON_MODULES = {
    "cuda": ".gpu.cuda",
    "rocm": ".gpu.rocm",
    "interpreter": ".gpu.interpreter",
    "ascend": ".ascend.backend",
}
# A2, A3 and the 950. "Ascend910B" with no digit is a first-generation chip.
_ASCEND_CHIPS = re.compile(r"Ascend(910B\d|910_9[35]|950)")


def select(name: object, device: torch.device) -> Backend:
    if not isinstance(name, str) or name not in NAMES:
        raise invalid("backend", "one of " + ", ".join(map(repr, NAMES)), repr(name))
    native = "torch" if name == "torch" else _native(device)
    if name == "auto":
        backend, reason = automatic(device)
        if reason and (native != "torch" or device.type not in ("cpu", "meta")):
            warn_of_torch("on the NPU" if native == "ascend" else f"on {device}", reason)
        return backend
    if name != native and not (device.type == "cpu" and name in ("cpu", "interpreter")):
        if name == "ascend" and not hasattr(torch, "npu"):
            cure = "install CANN, and moe-finalize with the extra [ascend] for torch_npu"
            got = f"tensors on {device} and no torch_npu"
            raise invalid("backend", f"tensors on an NPU, for 'ascend': {cure}", got)
        raise invalid("backend", f"one that runs on {device}, such as '{native}'", repr(name))
    if name != "cpu":
        return pytorch.BACKEND if name == "torch" else load_triton(name)
    if found := _why_no_numba():
        cure = "install moe-finalize with the extra [cpu]"
        raise invalid("backend", f"Numba 0.61 or later, which 'cpu' needs: {cure}", found)
    return _load_cpu()


@cache
@interrupts_put_off()
def _load_cpu() -> Backend:
    backend: Backend = import_module(".cpu.backend", __package__).BACKEND
    return backend


def automatic(device: torch.device) -> tuple[Backend, str | None]:
    """What `auto` runs there. If that is plain PyTorch, also why, in words that follow "because"."""
    native = _native(device)
    if native == "rocm":
        return _guarded_rocm(device)
    if device.type == "cpu" and native == "torch":
        found = _why_no_numba()
        reason = found and f"its CPU kernel needs Numba 0.61 or later, from the extra [cpu], and there is {found}"
        return (pytorch.BACKEND, reason) if reason else (_load_cpu(), None)
    reason = _why_no_kernel(device) if native == "torch" else _ascend_obstacles() if native == "ascend" else None
    return (pytorch.BACKEND, reason) if reason else (load_triton(native), None)


@cache  # the look at the machine takes milliseconds
def _ascend_obstacles() -> str:
    return ascend_setup.obstacles()


def _guarded_rocm(device: torch.device) -> tuple[Backend, str | None]:
    """No test can execute these kernels, so each device has to show that they work."""
    reason = _why_no_triton_for_rocm()
    if reason is None:
        guarded = import_module(".gpu.rocm", __package__).GUARDED
        # The comparison waits for the device. During capture, the back end puts it off itself.
        if is_capturing(device) or not (reason := guarded.why_unfit(device)):
            return guarded, None
    return pytorch.BACKEND, reason


@cache
def _why_no_triton_for_rocm() -> str | None:
    try:
        load_triton("rocm")
    except Exception as error:  # a Triton that another package brought may fail in any way
        return f"the 'rocm' back end does not load ({error})"
    return None


@cache  # so that it warns once
def warn_of_torch(where: str, reason: str) -> None:
    try:
        warnings.warn(f"moe-finalize runs its slower 'torch' back end {where}, because {reason}", stacklevel=1)
    except UserWarning as warning:  # the program turns warnings into errors, and its calls are right all the same
        logging.getLogger("moe_finalize").warning(warning)


@cache
def _why_no_numba() -> str | None:
    """What there is in place of one that works. A Numba that another package brought must not break `auto`."""
    if find_spec("numba") is None:
        return "none"
    try:
        with interrupts_put_off():
            numba = import_module("numba")
    except Exception as error:  # as with a NumPy that is too new for it, or a folder `coverage` on the path
        warnings.warn(f"moe-finalize runs plain PyTorch on the CPU, since Numba fails to load: {error}", stacklevel=2)
        return f"one that fails to load: {error}"
    if release_of(numba.__version__) < (0, 61):
        return str(numba.__version__)
    return "one that NUMBA_DISABLE_JIT turns off" if numba.config.DISABLE_JIT else None


def load_triton(name: str) -> "TritonBackend[Any]":
    library, extra = ("triton-ascend", "ascend") if name == "ascend" else ("Triton", "cuda")
    if find_spec("triton") is None or (name == "ascend" and find_spec("triton.backends.ascend") is None):
        cure = "the one that torch's ROCm build brings" if name == "rocm" else f"moe-finalize with the extra [{extra}]"
        if name == "ascend":
            cure += ", or without CANN triton-ascend alone, in a new environment with Python 3.11 or 3.12"
        raise invalid("backend", f"{library}, which '{name}' needs: install {cure}", "none")
    version = import_module("triton").__version__
    if release_of(version) < (3, 6):
        source = "" if name == "ascend" else " (torch 2.10 brings it)"
        raise invalid("backend", f"{library} 3.6 or later{source}, or backend='torch'", version)
    backend: TritonBackend[Any] = import_module(_TRITON_MODULES[name], __package__).BACKEND
    return backend


def local_device() -> torch.device:
    """The current accelerator, else the CPU."""
    # torch imports torch_npu by itself. It comes first, since after its `transfer_to_npu` CUDA seems to be there too.
    if hasattr(torch, "npu") and torch.npu.is_available():
        return torch.device("npu", torch.npu.current_device())
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def describe_automatic(device: torch.device) -> str:
    backend, reason = automatic(device)
    return f"'{backend.name}', because " + (reason or f"it has a kernel for {device}, and what that needs is installed")


def is_capturing(device: torch.device) -> bool:
    return device.type != "cpu" and bool(torch.get_device_module(device).is_current_stream_capturing())


def for_this_machine(device: torch.device | None = None) -> tuple["TritonBackend[Any]", torch.device]:
    """Where the Triton kernels can run here: that accelerator or the current one, else the interpreter."""
    device = device or local_device()
    name = _native(device)
    return (load_triton("interpreter"), torch.device("cpu")) if name == "torch" else (load_triton(name), device)


def _native(device: torch.device) -> str:
    if is_amd(device):
        return "rocm" if amd_arch(device) in ROCM_CORES else "torch"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):  # Triton has no older target
        return "cuda"
    if device.type == "npu" and _ASCEND_CHIPS.match(torch.npu.get_device_name(device)):  # type: ignore[attr-defined]
        return "ascend"
    return "torch"


def _why_no_kernel(device: torch.device) -> str:
    if is_amd(device):
        return f"its kernels for AMD are for {' and '.join(ROCM_CORES)}, and this is {amd_arch(device)}"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"its kernels for NVIDIA need sm_80 or later, and this is sm_{major}{minor}"
    if device.type == "npu":
        name = torch.npu.get_device_name(device)  # type: ignore[attr-defined]
        return f"its kernels for Ascend are for A2, A3 and the 950, and this is {name}"
    return f"it has no kernel for {device.type} devices"


def is_amd(device: torch.device) -> bool:
    """torch calls these "cuda" too, and gives them a capability: (9, 4) for gfx942."""
    return device.type == "cuda" and torch.version.hip is not None


def amd_arch(device: torch.device | int) -> str:
    """Without the features that follow it, as in "gfx942:sramecc+:xnack-"."""
    return str(torch.cuda.get_device_properties(device).gcnArchName).partition(":")[0]
