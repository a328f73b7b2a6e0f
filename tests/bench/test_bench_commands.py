"""`python -m bench` and its subcommands."""

import subprocess
import sys

import pytest

from bench import ROOT
from bench.commands import COMMANDS, main
from bench.peers import wheels


def test_the_commands_are_listed_without_importing_them():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "bench"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)
    assert "bench.commands" in done.stderr
    assert "torch" not in done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_its_own_help(name, monkeypatch, capsys):
    pytest.importorskip("transformers" if name == "transformers_step" else "triton")
    monkeypatch.setattr(sys, "argv", ["bench", name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert capsys.readouterr().out.startswith(f"usage: python -m bench {name} ")


@pytest.mark.parametrize("words", [["--suites", "quick"], ["time"], ["plugins", "--out", "x", "--tokens", "0"]])
def test_a_wrong_command_line_is_refused(words, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bench", *words])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "error:" in capsys.readouterr().err


def test_a_command_that_lacks_a_peers_files_says_how_to_get_them(tmp_path, monkeypatch):
    pytest.importorskip("bench.static.sass")
    monkeypatch.setattr(wheels, "FOLDER", tmp_path)
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr(sys, "argv", ["bench", "sass"])
    with pytest.raises(SystemExit, match="no sglang: run `python -m bench fetch`"):
        main()
