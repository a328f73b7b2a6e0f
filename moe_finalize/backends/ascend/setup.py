"""What the `ascend` back end needs on a machine, and what to do where it is missing. It imports no Triton."""

import os
import platform
import re
import shutil
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
from torch.torch_version import TorchVersion

from ...core.version import release_of

_LAST_ON_CXX17 = "3.6.0.post4"  # of triton-ascend. The headers of torch 2.14 demand C++20
_EXTRA = "install moe-finalize with the extra [ascend]"
_ON_FOR_TRITON = ("1", "y", "on", "yes", "true")  # in either case. Any other value is off, an empty one too


class Part(NamedTuple):
    name: str
    found: str | None
    cure: str | None = None
    is_fatal: bool = True  # if it has a cure: no kernel can run without that

    def __str__(self) -> str:
        return f"{self.name} is {self.found or 'missing'}: {self.cure}"


def parts() -> list[Part]:
    triton_ascend, torch_npu = _version_of("triton-ascend"), _version_of("torch-npu")
    return [_triton_ascend(triton_ascend), _cann(), _cxx(), _torch(triton_ascend), _torch_npu(torch_npu), _queue()]


def obstacles() -> str:
    """Why no kernel can run here, with the cures. Empty if one can."""
    return "; ".join(str(part) for part in parts() if part.cure and part.is_fatal)


def _triton_ascend(version: str | None) -> Part:
    if version is None:
        return Part("triton-ascend", None, _EXTRA)
    is_old = release_of(version) < (3, 6)
    return Part("triton-ascend", version, "install 3.6, or an engine release that brings it" if is_old else None)


def _cann() -> Part:
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home or not (shutil.which("bisheng") or os.environ.get("TRITON_NPU_COMPILER_PATH")):
        found = f"at {home} without its bisheng compiler" if home else None
        return Part("CANN", found, "install the CANN toolkit and source its set_env.sh")
    records = sorted(Path(home, f"{platform.machine()}-linux").glob("ascend_*_install.info"), reverse=True)
    if not records:
        return Part("CANN", f"at {home} without its version file", "install the CANN toolkit again")
    version = re.search(r"(?i)version.*?(\d+\.\d+\S*)", records[0].read_text(encoding="utf-8", errors="replace"))
    if version and release_of(version[1]) >= (9, 2):
        return Part("CANN", version[1])
    cure = "install 9.2 or later, below which triton-ascend links unoptimised routines"
    return Part("CANN", version[1] if version else "of an unknown version", cure, is_fatal=False)


def _cxx() -> Part:
    names = [os.environ["CC"]] if "CC" in os.environ else ["clang++", "g++"]  # as triton-ascend looks for it
    found = next(filter(None, map(shutil.which, names)), None)
    return Part("the C++ compiler", found, None if found else "install g++ or clang++, and let CC be unset or name it")


def _torch(triton_ascend: str | None) -> Part:
    is_too_new = release_of(torch.__version__) >= (2, 14) and TorchVersion(triton_ascend or "0") <= _LAST_ON_CXX17
    cure = "install 2.10 to 2.13, since triton-ascend cannot build against later headers"
    return Part("torch", str(torch.__version__), cure if is_too_new else None)


def _torch_npu(version: str | None) -> Part:
    wanted = release_of(torch.__version__)
    cure = f"install torch-npu {wanted[0]}.{wanted[1]}, to match torch"
    # Not fatal: whoever has a tensor on an NPU has a torch_npu that works, whatever its record says.
    return Part("torch_npu", version, None if version and release_of(version) == wanted else cure, is_fatal=False)


def _queue() -> Part:
    """torch_npu hands its operators to the device from a queue, and a launch that goes round it can overtake them."""
    name = "triton-ascend's task queue"
    if os.environ.get("TRITON_ENABLE_TASKQUEUE", "1").lower() in _ON_FOR_TRITON:
        return Part(name, "on")
    if os.environ.get("TASK_QUEUE_ENABLE") == "0" or os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1":
        return Part(name, "off, as is torch_npu's")
    cure = "unset TRITON_ENABLE_TASKQUEUE, or a kernel may read rows that are not yet written"
    return Part(name, "off while torch_npu's is on", cure)


def _version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
