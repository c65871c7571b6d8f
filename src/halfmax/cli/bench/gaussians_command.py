"""`halfmax bench --gaussians`: `chi2` against JAX's gradient of the dense formula, and float16 against float32."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from halfmax import gaussians
from halfmax.cli import gpus
from halfmax.cli.bench.peers import installed_peers
from halfmax.cli.bench.race_command import run_races
from halfmax.cli.bench.races import Race
from halfmax.core.formats import Array
from halfmax.verify.arrays import as_numpy, as_tensor

TOLERANCES = {"float32": 1e-4, "float16": 2e-2}
"""The error allowed in each gradient, relative to that gradient's largest entry, by compute format."""
JUDGED_IMAGES = 100
MIN_IMAGES_ON_A_GPU = 64
"""One patch would measure only the launches."""


@dataclass(frozen=True)
class Scene:
    name: str
    images: int
    side: int
    sources: int
    gaussians_per_source: int
    sigmas: tuple[float, float]

    def make(self, seed: int) -> tuple[Array, ...]:
        """The arguments of `chi2`, in float32. Each axis of each Gaussian has a sigma drawn evenly from the range."""
        rng, shape = np.random.default_rng(seed), (self.images, self.sources * self.gaussians_per_source)
        centres = rng.uniform(0.2, 0.8, (self.images, self.sources, 2)) * (self.side - 1)
        mean = centres.repeat(self.gaussians_per_source, axis=1) + rng.normal(0, 0.2, (*shape, 2))
        angle = rng.uniform(0, np.pi, shape)
        axes = np.stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)], -1).reshape(*shape, 2, 2)
        cov = (axes * rng.uniform(*self.sigmas, (*shape, 1, 2)) ** 2) @ axes.mT
        flux = rng.uniform(10, 100, shape)
        model = gaussians.render(flux, mean, cov, (self.side, self.side))
        ierr = rng.uniform(0.8, 1.2, model.shape)
        data = model + rng.normal(size=model.shape) / ierr
        return tuple(each.astype(np.float32) for each in (flux, mean, cov, data, ierr))


SCENES = (
    *(Scene(f"patch {side}x{side}", 1, side, 15, 36, (1, 20)) for side in (64, 128, 256)),
    Scene("stamp 9x9", 100_000, 9, 1, 1, (1, 2)),
)
QUICK_SCENES = (SCENES[0], replace(SCENES[-1], images=10_000))


def bench_gaussians(device: str, seed: int, quick: bool, as_json: bool) -> None:
    gpu = None if device == "cpu" else gpus.find_gpu(device)
    if gpu is None and "jax" not in installed_peers():
        print("JAX is not installed, so there is no peer: install halfmax with its [peers] extra.", file=sys.stderr)
    run_races((race for scene in (QUICK_SCENES if quick else SCENES) for race in races(scene, seed, gpu)), as_json, gpu)


def races(scene: Scene, seed: int, gpu: Any) -> Iterator[Race]:
    if gpu is not None:
        scene = replace(scene, images=max(scene.images, MIN_IMAGES_ON_A_GPU))
    arrays = scene.make(seed)
    given = arrays if gpu is None else [as_tensor(each).to(gpu) for each in arrays]
    judged = min(scene.images, JUDGED_IMAGES if scene.sources == 1 else 1)
    expected = gaussians.reference.chi2(*(each[:judged] for each in arrays))[1:4]

    def gradients(compute: str) -> Any:
        """On a GPU too, this returns only once the work is done."""
        return gaussians.chi2(*given, compute=compute)[1:4]

    def is_accurate(compute: str) -> bool:
        pairs = zip((as_numpy(each[:judged], "a gradient") for each in gradients(compute)), expected, strict=True)
        return all(abs(found - exact).max() <= TOLERANCES[compute] * abs(exact).max() for found, exact in pairs)

    case = f"{scene.images:,} x {scene.name}"
    single, half = partial(gradients, "float32"), partial(gradients, "float16")
    peers = {"jax": _jax(arrays)} if gpu is None and "jax" in installed_peers() else {}
    yield Race("float32", case, single, peers, partial(is_accurate, "float32"))
    yield Race("float16", case, half, {"float32": single}, partial(is_accurate, "float16"))


def _jax(arrays: tuple[Array, ...]) -> Callable[[], Any]:
    import jax
    import jax.numpy as jnp

    def chi2(flux: Any, mean: Any, cov: Any, data: Any, ierr: Any) -> Any:
        flux, mean, cov = flux[..., None, None], mean[:, :, None, None], cov[:, :, None, None]
        xx, xy, yy = cov[..., 0, 0], (cov[..., 0, 1] + cov[..., 1, 0]) / 2, cov[..., 1, 1]
        determinant = xx * yy - xy * xy
        f_xx, f_xy, f_yy = yy / determinant, -xy / determinant, xx / determinant
        y, x = (jnp.arange(side, dtype=data.dtype) for side in data.shape[1:])
        dx, dy = x - mean[..., 0], y[:, None] - mean[..., 1]
        vx, vy = f_xx * dx + f_xy * dy, f_xy * dx + f_yy * dy
        distance, pixel_mean = dx * vx + dy * vy, 1 + (vx * vx + vy * vy - f_xx - f_yy) / 24
        terms = flux / (2 * math.pi * jnp.sqrt(determinant)) * jnp.exp(-distance / 2) * pixel_mean
        return ((ierr * (data - jnp.where(distance <= 36, terms, 0).sum(1))) ** 2).sum()

    compiled = jax.jit(jax.value_and_grad(chi2, argnums=(0, 1, 2)))
    placed = jax.device_put(arrays, jax.devices("cpu")[0])
    return lambda: jax.block_until_ready(compiled(*placed))[1]
