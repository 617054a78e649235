"""The torch module that stands in for a model's experts. Its weights are not parameters."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .. import _layer_operator
from .._call import is_traced
from .._errors import UnsupportedError
from .._keys import Keyed
from .._layer import Layer
from .._layer_autograd import Frozen, Pass
from .._resident import RoutingStats
from .._structs import Part
from .._tape import Tape
from . import _interface


class Experts(nn.Module, Keyed):
    """A layer's routed experts. The model keeps its router and its shared expert."""

    parameter_count = 0  # of the weights that it stands in for
    _scales_sum: bool | None = None

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self.num_experts = layer.info.experts
        self.prefetched: Layer | None = None  # the next layer, if its reads are to start early

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        x = hidden_states.flatten(0, -2)
        ids, weights = top_k_index.flatten(0, -2), top_k_weights.flatten(0, -2)
        if _interface.has_output_norm(self):
            ids, weights = self._route(x, ids, weights)
            y = _interface.with_output_norm(
                self, partial(self.layer.experts, part="routed"), x, ids, weights
            )
            self._prefetch(x)
        elif is_traced(x):
            trains = self.layer._differentiable
            y, _ = _layer_operator.run(self, x, ids, weights, part="routed", differentiable=trains)
        else:
            y = self._run(x, ids, weights, part="routed")
        return y.view(hidden_states.shape)

    def _run(
        self, x: torch.Tensor, ids: Any, weights: Any, *, part: Part, tape: Tape | None = None
    ) -> torch.Tensor:
        y = self.layer.experts(x, *self._route(x, ids, weights), part=part, tape=tape)
        self._prefetch(x)
        return y

    def _pass(self, settings: str, part: Part, *unused: object) -> Pass:
        steps: Any = SimpleNamespace(experts=self._run)
        return Pass(Frozen(steps), (), part, self.layer._options.get("recompute", False))

    def _prefetch(self, x: torch.Tensor) -> None:
        if self.prefetched is not None:
            self.prefetched.prefetch_for(x)

    def _route(
        self, x: torch.Tensor, ids: torch.Tensor, hosts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """moekit's weights include the routed scale, which some models apply to the sum instead.
        The `hosts` weights of the first call show which kind this is."""
        # Only moekit's router knows what is resident. It is not given token ids here.
        if not self.layer._rule.is_on or self.layer.info.vocabulary:
            return ids, hosts
        scale = self.layer.info.scale
        if self._scales_sum is None and len(x):
            with torch.no_grad():
                plain = self.layer.routing(self.layer.logits(x))[1]
                ratio = float((plain.sum(-1) / hosts.sum(-1)).median())
            self._scales_sum = abs(ratio - scale) < abs(ratio - 1)
        ids, weights = self.layer.route(x)
        return ids, weights / scale if self._scales_sum else weights

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # peft loads leniently, and would silently drop an adapter's weights for the experts.
        own = self.state_dict(prefix=prefix)
        for key in state:
            if key.startswith(prefix) and key not in own:
                raise UnsupportedError(
                    f"{key} cannot be loaded, since moekit's packed experts are frozen; load the "
                    'model with transformers and experts_implementation="moekit" to change them'
                )
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return repr(self.layer)


class NormedExperts(Experts):
    """Takes over the norm of each expert's output, with its parameters, from the model's module."""

    def __init__(self, layer: Layer, original: Any) -> None:
        super().__init__(layer)
        for name, value in vars(original).items():
            if name in ("_modules", "_parameters", "_buffers") or name not in vars(self):
                vars(self)[name] = value
        self._apply_norm = type(original)._apply_post_expert_norm

    def _apply_post_expert_norm(self, outputs: torch.Tensor, ids: torch.Tensor) -> Any:
        return self._apply_norm(self, outputs, ids)


def routing_stats(model: nn.Module) -> RoutingStats:
    """What `resident_bonus` and `skip_below` have changed so far, over all layers."""
    layers = dict.fromkeys(each.layer for each in model.modules() if isinstance(each, Experts))
    return sum((layer.routing_stats for layer in layers), RoutingStats())
