"""The kernel's entry point, as the thread pool calls it."""

from halfmax.backends.cpu.jit.functions import Kernel, kernel
from halfmax.backends.cpu.runtime.interface import Task
from halfmax.backends.cpu.simd.records import record_reader, write_record
from halfmax.backends.cpu.simd.system import read_constant, write_word
from halfmax.backends.cpu.targets import Target
from halfmax.gaussians import rules
from halfmax.gaussians.cpu.kernels.config import Config, Image, args_at, operands_at, piece_at
from halfmax.gaussians.cpu.kernels.gradient import differentiate
from halfmax.gaussians.cpu.kernels.table import prepare
from halfmax.gaussians.cpu.kernels.tiles import do_tile
from halfmax.gaussians.cpu.layout import CHI2, GRADIENTS, PREPARE, TILES, WORKSPACE_AT, Args

_task_at, _is_safe_chi2 = record_reader(Task), kernel(rules.is_safe_chi2)


def build(compute: str, target: Target) -> tuple[list[Kernel], Config]:
    return [work], Config(compute, target)


@kernel
def work(config: Config, task_address: int) -> None:
    """A unit is an equal share of one image's Gaussians and of its tiles."""
    task = _task_at(task_address, 0)
    args, operands = args_at(task.args, 0), operands_at(task.operands, 0)
    tiles, shares = args.bands * args.tiles_across, args.units_per_image
    gaussians_each, tiles_each = -(-args.gaussians // shares), -(-tiles // shares)
    for unit in range(task.first_unit, task.end_unit):
        in_batch, share = divmod(unit, shares)
        number, workspace = read_constant(task.scalars) + in_batch, task.scratch + WORKSPACE_AT
        if not args.uses_scratch:
            workspace = ((operands.workspaces + 63) & -64) + in_batch * args.workspace_bytes
        gaussians, blends = workspace + args.gaussians_at, workspace + args.blends_at
        pieces, weights, redo_flag = (
            workspace + args.pieces_at,
            workspace + args.weights_at,
            operands.flags + 8 * (1 + number),
        )
        image = Image(number, workspace, gaussians, blends, pieces, weights, redo_flag, task.scalars + 8, operands)
        first, end = share * gaussians_each, min((share + 1) * gaussians_each, args.gaussians)
        if args.steps & PREPARE:
            for index in range(first, end):
                prepare(args, image, index)
        if args.steps & TILES:
            for tile in range(share * tiles_each, min((share + 1) * tiles_each, tiles)):
                do_tile(config, args, image, tile, task.scratch)
        if args.steps & GRADIENTS:
            for index in range(first, end):
                differentiate(config, args, image, index)
            if (share == 0) & (args.mode == CHI2):
                _add_up_pieces(args, image)


@kernel
def _add_up_pieces(args: Args, image: Image) -> None:
    chi2 = d_background = max_ierr = 0.0
    for index in range(args.bands * args.strips):
        piece = piece_at(image.pieces, index)
        chi2, d_background = chi2 + piece.chi2, d_background + piece.d_background
        max_ierr = max(max_ierr, piece.max_ierr)
    write_record(image.operands.value, image.number, (chi2,))
    write_record(image.operands.d_background, image.number, (d_background,))
    if not _is_safe_chi2(chi2, max_ierr):
        write_word(image.redo_flag, 1)
