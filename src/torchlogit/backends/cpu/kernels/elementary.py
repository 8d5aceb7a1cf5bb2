"""exp and log1p as inline arithmetic, since a call to the C library prevents vectorization."""

import math
from itertools import batched
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchlogit.backends.cpu.kernels.jit import routine
from torchlogit.losses import MAX_LOGIT_GAP

_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023  # Of float64.
_LN2 = math.log(2)
# log(2) in two parts. The first has trailing zero bits, so its integer multiples are exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_ROUNDING_SHIFT = 1.5 * 2**_MANTISSA_BITS  # Adding it rounds to an integer, held in the low bits.
_SQRT2 = math.sqrt(2)
# Taylor coefficients of exp(x) and of 2 * atanh(x) / x, to float64 accuracy on the reduced ranges.
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(14))
_ATANH_SERIES = tuple(2 / k for k in range(1, 22, 2))


def _create_bitcast(source_type: Any, target_type: Any) -> Any:
    @intrinsic
    def bitcast(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(target_type))

        return target_type(source_type), emit

    return bitcast


_to_bits = _create_bitcast(types.float64, types.int64)
_from_bits = _create_bitcast(types.int64, types.float64)


@intrinsic
def _evaluate_polynomial(_: Any, coefficients: Any, x: Any) -> Any:
    """Evaluate by Estrin's scheme, which has a shorter dependency chain than Horner's."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def multiply_add(left: Any, right: Any, total: Any) -> Any:
            product = builder.fmul(left, right, flags=("contract",))
            return builder.fadd(product, total, flags=("contract",))

        # The constant is added last, so that only one sum rounds at its magnitude.
        (constant, *terms), power = cgutils.unpack_tuple(builder, args[0]), args[1]
        while len(terms) > 1:
            pairs = batched(terms, 2, strict=False)
            terms = [multiply_add(high[0], power, low) if high else low for low, *high in pairs]
            power = builder.fmul(power, power)
        return multiply_add(terms[0], args[1], constant)

    return types.float64(coefficients, types.float64), emit


@routine
def exp_negative(x: float) -> float:
    """Return exp(x) for x <= 0 as 2**exponent * exp(remainder), or 0 if x <= -MAX_LOGIT_GAP."""
    shifted = x * (1 / _LN2) + _ROUNDING_SHIFT
    exponent = shifted - _ROUNDING_SHIFT
    remainder = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    power = _from_bits((_to_bits(shifted) + _EXPONENT_BIAS) << _MANTISSA_BITS)
    value = _evaluate_polynomial(_EXP_SERIES, remainder) * power
    return 0.0 if x <= -MAX_LOGIT_GAP else value


@routine
def log1p(x: float) -> float:
    """Return log(1 + x) for x >= 0, as exponent * log(2) + 2 * atanh(ratio)."""
    # 1 + x = 2**exponent * (1 + remainder), where the last factor is in [1 / sqrt(2), sqrt(2)).
    exponent = (_to_bits((1 + x) * _SQRT2) >> _MANTISSA_BITS) - _EXPONENT_BIAS
    inverse_power = _from_bits((_EXPONENT_BIAS - exponent) << _MANTISSA_BITS)
    remainder = x if exponent == 0 else (1 + x) * inverse_power - 1
    ratio = remainder / (2 + remainder)
    return exponent * _LN2 + ratio * _evaluate_polynomial(_ATANH_SERIES, ratio * ratio)
