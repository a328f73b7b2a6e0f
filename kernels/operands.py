"""The table of operands and options. It needs no Triton, so the host can always import it.

Every other list of names in the package follows from these rows. docs/development.md says how to add one.
"""

from collections.abc import Container
from enum import Enum, auto
from typing import NamedTuple

FLOATS = ("float16", "bfloat16", "float32")
INDICES = ("int32", "int64")
AS_ROWS = ()  # the dtype of `expanded_x`


class Role(Enum):
    ROWS = auto()  # what a slot takes for its row
    ADDEND = auto()  # added as it is: an (N, H) one to the token, and an (E, H) one to each slot's row
    FACTOR = auto()  # multiplies another operand, or else each slot's term
    ROUTING = auto()  # decides what a slot reads
    NORM = auto()  # part of a step that is not linear in the rows
    EPILOGUE = auto()  # part of a step on the finished row, which makes a result of its own
    OUTPUT = auto()  # gets the sum, or the result of the epilogue that it needs, rounded once to its own dtype
    SETTING = auto()  # says how to read or run the call


class Operand(NamedTuple):
    """A tensor or a number that the kernels read."""

    name: str
    role: Role
    # A tensor's dimensions, of which the first says what indexes it. A dimension of 1 may be left out.
    shape: tuple[str, ...]
    dtypes: tuple[str, ...]
    needs: str | None = None  # an operand that must come with it
    multiplies: str | None = None
    keyed: bool = False  # a tuned config depends on whether it is there
    label: str | None = None  # what users call it, if not by its name
    vendor_dtypes: tuple[str, ...] | None = None  # with a 1-D index, if the vendor allows fewer
    needs_whole_row: bool = False  # it brings a sum over H, so a call cannot be cut into columns

    @property
    def is_tensor(self) -> bool:
        return bool(self.shape)

    @property
    def is_wide(self) -> bool:
        """Whether it has H columns. Only such tensors are read with vector loads."""
        return self.shape[-1:] == ("H",)

    @property
    def is_per_token(self) -> bool:
        return self.shape[:1] == ("N",)

    @property
    def is_per_expert(self) -> bool:
        """Whether a slot's mapped id indexes it, and so must lie within it."""
        return self.shape[:1] == ("E",)

    @property
    def is_per_slot(self) -> bool:
        """Whether each slot has an element or a row of its own in it."""
        return bool(set(self.shape) - {"N", "H", "1"})


class Option(NamedTuple):
    """An argument that no kernel reads from memory. Each set of them has its own plans."""

    name: str
    role: Role
    type: str  # as an operator's schema spells it
    default: object = None
    label: str | None = None
    is_registered: bool = True


