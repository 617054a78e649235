"""Makes `num_parameters()` and `get_memory_footprint()` count the weights that moekit holds."""

from typing import Any

from transformers import PreTrainedModel

from .._layer import total_counters
from . import _dense
from ._methods import Method
from ._modules import Experts
from ._ngrams import NgramTable


def _num_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    total: int = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return total
    # By what holds the weights, since tied modules count once.
    sizes: dict[object, int] = {}
    left_out: set[object] = set()
    for module in model.modules():
        if isinstance(module, Experts):
            sizes[module.layer] = module.parameter_count
        elif isinstance(module, NgramTable) and not exclude_embeddings:
            sizes[module] = sum(part.numel() for part in module.parts)
        elif isinstance(module, _dense.Embedding):
            sizes[module.place] = module.weight.numel()
            left_out |= {module.place} if exclude_embeddings else set()
        elif isinstance(module, _dense.Linear):
            sizes[module.place] = module.in_features * module.out_features
            total -= sizes[module.place] if module.matmul is None else 0  # torch has counted it
    return total + sum(size for holder, size in sizes.items() if holder not in left_out)


def _get_memory_footprint(model: Any, return_buffers: bool = True) -> int:
    total: int = type(model).get_memory_footprint(model, return_buffers)
    layers = {module.layer for module in model.modules() if isinstance(module, Experts)}
    for module in model.modules():
        if isinstance(module, _dense.Linear) and module.matmul is not None:
            total += module.matmul.bytes
        elif isinstance(module, _dense.Embedding) and not return_buffers:
            total += module.weight.nbytes
    return total + total_counters(layers).resident_bytes


def count_packed_weights(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.num_parameters = Method(module, _num_parameters)
            module.get_memory_footprint = Method(module, _get_memory_footprint)
