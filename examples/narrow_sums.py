"""What a float16 sum costs in two well-known cases, before and after it is widened to float32."""

import numpy as np

import halfmax as hm
from halfmax import reference

OLD_KERNEL = {"compute": "float32", "accumulate": "float16", "order": 256, "dtype": "float16"}


def onnx_runtime_test():
    rng, shape = np.random.default_rng(0), (8, 16, 1500)
    y, dy = (rng.uniform(-limit, limit, shape).astype("float16") for limit in (1.02, 1))
    exact = reference.log_softmax_backward(y, dy, compute="float64")
    for name, got in [
        ("float16", reference.log_softmax_backward(y, dy, **OLD_KERNEL)),
        ("float32", hm.log_softmax_backward(y, dy)),
    ]:
        failures = hm.compare(got, exact, atol=1e-2, rtol=5e-2).failures
        print(f"ONNX Runtime's test, {name} sum: {failures} of {exact.size} elements fail")


def overflowing_denominator():
    zeros = np.zeros(70_000, "float16")
    for name, got in [("float16", reference.softmax(zeros, **OLD_KERNEL)), ("float32", hm.softmax(zeros))]:
        error = reference.ulp_error(got, reference.softmax(zeros)).max()
        print(f"70,000 zeros, {name} sum: each result is {got[0]:.4g}, {error:.2f} ULP off")


if __name__ == "__main__":
    onnx_runtime_test()
    overflowing_denominator()
