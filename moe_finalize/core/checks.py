"""Every rule on types and shapes. Nothing here reads a tensor's values."""

import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..kernels.operands import CONSTANT_TENSORS, FLOATS, OPERANDS, OUTPUTS, SWITCHES, TABLE, TENSORS, Role
from .arguments import Arguments, OpenRange, Options, is_integer
from .errors import invalid, label, mismatched, missing
from .problem import Problem, Scenario, Sizes, describe, dtype_name, needs_whole_row

# Token, slot and column numbers are 32 bits wide in the kernels; only offsets are 64.
SIZE_LIMIT = 2**30
# A sum over H holds a whole row on the chip.
ROW_SUM_LIMIT = 2**14

_BOTH_ORDERS = (
    "Mode.DROPLESS_ROW (2) for an index in row order, (N, K), as engines and argsort give it, or "
    "Mode.DROPLESS_COLUMN (0) for column order, (K, N); 3 and 1 are their drop-pad forms"
)

Tensors = Mapping[str, Tensor]


def checked_problem(arguments: Arguments) -> Problem:
    """For real tensors. `check_call` also takes fake and wrapped ones."""
    sizes = check_call(arguments)
    for name, tensor in arguments.tensors.items():
        if not is_addressable(tensor):
            found = f"a {type(tensor).__name__} that is fake, wrapped, lazy or freed"
            raise invalid(name, "a plain dense tensor with memory behind it", found)
    _check_limits(sizes)
    return describe(arguments, sizes)


def check_call(arguments: Arguments) -> Sizes:
    tensors, options = arguments.tensors, arguments.options
    in_token_order = options.drop_pad_mode is Scenario.TOKEN_ORDER
    _check_presence(arguments, in_token_order)
    _check_x1_is_no_scales(tensors)
    is_vendors_form = not in_token_order and tensors["expanded_row_idx"].dim() == 1
    _check_dtypes(tensors, is_vendors_form)
    out_dtype = _out_dtype(tensors, options.out_dtype)
    if options.k is not None and (not is_integer(options.k) or options.k < 1):
        raise mismatched("k", "an integer of at least 1", repr(options.k))
    if in_token_order:
        scenario, (num_tokens, top_k, hidden) = Scenario.TOKEN_ORDER, _token_order_shape(tensors, options.k)
        num_rows = num_tokens * top_k
    else:
        scenario = _scenario(tensors["expanded_row_idx"], options.drop_pad_mode)
        num_tokens, top_k = _tokens_and_top_k(tensors, scenario, options.k)
        if options.drop_pad_mode is None and top_k > 1:
            raise mismatched("drop_pad_mode", _BOTH_ORDERS, None)
        num_rows, hidden = _rows_and_hidden(tensors, scenario, num_tokens * top_k)
    _check_special_experts(tensors, options)
    _check_row_sums(arguments, hidden)
    num_experts = _experts(tensors, options, top_k)

    start, end = options.constant or (0, 0)
    dimensions = {"N": num_tokens, "K": top_k, "H": hidden, "E": num_experts, "constant experts": end - start, "1": 1}
    for name, tensor in tensors.items():
        if name not in ("expanded_x", "expanded_row_idx"):
            _check_dimensions(name, tensor, dimensions)
    if "expert_map" in tensors and tensors["expert_map"].shape[0] == 0:
        raise mismatched("expert_map", "at least one expert", "none")
    for name in OUTPUTS:
        if name in tensors:
            _check_output_strides(name, tensors[name], is_vendors_form)
    return Sizes(scenario, num_tokens, top_k, hidden, num_rows, num_experts, tensors["expanded_x"].dtype, out_dtype)


def check_outputs_need_no_gradient(tensors: Tensors) -> None:
    """Autograd cannot follow a kernel's writes."""
    outputs = [name for name in OUTPUTS if name in tensors]
    if outputs and (name := first_to_need_gradient(tensors)):
        raise invalid(outputs[0], f"None, since {name} requires grad and grad mode is on", "a tensor")


def first_to_need_gradient(tensors: Tensors) -> str | None:
    return next((name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()), None)


def is_addressable(tensor: object) -> bool:
    """Whether its values are simply the bytes at its address. Those of fake, wrapped, lazy or freed tensors are not."""
    if not isinstance(tensor, Tensor) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    try:
        address = tensor.data_ptr()
        has_memory = tensor.is_meta or tensor.numel() == 0 or (address != 0 and tensor.untyped_storage().nbytes() > 0)
        return has_memory and not tensor.is_neg()
    except RuntimeError:
        return False


