"""The torch module that stands in for a model's experts. Its weights are not parameters."""

from typing import Any

import torch
from torch import nn

from .._errors import UnsupportedError
from .._layer import Layer
from .._resident import RoutingStats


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

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # peft loads leniently, and would silently drop an adapter's weights for the experts.
        for key in state:
            if key.startswith(prefix):
                raise UnsupportedError(
                    f"{key} cannot be loaded, since moekit's packed experts are frozen; load the "
                    'model with transformers and experts_implementation="moekit" to change them'
                )

    def extra_repr(self) -> str:
        return repr(self.layer)


def routing_stats(model: nn.Module) -> RoutingStats:
    """What `resident_bonus` and `skip_below` have changed so far, over all layers."""
    layers = [module.layer for module in model.modules() if isinstance(module, Experts)]
    return sum((layer.routing_stats for layer in layers), RoutingStats())
