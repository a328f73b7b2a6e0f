"""Lets vllm-ascend's platform, plugins and worker import with no NPU, and loads the plugins. Import it first.

Its folder, which also holds the vLLM that it is built on, is on the path of this process alone. Elsewhere, vLLM would
load its platform and its patches too.
"""

import os
import sys
from importlib import import_module
from unittest.mock import MagicMock, patch

from . import offline  # noqa: F401

os.environ.update(MOE_FINALIZE_PLUGIN="1", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
os.environ.update(HOME=os.environ["XDG_CACHE_HOME"])  # one of its plugins writes there
sys.path.insert(0, FOLDER := os.path.join(sys.prefix, "vllm-ascend"))

import torch
import triton.language
from transformers.utils import is_torch_npu_available, is_torchvision_available

is_torch_npu_available(), is_torchvision_available()  # transformers remembers these, and never uses the empty ones
for name in (
    "torch_npu",
    "torch_npu._C._distributed_c10d",
    "torch_npu.op_plugin.atb._atb_ops",
    "torch_npu.profiler",
    "fla_npu.ops.ascendc",
    "torchvision.transforms.v2",
    "vllm_ascend.device_allocator.camem",  # it loads a library of CANN's
):
    sys.modules[name] = MagicMock()
# What torch_npu adds to torch, and triton-ascend to Triton.
torch.npu = torch.distributed.is_hccl_available = MagicMock()
triton.language.insert_slice = triton.language.extract_slice = triton.language.get_element = MagicMock()


def load_plugins(**variables):
    """Returns the modules of vllm-ascend that they import."""
    before, loader = set(sys.modules), import_module("vllm.plugins")
    loader.plugins_loaded = False
    with patch.dict(os.environ, variables):
        loader.load_general_plugins()
    return sorted(name for name in sys.modules.keys() - before if name.startswith("vllm_ascend"))


platform = import_module("vllm.platforms").current_platform
assert platform.device_type == "npu", f"vllm-ascend should be installed in {FOLDER}"
IMPORTED = {"by ours": load_plugins(VLLM_PLUGINS="moe_finalize"), "by its own": load_plugins()}
