import pytest

from halfmax.models import attention, functional, layers
from halfmax.models.huggingface import generation, loss


@pytest.fixture
def calls(monkeypatch):
    """The names of the halfmax functions that accelerated models have called, so that no test passes on stock code."""
    names = []

    def spy(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kwargs: names.append(name) or function(*args, **kwargs))

    spy(attention, "attention")
    spy(functional, "linear")
    spy(generation, "sample")
    for name in ("linear", "softmax", "log_softmax"):
        spy(layers, name)
    for name in ("cross_entropy", "linear_cross_entropy", "linear_log_prob"):
        spy(loss, name)
    return names


@pytest.fixture
def every_call(monkeypatch):
    """Kernels take every call, even where PyTorch is faster, so that they can be held to float32's tolerance."""
    monkeypatch.setattr("halfmax.models.choices.against_format", lambda dtype: None)
    monkeypatch.setattr("halfmax.models.choices.MIN_PRODUCTS", 0)


@pytest.fixture(autouse=True)
def as_on_avx2(monkeypatch):
    monkeypatch.setattr("halfmax.models.choices.NATIVE_FORMATS", ())
