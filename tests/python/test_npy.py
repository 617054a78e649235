"""Inputs in each form that NumPy writes, and outputs that it reads back."""

import struct

import numpy as np
import pytest
from hf_models import FAMILIES, Model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A hash layer, so that token ids matter too."""
    return Model(FAMILIES["deepseek_v4-hash"]).save(tmp_path_factory.mktemp("model"))


def npy_bytes(text, data=b""):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text.encode() + data


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"])
def test_floats(moekit, checkpoint, dtype, order):
    wanted = moekit.result(checkpoint).reshape(2, 8, 64)
    np.save(moekit.input, np.load(moekit.input).reshape(2, 8, 64).astype(dtype, order))
    np.save(moekit.token_ids, np.load(moekit.token_ids).reshape(2, 8).copy(order))
    np.testing.assert_array_equal(moekit.result(checkpoint), wanted, strict=True)


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "<u2", ">i4", "<u4", "<i8", ">u8"])
def test_integers(moekit, checkpoint, dtype):
    wanted = moekit.result(checkpoint)
    np.save(moekit.token_ids, np.load(moekit.token_ids).astype(dtype))
    np.testing.assert_array_equal(moekit.result(checkpoint), wanted)


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_versions(moekit, checkpoint, version):
    wanted, x = moekit.result(checkpoint), np.load(moekit.input)
    with moekit.input.open("wb") as file:
        np.lib.format.write_array(file, x, version)
    np.testing.assert_array_equal(moekit.result(checkpoint), wanted)


def test_header_from_another_writer(moekit, checkpoint):
    wanted, x = moekit.result(checkpoint), np.load(moekit.input)
    text = '{"shape":(16L,64L,),"fortran_order" : False,"descr":"<f4"}\n'
    moekit.input.write_bytes(npy_bytes(text, x.tobytes()))
    np.testing.assert_array_equal(moekit.result(checkpoint), wanted)


@pytest.mark.parametrize("leading", [(), (0,), (3, 0), (1,) * 31])
def test_output_keeps_the_leading_axes(moekit, checkpoint, leading):
    np.save(moekit.input, np.ones((*leading, 64), np.float32))
    np.save(moekit.token_ids, np.zeros(leading, np.int32))
    assert moekit.result(checkpoint).shape == (*leading, 64)


@pytest.mark.parametrize(
    ("dtype", "phrase"),
    [
        ("<i4", "'<i4'"),
        ("<c8", "'<c8'"),
        ("V2", "V2"),
        (object, "pickled"),
        ("f4,f4", "structured"),
    ],
)
def test_activations_that_are_no_floats(moekit, checkpoint, dtype, phrase):
    np.save(moekit.input, np.zeros((16, 64), dtype))
    moekit.refuses(checkpoint, "x.npy", phrase)


@pytest.mark.parametrize(
    ("ids", "phrase"),
    [
        (np.zeros(16, np.float32), "integer"),
        (np.full(16, 2**32, np.int64), "range"),
        (np.full(16, 2**31, np.uint32), "range"),
        (np.full(16, 2**64 - 1, np.uint64), "range"),
    ],
)
def test_token_ids_that_do_not_fit(moekit, checkpoint, ids, phrase):
    np.save(moekit.token_ids, ids)
    moekit.refuses(checkpoint, "token_ids.npy", phrase)


@pytest.mark.parametrize(
    ("shape", "phrase"),
    [
        ("(16, 64)", "truncated"),
        ("(24,)", "4 bytes follow"),
        ("(1099511627776, 64)", "truncated"),
        ("(4294967296, 4294967296)", "overflows"),
        ("(-1, 64)", "shape"),
        ("(16 64)", "shape"),
        ("(16,", "shape"),
        (str((1,) * 33), "limit"),
    ],
)
def test_impossible_shape(moekit, checkpoint, shape, phrase):
    text = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}"
    moekit.input.write_bytes(npy_bytes(text, bytes(100)))
    moekit.refuses(checkpoint, "x.npy", phrase)


@pytest.mark.parametrize(("save", "phrase"), [(np.savez, ".npz"), (np.savetxt, "not a NumPy")])
def test_other_files_from_numpy(moekit, checkpoint, save, phrase):
    with moekit.input.open("wb") as file:
        save(file, np.ones((16, 64)))
    moekit.refuses(checkpoint, "x.npy", phrase)