def _check_presence(arguments: Arguments, in_token_order: bool) -> None:
    tensors, options = arguments.tensors, arguments.options
    for name in ("expanded_x",) if in_token_order else ("expanded_x", "expanded_row_idx"):
        if name not in tensors:
            raise missing(name)
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise invalid(name, "a torch.Tensor", type(tensor).__name__)
        if tensor.layout != torch.strided or tensor.is_nested:
            raise invalid(name, "a dense tensor", "a nested one" if tensor.is_nested else tensor.layout)
        if tensor.device != tensors["expanded_x"].device:
            raise invalid(name, f"the device of expanded_x, {tensors['expanded_x'].device}", tensor.device)
    present = (*tensors, *arguments.numbers)
    for name in present:
        if (needed := OPERANDS[name].needs) and needed not in present:
            kind = "tensor" if needed in TENSORS else "number"
            raise mismatched(needed, f"a {kind}, since {label(name)} is given", None)
    if options.drops_zero_scales and "scales" not in tensors:
        raise mismatched("scales", "a tensor, since drops_zero_scales is set", None)


def _check_x1_is_no_scales(tensors: Tensors) -> None:
    """Engines' functions take the weights right after the index, where this one takes `x1`."""
    rows, x1 = tensors["expanded_x"], tensors.get("x1")
    if x1 is None or "scales" in tensors:
        return
    if rows.dim() > 1 and x1.dim() == 2 and x1.shape[1] != rows.shape[-1]:
        found = f"{tuple(x1.shape)}; if these are the routing weights, pass them as scales="
        raise mismatched("x1", f"shape (N, H) with H = {rows.shape[-1]}", found)


def _check_dtypes(tensors: Tensors, is_vendors_form: bool) -> None:
    for name, tensor in tensors.items():
        operand, reason = OPERANDS[name], ", as expanded_x"
        listed = operand.dtypes
        if is_vendors_form and operand.vendor_dtypes is not None:
            listed, reason = operand.vendor_dtypes, f"{reason} (or any float dtype, with a 2-D expanded_row_idx)"
        allowed = listed or (dtype_name(tensors["expanded_x"].dtype),)
        if dtype_name(tensor.dtype) not in allowed:
            raise invalid(name, _either(allowed) + ("" if listed else reason), tensor.dtype)


def _check_output_strides(name: str, out: Tensor, is_vendors_form: bool) -> None:
    if out.is_contiguous():
        return
    found = f"strides {out.stride()}"
    if is_vendors_form:
        raise invalid(name, "a contiguous tensor (or padded rows, with a 2-D expanded_row_idx)", found)
    if (out.shape[1] > 1 and out.stride(1) != 1) or out.stride(0) < out.shape[1]:
        raise invalid(name, "contiguous rows that are at least H elements apart", found)


def _either(dtypes: tuple[str, ...]) -> str:
    return " or ".join(f"torch.{name}" for name in dtypes)


def _out_dtype(tensors: Tensors, asked: object) -> torch.dtype:
    dtype = tensors.get("out", tensors["expanded_x"]).dtype
    if asked is None:
        return dtype
    if not isinstance(asked, torch.dtype) or dtype_name(asked) not in FLOATS:
        raise invalid("out_dtype", _either(FLOATS), repr(asked))
    if "out" in tensors and asked != dtype:
        raise invalid("out_dtype", f"the dtype of out, {dtype}", asked)
    return asked


def _scenario(index: Tensor, mode: int | None) -> Scenario:
    if index.dim() not in (1, 2):
        raise mismatched("expanded_row_idx", "1 or 2 dimensions", f"shape {tuple(index.shape)}")
    if mode is None:
        if index.dim() == 2:
            raise mismatched("drop_pad_mode", _BOTH_ORDERS, None)
        return Scenario.DROPLESS_COLUMN
    if not is_integer(mode) or not 0 <= mode <= 3:
        raise mismatched("drop_pad_mode", "0, 1, 2 or 3", repr(mode))
    return Scenario(mode)


