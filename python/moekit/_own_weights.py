"""Describes a layer to C from the caller's arrays, tensors and matrices."""

from collections.abc import Iterable
from ctypes import pointer
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _structs
from ._call import as_array, is_tensor, torch_side
from ._library import LayerHandle, checked, library
from ._matrix import Matrix, as_matrix, as_row, struct_array
from ._norm import Norm
from ._routing import Routing


def as_stack(matrices: Iterable[Any]) -> Any:
    """A matrix for each expert, in a form that can be read more than once."""
    if is_tensor(matrices):
        return matrices
    return as_array(matrices) if hasattr(matrices, "__dlpack__") else list(matrices)


def _unstack(name: str, stack: Any) -> list[Matrix]:
    if is_tensor(stack):  # views of the tensor itself would keep `swap_tensors` from swapping it
        stack = torch_side().detached(name, stack)
    return [as_matrix(matrix) for matrix in stack]


@dataclass(frozen=True)
class OwnWeights:
    """Holds what the caller gave, so that the layer can be created again if a tensor moves."""

    stacks: dict[str, Any]  # the routed experts' projections
    singles: dict[str, Any]  # the routers, the latent projections and the shared expert's
    norms: dict[str, Norm]
    routing: Routing
    identity_experts: int
    trainable: bool

    def gains(self) -> dict[str, Any]:
        return {name: norm.gain for name, norm in self.norms.items() if norm.gain is not None}

    def given(self) -> list[Any]:
        values = [*self.singles.values(), *self.gains().values()]
        for stack in self.stacks.values():
            values += stack if isinstance(stack, list) else [stack]
        return values

    def matrices(self) -> dict[str, list[Matrix]]:
        matrices = {name: _unstack(name, stack) for name, stack in self.stacks.items()}
        experts = self.routing.experts - self.identity_experts
        for name, stack in matrices.items():
            if len(stack) != experts:
                raise ValueError(f"{name} has {len(stack)} matrices for {experts} experts")
        for name, value in self.singles.items():
            matrices[name] = [as_row(value) if name == "shared_router" else as_matrix(value)]
        for name, gain in self.gains().items():
            matrices[name] = [as_row(gain) if len(np.shape(gain)) == 1 else as_matrix(gain)]
        for name, stack in matrices.items() if self.trainable else ():
            if any(matrix._is_a_copy for matrix in stack):
                raise ValueError(
                    f"{name} cannot be read in place: a trainable layer needs arrays of float32, "
                    "float16 or bfloat16 with positive strides"
                )
        return matrices

    def create(self, options: _structs.Options, **fields: Any) -> tuple[LayerHandle, object]:
        """The layer, and the owners of the memory that it points at. `fields` go into its spec."""
        matrices, handle = self.matrices(), LayerHandle()
        parts = {name: struct_array(stack) for name, stack in matrices.items()}
        for name, norm in self.norms.items():
            parts[name] = pointer(_structs.Norm(**vars(norm) | {"gain": parts.get(name)}))
        spec = _structs.LayerSpec(
            routing=pointer(self.routing._struct()),
            identity_experts=self.identity_experts,
            **parts,
            **fields,
        )
        if self.trainable:
            checked(library.moekit_layer_create_trainable, spec, options, handle)
        else:
            checked(library.moekit_layer_create, spec, options, handle)
        return handle, (matrices, self.routing)
