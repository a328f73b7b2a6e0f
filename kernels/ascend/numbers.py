"""Arithmetic for an NPU's scalar unit, in integers: it has no fp64 and no `exp`, and the 950's hardly any fp32."""

import triton
import triton.language as tl


@triton.jit
def widen_in_integers(number: tl.tensor) -> tl.tensor:
    """A scalar, as fp32. A conversion would run in the vector pipe and wait for it, so the bits are moved."""
    if number.dtype == tl.float32:
        return number
    elif number.dtype == tl.int64:
        return narrow_fp64_bits(number)
    else:
        bits = number.to(tl.int16, bitcast=True).to(tl.int32)
        return (bits << 16 if number.dtype == tl.bfloat16 else widen_fp16_bits(bits)).to(tl.float32, bitcast=True)


@triton.jit
def widen_fp16_bits(bits: tl.tensor) -> tl.tensor:
    size = bits & 0x7FFF
    exponent = tl.where(size < 0x7C00, 112, 224)  # the change of bias; infinities and NaNs go to all ones
    for power in tl.static_range(4):  # shift a subnormal's leading one up to bit 10, by 8, 4, 2 and 1
        shift = tl.where(size < 0x800 >> (8 >> power), 8 >> power, 0)
        size <<= shift
        exponent -= shift
    return tl.where(size == 0, 0, (size << 13) + (exponent << 23)) | (bits >> 15 << 31)


@triton.jit
def narrow_fp64_bits(bits: tl.tensor) -> tl.tensor:
    """The nearest fp32, or zero for what is below its normal numbers."""
    size = bits & 0x7FFFFFFFFFFFFFFF
    finite = tl.minimum(size, 0x7FF0000000000000)
    rounded = (finite + 0xFFFFFFF + (finite >> 29 & 1) >> 29) - (896 << 23)  # to even; then the change of bias
    rounded = tl.where(rounded < 0x800000, 0, tl.minimum(rounded, 0x7F800000)).to(tl.int32)
    rounded = tl.where(size > finite, 0x7FC00000, rounded)
    return (rounded | (bits >> 63).to(tl.int32) << 31).to(tl.float32, bitcast=True)


@triton.jit
def sigmoid_in_integers(gate: tl.tensor) -> tl.tensor:
    """In fixed point. In floating point it would run in the vector pipe, and wait for all that is queued there."""
    bits = gate.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x42DC0000).to(tl.int64)  # from 110 on, nothing changes
    x = (size & 0x7FFFFF | 0x800000) << 16 >> tl.minimum(134 - (size >> 23), 63)  # |gate| * 2^32
    ln2: tl.constexpr = 2977044472  # times 2^32
    halvings, rest = x // ln2, x % ln2
    one = tl.full((), 1 << 31, tl.int64)
    power = one  # becomes e^-rest * 2^31, by its series. That times 2^-halvings is e^-|gate|
    for order in tl.static_range(10, 0, -1):
        power = one - (rest * power >> 32) // order
    ratio = (tl.where(bits < 0, power, one) << 31) // (one + (power >> tl.minimum(halvings, 63)))
    exponent = 125 - tl.where(bits < 0, halvings, 0)  # one short: the leading bit of `ratio` adds to it
    is_low = (ratio < 1 << 30).to(tl.int64)  # it lies above 1/4; bring it to 1/2 or more
    ratio <<= is_low
    exponent -= is_low
    result = tl.where(exponent < 0, 0, (exponent << 23) + (ratio + 64 >> 7)).to(tl.int32)
    return tl.where(bits & 0x7FFFFFFF > 0x7F800000, 0x7FC00000, result).to(tl.float32, bitcast=True)
