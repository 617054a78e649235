"""Says which of the model's tensors transformers' loader will fill from each stored one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


@dataclass(frozen=True)
class Target:
    names: list[str]  # several if the loader splits the tensor
    is_converted: bool  # joined, split or transposed on its way


def find(model: Any, keys: Iterable[str], conversions: list[Any]) -> dict[str, Target]:
    """Leaves out the keys for which the model has no tensor."""
    state, prefix, targets = model.state_dict(), model.base_model_prefix, {}
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    ends = {
        pattern: each.target_patterns for each in converters for pattern in each.source_patterns
    }
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state:
            names = [name.replace(ends[pattern][0], end) for end in ends.get(pattern, ())]
            targets[key] = Target(names or [name], pattern is not None)
    return targets
