"""The ONNX standard's own node tests, at their own tolerances."""

import warnings

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases

import halfmax as hm

FUNCTIONS = {"Softmax": hm.softmax, "LogSoftmax": hm.log_softmax}


@pytest.mark.libraries("numpy")
def test_softmax_and_log_softmax_nodes():
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if case.model and len(case.model.graph.node) == 1]
    cases = [case for case in cases if case.model.graph.node[0].op_type in FUNCTIONS]
    assert len(cases) >= 27
    for case in cases:
        node = case.model.graph.node[0]
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), -1)
        for (x,), (expected,) in case.data_sets:
            got = FUNCTIONS[node.op_type](x, axis)
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape), case.name
            np.testing.assert_allclose(
                got.astype(float), expected.astype(float), case.rtol, case.atol, err_msg=case.name
            )
