from importlib.metadata import distributions
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from moe_finalize.backends.configs import forget_tables
from moe_finalize.backends.selection import local_device
from moe_finalize.plans.cache import forget_plans

from .runners import Runner
from .sampling import sampled

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests run in parallel themselves

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_npu = pytest.mark.skipif(local_device().type != "npu", reason="needs an Ascend NPU")
needs_numba = pytest.mark.skipif(not find_spec("numba"), reason="needs Numba")
toolchain = pytest.mark.toolchain
ascend = pytest.mark.ascend


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, default=1, metavar="N", help="run one case in N of each slow test")


def pytest_collection_modifyitems(config, items):
    items[:] = sampled(items, config.getoption("sample"))


def pytest_runtest_setup(item):
    # Under `-m ascend`, as in the environment made for them, these fail rather than skip.
    marked, asked_for = item.get_closest_marker("ascend"), item.config.option.markexpr == "ascend"
    if marked and not asked_for and not any(distributions(name="triton-ascend")):
        pytest.skip("needs triton-ascend: tox -e ascend")


@pytest.fixture(
    params=[
        pytest.param(Runner("torch"), id="torch"),
        pytest.param(Runner("cpu"), id="cpu", marks=needs_numba),
        pytest.param(Runner("interpreter"), id="interpreter", marks=toolchain),
        pytest.param(Runner("cuda", compiles=True, fixture="fake_gpu"), id="ptx", marks=toolchain),
        pytest.param(Runner("cuda", "cuda", compiles=True), id="gpu", marks=[toolchain, needs_gpu]),
        pytest.param(Runner("torch", "cuda"), id="torch-on-gpu", marks=needs_gpu),
        pytest.param(Runner("ascend", compiles=True, fixture="fake_npu"), id="ascend-on-host", marks=ascend),
        pytest.param(Runner("ascend", "npu", compiles=True), id="npu", marks=[pytest.mark.npu, needs_npu]),
    ]
)
def runner(request):
    if request.param.fixture:
        request.getfixturevalue(request.param.fixture)
    return request.param


@pytest.fixture
def frees_memory(runner):
    """On a device tensors with huge strides take 4 to 8 GiB, which the allocator would keep from other workers."""
    yield
    if runner.device != "cpu":
        torch.get_device_module(runner.device).empty_cache()


@pytest.fixture(scope="session")
def stub_libcuda(tmp_path_factory):
    from .fake_gpu import stub_driver  # not at the top: it needs Triton

    if stub_driver.real_driver_present():
        pytest.skip("a real CUDA driver is present, and the stub cannot share its name")
    return stub_driver.Stub(tmp_path_factory.mktemp("libcuda"))


@pytest.fixture
def fake_gpu(stub_libcuda, monkeypatch):
    from .fake_gpu.device import FakeGpu

    with FakeGpu().installed(stub_libcuda, monkeypatch) as gpu:
        yield gpu


@pytest.fixture(scope="session")
def empty_cann(tmp_path_factory):
    from moe_finalize.tools.offline.ascend import write_cann_version  # not at the top: it needs Triton

    write_cann_version(home := tmp_path_factory.mktemp("cann"))
    return home


@pytest.fixture
def fake_npu(empty_cann, monkeypatch):
    from .fake_npu.device import FakeNpu

    with FakeNpu([]).installed(empty_cann, monkeypatch) as npu:
        yield npu


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    """Where the user's tables are: never the real ones."""
    monkeypatch.setenv("MOE_FINALIZE_TABLES", str(tmp_path / "tables"))
    monkeypatch.delenv("MOE_FINALIZE_AUTOTUNE", raising=False)
    forget_tables()
    return tmp_path / "tables"


@pytest.fixture
def empty_cache():
    forget_plans()
    yield
    forget_plans()


@pytest.fixture(params=["kernel", "operators"])
def either_closed_form(request, monkeypatch):
    """A CPU has a kernel for the gradients. Every other device runs PyTorch's operators."""
    if request.param == "operators":
        for module in ("adjoints", "gradients"):
            monkeypatch.setattr(f"moe_finalize.runtime.{module}.by_kernel", lambda *_: None)
