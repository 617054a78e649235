"""The modules that stand in for a model's linear layers and embeddings, with `dense="moekit"`."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from .. import _linear, _torch
from .._options import Options
from .._renamed import old_attributes
from ._stored import StoredMatrix

_WITHOUT_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in ("device", "dtype", "ndim", "shape")),
    *(getattr(torch.Tensor, name).__get__ for name in ("is_cuda", "is_meta", "requires_grad")),
    *(torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.size),
    *(torch.Tensor.element_size, torch.Tensor.is_floating_point),
}


class _Matmul(_linear.Linear):
    """Pickles as its place in the checkpoint, as a layer does."""

    def __init__(self, stored: StoredMatrix, options: Options) -> None:
        matrix, size = stored.matrix_and_bytes()
        super().__init__(matrix, **options)
        self._stored, self.bytes = stored, size

    def __reduce__(self) -> tuple[Any, ...]:
        return _Matmul, (self._stored, self._options)


_Product = _Matmul  # its name in existing pickles


class _Weight(torch.Tensor):
    """Has the shape and dtype of a packed layer's weight. A use of its values unpacks the layer."""

    owner: "Linear"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in _WITHOUT_VALUES:
            args, kwargs = tree_map_only(cls, lambda each: each.owner.unpack(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


class _StandIn(nn.Module):
    like: torch.Tensor  # empty; it follows the model's casts

    def __init__(self, stored: StoredMatrix, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a weight
        self.place = stored.weights  # which tied modules share
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)

    def _ordinary(self) -> nn.Module:
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        # An empty memo means that only this module is copied. peft's `modules_to_save` does that
        # in order to train the copy, which must therefore have ordinary parameters.
        if not memo:
            return self._ordinary()
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(vars(self), memo))
        return twin


@old_attributes(product="matmul")
class Linear(_StandIn, nn.Linear):
    """Multiplies float32 activations by the weights as they are stored, with no rounding.

    It is an nn.Linear so that peft accepts it. Its weight is no parameter until someone
    needs the values, say to merge an adapter; from then on torch runs the layer.
    """

    def __init__(
        self, stored: StoredMatrix, bias: nn.Parameter | None, dtype: torch.dtype, options: Options
    ) -> None:
        super().__init__(stored, dtype)
        matmul = _Matmul(stored, options)
        self.matmul: _Matmul | None = matmul
        self.out_features, self.in_features = matmul.shape
        self.register_parameter("bias", bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.matmul is None:
            return super().forward(x)
        y = self.matmul(x)
        return _torch.autocast(y if self.bias is None else y + self.bias)

    def unpack(self) -> torch.Tensor:
        """Makes the weight an ordinary, frozen parameter."""
        if self.matmul is not None:
            with torch.inference_mode(False):
                values = self.matmul._stored.dequantize().to(self.like.dtype).to(self.like.device)
                self.weight = nn.Parameter(values, requires_grad=False)
        return self.weight

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """On another device than the CPU, torch runs the layer."""
        super()._apply(*arguments, **keywords)  # type: ignore[no-untyped-call]
        if not (self.like.is_cpu or self.like.is_meta):
            self.unpack()
        return self

    def _ordinary(self) -> nn.Module:
        twin = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        own = deepcopy(self, {id(None): None})
        twin.weight, twin.bias = own.unpack(), own.bias
        return twin

    def __getattr__(self, name: str) -> Any:
        if name != "weight" or self.matmul is None:
            return super().__getattr__(name)
        weight = self.like.new_empty(()).expand(self.matmul.shape).as_subclass(_Weight)
        weight.owner = self
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and self.matmul is not None:
            if not isinstance(value, nn.Parameter):
                if _has_values(value, self.matmul._stored):  # `tie_weights` gives an Embedding's
                    return
                raise TypeError(f"weight must be an nn.Parameter, not {type(value).__name__}")
            self.matmul = None
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "weight" in state:
            self.unpack()
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return super().extra_repr() if self.matmul is None else repr(self.matmul)


def _has_values(value: object, stored: StoredMatrix) -> bool:
    return isinstance(value, torch.Tensor) and value.equal(stored.weights.read().to(value.dtype))


class Embedding(_StandIn):
    """Looks rows up in the checkpoint's file, so that only those in use take memory."""

    weight: torch.Tensor

    def __init__(self, stored: StoredMatrix, padding_idx: int | None, dtype: torch.dtype) -> None:
        super().__init__(stored, dtype)
        self.register_buffer("weight", stored.weights.read(), persistent=False)
        self.scale = 1.0 if stored.scales is None else float(stored.scales.read())
        self.num_embeddings, self.embedding_dim = self.weight.shape
        self.padding_idx = padding_idx

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return nn.functional.embedding(ids, self.weight).to(self.like.dtype) * self.scale

    def _ordinary(self) -> nn.Module:
        values = self.weight.to(self.like.dtype) * self.scale
        return nn.Embedding(
            self.num_embeddings, self.embedding_dim, self.padding_idx, _weight=values, _freeze=True
        )

    def extra_repr(self) -> str:
        # peft's refusal to adapt a module quotes this.
        sizes = f"{self.num_embeddings}, {self.embedding_dim}, {self.weight.dtype}"
        return sizes + ', frozen: load with dense="torch" to change it'
