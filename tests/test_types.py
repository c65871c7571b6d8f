"""What a user's type checker knows. PyTorch and JAX are stood in for, since their own types take a minute to read."""

import os
import subprocess
import sys
from pathlib import Path

import halfmax as hm

# With --warn-unused-ignores, a line that is marked as an error and is not one fails.
PROGRAM = """
from typing import Any, assert_type

import jax
import torch
from numpy.typing import NDArray

import halfmax as hm


def calls(array: NDArray[Any], tensor: torch.Tensor, jax_array: jax.Array) -> None:
    assert_type(hm.softmax(array), NDArray[Any])
    assert_type(hm.softmax([1.0, 2.0]), NDArray[Any])
    assert_type(hm.softmax(tensor), torch.Tensor)
    assert_type(hm.log_softmax(jax_array), jax.Array)
    assert_type(hm.logsumexp(tensor), torch.Tensor)
    assert_type(hm.logsumexp(tensor, return_sign=True), tuple[torch.Tensor, torch.Tensor])
    assert_type(hm.cross_entropy(tensor, [0], reduction="sum"), torch.Tensor)
    assert_type(hm.attention(tensor, tensor, tensor), torch.Tensor)
    hm.cross_entropy(tensor, [0], reduction="batchmean")  # type: ignore[arg-type]
    hm.softmax(array, tempreature=2)  # type: ignore[call-arg]
"""
CONFIG = """
[mypy]
warn_unused_ignores = True
follow_imports = silent
ignore_missing_imports = True
[mypy-numba.*,llvmlite.*,triton.*,matplotlib.*,transformers.*,rich.*,halfmax.backends.*]
follow_imports = skip
"""


def test_a_tensor_gives_a_tensor_and_a_wrong_option_is_rejected(tmp_path):
    files = {"program.py": PROGRAM, "mypy.ini": CONFIG}
    files |= {"torch/__init__.pyi": "class Tensor: ...", "jax/__init__.pyi": "class Array: ..."}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    environment = os.environ | {"MYPYPATH": f"{tmp_path}{os.pathsep}{Path(hm.__file__).parents[1]}", "PYTHONPATH": ""}
    command = [sys.executable, "-m", "mypy", "program.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
