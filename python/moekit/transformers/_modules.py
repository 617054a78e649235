"""The torch modules that stand in for a model's own. Their weights are not parameters."""

from typing import Any

import torch
from torch import nn

from .. import _linear
from .._layer import Layer
from .._options import Options
from .._resident import Departure
from ._stored import StoredMatrix


class Experts(nn.Module):
    """A layer's routed experts. The model keeps its router and its shared expert."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self.num_experts = layer.info.experts
        self.prefetched: Layer | None = None  # the next layer, if its reads are to start early

    @torch.compiler.disable
    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        # Only moekit's router knows what is resident. It is not given token ids here.
        if self.layer._rule.is_on and not self.layer.info.vocabulary:
            top_k_index, top_k_weights = self.layer.route(hidden_states)
        y = self.layer.experts(hidden_states, top_k_index, top_k_weights, part="routed")
        if self.prefetched is not None:
            self.prefetched.prefetch_for(hidden_states)
        return y

    def extra_repr(self) -> str:
        return repr(self.layer)


def departure(model: nn.Module) -> Departure:
    """What `resident_bonus` and `skip_below` have changed so far, over all layers."""
    layers = [module.layer for module in model.modules() if isinstance(module, Experts)]
    return sum((layer.departure for layer in layers), Departure())


class _Product(_linear.Linear):
    """Pickles as its place in the checkpoint, as a layer does."""

    def __init__(self, stored: StoredMatrix, options: Options) -> None:
        super().__init__(stored.matrix(), **options)
        self._stored = stored

    def __reduce__(self) -> tuple[Any, ...]:
        return _Product, (self._stored, self._options)


class Linear(nn.Module):
    """Multiplies float32 activations by the weights as they are stored, with no rounding."""

    def __init__(self, stored: StoredMatrix, bias: nn.Parameter | None, options: Options) -> None:
        super().__init__()
        self.product, self.bias = _Product(stored, options), bias
        self.out_features, self.in_features = self.product.shape

    @torch.compiler.disable
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.product(x)
        return y if self.bias is None else y + self.bias

    def extra_repr(self) -> str:
        return repr(self.product)


class Embedding(nn.Module):
    """Looks rows up in the checkpoint's file, so that only those in use take memory."""

    weight: torch.Tensor
    like: torch.Tensor  # empty; it follows the model's casts

    def __init__(self, stored: StoredMatrix, padding_idx: int | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("weight", stored.weights.read(), persistent=False)
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)
        self.scale = 1.0 if stored.scales is None else float(stored.scales.read())
        self.num_embeddings, self.embedding_dim = self.weight.shape
        self.padding_idx = padding_idx

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return nn.functional.embedding(ids, self.weight).to(self.like.dtype) * self.scale

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.weight.dtype}"
