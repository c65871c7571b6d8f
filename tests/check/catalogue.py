"""Faulty and sound kernels. Each entry makes a kernel for any of the ops that it lists."""

import numpy as np
from check import zoo
from check.zoo import BF16, F16, F32, F64, build, summed

FORWARD = ("softmax", "log_softmax", "logsumexp")
BACKWARD = ("softmax_backward", "log_softmax_backward")
ALL = FORWARD + BACKWARD
ELEMENTWISE = ("softmax", "log_softmax", *BACKWARD)
WITH_EXP = (*FORWARD, "log_softmax_backward")
HALF = ("float16", "bfloat16")
USUAL = (*HALF, "float32")
EVERY = (*USUAL, "float64")


def parts(**replaced):
    return lambda op: build(op, **replaced)


def wrapped(wrapper, *arguments, **replaced):
    return lambda op: wrapper(build(op, **replaced), *arguments)


def max_from(start):
    return lambda x: np.maximum(zoo.plain_max(x), x.dtype.type(start))


def no_max(x):
    return np.zeros_like(x[:, :1])


def skipping_nan(terms):
    return np.nansum(terms, -1, keepdims=True)


def max_skipping_nan(x):
    return np.fmax.reduce(x, -1, keepdims=True)


def repeat_last(array):
    return np.pad(array, ((0, 0), (0, -array.shape[1] % 4)), mode="edge")


def write_nonzero(buffer, result):
    np.copyto(buffer, result, where=(result != 0) & (result != -np.inf))


def scale_old_by_zero(buffer, result):
    buffer[...] = result + 0 * buffer


