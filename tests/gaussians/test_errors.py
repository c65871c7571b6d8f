import numpy as np
import pytest
from gaussians.scenes import FAULTS, assert_follows_reference, covariances, with_fault

from halfmax import gaussians
from halfmax.gaussians import reference

ONE = {"flux": [1.0], "mean": [[1.0, 2.0]], "cov": [np.eye(2)]}


@pytest.mark.parametrize(("name", "index", "value", "message"), FAULTS)
def test_a_bad_value_is_named_with_its_index(name, index, value, message):
    arguments = with_fault(name, index, value)
    for functions in [gaussians] if "float64" in message else [gaussians, reference]:
        with pytest.raises(ValueError, match=message):
            functions.chi2(**arguments)
    if name in ONE:
        with pytest.raises(ValueError, match=message):
            gaussians.render(*map(arguments.get, ONE), (5, 6))


def test_the_narrowest_gaussians_are_accepted():
    assert_follows_reference(([1], [[1.2, 1.4]], np.float32([0.01 * np.eye(2)])), (3, 3))
    assert_follows_reference(([1], [[1.02, 1]], [covariances(0.05, 0.01, 0.3)]), (3, 3), pixel="point")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"flux": 1.0}, ValueError, r"flux has shape \(\)"),
        ({"mean": [1.0, 2.0]}, ValueError, r"mean has shape \(2,\); it must be \(..., 1, 2\), as flux has shape"),
        ({"cov": np.ones((1, 3))}, ValueError, r"cov has shape \(1, 3\)"),
        ({"data": np.ones(4)}, ValueError, r"data has shape \(4,\)"),
        ({"ierr": np.ones((4, 3))}, ValueError, r"ierr has shape \(4, 3\); it must be \(..., 3, 4\)"),
        ({"origin": 0}, ValueError, r"origin has shape \(\)"),
        ({"flux": np.ones((2, 1)), "data": np.ones((3, 3, 4))}, ValueError, r"do not agree: flux \(2,\), data \(3,\)"),
        ({"background": np.ones((3, 4))}, ValueError, r"do not agree: background \(3, 4\)"),
        ({"mean": [[1, 2], [3]]}, ValueError, "mean is not a rectangular array"),
        ({"origin": (0.5, 0)}, TypeError, "origin holds float64"),
        ({"flux": [1j]}, TypeError, "flux holds complex128"),
        ({"data": None}, TypeError, "data holds object"),
        ({"data": np.ma.ones((3, 4))}, TypeError, "data is or holds a MaskedArray.*ierr=0"),
        ({"pixel": "centre"}, ValueError, "pixel is 'centre'; accepted: 'integrated', 'point'"),
        ({"compute": "float64"}, ValueError, "compute is 'float64'"),
        ({"cutoff": 0}, ValueError, "cutoff is 0"),
        ({"cutoff": np.nan}, ValueError, "cutoff is nan"),
        ({"cutoff": "6"}, TypeError, "cutoff is '6'"),
        ({"data": np.broadcast_to(1.0, (10**7, 10**7)), "ierr": 1}, MemoryError, r"the shape \(10000000, 10000000\)"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        gaussians.chi2(**ONE | {"data": np.ones((3, 4)), "ierr": np.ones((3, 4))} | changes)


@pytest.mark.parametrize("shape", [9, (9,), (2, 9, 9), (9, -1), (9.0, 9), (2**62, 0), "99", None])
def test_a_bad_shape(shape):
    with pytest.raises(ValueError, match=r"shape is .*accepted: \(H, W\)"):
        gaussians.render(**ONE, shape=shape)


def test_an_image_too_large_for_memory():
    for functions in (gaussians, reference):
        with pytest.raises(MemoryError, match="MiB of memory"):
            functions.render(**ONE, shape=(10**7, 10**7))
