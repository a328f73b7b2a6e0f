"""The planned IR's operations that touch no memory. Integers are Python's, and floats of every width are fp32."""

import math
import operator
import re
from functools import cache

import numpy as np
import torch

from .planned_ir import bracketed_lists

STORED_AS = {"f32": "f4", "f16": "f2", "bf16": "u2", "i32": "i4", "i64": "i8"}
STORED_AS = {element: np.dtype(code) for element, code in STORED_AS.items()}


def from_stored(stored, element):
    if element == "bf16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored if element.startswith("i") else stored.astype(np.float32)


def to_stored(values, element):
    if element == "bf16":
        return torch.from_numpy(np.array(values, np.float32)).bfloat16().view(torch.uint16).numpy()
    return np.asarray(values).astype(STORED_AS[element])


def require_nearest_rounding(operation):
    if "round_mode" in operation.text and "<rint>" not in operation.text:
        raise NotImplementedError("a rounding other than to nearest even")


def _width(element):
    return 64 if element == "index" else int(element[1:])


def _wrapped(value, element):
    """Signed, except that true is 1."""
    half = 1 << _width(element) - 1
    return value & 1 if element == "i1" else (value + half) % (2 * half) - half


def _unsigned(value, element):
    return value % (1 << _width(element))


def _source_element(operation):
    return re.search(r" : (\w+) to ", operation.text)[1]


def _quotient(left, right):
    """Rounded towards zero."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _on_integers(function):
    return lambda operation, *values: _wrapped(function(*values), operation.result_type.element)


def _on_floats(function):
    return lambda operation, *values: _rounded(operation, function(*values))


def _rounded(operation, values):
    require_nearest_rounding(operation)
    element = operation.result_type.element
    return values if element == "f32" else from_stored(to_stored(values, element), element)


@cache
def _constant(operation):
    literal = operation.text.partition(" : ")[0].removeprefix("dense<").removesuffix(">")
    if literal in ("true", "false"):
        return int(literal == "true")
    shape, element = operation.result_type
    if element.startswith("i"):
        return int(literal)
    if literal.startswith("0x"):
        stored = STORED_AS[element]
        literal = from_stored(np.array(int(literal, 16), f"u{stored.itemsize}").view(stored), element)
    return np.full(shape, np.float32(literal))


def _compare(operation, left, right):
    predicate = operation.text.partition(",")[0]
    if predicate.startswith("u"):
        left, right = (_unsigned(value, operation.result_type.element) for value in (left, right))
    return int(getattr(operator, predicate[-2:])(left, right))


def _unsigned_remainder(operation, *values):
    element = operation.result_type.element
    return _wrapped(operator.mod(*(_unsigned(value, element) for value in values)), element)


def _bitcast(operation, value):
    element = operation.result_type.element
    cast = from_stored(to_stored(value, _source_element(operation)).view(STORED_AS[element]), element)
    return int(cast) if element.startswith("i") else cast


def _affine_results(operation, *values):
    names, results = _affine_map(operation.text)
    known = dict(zip(names, values, strict=True))
    return [
        sum(math.prod(known[factor] if factor in known else int(factor) for factor in term) for term in terms)
        for terms in results
    ]


@cache
def _affine_map(text):
    """The names of its inputs, and each result as a sum of products."""
    inputs, results = re.match(r"affine_map<(.*?) -> \((.*?)\)>", text).groups()
    results = re.sub(r"-(?=[ds])", "-1 * ", results).replace(" - ", " + -1 * ")
    sums = [[term.split(" * ") for term in result.split(" + ")] for result in results.split(", ")]
    return re.findall(r"[ds]\d+", inputs), sums


def _leading_lanes(operation, count=None):
    (lanes,) = operation.result_type.shape
    return np.arange(lanes) < (int(re.match(r"\[(\d+)\]", operation.text)[1]) if count is None else count)


def _sum_of_lanes(operation, lanes, initial):
    if "<add>" not in operation.text:
        raise NotImplementedError("a reduction other than a sum")
    return lanes.sum(axis=-1) + (0 if "withoutInitMergeOp" in operation.text else initial)


# Each takes the operation and the values of its operands.
PURE_OPERATIONS = {
    "arith.constant": _constant,
    "arith.addi": _on_integers(operator.add),
    "arith.subi": _on_integers(operator.sub),
    "arith.muli": _on_integers(operator.mul),
    "arith.divsi": _on_integers(_quotient),
    "arith.remsi": _on_integers(lambda left, right: left - right * _quotient(left, right)),
    "arith.remui": _unsigned_remainder,
    "arith.andi": _on_integers(operator.and_),
    "arith.ori": _on_integers(operator.or_),
    "arith.xori": _on_integers(operator.xor),
    "arith.shli": _on_integers(operator.lshift),
    "arith.shrsi": _on_integers(operator.rshift),
    "arith.minsi": _on_integers(min),
    "arith.maxsi": _on_integers(max),
    "arith.index_cast": _on_integers(int),
    "arith.trunci": _on_integers(int),
    "arith.extsi": lambda operation, value: -value if _source_element(operation) == "i1" else value,
    "arith.extui": lambda operation, value: _unsigned(value, _source_element(operation)),
    "arith.cmpi": _compare,
    "arith.select": lambda operation, condition, chosen, other: chosen if condition else other,
    "arith.bitcast": _bitcast,
    "arith.addf": _on_floats(np.add),
    "arith.mulf": _on_floats(np.multiply),
    "arith.divf": _on_floats(np.divide),
    "math.sqrt": _on_floats(np.sqrt),
    "arith.extf": _rounded,
    "arith.truncf": _rounded,
    "affine.apply": lambda *arguments: _affine_results(*arguments)[0],
    "affine.min": lambda *arguments: min(_affine_results(*arguments)),
    "vector.broadcast": lambda operation, value: np.broadcast_to(value, operation.result_type.shape),
    "vector.extract": lambda operation, vector: vector[tuple(bracketed_lists(operation.text)[0])],
    "vector.extractelement": lambda operation, vector: vector[()],
    "vector.constant_mask": _leading_lanes,
    "vector.create_mask": _leading_lanes,
    "vector.multi_reduction": _sum_of_lanes,
    "vector.mask": lambda operation, mask, lanes, initial: _sum_of_lanes(operation, lanes[mask], initial),
}