# (the causes, in order; a name; the ops; the formats; the maker)
FAULTY = [
    ("narrow-accumulator", "serial fp16", ALL, USUAL, parts(total=summed("serial", F16))),
    ("narrow-accumulator", "256 bf16 lanes", ALL, USUAL, parts(total=summed(256, BF16))),
    ("narrow-accumulator", "fp16 tree", ALL, USUAL, parts(total=summed("pairwise", F16))),
    ("narrow-accumulator", "bf16 partials", ALL, USUAL, parts(total=zoo.narrow_partials(100, BF16))),
    ("narrow-accumulator", "37 fp16 lanes", ALL, USUAL, parts(total=zoo.narrow_lanes(37, F16))),
    ("narrow-accumulator", "fp32 sum", ALL, ("float64",), parts(total=summed(8, F32))),
    ("no-max-shift", "no maximum", FORWARD, EVERY, parts(peak=no_max)),
    ("no-max-shift", "none in fp64", FORWARD, USUAL, parts(peak=no_max, work=F64)),
    ("no-max-shift", "from 0", FORWARD, EVERY, parts(peak=max_from(0))),
    (
        "no-max-shift",
        "first element",
        FORWARD,
        USUAL,
        parts(peak=lambda x: np.nan_to_num(x[:, :1], neginf=0)),
    ),
    ("dropped-tail", "sum by 8", ALL, EVERY, parts(total=lambda t: zoo.plain_sum(zoo.whole(t, 8)))),
    ("dropped-tail", "sum by 96", ALL, USUAL, parts(total=lambda t: zoo.plain_sum(zoo.whole(t, 96)))),
    ("dropped-tail", "first 2048", ALL, USUAL, parts(read=lambda a: a[:, :2048])),
    ("dropped-tail", "maximum by 12", FORWARD, USUAL, parts(peak=zoo.max_of_whole(12))),
    ("dropped-tail", "store by 4", ELEMENTWISE, USUAL, parts(finish=zoo.unstored_tail(4, 0))),
    ("dropped-tail", "store by 48", ELEMENTWISE, USUAL, parts(finish=zoo.unstored_tail(48, np.nan))),
    ("padding-in-sum", "zeros to 32", FORWARD, EVERY, parts(read=lambda a: zoo.padded(a, 32))),
    ("padding-in-sum", "zeros to 1000", FORWARD, USUAL, parts(read=lambda a: zoo.padded(a, 1000))),
    ("padding-in-sum", "ones to 6", ALL, USUAL, parts(total=lambda t: zoo.plain_sum(zoo.padded(t, 6, 1)))),
    ("padding-in-sum", "next row to 16", ALL, USUAL, parts(read=lambda a: zoo.into_next_row(a, 16))),
    ("padding-in-sum", "next row to 200", ALL, USUAL, parts(read=lambda a: zoo.into_next_row(a, 200))),
    ("padding-in-sum", "last repeated", ALL, USUAL, parts(read=repeat_last)),
    ("masked-block", "online", FORWARD, USUAL, parts(statistics=zoo.online(128, guard=False))),
    ("masked-block", "blocks", FORWARD, EVERY, parts(statistics=zoo.merged(1500, 2, guard=False))),
    ("masked-block", "lanes", FORWARD, USUAL, parts(statistics=zoo.merged(20, 1, guard=False))),
    ("missed-rescale", "online 100", FORWARD, EVERY, parts(statistics=zoo.online(100, rescale=False))),
    ("missed-rescale", "online 4096", FORWARD, USUAL, parts(statistics=zoo.online(4096, rescale=False))),
    ("missed-rescale", "blocks", FORWARD, USUAL, parts(statistics=zoo.merged(24, 2, rescale=False))),
    ("missed-rescale", "lanes", FORWARD, USUAL, parts(statistics=zoo.merged(32, 1, rescale=False))),
    ("truncating-store", "from fp32", ALL, HALF, parts(store=zoo.truncated)),
    ("truncating-store", "from fp64", ALL, USUAL, parts(store=zoo.truncated, work=F64)),
    ("inexact-exp", "quadratic", WITH_EXP, ("float16", "float32"), parts(exp=zoo.polynomial_exp(2))),
    ("inexact-exp", "quartic", WITH_EXP, ("float32", "float64"), parts(exp=zoo.polynomial_exp(4))),
    ("inexact-exp", "bit trick", WITH_EXP, USUAL, parts(exp=zoo.bit_trick_exp)),
    ("lost-nan", "nansum", ALL, EVERY, parts(peak=max_skipping_nan, total=skipping_nan)),
    ("lost-nan", "zeroed", ALL, USUAL, parts(finish=lambda v: np.where(np.isnan(v), 0, v))),
    (
        "lost-nan",
        "clamped exp",
        FORWARD,
        USUAL,
        parts(peak=max_skipping_nan, exp=lambda x: np.exp(np.fmax(x, -200))),
    ),
    ("ignores-strides", "packed", ALL, EVERY, wrapped(zoo.misread, zoo.packed_strides)),
    ("ignores-strides", "last input", ALL, USUAL, wrapped(zoo.misread, zoo.packed_strides, slice(-1, None))),
    ("ignores-strides", "unit step", ALL, USUAL, wrapped(zoo.misread, lambda a: (a.strides[0], a.itemsize))),
    ("modifies-input", "first", ALL, EVERY, wrapped(zoo.scribbling, 0)),
    ("modifies-input", "in place", ELEMENTWISE, USUAL, wrapped(zoo.in_place)),
    ("stale-output", "by shape", ALL, EVERY, wrapped(zoo.cached, np.shape)),
    ("stale-output", "by identity", ALL, USUAL, wrapped(zoo.cached, id)),
    ("stale-output", "late", ALL, USUAL, wrapped(zoo.one_call_late)),
    ("stale-output", "rows by 4", ALL, USUAL, wrapped(zoo.rows_in_groups, 4, np.zeros_like)),
    ("stale-output", "rows by 2", ALL, USUAL, wrapped(zoo.rows_in_groups, 2, np.empty_like)),
    ("stale-output", "masked skipped", FORWARD[:2], USUAL, wrapped(zoo.buffered, write_nonzero)),
    ("stale-output", "beta of 0", ALL, USUAL, wrapped(zoo.buffered, scale_old_by_zero)),
    ("raises", "odd widths", ALL, EVERY, wrapped(zoo.refusing, lambda a: a.shape[1] % 2)),
    ("raises", "views", ALL, USUAL, wrapped(zoo.refusing, lambda a: not a.flags.c_contiguous)),
    ("raises", "wrong shape", ALL, USUAL, parts(finish=lambda v: v[None])),
    ("wrong-values", "scaled", ALL, USUAL, parts(finish=lambda v: v * 1.03)),
    ("wrong-values", "base 2", WITH_EXP, USUAL, parts(exp=np.exp2)),
    ("wrong-values", "epsilon", FORWARD, USUAL, parts(total=lambda t: zoo.plain_sum(t) + 0.03)),
    ("wrong-values", "whole array", ALL, USUAL, parts(total=lambda t: t.sum() + no_max(t))),
    ("wrong-values", "through fp16", ALL, ("float32",), parts(finish=lambda v: v.astype(F16))),
    ("no-max-shift narrow-accumulator", "both", FORWARD, USUAL, parts(peak=no_max, total=summed(4, BF16))),
    (
        "narrow-accumulator truncating-store",
        "both",
        ALL,
        ("float16",),
        parts(total=summed(64, F16), store=zoo.truncated),
    ),
    (
        "dropped-tail narrow-accumulator",
        "both",
        ALL,
        USUAL,
        parts(total=lambda t: summed(16, BF16)(zoo.whole(t, 16))),
    ),
    (
        "padding-in-sum truncating-store",
        "both",
        FORWARD,
        HALF,
        parts(read=lambda a: zoo.padded(a, 8), store=zoo.truncated),
    ),
    (
        "narrow-accumulator raises",
        "both",
        ALL,
        USUAL,
        wrapped(zoo.refusing, lambda a: a.shape[1] > 1024, total=summed(32, BF16)),
    ),
]

# (a name; the ops; the formats; the maker)
SOUND = [
    ("numpy sum", ALL, EVERY, parts()),
    ("serial", ALL, USUAL, parts(total=summed("serial"))),
    ("backwards", ALL, USUAL, parts(total=lambda t: summed("serial")(t[:, ::-1]))),
    ("pairwise", ALL, USUAL, parts(total=summed("pairwise"))),
    ("24 lanes", ALL, USUAL, parts(total=summed(24))),
    ("fp64 inside", ALL, USUAL, parts(work=F64)),
    ("online", FORWARD, EVERY, parts(statistics=zoo.online(200))),
    ("merged lanes", FORWARD, USUAL, parts(statistics=zoo.merged(32, 1))),
    ("exp2", WITH_EXP, USUAL, parts(exp=lambda x: np.exp2(x * F32(1.4426950408889634)))),
    ("quartic exp", WITH_EXP, ("bfloat16",), parts(exp=zoo.polynomial_exp(4))),
    ("flushing", ALL, USUAL, parts(finish=lambda v: np.where(np.abs(v) < 2.0**-126, 0, v))),
    ("wide result", ALL, USUAL, parts(store=lambda values, dtype: values)),
    ("reused buffer", ALL, USUAL, wrapped(zoo.buffered, np.copyto)),
]
