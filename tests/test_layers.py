"""The shape of the package: layers without a circle, private names in two files, and one table of operands."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest
import torch

from moe_finalize.backends import selection
from moe_finalize.kernels.operands import OPERANDS, Role

ROOT = Path(__file__).parent.parent
# A module imports only from its own layer and the ones before it. "" is what users import.
LAYERS = ["kernels", "core", "backends", "plans", "tuning", "runtime", "", "plugins", "tools", "__init__", "__main__"]
FILES = {
    ".".join(("moe_finalize", *path.relative_to(base).with_suffix("").parts)): path
    for folder, base in (("moe_finalize", ROOT / "moe_finalize"), ("kernels", ROOT))
    for path in (ROOT / folder).rglob("*.py")
}


def layer_of(module):
    part = module.split(".")[1]
    return LAYERS.index(part if part in LAYERS else "")


def imports_of(module):
    """The package's own modules that it imports, inside functions and for typing too."""
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            choices = [(f"{source}.{name.name}", source) for name in node.names]
        else:
            choices = [(name.name,) for name in node.names] if isinstance(node, ast.Import) else []
        for names in choices:
            yield from [found for name in names for found in (name, f"{name}.__init__") if found in FILES][:1]


def test_no_module_imports_from_a_later_layer():
    edges = [(module, imported) for module in FILES for imported in imports_of(module)]
    assert ("moe_finalize.backends.selection", "moe_finalize.backends.triton_backend") in edges  # for typing only
    assert ("moe_finalize.tuning.tune", "moe_finalize.tuning.sweep") in edges  # inside a function
    assert [edge for edge in edges if layer_of(edge[1]) > layer_of(edge[0])] == []


def test_there_is_no_circle():
    order = graphlib.TopologicalSorter({module: set(imports_of(module)) for module in FILES}).static_order()
    assert set(order) == set(FILES)


def test_the_root_holds_only_what_users_import():
    found = {path.stem for path in (ROOT / "moe_finalize").glob("*.py")}
    assert found == {"__init__", "__main__", "api", "compat", "transformers"}


@pytest.mark.parametrize(
    ("fence", "pattern"),
    [
        ("torch_internals", r"torch\._[A-Za-z]|\"_C\.|_current_level|\._schema|\b(torch|forward_ad)[\w.]* import _"),
        (
            "triton_internals",
            r"runtime\.(interpreter|jit)|triton\.backends\.ascend\b[\w.]* import|kernel\.(src|run)\b",
        ),
    ],
)
def test_private_names_stand_in_one_file(fence, pattern):
    assert {path.stem for path in FILES.values() if re.search(pattern, path.read_text(encoding="utf-8"))} == {fence}


def test_only_the_choice_of_a_back_end_compares_its_name():
    names = "|".join(selection.NAMES)
    pattern = rf"(?<!\.type) ([=!]=|in) \(?\"({names})\"|\.backend [=!]=|backend\.name [=!]="
    assert {path.stem for path in FILES.values() if re.search(pattern, path.read_text("utf-8"))} == {"selection"}


def test_each_row_of_the_table_has_a_shape_that_its_role_can_take():
    for operand in OPERANDS.values():
        if operand.role in (Role.ADDEND, Role.OUTPUT):
            assert operand.shape == ("N", "H") or (operand.role, operand.shape) == (Role.ADDEND, ("E", "H"))
        assert not operand.is_per_expert or operand.needs == "expert_idx"


def test_the_operators_schema_has_only_grown_at_its_end():
    released = (
        "Tensor expanded_x, Tensor? expanded_row_idx, Tensor? x1=None, Tensor? x2=None, Tensor? bias=None, "
        "Tensor? scales=None, Tensor? expert_idx=None, int? drop_pad_mode=None, int? k=None, "
        'ScalarType? out_dtype=None, str backend="auto", Tensor? num_valid_rows=None, SymInt? valid_row_count=None, '
        "float? routed_scale=None, Tensor? x1_gate=None, Tensor? special_x=None, Tensor? alpha1=None, "
        "Tensor? alpha2=None, Tensor? v=None, int[]? zero=None, int[]? copy=None, int[]? constant=None, "
        "bool drops_zero_scales=False, bool? dependent_launch=None, Tensor? expert_map=None, "
        "Tensor? gate_x=None, Tensor? gate_weight=None, Tensor? norm_weight=None, Tensor? norm_weight_per_expert=None, "
        "float? norm_eps=None, float? norm_offset=None, bool weight_first=False, bool round_rows=False"
    )
    assert str(torch.ops.moe_finalize.finalize.default._schema).startswith(f"moe_finalize::finalize({released}")
    assert f"(Tensor(a!) out, {released}" in str(torch.ops.moe_finalize.finalize_out.default._schema)
