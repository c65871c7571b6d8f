"""`halfmax info`."""

import importlib.metadata
import platform
from typing import Annotated, Any

import llvmlite.binding as llvm
import typer

import halfmax
from halfmax.backends.cpu.jit import cache
from halfmax.backends.cpu.targets import current_target, runnable_targets
from halfmax.cli import gpus
from halfmax.cli.console import print_json

PACKAGES = ("numpy", "ml_dtypes", "numba", "llvmlite", "torch", "triton", "jax", "onnxruntime", "scipy")


def info(
    device: Annotated[str, typer.Option(help="With cuda or cuda:N, name that GPU too.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print versions, the CPU target, the number of threads and the compile cache."""
    kernels = cache.entries()
    facts = environment(None if device == "cpu" else gpus.find_gpu(device)) | {
        "runnable targets": ", ".join(target.name for target in runnable_targets()),
        "cache": str(cache.directory()),
        "cached kernels": len(kernels),
        "cache bytes": sum(each.stat().st_size for each in kernels),
    }
    if as_json:
        print_json(facts)
    else:
        print("\n".join(f"{name:17} {value}" for name, value in facts.items()))


def environment(gpu: Any = None) -> dict[str, Any]:
    return {
        "halfmax": halfmax.__version__,
        "python": platform.python_version(),
        **{name: _version(name) for name in PACKAGES},
        "cpu": f"{platform.machine()} {llvm.get_host_cpu_name()}",
        "target": current_target().name,
        "threads": halfmax.get_num_threads(),
        **({} if gpu is None else {"card": gpus.name_of(gpu)}),
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
