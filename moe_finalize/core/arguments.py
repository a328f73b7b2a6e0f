"""A call's arguments, packed by name.

Every interface hands over three things: the vendor's eight tensors, its four options, and a dict of extras. The
vendor's lists never grow, and a warm call is fastest with tuples. All that is ours goes by name.
"""

from collections import namedtuple
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeGuard, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.operands import NUMBERS, OPERANDS, OPTIONS, SPECIAL_KINDS, TENSORS
from .errors import invalid, mismatched, missing

VENDOR_TENSORS = ("expanded_x", "expanded_row_idx", "x1", "x2", "bias", "scales", "expert_idx", "out")
VENDOR_OPTIONS = ("drop_pad_mode", "k", "out_dtype", "backend")
_FP32_MAX = int(torch.finfo(torch.float32).max)  # a global float would become an input of a compiled graph
_FP32_EPSILON_BITS = 23  # an exponent, for the same reason
_FLOAT_NUMBERS = frozenset(name for name in NUMBERS if OPERANDS[name].dtypes == ("float32",))
_FLAGS = frozenset(name for name, option in OPTIONS.items() if option.type in ("bool", "bool?"))

Values = tuple[object, ...]  # as the caller gave them, not yet checked
Call = tuple[Values, Values, Mapping[str, object]]  # those three things. The extras are flat, as `flatten` leaves them
Range = tuple[int, int]
OpenRange = tuple[int, int | None]  # with no end, it takes every id from its start up


class SpecialExperts(NamedTuple):
    """Experts that have no rows. Each range of ids is (start, end), half-open, and apart from the others.

    A `zero` slot adds nothing, a `copy` slot takes `x[i]` for its row, and a `constant` slot
    `alpha1[c] * x[i] + alpha2[c] * v[c]`, with c counted from the range's start. The end of `zero` may be None.
    """

    x: Tensor | None = None  # (N, H)
    zero: OpenRange | range | None = None
    copy: Range | range | None = None
    constant: Range | range | None = None
    alpha1: Tensor | None = None  # (constant experts, H), as are the next two
    alpha2: Tensor | None = None
    v: Tensor | None = None


class ExpertNorm(NamedTuple):
    """An RMS norm on each kept slot's row, after its bias and before its scale."""

    weight: Tensor | None = None  # (H,), or (E, H) for one per expert
    eps: float | None = 1e-6  # None is fp32's epsilon
    weight_offset: float = 0.0  # added to the weight
    weight_first: bool = False  # multiply by the weight before the mean of the squares is taken, not after
    round_rows: bool = False  # round each result to the rows' dtype


class GateLogit(NamedTuple):
    """A gate whose logit the kernel works out: `hidden @ weight.T`."""

    hidden: Tensor  # (N, H)
    weight: Tensor  # (H,), or (1, H) as a Linear has it


class OutputNorm(NamedTuple):
    """An RMS norm of the finished row, such as the next layer's. With it, a call returns a `NormedTotal`."""

    weight: Tensor | None = None  # (H,)
    eps: float | None = 1e-6  # None is fp32's epsilon
    weight_offset: float = 0.0  # added to the weight
    out: Tensor | None = None  # for `normed`. It follows the rules of the call's own `out`


class NormedTotal(NamedTuple):
    normed: Tensor
    total: Tensor  # what the call would give without the norm


Result = Any  # a tensor or a `NormedTotal`, as the operands decide. Only the public functions' types tell which


def result_from(tensors: Sequence[Tensor]) -> Result:
    """From a tensor for each of `results_of`."""
    return tensors[0] if len(tensors) == 1 else NormedTotal(*tensors)


def tensors_in(result: Result) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


class OperandExtras(TypedDict, total=False):
    """The keywords beyond the vendor's that bring operands, and leave the result a tensor."""

    num_valid_rows: int | Tensor | None
    routed_scale: float | None
    x1_gate: Tensor | GateLogit | None
    special_experts: SpecialExperts | None
    expert_map: Tensor | None
    expert_norm: ExpertNorm | None


class RunExtras(OperandExtras, total=False):
    """Those that may change from one run of a plan to the next."""

    output_norm: OutputNorm | None


class Extras(OperandExtras, total=False):
    """All the keywords beyond the vendor's, in a call that returns a tensor."""

    output_norm: None
    dependent_launch: bool | None
    routing_ready: bool


RUN_KEYWORDS, KEYWORDS = frozenset(RunExtras.__annotations__), frozenset(Extras.__annotations__)


if TYPE_CHECKING:  # mypy cannot follow fields that come from a table
    _OptionFields = Any
else:
    _OptionFields = namedtuple("_OptionFields", OPTIONS, defaults=[option.default for option in OPTIONS.values()])


class Options(_OptionFields):  # type: ignore[misc]
    """A value for each option of the table."""

    __slots__ = ()

    @property
    def ranges(self) -> dict[str, OpenRange]:
        """Of each kind of special expert that is there."""
        return {kind: bounds for kind in SPECIAL_KINDS if (bounds := getattr(self, kind)) is not None}


class Arguments(NamedTuple):
    """The operands that are present, in the table's order. The types hold only once `check_call` has passed them."""

    tensors: dict[str, Tensor]
    numbers: dict[str, float]
    options: Options


def pack(tensors: Values, options: Values, extras: Mapping[str, object]) -> Arguments:
    # Older versions of Dynamo cannot trace `strict`.
    named = {**dict(zip(VENDOR_TENSORS, tensors)), **dict(zip(VENDOR_OPTIONS, options)), **extras}  # noqa: B905
    return Arguments(
        {name: cast(Tensor, named[name]) for name in TENSORS if named.get(name) is not None},
        {name: cast(float, named[name]) for name in NUMBERS if name in named},
        Options(**{name: named[name] for name in OPTIONS if name in named}),
    )


