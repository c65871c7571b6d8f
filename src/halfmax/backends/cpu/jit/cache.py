"""Compiled code on disk. An entry is used only if all that went into it is unchanged and its bytes are whole."""

import contextlib
import hashlib
import importlib.metadata
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite

from halfmax.backends.cpu.targets import HOST_SYSTEM

_PACKAGE = Path(__file__).parents[3]
_SOURCES = ("core/*.py", "backends/cpu/**/*.py", "gaussians/rules.py", "gaussians/cpu/**/*.py")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("HALFMAX_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # Only now, so that a bare checkout runs on a machine that lacks it.

    return Path(platformdirs.user_cache_dir("halfmax"))


def entries() -> list[Path]:
    return sorted(directory().glob("*.kernel"))


def key_of(description: str) -> bytes:
    return hashlib.sha256(f"{_SOURCES_AT_IMPORT} {_toolchain()} {description}".encode()).digest()


def fetch(description: str, build: Callable[[], bytes]) -> bytes:
    """The code for `description`: from the disk, or else built and, if the disk allows, stored."""
    key = key_of(description)
    path = directory() / f"{key.hex()[:32]}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(key, stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    code = build()
    with contextlib.suppress(OSError):
        # The kernels are imported late, so they may be newer than the sources that the key stands for.
        if _source_digest() == _SOURCES_AT_IMPORT:
            _write_atomically(path, _checksum(key, code) + code)
    return code


def _checksum(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def _source_digest() -> str:
    digest = hashlib.sha256()
    for pattern in _SOURCES:
        for source in sorted(_PACKAGE.glob(pattern)):
            digest.update(source.read_bytes())
    return digest.hexdigest()


@cache
def _toolchain() -> str:
    return f"{importlib.metadata.version('numba')} {llvmlite.__version__} {HOST_SYSTEM} {object.__basicsize__}"


_SOURCES_AT_IMPORT = _source_digest()
