"""Kernels assembled from parts, so that each fault can be planted in every op and in many shapes of loop."""

import ml_dtypes
import numpy as np

from halfmax.core.formats import format_of
from halfmax.reference.sums import ordered_sum

F16, BF16, F32, F64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64


def summed(order, dtype=F32):
    return lambda terms: ordered_sum(terms, format_of(dtype), order).astype(terms.dtype)


def plain_sum(terms):
    return terms.sum(-1, keepdims=True)


def plain_max(x):
    return x.max(-1, keepdims=True)


def padded(array, block, fill=0.0):
    return np.pad(array, ((0, 0), (0, -array.shape[1] % block)), constant_values=fill)


def blocks(array, block, fill=0.0):
    return padded(array, block, fill).reshape(len(array), -1, block)


def whole(array, block):
    return array[:, : array.shape[1] // block * block]


def into_next_row(array, block):
    rows, width = array.shape
    flat = np.concatenate([array.ravel(), np.zeros(block, array.dtype)])
    return flat[np.arange(rows)[:, None] * width + np.arange(width + -width % block)]


def narrow_partials(block, dtype):
    return lambda terms: plain_sum(blocks(terms, block).sum(-1).astype(dtype).astype(terms.dtype))


def narrow_lanes(lanes, dtype):
    """Narrow within each lane, wide across them."""

    def total(terms):
        by_lane = np.add.accumulate(blocks(terms, lanes).astype(dtype), axis=1, dtype=dtype)[:, -1]
        return plain_sum(by_lane.astype(terms.dtype))

    return total


def truncated(values, dtype):
    nearest = values.astype(dtype)
    too_far = np.abs(nearest.astype(values.dtype)) > np.abs(values)
    return (nearest.view(f"u{nearest.itemsize}") - too_far).view(dtype)


def polynomial_exp(degree):
    def exp(x):
        scaled = np.maximum(x.astype(F64), -200) / np.log(2)
        power = np.rint(scaled)
        rest = (scaled - power) * np.log(2)
        series = sum(rest**k / np.prod(np.arange(1.0, k + 1)) for k in range(degree + 1))
        return (series * np.exp2(power)).astype(x.dtype)

    return exp


def bit_trick_exp(x):
    bits = (np.maximum(x, -87).astype(F64) * 12102203 + 1064866805).astype(np.int32)
    return np.where(np.isnan(x), x, np.where(x < -87, 0, bits.view(F32)))


def online(block, rescale=True, guard=True):
    def statistics(x):
        peak = np.full((len(x), 1), -np.inf, x.dtype)
        total = np.zeros_like(peak)
        for start in range(0, x.shape[1], block):
            chunk = x[:, start : start + block]
            new = np.maximum(peak, plain_max(chunk))
            shift = np.where(new == -np.inf, 0, new) if guard else new
            total = total * (np.exp(peak - shift) if rescale else 1) + plain_sum(np.exp(chunk - shift))
            peak = new
        return peak, total

    return statistics


def merged(block, axis, rescale=True, guard=True):
    """Each block (axis 2) or lane (axis 1) has its own maximum and sum, merged at the end."""

    def statistics(x):
        parts = blocks(x, min(block, x.shape[1]), -np.inf)
        peaks = parts.max(axis, keepdims=True)
        shifts = np.where(peaks == -np.inf, 0, peaks) if guard else peaks
        totals = np.exp(parts - shifts).sum(axis)
        peaks = peaks.squeeze(axis)
        weights = np.exp(peaks - plain_max(peaks)) if rescale else 1
        return plain_max(peaks), plain_sum(totals * weights)

    return statistics


def build(
    op,
    *,
    work=None,
    read=lambda array: array,
    peak=plain_max,
    exp=np.exp,
    total=plain_sum,
    statistics=None,
    finish=lambda values: values,
    store=lambda values, dtype: values.astype(dtype),
):
    """A sound kernel, but for the parts that are replaced. `read` gives the elements that are reduced."""

    def forward(x, target=None):
        if statistics:
            shift, denominator = statistics(x)
        else:
            shift = peak(read(x))
            denominator = total(exp(read(x) - shift))
        if op == "softmax":
            return exp(x - shift) / denominator
        if op == "log_softmax":
            return x - shift - np.log(denominator)
        if op == "logsumexp":
            return (shift + np.log(denominator))[:, 0]
        log_p = x - shift - np.log(denominator)
        if op == "entropy":
            return -plain_sum(exp(x - shift) / denominator * np.where(x == -np.inf, 0, log_p))[:, 0]
        return log_p[np.arange(len(x)), target] * (1 if op == "log_prob" else -1)

    def backward(y, dy):
        if op == "softmax_backward":
            return y * (dy - total(read(y * dy)))
        return dy - exp(y) * total(read(dy))

    def kernel(*inputs):
        dtype = inputs[0].dtype
        work_dtype = work or (F64 if dtype == F64 else F32)
        wide = [each if each.dtype.kind == "i" else each.astype(work_dtype, order="C") for each in inputs]
        return store(finish((backward if op.endswith("_backward") else forward)(*wide)), dtype)

    return kernel


def unstored_tail(block, fill):
    def finish(values):
        values[:, values.shape[1] // block * block :] = fill
        return values

    return finish


def max_of_whole(block):
    return lambda x: plain_max(whole(x, block) if x.shape[1] >= block else x)


def cached(kernel, key):
    results = {}

    def wrapper(*inputs):
        if key(inputs[0]) not in results:
            results[key(inputs[0])] = inputs[0], kernel(*inputs)
        return results[key(inputs[0])][1]

    return wrapper


def buffered(kernel, write):
    """Keeps one output buffer for each shape, and fills it with `write(buffer, result)`."""
    buffers = {}

    def wrapper(*inputs):
        result = kernel(*inputs)
        buffer = buffers.setdefault(result.shape, np.zeros_like(result))
        write(buffer, result)
        return buffer

    return wrapper


def one_call_late(kernel):
    last = {}

    def wrapper(*inputs):
        result = kernel(*inputs)
        earlier, last[result.shape] = last.get(result.shape, result), result
        return earlier

    return wrapper


def rows_in_groups(kernel, group, allocate):
    def wrapper(*inputs):
        result = kernel(*inputs)
        out, done = allocate(result), max(len(result) // group * group, 1)
        out[:done] = result[:done]
        return out

    return wrapper


def misread(kernel, strides, which=slice(None)):
    def wrapper(*inputs):
        inputs = list(inputs)
        inputs[which] = [np.ndarray(a.shape, a.dtype, a.base, 0, strides(a)[: a.ndim]) for a in inputs[which]]
        return kernel(*inputs)

    return wrapper


def packed_strides(array):
    return array[0].size * array.itemsize, array.itemsize


def scribbling(kernel, argument):
    def wrapper(*inputs):
        result = kernel(*inputs)
        inputs[argument][0, -1] = 7
        return result

    return wrapper


def in_place(kernel):
    def wrapper(*inputs):
        result = kernel(*inputs)
        inputs[-1][...] = result
        return result

    return wrapper


def refusing(kernel, refuses):
    def wrapper(*inputs):
        if refuses(inputs[0]):
            raise RuntimeError("unsupported [bold]input[/bold]")
        return kernel(*inputs)

    return wrapper