ROWS, ADDEND, FACTOR, ROUTING, NORM, EPILOGUE, OUTPUT, SETTING = Role
_CONSTANT, _FP32 = ("constant experts", "H"), ("float32",)
_NORM_WEIGHT = "expert_norm.weight"
# In the order of the registered operators' arguments. Exported programs hold that, so it only grows at its end.
TABLE: tuple[Operand | Option, ...] = (
    # The mode decides the true shapes of the first two.
    Operand("expanded_x", ROWS, ("rows", "H"), FLOATS),
    Operand("expanded_row_idx", ROUTING, ("N", "K"), INDICES),
    Operand("x1", ADDEND, ("N", "H"), FLOATS, keyed=True, vendor_dtypes=AS_ROWS),
    Operand("x2", ADDEND, ("N", "H"), FLOATS, needs="x1", keyed=True, vendor_dtypes=AS_ROWS),
    Operand("bias", ADDEND, ("E", "H"), FLOATS, needs="expert_idx", keyed=True, vendor_dtypes=AS_ROWS),
    Operand("scales", FACTOR, ("N", "K"), FLOATS, keyed=True),
    Operand("expert_idx", ROUTING, ("N", "K"), INDICES),
    Operand("out", OUTPUT, ("N", "H"), FLOATS),
    Option("drop_pad_mode", SETTING, "int?"),
    Option("k", SETTING, "int?"),
    Option("out_dtype", SETTING, "ScalarType?"),
    Option("backend", SETTING, "str", "auto"),
    Operand("num_valid_rows", ROUTING, ("1",), INDICES),
    Operand("valid_row_count", ROUTING, (), ("int64",), label="num_valid_rows"),
    Operand("routed_scale", FACTOR, (), _FP32),
    Operand("x1_gate", FACTOR, ("N", "1"), (*FLOATS, "float64"), needs="x1", multiplies="x1", keyed=True),
    Operand("special_x", ROWS, ("N", "H"), AS_ROWS, keyed=True, label="special_experts.x"),
    Operand("alpha1", FACTOR, _CONSTANT, AS_ROWS, multiplies="special_x", label="special_experts.alpha1"),
    Operand("alpha2", FACTOR, _CONSTANT, AS_ROWS, multiplies="v", label="special_experts.alpha2"),
    Operand("v", ROWS, _CONSTANT, AS_ROWS, keyed=True, label="special_experts.v"),
    Option("zero", ROUTING, "int[]?", label="special_experts.zero"),
    Option("copy", ROUTING, "int[]?", label="special_experts.copy"),
    Option("constant", ROUTING, "int[]?", label="special_experts.constant"),
    Option("drops_zero_scales", ROUTING, "bool", False),  # for npu_moe_token_unpermute
    Option("dependent_launch", SETTING, "bool?"),
    Operand("expert_map", ROUTING, ("all experts",), INDICES, needs="expert_idx"),
    Operand("gate_x", FACTOR, ("N", "H"), FLOATS, "x1", "x1", keyed=True, label="x1_gate.hidden", needs_whole_row=True),
    Operand("gate_weight", FACTOR, ("1", "H"), FLOATS, needs="gate_x", multiplies="x1", label="x1_gate.weight"),
    Operand("norm_weight", NORM, ("H",), FLOATS, needs="norm_eps", keyed=True, label=_NORM_WEIGHT),
    Operand("norm_weight_per_expert", NORM, ("E", "H"), FLOATS, needs="expert_idx", keyed=True, label=_NORM_WEIGHT),
    # A call has a norm if it has this number.
    Operand("norm_eps", NORM, (), _FP32, keyed=True, label="expert_norm.eps", needs_whole_row=True),
    Operand("norm_offset", NORM, (), _FP32, needs="norm_eps", label="expert_norm.weight_offset"),
    Option("weight_first", NORM, "bool", False, "expert_norm.weight_first"),
    Option("round_rows", NORM, "bool", False, "expert_norm.round_rows"),
    # The operators lack the next two. A compiler may put any kernel before ours, and has no plan to configure.
    Option("routing_ready", SETTING, "bool", False, is_registered=False),
    Option("config", SETTING, "pairs", is_registered=False),  # the settings that `plan` overrides
    Operand("output_weight", EPILOGUE, ("H",), FLOATS, needs="output_eps", keyed=True, label="output_norm.weight"),
    Operand("output_eps", EPILOGUE, (), _FP32, keyed=True, label="output_norm.eps", needs_whole_row=True),
    Operand("output_offset", EPILOGUE, (), _FP32, needs="output_eps", label="output_norm.weight_offset"),
    Operand("normed", OUTPUT, ("N", "H"), FLOATS, needs="output_eps", label="output_norm.out"),
)
OPTIONS = {row.name: row for row in TABLE if isinstance(row, Option)}
_OPERANDS = {row.name: row for row in TABLE if isinstance(row, Operand)}

# `out` is the last tensor, since a call that has none appends a new one.
OUTPUTS = tuple(name for name, row in reversed(_OPERANDS.items()) if row.role is OUTPUT)
TENSORS = (*(name for name, row in _OPERANDS.items() if row.is_tensor and row.role is not OUTPUT), *OUTPUTS)
NUMBERS = tuple(name for name, row in _OPERANDS.items() if not row.is_tensor)
OPERANDS = {name: _OPERANDS[name] for name in (*TENSORS, *NUMBERS)}  # in the order of the kernels' parameters

SKIPS = tuple(name for name, row in OPERANDS.items() if row.role is ADDEND and row.is_per_token)
BIASES = tuple(name for name, row in OPERANDS.items() if row.role is ADDEND and row.is_per_expert)
GAINS = tuple(name for name, row in OPERANDS.items() if row.role is NORM and row.is_tensor)
CONSTANT_TENSORS = tuple(name for name, row in OPERANDS.items() if row.shape == _CONSTANT)
ROW_LIMITS = tuple(name for name, row in OPERANDS.items() if "num_valid_rows" in (name, row.label))
SPECIAL_KINDS = tuple(name for name, row in OPTIONS.items() if row.type == "int[]?")  # each has a range of ids
SWITCHES = tuple(name for name, row in OPTIONS.items() if row.type == "bool" and row.role is not SETTING)
EPILOGUE_INPUTS = tuple(name for name, row in OPERANDS.items() if row.role is EPILOGUE)
EPILOGUE_OUTPUTS = tuple(name for name in OUTPUTS if OPERANDS[name].needs in EPILOGUE_INPUTS)
TOTALS = tuple(name for name in OUTPUTS if name not in EPILOGUE_OUTPUTS)


def results_of(present: Container[str]) -> tuple[str, ...]:
    """The outputs that a call with these operands returns. It makes those that it is not given."""
    return (*EPILOGUE_OUTPUTS, "out") if any(name in present for name in EPILOGUE_INPUTS) else ("out",)
