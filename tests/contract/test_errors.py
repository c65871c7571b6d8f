import numpy as np
import pytest
from numpy.exceptions import AxisError

import halfmax as hm

X = np.ones((2, 3), "float32")


def assert_refused(arguments, error, message, with_out=True):
    out = np.full((2, 3), 7, "float32") if with_out else None
    hm.softmax(X, 1, out=X.copy() if with_out else None)  # It equals some bad calls, and must not vouch for them.
    with pytest.raises(error, match=message):
        hm.softmax(**{"x": X, "out": out} | arguments)
    assert not with_out or (out == 7).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"axis": 2}, AxisError, "axis 2 .* -2 to 1"),
        ({"axis": (0, -3)}, AxisError, "axis -3"),
        ({"axis": (1, -1)}, ValueError, "repeated axis"),
        ({"axis": 1.0}, TypeError, "axis is 1.0"),
        ({"axis": True}, TypeError, "axis is True"),
        ({"axis": 0, "dim": 0}, TypeError, "two names"),
        ({"where": np.ones(2, bool)}, ValueError, r"where has shape \(2,\)"),
        ({"where": np.ones((4, 2, 3), bool)}, ValueError, "where has shape"),
        ({"where": np.ones(3)}, TypeError, "where holds .*float64"),
        ({"where": np.ma.array([True] * 3)}, TypeError, "MaskedArray with a mask"),
        ({"temperature": 0}, ValueError, "temperature is 0"),
        ({"temperature": -1.0}, ValueError, "temperature is -1"),
        ({"temperature": np.inf}, ValueError, "temperature is inf"),
        ({"temperature": np.nan}, ValueError, "temperature is nan"),
        ({"temperature": "2"}, TypeError, "temperature is '2'"),
        ({"temperature": np.ones(3)}, TypeError, "temperature"),
        ({"alpha": 1j}, TypeError, "alpha is 1j"),
        ({"alpha": np.nan}, ValueError, "alpha is nan"),
        ({"beta": 0.5, "out": None}, ValueError, "beta is 0.5.*out="),
        ({"dtype": "int32"}, TypeError, "dtype is 'int32'; accepted: float16"),
        ({"dtype": "half-ish"}, TypeError, "dtype is 'half-ish'"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(arguments, error, message, library):
    assert_refused(arguments, error, message, with_out=library != "jax")


@pytest.mark.libraries("numpy", "torch")
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dtype": "float16"}, ValueError, "dtype is float16, but out is float32"),
        ({"out": np.empty((3, 2), "float32")}, ValueError, r"out has shape \(3, 2\)"),
        ({"out": np.empty((2, 3), "int32")}, TypeError, "format of out"),
        ({"out": np.lib.stride_tricks.as_strided(X.copy(), strides=(0, 4))}, ValueError, "share memory"),
        ({"out": np.lib.stride_tricks.as_strided(X.copy(), strides=(4, 4))}, ValueError, "share memory"),
        ({"out": [[0.0] * 3] * 2}, TypeError, "out is a list"),
    ],
)
def test_a_bad_out(arguments, error, message):
    assert_refused(arguments, error, message)


@pytest.mark.libraries("numpy")
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X.astype(complex)}, TypeError, "x holds complex128"),
        ({"x": X.astype(str)}, TypeError, "x holds <U"),
        ({"x": X.astype(object)}, TypeError, "x holds object"),
        ({"x": None}, TypeError, "x holds object"),
        ({"x": X.astype("float8_e4m3fn")}, TypeError, "format of x is 'float8_e4m3fn'"),
        ({"x": np.ma.array(X)}, TypeError, "where="),
        ({"x": [[1, 2], [3]]}, ValueError, "x is not a rectangular"),
        ({"out": np.broadcast_to(X, X.shape)}, ValueError, "read-only"),
    ],
)
def test_bad_numpy_arrays(arguments, error, message):
    assert_refused(arguments, error, message)


def test_gradients_must_have_one_shape():
    with pytest.raises(ValueError, match=r"dy has shape \(3,\)"):
        hm.softmax_backward(X, X[0])
    with pytest.raises(TypeError, match="dy holds object"):
        hm.softmax_backward(X, None)


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError)])
@pytest.mark.libraries("numpy")
def test_bad_thread_counts(count, error):
    with pytest.raises(error, match="number of threads"):
        hm.set_num_threads(count)
