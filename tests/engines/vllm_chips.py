"""Lets vLLM's own oracle choose a layer's experts as it would on a GPU."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import Mock, patch

import torch
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as unquantized
from vllm.platforms import PlatformEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

from . import flashinfer_stand_ins

CHIPS = {"H100": DeviceCapability(9, 0), "B200": DeviceCapability(10, 0)}


@contextmanager
def choosing_for(chip):
    answers = {"get_device_capability": Mock(return_value=CHIPS[chip]), "supports_fp8": Mock(return_value=True)}
    with patch.multiple(CpuPlatform, _enum=PlatformEnum.CUDA, **answers):
        yield


def _take_the_experts_for_bf16(chip):
    """The model itself stays in fp32, where it can be held to transformers' answers."""
    select = unquantized.select_unquantized_moe_backend

    def select_for_chip(moe_config):
        with choosing_for(chip):
            return select(replace(moe_config, in_dtype=torch.bfloat16))

    flashinfer_stand_ins.switch_on()
    unquantized.select_unquantized_moe_backend = select_for_chip


def as_on_an_h100():
    _take_the_experts_for_bf16("H100")


def as_on_a_b200():
    _take_the_experts_for_bf16("B200")
