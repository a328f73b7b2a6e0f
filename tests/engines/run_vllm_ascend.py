"""Calls vllm-ascend's combines and ends its worker's warm-up. runs.py starts this program and names a function."""

from .vllm_ascend_stand_ins import IMPORTED

# isort: split
from functools import partial
from importlib import import_module
from unittest.mock import MagicMock, patch

import torch
import vllm
from vllm.config.logging import LoggingConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import configure_logging
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_ascend import ascend_config
from vllm_ascend.device import device_op
from vllm_ascend.ops.fused_moe import token_dispatcher
from vllm_ascend.worker.worker import NPUWorker

from moe_finalize.plugins.takeover import engine_only

from . import npu_stand_ins, runs, watching
from .npu_stand_ins import H, N, Rank

watching.use_our_triton_kernels()


def imported():
    return IMPORTED


def version_and_operator():
    import_module("vllm.model_executor.layers.fused_moe.runner.moe_runner")
    return vllm.__version__, hasattr(torch.ops.vllm, "moe_finalize_layer")


def set_up(chip, **compilation):
    configure_logging(LoggingConfig())  # as a worker's process does
    npu_stand_ins.install(chip)
    if chip == "950":  # the wheel is built for A2, whose adaptor is A3's too
        token_dispatcher.DeviceOperator = device_op.A5DeviceAdaptor
    settings = ascend_config.AscendCompilationConfig(**compilation)
    ascend_config._ASCEND_CONFIG = MagicMock(ascend_compilation_config=settings, enable_cpu_binding=False)


def all_gather(chip, shape):
    rank = Rank(skips_zeros=chip != "950")
    metadata = token_dispatcher.MoEAllGatherCombineMetadata(rank.weights, rank.index, torch.Size(shape))
    return rank, partial(token_dispatcher.TokenDispatcherWithAllGather().token_combine, rank.rows, metadata)


def all_to_all(chip, shape):
    """The rows have come back from every rank, so none is remote."""
    rank, kind = Rank(has_remote=False), token_dispatcher.TokenDispatcherWithAll2AllV
    shapes = torch.Size(shape), torch.Size((N, H))
    metadata = token_dispatcher.MoEAllToAllCombineMetadata(None, None, rank.weights, rank.index, None, *shapes)
    return rank, partial(kind.__new__(kind)._combine_postprocess, rank.rows, metadata)  # its __init__ needs HCCL


def end_the_warm_up():
    """The worker's own method, with no model to run."""
    worker = MagicMock()
    worker.vllm_config.kernel_config.enable_jit_warmup, worker.model_config.seed = False, 0
    with patch("vllm_ascend.model_executor.warmup.kernel_warmup.kernel_warmup"):
        NPUWorker.compile_or_warm_up_model(worker)


def combine(dispatcher, chip="A2", shape=(N, H), **compilation):
    """Returns the launches of the engine's own function, and those with the plugin once it is warm."""
    set_up(chip, **compilation)
    rank, call = {"all-gather": all_gather, "all-to-all": all_to_all}[dispatcher](chip, shape)
    with engine_only():
        stock, stock_launches = watching.counted(call)
    rank.check(stock.view(N, H), rank.weights.bfloat16())
    call()  # the first, at which the plugin compares
    end_the_warm_up()
    result, launches = watching.counted(call)
    assert result.shape == stock.shape
    rank.check(result.view(N, H), rank.weights if launches == ["ours"] else rank.weights.bfloat16())
    return stock_launches, launches


def expert_parallel_after(flags):
    """Ends a warm-up in which no merge was called."""
    set_up("A2")
    end_the_warm_up()
    type(current_platform).device_type = "cpu"  # only the real torch_npu teaches torch the name "npu"
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    return parser.parse_args(flags).enable_expert_parallel


if __name__ == "__main__":
    runs.serve()
