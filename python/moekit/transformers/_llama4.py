"""Llama 4's block, whose own forward runs every expert on every token."""

import torch
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from ._interface import each_request


class Moe(Llama4TextMoe):
    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)  # the others are 0
        routed = each_request(self.experts, x[:, None] * weights[..., None], ids)
        return self.shared_expert(x) + routed.sum(dim=1), logits
