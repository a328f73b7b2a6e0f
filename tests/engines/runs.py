"""Runs of a whole engine, each in a process of its own, and what they leave behind."""

import gc
import json
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch

from moe_finalize.tuning import journal

from ..processes import ROOT
from . import tiny_models

SECONDS = 600  # after which a run has hung
CACHES = (
    "VLLM_CACHE_ROOT",
    "SGLANG_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "TORCHINDUCTOR_CACHE_DIR",
    "XDG_CACHE_HOME",
)


class Run(NamedTuple):
    folder: Path
    model: str

    @property
    def log(self):
        return (self.folder / "log.txt").read_text(encoding="utf-8", errors="replace")

    @property
    def our_lines(self):
        return [
            "moe-finalize " + line.partition("moe-finalize ")[2]
            for line in self.log.splitlines()
            if " moe-finalize " in f" {line}"
        ]

    @property
    def tails(self):
        """What follows the second GEMM, over every layer, step and rank."""
        return {tuple(tail) for file in self.folder.glob("tails-*.jsonl") for tail in journal.read(file)}

    @property
    def calls(self):
        return [torch.load(file) for file in sorted(self.folder.glob("call-*.pt"))]

    @property
    def returned(self):
        return json.loads((self.folder / "answers.json").read_bytes())

    @property
    def answers(self):
        return [(tokens, torch.tensor(scores)) for tokens, scores in self.returned]

    def assert_stock_answers(self, tolerance):
        for (tokens, scores), stock in zip(self.answers, tiny_models.stock_answers(self.model), strict=True):
            torch.testing.assert_close(scores, stock[1], rtol=0, atol=tolerance)
            assert tokens == stock[0]


def caches_in(folder):
    """The variables that keep the engines out of the home folder."""
    return {name: str(folder / name) for name in CACHES}


@contextmanager
def engine(program, root):
    """Gives a function that makes one run. An engine is slow to import, so one process does that and forks each run."""
    numbers, pipes = count(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | caches_in(root)
    with subprocess.Popen([sys.executable, "-m", program], cwd=ROOT, env=environment, **pipes) as server:

        def run(model, plugin="1", **settings):
            (folder := root / f"run-{next(numbers)}").mkdir()
            subject = model if ":" in model else str(_checkpoint(model, root))
            print(json.dumps([str(folder), plugin, subject, settings]), file=server.stdin, flush=True)
            status = next(line for line in server.stdout if line.startswith("status"))
            result = Run(folder, model)
            assert status.split()[1] == "0", result.log[-6000:]
            assert "refused to reach" not in result.log
            return result

        yield run


def _checkpoint(model, root):
    if not (checkpoint := root / model.replace(" ", "-")).exists():
        tiny_models.build(model).save_pretrained(checkpoint)
    return checkpoint


def serve(generate=None):
    """The other end of `engine`. `generate(checkpoint, **settings)` returns each prompt's tokens and scores.

    In the place of a model, a run may name a function, as "module:name". That is then called instead.
    """

    def answer(subject, settings):
        if Path(subject).is_absolute():
            return generate(subject, **settings)
        return pkgutil.resolve_name(subject)(**settings)

    def run(folder, plugin, subject, settings):
        os.setsid()
        os.environ.update(ENGINE_RUN=folder, MOE_FINALIZE_PLUGIN=plugin)
        with Path(folder, "log.txt").open("a") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        Path(folder, "answers.json").write_text(json.dumps(answer(subject, settings)))

    gc.freeze()  # or each run's collector would go through all that the engine has imported
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(target=run, args=json.loads(line))
        child.start()
        child.join(SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # the engine's workers too
        print("status", child.exitcode, flush=True)
    os._exit(0)  # unloading the engine would take seconds
