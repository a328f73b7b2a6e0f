"""The norm on each expert's row. A schedule sums the squares, between its two steps."""

import triton
import triton.language as tl

from .numbers import multiply, multiply_onward, rsqrt, widen


@triton.jit
def inverse_rms(spec: tl.constexpr, squares: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return rsqrt(multiply(squares, tl.cast(1 / spec.hidden, tl.float32), spec) + eps, spec)


@triton.jit
def gain_of(spec: tl.constexpr, weight: tl.tensor, offset: tl.tensor) -> tl.tensor:
    gain = widen(weight, spec)
    if offset is not None:
        gain += offset
    return gain


@triton.jit
def _times(call: tl.tuple, spec: tl.constexpr, value: tl.tensor, factor: tl.tensor) -> tl.tensor:
    is_scaled: tl.constexpr = call.scales is not None or call.routed_scale is not None
    return multiply_onward(value, factor, spec) if is_scaled else multiply(value, factor, spec)


@triton.jit
def _times_gain(call: tl.tuple, spec: tl.constexpr, value: tl.tensor, weight: tl.tensor) -> tl.tensor:
    if call.norm_weight is not None or call.norm_weight_per_expert is not None:
        value = _times(call, spec, value, gain_of(spec, weight, call.norm_offset))
    return value


@triton.jit
def before_norm(call: tl.tuple, spec: tl.constexpr, value: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """From a row with its bias, in fp32, to the values whose squares are summed."""
    if spec.switches.weight_first:
        value = _times_gain(call, spec, value, weight)
    return value


@triton.jit
def normalize(call: tl.tuple, spec: tl.constexpr, value: tl.tensor, squares: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """From those values and the sum of their squares to what is scaled, in fp32."""
    value = _times(call, spec, value, inverse_rms(spec, squares, call.norm_eps))
    if not spec.switches.weight_first:
        value = _times_gain(call, spec, value, weight)
    if spec.switches.round_rows:
        value = widen(value.to(call.expanded_x.dtype.element_ty), spec)
    return value