def flatten(extras: Mapping[str, object], keywords: frozenset[str] = KEYWORDS) -> dict[str, object]:
    """The users' keywords, under the names of the operands and options. What is None is left out."""
    flat: dict[str, object] = {}
    for name, value in extras.items():
        if name not in keywords:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if value is None:
            continue
        if name == "special_experts":
            flat.update(_flatten_special_experts(value))
        elif name == "expert_norm":
            flat.update(_flatten_norm(value))
        elif name == "output_norm":
            flat.update(_flatten_output_norm(value))
        elif name == "x1_gate" and isinstance(value, GateLogit):
            if value.hidden is None or value.weight is None:
                raise missing("gate_x" if value.hidden is None else "gate_weight")
            flat["gate_x"], flat["gate_weight"] = value
        elif name == "num_valid_rows" and not isinstance(value, Tensor):
            flat["valid_row_count"] = checked_value("valid_row_count", value)
        else:
            flat[name] = checked_value(name, value)
    return flat


def checked_value(name: str, value: object) -> object:
    """A flat extra, as a plain Python value. No cache holds a number, so this runs on every call."""
    if name in _FLOAT_NUMBERS:
        if type(value) is float and 0 <= value <= _FP32_MAX:  # the usual case, in a third of the time
            return value
        if type(value) is not float and is_traced_number(value):
            return value if name == "routed_scale" else float(cast(float, value))
        number = as_python_number(value)
        if number is None or not -_FP32_MAX <= number <= _FP32_MAX:
            raise invalid(name, "a float that is finite in fp32", repr(value))
        if name in ("norm_eps", "output_eps") and number < 0:
            raise invalid(name, "0 or more", value)
        return float(number)
    if name == "valid_row_count" and not isinstance(value, torch.SymInt):
        if not is_integer(value):
            raise invalid(name, "an int or a one-element integer tensor", repr(value))
        # While compiling, this test would become a guard on a size. The operator makes it when it runs.
        if not (is_dynamo_compiling() or 0 <= value < 2**63):
            raise mismatched(name, "0 or more, within int64", value)
        return value if type(value) is int else int(value)
    if name in SPECIAL_KINDS:
        return _bounds(name, value)
    if name in _FLAGS and type(value) is not bool:
        raise invalid(name, "True or False", repr(value))
    return value


def as_python_number(value: object) -> float | None:
    """An int or a float, or None for what is no number. NumPy's would compare and multiply in their own width."""
    if type(value) is float or type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, Real):
        return None
    return int(value) if isinstance(value, Integral) else float(value)


def is_integer(value: object) -> TypeGuard[int]:
    if type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool)):
        return True
    return is_traced_number(value) and not torch.as_tensor(value).is_floating_point()


def is_traced_number(value: object) -> bool:
    """To `torch.compile`, a NumPy number is an array whose value comes only at run time."""
    if not (is_dynamo_compiling() and type(value).__name__ == "ndarray"):
        return False
    traced = torch.as_tensor(value)
    return traced.dim() == 0 and traced.dtype != torch.bool and not traced.is_complex()


def _flatten_special_experts(special: object) -> dict[str, object]:
    if not isinstance(special, SpecialExperts):
        raise invalid("special_experts", "a SpecialExperts", type(special).__name__)
    flat: dict[str, object] = {}
    for field, value in zip(SpecialExperts._fields, special):  # noqa: B905
        if value is not None:
            flat["special_x" if field == "x" else field] = _bounds(field, value) if field in SPECIAL_KINDS else value
    return without_unused(flat)


def _flatten_norm(norm: object) -> dict[str, object]:
    if not isinstance(norm, ExpertNorm):
        raise invalid("expert_norm", "an ExpertNorm", type(norm).__name__)
    flat = {"norm_eps": _checked_eps("norm_eps", norm.eps), "round_rows": checked_value("round_rows", norm.round_rows)}
    offset = checked_value("norm_offset", norm.weight_offset)
    weight_first = checked_value("weight_first", norm.weight_first)
    if norm.weight is None:
        return flat
    name = "norm_weight_per_expert" if getattr(norm.weight, "ndim", 1) > 1 else "norm_weight"
    return {**flat, name: norm.weight, "norm_offset": offset, "weight_first": weight_first}


def _flatten_output_norm(norm: object) -> dict[str, object]:
    if not isinstance(norm, OutputNorm):
        raise invalid("output_norm", "an OutputNorm", type(norm).__name__)
    flat = {"output_eps": _checked_eps("output_eps", norm.eps)}
    offset = checked_value("output_offset", norm.weight_offset)
    if norm.weight is not None:
        flat["output_weight"], flat["output_offset"] = norm.weight, offset
    if norm.out is not None:
        flat["normed"] = norm.out
    return flat


def _checked_eps(name: str, eps: object) -> object:
    return checked_value(name, 2.0**-_FP32_EPSILON_BITS if eps is None else eps)


def without_unused(flat: dict[str, object]) -> dict[str, object]:
    """Only copy and constant experts read `special_x`."""
    if "copy" not in flat and "constant" not in flat:
        flat.pop("special_x", None)
    return flat


def _bounds(kind: str, given: object) -> OpenRange:
    if isinstance(given, range) and given.step == 1:
        return given.start, given.stop
    if isinstance(given, (tuple, list)) and len(given) == 2 and is_integer(given[0]):
        if is_integer(given[1]):
            return int(given[0]), int(given[1])
        if given[1] is None and kind == "zero":
            return int(given[0]), None
    raise invalid(kind, "two integers (start, end), or a range of step 1; only zero may end in None", repr(given))
