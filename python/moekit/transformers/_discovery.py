"""Finds a model's routed experts, and says which of them moekit reads from the files itself."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import _activations, _comparison, _interface

NUMBERED = re.compile(r"(.*)\b(\d+)\.")  # a list of layers, and a place in it

# Two classes do not use the experts interface. A row gives the activation and intermediate size.
_OUTSIDE_THE_INTERFACE: dict[str, Callable[[Any], tuple[Any, int]]] = {
    "DbrxExperts": lambda experts: (experts.mlp.activation_fn, experts.ffn_hidden_size),
    "Llama4TextExperts": lambda experts: (experts.act_fn, experts.expert_dim),
}


@dataclass
class Found:
    module: Any
    findings: _comparison.Findings
    weights: list[str]  # the names in the module of the parameters that moekit takes over
    tied_to: str | None = None  # the experts whose weights these share
    index: int | None = None  # the layer of the checkpoint; None if transformers must load them


def _examine(module: Any) -> Found | None:
    if _interface.is_used_by(module):
        parameters = _interface.parameters_of(module)
        return Found(module, _comparison.examine(module.eval(), parameters), list(parameters))
    if (row := _OUTSIDE_THE_INTERFACE.get(type(module).__name__)) is None:
        return None
    act_fn, width = row(module)
    activation = _activations.elementwise(lambda gate, up: act_fn(gate) * up, width)
    keywords = _comparison.identify(module, activation, gated=True)
    sizes = module.num_experts, module.hidden_size, width
    weights = [name for name, _ in module.named_parameters()]
    return Found(module, _comparison.Findings(sizes, keywords, activation), weights)


def find_experts(model: Any) -> dict[str, Found]:
    found = {name: each for name, module in model.named_modules() if (each := _examine(module))}
    for name, each in found.items():
        ties = [model.all_tied_weights_keys.get(f"{name}.{weight}") for weight in each.weights]
        for other in found if all(ties) else ():
            if ties == [f"{other}.{weight}" for weight in each.weights]:
                each.tied_to = other
    return found


def number_layers(model: Any, found: dict[str, Found]) -> None:
    """moekit reads one stack of layers, the language model's, with one set of experts in each. If
    it is in doubt which modules those are, none gets a number."""
    text = model.config.get_text_config()
    own = {name: each for name, each in found.items() if each.tied_to is None}
    texts = [name for name, each in own.items() if getattr(each.module, "config", None) is text]
    places = {name: match.groups() for name in texts or own if (match := NUMBERED.match(name))}
    stacks = {stack for stack, _ in places.values()}
    if len(stacks) == 1 and len(set(places.values())) == len(places):
        for name, (_, number) in places.items():
            found[name].index = int(number)
