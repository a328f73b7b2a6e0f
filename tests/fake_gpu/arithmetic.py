"""PTX's types, and the instructions that only compute. A register is a uint64 per thread."""

import operator
import re

import numpy as np

_KINDS = {"b": "u", "u": "u", "s": "i"}
DTYPES = {f"{name}{bits}": np.dtype(f"{_KINDS[name]}{bits // 8}") for name in "bus" for bits in (8, 16, 32, 64)}
DTYPES |= {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8")}
_PAIRS = {"f16x2": 16, "bf16x2": 16, "f32x2": 32}


def decode(bits, kind):
    if kind == "pred":
        return bits != 0
    if kind == "bf16":
        return decode(bits << 16, "f32")
    if kind in _PAIRS:
        return np.stack([decode(bits, kind[:-2]), decode(bits >> _PAIRS[kind], kind[:-2])])
    return bits.astype(f"u{DTYPES[kind].itemsize}").view(DTYPES[kind])


def encode(values, kind):
    """Signed types are sign-extended, as in a register that is wider than they are."""
    if kind == "pred":
        return values.astype(np.uint64)
    if kind == "bf16":
        bits = encode(values, "f32")
        return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    if kind in _PAIRS:
        low, high = (encode(half, kind[:-2]) for half in values)
        return low | high << _PAIRS[kind]
    values = values.astype(DTYPES[kind])
    return (values.view(f"u{values.itemsize}") if kind[0] == "f" else values).astype(np.uint64)


def _fma(a, b, c):
    # The product is exact in fp64. Rounding the sum to odd keeps the second rounding, to fp32, from going wrong.
    product, c = a.astype(np.float64) * b, c.astype(np.float64)
    total = product + c
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    move = np.isfinite(total) & (error != 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(move, np.nextafter(total, np.copysign(np.inf, error)), total)


def _wide(a):
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}")


def _bfe(a, start, length):
    width = 8 * a.itemsize
    length = np.minimum(length, width - start)
    return a << (width - start - length).astype(a.dtype) >> (width - length).astype(a.dtype)


def _bfi(field, base, start, length):
    mask = ((1 << length) - 1) << start
    return base & ~mask | field << start & mask


def _prmt(a, b, selectors):
    result = 0
    for i in range(4):
        byte = (b.astype(np.uint64) << 32 | a) >> 8 * (selectors >> 4 * i & 7) & 0xFF
        result |= np.where(selectors >> 4 * i & 8, (byte >> 7) * 0xFF, byte) << 8 * i
    return result


_INT, _BITS = r"(?P<t>[su](16|32|64))", r"(?P<t>pred|b16|b32|b64)"
_ANY, _FP32 = r"(?P<t>pred|[bsu](16|32|64)|f32)", r"(?P<t>f32|f32x2)"
_WORD = r"(?P<t>[bsu](16|32|64))"

# The whole opcode; the types of the result and the operands, a letter being a group of the pattern; the function.
# A float add or multiply without `.rn` is left out on purpose: ptxas may fuse it.
TABLE = [
    (rf"mov\.{_ANY}", "t t", lambda a: a),
    (rf"selp\.{_ANY}", "t t t pred", lambda a, b, p: np.where(p, a, b)),
    *((rf"setp\.{op}\.{_WORD}", "pred t t", getattr(operator, op)) for op in ("eq", "ne", "lt", "le", "gt", "ge")),
    *((rf"{op}\.{_INT}", "t t t", getattr(operator, op)) for op in ("add", "sub")),
    (rf"mul\.lo\.{_INT}", "t t t", operator.mul),
    (rf"mul\.hi\.{_INT}", "t t t", lambda a, b: _wide(a) * b >> 8 * a.itemsize),
    (rf"mul\.wide\.{_INT}", "b64 t t", lambda a, b: _wide(a) * b),
    (rf"mad\.lo\.{_INT}", "t t t t", lambda a, b, c: a * b + c),
    (rf"mad\.wide\.{_INT}", "b64 t t b64", lambda a, b, c: (_wide(a) * b).astype(np.uint64) + c),
    (rf"div\.{_INT}", "t t t", lambda a, b: (a - np.fmod(a, b)) // b),
    (rf"rem\.{_INT}", "t t t", np.fmod),
    (rf"min\.{_INT}", "t t t", np.minimum),
    (rf"max\.{_INT}", "t t t", np.maximum),
    (r"neg\.(?P<t>s16|s32|s64|f32)", "t t", operator.neg),
    (r"abs\.(?P<t>b?f16|f32)", "t t", np.abs),
    (r"setp\.ge\.(?P<t>b?f16|f32|f64)", "pred t t", operator.ge),
    (r"cvt\.rn\.f32\.f64", "f32 f64", lambda a: a),
    (rf"and\.{_BITS}", "t t t", operator.and_),
    (rf"or\.{_BITS}", "t t t", operator.or_),
    (rf"xor\.{_BITS}", "t t t", operator.xor),
    (rf"not\.{_BITS}", "t t", operator.invert),
    (rf"shl\.{_BITS}", "t t u32", lambda a, n: a << n.clip(max=64).astype(a.dtype)),
    (rf"shr\.{_WORD}", "t t u32", lambda a, n: a >> n.clip(max=64).astype(a.dtype)),
    (rf"bfe\.{_INT}", "t t u8 u8", _bfe),
    (r"bfi\.b32", "b32 b32 b32 u32 u32", _bfi),
    (r"prmt\.b32", "b32 b32 b32 b32", _prmt),
    (r"cvt\.(?P<d>[su]\d+)\.(?P<t>[su]\d+)", "d t", lambda a: a),
    (r"cvt\.f32\.(?P<t>b?f16)", "f32 t", lambda a: a),
    (r"cvt\.rn\.(?P<d>b?f16)\.f32", "d f32", lambda a: a),
    (r"cvt\.rn\.(?P<d>b?f16x2)\.f32", "d f32 f32", lambda high, low: (low, high)),
    (r"add\.rn\.f32\.(?P<t>b?f16)", "f32 t f32", operator.add),
    *((rf"{op}\.rn\.{_FP32}", "t t t", getattr(operator, op)) for op in ("add", "sub", "mul")),
    (r"add\.rn\.(?P<t>b?f16(x2)?)", "t t t", operator.add),  # LLVM narrows a lone add, which is exact
    (rf"fma\.rn\.{_FP32}", "t t t t", _fma),
    (r"sqrt\.rn\.f32", "f32 f32", np.sqrt),
    (r"createpolicy\.fractional\.L2::evict_\w+\.b64", "b64 f32", lambda fraction: fraction),
    # Correctly rounded here, which the hardware's approximations are not: its bits may differ.
    (r"div\.(rn|full|approx)\.f32", "f32 f32 f32", operator.truediv),
    (r"rcp\.(rn|approx)\.f32", "f32 f32", np.reciprocal),
    (r"rsqrt\.approx\.f32", "f32 f32", lambda a: 1 / np.sqrt(a.astype(np.float64))),
    (r"ex2\.approx\.f32", "f32 f32", lambda a: np.exp2(a.astype(np.float64))),
]


def _flushed(values):
    values = values.astype(np.float32)
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), values), values)


def lookup(opcode):
    """(types, function), or None. With `.ftz`, subnormal operands and results become zeros of their sign."""
    if match := re.fullmatch(r"(\w+\.(?:rn|full|approx))\.ftz(\.f32(?:x2)?)", opcode):
        plain = lookup("".join(match.groups()))
        return plain and (plain[0], lambda *operands: _flushed(plain[1](*map(_flushed, operands))))
    for pattern, types, function in TABLE:
        if match := re.fullmatch(pattern, opcode):
            return [match.groupdict().get(name, name) for name in types.split()], function
    return None
