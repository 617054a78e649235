"""Describes weight matrices that are stored in the caller's arrays."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _structs
from ._borrowed import Snapshot, check_still_valid, tensor_behind
from ._call import as_array, check_shape, is_tensor, torch_side
from ._errors import UnsupportedError
from ._library import FORMATS, int64, library

_FORMAT_OF_DTYPE = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "FP8_E4M3",
    "float8_e8m0fnu": "E8M0",
    "float4_e2m1fn_x2": "FP4_E2M1",
    "int8": "INT8",
    "int32": "I32",
}
_ONE_WEIGHT_AN_ELEMENT = ("F32", "F16", "BF16", "FP8_E4M3", "INT8")
# The formats whose elements are int32 words, and the bits of their codes.
_WORDS = {f"GPTQ{bits}{kind}": bits for bits in (2, 3, 4, 8) for kind in ("", "_V2")} | {"AWQ4": 4}
_LARGEST_BLOCK = 256


def _row_bytes(format: str, columns: int) -> int:
    return int(library.moekit_row_bytes(FORMATS.index(format), int64(columns)))


def _block_counts(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def _address(value: Any) -> int:
    return int(value.data_ptr() if is_tensor(value) else as_array(value).ctypes.data)


def _stored(name: str, value: Any, format: str | None = None) -> tuple[NDArray[Any], str]:
    """The array's own memory, and its format. Integers may hold the bits of any format."""
    if is_tensor(value):
        array, dtype = torch_side().stored(name, value)
    else:
        array = as_array(value)
        check_still_valid(name, array)
        array, dtype = array.astype(array.dtype.newbyteorder("="), copy=False), array.dtype.name
    if dtype == "float64":
        array, dtype = array.astype(np.float32), "float32"
    own = _FORMAT_OF_DTYPE.get(dtype)
    if format is not None and format not in FORMATS:
        raise UnsupportedError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    if format not in (None, own) and "int" not in dtype:
        raise TypeError(f"{name} of dtype {dtype} cannot hold {format}")
    if format := format or own:
        return array, format
    raise TypeError(f"{name} of dtype {dtype} need their format named")


