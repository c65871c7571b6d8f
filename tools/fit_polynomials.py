"""Fit the kernels' polynomials: `python tools/fit_polynomials.py > src/halfmax/core/coefficients.py`."""

import mpmath as mp
import numpy as np

mp.mp.prec = 120
POINTS = 400
LAWSON_STEPS = 300
SLACK = 2e-4  # Range reduction may overshoot its interval by about this much.


def minimax(basis, residual):
    """Lawson's method: least squares, reweighted by the error until its peaks are level."""
    weights = np.ones(len(residual))
    for _ in range(LAWSON_STEPS):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], residual * root)[0]
        weights *= np.abs(basis @ solution - residual) + 1e-300
        weights /= weights.sum()
    return solution


def fit(function, size, interval, degree, dtype, constant=None):
    """Coefficients, lowest first, and their largest error relative to `size`.

    They are rounded to `dtype` one by one, so that the later ones make up for the earlier ones' rounding.
    """
    low, high = interval
    points = [mp.mpf(float(p)) for p in low + (high - low) * np.sin(np.linspace(1e-3, np.pi / 2, POINTS)) ** 2]
    basis = np.array([[float(p**power / size(p)) for power in range(degree + 1)] for p in points])
    coefficients = [mp.mpf(constant or 0)] + [mp.mpf(0)] * degree

    def residual():
        return np.array([float((function(p) - mp.polyval(coefficients[::-1], p)) / size(p)) for p in points])

    for power in range(constant is not None, degree + 1):
        for _ in range(2):  # The second round recovers what float64 lost in the first.
            for index, change in enumerate(minimax(basis[:, power:], residual()), power):
                coefficients[index] += float(change)
        coefficients[power] = mp.mpf(float(dtype(float(coefficients[power]))))
    return [float(each) for each in coefficients], np.abs(residual()).max()


def exp2(f):
    return mp.mpf(2) ** f


def atanh_tail(z):
    return 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1)


def show(name, meaning, coefficients, error):
    print(f"\n# {meaning}; relative error {error:.1e}.\n{name} = (")
    print(*(f"    {each!r}," for each in coefficients), ")", sep="\n")


def main():
    print('"""Polynomial coefficients, lowest power first. Written by tools/fit_polynomials.py."""')
    centred, about_centred = (-0.5 - SLACK, 0.5 + SLACK), "2**f on [-1/2, 1/2]"
    show("EXP2_NARROW", about_centred, *fit(exp2, exp2, centred, 4, np.float32, constant=1))
    show("EXP2_NARROW_FROM_ZERO", "2**f on [0, 1]", *fit(exp2, exp2, (0, 1), 4, np.float32))
    show("EXP2_MEDIUM", about_centred, *fit(exp2, exp2, centred, 5, np.float32, constant=1))
    show("EXP2_SINGLE", about_centred, *fit(exp2, exp2, centred, 6, np.float32, constant=1))
    show("EXP2_DOUBLE", about_centred, *fit(exp2, exp2, centred, 11, np.float64, constant=1))
    squares, about_log = (0, (3 - 8**0.5) ** 2 + SLACK), "2 atanh(s) / s - 2, in powers of s**2"
    for name, degree, dtype in (("LOG_SINGLE", 4, np.float32), ("LOG_DOUBLE", 7, np.float64)):
        show(name, about_log, *fit(atanh_tail, lambda _: 2, squares, degree, dtype, constant=0))


if __name__ == "__main__":
    main()
