"""The kernels' view of the records in `job`, and of where they lie."""

from typing import Any, NamedTuple, TypeAlias

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.records import record_reader
from halfmax.backends.cpu.simd.system import write_word
from halfmax.gaussians.cpu.job import Blend, Box, Gaussian, Job, Note, Share, Source

Spec: TypeAlias = Any
"""One of the classes in `spec`, whose attributes are compile-time constants."""


class Sample(NamedTuple):
    """A row of `rules.SAMPLES`."""

    x: float
    y: float
    laplacian: float
    share: float


class Image(NamedTuple):
    number: int
    workspace: int


share_at, job_at, source_at, sample_at = map(record_reader, (Share, Job, Source, Sample))
box_at, gaussian_at, blend_at, note_at = map(record_reader, (Box, Gaussian, Blend, Note))


@kernel
def note_fault(job: Job, kind: int) -> None:
    write_word(job.faults + 8 * kind, 1)
