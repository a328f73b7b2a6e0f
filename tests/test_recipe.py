"""The recipe "Adding an operand" of docs/development.md, followed in a copy of the package."""

import shutil
from importlib.metadata import distributions

import pytest

from .processes import ROOT, python

ROWS = """
    Operand("x3", ADDEND, ("N", "H"), FLOATS, keyed=True),
    Operand("bias2", ADDEND, ("E", "H"), FLOATS, needs="expert_idx", keyed=True),
    Operand("copy_out", OUTPUT, ("N", "H"), FLOATS),
"""
KEYWORDS = """
    x3: Tensor | None
    bias2: Tensor | None
    copy_out: Tensor | None
"""


def insert(path, text, before):
    source = path.read_text(encoding="utf-8")
    assert source.count(before) == 1
    path.write_text(source.replace(before, text.lstrip("\n") + before), encoding="utf-8")


@pytest.mark.parametrize("marks", ["not ascend", pytest.param("ascend", marks=pytest.mark.ascend)])
def test_two_inputs_and_an_output_need_only_their_rows_and_keywords(marks, tmp_path):
    if marks != "ascend" and any(distributions(name="triton-ascend")):
        pytest.skip("triton-ascend has replaced the Triton that the other back ends need")
    for folder in ("moe_finalize", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    insert(tmp_path / "moe_finalize/kernels/operands.py", ROWS, before=")\nOPTIONS = ")
    insert(tmp_path / "moe_finalize/core/arguments.py", KEYWORDS, before="\n\nclass RunExtras(")
    assert " passed" in python("-m", "pytest", "-q", "-m", marks, "tests/made_up_operands.py", cwd=tmp_path)