class Matrix:
    """A matrix [outputs, inputs] in any format, as include/moekit/matrix.h describes it.

    It refers to its arrays, and copies only those whose strides C does not support. An integer
    array may hold the bits of any `format` or `scale_format`, such as "BF16" or "E8M0". `group` is
    the rows and columns that share a scale. Give `shape` if padding hides it. For example:

        Matrix(blocks, "Q4_K")
        Matrix(fp8_tensor, scales=scales, group=(128, 128))
        Matrix(qweight.T, "GPTQ4", scales=scales.T, offsets=qzeros.T, group=(1, 128))
    """

    def __init__(
        self,
        weights: Any,
        format: str | None = None,
        *,
        shape: tuple[int, int] | None = None,
        scales: Any = None,
        scale_format: str | None = None,
        group: tuple[int, int] | None = None,
        offsets: Any = None,
        column_groups: Any = None,
        factor: float | None = None,
        divisor: float | None = None,
        bias: Any = None,
    ) -> None:
        arguments = {
            "weights": weights,
            "format": format,
            "shape": shape,
            "scales": scales,
            "scale_format": scale_format,
            "group": group,
            "offsets": offsets,
            "column_groups": column_groups,
            "factor": factor,
            "divisor": divisor,
            "bias": bias,
        }
        self._arrays: list[NDArray[Any]] = []
        self._struct = _structs.Matrix()
        array, format = _stored("weights", weights, format)
        check_shape("weights", array.shape, (None, None))
        if format in _ONE_WEIGHT_AN_ELEMENT or format in _WORDS:
            rows, columns = self._add_elements(array, format, shape)
        else:
            rows, columns = self._add_packed_rows(array, format, shape)
        if min(rows, columns) < 1:
            raise ValueError(f"a matrix cannot have the shape {[rows, columns]}")
        self._struct.rows, self._struct.columns = rows, columns

        group = group or (1, columns)
        if min(map(int64, group)) < 1:
            raise ValueError(f"group must be two lengths above 0, not {group}")
        self._struct.group_rows, self._struct.group_columns = group
        groups = _block_counts(self.shape, group)
        if scales is not None:
            self._add("scales", *_stored("scales", scales, scale_format), groups)
        if offsets is not None:
            self._add_offsets(offsets, scale_format, groups)
        for name, vector, length in (
            ("column_groups", column_groups, columns),
            ("bias", bias, rows),
        ):
            if vector is not None:
                array, vector_format = _stored(name, vector)
                check_shape(name, array.shape, (length,))
                self._add(name, array.reshape(1, -1), vector_format, (1, length))
        for name, number in (("factor", factor), ("divisor", divisor)):
            if number is not None:
                self._add(name, np.full((1, 1), float(number), np.float32), "F32", (1, 1))
        self._is_a_copy = any(
            given is not None and view.data != _address(given)
            for view, given in ((self._struct.weights, weights), (self._struct.bias, bias))
        )
        self._snapshot = Snapshot(tensors_in([weights, scales, offsets, column_groups, bias]))
        self._arguments = arguments if self._snapshot.tensors else {}  # for `as_matrix`

    @property
    def shape(self) -> tuple[int, int]:
        return self._struct.rows, self._struct.columns

    @property
    def format(self) -> str:
        return FORMATS[int(self._struct.weights.format)]

    def __repr__(self) -> str:
        return f"<moekit.Matrix {self.shape[0]} x {self.shape[1]}, {self.format}>"

    def _add(self, part: str, array: NDArray[Any], format: str, shape: tuple[int, int]) -> None:
        check_shape(part, array.shape, shape)
        size = 4 if format in _WORDS else _row_bytes(format, 1)
        if array.itemsize != size:
            raise TypeError(f"{part} in {format} need elements of {size} bytes, not {array.dtype}")
        if min(array.strides) <= 0:
            array = array.copy()
        self._refer(part, array, format, *array.strides)

    def _refer(self, part: str, array: NDArray[Any], format: str, *strides: int) -> None:
        self._arrays.append(array)
        view = _structs.StridedView(array.ctypes.data, FORMATS.index(format), *strides)
        setattr(self._struct, part, view)

    def _add_elements(
        self, array: NDArray[Any], format: str, shape: tuple[int, int] | None
    ) -> tuple[int, int]:
        bits = _WORDS.get(format, 32)
        row_bits, column_bits = (bits, 32) if format == "AWQ4" else (32, bits)
        shape = shape or (array.shape[0] * 32 // row_bits, array.shape[1] * 32 // column_bits)
        elements = _block_counts((shape[0] * row_bits, shape[1] * column_bits), (32, 32))
        self._add("weights", array, format, elements)
        return shape

    def _add_packed_rows(
        self, array: NDArray[Any], format: str, shape: tuple[int, int] | None
    ) -> tuple[int, int]:
        """Adds rows of GGUF blocks or of packed bits, which may be held in any integer dtype."""
        held = array.shape[1] * array.itemsize
        header = _row_bytes(format, 0)  # a row's own scale
        fitting = (held - header) * _LARGEST_BLOCK // (_row_bytes(format, _LARGEST_BLOCK) - header)
        rows, columns = map(operator.index, shape or (array.shape[0], fitting))
        check_shape("weights", array.shape, (rows, None))
        needed = _row_bytes(format, columns)
        if not 0 <= held - needed < array.itemsize or needed < 0:
            raise ValueError(f"{held} bytes are not a row of {columns} weights in {format}")
        if array.strides[0] <= 0 or array.strides[1] != array.itemsize:
            array = array.copy()
        self._refer("weights", array, format, array.strides[0], 0)
        return rows, columns

    def _add_offsets(self, offsets: Any, scale_format: str | None, groups: tuple[int, int]) -> None:
        zero_points = str(getattr(offsets, "dtype", "")).endswith("int32")
        array, format = _stored("offsets", offsets, "I32" if zero_points else scale_format)
        if format == "I32" and self.format in _WORDS:
            groups = _block_counts((groups[0] * _WORDS[self.format], groups[1]), (32, 1))
        elif format == "I32":
            # The bytes of eight weights are the bits of one.
            bits = _row_bytes(self.format, 8)
            groups = _block_counts(groups, (max(1, 32 // bits), 1))
        self._add("offsets", array, format, groups)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Matrix cannot be pickled or copied; make it again instead")


def tensors_in(values: Iterable[Any]) -> list[Any]:
    """The tensors that own the memory of any of these arrays, tensors and matrices."""
    tensors = []
    for value in values:
        if isinstance(value, Matrix):
            tensors += value._snapshot.tensors
        elif (tensor := tensor_behind(value)) is not None:
            tensors.append(tensor)
    return tensors


def as_matrix(value: Any) -> Matrix:
    """A matrix whose pointers are valid now. Every matrix goes through here on its way to C."""
    if not isinstance(value, Matrix):
        return Matrix(value)
    return value if value._snapshot.is_current() else Matrix(**value._arguments)


def as_row(value: Any) -> Matrix:
    """A vector, as a matrix of one row."""
    if isinstance(value, Matrix):
        return as_matrix(value)
    if is_tensor(value):
        return Matrix(torch_side().detached("a vector", value).reshape(1, -1))
    array = as_array(value)
    check_still_valid("a vector", array)  # before `reshape`, which may copy it
    return Matrix(array.reshape(1, -1))


def struct_array(matrices: list[Matrix]) -> Any:
    """A C array of the matrices' structs. The caller keeps the matrices alive while it is used."""
    return (_structs.Matrix * len(matrices))(*(matrix._struct for matrix in matrices))
