"""Runs a problem of NumPy arrays: allocates its results, and shares its work among the threads."""

import struct
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from halfmax.backends.cpu.jit.loader import function_address
from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.runtime.interface import SCRATCH_BYTES, Plan, Workload, build_plan, record_struct
from halfmax.backends.cpu.runtime.launch import run_on_arrays
from halfmax.backends.cpu.runtime.thread_pool import POOL
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.targets import Target, current_target
from halfmax.core.formats import KERNEL_FORMATS, Array
from halfmax.core.layouts import ceil_div
from halfmax.core.memory import require_memory
from halfmax.gaussians import rules
from halfmax.gaussians.cpu import layout
from halfmax.gaussians.cpu.layout import CHI2, GRADIENTS, PREPARE, PULL_BACK, RENDER, TILES, Args, Operands
from halfmax.gaussians.problem import Options, Problem, raise_bad_value

# These affect only speed. Work is counted in evaluations of one Gaussian at one pixel.
WORK_PER_PIXEL, WORK_PER_GAUSSIAN = 2, 300
WORK_PER_TASK, WORK_PER_THREAD = 1 << 14, 1 << 15
UNITS_PER_THREAD = 8
MIN_TILE_STRIPS = 2
MAX_WORKSPACE_BYTES = 1 << 23
"""Images are taken in batches whose workspaces fit in this, or else one by one."""
MIN_CHECKED_BYTES = 1 << 28

_READABLE = {each.dtype.type for each in KERNEL_FORMATS}


class Cpu(NamedTuple):
    """A `units.Backend`, which by default runs on the pool's own workers."""

    threads: Callable[[], int] = lambda: POOL.threads
    run: Callable[..., None] = run_on_arrays

    def render(self, problem: Problem) -> tuple[Array, ...]:
        _require_room(problem, 4 * len(problem.flux) * problem.height * problem.width)
        model = np.empty((len(problem.flux), problem.height, problem.width), np.float32)
        return model, self._run(problem, RENDER, {"model": model}, {})

    def chi2(self, problem: Problem) -> tuple[Array, ...]:
        _require_room(problem, 0)
        images = len(problem.flux)
        results = {"value": np.empty(images), **_new_gradients(problem), "d_background": np.empty(images)}
        arrays = results | {"background": _packed(problem.background)}
        return *results.values(), self._run(problem, CHI2, arrays, {"weights": problem.ierr, "data": problem.data})

    def pull_back(self, problem: Problem, d_model: Array) -> tuple[Array, ...]:
        results = _new_gradients(problem)
        self._run(problem, PULL_BACK, results, {"weights": d_model})
        return tuple(results.values())

    def _run(self, problem: Problem, mode: int, arrays: dict[str, Array], sources: dict[str, Array]) -> Array:
        """Returns the flags of the images to redo."""
        target, flags = current_target(), np.zeros(1 + len(problem.flux), np.int64)
        sources = {name: _readable(each) for name, each in sources.items()}
        described = [struct.pack("4q", _reader(target, each.dtype), *each.strides) for each in sources.values()]
        inputs = {name: _packed(getattr(problem, name)) for name in ("flux", "mean", "cov", "origin")}
        arrays = {"flags": flags, "samples": rules.SAMPLES, **inputs, **sources, **arrays}
        shape = (*problem.flux.shape, problem.height, problem.width)
        size, launches = _launches(target, mode, problem.options, shape, self.threads(), (*arrays, "workspaces"))
        _require_room(problem, size)
        workspaces = np.empty(size, np.uint8)
        for first_image, plan in launches:
            self.run(plan, struct.pack("q", first_image) + b"".join(described), *arrays.values(), workspaces)
        if flags[0]:
            raise_bad_value(problem)
        return flags[1:]


