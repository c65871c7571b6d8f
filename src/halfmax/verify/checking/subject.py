"""The kernel under test, and the faults that any one call can show."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from halfmax.core.formats import Array, Format, format_of
from halfmax.verify.arrays import as_numpy
from halfmax.verify.checking.libraries import LAYOUTS, Library, lay_out
from halfmax.verify.checking.ops import Inputs, Op
from halfmax.verify.checking.trial import Trial
from halfmax.verify.checking.verdict import Example, Finding


class Refused(Exception):
    """The kernel raised, or returned something that is not a result."""

    def __init__(self, evidence: str, example: Example) -> None:
        super().__init__(evidence)
        self.finding = Finding("raises", evidence, example)


class Subject:
    def __init__(self, kernel: Callable[..., Any], op: Op, dtype: Format, library: Library) -> None:
        self.kernel, self.op, self.dtype, self.library = kernel, op, dtype, library
        self.judged_as = dtype
        """The format that results are judged in. A probe lowers it if they turn out to be rounded to a narrower one."""
        self.returned: Format | None = None
        self.modification: Finding | None = None
        self._memory: list[Any] = []
        self._arguments: list[Any] = []

    def run(self, inputs: Inputs, layouts: tuple[str, ...] | None = None, *, refill: bool = False) -> Trial:
        """Call the kernel on a copy of `inputs`. `refill` passes the last call's arrays with new contents."""
        inputs = tuple(each if each.dtype.kind == "i" else self.dtype.round(each) for each in inputs)
        layouts = layouts or ("packed",) * len(inputs)
        example = Example(dict(zip(self.op.arguments, inputs, strict=True)), layouts)
        tables = [each.reshape(len(each), -1) for each in inputs]  # Targets are laid out as a column.
        placements = [LAYOUTS[name](*table.shape) for name, table in zip(layouts, tables, strict=True)]
        originals = [lay_out(*pair) for pair in zip(tables, placements, strict=True)]

        with self.library.scope(self.dtype), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The inputs are meant to overflow.
            uploads = [self.library.upload(each) for each in originals]
            if refill and self.library.mutable:
                for memory, upload in zip(self._memory, uploads, strict=True):
                    memory[...] = upload
            else:
                self._memory = uploads
                self._arguments = list(map(self.library.view, uploads, [each.shape for each in tables], placements))
                if self.op.has_target:
                    self._arguments[-1] = self._arguments[-1][:, 0]
            try:
                # The kernel may reuse its buffer, so copy it. A GPU raises its errors only at this copy.
                result = np.array(as_numpy(self.kernel(*self._arguments), "the result"), order="C")
            except Exception as error:
                raise Refused(f"{example.summary()} raised {type(error).__name__}: {error}", example) from error

        self._watch_inputs(originals, example)
        return Trial(self.op, self.judged_as, inputs, layouts, self._as_table(result, example))

    def _watch_inputs(self, originals: list[Array], example: Example) -> None:
        for name, before, memory in zip(self.op.arguments, originals, self._memory, strict=True):
            if not self.modification and as_numpy(memory, name).tobytes() != before.tobytes():
                evidence = f"{name} held other values after a call on {example.summary()}"
                self.modification = Finding("modifies-input", evidence, example)

    def _as_table(self, result: Array, example: Example) -> Array:
        rows, width = example.shape
        shapes = [(rows,), (rows, 1)] if self.op.per_row else [(rows, width)]
        returned = format_of(result.dtype)
        if returned is None or result.shape not in shapes:
            raise Refused(
                f"{example.summary()} gave {result.dtype} of shape {result.shape}, not floats of shape {shapes[0]}",
                example,
            )
        self.returned = returned
        return self.judged_as.round(result).reshape(rows, -1)
