"""The tools describe the call that really runs, or say that they do not."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from moe_finalize import MoeFinalizeError, SpecialExperts, Workload, compat, moe_finalize_routing, moe_sum, tune
from moe_finalize.backends import selection
from moe_finalize.tools.cli import main
from moe_finalize.tuning import trial
from moe_finalize.tuning.recording import read_workloads

from ..cases import ints
from ..test_releases import flags_for

SHAPE = ["--hidden", "2048", "--top-k", "8"]
ROWS, INDEX = torch.ones(4, 16), ints([[0, 1], [2, 3]])
MERGE = {"expanded_x": ROWS, "expanded_row_idx": INDEX, "drop_pad_mode": 2}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, empty_cache):
    monkeypatch.setattr(selection, "local_device", lambda: torch.device("cpu"))


@pytest.fixture
def calls(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_FINALIZE_RECORD", str(path := tmp_path / "calls.jsonl"))
    return path


def facts(capsys, name):
    return [line.split(": ", 1)[1] for line in capsys.readouterr().out.splitlines() if line.startswith(f"{name}: ")]


def test_explain_on_a_cpu_names_the_cpu_back_end_and_needs_no_triton(capsys, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert main(["explain", *SHAPE, "--tokens", "1", "--dtype", "float16"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("back end: 'cpu', because")
    assert "compiled for this dtype" in printed
    assert main(["explain", *SHAPE, "--tokens", "1", "--dtype", "float16", "--norm", "plain"]) == 0
    assert facts(capsys, "loop") == ["general, wholly or in part, and so slower"]
    assert main(["explain", *SHAPE, "--tokens", "1", "--config", "warps=4"]) == 1


def test_explain_says_why_a_call_gets_plain_pytorch(capsys, monkeypatch):
    monkeypatch.setattr(selection, "_why_no_numba", lambda: "none")
    assert main(["explain", *SHAPE, "--tokens", "1"]) == 0
    (line,) = facts(capsys, "back end")
    assert line.startswith("'torch', because its CPU kernel needs Numba")


def test_explain_takes_a_product_a_recording_and_several_sizes(calls, capsys):
    moe_finalize_routing(**MERGE, dependent_launch=True)
    moe_sum(ROWS.view(2, 2, 16))
    assert main(["explain", "--target", "h100", "--calls", str(calls), "--tokens", "1", "4096"]) == 0
    are_dependent = ["dependent_launch=True" in config for config in facts(capsys, "config")]
    assert are_dependent == [True, True, True, False]
    assert (
        main(["compile", "--target", "H100", "--calls", str(calls), "--tokens", "1", "--out", str(calls.parent)]) == 1
    )
    assert "has 2 calls" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extras", "fields"),
    [
        ({}, {"experts": None, "dependent_launch": None, "unaligned": False}),
        ({"expert_idx": INDEX, "bias": torch.ones(8, 16)}, {"experts": 8}),
        ({"expert_idx": INDEX, "expert_map": torch.arange(8)}, {"experts": 8}),
        ({"expert_idx": INDEX, "special_experts": SpecialExperts(zero=(8, None))}, {"experts": 8}),
        ({"dependent_launch": True, "routing_ready": True}, {"dependent_launch": True, "routing_ready": True}),
        ({"dependent_launch": False}, {"dependent_launch": False}),
        ({"x1": torch.ones(16, 2).t()}, {"unaligned": True, "strided": True}),
        ({"x1": torch.ones(2, 17)[:, :16]}, {"unaligned": True, "strided": False}),
    ],
)
def test_a_record_holds_what_the_call_shows_and_guesses_nothing(extras, fields, calls):
    moe_finalize_routing(**MERGE, **extras)
    assert json.loads(calls.read_text()).items() >= fields.items()
    (workload,) = read_workloads(calls)
    problem = workload.problem()
    assert (problem.vectorized, problem.options.routing_ready) == ("x1" not in extras, "routing_ready" in extras)
    assert (problem.matrices["expanded_x"].inner_stride != 1) == fields.get("strided", False)


def test_explain_takes_the_table_of_the_product_that_is_named(tables, capsys):
    tables.mkdir()
    stored = Path(__file__).parents[1] / "data/second-release/sm_90--NVIDIA-H100.json"
    key = json.loads(stored.read_text())["entries"][0]["key"]
    for device in ("H100-80GB-HBM3", "H200"):
        shutil.copy(stored, tables / f"sm_90--NVIDIA-{device}.json")
    for product in ("H100", "H200"):
        assert main(["explain", "--target", product, *flags_for(key)]) == 0
        assert product in facts(capsys, "config from")[0].rpartition("/")[2]


def test_tuning_a_function_suggests_and_takes_a_share_of_dropped_slots():
    call = MERGE | {"expert_idx": INDEX, "expert_map": torch.arange(4), "backend": "interpreter"}
    with pytest.warns(UserWarning, match="dropped=0.875"):
        tune(moe_finalize_routing, **call, budget=1e-9)
    (outcome,) = tune(moe_finalize_routing, **call, dropped=0.5).outcomes
    assert outcome.workloads[0].dropped == 0.5


def test_a_sweep_times_the_launch_that_the_call_asks_for_and_stores_the_rules(fake_gpu, calls, monkeypatch):
    from ..fake_gpu.device import DEPENDENT_LAUNCH

    compat.npu_moe_token_unpermute(ROWS, INDEX.flatten(), torch.ones(2, 2))
    (workload,) = read_workloads(calls)
    assert workload.problem().options.drops_zero_scales
    workload = Workload(16, 2, 40, dependent_launch=True, drops_zero_scales=True)
    backend, device = selection.for_this_machine()
    config = backend.default_config(workload.problem(), backend.chip(device))
    monkeypatch.setattr(trial, "time_calls", lambda runs, *rest: runs[0]())
    trial.Trial(workload, backend, device).measure(config)
    assert (config.dependent_launch, bool(fake_gpu.launches[-1].attributes.get(DEPENDENT_LAUNCH))) == (False, True)


def test_lines_that_a_kill_has_cut_leave_the_whole_ones(calls):
    calls.write_text('{"hidden": 64, "top_k": 2}\n{"hidden": 6\n{"hidden": 32, "top_k": 2}\n{"hid')
    with pytest.warns(UserWarning, match="cut short") as warned:
        assert [workload.hidden for workload in read_workloads(calls)] == [64, 32]
    assert [str(warning.message).split(", ")[:2] for warning in warned] == [[str(calls), f"line {n}"] for n in (2, 4)]


def test_tuning_calls_that_run_on_a_cpu_back_end_tunes_nothing(tables):
    with pytest.warns(UserWarning, match="run on the back end '(cpu|torch)', which has no settings"):
        result = tune(moe_finalize_routing, **MERGE)
    assert (result.outcomes, result.table, tables.exists()) == ([], None, False)


def test_a_message_gives_the_cause_and_the_cure_and_no_vendors_code(tmp_path, capsys):
    with pytest.raises(MoeFinalizeError, match=r"^the function made no call .*experts_implementation.*--calls`$"):
        tune(torch.nn.Linear(2, 2), torch.ones(2))
    for workloads, keywords in (("calls.jsonl", {}), (Workload(63, 2), {}), (Workload(64, 2), {"tokens": 8})):
        with pytest.raises(MoeFinalizeError, match=r"expected .*[^)]$"):
            tune(workloads, **keywords)
    (bad := tmp_path / "bad").write_text('{"hidden": 8, "top_k": 2}\n{"hidden": -1, "top_k": 2}')
    (newer := tmp_path / "newer").write_text('{"hidden": 8, "top_k": 2, "sparse": true}')
    assert main(["tune", "--hidden", "8", "--top-k", "2", "--tables", str(bad)]) == 1
    assert f"cannot use {bad}: File exists" in capsys.readouterr().err
    for command in (["tune"], ["explain", "--tokens", "1"]):
        for flags, cause in (
            (["--calls", str(bad)], "line 2: hidden: expected"),
            (["--calls", str(newer)], "sparse is unknown. If a newer version wrote it"),
            (["--calls", str(tmp_path / "none")], "does not exist. Run your program with MOE_FINALIZE_RECORD="),
            (["--calls", str(tmp_path)], "cannot be read"),
            (["--hidden", "8"], "both --hidden and --top-k"),
            (["--model", "nobody's"], "a Hub id"),
        ):
            assert main([*command, *flags]) == 1
            assert cause in (message := capsys.readouterr().err)
            assert "(error" not in message


@pytest.mark.parametrize(
    ("flags", "notes"),
    [
        (["--hidden", "64", "--top-k", "2"], []),
        (["--model", "Mixtral-8x7B"], ["make other calls"]),
        (["--hidden", "64", "--top-k", "2", "--with", "expert_map"], ["add --dropped"]),
        (["--hidden", "64", "--top-k", "2", "--num-valid-rows", "tensor"], ["add --dropped"]),
        (["--hidden", "64", "--top-k", "2", "--with", "expert_map", "--dropped", "0"], []),
    ],
)
def test_tune_says_what_it_cannot_know(flags, notes, capsys):
    assert main(["tune", *flags, "--budget", "1e-9"]) == 3
    printed = capsys.readouterr().err
    assert [note for note in ("make other calls", "add --dropped") if note in printed] == notes