def _tokens_and_top_k(tensors: Tensors, scenario: Scenario, k: int | None) -> tuple[int, int]:
    index, scales = tensors["expanded_row_idx"], tensors.get("scales")
    if scales is not None:
        if scales.dim() != 2:
            raise mismatched("scales", "shape (N, K)", tuple(scales.shape))
        source, (num_tokens, top_k) = "scales", scales.shape
    elif index.dim() == 2:
        source, (num_tokens, top_k) = "expanded_row_idx", index.shape[::-1] if scenario.column_order else index.shape
    else:
        source, top_k = "k", 1 if k is None else int(k)
        num_tokens = index.shape[0] // top_k
        if num_tokens * top_k != index.shape[0]:
            raise mismatched("expanded_row_idx", f"a length that is a multiple of k = {k}", index.shape[0])

    if top_k == 0:
        raise mismatched(source, "K of at least 1", "K = 0")
    if k is not None and k != top_k:
        raise mismatched("k", f"the K of {source}, {top_k}", k)
    if index.dim() == 1:
        _check_shape("expanded_row_idx", index, f"(N*K,) of {source}", (num_tokens * top_k,))
    elif scenario.column_order:
        _check_shape("expanded_row_idx", index, f"(K, N) of {source}, in column order,", (top_k, num_tokens))
    else:
        _check_shape("expanded_row_idx", index, f"(N, K) of {source}, in row order,", (num_tokens, top_k))
    return num_tokens, top_k


def _rows_and_hidden(tensors: Tensors, scenario: Scenario, num_slots: int) -> tuple[int, int]:
    shape, is_flat_index = tuple(tensors["expanded_x"].shape), tensors["expanded_row_idx"].dim() == 1
    if is_flat_index:
        fits = len(shape) == 3 if scenario.padded else len(shape) == 2 and not _differs(shape[0], num_slots)
        expected = "(E, C, H)" if scenario.padded else "(N*K, H)"
    else:
        fits = len(shape) == 2 or (len(shape) == 3 and scenario.padded)
        expected = "(rows, H) or (E, C, H)" if scenario.padded else "(rows, H)"
    if not fits:
        hint = ""
        if is_flat_index and len(shape) == 2:
            hint = f" for N*K = {num_slots}; with a 2-D expanded_row_idx, a flat buffer may have any number of rows"
        if len(shape) == 3:
            hint = f"; for (E, C, H) rows use mode {scenario.value + 1}, Mode.{Scenario(scenario.value + 1).name}"
        raise mismatched("expanded_x", f"shape {expected} in mode {scenario.value}", f"{shape}{hint}")
    return math.prod(shape[:-1]), shape[-1]


def _token_order_shape(tensors: Tensors, k: int | None) -> tuple[int, int, int]:
    rows = tensors["expanded_x"]
    if rows.dim() != 3 or rows.shape[1] == 0:
        raise mismatched("expanded_x", "shape (N, K, H) with K of at least 1", tuple(rows.shape))
    num_tokens, top_k, hidden = rows.shape
    if k is not None and k != top_k:
        raise mismatched("k", f"the K of expanded_x, {top_k}", k)
    return num_tokens, top_k, hidden


def _experts(tensors: Tensors, options: Options, top_k: int) -> int | None:
    rows, index = tensors["expanded_x"], tensors.get("expanded_row_idx")
    source, num_experts = "expanded_x", rows.shape[0] if index is not None and rows.dim() == 3 else None
    if name := next((name for name in tensors if OPERANDS[name].is_per_expert), None):
        if tensors[name].dim() != 2:
            raise mismatched(name, "shape (E, H)", tuple(tensors[name].shape))
        # Special experts have no rows in the buffer, but may have one in `bias`.
        if num_experts is None or (options.ranges and tensors[name].shape[0] > num_experts):
            source, num_experts = name, tensors[name].shape[0]
    counts_all_experts = index is not None and index.dim() == 1 and not options.ranges and "expert_map" not in tensors
    if counts_all_experts and num_experts is not None and num_experts < top_k:
        raise mismatched(source, f"at least K = {top_k} experts, or a 2-D expanded_row_idx", f"E = {num_experts}")
    return num_experts


