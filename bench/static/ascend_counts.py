"""Print docs/devices.md's table: counts from the Ascend compiler's plans for A2, beside the vendor's kernel's.

The vendor's follow from its source in CANN ops-transformer: the bf16 kernel of MoeFinalizeRoutingV2 for rows that fit
the unified buffer, as those of all these models do. It deals out whole tokens and keeps two rows in flight.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from moe_finalize.backends.ascend.backend import BACKEND
from moe_finalize.backends.ascend.tiling import AscendConfig, at_batch_size
from moe_finalize.backends.base import cdiv
from moe_finalize.backends.chips import CHIPS
from moe_finalize.tools.models import MODELS
from moe_finalize.tools.offline.ascend import Report, build
from moe_finalize.tuning.workload import Workload

from ..commands import parser_of

CHIP = CHIPS["Ascend910B2"]
LARGE_BATCH = 4096
ROWS = (("DeepSeek-V3", 1), ("DeepSeek-V3", LARGE_BATCH), ("Qwen3-30B-A3B", LARGE_BATCH))


class Counts(NamedTuple):
    cores: int
    transfers: int  # of rows and of the bias, on the busiest core
    transfer_bytes: int
    buffers: int
    passes: int  # of the vector unit over each column of a token


def ours(workload: Workload) -> Counts:
    problem = workload.problem()
    config = BACKEND.default_config(problem, CHIP)
    tile = at_batch_size(config, problem)
    report = _planned(replace(workload, tokens=LARGE_BATCH), tile)
    tiles, cores = BACKEND.grid(problem, config, CHIP).size(workload.tokens)
    transfers = cdiv(tiles, cores) * workload.top_k * report.transfers_per_slot
    buffers = tile.buffers if report.double_buffered else 1
    return Counts(cores, transfers, tile.block * workload.dtype.itemsize, buffers, report.vector_passes_per_tile)


def vendors(workload: Workload) -> Counts:
    tokens_per_core = cdiv(workload.tokens, CHIP.cores)
    transfers = tokens_per_core * workload.top_k * (1 + workload.bias)
    # A slot takes a cast, a multiply and an add, and its bias a cast and an add. The result takes a cast. A skip takes
    # a cast and an add of zero; without one, the first slot's add is left out.
    passes = workload.top_k * (3 + 2 * workload.bias) + 1 + (2 if workload.skips else -1)
    return Counts(
        cdiv(workload.tokens, tokens_per_core), transfers, workload.hidden * workload.dtype.itemsize, 2, passes
    )


def table() -> Iterator[str]:
    yield "| model | N | cores | transfers per core | bytes each | buffers | vector passes |"
    yield "|---" * 7 + "|"
    for name, tokens in ROWS:
        workload = Workload(tokens=tokens, **MODELS[name]._asdict())
        pairs = (f"{our} / {their}" for our, their in zip(ours(workload), vendors(workload), strict=True))
        yield f"| {name} | {tokens} | {' | '.join(pairs)} |"


@cache
def _planned(workload: Workload, tile: AscendConfig) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        return build(workload.problem(), tile, CHIP, Path(folder))


def main(argv: list[str]) -> None:
    parser_of("ascend_counts").parse_args(argv)
    print("\n".join(table()))
