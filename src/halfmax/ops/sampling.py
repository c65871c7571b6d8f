"""Drawing one class from each row of logits, after top-k, top-p and min-p filters."""

import math
from functools import partial
from types import EllipsisType
from typing import Any, NoReturn

import numpy as np

from halfmax.core import arguments, loss_arguments
from halfmax.core.arguments import TEMPERATURE_LIMIT, Shape, alias
from halfmax.core.array_types import ArrayT, Numbers
from halfmax.core.declaration import WHERE, Op, Operand, declare
from halfmax.core.scalars import Scalars
from halfmax.frontends import Frontend, frontend_for
from halfmax.frontends.randomness import Uniform, from_float64
from halfmax.frontends.symbolic import traceable
from halfmax.ops.sampling_formula import by_onnx_topk, by_sort, sample_formula

_RANGES = {
    "temperature": (TEMPERATURE_LIMIT, f"0, or from {1 / TEMPERATURE_LIMIT:g} to {TEMPERATURE_LIMIT:g}"),
    "top_k": (math.inf, "an int that is not negative, with 0 for no limit"),
    "top_p": (1.0, "from 0 to 1"),
    "min_p": (1.0, "from 0 to 1"),
    "uniform": (1 - 2.0**-53, "at least 0 and below 1"),
}
"""For each setting, its largest value and the words for its range. The least is 0."""


@traceable
def sample(
    logits: ArrayT | Numbers,
    axis: int = -1,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    where: Any = None,
    rng: Any = None,
    uniform: Any = None,
    keep_ties: bool = False,
    dim: int | EllipsisType = ...,
) -> ArrayT:
    """One class for each row, drawn from softmax(logits / temperature) after the filters.

    Classes are ranked by logit, and ties by lower index. The filters apply in the order below. Each of them, and the
    temperature, may be one number or an array with one for each row.

    Args:
        logits: float16, bfloat16, float32 or float64, in any layout.
        axis: The axis of the classes. `dim` is another name for it.
        temperature: 0 takes the first class in rank.
        top_k: Keeps the first k classes. 0 keeps all.
        top_p: Keeps the fewest of those whose renormalised probabilities sum to at least this, and always one.
        min_p: Keeps the classes that are at least this many times as likely as the first.
        where: Booleans that broadcast to `logits`. A class with False is never drawn, whatever it holds.
        rng: A seed, a NumPy or PyTorch generator, or a JAX key. By default `torch.manual_seed` governs tensors and
            `np.random.seed` NumPy arrays. JAX arrays have no default.
        uniform: In place of `rng`, a number u in [0, 1) for each row. The result is the first kept class, in index
            order, whose cumulative probability exceeds u.
        keep_ties: Lets `top_k` also keep every class that ties with the k-th, as transformers does.

    Returns:
        Integers in the shape of `logits` without `axis`. A row with NaN or +inf, or with no class left, raises
        ValueError. On a GPU and under a compiler it gives the number of classes instead, as does a bad setting.

    >>> hm.sample(np.float16([[0, 9, 9], [5, 1, 4]]), top_k=2, uniform=[0.25, 0.99])
    array([1, 2])
    """
    frontend = frontend_for(logits)
    x = frontend.as_floats(logits, "logits", None)
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    if not (type(axis) is int and -x.ndim <= axis < x.ndim):
        axis = loss_arguments.class_axis(axis, x.ndim)
    shape = list(x.shape)
    classes, rows = shape.pop(axis), tuple(shape)
    if classes == 0 and 0 not in rows:
        raise ValueError(f"logits has shape {tuple(x.shape)}, with no classes along axis {axis}; a row needs one")

    temperature, temperatures = _setting(frontend, "temperature", temperature, 1.0, x, rows)
    top_k, top_ks = _setting(frontend, "top_k", top_k, 0.0, x, rows)
    top_p, top_ps = _setting(frontend, "top_p", top_p, 1.0, x, rows)
    min_p, min_ps = _setting(frontend, "min_p", min_p, 0.0, x, rows)
    if temperature == 0:
        temperature, top_k, top_ks, keep_ties = 1.0, 1.0, None, False
    scalars = Scalars(temperature, top_k=top_k, top_p=top_p, min_p=min_p)

    u: Uniform
    if uniform is None:
        u = frontend.random_uniform(rng, rows, x)
    elif rng is not None:
        raise TypeError("rng and uniform are two sources of the random numbers; pass one")
    else:
        values = _per_row(frontend, "uniform", uniform, x, rows)
        u = from_float64(frontend, values, x) if isinstance(values, np.ndarray) else (values, None, None)
    inputs = (x, where, temperatures, top_ks, top_ps, min_ps, *u)
    (index,) = frontend.apply(SAMPLE, inputs, axis, scalars, ("index",), None, None, False, (int(bool(keep_ties)),))

    drawn = frontend.extremes(index)
    if drawn is not None and drawn[1] == classes:
        _explain(index, classes, dict(zip(_RANGES, inputs[2:], strict=False)))
    return index


