"""The maximum of 16-bit floats by integer comparison of their bits, which takes twice as many per instruction."""

from llvmlite import ir
from numba.core import cgutils

from halfmax.backends.cpu.jit.functions import Value, intrinsic
from halfmax.backends.cpu.simd.conversions import decode
from halfmax.backends.cpu.simd.types import I16, Builder, VecType, bundled, call, filled, suffix, unbundled

MINUS_INFINITY = {"float16": 0xFC00, "bfloat16": 0xFF80}


@intrinsic
def extremes_of_codes(builder: Builder, bundle: Value, source: Value, bundles: Value) -> Value:
    """Reduce a run of bundles to one bundle whose lanes include the run's maximum, unless the run has a NaN.

    The maximum is the largest as a signed integer or, if all are negative, the smallest as an unsigned one.
    """
    lanes, storage = bundle.type.held, source.type.storage
    codes = lanes.of(I16)
    kept = {
        how: cgutils.alloca_once_value(builder, filled(codes, MINUS_INFINITY[storage.name])) for how in ("smax", "umin")
    }
    with cgutils.for_range(builder, bundles.ir) as loop:
        loaded = builder.load(builder.gep(builder.bitcast(source.ir, codes.as_pointer()), [loop.index]), align=1)
        for how, extreme in kept.items():
            builder.store(_choose(builder, how, builder.load(extreme), loaded), extreme)
    halved = [_choose(builder, how, *unbundled(builder, builder.load(extreme), 2)) for how, extreme in kept.items()]
    return Value(VecType(lanes), decode(builder, lanes, storage, bundled(builder, halved)))


def _choose(builder: Builder, how: str, a: ir.Value, b: ir.Value) -> ir.Value:
    return call(builder, f"llvm.{how}.{suffix(a.type)}", a.type, a, b)
