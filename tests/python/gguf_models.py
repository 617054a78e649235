"""Tiny GGUF files, written and decoded by the gguf package, with the layers they should compute."""

from dataclasses import dataclass, field, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from oracle import Layer, Linear, Mlp, Rule

LAYER, EXPERTS, VOCABULARY = 1, 8, 16

# Where a block keeps its half-precision scales; the rest of it may hold any bytes.
HALVES = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ1_S"], (0,)),
    **dict.fromkeys(["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}
ALL_TYPES = ["F32", "F16", "BF16", *HALVES, "IQ1_M", "MXFP4", "NVFP4"]
# The second half's size against the first, which centres the weights on zero.
MINIMUM_RATIOS = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def set_scales(blocks, name, scales):
    if name == "MXFP4":
        blocks[:, 0] = 127 + np.round(np.log2(abs(scales)))
    elif name == "NVFP4":
        exponents = np.clip(np.round(np.log2(abs(scales))) + 7, 0, 14).astype(np.uint8)
        blocks[:, :4] = blocks[:, :4] & 7 | exponents[:, None] << 3
    elif name == "IQ1_M":
        halves = scales.astype(np.float16).view(np.uint16)[:, None]
        nibbles = (halves >> np.arange(0, 16, 4) & 15).astype(np.uint8)
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        for start, ratio in zip(HALVES[name], [1, MINIMUM_RATIOS.get(name, 0)], strict=False):
            halves = (scales * ratio).astype(np.float16)
            blocks[:, start : start + 2] = halves[:, None].view(np.uint8)


def random_weights(rng, name, shape):
    """The stored bytes and their values, sized to keep a product about as large as its input."""
    kind, size = Type[name], 1 / np.sqrt(shape[-1])
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if block_weights == 1:
        stored = gguf.quantize((rng.normal(size=shape) * size).astype(np.float32), kind)
    else:
        blocks = rng.integers(0, 256, (np.prod(shape) // block_weights, block_bytes), np.uint8)
        sample = blocks[:64].copy()
        set_scales(sample, name, np.ones(len(sample)))
        scales = rng.uniform(0.5, 1.5, len(blocks)) * rng.choice([-1, 1], len(blocks))
        set_scales(blocks, name, scales * size / gguf.dequantize(sample, kind).std())
        stored = blocks.reshape(*shape[:-1], -1)
    return stored, gguf.dequantize(stored, kind).astype(np.float64)


@dataclass(frozen=True)
class Recipe:
    architecture: str = "qwen3moe"
    rule: Rule = field(default_factory=Rule)
    keys: dict = field(default_factory=dict)
    hidden: int = 64
    intermediate_size: int = 32
    types: tuple = ("F16", "BF16", "F32")  # of gate, up and down
    arrangement: str = "stacked"
    correction_bias: bool = False
    shared: bool = False
    shared_router: bool = False
    hashed: bool = False
    scaled: bool = False

    def but(self, keys=None, rule=None, **changes):
        rule = replace(self.rule, **(rule or {}))
        return replace(self, keys=self.keys | (keys or {}), rule=rule, **changes)


class Model:
    """Change `keys` and `tensors` before saving, to make a damaged file."""

    def __init__(self, recipe):
        self.recipe, self.rng, self.tensors = recipe, np.random.default_rng(7), {}
        self.keys = {
            "block_count": LAYER + 1,
            "embedding_length": recipe.hidden,
            "expert_count": EXPERTS,
            "expert_used_count": recipe.rule.top_k,
        } | recipe.keys
        self.add("ffn_norm.weight", np.ones(recipe.hidden, np.float32))
        router = self.linears("ffn_gate_inp", "F32", (EXPERTS, recipe.hidden))[0]
        self.layer = Layer(recipe.rule, router, self.routed_experts())
        if recipe.hashed:
            rows = [self.rng.permutation(EXPERTS)[: recipe.rule.top_k] for _ in range(VOCABULARY)]
            self.layer.token_experts = self.add("ffn_gate_tid2eid.weight", np.array(rows, np.int32))
        elif recipe.correction_bias:
            bias = self.rng.normal(size=EXPERTS).astype(np.float32) / 4
            self.layer.correction_bias = self.add("exp_probs_b.bias", bias)
        if recipe.shared:
            self.layer.shared = self.mlps("ffn_{}_shexp", (), 2 * recipe.intermediate_size)[0]
        if recipe.shared_router:
            self.layer.shared_router = self.linears("ffn_gate_inp_shexp", "F32", (recipe.hidden,))[
                0
            ]

    def add(self, name, data, kind=None):
        self.tensors[f"blk.{LAYER}.{name}"] = (data, kind)
        return data

    def linears(self, stem, type_name, shape):
        stored, weights = random_weights(self.rng, type_name, shape)
        self.add(f"{stem}.weight", stored, Type[type_name])
        weights = weights if len(shape) == 3 else weights[None]
        biases = np.zeros(weights.shape[:-1], np.float32)
        if self.recipe.rule.activation == "gpt-oss":
            biases += self.rng.normal(size=biases.shape) / 2
            self.add(f"{stem}.bias", biases.squeeze())
        if self.recipe.scaled and type_name == "NVFP4":
            factors = self.rng.uniform(0.5, 2, len(weights)).astype(np.float32)
            self.add(f"{stem}.input_scale", factors * 3)
            weights = weights * self.add(f"{stem}.scale", factors)[:, None, None]
        return [Linear(*pair) for pair in zip(weights, biases, strict=True)]

    def mlps(self, pattern, stack, intermediate, merged=False):
        hidden, (gate_type, up_type, down_type) = self.recipe.hidden, self.recipe.types
        downs = self.linears(pattern.format("down"), down_type, (*stack, hidden, intermediate))
        if merged:
            both = self.linears(
                pattern.format("gate_up"), up_type, (*stack, 2 * intermediate, hidden)
            )
            gates = [Linear(linear.weight[:intermediate]) for linear in both]
            ups = [Linear(linear.weight[intermediate:]) for linear in both]
        else:
            ups = self.linears(pattern.format("up"), up_type, (*stack, intermediate, hidden))
            gates = [None] * len(ups)
            if self.recipe.rule.activation != "relu2":
                gates = self.linears(
                    pattern.format("gate"), gate_type, (*stack, intermediate, hidden)
                )
        return [Mlp(*mlp) for mlp in zip(gates, ups, downs, strict=True)]

    def routed_experts(self):
        intermediate, arrangement = self.recipe.intermediate_size, self.recipe.arrangement
        if arrangement == "one by one":
            return [
                self.mlps(f"ffn_{{}}.{expert}", (), intermediate)[0] for expert in range(EXPERTS)
            ]
        return self.mlps("ffn_{}_exps", (EXPERTS,), intermediate, arrangement == "merged")

    def save(self, folder, prepare=None, **writer_options):
        """Returns the first file. `prepare` may add keys to the writer."""
        folder.mkdir(parents=True, exist_ok=True)
        architecture = self.recipe.architecture
        writer = gguf.GGUFWriter(folder / "model.gguf", architecture, **writer_options)
        if prepare:
            prepare(writer)
        for key, value in self.keys.items():
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return min(folder.glob("model*.gguf"))


def typed(name):
    size = max(gguf.GGML_QUANT_SIZES[Type[name]][0], 64)
    return Recipe(hidden=size, intermediate_size=size, types=(name,) * 3)


QWEN3 = Recipe()
GATED = Recipe("qwen3next", shared=True, shared_router=True)
V2 = Recipe("deepseek2", Rule(renormalize=False), {"expert_shared_count": 2}, shared=True)
BIASED = V2.but(
    {"expert_weights_norm": True, "expert_weights_scale": 2.5},
    {"score": "sigmoid", "renormalize": True, "scale": 2.5},
    correction_bias=True,
)
GROUP_KEYS = {"expert_group_count": 4, "expert_group_used_count": 2}
GROUPS = {"groups": 4, "groups_used": 2, "top_k": 3}
V4 = BIASED.but(
    {"expert_gating_func": 4, "swiglu_clamp_exp": [9.0, 0.75], "swiglu_clamp_shexp": [9.0, 1.25]},
    {"score": "sqrtsoftplus", "limit": 0.75, "shared_limit": 1.25},
    architecture="deepseek4",
)

ARCHITECTURES = {
    "llama": Recipe("llama"),
    "llama-one-by-one": Recipe("llama", arrangement="one by one"),
    "granitemoe": Recipe("granitemoe", keys={"residual_scale": 0.22}),
    "granitemoe-shared": Recipe("granitemoe", shared=True),
    "olmoe": Recipe("olmoe", Rule(renormalize=False)),
    "qwen2moe": GATED.but(architecture="qwen2moe", rule={"renormalize": False}),
    "qwen3moe": QWEN3,
    "qwen3moe-per-layer": QWEN3.but({"expert_used_count": [1, 3]}, {"top_k": 3}),
    "qwen3vlmoe": QWEN3.but(architecture="qwen3vlmoe"),
    "qwen3next": GATED,
    "qwen35moe": GATED.but(architecture="qwen35moe", arrangement="merged", types=("Q8_0",) * 3),
    "qwen4exp": GATED.but(architecture="qwen4exp"),
    "deepseek2-v2-lite": V2.but({"expert_weights_scale": 0.0}),
    "deepseek2-v2": V2.but(GROUP_KEYS, GROUPS | {"group_best": 1}),
    "deepseek2-v3": BIASED.but(GROUP_KEYS | {"expert_gating_func": 2}, GROUPS),
    "deepseek2-glm-flash": BIASED,
    "glm4moe": BIASED.but({"block_count": 3, "nextn_predict_layers": 1}, architecture="glm4moe"),
    "glm-dsa": BIASED.but(architecture="glm-dsa"),
    "minimax-m2": Recipe(
        "minimax-m2", Rule(score="sigmoid"), {"expert_gating_func": 2}, correction_bias=True
    ),
    "nemotron_h_moe": BIASED.but(architecture="nemotron_h_moe", rule={"activation": "relu2"}),
    "gpt-oss": Recipe(
        "gpt-oss",
        Rule(score="logit", renormalize=False, activation="gpt-oss", limit=7),
        types=("MXFP4",) * 3,
    ),
    "deepseek4": V4,
    "deepseek4-hash": V4.but({"hash_layer_count": 2}, hashed=True),
}

WEIGHT_TYPES = {
    **{name: typed(name) for name in ALL_TYPES},
    "NVFP4-scaled": typed("NVFP4").but(scaled=True, architecture="granitemoe", shared=True),
    "mixed": GATED.but(hidden=256, intermediate_size=96, types=("Q4_K", "Q6_K", "Q5_0")),
}