def _explain(index: Any, classes: int, settings: dict[str, Any]) -> NoReturn:
    """Raise for the first row that has no class."""
    for name, values in settings.items():
        if values is not None:
            _check_values(name, values)
    row = ", ".join(map(str, np.argwhere(np.array(index.tolist()) == classes)[0]))
    raise ValueError(
        f"{f'row {row} of ' if row else ''}logits holds NaN or +inf, or has no class left; "
        "accepted: finite logits and -inf, with at least one finite logit that `where` keeps"
    )


def _setting(frontend: Frontend, name: str, value: Any, default: float, x: Any, rows: Shape) -> tuple[float, Any]:
    """A setting as a number for the whole call, and as an array with one for each row or else None."""
    if value is None:
        return default, None
    if type(value) is int or (type(value) is float and name != "top_k"):
        _check_range(name, value)
        return float(min(value, 1 << 62) if name == "top_k" else value), None
    values = _per_row(frontend, name, value, x, rows)
    if not isinstance(values, np.ndarray):
        return default, values
    if values.ndim == 0:
        return _setting(frontend, name, int(values) if name == "top_k" else float(values), default, x, rows)
    return default, frontend.from_host(values, x)


def _per_row(frontend: Frontend, name: str, value: Any, x: Any, rows: Shape) -> Any:
    """A checked float64 NumPy array; or a float32 or float64 array of the logits' library, which the kernel checks."""
    framework = frontend.FRAMEWORK
    if framework.xp.__name__ == "torch" and framework.xp.compiler.is_compiling() and not framework.xp.is_tensor(value):
        # Dynamo cannot read a NumPy array's dtype.
        value = framework.xp.as_tensor(value, dtype=None if name == "top_k" else framework.widest(x), device=x.device)
    is_numpy = framework.xp is np or frontend_for(value) is not frontend
    values = arguments.plain_array(value, name) if is_numpy else value
    dtype = values.dtype.type.__name__ if is_numpy else str(values.dtype)
    if "int" not in dtype and (name == "top_k" or "float" not in dtype):
        shown = f"is {value!r}" if values.ndim == 0 and is_numpy else f"holds {dtype} data"
        raise TypeError(f"{name} {shown}; accepted: {'an int' if name == 'top_k' else 'a number'}, or one for each row")
    if values.ndim and tuple(values.shape) != rows:
        raise ValueError(f"{name} has shape {tuple(values.shape)}; accepted: one number, or the rows' shape, {rows}")
    if is_numpy:
        values = np.asarray(values, np.float64)
        _check_values(name, values)
        return values
    is_ready = dtype.endswith(("float32", "float64"))
    return frontend.as_floats(values if is_ready else framework.cast(values, framework.widest(x)), name, x)


def _check_values(name: str, values: Any) -> None:
    for extreme in frontend_for(values).extremes(values) or ():
        _check_range(name, extreme)


def _check_range(name: str, value: float) -> None:
    if not 0 <= value <= _RANGES[name][0] or (name == "temperature" and 0 < value < 1 / TEMPERATURE_LIMIT):
        raise ValueError(f"{name} is or holds {value!r}; accepted: {_RANGES[name][1]}")


SAMPLE = declare(
    Op(
        "sample",
        inputs=(
            Operand("x"),
            WHERE,
            *[Operand(name, "row", optional=True) for name in ("temperatures", "top_ks", "top_ps", "min_ps")],
            Operand("uniform", "row"),
            *[Operand(name, "row", optional=True) for name in ("uniform_middle", "uniform_low")],
        ),
        outputs=(Operand("index", "row", "unchecked_index"),),
        scalars=("temperature", "top_k", "top_p", "min_p"),
        options=("keep_ties",),
        formula=partial(sample_formula, by_sort),
        onnx_formula=partial(sample_formula, by_onnx_topk),
        kernel=None,
        planner="halfmax.backends.cpu.sampling.plan:plan_sample",
    )
)
