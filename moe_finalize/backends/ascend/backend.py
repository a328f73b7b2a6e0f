"""Ascend NPUs, through torch_npu and triton-ascend. It follows triton-ascend 3.6.0.post4 and torch-npu 2.13."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from ...core.errors import invalid
from ...core.problem import BATCH_LIMITS, Problem
from .. import configs
from ..base import cdiv
from ..chips import Chip, ascend_chip
from ..specialization import Variant
from ..triton_backend import CompiledBackend, Grid
from ..triton_internals import GridLaunch
from . import setup, tiling
from .tiling import SPREAD_LIMITS, at_batch_size
from .tiling import AscendConfig as AscendConfig

# NCHW, NHWC, ND, NCDHW and NCL: the storage formats in which strides mean what they say.
PLAIN_FORMATS = frozenset((0, 1, 2, 30, 47))


class AscendBackend(CompiledBackend[AscendConfig]):
    name = "ascend"
    config_type = AscendConfig
    kernel_limits = (*SPREAD_LIMITS, *BATCH_LIMITS[1:])
    uses_alignment = False  # triton-ascend ignores it

    def chip(self, device: torch.device) -> Chip:
        if obstacles := setup.obstacles():
            raise invalid("backend", "a machine that is set up for 'ascend'", f"one where {obstacles}")
        try:
            driver = triton.runtime.driver.active
        except RuntimeError:
            # After `transfer_to_npu`, CUDA seems to be there too, and Triton will not choose between two drivers.
            driver = triton.backends.backends["ascend"].driver()
            triton.runtime.driver.set_active(driver)
        arch = driver.get_current_target().arch
        return ascend_chip(arch, driver.utils.get_device_properties(device.index)["num_vectorcore"])

    default_config = staticmethod(tiling.rule)
    why_unusable = staticmethod(tiling.why_unusable)
    candidates = staticmethod(tiling.candidates)

    def adapt(self, config: AscendConfig, top_k: int, problem: Problem, chip: Chip) -> AscendConfig:
        return tiling.fitted(config, problem, chip) if config.buffers > 0 else config

    def refinements(self, config: AscendConfig, problem: Problem, chip: Chip) -> Iterator[AscendConfig]:
        return tiling.refinements(config)

    def facts(self, problem: Problem, chip: Chip) -> dict[str, object]:
        def tile_from(tokens: int) -> AscendConfig:
            sized = problem.with_tokens(tokens)
            return at_batch_size(configs.for_call(self, sized, chip).config, sized)

        return {
            f"tile from N={next(tokens)}": f"{tile.block} columns, {tile.buffers} buffers"
            for tile, tokens in groupby(self.first_sizes, tile_from)
        }

    def variant(self, problem: Problem, config: AscendConfig, chip: Chip) -> Variant:
        variant = super().variant(problem, at_batch_size(config, problem), chip)
        # The compiler has no fp64, so the kernel reads such a number's bits.
        fields = (field._replace(type="*i64") if field.type == "*fp64" else field for field in variant.parameters)
        return variant._replace(parameters=tuple(fields))

    def grid(self, problem: Problem, config: AscendConfig, chip: Chip) -> Grid:
        tiles = 1 if problem.needs_whole_row else cdiv(problem.sizes.hidden, at_batch_size(config, problem).block)
        return Grid(1, tiles, chip.cores)

    def triton_target(self, chip: Chip) -> GPUTarget:
        return GPUTarget("npu", chip.arch, 0)

    def compiler_options(self, config: AscendConfig, chip: Chip) -> dict[str, object]:
        options: dict[str, object] = {"multibuffer": True}
        if config.buffers != 2:  # a build that lacks this option ignores it
            options["multibuffer_mode"] = {"gm": 1, "l1": 2, "l0c": 1, "ub": config.buffers}
        if os.environ.get("TRITON_COMPILE_ONLY") == "1":
            # What it would ask the device: each cube core comes with two vector cores.
            cube_cores = chip.cores // 2
            options["block_compile_context"] = (chip.arch, cube_cores, (False, cube_cores, chip.cores), None)
        return options

    def load(self, variant: Variant, problem: Problem, chip: Chip) -> GridLaunch:
        from torch_npu import get_npu_format

        launch, names = super().load(variant, problem, chip), tuple(problem.matrices)

        def checked_launch(
            programs: int, layout: tuple[int, ...], tensors: Sequence[Tensor], out: Tensor, values: list[float]
        ) -> None:
            # A private format shows in neither shape nor strides, so a plan cannot tell.
            for name, tensor in zip(names, tensors, strict=False):
                if get_npu_format(tensor) not in PLAIN_FORMATS:
                    expected = "the ND format: use torch_npu.npu_format_cast(tensor, 2)"
                    raise invalid(name, expected, get_npu_format(tensor))
            launch(programs, layout, tensors, out, values)

        return checked_launch


BACKEND = AscendBackend()
