"""What a user of an NPU is told when the machine is not set up. Only one test needs triton-ascend."""

import platform
import warnings
from types import SimpleNamespace

import pytest
import torch

from moe_finalize import MoeFinalizeError, tune
from moe_finalize.backends import selection
from moe_finalize.backends.ascend import setup as ascend_setup
from moe_finalize.backends.chips import CHIPS
from moe_finalize.tools.cli import check, main
from moe_finalize.tuning import timing
from moe_finalize.tuning.workload import Workload

NPU = SimpleNamespace(type="npu")
TRITONS_QUEUE = "TRITON_ENABLE_TASKQUEUE"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One on which all is well."""
    record = tmp_path / f"{platform.machine()}-linux/ascend_toolkit_install.info"
    record.parent.mkdir()
    record.write_text("package_name=Ascend-cann-toolkit\nversion=9.3.0\n")
    for program in ("bisheng", "g++"):
        (tmp_path / program).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    for name in ("CC", "TRITON_NPU_COMPILER_PATH", TRITONS_QUEUE, "TASK_QUEUE_ENABLE", "ASCEND_LAUNCH_BLOCKING"):
        monkeypatch.delenv(name, raising=False)
    versions = {"triton-ascend": "3.6.0.post4", "torch-npu": "2.13.0"}
    monkeypatch.setattr(ascend_setup, "_version_of", versions.get)
    monkeypatch.setattr(torch, "__version__", "2.13.0+cpu")
    npu = SimpleNamespace(get_device_name=lambda device: "Ascend910B2", is_available=lambda: False)
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setattr(selection, "load_triton", lambda name: SimpleNamespace(name=name))
    selection._ascend_obstacles.cache_clear()
    yield SimpleNamespace(versions=versions, home=tmp_path, record=record, patch=monkeypatch)
    selection._ascend_obstacles.cache_clear()


@pytest.mark.parametrize(
    ("chip", "wanted"),
    [
        *((chip, "ascend") for chip in ("Ascend910B2", "Ascend910B4-1", "Ascend910_9382", "Ascend950PR_9579")),
        *((chip, "torch") for chip in ("Ascend310P3", "Ascend910B", "Ascend910ProB")),
    ],
)
@pytest.mark.filterwarnings("ignore:moe-finalize runs its slower")
def test_auto_picks_by_chip(machine, chip, wanted):
    torch.npu.get_device_name = lambda device: chip
    assert selection.select("auto", NPU).name == wanted


@pytest.mark.parametrize("version", ["3.6.0.dev20261201", "3.6.0rc1", "3.6.0", "3.6.1+git1234"])
def test_any_3_6_build_is_taken(machine, version):
    machine.versions["triton-ascend"] = version
    assert selection.select("auto", NPU).name == "ascend"


FAULTS = {
    "triton-ascend is 3.2.2: install 3.6": lambda machine: machine.versions.update({"triton-ascend": "3.2.2"}),
    "triton-ascend is missing: install moe-finalize with": lambda machine: machine.versions.pop("triton-ascend"),
    "CANN is missing: install the CANN toolkit": lambda machine: machine.patch.delenv("ASCEND_HOME_PATH"),
    "without its bisheng compiler": lambda machine: (machine.home / "bisheng").unlink(),
    "without its version file": lambda machine: machine.record.unlink(),
    "the C++ compiler is missing": lambda machine: machine.patch.setenv("CC", "no-such-compiler"),
    "torch is 2.14.0: install 2.10 to 2.13": lambda machine: machine.patch.setattr(torch, "__version__", "2.14.0"),
    "task queue is off while torch_npu's is on: unset": lambda machine: machine.patch.setenv(TRITONS_QUEUE, "0"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_auto_falls_back_and_warns_once(machine, message):
    FAULTS[message](machine)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [selection.select("auto", NPU).name for _ in range(2)] == ["torch", "torch"]
    assert [message in str(warning.message) for warning in caught] == [True]
    assert selection.select("ascend", NPU).name == "ascend"  # which then refuses


@pytest.mark.parametrize(
    ("name", "value", "is_safe"),
    [
        ("TASK_QUEUE_ENABLE", "0", True),
        ("TASK_QUEUE_ENABLE", "2", False),
        ("ASCEND_LAUNCH_BLOCKING", "1", True),
        ("ASCEND_LAUNCH_BLOCKING", "0", False),
    ],
)
def test_tritons_queue_may_be_off_where_torch_npus_is(machine, name, value, is_safe):
    machine.patch.setenv(TRITONS_QUEUE, "0")
    machine.patch.setenv(name, value)
    assert (not ascend_setup.obstacles()) == is_safe


@pytest.mark.ascend
def test_tritons_queue_is_on_for_the_values_that_triton_ascend_takes(machine):
    from triton.backends.ascend.knobs import ascend_knobs

    for value in ("1", "y", "ON", "Yes", "true", "0", "false", "off", "", " 1", "2", "t"):
        machine.patch.setenv(TRITONS_QUEUE, value)
        assert (not ascend_setup.obstacles()) == ascend_knobs().enable_taskqueue, value


def test_an_old_triton_ascend_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda name: name)
    monkeypatch.setattr(selection, "import_module", lambda name: SimpleNamespace(__version__="3.2.0"))
    with pytest.raises(MoeFinalizeError, match=r"triton-ascend 3\.6 or later, or backend='torch', got 3\.2\.0"):
        selection.load_triton("ascend")


def test_check_names_all_that_is_amiss(machine, capsys):
    machine.patch.setattr(check, "NPU_DRIVER", machine.home)
    machine.versions.update({"triton-ascend": "3.2.2", "torch-npu": "2.10.0.post7"})
    machine.record.write_text("version=8.3.RC1\n")
    (machine.home / "g++").unlink()
    assert main(["check"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "triton-ascend 3.2.2 install 3.6" in printed
    assert "CANN 8.3.RC1 install 9.2" in printed
    assert "the C++ compiler missing install g++" in printed
    assert "torch 2.13.0+cpu torch_npu 2.10.0.post7 install torch-npu 2.13" in printed
    assert "torch sees no NPU" in printed


def test_the_npu_comes_first_after_transfer_to_npu(machine):
    torch.npu.is_available, torch.npu.current_device = lambda: True, lambda: 1
    machine.patch.setattr(torch, "cuda", torch.npu)
    with machine.patch.context() as patch:
        patch.setattr(torch, "device", lambda *arguments: arguments)
        assert selection.local_device() == ("npu", 1)


def test_timing_under_the_second_task_queue_says_what_to_change(machine, tables):
    machine.patch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE=1"):
        timing.time_calls([], NPU)
    machine.patch.setattr(
        selection, "for_this_machine", lambda device: (SimpleNamespace(chip=lambda _: CHIPS["Ascend910B2"]), NPU)
    )
    machine.patch.setattr("moe_finalize.tuning.tune.is_capturing", lambda device: False)
    with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE=1"):
        tune(Workload(64, 2))
    assert not tables.exists()
