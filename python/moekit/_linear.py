"""Matmul with one packed matrix."""

from typing import Any, Unpack, cast

from ._call import Array, Call, autograd_side, is_traced, needs_gradient
from ._library import LinearHandle, checked, library
from ._matrix import Matrix, as_matrix
from ._options import Options, to_struct
from ._resource import Resource


class Linear(Resource[LinearHandle]):
    """One packed matrix [outputs, inputs], from an array or a `Matrix`."""

    def __init__(self, weights: Any, **options: Unpack[Options]) -> None:
        def create() -> tuple[LinearHandle, Matrix]:
            matrix, handle = as_matrix(weights), LinearHandle()
            checked(library.moekit_linear_create, matrix._struct, to_struct(options), handle)
            return handle, matrix

        weights = as_matrix(weights)
        self._create_from([weights], create, options)
        self._shape: tuple[int, int] = weights.shape

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """[..., outputs] from x [..., inputs]."""
        return cast(Array, self._autocast(self._multiply(x, out), out))

    def _multiply(self, x: Array, out: Array | None = None) -> Array:
        if out is None and is_traced(x):
            from . import _operators

            return cast(Array, _operators.matmul(self, x, self._shape[0], cast(Any, x).dtype))
        if out is None and needs_gradient(x):
            y = self._multiply(cast(Any, x).detach())
            return cast(Array, autograd_side().with_backward(y, x, self.__copy__().backward))
        call = Call(x)
        outputs, inputs = self._shape
        rows = call.rows("x", inputs)
        y = call.output(out, call.shape(outputs))
        handles = self._handle, call.workspace(self._options)
        checked(library.moekit_linear_apply, *handles, rows, call.tokens, inputs, y)
        return call.activations(y, out)

    def backward(self, dy: Array) -> Array:
        """The float32 gradient of the input [..., inputs], given that of the output."""
        call = Call(dy)
        outputs, inputs = self._shape
        rows, dx = call.rows("dy", outputs), call.empty(inputs)
        handles = self._handle, call.workspace(self._options)
        checked(library.moekit_linear_backward, *handles, rows, call.tokens, outputs, dx)
        return call.result(dx)

    _multiply_backward = backward

    def __repr__(self) -> str:
        return f"<moekit.Linear {self._shape[0]} x {self._shape[1]}>"
