"""Compiled code on disk. An entry is used only if all that went into it is unchanged and its checksum is right."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite

from halfmax.backends.cpu.jit import sources
from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.targets import HOST_SYSTEM

_COMPILER = "halfmax.backends.cpu.jit.machine_code"
_CHECKSUM_BYTES = hashlib.sha256().digest_size

# Read now, so that keys describe the code that this process runs even if the files are edited later.
_MODULES = sources.read_modules()


def directory() -> Path:
    if chosen := os.environ.get("HALFMAX_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # Imported late, so that a checkout runs without it if HALFMAX_CACHE_DIR is set.

    return Path(platformdirs.user_cache_dir("halfmax"))


def entries() -> list[Path]:
    return sorted(directory().glob("*.kernel"))


def key_of(recipe: Recipe) -> bytes:
    digests = [_index()[name][0] for name in _dependencies(recipe)]
    return hashlib.sha256(f"{digests} {_toolchain()} {recipe!r}".encode()).digest()


def fetch(recipe: Recipe, build: Callable[[], bytes]) -> bytes:
    """The recipe's code: from the disk, or else built and, if the disk allows, stored."""
    key = key_of(recipe)
    if (code := _read(key, "kernel")) is None:
        code = build()
        # `build` imports the kernel's modules only now. If they were edited meanwhile, the key does not describe it.
        with contextlib.suppress(OSError):
            now = sources.read_modules()
            if all(now.get(name) == _MODULES.get(name) for name in _dependencies(recipe)):
                _write(key, "kernel", code)
    return code


def _dependencies(recipe: Recipe) -> list[str]:
    roots = [_COMPILER, recipe.builder.rpartition(".")[0], *recipe.imports]
    variant_module = type(recipe.variant).__module__
    return sources.dependencies(_index(), [*roots, variant_module] if variant_module in _index() else roots)


@functools.cache
def _index() -> sources.Index:
    """Parsing every module is slow, so the result is cached too, under a hash of the raw files."""
    files = [f"{name} {len(source)} ".encode() + source for name, source in sorted(_MODULES.items())]
    key = hashlib.sha256(b"".join([sys.version.encode(), *files])).digest()
    if (stored := _read(key, "index")) is None:
        stored = json.dumps(sources.index_of(_MODULES)).encode()
        _write(key, "index", stored)
    return json.loads(stored)


@functools.cache
def _toolchain() -> str:
    versions = sys.version_info[:2], importlib.metadata.version("numba"), llvmlite.__version__
    return f"{versions} {HOST_SYSTEM} {object.__basicsize__}"


def _read(key: bytes, kind: str) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = _path(key, kind).read_bytes()
        if stored[:_CHECKSUM_BYTES] == hashlib.sha256(key + stored[_CHECKSUM_BYTES:]).digest():
            return stored[_CHECKSUM_BYTES:]
    return None


def _write(key: bytes, kind: str, content: bytes) -> None:
    """Atomic, so that processes can share the cache without a lock."""
    path = _path(key, kind)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(key + content).digest() + content)
            draft.replace(path)


def _path(key: bytes, kind: str) -> Path:
    return directory() / f"{key.hex()[:32]}.{kind}"
