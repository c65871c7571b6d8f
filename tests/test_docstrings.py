"""Each public function has an example in its docstring, and the example gives what it shows."""

import doctest
import inspect

import numpy as np
import pytest

import halfmax as hm

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (hm, hm.special, hm.gaussians, hm.testing)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {"hm": hm, "np": np}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example)
    assert attempted and not failed
