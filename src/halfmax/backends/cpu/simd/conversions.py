"""Stored bits to the compute format and back, in registers. Narrowing rounds once, to nearest even."""

from typing import Any

from llvmlite import ir

from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.types import I16, I32, Builder, Lanes, bundled, call, filled, shuffled, suffix, unbundled

HALF, SINGLE, DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()


def decode(builder: Builder, lanes: Lanes, storage: Storage, bits: Any) -> Any:
    bits = _native_order(builder, storage, bits)
    if _are_pairs_of_bfloat(lanes, storage):
        pairs = [_Words.of_pairs(builder, each) for each in unbundled(builder, bits, lanes.vectors // 2)]
        return bundled(builder, [half.floats() for pair in pairs for half in (pair.shl(16), pair.and_(0xFFFF0000))])
    bits = in_lane_order(builder, lanes, storage, bits)
    if "int" in storage.name:
        return (builder.uitofp if storage.name.startswith("u") else builder.sitofp)(bits, lanes.floats)
    if storage.itemsize == lanes.bits // 8:
        return builder.bitcast(bits, lanes.floats)
    if storage.name == "float32":
        single = builder.bitcast(bits, lanes.of(SINGLE))
    elif storage.name == "bfloat16":
        single = builder.bitcast(_Words(builder, builder.zext(bits, lanes.of(I32))).shl(16).ir, lanes.of(SINGLE))
    elif lanes.target.converts_half:
        single = builder.fpext(builder.bitcast(bits, lanes.of(HALF)), lanes.of(SINGLE))
    else:
        single = _widen_half(_Words(builder, builder.zext(bits, lanes.of(I32))))
    return builder.fpext(single, lanes.floats)


def encode(builder: Builder, lanes: Lanes, storage: Storage, values: Any) -> Any:
    if _are_pairs_of_bfloat(lanes, storage) and not lanes.target.rounds_bfloat:
        return _native_order(builder, storage, _pairs_of_bfloat(builder, lanes, storage, values))
    if storage.itemsize == lanes.bits // 8:
        bits = builder.bitcast(values, lanes.integers)
    elif storage.name == "float32":
        bits = builder.bitcast(builder.fptrunc(values, lanes.of(SINGLE)), lanes.of(I32))
    else:
        single = values if lanes.bits == 32 else _round_to_odd(builder, lanes, values)
        bits = _narrow(builder, lanes, storage, single)
    order = _lane_order(lanes, storage)
    return _native_order(builder, storage, shuffled(builder, bits, bits, sorted(order, key=order.__getitem__)))


def in_lane_order(builder: Builder, lanes: Lanes, storage: Storage, bits: Any) -> Any:
    return shuffled(builder, bits, bits, _lane_order(lanes, storage))


def _lane_order(lanes: Lanes, storage: Storage) -> list[int]:
    """For each lane, the index of the element in memory that it holds."""
    if not storage.is_paired or lanes.vectors == 1:
        return list(range(lanes.width))
    span = 2 * lanes.width // lanes.vectors
    return sorted(range(lanes.width), key=lambda element: (element // span, element % 2))


def _are_pairs_of_bfloat(lanes: Lanes, storage: Storage) -> bool:
    return storage.is_paired and storage.name == "bfloat16" and lanes.vectors > 1


def _pairs_of_bfloat(builder: Builder, lanes: Lanes, storage: Storage, values: Any) -> Any:
    vectors = [_Words.of_floats(builder, each) for each in unbundled(builder, values, lanes.vectors)]
    rounded = [_rounded_to_bfloat(each, storage.has_short_nans) for each in vectors]
    pairs = [odd.and_(0xFFFF0000).or_(even.lshr(16)).ir for even, odd in zip(rounded[::2], rounded[1::2], strict=True)]
    return builder.bitcast(bundled(builder, pairs), lanes.of(I16))


def _narrow(builder: Builder, lanes: Lanes, storage: Storage, single: Any) -> Any:
    if storage.name == "float16" and lanes.target.converts_half:
        return builder.bitcast(builder.fptrunc(single, lanes.of(HALF)), lanes.of(I16))
    if storage.name == "bfloat16" and lanes.target.rounds_bfloat and not storage.keeps_subnormals:
        return builder.bitcast(builder.fptrunc(single, lanes.of(_BFloat())), lanes.of(I16))
    words = _Words.of_floats(builder, single)
    if storage.name == "float16":
        return builder.trunc(_narrow_half(words).ir, lanes.of(I16))
    return builder.trunc(_rounded_to_bfloat(words, storage.has_short_nans).lshr(16).ir, lanes.of(I16))


def _native_order(builder: Builder, storage: Storage, bits: Any) -> Any:
    return call(builder, f"llvm.bswap.{suffix(bits.type)}", bits.type, bits) if storage.swapped else bits


def _round_to_odd(builder: Builder, lanes: Lanes, double: Any) -> Any:
    """float64 to float32, towards zero, with the last bit set if inexact: a second rounding is then correct."""
    dropped = filled(lanes.integers, (1 << 29) - 1)
    bits = builder.bitcast(double, lanes.integers)
    sticky = builder.add(builder.and_(bits, dropped), dropped)
    odd = builder.and_(builder.or_(bits, sticky), builder.not_(dropped))
    return builder.fptrunc(builder.bitcast(odd, lanes.floats), lanes.of(SINGLE))


def _rounded_to_bfloat(words: "_Words", has_short_nans: bool) -> "_Words":
    """Round float32 bits to nearest even. The bfloat16 is in the upper half of each word."""
    rounded = words.add(0x7FFF).add(words.lshr(16).and_(1))
    if has_short_nans:
        return rounded
    floats = words.floats()
    # Rounding could carry a NaN's payload into the sign, or drop all of it.
    return words.where(words.builder.fcmp_unordered("uno", floats, floats), 0x7FC00000, rounded)


def _widen_half(words: "_Words") -> Any:
    magnitude = words.and_(0x7FFF).shl(13)
    # One multiplication moves the exponent's bias from 15 to 127, for subnormals too.
    scaled = words.builder.fmul(magnitude.floats(), filled(magnitude.floats().type, 2.0**112))
    finite = _Words.of_floats(words.builder, scaled)
    unsigned = words.where(magnitude.below(0x7C00 << 13), finite, finite.or_(0x7F800000))
    return unsigned.or_(words.and_(0x8000).shl(16)).floats()


def _narrow_half(words: "_Words") -> "_Words":
    builder, magnitude = words.builder, words.and_(0x7FFFFFFF)
    # Next to 0.5, float32 has the spacing of float16's subnormals, so the addition does the rounding.
    beside_half = builder.fadd(magnitude.floats(), filled(magnitude.floats().type, 0.5))
    subnormal = _Words.of_floats(builder, beside_half).sub(0x3F000000)
    normal = magnitude.sub((127 - 15) << 23).add(0xFFF).add(magnitude.lshr(13).and_(1)).lshr(13)
    finite = words.where(magnitude.below((127 - 14) << 23), subnormal, normal)
    too_large = words.where(magnitude.below(0x7F800001), 0x7C00, 0x7E00)
    return words.where(magnitude.below((127 + 16) << 23), finite, too_large).or_(words.lshr(16).and_(0x8000))


class _Words:
    """A vector of 32-bit integers, on which the IR builder's binary instructions can be chained."""

    def __init__(self, builder: Builder, vector: Any) -> None:
        self.builder, self.ir = builder, vector

    @classmethod
    def of_floats(cls, builder: Builder, floats: Any) -> "_Words":
        return cls(builder, builder.bitcast(floats, ir.VectorType(I32, floats.type.count)))

    @classmethod
    def of_pairs(cls, builder: Builder, halves: Any) -> "_Words":
        return cls(builder, builder.bitcast(halves, ir.VectorType(I32, halves.type.count // 2)))

    def __getattr__(self, instruction: str) -> Any:
        return lambda other: _Words(self.builder, getattr(self.builder, instruction)(self.ir, self._ir(other)))

    def floats(self) -> Any:
        return self.builder.bitcast(self.ir, ir.VectorType(SINGLE, self.ir.type.count))

    def below(self, limit: int) -> Any:
        return self.builder.icmp_signed("<", self.ir, self._ir(limit))

    def where(self, flags: Any, chosen: "_Words | int", otherwise: "_Words | int") -> "_Words":
        return _Words(self.builder, self.builder.select(flags, self._ir(chosen), self._ir(otherwise)))

    def _ir(self, operand: "_Words | int") -> Any:
        return operand.ir if isinstance(operand, _Words) else filled(self.ir.type, operand)


class _BFloat(ir.Type):
    """LLVM's bfloat, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"