def _check_special_experts(tensors: Tensors, options: Options) -> None:
    ranges = options.ranges
    for kind, (start, end) in ranges.items():
        if not 0 <= start < (SIZE_LIMIT if end is None else end) <= SIZE_LIMIT:
            raise mismatched(kind, f"0 <= start < {'' if end is None else 'end <= '}{SIZE_LIMIT}", (start, end))
    for (kind, bounds), (other, other_bounds) in itertools.combinations(ranges.items(), 2):
        if not (_ends_before(bounds, other_bounds) or _ends_before(other_bounds, bounds)):
            raise mismatched(other, f"no overlap with {kind} = {bounds}", other_bounds)
    if ranges and "expert_idx" not in tensors:
        raise mismatched("expert_idx", "a tensor, since special_experts is given", None)
    if "special_x" not in tensors and (options.copy or options.constant):
        raise missing("special_x")
    for name in CONSTANT_TENSORS:
        if options.constant and name not in tensors:
            raise missing(name)
        if not options.constant and name in tensors:
            raise mismatched("constant", f"a range, since {name} is given", None)


def _ends_before(first: OpenRange, second: OpenRange) -> bool:
    return first[1] is not None and first[1] <= second[0]


def _check_row_sums(arguments: Arguments, hidden: int) -> None:
    tensors, options, has_norm = arguments.tensors, arguments.options, "norm_eps" in arguments.numbers
    if needs_whole_row((*tensors, *arguments.numbers)) and hidden > ROW_SUM_LIMIT:
        raise mismatched("expanded_x", f"H of at most {ROW_SUM_LIMIT}, with a norm or a GateLogit", hidden)
    if has_norm and (options.copy or options.constant):
        raise mismatched("expert_norm", "None, since copy and constant experts have no norm", "a norm")
    # Only the operator, whose arguments are flat, can be called in the ways below.
    if "gate_x" in tensors and ("gate_weight" not in tensors or "x1_gate" in tensors):
        raise mismatched("gate_x", "gate_weight beside it, and no x1_gate", "otherwise")
    if "norm_weight_per_expert" in tensors and "norm_weight" in tensors:
        raise mismatched("norm_weight", "one weight", "two")
    given = {*tensors, *(name for name in SWITCHES if getattr(options, name))}
    if not has_norm and any(row.role is Role.NORM and row.name in given for row in TABLE):
        raise mismatched("norm_eps", "a number, since other parts of a norm are given", None)


def _check_dimensions(name: str, tensor: Tensor, dimensions: Mapping[str, int | None]) -> None:
    """Against the operand's row of the table. A dimension that nothing else fixes may have any size."""
    letters = OPERANDS[name].shape
    if letters == ("1",):
        if tensor.numel() != 1:
            raise mismatched(name, "one element", f"shape {tuple(tensor.shape)}")
        return
    meaning = f"({', '.join(letters)})"
    if letters[-1] == "1":
        meaning = f"({letters[0]},) or {meaning}"
        letters = letters[: max(1, tensor.dim())]
    elif letters[0] == "1":
        meaning = f"({letters[1]},) or {meaning}"
        letters = letters[-max(1, tensor.dim()) :]
    if tensor.dim() != len(letters):
        raise mismatched(name, f"shape {meaning}", tuple(tensor.shape))
    sizes = zip(letters, tensor.shape, strict=True)
    shape = tuple(size if (known := dimensions.get(letter)) is None else known for letter, size in sizes)
    _check_shape(name, tensor, meaning, shape)


def _check_shape(name: str, tensor: Tensor, meaning: str, shape: tuple[int, ...]) -> None:
    if tensor.dim() != len(shape) or any(map(_differs, tensor.shape, shape)):
        raise mismatched(name, f"shape {meaning} = {shape}", tuple(tensor.shape))


def _differs(size: int, other: int) -> bool:
    """A tracer may know neither size yet. Then they pass, and the operator compares them when it runs."""
    if type(differs := size != other) is bool:
        return differs
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import, unless tracing has

    return statically_known_true(differs)


def _check_limits(sizes: Sizes) -> None:
    if sizes.hidden > SIZE_LIMIT:
        raise mismatched("expanded_x", f"H of at most {SIZE_LIMIT}", sizes.hidden)
    if sizes.scenario.padded and sizes.num_rows > SIZE_LIMIT:
        raise mismatched("expanded_x", f"at most {SIZE_LIMIT} rows in mode {sizes.scenario.value}", sizes.num_rows)
    if sizes.num_tokens * sizes.top_k > SIZE_LIMIT:
        raise mismatched("expanded_row_idx", f"N*K of at most {SIZE_LIMIT}", sizes.num_tokens * sizes.top_k)
