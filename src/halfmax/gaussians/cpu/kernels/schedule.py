"""The kernel's entry point, as the thread pool calls it."""

import math

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.runtime.interface import Task
from halfmax.backends.cpu.simd.records import read_float, record_reader, write_record
from halfmax.gaussians.cpu.job import BAD_NUMBER, CHI2, GRADIENTS, PREPARE, SHARE_BYTES, TILES, WORKSPACE_AT, Job
from halfmax.gaussians.cpu.kernels.gradient import differentiate
from halfmax.gaussians.cpu.kernels.records import Image, Spec, job_at, note_at, note_fault, share_at
from halfmax.gaussians.cpu.kernels.spec import MixturesSpec
from halfmax.gaussians.cpu.kernels.table import prepare
from halfmax.gaussians.cpu.kernels.tiles import do_tile

task_at = record_reader(Task)


def build(compute, target):
    return [work], MixturesSpec(compute, target)


@kernel
def work(spec: Spec, task_address: int) -> None:
    task = task_at(task_address, 0)
    share, job, scratch = share_at(task.args, 0), job_at(task.args + SHARE_BYTES, 0), task.scratch
    for unit in range(task.first_unit, task.end_unit):
        place, part = divmod(unit, share.units_per_image)
        workspace = share.workspace + place * job.workspace_bytes if share.workspace else scratch + WORKSPACE_AT
        image = Image(share.first_image + place, workspace)
        first, end = part * share.gaussians_per_unit, min((part + 1) * share.gaussians_per_unit, job.gaussians)
        if share.steps & PREPARE:
            for index in range(first, end):
                prepare(job, image, index)
        if share.steps & TILES:
            end_tile = min((part + 1) * share.tiles_per_unit, job.bands * job.tiles_across)
            for number in range(part * share.tiles_per_unit, end_tile):
                do_tile(spec, job, image, number, scratch)
        if share.steps & GRADIENTS:
            for index in range(first, end):
                differentiate(spec, job, image, index)
            if (part == 0) & (job.op == CHI2):
                _add_up(job, image)


@kernel
def _add_up(job: Job, image: Image) -> None:
    chi2 = d_background = 0.0
    for piece in range(job.bands * job.strips):
        note = note_at(image.workspace + job.notes_at, piece)
        chi2, d_background = chi2 + note.chi2, d_background + note.d_background
    write_record(job.value, image.number, (chi2,))
    write_record(job.d_background, image.number, (d_background,))
    if not abs(chi2 + d_background + read_float(job.background, image.number)) < math.inf:
        note_fault(job, BAD_NUMBER)
