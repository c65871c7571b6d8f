"""Fits two overlapping galaxies, seen through a PSF, and draws the data, the model and the residual."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.colors import PowerNorm
from scipy import optimize

from halfmax import gaussians
from halfmax.plotting import new_figure

NAMES = ["flux", "x", "y", "radius", "axis ratio", "angle"]
TRUTH = np.array([[2500, 5025.3, 8021.6, 4.0, 0.45, 0.6], [1200, 5036.1, 8027.2, 2.5, 0.7, 2.2]])
GUESS = np.array([[2000, 5024.0, 8023.0, 3.0, 0.8, 0.3], [1500, 5037.0, 8026.0, 3.0, 0.8, 1.8]])
TYPICAL_ERRORS = np.array([30, 0.03, 0.03, 0.06, 0.015, 0.03])
LIMITS = np.array([[0, 5000, 8000, 0.1, 0.05, -np.inf], [np.inf, 5060, 8048, 30, 1, np.inf]])
SHAPE, ORIGIN, SKY, NOISE = (48, 60), (5000, 8000), 20.0, 0.5

PSF_WEIGHTS = np.array([0.65, 0.28, 0.07])
PSF_OFFSETS = np.array([[0.0, 0.0], [0.2, -0.1], [-0.3, 0.2]])
PSF_COVS = np.array([[[0.8, 0.05], [0.05, 0.9]], [[3.0, -0.2], [-0.2, 2.6]], [[14.0, 0.0], [0.0, 14.0]]])


def exponential_disc(sigmas):
    """The share of the flux in round Gaussians of these sigmas, for a half-light radius of 1."""
    r = np.linspace(0.01, 8, 400)[:, None]
    weights, _ = optimize.nnls(r * np.exp(-(r**2) / (2 * sigmas**2)) / sigmas**2, (r * np.exp(-1.678 * r)).ravel())
    return weights / weights.sum()


DISC_SIGMAS = np.geomspace(0.12, 2.0, 6)
DISC_WEIGHTS = exponential_disc(DISC_SIGMAS)


def build(galaxies):
    """(flux, mean, cov) of every pair of a disc's Gaussian and the PSF's, and their derivatives by each parameter."""
    shape = (len(galaxies), len(DISC_SIGMAS), len(PSF_WEIGHTS))
    flux, mean, cov = (np.zeros(shape + own) for own in [(), (2,), (2, 2)])
    d_flux, d_mean, d_cov = (np.zeros(galaxies.shape + each.shape) for each in (flux, mean, cov))
    for n, (total, x, y, radius, ratio, angle) in enumerate(galaxies):
        major, minor = np.array([np.cos(angle), np.sin(angle)]), np.array([-np.sin(angle), np.cos(angle)])
        along, across, twist = np.outer(major, major), np.outer(minor, minor), np.outer(major, minor)
        ellipse, variances = along / ratio + across * ratio, (radius * DISC_SIGMAS[:, None, None, None]) ** 2
        shares = np.outer(DISC_WEIGHTS, PSF_WEIGHTS)
        # Convolving Gaussians multiplies their fluxes, and adds their means and their covariances.
        flux[n], mean[n], cov[n] = total * shares, np.array([x, y]) + PSF_OFFSETS, variances * ellipse + PSF_COVS
        d_flux[n, 0, n] = shares
        d_mean[n, 1, n, ..., 0] = d_mean[n, 2, n, ..., 1] = 1
        d_cov[n, 3, n] = 2 * variances * ellipse / radius
        d_cov[n, 4, n] = variances * (across - along / ratio**2)
        d_cov[n, 5, n] = variances * (1 / ratio - ratio) * (twist + twist.T)
    mixture = flux.ravel(), mean.reshape(-1, 2), cov.reshape(-1, 2, 2)
    slopes = zip((d_flux, d_mean, d_cov), mixture, strict=True)
    return mixture, [slope.reshape(galaxies.size, *each.shape) for slope, each in slopes]


def fit(data, compute):
    """The optimiser works in steps of about one sigma, which keeps its problem well scaled."""

    def galaxies_at(steps):
        return GUESS + steps.reshape(GUESS.shape) * TYPICAL_ERRORS

    def objective(steps):
        mixture, jacobian = build(galaxies_at(steps))
        value, *derivatives, _ = gaussians.chi2(
            *mixture, data, 1 / NOISE, background=SKY, origin=ORIGIN, compute=compute
        )
        gradient = sum(np.tensordot(slope, each, each.ndim) for slope, each in zip(jacobian, derivatives, strict=True))
        return value, gradient * np.tile(TYPICAL_ERRORS, len(GUESS))

    bounds = optimize.Bounds(*(((limit - GUESS) / TYPICAL_ERRORS).ravel() for limit in LIMITS))
    result = optimize.minimize(objective, np.zeros(GUESS.size), jac=True, method="L-BFGS-B", bounds=bounds)
    print(f"{compute}: chi-square {result.fun:.1f} for {data.size} pixels, after {result.nfev} evaluations")
    return galaxies_at(result.x)


def draw(figure, data, model):
    extent = np.array([ORIGIN[0], ORIGIN[0] + SHAPE[1], ORIGIN[1], ORIGIN[1] + SHAPE[0]]) - 0.5
    brightness = {"cmap": "magma", "norm": PowerNorm(0.5, -1, data.max() - SKY)}
    panels = {
        "data - sky": (data - SKY, brightness),
        "model": (model, brightness),
        "residual, in sigmas": ((data - SKY - model) / NOISE, {"cmap": "RdBu_r", "vmin": -4, "vmax": 4}),
    }
    for axes, (title, (image, style)) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        figure.colorbar(axes.imshow(image, origin="lower", extent=extent, **style), location="bottom")
        axes.set_title(title)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, nargs="?", default=Path("blended_galaxies.png"))
    picture = parser.parse_args().picture
    figure = new_figure(picture, 11, 4)

    truth = gaussians.render(*build(TRUTH)[0], SHAPE, origin=ORIGIN)
    data = truth + np.random.default_rng(0).normal(SKY, NOISE, SHAPE)
    single, half = fit(data, "float32"), fit(data, "float16")
    mixture, jacobian = build(single)
    shift = gaussians.half_precision_shift(*mixture, data, 1 / NOISE, jacobian=jacobian, background=SKY, origin=ORIGIN)

    print(f"\n{'':12}{'true':>10}{'float32':>10}{'float16':>10}{'predicted shift, sigmas':>25}")
    for name, *values, sigmas in zip(NAMES * 2, TRUTH.flat, single.flat, half.flat, shift.parameters, strict=True):
        print(f"{name:12}{''.join(f'{value:10.3f}' for value in values)}{sigmas:25.4f}")
    draw(figure, data, gaussians.render(*mixture, SHAPE, origin=ORIGIN))
    figure.savefig(picture)
    print(f"\nDrew {picture}")


if __name__ == "__main__":
    main()
