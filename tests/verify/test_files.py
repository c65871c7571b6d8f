import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from ml_dtypes import bfloat16

from halfmax.cli.files import read_array

VALUES = np.arange(6).reshape(2, 3)
ARRAYS = {
    "float16": VALUES.astype(np.float16),
    "bfloat16": VALUES.astype(bfloat16),
    "e5m2": VALUES.astype("float8_e5m2"),
    "fortran": np.asfortranarray(VALUES, np.float32),
    "big-endian": VALUES.astype(">f8"),
    "boolean": VALUES > 2,
    "0-d": np.array(2.5),
    "empty": np.zeros((0, 3), np.float32),
}


def save_with_lzma(path, array):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive, archive.open("x.npy", "w") as member:
        np.save(member, array)


SAVERS = {
    "a.npy": np.save,
    "a.npz": lambda path, array: np.savez(path, x=array),
    "compressed.npz": lambda path, array: np.savez_compressed(path, x=array),
    "lzma.npz": save_with_lzma,
    "a.safetensors": lambda path, array: safetensors.torch.save_file({"x": torch.tensor(array)}, path),
}


def assert_same(found, array):
    assert (found.dtype, found.shape, found.tolist()) == (array.dtype, array.shape, array.tolist())


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "compressed.npz"])
@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_numpy_files(tmp_path, name, array):
    SAVERS[name](tmp_path / name, array)
    assert_same(read_array(tmp_path / name), array)


def test_safetensors(tmp_path):
    names = [
        "float16",
        "bfloat16",
        "float64",
        "float8_e4m3fn",
        "float8_e5m2",
        "int8",
        "int64",
        "uint8",
        "bool",
    ]
    tensors = {name: torch.tensor(VALUES).to(getattr(torch, name)) for name in names}
    tensors |= {"0-d": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    path = tmp_path / "a.safetensors"
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    for name in names:
        assert_same(read_array(path, key=name), VALUES.astype(name))
    assert (read_array(path, key="0-d").tolist(), read_array(path, key="empty").shape) == (2.5, (0, 3))
    with pytest.raises(ValueError, match="holds 11 arrays; choose one"):
        read_array(path)
    with pytest.raises(ValueError, match=r"no array named 'y'; it holds '0-d', .* and 5 more"):
        read_array(path, key="y")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
def test_files_are_mapped_read_only(tmp_path, name):
    SAVERS[name](tmp_path / name, VALUES)
    array = owner = read_array(tmp_path / name)
    while not isinstance(owner, np.memmap):
        owner = owner.base
    assert not array.flags.writeable


def test_dtype_names_only_what_a_file_cannot(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, VALUES.astype("float8_e4m3fn"))
    assert_same(read_array(path, dtype="float8_e4m3fn"), VALUES.astype("float8_e4m3fn"))
    with pytest.raises(ValueError, match="needs an 8-bit dtype"):
        read_array(path)
    np.save(path, ARRAYS["bfloat16"].view(np.uint16))
    assert_same(read_array(path, dtype="bfloat16"), ARRAYS["bfloat16"])
    np.save(path, ARRAYS["float16"])
    assert_same(read_array(path, dtype="bfloat16"), ARRAYS["float16"])


def test_raw_dumps(tmp_path):
    path = tmp_path / "a.bin"
    path.write_bytes(ARRAYS["bfloat16"].tobytes())
    assert_same(read_array(path, dtype="bfloat16", shape=(2, 3)), ARRAYS["bfloat16"])
    assert read_array(path, dtype="bfloat16").shape == (6,)
    for options, message in [
        ({}, "needs a dtype"),
        ({"dtype": "float64"}, "truncated"),
        ({"dtype": "float16", "shape": (2, 4)}, "takes 16 bytes, but there are 12"),
        ({"dtype": "float16", "shape": (5,)}, "too long"),
        ({"dtype": "float16", "shape": (-2, -3)}, "negative"),
        ({"dtype": "object"}, "dtype is 'object'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            read_array(path, **options)


@pytest.mark.parametrize("name", SAVERS)
def test_every_truncation_is_refused(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path, VALUES)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"{name}.*truncated"):
            read_array(path)


@pytest.mark.parametrize("name", SAVERS)
def test_any_damaged_byte_is_read_or_refused_by_name(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path, VALUES)
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :])
        try:
            assert read_array(path).shape == VALUES.shape
        except (ValueError, OSError) as error:
            assert name in str(error)


def test_a_header_that_claims_too_much_allocates_nothing(tmp_path):
    with (tmp_path / "a.npy").open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": (2**70,)})
    with pytest.raises(ValueError, match="truncated"):
        read_array(tmp_path / "a.npy")


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
@pytest.mark.parametrize(("array", "message"), [([{}], "pickled"), ([1j], "complex128"), (["a"], "U1")])
def test_other_data_is_refused(tmp_path, name, array, message):
    SAVERS[name](tmp_path / name, np.array(array))
    with pytest.raises(ValueError, match=message):
        read_array(tmp_path / name)


def test_other_paths_are_refused(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"1234")
    np.savez(tmp_path / "none.npz")
    problems = {
        "model.pt": "pickle",
        "gone.npy": "no such file",
        "": "not a regular",
        "none.npz": "no arrays",
    }
    for name, message in problems.items():
        with pytest.raises((ValueError, OSError), match=message):
            read_array(tmp_path / name, dtype="float16")