@lru_cache(maxsize=64)
def _launches(
    target: Target, mode: int, options: Options, shape: tuple[int, ...], threads: int, operands: tuple[str, ...]
) -> tuple[int, list[tuple[int, Plan]]]:
    """The bytes of workspace to allocate, and the plans to run in turn, each with the index of its first image."""
    images, gaussians, height, width = shape
    image_work = height * width * (gaussians + WORK_PER_PIXEL) + WORK_PER_GAUSSIAN * (gaussians + 1)
    threads = min(threads, images * image_work // WORK_PER_THREAD)
    wanted_units = UNITS_PER_THREAD * threads if threads > 1 else 1
    args = _args(target, mode, options, shape, wanted_units)

    @cache
    def plan(steps: int, count: int, units_per_image: int, uses_scratch: bool) -> Plan:
        work = 1 + WORK_PER_GAUSSIAN * gaussians // 10 if steps == PREPARE else image_work
        workload = Workload(
            units=count * units_per_image,
            units_per_task=ceil_div(WORK_PER_TASK * units_per_image, work),
            useful_threads=max(1, count * work // WORK_PER_THREAD),
        )
        own = args._replace(steps=steps, units_per_image=units_per_image, uses_scratch=uses_scratch)
        slots = map(Operands._fields.index, operands)
        return build_plan(recipe(options.compute, target), workload, record_struct(Args).pack(*own), slots)

    steps = [PREPARE, TILES] if mode == RENDER else [PREPARE, TILES, GRADIENTS]
    if images >= wanted_units and args.workspace_bytes <= SCRATCH_BYTES - layout.WORKSPACE_AT:
        return 0, [(0, plan(sum(steps), images, 1, True))]
    # The images are too few or too large for one thread each, so all threads share each step.
    batch = max(1, min(images, MAX_WORKSPACE_BYTES // args.workspace_bytes))
    tiles, groups = max(1, args.bands * args.tiles_across), max(1, min(gaussians, 4 * wanted_units))
    return batch * args.workspace_bytes + 64, [
        (first, plan(step, min(batch, images - first), tiles if step == TILES else groups, False))
        for first in range(0, images, batch)
        for step in steps
    ]


def recipe(compute: str, target: Target) -> Recipe:
    return Recipe("halfmax.gaussians.cpu.kernels.schedule.build", target, compute)


def _args(target: Target, mode: int, options: Options, shape: tuple[int, ...], wanted_units: int) -> Args:
    images, gaussians, height, width = shape
    bands, strips = ceil_div(height, layout.BAND_ROWS), ceil_div(4 * width, target.vector_bytes)
    max_strips = 4 * layout.MAX_TILE_COLUMNS // target.vector_bytes
    tile_strips = max(MIN_TILE_STRIPS, min(max_strips, strips, images * bands * strips // wanted_units))
    piece_bytes = (min(height, layout.BAND_ROWS) + layout.BLOCK_ROWS - 1) * target.vector_bytes
    kept_pieces = 0 if mode == RENDER else bands * strips
    arrays = [
        (layout.Box, gaussians),
        (layout.Gaussian, gaussians),
        (layout.Blend, gaussians),
        (layout.Piece, kept_pieces),
    ]
    gaussians_at, blends_at, pieces_at, end = accumulate(record_struct(kind).size * count for kind, count in arrays)
    weights_at = 64 * (1 + end // 64)
    return Args(
        mode=mode,
        gaussians=gaussians,
        height=height,
        width=width,
        bands=bands,
        strips=strips,
        tile_strips=tile_strips,
        tiles_across=ceil_div(strips, tile_strips),
        piece_bytes=piece_bytes,
        gaussians_at=gaussians_at,
        blends_at=blends_at,
        pieces_at=pieces_at,
        weights_at=weights_at,
        workspace_bytes=weights_at + kept_pieces * piece_bytes,
        integrates=options.pixel == "integrated",
        reach=options.reach,
        min_variance=options.min_variance,
    )


def _require_room(problem: Problem, image_bytes: int) -> None:
    """Check for `image_bytes`, plus a contiguous copy of the Gaussians and their derivatives."""
    needed = image_bytes + 28 * problem.cov.size + 40 * len(problem.flux)
    if needed >= MIN_CHECKED_BYTES:
        require_memory(needed, f"the shape {(*problem.leading, problem.height, problem.width)}")


def _new_gradients(problem: Problem) -> dict[str, Array]:
    return {f"d_{name}": np.empty(getattr(problem, name).shape) for name in ("flux", "mean", "cov")}


def _packed(array: Array) -> Array:
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _readable(images: Array) -> Array:
    """Booleans, long doubles and 8-bit floats are rare enough to be copied."""
    return images if images.dtype.kind in "iu" or images.dtype.type in _READABLE else images.astype(np.float64)


@cache
def _reader(target: Target, dtype: np.dtype[Any]) -> int:
    storage = Storage(dtype.name, dtype.itemsize, not dtype.isnative)
    return function_address(Recipe("halfmax.gaussians.cpu.kernels.reader.build", target, storage), "read_piece")
