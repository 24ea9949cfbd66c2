"""The activations in float32, as formulas without branches or calls, so that their loops vectorize.

Each is within a few units of the last place, and keeps NaN: a comparison with it is false.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from .numba_primitives import Lowering, Operands, Pointer, inlined, internal, multiply_add
from .program import Op


def _coefficients(*values: float) -> tuple[Any, ...]:
    return tuple(map(np.float32, values))


ZERO, HALF, ONE, TWO = _coefficients(0, 0.5, 1, 2)
# ln 2 as a sum, whose first part has so few digits that its multiples are exact.
_LN2_HIGH, _LN2_LOW = _coefficients(355 / 512, math.log(2) - 355 / 512)
# Adding the first leaves the nearest integer in the lowest bits. Below the second, exp is denormal.
_ROUNDER, _LEAST_EXPONENT = _coefficients(1.5 * 2**23, -87)
# Highest power first. These are the Taylor series of (exp(r) - 1 - r) / r² and of atanh(s) / s.
_EXP = _coefficients(*(1 / math.factorial(n) for n in range(7, 1, -1)))
_ATANH = _coefficients(*(1 / n for n in range(15, 0, -2)))
# Formula 7.1.26 of Abramowitz and Stegun, which gives erfc to 1.5e-7.
_ERFC = _coefficients(1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0)
_ERFC_SCALE = np.float32(0.3275911 / math.sqrt(2))
_GELU_LINEAR, _GELU_CUBIC = _coefficients(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@intrinsic
def _two_to_the(_: object, rounded: types.Type) -> Lowering:
    """2**n, from `n + _ROUNDER`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        bits = builder.bitcast(args[0], ir.IntType(32))
        exponent = builder.shl(builder.add(bits, bits.type(127)), bits.type(23))
        return builder.bitcast(exponent, ir.FloatType())

    return types.float32(types.float32), emit


@inlined
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = coefficients[0]
    for i in range(1, len(coefficients)):
        total = multiply_add(total, x, coefficients[i])
    return total


@inlined
def _split_exp(x: float) -> tuple[float, float]:
    """For x up to 0, gives `power` and `excess`, so that exp(x) = power * (1 + excess)."""
    x = _LEAST_EXPONENT if x < _LEAST_EXPONENT else x
    rounded = multiply_add(x, float32(1 / math.log(2)), _ROUNDER)
    n = _ROUNDER - rounded
    rest = multiply_add(n, _LN2_LOW, multiply_add(n, _LN2_HIGH, x))
    return _two_to_the(rounded), multiply_add(rest * rest, _polynomial(_EXP, rest), rest)


@inlined
def _exp(x: float) -> float:
    """For x up to 0. It ends at exactly 0, or a huge factor would bring its remainder back."""
    power, excess = _split_exp(x)
    return ZERO if x < _LEAST_EXPONENT else multiply_add(power, excess, power)


@inlined
def _expm1(x: float) -> float:
    """For x up to 0."""
    power, excess = _split_exp(x)
    return multiply_add(power, excess, power - ONE)


@inlined
def _tanh(x: float) -> float:
    e = _expm1(-TWO * abs(x))
    return math.copysign(e / (e + TWO), x)


@inlined
def _sigmoid(x: float) -> float:
    e = _exp(-abs(x))
    return (ONE if x > ZERO else e) / (ONE + e)


@inlined
def _gelu(x: float) -> float:
    t = ONE / multiply_add(abs(x), _ERFC_SCALE, ONE)
    tail = HALF * _polynomial(_ERFC, t) * _exp(-HALF * x * x)
    return x * (ONE - tail if x > ZERO else tail)


@inlined
def _mish(x: float) -> float:
    """tanh(log(1 + u)) is (u² + 2u) / (u² + 2u + 2). Above 0, both are divided by u²."""
    e = _exp(-abs(x))
    numerator = multiply_add(TWO, e, ONE) if x > ZERO else e * (e + TWO)
    return x * (numerator / (numerator + (TWO * e * e if x > ZERO else TWO)))


@inlined
def _softplus(x: float) -> float:
    """log(1 + e) is 2 atanh(e / (2 + e))."""
    e = _exp(-abs(x))
    s = e / (e + TWO)
    return multiply_add(TWO * s, _polynomial(_ATANH, s * s), x if x > ZERO else ZERO)


@internal
def activate(op: int, x: Pointer, size: int, a: float, b: float) -> None:
    """Applies the activation `op` in place. `Op` says what `a` and `b` are."""
    if op == Op.TANH:
        for i in range(size):
            x[i] = _tanh(x[i])
    elif op == Op.RELU:
        for i in range(size):
            x[i] = ZERO if x[i] < ZERO else x[i]
    elif op == Op.LEAKY_RELU:
        for i in range(size):
            x[i] *= ONE if x[i] > ZERO else a
    elif op == Op.ELU:
        for i in range(size):
            below_zero = a * _expm1(-b * abs(x[i]))
            x[i] = x[i] if x[i] > ZERO else below_zero
    elif op == Op.SIGMOID:
        for i in range(size):
            x[i] = _sigmoid(x[i])
    elif op == Op.SILU:
        for i in range(size):
            x[i] *= _sigmoid(x[i])
    elif op == Op.GELU:
        for i in range(size):
            x[i] = _gelu(x[i])
    elif op == Op.GELU_TANH:  # 1 + tanh(y) is 2 sigmoid(2y)
        for i in range(size):
            x[i] *= _sigmoid(x[i] * multiply_add(_GELU_CUBIC, x[i] * x[i], _GELU_LINEAR))
    elif op == Op.MISH:
        for i in range(size):
            x[i] = _mish(x[i])
    elif op == Op.SOFTPLUS:
        for i in range(size):
            curved = _softplus(a * x[i]) / a
            x[i] = x[i] if a * x[i] > b else curved
