"""Reading arrays from .npy, .npz, .safetensors and raw files. Nothing is ever unpickled."""

import io
import json
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib import format as npy
from safetensors import SafetensorError, safe_open

from halfmax.core.arguments import Shape
from halfmax.core.formats import BFLOAT16, Array, format_of

try:
    from lzma import LZMAError
except ImportError:  # Python can be built without it, and `zipfile` then raises this instead.
    LZMAError = RuntimeError  # type: ignore[assignment, misc]

Loaders: TypeAlias = dict[str | None, Callable[[], Array]]
"""A file's arrays by name, each read when called. The one array of a .npy or raw file is named None."""

_PICKLES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle")
_NPY_HEADER_LIMIT = 1 << 14
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}


class MissingDtypeError(ValueError):
    """The file does not record its format, and none was given."""


class _Layout(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape
    order: Any = "C"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check_fills(self, found: int) -> None:
        if min(self.shape, default=0) < 0:
            raise ValueError(f"shape is {self.shape}; no length may be negative")
        if found != self.nbytes:
            problem = "truncated" if found < self.nbytes else "too long"
            raise ValueError(
                f"{problem}: {self.dtype.name} of shape {self.shape} takes {self.nbytes:,} bytes, "
                f"but there are {found:,}"
            )


def read_array(path: str | Path, *, key: str | None = None, dtype: Any = None, shape: Shape | None = None) -> Array:
    """The file's only array, or the one named `key`: read-only, and memory-mapped unless it is compressed.

    `dtype` and `shape` supply what the file does not record; see `open_arrays`.
    """
    return only_array(open_arrays(path, key=key, dtype=dtype, shape=shape), path)()


def open_arrays(path: str | Path, *, key: str | None = None, dtype: Any = None, shape: Shape | None = None) -> Loaders:
    """The file's arrays, or only `key` if they have names. The suffix tells the kind; any other is raw.

    A raw file needs `dtype`, and is flat without `shape`. NumPy cannot record bfloat16 or the 8-bit formats,
    so `dtype` also says what the opaque bytes, or integers of that width, in a .npy or .npz stand for.
    Opaque elements of two bytes are read as bfloat16 by default.
    """
    file, given = Path(path), None if dtype is None else _parse_dtype(dtype)
    suffix = file.suffix.lower()
    with _naming(file):
        if not file.is_file():
            raise OSError("not a regular file") if file.exists() else FileNotFoundError("no such file")
        if suffix in _PICKLES:
            raise ValueError("a pickle can run code, so it is never read; save as .safetensors or .npy")
        if suffix == ".npz":
            loaders = _npz_loaders(file, given)
        elif suffix == ".safetensors":
            loaders = _safetensors_loaders(file)
        elif suffix == ".npy":
            return {None: partial(_read_npy, file, given)}
        else:
            return {None: partial(_read_raw, file, given, shape)}
        if not loaders:
            raise ValueError("it holds no arrays")
        if key is not None and key not in loaders:
            raise ValueError(f"it has no array named {key!r}; it holds {list_names(loaders)}")
    return loaders if key is None else {key: loaders[key]}


def only_array(loaders: Loaders, path: str | Path) -> Callable[[], Array]:
    if len(loaders) > 1:
        raise ValueError(f"{path} holds {len(loaders)} arrays; choose one by its key: {list_names(loaders)}")
    return next(iter(loaders.values()))


def list_names(names: Iterable[str | None], limit: int = 6) -> str:
    """The first few names, for a one-line message."""
    quoted = sorted(map(repr, names))
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")


def _read_raw(file: Path, dtype: np.dtype[Any] | None, shape: Shape | None) -> Array:
    with _naming(file):
        if dtype is None:
            raise MissingDtypeError("not .npy, .npz or .safetensors, so it is a raw dump and needs a dtype")
        size = file.stat().st_size
        layout = _Layout(dtype, (-(-size // dtype.itemsize),) if shape is None else tuple(shape))
        layout.check_fills(size)
        return _mapped(file, 0, layout)


def _read_npy(file: Path, dtype: np.dtype[Any] | None) -> Array:
    with _naming(file), file.open("rb") as stream:
        return _mapped(file, *_npy_header(stream, file.stat().st_size, dtype))


def _npy_header(stream: IO[bytes], size: int, given: np.dtype[Any] | None) -> tuple[int, _Layout]:
    """Where the data starts, and its layout, checked against the `size` of the whole."""
    start = stream.read(_NPY_HEADER_LIMIT)
    # NumPy writes float8_e5m2 with a type code that it then refuses to read.
    is_e5m2 = b"'descr': '<f1'" in start.partition(b"\n")[0]
    header = io.BytesIO(start.replace(b"'<f1'", b"'|V1'", 1) if is_e5m2 else start)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, stored = read(header)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"truncated, or not .npy data: {str(error)[:120]}") from None
    dtype = np.dtype("float8_e5m2") if is_e5m2 else _meaning(stored, given)
    layout = _Layout(dtype, shape, "F" if fortran else "C")
    layout.check_fills(size - header.tell())
    return header.tell(), layout


def _meaning(stored: np.dtype[Any], given: np.dtype[Any] | None) -> np.dtype[Any]:
    """The format that a .npy header's type stands for."""
    if stored.hasobject:
        raise ValueError("it holds pickled Python objects, which are never read; accepted: real numbers")
    same_width = given is not None and given.itemsize == stored.itemsize
    if stored.kind == "V" and not stored.names and stored.itemsize <= 2:
        if given is not None and same_width:
            return given
        if stored.itemsize == 2:
            return BFLOAT16.dtype
        raise MissingDtypeError("it holds opaque bytes, so it needs an 8-bit dtype such as float8_e4m3fn")
    if given is not None and same_width and stored.kind in "iu" and stored.isnative and _is_foreign(given):
        return given
    if not np.can_cast(stored, np.longdouble):
        raise ValueError(f"it holds {stored} data; accepted: real floats, integers or booleans")
    return stored


def _npz_loaders(file: Path, dtype: np.dtype[Any] | None) -> Loaders:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    return {name: partial(_read_member, file, name, member, dtype) for name, member in members.items()}


def _read_member(file: Path, name: str, member: zipfile.ZipInfo, dtype: np.dtype[Any] | None) -> Array:
    with _naming(f"{file}, array {name!r}"), zipfile.ZipFile(file) as archive, archive.open(member) as stream:
        start, layout = _npy_header(stream, member.file_size, dtype)
        if member.compress_type == zipfile.ZIP_STORED:
            return _mapped(file, _member_offset(file, member) + start, layout)
        stream.seek(start)
        return np.frombuffer(stream.read(), layout.dtype).reshape(layout.shape, order=layout.order)


def _member_offset(file: Path, member: zipfile.ZipInfo) -> int:
    local_header = struct.Struct("<26x2H")  # It ends with the lengths of the two fields that follow it.
    with file.open("rb") as stream:
        stream.seek(member.header_offset)
        lengths = local_header.unpack(stream.read(local_header.size))
    return member.header_offset + local_header.size + sum(lengths)


def _safetensors_loaders(file: Path) -> Loaders:
    # The library checks the header against the file. Its own arrays are copies, and lack the 8-bit formats.
    with safe_open(file, "numpy") as checked, file.open("rb") as stream:
        names = checked.keys()
        entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        return {name: partial(_read_tensor, file, name, entries[name], stream.tell()) for name in names}


def _read_tensor(file: Path, name: str, entry: dict[str, Any], start: int) -> Array:
    with _naming(f"{file}, array {name!r}"):
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise ValueError(f"it holds {entry['dtype']} data; accepted: {', '.join(_SAFETENSORS_DTYPES)}")
        layout = _Layout(np.dtype(_SAFETENSORS_DTYPES[entry["dtype"]]), tuple(entry["shape"]))
        return _mapped(file, start + entry["data_offsets"][0], layout)


def _mapped(file: Path, offset: int, layout: _Layout) -> Array:
    if not layout.nbytes:  # Zero bytes cannot be mapped.
        return np.empty(layout.shape, layout.dtype)
    flat = np.memmap(file, layout.dtype, "r", offset, (math.prod(layout.shape),))
    return np.asarray(flat).reshape(layout.shape, order=layout.order)


def _parse_dtype(spec: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(spec)
        if np.can_cast(dtype, np.longdouble):
            return dtype
    except (TypeError, ValueError, SyntaxError):
        pass
    raise TypeError(f"dtype is {spec!r}; accepted: a real type such as float16, bfloat16, int32 or '>f4'")


def _is_foreign(dtype: np.dtype[Any]) -> bool:
    """Whether this is a float format that NumPy lacks, which people therefore save as integers."""
    return format_of(dtype) is not None and not issubclass(dtype.type, np.floating)


@contextmanager
def _naming(source: Path | str) -> Iterator[None]:
    """Prefix errors with the file's name, and turn each library's own errors into ValueError."""
    try:
        yield
    except (MissingDtypeError, OSError) as error:
        raise type(error)(f"{source}: {error}") from None
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{source}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, LZMAError, EOFError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"{source}: truncated or damaged: {error}") from None
