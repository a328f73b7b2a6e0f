from functools import partial

import pytest
import torch

from . import runs
from .replay import replay


def pytest_runtest_setup(item):
    # They change the engines for the whole process, so they run only when asked for. Then they fail rather than skip.
    if item.get_closest_marker("engines") and item.config.option.markexpr != "engines":
        pytest.skip("needs vLLM and SGLang: tox -e engines")


@pytest.fixture(scope="session")
def run_vllm(tmp_path_factory):
    with runs.engine("tests.engines.run_vllm", tmp_path_factory.mktemp("vllm")) as run:
        yield run


@pytest.fixture(scope="session")
def run_sglang(tmp_path_factory):
    with runs.engine("tests.engines.run_sglang", tmp_path_factory.mktemp("sglang")) as run:
        yield run


@pytest.fixture
def replay_compiled(request):
    """On the GPU if there is one, else in the executor of PTX."""
    if torch.cuda.is_available():
        return partial(replay, device="cuda")
    request.getfixturevalue("fake_gpu")
    return partial(replay, device="cpu")
