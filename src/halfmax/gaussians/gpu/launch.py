"""The `units.Backend` for a GPU, on the current device and stream. A program is one warp, so it needs no barriers."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfmax.gaussians import rules
from halfmax.gaussians.gpu import gradient, model
from halfmax.gaussians.gpu.profile import Args, Config, Constants
from halfmax.gaussians.gpu.table import Extent, Gaussian, Table, prepare
from halfmax.gaussians.problem import Problem, raise_bad_value

TILE_ROWS = 16
STAMP_COLUMNS = 16
MAX_PROGRAMS = 2**31 - 1


def render(problem: Problem) -> tuple[Tensor, Tensor]:
    config, args, table, fault = _start(problem)
    result = problem.flux.new_empty((len(problem.flux), problem.height, problem.width), dtype=torch.float32)
    _launch(model.render, len(result) * _tiles(config, args), config, args, table, result)
    peaks = problem.flux * table.floats[Gaussian._fields.index("unit_peak")].view(problem.flux.shape)
    _check(problem, fault)
    return result, ~rules.is_safe_amplitude(peaks).all(1)


def chi2(problem: Problem) -> tuple[Tensor, ...]:
    config, args, table, fault = _start(problem)
    weights = problem.flux.new_empty(problem.data.shape, dtype=torch.float32)
    sums = problem.flux.new_empty((len(weights), _tiles(config, args), 3))
    arrays = _source(problem.data), _source(problem.ierr), problem.background.contiguous(), weights, sums
    _launch(model.compare, sums.numel() // 3, config, args, table, *arrays)
    gradients = _gradients(problem, config, args, table, weights, sums)
    value, d_background, ierr_bound = (each.sum(1) for each in sums.unbind(2))
    _check(problem, fault)
    return value, *gradients, d_background, ~rules.is_safe_chi2(value, ierr_bound)


def pull_back(problem: Problem, d_model: Tensor) -> tuple[Tensor, ...]:
    return _gradients(problem, *_start(problem)[:3], d_model.resolve_neg(), None)


def _check(problem: Problem, fault: Tensor) -> None:
    if fault.item():  # This waits for the GPU, so it comes after every launch.
        raise_bad_value(problem)


def _start(problem: Problem) -> tuple[Config, Args, Table, Tensor]:
    """Launch the kernel that fills the table. The last result becomes 1 if a Gaussian is invalid."""
    flux, options, target = problem.flux, problem.options, triton.runtime.driver.active.get_current_target()
    runs_ptx = target.backend == "cuda" and flux.device.type != "cpu"  # Triton's interpreter cannot.
    packs_pairs = options.compute == "float16" and runs_ptx and target.arch >= 75
    columns = STAMP_COLUMNS if problem.width <= STAMP_COLUMNS else target.warp_size
    config = Constants(getattr(tl, options.compute), packs_pairs, TILE_ROWS, columns)
    fault, sizes = flux.new_zeros(1, dtype=torch.int32), (flux.shape[1], problem.height, problem.width)
    integers = flux.new_empty((len(Extent._fields), flux.numel()), dtype=torch.int32)
    table = Table(integers, flux.new_empty((len(Gaussian._fields), flux.numel()), dtype=torch.float32), flux.numel())
    inputs = tuple(each.contiguous() for each in (flux, problem.mean, problem.cov, problem.origin))
    limits = options.reach, options.min_variance, int(options.pixel == "integrated"), target.warp_size
    _launch(prepare, triton.cdiv(table.count, target.warp_size), table, inputs, fault, *sizes, *limits)
    return config, Args(_samples(flux.device), *sizes, -((rules.BASE_2 * options.reach) ** 2)), table, fault


def _gradients(problem: Problem, config: Config, args: Args, table: Table, weights: Tensor, sums: Any) -> Any:
    flux = problem.flux.contiguous()
    results = tuple(each.new_empty(each.shape) for each in (flux, problem.mean, problem.cov))
    _launch(gradient.differentiate, table.count, config, args, table, flux, _source(weights), sums, results)
    return results


def _launch(kernel: Any, programs: int, *arguments: Any) -> None:
    if programs > MAX_PROGRAMS:
        raise ValueError(f"a call has {programs:,} tiles or Gaussians; a GPU takes at most {MAX_PROGRAMS:,}")
    if programs:
        # Without a higher limit, ptxas spills a few registers to stay within 128.
        registers = {"maxnreg": 168} if triton.runtime.driver.active.get_current_target().backend == "cuda" else {}
        kernel[(programs,)](*arguments, num_warps=1, enable_fp_fusion=True, **registers)


def _tiles(config: Config, args: Args) -> int:
    return triton.cdiv(args.height, config.rows) * triton.cdiv(args.width, config.columns)


def _source(images: Tensor) -> tuple[Any, ...]:
    return images, *images.stride()


@cache
def _samples(device: Any) -> Tensor:
    return torch.tensor(rules.SAMPLES, dtype=torch.float32, device=device)
