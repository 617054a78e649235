"""qwen4_exp's table of n-grams, which is stored in parts and can be as large as the experts.

transformers would join the parts in memory. Here they stay in their files.
"""

import re
from typing import Any

import torch
from torch import nn

from ._stored import Catalog, Place, not_floats

_TABLE = re.compile(r"layers\.\d+\..*\.ngram_embedding$")


class NgramTable(nn.Module):
    like: torch.Tensor  # empty; it follows the model's casts

    def __init__(self, parts: list[Place], scale: Place | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.parts = [part.read() for part in parts]
        self.ends = torch.tensor([len(part) for part in self.parts]).cumsum(0)
        self.scale = 1.0 if scale is None else float(scale.read())
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)
        self.weight = torch.empty(0)  # the model asks it for the table's device
        stored = self.parts[0].dtype
        if not stored.is_floating_point or (stored.itemsize == 1 and scale is None):
            raise not_floats(parts[0].key, f"{stored} without a weight_scale")

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        ids = ids.cpu()
        rows = ids.new_empty(*ids.shape, self.parts[0].shape[1], dtype=self.like.dtype)
        numbers = torch.bucketize(ids.contiguous(), self.ends, right=True)
        for number in set(numbers.flatten().tolist()):
            part, chosen = self.parts[number], numbers == number
            rows[chosen] = part[ids[chosen] - self.ends[number] + len(part)].to(rows.dtype)
        return rows.to(self.like.device) * self.scale


def replace_tables(model: Any, catalog: Catalog) -> None:
    for name, module in list(model.named_modules()):
        found = _TABLE.search(name)
        places = catalog.under(f".{found[0]}.") if found else {}
        count = sum(end.startswith("shard_") for end in places)
        if not count:
            continue
        parts = [places.get(f"shard_{number}.weight") for number in range(count)]
        with torch.device("cpu"):
            table = NgramTable(
                [*filter(None, parts)], places.get("weight_scale"), module.weight.dtype
            )
        if None in parts or (table.ends[-1], table.parts[0].shape[1]) != module.weight.shape:
            raise ValueError(f"the parts of {name} do not add up to {list(module.weight.shape)}")
        model.set_submodule(name, table)
