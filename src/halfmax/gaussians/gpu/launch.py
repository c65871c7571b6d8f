"""Runs a problem of tensors on the current device and stream. A program is one warp, so none waits for another."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfmax.gaussians import rules
from halfmax.gaussians.gpu import gradient, model
from halfmax.gaussians.gpu.profile import Job, Spec
from halfmax.gaussians.gpu.table import Extent, Gaussian, Table, prepare
from halfmax.gaussians.problem import Problem

TILE_ROWS = 16
STAMP_COLUMNS = 16
MAX_PROGRAMS = 2**31 - 1


class Gpu(NamedTuple):
    explain: Callable[[Problem], NoReturn]

    def render(self, problem: Problem) -> Tensor:
        spec, job, table = _start(problem)
        result = problem.flux.new_empty((len(problem.flux), problem.height, problem.width), dtype=torch.float32)
        _launch(model.render, len(result) * _tiles(spec, job), spec, job, table, result)
        self._check(problem, job.faults[:1])
        return result

    def chi2(self, problem: Problem) -> tuple[Tensor, ...]:
        spec, job, table = _start(problem)
        weights = problem.flux.new_empty(problem.data.shape, dtype=torch.float32)
        sums = problem.flux.new_empty((len(weights), _tiles(spec, job), 2))
        arrays = _source(problem.data), _source(problem.ierr), problem.background.contiguous(), weights, sums
        _launch(model.compare, sums.numel() // 2, spec, job, table, *arrays)
        gradients = _gradients(problem, spec, job, table, weights, sums)
        value, d_background = sums[..., 0].sum(1), sums[..., 1].sum(1)
        self._check(problem, job.faults)
        return value, *gradients, d_background

    def pull_back(self, problem: Problem, d_model: Tensor) -> tuple[Tensor, ...]:
        return _gradients(problem, *_start(problem), d_model.resolve_neg(), None)

    def _check(self, problem: Problem, faults: Tensor) -> None:
        """The call's one wait for the card."""
        if any(faults.tolist()):
            self.explain(problem)


def _start(problem: Problem) -> tuple[Spec, Job, Table]:
    flux, options, target = problem.flux, problem.options, triton.runtime.driver.active.get_current_target()
    runs_ptx = target.backend == "cuda" and flux.device.type != "cpu"  # Triton's interpreter cannot.
    packs_pairs = options.compute == "float16" and runs_ptx and target.arch >= 75
    columns = STAMP_COLUMNS if problem.width <= STAMP_COLUMNS else target.warp_size
    spec = Spec(getattr(tl, options.compute), packs_pairs, TILE_ROWS, columns)
    faults, sizes = flux.new_zeros(2, dtype=torch.int32), (flux.shape[1], problem.height, problem.width)
    table = Table(
        flux.new_empty((len(Extent._fields), flux.numel()), dtype=torch.int32),
        flux.new_empty((len(Gaussian._fields), flux.numel()), dtype=torch.float32),
        flux.numel(),
    )
    inputs = tuple(each.contiguous() for each in (flux, problem.mean, problem.cov, problem.origin))
    limits = options.reach, options.least_variance, int(options.pixel == "integrated"), target.warp_size
    _launch(prepare, triton.cdiv(table.count, target.warp_size), table, inputs, faults, *sizes, *limits)
    return spec, Job(_samples(flux.device), faults, *sizes, -((rules.BINARY * options.reach) ** 2)), table


def _gradients(problem: Problem, spec: Spec, job: Job, table: Table, weights: Tensor, sums: Any) -> tuple[Tensor, ...]:
    results = tuple(each.new_empty(each.shape) for each in (problem.flux, problem.mean, problem.cov))
    _launch(gradient.differentiate, table.count, spec, job, table, _source(weights), sums, results)
    return results


def _launch(kernel: Any, programs: int, *arguments: Any) -> None:
    if programs > MAX_PROGRAMS:
        raise ValueError(f"a call has {programs:,} tiles or Gaussians; a card takes at most {MAX_PROGRAMS:,}")
    if programs:
        # Left to choose, NVIDIA's assembler spills a few registers to stay within 128.
        registers = {"maxnreg": 168} if triton.runtime.driver.active.get_current_target().backend == "cuda" else {}
        kernel[(programs,)](*arguments, num_warps=1, enable_fp_fusion=True, **registers)


def _tiles(spec: Spec, job: Job) -> int:
    return triton.cdiv(job.height, spec.rows) * triton.cdiv(job.width, spec.columns)


def _source(images: Tensor) -> tuple[Any, ...]:
    return images, *images.stride()


@cache
def _samples(device: Any) -> Tensor:
    return torch.tensor(rules.SAMPLES, dtype=torch.float32, device=device)
