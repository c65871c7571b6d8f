"""Intrinsics on plain memory and the machine: words, atomics, C calls and the floating-point mode."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from halfmax.backends.cpu.jit.functions import Intrinsic, Value, intrinsic
from halfmax.backends.cpu.simd.types import BIT, BYTE, I32, WORD, Builder, call

_MXCSR_DEFAULT, _MXCSR_FLUSH_TO_ZERO = 0x1F80, 0x8000
_FPCR_DEFAULT = 0
"""The defaults round to nearest, keep subnormals and trap on nothing."""


@intrinsic
def read_constant(builder: Builder, address: Value) -> Value:
    """A word that does not change during the call, so that LLVM may hoist the read out of loops."""
    return Value(types.int64, load_invariant(builder, address.ir, WORD))


@intrinsic
def read_integer(builder: Builder, operand: Value, address: Value) -> Value:
    """A signed integer of the operand's size, at any alignment."""
    integer = ir.IntType(8 * operand.type.held.itemsize or 64)
    return Value(
        types.int64, builder.sext(builder.load(builder.inttoptr(address.ir, integer.as_pointer()), align=1), WORD)
    )


@intrinsic
def read_byte(builder: Builder, address: Value) -> Value:
    return Value(types.int64, builder.zext(builder.load(builder.inttoptr(address.ir, BYTE.as_pointer())), WORD))


@intrinsic
def write_flag(builder: Builder, address: Value, flag: Value) -> None:
    builder.store(builder.zext(flag.ir, BYTE), builder.inttoptr(address.ir, BYTE.as_pointer()))


@intrinsic
def read_word(builder: Builder, address: Value) -> Value:
    """An atomic acquire load, which pairs with the release store in `write_word`."""
    return Value(types.int64, builder.load_atomic(_word(builder, address), "acquire", 8))


@intrinsic
def write_word(builder: Builder, address: Value, value: Value) -> None:
    builder.store_atomic(value.ir, _word(builder, address), "release", 8)


@intrinsic
def exchange(builder: Builder, address: Value, value: Value) -> Value:
    return Value(types.int64, builder.atomic_rmw("xchg", _word(builder, address), value.ir, "acq_rel"))


@intrinsic
def fetch_and_add(builder: Builder, address: Value, value: Value) -> Value:
    return Value(types.int64, builder.atomic_rmw("add", _word(builder, address), value.ir, "acq_rel"))


@intrinsic
def replace_if(builder: Builder, address: Value, expected: Value, value: Value) -> Value:
    """Atomically write `value` if the word holds `expected`, and say whether it did."""
    outcome = builder.cmpxchg(_word(builder, address), expected.ir, value.ir, "acq_rel", "acquire")
    return Value(types.boolean, builder.extract_value(outcome, 1))


@intrinsic
def on_stack(builder: Builder, words: Value) -> Value:
    """The address of a copy of a tuple of integers, valid until the calling function returns."""
    return Value(types.int64, builder.ptrtoint(cgutils.alloca_once_value(builder, words.ir), WORD))


def stack_array(words: int) -> Intrinsic:
    """An intrinsic that gives the address of so many uninitialised words, valid until its caller returns."""
    return intrinsic(
        lambda builder: Value(types.int64, builder.ptrtoint(cgutils.alloca_once(builder, WORD, size=words), WORD))
    )


@intrinsic
def global_word(builder: Builder) -> Value:
    """The address of a global variable of one word. An object file may have only one."""
    word = ir.GlobalVariable(builder.module, WORD, "global_word")
    word.initializer = WORD(0)
    return Value(types.int64, builder.ptrtoint(word, WORD))


@intrinsic
def copy_bytes(builder: Builder, destination: Value, source: Value, size: Value) -> None:
    pointers = (builder.inttoptr(each.ir, BYTE.as_pointer()) for each in (destination, source))
    call(builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *pointers, size.ir, BIT(0))


@intrinsic
def call_address(builder: Builder, address: Value, *words: Value) -> Value:
    """Call the C function at `address`, which takes words and returns one."""
    function = builder.inttoptr(address.ir, ir.FunctionType(WORD, [WORD] * len(words)).as_pointer())
    return Value(types.int64, builder.call(function, [each.ir for each in words]))


def c_function(name: str) -> Intrinsic:
    """A function of the C library or of CPython, whose arguments and result each fit a word."""
    return intrinsic(lambda builder, *words: Value(types.int64, call(builder, name, WORD, *(w.ir for w in words))))


@intrinsic
def pause(builder: Builder, target: Value) -> None:
    """Tell the core that this is a spin loop."""
    if _is_x86(target):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@intrinsic
def enter_float_mode(builder: Builder, target: Value, flushes: Value) -> Value:
    """Set the default floating-point mode, and return the thread's own for `leave_float_mode`.

    Many x86 cores take over 100 cycles to produce a subnormal, so there `flushes` turns such results into zero.
    """
    if _is_x86(target):
        slot = cgutils.alloca_once(builder, I32)
        call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, BYTE.as_pointer()))
        before = builder.zext(builder.load(slot), WORD)
        flush = builder.select(builder.icmp_unsigned("!=", flushes.ir, WORD(0)), WORD(_MXCSR_FLUSH_TO_ZERO), WORD(0))
        mode = builder.or_(flush, WORD(_MXCSR_DEFAULT))
    else:
        before, mode = _read_fpcr(builder) if _is_arm(target) else WORD(0), WORD(_FPCR_DEFAULT)
    leave_float_mode.definition(builder, target, Value(types.int64, mode))
    return Value(types.int64, before)


@intrinsic
def leave_float_mode(builder: Builder, target: Value, mode: Value) -> None:
    if _is_x86(target):
        slot = cgutils.alloca_once_value(builder, builder.trunc(mode.ir, I32))
        call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(slot, BYTE.as_pointer()))
    elif _is_arm(target):
        # A write can stall the pipeline, so skip it if it would change nothing.
        with builder.if_then(builder.icmp_unsigned("!=", _read_fpcr(builder), mode.ir)):
            call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode.ir)


def load_invariant(builder: Builder, address: Any, value_type: Any) -> Any:
    pointer = builder.inttoptr(address, value_type.as_pointer())
    pointer.set_metadata("dereferenceable", builder.module.add_metadata([WORD(8)]))  # Safe to hoist out of an if.
    value = builder.load(pointer, align=1)
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def _word(builder: Builder, address: Value) -> Any:
    return builder.inttoptr(address.ir, WORD.as_pointer())


def _read_fpcr(builder: Builder) -> Any:
    return call(builder, "llvm.aarch64.get.fpcr", WORD)


def _is_arm(target: Value) -> bool:
    return target.type.held.architecture == "aarch64"


def _is_x86(target: Value) -> bool:
    return target.type.held.architecture == "x86_64"
