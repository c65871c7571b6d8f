"""Lane-wise arithmetic. Operands broadcast: a number to every lane, and a vector to every vector of a bundle."""

import operator
from collections.abc import Callable
from typing import Any

from numba.core import types
from numba.extending import lower_builtin, type_callable

from halfmax.backends.cpu.jit.functions import Value, intrinsic
from halfmax.backends.cpu.simd.types import (
    I16,
    I32,
    Builder,
    FlagsType,
    LanesType,
    VecType,
    as_vector,
    as_vectors,
    bundled,
    call,
    filled,
    suffix,
    tiled,
    unbundled,
)


@intrinsic
def splat(builder: Builder, lanes: Value, number: Value) -> Value:
    vec = VecType(lanes.type.held)
    return Value(vec, as_vector(builder, vec, number))


@intrinsic
def fma(builder: Builder, *operands: Value) -> Value:
    """a * b + c, rounded once where the target can and twice where it cannot."""
    vec, a, b, c = as_vectors(builder, *operands)
    if vec.lanes.target.has_fma:
        return Value(vec, call(builder, f"llvm.fma.{suffix(a.type)}", a.type, a, b, c))
    return Value(vec, builder.fadd(builder.fmul(a, b), c))


@intrinsic
def polynomial(builder: Builder, x: Value, coefficients: Value) -> Value:
    """Horner's rule, on coefficients given lowest power first."""
    terms = [Value(types.float64, builder.extract_value(coefficients.ir, i)) for i in range(len(coefficients.type))]
    result = terms.pop()
    while terms:
        result = fma.definition(builder, result, x, terms.pop())
    return result


@intrinsic
def maximum(builder: Builder, *operands: Value) -> Value:
    """The larger of two; the second if either is NaN."""
    vec, a, b = as_vectors(builder, *operands)
    return Value(vec, builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def minimum(builder: Builder, *operands: Value) -> Value:
    """The smaller of two; the second if either is NaN."""
    vec, a, b = as_vectors(builder, *operands)
    return Value(vec, builder.select(builder.fcmp_ordered("<", a, b), a, b))


@intrinsic
def where(builder: Builder, flags: Value, chosen: Value, otherwise: Value) -> Value:
    # A dummy vector as wide as the flags, so that both values may be plain numbers.
    shape = Value(VecType(flags.type.lanes), filled(flags.type.lanes.floats, 0.0))
    vec, _, a, b = as_vectors(builder, shape, chosen, otherwise)
    return Value(vec, builder.select(tiled(builder, flags.ir, vec.lanes.width), a, b))


@intrinsic
def low_bits_as_exponent(builder: Builder, x: Value) -> Value:
    """The power of two whose exponent field is the lowest bits of `x`."""
    lanes = x.type.lanes
    bits = builder.shl(builder.bitcast(x.ir, lanes.integers), filled(lanes.integers, lanes.fraction_bits))
    return Value(x.type, builder.bitcast(bits, lanes.floats))


@intrinsic
def exponent_field(builder: Builder, x: Value) -> Value:
    """The biased exponent of a non-negative `x`, as a float."""
    lanes = x.type.lanes
    field = builder.lshr(builder.bitcast(x.ir, lanes.integers), filled(lanes.integers, lanes.fraction_bits))
    return Value(x.type, builder.sitofp(builder.trunc(field, lanes.of(I32)), lanes.floats))


@intrinsic
def upper_half(builder: Builder, x: Value) -> Value:
    """`x` with the lower half of its significand cleared, so that the product of two of them is exact."""
    lanes = x.type.lanes
    kept = filled(lanes.integers, -1 << (lanes.fraction_bits // 2 + 1))
    return Value(x.type, builder.bitcast(builder.and_(builder.bitcast(x.ir, lanes.integers), kept), lanes.floats))


@intrinsic
def fractional_part(builder: Builder, x: Value) -> Value:
    """x - floor(x), and 0 for an infinity. Only for float32 on AVX-512."""
    towards_floor = I32(9)
    return _avx512(builder, "reduce", x, [towards_floor] * x.type.lanes.vectors)


@intrinsic
def times_two_to_floor(builder: Builder, x: Value, power: Value) -> Value:
    """x * 2**floor(power). Only for float32 on AVX-512."""
    return _avx512(builder, "scalef", x, unbundled(builder, power.ir, x.type.lanes.vectors))


def _avx512(builder: Builder, instruction: str, x: Value, seconds: list[Any]) -> Value:
    name, every_lane, current_rounding = f"llvm.x86.avx512.mask.{instruction}.ps.512", I16(-1), I32(4)
    results = [
        call(builder, name, first.type, first, second, first, every_lane, current_rounding)
        for first, second in zip(unbundled(builder, x.ir, len(seconds)), seconds, strict=True)
    ]
    return Value(x.type, bundled(builder, results))


def _overload(symbol: Any, definition: Callable[..., Value], *signatures: tuple[Any, ...]) -> None:
    implementation = intrinsic(definition)

    def result_type(*operands: Any) -> Any:
        is_ours = any(isinstance(each, LanesType) for each in operands)
        return implementation.result_type(operands) if is_ours else None

    unary, binary = (lambda a: result_type(a)), (lambda a, b: result_type(a, b))
    type_callable(symbol)(lambda _: unary if len(signatures[0]) == 1 else binary)
    for signature in signatures:
        lower_builtin(symbol, *signature)(implementation.lower)


def _arithmetic(instruction: str) -> Callable[..., Value]:
    def definition(builder: Builder, *operands: Value) -> Value:
        vec, a, b = as_vectors(builder, *operands)
        return Value(vec, getattr(builder, instruction)(a, b))

    return definition


def _comparison(predicate: str) -> Callable[..., Value]:
    def definition(builder: Builder, *operands: Value) -> Value:
        vec, a, b = as_vectors(builder, *operands)
        return Value(FlagsType(vec.lanes), builder.fcmp_ordered(predicate, a, b))

    return definition


def _absolute(builder: Builder, x: Value) -> Value:
    return Value(x.type, call(builder, f"llvm.fabs.{suffix(x.ir.type)}", x.ir.type, x.ir))


_PAIRS = ((VecType, VecType), (VecType, types.Number), (types.Number, VecType))
for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _overload(getattr(operator, _name), _arithmetic(_instruction), *_PAIRS)
    _overload(getattr(operator, f"i{_name}"), _arithmetic(_instruction), *_PAIRS)
for _name, _predicate in {"eq": "==", "lt": "<", "gt": ">", "ge": ">="}.items():
    _overload(getattr(operator, _name), _comparison(_predicate), *_PAIRS)
_overload(operator.neg, lambda builder, x: Value(x.type, builder.fneg(x.ir)), (VecType,))
_overload(abs, _absolute, (VecType,))
_overload(operator.and_, lambda builder, a, b: Value(a.type, builder.and_(a.ir, b.ir)), (FlagsType, FlagsType))
