"""Writes Qwen3-30B-A3B with fewer layers and random weights, for llama-bench.

The vocabulary is cut by the same factor as the layers, so that the output head keeps its share of
the work.
"""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

FULL_LAYERS, FULL_VOCABULARY = 48, 151936
HIDDEN, WIDTH, EXPERTS, SLOTS = 2048, 768, 128, 8
HEADS, KV_HEADS, HEAD = 32, 4, 128

# Where a block keeps half-precision scales, and their sizes. A second centres the weights on zero.
SCALES = {
    "Q4_0": {0: 1.0},
    "Q8_0": {0: 1.0},
    "Q4_K": {0: 1.0, 2: 7.5},
    "Q6_K": {208: 1.0},
}

Shape = tuple[int, ...]


def vocabulary(layers: int) -> int:
    """Cut with the layers, so that the output head keeps its share of the work."""
    return round(FULL_VOCABULARY * layers / FULL_LAYERS / 64) * 64


def tensors(layers: int, kind: str) -> dict[str, tuple[str, Shape]]:
    found: dict[str, tuple[str, Shape]] = {
        "token_embd": (kind, (vocabulary(layers), HIDDEN)),
        "output_norm": ("F32", (HIDDEN,)),
        "output": ("Q8_0" if kind == "Q8_0" else "Q6_K", (vocabulary(layers), HIDDEN)),
    }
    block: dict[str, tuple[str, Shape]] = {
        "attn_norm": ("F32", (HIDDEN,)),
        "attn_q": (kind, (HEADS * HEAD, HIDDEN)),
        "attn_k": (kind, (KV_HEADS * HEAD, HIDDEN)),
        "attn_v": (kind, (KV_HEADS * HEAD, HIDDEN)),
        "attn_q_norm": ("F32", (HEAD,)),
        "attn_k_norm": ("F32", (HEAD,)),
        "attn_output": (kind, (HIDDEN, HEADS * HEAD)),
        "ffn_norm": ("F32", (HIDDEN,)),
        "ffn_gate_inp": ("F32", (EXPERTS, HIDDEN)),
        "ffn_gate_exps": (kind, (EXPERTS, WIDTH, HIDDEN)),
        "ffn_up_exps": (kind, (EXPERTS, WIDTH, HIDDEN)),
        "ffn_down_exps": (kind, (EXPERTS, HIDDEN, WIDTH)),
    }
    found |= {f"blk.{i}.{name}": entry for i in range(layers) for name, entry in block.items()}
    return {f"{name}.weight": entry for name, entry in found.items()}


def random_blocks(rng: np.random.Generator, kind: str, count: int, rms: float) -> NDArray[np.uint8]:
    blocks = rng.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[Type[kind]][1]), np.uint8)
    if kind == "Q8_0":
        blocks[blocks == 0x80] = 0  # no quantiser writes -128

    def set_scales(part: NDArray[np.uint8], scale: float) -> NDArray[np.uint8]:
        scales = scale * rng.choice([-1, 1], (len(part), 1))
        for start, size in SCALES[kind].items():
            part[:, start : start + 2] = (scales * size).astype(np.float16).view(np.uint8)
        return part

    unit = float(gguf.dequantize(set_scales(blocks[:256], 1), Type[kind]).std())
    return set_scales(blocks, rms / unit)


def write(path: Path, layers: int, kind: str) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(layers)
    writer.add_context_length(40960)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(SLOTS * WIDTH)
    writer.add_expert_feed_forward_length(WIDTH)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(SLOTS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(vocabulary(layers))
    writer.add_tokenizer_model("none")

    listed = tensors(layers, kind)
    for name, (type_name, shape) in listed.items():
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[Type[type_name]]
        size = int(np.prod(shape)) // block_weights * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, Type[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    rng = np.random.default_rng(0)
    for name, (type_name, shape) in listed.items():
        # A product is as large as its input. So is an embedding, which keeps tokens apart.
        rms = 1 if name.startswith("token_embd") else shape[-1] ** -0.5
        if len(shape) == 1:
            writer.write_tensor_data(np.ones(shape, np.float32))
        elif type_name == "F32":
            writer.write_tensor_data((rng.normal(size=shape) * rms).astype(np.float32))
        else:
            count = int(np.prod(shape)) // gguf.GGML_QUANT_SIZES[Type[type_name]][0]
            writer.write_tensor_data(random_blocks(rng, type_name, count, rms))
    writer.close()
