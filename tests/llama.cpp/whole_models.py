"""Tiny whole models, attention and vocabulary included, that llama.cpp runs."""

from dataclasses import dataclass, field, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf_models import random_weights
from hf_layouts import e4m3, pack

TOKENS = ["<unk>", "<s>", "</s>", "<0x0A>", "\u2581", *map(chr, range(33, 127))]
HEADS, LATENT, RANK = 2, 32, 4

# The gguf package cannot decode these.
NEWER_TYPES = {"Q1_0": 41, "Q2_0": 42, "F8_E4M3": 43}
gguf.GGML_QUANT_SIZES.update({41: (128, 18), 42: (64, 18), 43: (1, 1)})


def newer_weights(rng, name, shape):
    """The stored bytes and their values."""
    if name == "F8_E4M3":
        stored = (rng.integers(0, 32, shape) + rng.choice([0, 128], shape)).astype(np.uint8)
        return stored, e4m3(stored)
    bits, levels = {"Q1_0": (1, [-1, 1]), "Q2_0": (2, [-1, 0, 1, 2])}[name]
    codes = rng.integers(0, len(levels), (np.prod(shape) * bits // 128, 128 // bits))
    scales = rng.choice([-1 / 16, 1 / 16], (len(codes), 1)).astype(np.float16)
    blocks = np.hstack([scales.view(np.uint8), pack(codes, bits, np.uint8)])
    return blocks.reshape(*shape[:-1], -1), (np.take(levels, codes) * scales).reshape(shape)


@dataclass(frozen=True)
class Recipe:
    architecture: str = "qwen3moe"
    keys: dict = field(default_factory=dict)
    norms: tuple = ("attn_norm", "ffn_norm")
    head_norms: bool = False
    layers: int = 2
    hidden: int = 64
    intermediate_size: int = 32
    experts: int = 8
    top_k: int = 3
    types: tuple = ("F32",) * 3  # of the experts' gate, up and down; None for no gate
    dense_type: str = "F32"
    merged: bool = False
    scaled: bool = False
    shared: bool = False
    seed: int = 0

    def but(self, keys=None, **changes):
        return replace(self, keys=self.keys | (keys or {}), **changes)


def with_every_expert(recipe):
    """Every token takes every expert, so that rounding cannot change its choice."""
    keys = {key: value for key, value in recipe.keys.items() if "expert_group" not in key}
    return replace(recipe, keys=keys, top_k=recipe.experts)


class Model:
    def __init__(self, recipe):
        self.recipe, self.rng = recipe, np.random.default_rng(recipe.seed)
        self.tensors = {}  # name: stored bytes, their type, and their values
        hidden = recipe.hidden
        self.keys = {
            "block_count": recipe.layers,
            "context_length": 512,
            "embedding_length": hidden,
            "feed_forward_length": recipe.intermediate_size,
            "expert_feed_forward_length": recipe.intermediate_size,
            "expert_count": recipe.experts,
            "expert_used_count": recipe.top_k,
            "attention.head_count": HEADS,
            "attention.head_count_kv": HEADS,
            "attention.layer_norm_rms_epsilon": 1e-6,
        } | recipe.keys
        self.floats("token_embd.weight", self.rng.normal(size=(len(TOKENS), hidden)))
        self.floats("output_norm.weight", np.ones(hidden))
        self.matrix("output", recipe.dense_type, len(TOKENS), hidden)
        for layer in range(recipe.layers):
            block = f"blk.{layer}."
            for norm in recipe.norms:
                self.floats(f"{block}{norm}.weight", self.rng.uniform(0.5, 1.5, hidden))
            if recipe.architecture == "llama4" and layer % 2 == 0:
                parts = [self.attention, self.dense_mlp]
            elif recipe.architecture == "nemotron_h_moe":  # whose layers are of one kind each
                parts = [[self.mamba, self.attention, self.experts][min(layer, 2)]]
            elif recipe.architecture == "qwen35moe":  # whose last layer drafts tokens
                parts = [self.gated_attention if layer else self.delta_net, self.experts]
                parts += [self.draft_head] * (layer == recipe.layers - 1)
            elif recipe.architecture == "deepseek2":
                parts = [self.latent_attention, self.experts]
            else:
                parts = [self.attention, self.experts]
            for part in parts:
                part(block)

    def floats(self, name, values):
        values = values.astype(np.float32)
        self.tensors[name] = (values, Type.F32, values)

    def matrix(self, stem, type_name, *shape):
        if type_name in NEWER_TYPES:
            kind, (stored, values) = (
                NEWER_TYPES[type_name],
                newer_weights(self.rng, type_name, shape),
            )
        else:
            kind, (stored, values) = Type[type_name], random_weights(self.rng, type_name, shape)
        self.tensors[f"{stem}.weight"] = (stored, kind, values.astype(np.float32))

    def attention(self, block):
        hidden = self.recipe.hidden
        for name in ["q", "k", "v", "output"]:
            self.matrix(f"{block}attn_{name}", self.recipe.dense_type, hidden, hidden)
        for name in "qk" if self.recipe.head_norms else "":
            self.floats(f"{block}attn_{name}_norm.weight", np.ones(hidden // HEADS))
        if self.recipe.architecture == "gpt-oss":
            self.floats(f"{block}attn_sinks.weight", self.rng.normal(size=HEADS))
            self.floats(f"{block}attn_output.bias", self.rng.normal(size=hidden) / 4)

    def latent_attention(self, block):
        hidden, kind, head, rotary = self.recipe.hidden, self.recipe.dense_type, 32, 16
        self.keys |= {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": LATENT,
            "attention.kv_lora_rank": LATENT,
            "attention.key_length": LATENT + rotary,
            "attention.value_length": LATENT,
            "attention.key_length_mla": head + rotary,
            "attention.value_length_mla": head,
            "rope.dimension_count": rotary,
        }
        self.floats(f"{block}attn_q_a_norm.weight", np.ones(LATENT))
        self.floats(f"{block}attn_kv_a_norm.weight", np.ones(LATENT))
        self.matrix(f"{block}attn_q_a", kind, LATENT, hidden)
        self.matrix(f"{block}attn_q_b", kind, HEADS * (head + rotary), LATENT)
        self.matrix(f"{block}attn_kv_a_mqa", kind, LATENT + rotary, hidden)
        self.matrix(f"{block}attn_k_b", kind, HEADS, LATENT, head)
        self.matrix(f"{block}attn_v_b", kind, HEADS, head, LATENT)
        self.matrix(f"{block}attn_output", kind, hidden, HEADS * head)

    def gated_attention(self, block):
        self.attention(block)
        self.matrix(f"{block}attn_q", "F32", 2 * self.recipe.hidden, self.recipe.hidden)

    def delta_net(self, block):
        hidden, taps = self.recipe.hidden, 4
        self.keys |= {
            "ssm.conv_kernel": taps,
            "ssm.inner_size": hidden,
            "ssm.state_size": hidden // HEADS,
            "ssm.time_step_rank": HEADS,
            "ssm.group_count": HEADS,
        }
        rows = {"attn_qkv": 3 * hidden, "attn_gate": hidden, "ssm_out": hidden}
        for name, count in (rows | {"ssm_alpha": HEADS, "ssm_beta": HEADS}).items():
            self.matrix(block + name, "F32", count, hidden)
        self.matrix(f"{block}ssm_conv1d", "F32", 3 * hidden, taps)
        self.floats(f"{block}ssm_dt.bias", np.zeros(HEADS))
        self.floats(f"{block}ssm_a", -np.ones(HEADS))
        self.floats(f"{block}ssm_norm.weight", np.ones(hidden // HEADS))

    def draft_head(self, block):
        hidden = self.recipe.hidden
        self.matrix(f"{block}nextn.eh_proj", "F32", hidden, 2 * hidden)
        for name in ["enorm", "hnorm"]:
            self.floats(f"{block}nextn.{name}.weight", np.ones(hidden))

    def dense_mlp(self, block):
        hidden, intermediate, kind = (
            self.recipe.hidden,
            self.recipe.intermediate_size,
            self.recipe.dense_type,
        )
        self.matrix(f"{block}ffn_gate", kind, intermediate, hidden)
        self.matrix(f"{block}ffn_up", kind, intermediate, hidden)
        self.matrix(f"{block}ffn_down", kind, hidden, intermediate)

    def mamba(self, block):
        hidden, state, taps = self.recipe.hidden, 16, 4
        self.keys |= {
            "ssm.conv_kernel": taps,
            "ssm.inner_size": hidden,
            "ssm.state_size": state,
            "ssm.time_step_rank": HEADS,
            "ssm.group_count": 1,
        }
        self.matrix(f"{block}ssm_in", "F32", 2 * hidden + 2 * state + HEADS, hidden)
        self.matrix(f"{block}ssm_conv1d", "F32", hidden + 2 * state, taps)
        self.matrix(f"{block}ssm_out", "F32", hidden, hidden)
        self.floats(f"{block}ssm_conv1d.bias", np.zeros(hidden + 2 * state))
        self.floats(f"{block}ssm_dt.bias", np.zeros(HEADS))
        self.floats(f"{block}ssm_a", -np.ones((HEADS, 1)))
        self.floats(f"{block}ssm_d", np.ones((HEADS, 1)))
        self.floats(f"{block}ssm_norm.weight", np.ones((1, hidden)))

    def experts(self, block):
        recipe = self.recipe
        hidden, intermediate, experts = recipe.hidden, recipe.intermediate_size, recipe.experts
        self.matrix(f"{block}ffn_gate_inp", "F32", experts, hidden)
        shapes = {
            "gate": (intermediate, hidden),
            "up": (intermediate, hidden),
            "down": (hidden, intermediate),
        }
        stacks = {n: (t, shapes[n]) for n, t in zip(shapes, recipe.types, strict=True) if t}
        for name in stacks if recipe.shared else []:
            self.matrix(f"{block}ffn_{name}_shexp", recipe.dense_type, *shapes[name])
        if recipe.merged:
            stacks = {
                "gate_up": (recipe.types[1], (2 * intermediate, hidden)),
                "down": stacks["down"],
            }
        for name, (kind, shape) in stacks.items():
            stem = f"{block}ffn_{name}_exps"
            self.matrix(stem, kind, experts, *shape)
            if recipe.scaled and name != "gate_up":
                self.floats(f"{stem}.scale", self.rng.uniform(0.5, 2, experts))
            if recipe.architecture == "gpt-oss":  # a tenth of the units pass its limit of 7
                size = 1 if name == "down" else 4
                self.floats(f"{stem}.bias", self.rng.normal(size=(experts, shape[0])) * size)
        if recipe.architecture == "gpt-oss":
            self.floats(f"{block}ffn_gate_inp.bias", self.rng.normal(size=experts) / 4)
        if recipe.architecture in ("qwen2moe", "qwen35moe"):
            self.floats(f"{block}ffn_gate_inp_shexp.weight", self.rng.normal(size=hidden) / 8)
        if recipe.architecture in ("deepseek2", "nemotron_h_moe"):
            self.floats(f"{block}exp_probs_b.bias", self.rng.normal(size=experts) / 8)

    def save(self, folder, as_floats=False, **writer_options):
        """Returns the first file. `as_floats` writes the same values in F32."""
        folder.mkdir(parents=True, exist_ok=True)
        architecture = self.recipe.architecture
        writer = gguf.GGUFWriter(folder / "model.gguf", architecture, **writer_options)
        for key, value in self.keys.items():
            name, kind = f"{architecture}.{key}", gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                name, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind
            )
        writer.add_tokenizer_model("llama")
        writer.add_token_list(TOKENS)
        special = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, gguf.TokenType.BYTE]
        writer.add_token_types(special + [gguf.TokenType.NORMAL] * (len(TOKENS) - len(special)))
        for name, (stored, kind, values) in self.tensors.items():
            if as_floats:
                writer.add_tensor(name, values)
            else:
                writer.add_tensor(name, stored, raw_dtype=kind)
        finish(writer)
        return min(folder.glob("model*.gguf"))

    def save_lora(self, path):
        """An adapter for every stack of experts, and for the attention's output."""
        writer = gguf.GGUFWriter(path, self.recipe.architecture)
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", RANK)
        for name, (_, _, values) in self.tensors.items():
            if name.endswith(("_exps.weight", "attn_output.weight")):
                *stack, rows, columns = values.shape
                for suffix, shape in [("a", (RANK, columns)), ("b", (rows, RANK))]:
                    factor = self.rng.normal(size=(*stack, *shape)) / np.sqrt(2 * shape[1])
                    writer.add_tensor(f"{name}.lora_{suffix}", factor.astype(np.float32))
        finish(writer)
        return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


QWEN3 = Recipe(head_norms=True)
DEEPSEEK2 = Recipe(
    "deepseek2",
    {
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
        "expert_group_count": 4,
        "expert_group_used_count": 2,
    },
    shared=True,
)
GPT_OSS = Recipe(
    "gpt-oss", {"attention.sliding_window": 16}, norms=("attn_norm", "post_attention_norm")
)
CLAMPED = {
    "swiglu_clamp_exp": [0.5, 1.25],
    "attention.sliding_window": 16,
    "attention.sliding_window_pattern": [True, False],
}
NEMOTRON = {
    "attention.layer_norm_epsilon": 1e-6,
    "expert_shared_feed_forward_length": 32,
    "attention.head_count_kv": [0, HEADS, 0, 0],
    "feed_forward_length": [0, 0, 32, 32],
}
LLAMA4 = Recipe("llama4", {"interleave_moe_layer_step": 2}, layers=4, top_k=1, shared=True)

# One for each form of the graph that fuses. All have two layers of experts.
FAMILIES = {
    "qwen3moe": QWEN3,
    "qwen2moe": Recipe("qwen2moe", shared=True),
    "deepseek2": DEEPSEEK2,
    "gpt-oss": GPT_OSS,
    "mixtral": Recipe("llama", top_k=2),
    "merged": DEEPSEEK2.but(merged=True),
    "scaled": QWEN3.but(scaled=True),
    "top-1": QWEN3.but(top_k=1),
    "every-expert": QWEN3.but(top_k=8),
    "relu-squared": Recipe(
        "nemotron_h_moe",
        NEMOTRON,
        layers=4,
        norms=("attn_norm",),
        types=(None, "F32", "F32"),
        shared=True,
    ),
    "weighted-input": LLAMA4,
    "limit-on-silu": Recipe("step35", CLAMPED),
    "limit-on-gate": QWEN3.but(CLAMPED, architecture="maple"),
    "rescaled": QWEN3.but(architecture="mellum"),
    "weighted-input-of-each-slot": LLAMA4.but(top_k=2),
    "relu": Recipe("smallthinker", {"expert_gating_func": 1}),
}
PINNED_HOST_ONLY = {"limit-on-gate", "rescaled"}

# ggml looks GELU up in a table of halves, so this is not exact.
GELU = Recipe("grok", norms=("attn_norm", "attn_output_norm", "ffn_norm", "layer_output_norm"))

# Two layers, and a third for multi-token prediction.
MTP = Recipe(
    "qwen35moe",
    {
        "nextn_predict_layers": 1,
        "full_attention_interval": 2,
        "expert_shared_feed_forward_length": 32,
        "rope.dimension_sections": [8, 4, 4, 0],
    },
    norms=("attn_norm", "post_attention_norm"),
    head_norms=True,
    layers=3,
    shared=True,
)
