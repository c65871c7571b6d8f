"""The losses' forward pass: reductions with several results a row, which `halfmax.ops.row_losses` defines."""

import triton
import triton.language as tl

from halfmax.backends.gpu.args import Args
from halfmax.backends.gpu.config import Config, has
from halfmax.backends.gpu.kernels import statistics as stats
from halfmax.backends.gpu.kernels.compensated import either, plus, quotient, rounded, scaled
from halfmax.backends.gpu.kernels.elementary import INF, NAN, clamped, log1p, tanh_and_slope
from halfmax.backends.gpu.loops.summaries import Summary
from halfmax.backends.gpu.loops.tiles import Rows, Tile, gather, load, load_per_row, store_per_row


class RowLosses(stats.ExponentialsBelowMax):
    @triton.jit
    def read(config: Config, args: Args, tile: Tile) -> tl.tuple:
        return (_read_capped(config, args, tile),)

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> None:
        _store_common(config, args, rows, summary)


class RowLossesWithEntropy(RowLosses):
    """entropy = log(sum) + sum(p * depth), so it also sums exponential * depth. No term is negative or cancels."""

    sum_count = 3

    @triton.jit
    def terms(config: Config, args: Args, row_max: tl.tensor, values: tl.tuple) -> tl.tuple:
        below, is_max = stats.terms_below_max(config, args, row_max, values)
        return below, is_max, below * depth_of(args, values[0], row_max)

    @triton.jit
    def rebased(config: Config, args: Args, summary: Summary, row_max: tl.tensor) -> tl.tuple:
        # Every depth grows by the rise of the maximum.
        below, ties = stats.rebased_below_max(config, args, summary, row_max)
        rise = depth_of(args, clamped(summary.row_max, config.largest), clamped(row_max, config.largest))
        depths = scaled(summary.sums[2], stats.decay(config, args, summary.row_max, row_max))
        return below, ties, plus(depths, rounded(below) * rise)

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> None:
        log_sum = _store_common(config, args, rows, summary)
        mean_depth = rounded(quotient(config, summary.sums[2], stats.total_of(config, args, summary)))
        _store(config, args, rows, "mean_depth", mean_depth)
        _store(config, args, rows, "entropy", log_sum + mean_depth)


class RowLossesWithCross(RowLosses):
    """Also sums q * (row_max - z) / 2, whose difference cannot overflow; q; and q where z is below the maximum."""

    sum_count, values_held = 5, 2

    @triton.jit
    def read(config: Config, args: Args, tile: Tile) -> tl.tuple:
        return _read_capped(config, args, tile), read_q(config, args, tile)

    @triton.jit
    def terms(config: Config, args: Args, row_max: tl.tensor, values: tl.tuple) -> tl.tuple:
        z, q = values
        below, is_max = stats.terms_below_max(config, args, row_max, values)
        half_gaps = tl.where(q == 0.0, 0.0, q * (0.5 * clamped(row_max, config.largest) - 0.5 * z))
        return below, is_max, half_gaps, q, tl.where(is_max, 0.0, q)

    @triton.jit
    def rebased(config: Config, args: Args, summary: Summary, row_max: tl.tensor) -> tl.tuple:
        below, ties = stats.rebased_below_max(config, args, summary, row_max)
        half_rise = 0.5 * clamped(row_max, config.largest) - 0.5 * clamped(summary.row_max, config.largest)
        mass, mass_below = summary.sums[3], either(summary.row_max < row_max, summary.sums[3], summary.sums[4])
        return below, ties, plus(summary.sums[2], rounded(mass) * half_rise), mass, mass_below

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> None:
        log_sum, mass = _store_common(config, args, rows, summary), rounded(summary.sums[3])
        half_cross = tl.fma(rounded(summary.sums[2]), -args.derived.inv_temperature, -0.5 * mass * log_sum)
        _store(config, args, rows, "half_cross", half_cross)
        _store(config, args, rows, "cross", 2.0 * half_cross)
        _store(config, args, rows, "mass", mass)
        _store(config, args, rows, "mass_below", rounded(summary.sums[4]))


@triton.jit
def capped(config: Config, args: Args, x: tl.tensor) -> tl.tuple:
    """z = softcap * tanh(x / softcap), and dz/dx."""
    if has(config, "softcap"):
        tanh, slope = tanh_and_slope(config, x * args.derived.inv_softcap)
        return tanh * args.scalars.softcap, slope
    else:
        return x, tl.full((), 1, config.compute)


@triton.jit
def read_q(config: Config, args: Args, tile: Tile) -> tl.tensor:
    """The target distribution q = (confidence * soft + smoothing) * weight, and 0 in the tile's padding."""
    q = args.scalars.smoothing
    if has(config, "soft"):
        q = tl.fma(load(config, args, tile, "soft", 0.0), args.scalars.confidence, q)
    if has(config, "weight"):
        q *= load(config, args, tile, "weight", 0.0)
    return tl.where(tile.present, q, 0.0)


@triton.jit
def read_target(config: Config, args: Args, rows: Rows) -> tl.tuple:
    """Each row's class index, or -1 if that is out of range; and z at that index, or NaN."""
    index = load_per_row(config, args, rows, "index").to(tl.int64)
    index = tl.where((index >= 0) & (index < args.sizes.length), index, -1)
    return index, capped(config, args, gather(config, args, rows, "logits", index))[0]


@triton.jit
def is_ignored(config: Config, args: Args, rows: Rows) -> tl.tensor:
    return (load_per_row(config, args, rows, "index").to(tl.int64) == args.scalars.ignore_index) & has(config, "index")


@triton.jit
def depth_of(args: Args, z: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """(row_max - z) / temperature. It multiplies exp(-depth), so capping it changes nothing but avoids 0 * inf."""
    return tl.minimum((row_max - z) * args.derived.inv_temperature, 4096.0)


@triton.jit
def _read_capped(config: Config, args: Args, tile: Tile) -> tl.tensor:
    x = load(config, args, tile, "logits", -INF)
    return tl.where(tile.present, capped(config, args, x)[0], -INF) if has(config, "softcap") else x


@triton.jit
def _store_common(config: Config, args: Args, rows: Rows, summary: Summary) -> tl.tensor:
    """Stores the results that all three kernels have. Returns log(1 + rest), or NaN if the row has no softmax."""
    index, z = read_target(config, args, rows)
    rest = plus(stats.rest_of(config, args, summary), tl.where(index < 0, NAN, 0.0).to(config.compute))
    log_sum = log1p(config, rest)
    _store(config, args, rows, "row_max", summary.row_max)
    _store(config, args, rows, "rest", rounded(rest))
    _store(config, args, rows, "logsumexp", tl.fma(summary.row_max, args.derived.inv_temperature, log_sum))
    log_sum += stats.nan_if_infinite(summary.row_max)
    half_log_prob = stats.half_log_prob(args, z, summary.row_max, log_sum)
    _store(config, args, rows, "half_log_prob", half_log_prob)
    _store(config, args, rows, "log_prob", 2.0 * half_log_prob)
    return log_sum


@triton.jit
def _store(config: Config, args: Args, rows: Rows, name: tl.constexpr, values: tl.tensor) -> None:
    if has(config, name):
        store_per_row(config, args, rows, name, tl.where(is_ignored(config, args, rows), 0.0, values))
