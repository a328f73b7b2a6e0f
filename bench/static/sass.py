"""Compare our machine code with that of SGLang's CUDA kernel. These are static counts, and need no GPU."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import triton

from moe_finalize import Workload
from moe_finalize.backends.chips import CHIPS
from moe_finalize.backends.gpu.cuda import BACKEND
from moe_finalize.tools.models import MODELS
from moe_finalize.tools.offline import sass
from moe_finalize.tools.offline.cuda import build, disassemble

from ..commands import parser_of
from ..peers import sglang_cuda
from ..peers.wheels import SGLANG
from ..report import publish

TARGET = CHIPS["sm_90"]


def count_ours(workload: Workload) -> sass.Counts:
    problem = workload.problem()
    config = BACKEND.default_config(problem, TARGET)._replace(dependent_launch=False)  # as the peer's is built
    with TemporaryDirectory() as scratch:
        return build(problem, config, TARGET, Path(scratch))


def compare(name: str, peer_listing: str) -> dict[str, object]:
    model = Workload(**MODELS[name]._asdict())
    bare = count_ours(replace(model, bias=False))  # the peer has no bias
    peer = sass.count(peer_listing, f"finalize_kernelIfLj{model.top_k}ELj8ELb0ELb{model.skips}ELb0E")
    everything = count_ours(replace(model, bias=True, skips=2, x1_gate=True, copy_experts=8))
    large = count_ours(replace(model, tokens=4096))
    mostly_dropped = round((7 * large.instructions_with_all_dropped + large.instructions) / 8)
    return {
        "model": name,
        "K": model.top_k,
        "trips: ours, SGLang": f"{bare.trips_to_memory}, {peer.trips_to_memory}",
        "stall cycles: ours, SGLang": f"{bare.stall_cycles}, {peer.stall_cycles}",
        "ratio": f"{bare.stall_cycles / peer.stall_cycles:.2f}",
        "with everything: trips, cycles": f"{everything.trips_to_memory}, {everything.stall_cycles}",
        "instructions at N = 4096: all kept, 7 of 8 dropped": f"{large.instructions}, {mostly_dropped}",
    }


def main(argv: list[str]) -> None:
    save = parser_of("sass", saves=True).parse_args(argv).save
    forms = sorted({(model.top_k, model.skips > 0, False) for model in MODELS.values()})
    listing = disassemble(sglang_cuda.build(TARGET.arch, forms, ["-cubin"]))
    title = f"Static counts for {TARGET.arch}: Triton {triton.__version__}, SGLang {SGLANG.found_version()}"
    publish.present("sass", title, [compare(name, listing) for name in MODELS], save)
