"""Runs a problem of NumPy arrays: allocates its results, and shares its work among the threads."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from halfmax.backends.cpu.jit.loader import function_address
from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.runtime.interface import SCRATCH_BYTES, Plan, Workload, build_plan
from halfmax.backends.cpu.runtime.thread_pool import word_at
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.targets import Target, current_target
from halfmax.core.formats import KERNEL_FORMATS, Array
from halfmax.core.layouts import ceil_div
from halfmax.core.memory import require_memory
from halfmax.frontends.numpy.rows import run_plan
from halfmax.gaussians import rules
from halfmax.gaussians.cpu import job as layout
from halfmax.gaussians.cpu.job import CHI2, GRADIENTS, PREPARE, PULL_BACK, RENDER, TILES, Job, Share, Source
from halfmax.gaussians.faults import explain
from halfmax.gaussians.problem import Problem
from halfmax.ops.softmax import get_num_threads

# Tuning, on which results do not depend. Work is counted in pairs of a pixel and a Gaussian.
WORK_PER_PIXEL, WORK_PER_GAUSSIAN = 2, 300
WORK_PER_TASK, WORK_PER_THREAD = 1 << 14, 1 << 15
UNITS_PER_THREAD = 8
LEAST_TILE_STRIPS = 2
MAX_WORKSPACE_BYTES = 1 << 23
"""Images are taken in batches of this size, or one by one."""
CHECKED_FROM_BYTES = 1 << 28

_READABLE = {each.dtype.type for each in KERNEL_FORMATS}


class Cpu(NamedTuple):
    """By default on the pool's own workers."""

    threads: Callable[[], int] = get_num_threads
    run: Callable[[Any], None] = run_plan

    def render(self, problem: Problem) -> Array:
        _require_room(problem, 4 * len(problem.flux) * problem.height * problem.width)
        model = np.empty((len(problem.flux), problem.height, problem.width), np.float32)
        self._run(problem, RENDER, {"model": model}, {})
        return model

    def chi2(self, problem: Problem) -> tuple[Array, ...]:
        _require_room(problem, 0)
        images = len(problem.flux)
        results = {"value": np.empty(images), **_new_gradients(problem), "d_background": np.empty(images)}
        arrays = results | {"background": _packed(problem.background)}
        self._run(problem, CHI2, arrays, {"data": problem.data, "weights": problem.ierr})
        return tuple(results.values())

    def pull_back(self, problem: Problem, d_model: Array) -> tuple[Array, ...]:
        results = _new_gradients(problem)
        self._run(problem, PULL_BACK, results, {"weights": d_model})
        return tuple(results.values())

    def _run(self, problem: Problem, op: int, arrays: dict[str, Array], sources: dict[str, Array]) -> None:
        images, gaussians = problem.flux.shape
        work = problem.height * problem.width * (gaussians + WORK_PER_PIXEL) + WORK_PER_GAUSSIAN * (gaussians + 1)
        threads = min(self.threads(), images * work // WORK_PER_THREAD)
        wanted_units = UNITS_PER_THREAD * threads if threads > 1 else 1

        # The kernel gets only addresses, so these names keep the arrays alive.
        faults, sources = np.zeros(2, np.int64), {name: _readable(each) for name, each in sources.items()}
        arrays = arrays | {name: _packed(getattr(problem, name)) for name in ("flux", "mean", "cov", "origin")}
        arrays |= {name: _describe(each) for name, each in sources.items()}
        arrays |= {"faults": faults, "samples": rules.SAMPLES}
        job = _job(problem, op, wanted_units, {name: _address(each) for name, each in arrays.items()})
        kernel = Recipe("halfmax.gaussians.cpu.kernels.schedule.build", current_target(), problem.options.compute)
        launch = _Launcher(kernel, job, work, self.run)

        steps = [PREPARE, TILES] if op == RENDER else [PREPARE, TILES, GRADIENTS]
        if images >= wanted_units and job.workspace_bytes <= SCRATCH_BYTES - layout.WORKSPACE_AT:
            launch(sum(steps), range(images), 0, 1)
        else:
            batch = max(1, min(images, MAX_WORKSPACE_BYTES // job.workspace_bytes))
            _require_room(problem, job.workspace_bytes)
            workspace = np.empty(batch * job.workspace_bytes + 64, np.uint8)
            aligned = -(-_address(workspace) // 64) * 64
            for first in range(0, images, batch):
                for step in steps:
                    pieces = job.bands * job.tiles_across if step == TILES else min(gaussians, 4 * wanted_units)
                    launch(step, range(first, min(first + batch, images)), aligned, max(1, pieces))
        if faults[layout.BAD_GAUSSIAN] or (op == CHI2 and faults[layout.BAD_NUMBER]):
            explain(problem)


class _Launcher(NamedTuple):
    kernel: Recipe
    job: Job
    work_per_image: int
    run: Callable[[Plan], None]

    def __call__(self, steps: int, images: range, workspace: int, units_per_image: int) -> None:
        job = self.job
        per_unit = (ceil_div(count, units_per_image) for count in (job.gaussians, job.bands * job.tiles_across))
        share = Share(steps, images.start, workspace, units_per_image, *per_unit)
        work = 1 + WORK_PER_GAUSSIAN * job.gaussians // 10 if steps == PREPARE else self.work_per_image
        workload = Workload(
            useful_threads=max(1, len(images) * work // WORK_PER_THREAD),
            units=len(images) * units_per_image,
            units_per_task=ceil_div(WORK_PER_TASK * units_per_image, work),
        )
        self.run(build_plan(self.kernel, workload, layout.SHARE.pack(*share) + layout.JOB.pack(*job), ()))


def _job(problem: Problem, op: int, wanted_units: int, addresses: dict[str, int]) -> Job:
    (images, gaussians), vector_bytes = problem.flux.shape, current_target().vector_bytes
    bands, strips = ceil_div(problem.height, layout.BAND_ROWS), ceil_div(4 * problem.width, vector_bytes)
    widest = 4 * layout.MAX_TILE_COLUMNS // vector_bytes
    tile_strips = max(LEAST_TILE_STRIPS, min(widest, strips, images * bands * strips // wanted_units))
    piece_bytes = (min(problem.height, layout.BAND_ROWS) + layout.BLOCK_ROWS - 1) * vector_bytes
    kept_pieces = 0 if op == RENDER else bands * strips
    table_at = gaussians * layout.BOX_BYTES
    notes_at = table_at + gaussians * layout.ENTRY_BYTES
    weights_at = 64 * (1 + (notes_at + kept_pieces * layout.NOTE_BYTES) // 64)
    return Job(
        op=op,
        gaussians=gaussians,
        height=problem.height,
        width=problem.width,
        bands=bands,
        strips=strips,
        tile_strips=tile_strips,
        tiles_across=ceil_div(strips, tile_strips),
        piece_bytes=piece_bytes,
        table_at=table_at,
        notes_at=notes_at,
        weights_at=weights_at,
        workspace_bytes=weights_at + kept_pieces * piece_bytes,
        integrates=problem.options.pixel == "integrated",
        reach=problem.options.reach,
        least_variance=problem.options.least_variance,
        **addresses,
    )


def _require_room(problem: Problem, image_bytes: int) -> None:
    """Beside the images, a packed copy of each Gaussian and its derivatives."""
    needed = image_bytes + 28 * problem.cov.size + 32 * len(problem.flux)
    if needed >= CHECKED_FROM_BYTES:
        require_memory(needed, f"the shape {(*problem.leading, problem.height, problem.width)}")


def _new_gradients(problem: Problem) -> dict[str, Array]:
    return {f"d_{name}": np.empty(getattr(problem, name).shape) for name in ("flux", "mean", "cov")}


def _packed(array: Array) -> Array:
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _readable(images: Array) -> Array:
    """Booleans, long doubles and 8-bit floats are rare enough to be copied."""
    return images if images.dtype.kind in "iu" or images.dtype.type in _READABLE else images.astype(np.float64)


def _describe(images: Array) -> Array:
    return np.array(Source(_reader(current_target(), images.dtype), _address(images), *images.strides), np.int64)


@cache
def _reader(target: Target, dtype: np.dtype[Any]) -> int:
    storage = Storage(dtype.name, dtype.itemsize, not dtype.isnative)
    return function_address(Recipe("halfmax.gaussians.cpu.kernels.reader.build", target, storage), "read_piece")


def _address(array: Array) -> int:
    """The data pointer follows the object's header, as NumPy's C ABI lays down. `.ctypes` takes far longer."""
    return word_at(id(array) + object.__basicsize__).value
