"""A checkpoint of random weights, with Qwen3-30B-A3B's sizes, names and dtype but fewer layers."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig

HIDDEN, WIDTH, EXPERTS, SLOTS = 2048, 768, 128, 8
HEADS, KEY_VALUE_HEADS, HEAD = 32, 4, 128
VOCABULARY = 151936

Shapes = dict[str, tuple[int, ...]]


def layer_shapes() -> Shapes:
    shapes: Shapes = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_proj": (HEADS * HEAD, HIDDEN),
        "self_attn.k_proj": (KEY_VALUE_HEADS * HEAD, HIDDEN),
        "self_attn.v_proj": (KEY_VALUE_HEADS * HEAD, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * HEAD),
        "self_attn.q_norm": (HEAD,),
        "self_attn.k_norm": (HEAD,),
        "mlp.gate": (EXPERTS, HIDDEN),
    }
    for expert in range(EXPERTS):
        shapes[f"mlp.experts.{expert}.gate_proj"] = (WIDTH, HIDDEN)
        shapes[f"mlp.experts.{expert}.up_proj"] = (WIDTH, HIDDEN)
        shapes[f"mlp.experts.{expert}.down_proj"] = (HIDDEN, WIDTH)
    return shapes


def shards(layers: int) -> Iterator[Shapes]:
    table = VOCABULARY, HIDDEN
    yield {"model.embed_tokens": table, "model.norm": (HIDDEN,), "lm_head": table}
    for layer in range(layers):
        yield {f"model.layers.{layer}.{name}": shape for name, shape in layer_shapes().items()}


def weights(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    # Large embeddings keep the tokens apart, so that a prompt spreads over the experts.
    deviation = 1 if "embed" in name else 0.02
    return torch.empty(shape).normal_(std=deviation).bfloat16()


def write(folder: Path, layers: int) -> None:
    """config.json comes last, and so shows that the checkpoint is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    places: dict[str, str] = {}
    for number, shapes in enumerate(shards(layers), start=1):
        file = f"model-{number:05}-of-{layers + 1:05}.safetensors"
        tensors = {f"{name}.weight": weights(name, shape) for name, shape in shapes.items()}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        places |= dict.fromkeys(tensors, file)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    Qwen3MoeConfig(
        num_hidden_layers=layers,
        hidden_size=HIDDEN,
        moe_intermediate_size=WIDTH,
        num_experts=EXPERTS,
        num_experts_per_tok=SLOTS,
        norm_topk_prob=True,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_VALUE_HEADS,
        head_dim=HEAD,
        vocab_size=VOCABULARY,
        dtype="bfloat16",
    ).save_pretrained(folder)
