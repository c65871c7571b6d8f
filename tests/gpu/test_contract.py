"""The tests of tests/contract that apply to tensors, on the GPU."""

import importlib
from pathlib import Path

import pytest
from gpu.interpreter import HAS_GPU

IS_SAMPLED = True

ONLY_ON_A_GPU = {
    # Thousands of tiles or calls, which would take the interpreter minutes. test_loops.py has small counterparts.
    "test_a_ramp_that_raises_the_maximum_in_every_block",
    "test_drawn_shapes_and_data",
    "test_every_short_length_on_an_inner_axis",
    "test_every_width_up_to_4100",
}
ONLY_ON_THE_CPU = {
    "test_the_thread_count_changes_nothing",
    "test_a_rows_bits_do_not_depend_on_threads_or_other_rows",
    "test_a_class_out_of_range_is_refused",  # A GPU gives NaN instead.
}

LOOP_SHAPES = {
    "rows": {"whole rows"},
    "long rows": {"streamed rotated rows", "split rotated rows"},
    "short rows": {"whole rows"},
    "columns": {"whole columns"},
    "long columns": {"split columns", "streamed columns"},
    "short inner axis": {"whole columns"},
    "thin": {"split columns"},
}


@pytest.fixture(autouse=True)
def library(request, loops_run, arrays_on_gpu, few_programs):
    yield "torch"
    if "loop" in request.fixturenames:
        assert loops_run and set(loops_run) <= LOOP_SHAPES[request.node.callspec.params["loop"]]


def _applies(name, test):
    if name in ONLY_ON_A_GPU:
        return HAS_GPU
    marks = [each.args for each in getattr(test, "pytestmark", []) if each.name == "libraries"]
    return name.startswith("test_") and name not in ONLY_ON_THE_CPU and all("torch" in each for each in marks)


for _path in sorted(Path(__file__).parents[1].glob("contract/test_*.py")):
    if "onnx" not in _path.stem:
        for _name, _test in vars(importlib.import_module(f"contract.{_path.stem}")).items():
            if _applies(_name, _test):
                globals()[f"{_path.stem}__{_name.removeprefix('test_')}"] = _test
