"""exp and log without branches or library calls, which would stop LLVM from vectorising a kernel.

Each is accurate to a few units in the last place, and carries NaN, infinity and subnormal numbers through.
"""

from __future__ import annotations

import math
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

# Fused multiply-add only: the rest of fastmath would assume away NaN and reorder compensated sums.
OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}

_inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)

# log 2 in two parts; the first has so few bits that its whole multiples are exact.
_LOG2_HIGH = math.ldexp(round(math.ldexp(math.log(2), 32)), -32)
_LOG2_LOW = -4.2009150726810846e-11
# Adding this rounds a number to a whole one and leaves it in the low bits.
_ROUNDER = 1.5 * 2.0**52
_ROUNDER_BITS = 0x4338000000000000
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_SMALLEST_NORMAL = 2.0**-1022
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13, 1, -1))
_ATANH_SERIES = tuple(2 / k for k in range(21, 1, -2))


def _reinterpretation(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(target))

    return intrinsic(lambda context, value: (target(source), generate))


_bits_of = _reinterpretation(types.float64, types.int64)
_float_of = _reinterpretation(types.int64, types.float64)


@_inlined
def _small_expm1(r: float) -> float:
    """For |r| up to log(2) / 2."""
    c, square = _EXP_SERIES, r * r
    odd = ((((c[0] * square + c[2]) * square + c[4]) * square + c[6]) * square + c[8]) * square + c[10]
    even = ((((c[1] * square + c[3]) * square + c[5]) * square + c[7]) * square + c[9]) * square + c[11]
    return r + square * (even + r * odd)


@_inlined
def exp(x: float) -> float:
    x = -746.0 if x < -746.0 else x
    x = 710.0 if x > 710.0 else x
    rounded = x * (1 / math.log(2)) + _ROUNDER
    whole = rounded - _ROUNDER
    fraction = 1.0 + _small_expm1(x - whole * _LOG2_HIGH - whole * _LOG2_LOW)
    # Two factors, so that overflow and subnormal results come from an ordinary product.
    exponent = _bits_of(rounded) - _ROUNDER_BITS
    half = exponent >> 1
    return fraction * _float_of((half + 1023) << 52) * _float_of((exponent - half + 1023) << 52)


@_inlined
def expm1(x: float) -> float:
    small, large = _small_expm1(x), exp(x) - 1.0
    return small if abs(x) < 0.34 else large


@_inlined
def log(x: float) -> float:
    subnormal = x < _SMALLEST_NORMAL
    bits = _bits_of(x * (2.0**54 if subnormal else 1.0))
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    excess = _float_of(bits - (exponent << 52)) - 1.0  # x = 2^exponent (1 + excess), within sqrt(2) of 1
    whole = _float_of(exponent + _ROUNDER_BITS) - _ROUNDER - (54.0 if subnormal else 0.0)
    s = excess / (2.0 + excess)  # log(1 + excess) = 2 atanh(s)
    c, square = _ATANH_SERIES, s * s
    fourth = square * square
    odd = (((c[0] * fourth + c[2]) * fourth + c[4]) * fourth + c[6]) * fourth + c[8]
    even = (((c[1] * fourth + c[3]) * fourth + c[5]) * fourth + c[7]) * fourth + c[9]
    value = whole * _LOG2_HIGH + (excess + (whole * _LOG2_LOW - s * (excess - square * (even + square * odd))))
    edge = -math.inf if x == 0.0 else math.nan
    value = value if x > 0.0 else edge
    return x if x == math.inf else value


@_inlined
def log1p(x: float) -> float:
    rounded = 1.0 + x
    lost = (x - (rounded - 1.0)) / rounded
    return log(rounded) + (lost if abs(x) < 0.75 else 0.0)
