"""Tiny safetensors checkpoints, each with the layer that it should compute."""

import json
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from containers import Tensor, floats, write_safetensors
from hf_layouts import LAYOUTS, colibri, fp8, method, mlx, mlx_mxfp8, mlx_nvfp4, mxfp4, plain
from oracle import Layer, Linear, Mlp, Rule

LAYER, EXPERTS, VOCABULARY = 1, 8, 16
PROJ, W123 = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
BARE_SUFFIXES = {".weight": "", ".bias": "_bias", ".weight_scale_inv": "_scale_inv"}


@dataclass(frozen=True)
class Recipe:
    model_type: str
    rule: Rule = field(default_factory=Rule)
    config: dict = field(default_factory=dict)
    hidden: int = 64
    intermediate_size: int = 96
    size_key: str = "moe_intermediate_size"
    experts_key: str = "num_experts"
    prefix: str = "model.layers."
    block: str = "mlp."
    router: str = "gate"
    correction_bias: str | None = None
    names: tuple = PROJ  # gate, up, down; or one name for gate and up, and down
    experts: str = "experts."
    stacked: bool = False
    transposed: bool = False
    bare: bool = False  # no ".weight" in the experts' names
    shared: str | None = None
    shared_names: tuple = PROJ
    shared_experts: int = 1
    shared_size_key: str | None = None
    shared_router: bool = False
    hashed: bool = False
    nested: bool = False  # within text_config
    layout: object = plain
    shared_layout: object = plain
    router_layout: object = plain

    def but(self, config=None, rule=None, **changes):
        rule = replace(self.rule, **(rule or {}))
        return replace(self, config=self.config | (config or {}), rule=rule, **changes)


class Model:
    """Change `config` and `tensors` before saving, to make a damaged checkpoint."""

    def __init__(self, recipe):
        self.recipe, self.rng, self.tensors = recipe, np.random.default_rng(7), {}
        self.block = f"{recipe.prefix}{LAYER}.{recipe.block}"
        self.config = {
            "model_type": recipe.model_type,
            "num_hidden_layers": LAYER + 1,
            "hidden_size": recipe.hidden,
            "intermediate_size": 8,
            "num_experts_per_tok": recipe.rule.top_k,
            recipe.size_key: recipe.intermediate_size,
            recipe.experts_key: EXPERTS,
        }
        if recipe.shared_size_key:
            self.config[recipe.shared_size_key] = recipe.shared_experts * recipe.intermediate_size
        self.config |= recipe.config
        router = self.linears([self.block + recipe.router], (EXPERTS, recipe.hidden), "router")
        self.layer = Layer(recipe.rule, router[0], self.routed_experts())
        self.add_routing_tables()
        if recipe.shared:
            self.add_shared_expert()

    def linears(self, stems, shape, role):
        """A matrix for each stem. Those with the same stem are stacked."""
        recipe, routed = self.recipe, role == "routed"
        layouts = {"routed": recipe.layout, "shared": recipe.shared_layout}
        result, stacks = [], {}
        for stem in stems:
            tensors, weights = layouts.get(role, recipe.router_layout)(self.rng, shape)
            result.append(Linear(weights))
            if routed and recipe.transposed:
                tensors = {key: Tensor(part.dtype, part.data.T) for key, part in tensors.items()}
            if recipe.rule.activation == "gpt-oss":
                tensors[".bias"], result[-1].bias = floats(self.rng.normal(size=shape[0]) / 2)
            for suffix, tensor in tensors.items():
                bare = BARE_SUFFIXES if routed and recipe.bare else {}
                stacks.setdefault(stem + bare.get(suffix, suffix), []).append(tensor)
        for name, parts in stacks.items():
            data = np.stack([part.data for part in parts]) if len(parts) > 1 else parts[0].data
            self.tensors[name] = Tensor(parts[0].dtype, data)
        return result

    def mlps(self, stems, names, intermediate, role):
        def read(name, *shape):
            return self.linears([stem + name for stem in stems], shape, role)

        hidden, activation = self.recipe.hidden, self.recipe.rule.activation
        if len(names) == 2:
            both = read(names[0], 2 * intermediate, hidden)
            rows = np.arange(2 * intermediate)
            halves = rows.reshape(-1, 2).T if activation == "gpt-oss" else rows.reshape(2, -1)
            gates, ups = ([rows_of(linear, half) for linear in both] for half in halves)
        else:
            gates = (
                [None] * len(stems)
                if activation == "relu2"
                else read(names[0], intermediate, hidden)
            )
            ups = read(names[1], intermediate, hidden)
        return [
            Mlp(*mlp) for mlp in zip(gates, ups, read(names[-1], hidden, intermediate), strict=True)
        ]

    def routed_experts(self):
        recipe = self.recipe
        numbers = ["" if recipe.stacked else f"{expert}." for expert in range(EXPERTS)]
        stems = [self.block + recipe.experts + number for number in numbers]
        return self.mlps(stems, recipe.names, recipe.intermediate_size, "routed")

    def add_routing_tables(self):
        if self.recipe.hashed:
            rows = [self.rng.permutation(EXPERTS) for _ in range(VOCABULARY)]
            self.layer.token_experts = np.array(rows, np.int64)[:, : self.recipe.rule.top_k]
            self.tensors[self.block + "gate.tid2eid"] = Tensor("I64", self.layer.token_experts)
        elif self.recipe.correction_bias:
            bias, self.layer.correction_bias = floats(self.rng.normal(size=EXPERTS) / 4, "F32")
            self.tensors[self.block + self.recipe.correction_bias] = bias

    def add_shared_expert(self):
        recipe = self.recipe
        stems, intermediate = [f"{recipe.prefix}{LAYER}.{recipe.shared}"], recipe.intermediate_size
        mlps = self.mlps(stems, recipe.shared_names, recipe.shared_experts * intermediate, "shared")
        self.layer.shared = mlps[0]
        if recipe.shared_router:
            stems = [self.block + "shared_expert_gate"]
            self.layer.shared_router = self.linears(stems, (1, recipe.hidden), "router")[0]

    def saved_config(self):
        if not self.recipe.nested:
            return self.config
        text = self.config | {"model_type": self.config["model_type"] + "_text"}
        return {
            "model_type": "wrapper",
            "quantization_config": text.pop("quantization_config", None),
            "text_config": text,
            "vision_config": {"hidden_size": 4},
        }

    def save(self, folder, shards=1, index=True, metadata=None):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.saved_config(), indent=2))
        if shards == 1:
            write_safetensors(folder / "model.safetensors", self.tensors, metadata)
            return folder
        files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
        places = {name: files[number % shards] for number, name in enumerate(self.tensors)}
        for file in files:
            part = {name: self.tensors[name] for name in places if places[name] == file}
            write_safetensors(folder / file, part, metadata)
        if index:
            text = json.dumps({"metadata": {"total_size": 0}, "weight_map": places}, indent=2)
            (folder / "model.safetensors.index.json").write_text(text)
        return folder


def rows_of(linear, rows):
    return Linear(linear.weight[rows], linear.bias[rows] if np.ndim(linear.bias) else 0.0)


ONE_SIZE = {"size_key": "intermediate_size", "experts_key": "num_local_experts"}
FUSED = {"names": ("gate_up_proj", "down_proj"), "stacked": True, "bare": True}
MLX = {"experts": "switch_mlp.", "stacked": True, "names": PROJ}
GRANITE_NAMES = ("input_linear", "output_linear")

MIXTRAL = Recipe("mixtral", block="block_sparse_moe.", names=W123, **ONE_SIZE)
GRANITE = MIXTRAL.but(
    model_type="granitemoe", router="router.layer", experts="", names=GRANITE_NAMES, stacked=True
)
QWEN3 = Recipe("qwen3_moe", Rule(renormalize=False))
QWEN_SHARED = Recipe(
    "qwen3_next",
    shared_size_key="shared_expert_intermediate_size",
    shared="mlp.shared_expert.",
    shared_experts=2,
    shared_router=True,
)
V2 = Recipe(
    "deepseek_v2",
    Rule(renormalize=False),
    experts_key="n_routed_experts",
    shared="mlp.shared_experts.",
    shared_experts=2,
)
GLM = V2.but(
    model_type="glm4_moe",
    rule={"score": "sigmoid", "renormalize": True},
    correction_bias="gate.e_score_correction_bias",
    shared_experts=1,
)
V3 = GLM.but(
    {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "topk_method": "noaux_tc"},
    {"scale": 2.5, "groups": 4, "groups_used": 2, "top_k": 3},
    model_type="deepseek_v3",
)
GLM_DSA = GLM.but(
    {"mlp_layer_types": ["dense", "sparse"]}, {"scale": 2.5}, model_type="glm_moe_dsa"
)
V41 = Recipe(
    "deepseek_v41",
    Rule(score="sqrtsoftplus", scale=1.5, limit=1.5, shared_limit=1.5),
    {"swiglu_limit": 1.5},
    experts_key="n_routed_experts",
    prefix="layers.",
    block="ffn.",
    correction_bias="gate.bias",
    names=W123,
    shared="ffn.shared_experts.",
    shared_names=W123,
    nested=True,
)
V4 = V41.but({"num_hash_layers": 1}, model_type="deepseek_v4", nested=False)
GPT_OSS = Recipe(
    "gpt_oss",
    Rule(score="logit", renormalize=False, activation="gpt-oss", limit=7),
    router="router",
    transposed=True,
    **ONE_SIZE,
    **FUSED,
)
NEMOTRON = GLM.but(
    {"hybrid_override_pattern": "ME"},
    {"activation": "relu2"},
    model_type="nemotron_h",
    prefix="backbone.layers.",
    block="mixer.",
    shared="mixer.shared_experts.",
    shared_size_key="moe_shared_expert_intermediate_size",
)
QWEN3_VL = Recipe(
    "qwen3_vl_moe", prefix="model.language_model.layers.", nested=True, transposed=True, **FUSED
)

FAMILIES = {
    "mixtral": MIXTRAL,
    "minimax_m2": MIXTRAL.but(
        model_type="minimax_m2",
        rule={"score": "sigmoid"},
        correction_bias="e_score_correction_bias",
    ),
    "olmoe": QWEN3.but(model_type="olmoe", size_key="intermediate_size"),
    "granitemoe": GRANITE,
    "granitemoeshared": GRANITE.but(
        model_type="granitemoeshared",
        shared="shared_mlp.",
        shared_size_key="shared_intermediate_size",
        shared_names=GRANITE_NAMES,
    ),
    "qwen2_moe": QWEN_SHARED.but(model_type="qwen2_moe", rule={"renormalize": False}),
    "qwen3_moe": QWEN3,
    "qwen3_moe-renormalised": QWEN3.but({"norm_topk_prob": True}, {"renormalize": True}),
    "qwen3_moe-odd-sizes": QWEN3.but(hidden=37, intermediate_size=19),
    "qwen3_vl_moe": QWEN3_VL,
    "qwen3_vl_moe-square-gate-up": QWEN3_VL.but(intermediate_size=32),
    "qwen3_vl_moe-square-down": QWEN3_VL.but(intermediate_size=64),
    "qwen3_vl_moe-resaved-square-gate-up": QWEN3_VL.but(intermediate_size=32, transposed=False),
    "qwen3_vl_moe-resaved-square-down": QWEN3_VL.but(intermediate_size=64, transposed=False),
    "qwen3_next": QWEN_SHARED,
    "qwen3_5_moe": QWEN_SHARED.but(model_type="qwen3_5_moe", nested=True, **FUSED),
    "qwen4_exp": QWEN_SHARED.but(model_type="qwen4_exp", nested=True),
    "deepseek_v2": V2.but({"n_group": 4, "topk_group": 1}),
    "deepseek_v2-grouped": V2.but(
        {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
        {"groups": 4, "groups_used": 2, "group_best": 1, "top_k": 3},
    ),
    "deepseek_v3": V3,
    "deepseek_v3-no-shared": V3.but({"n_shared_experts": 0}, shared=None),
    "deepseek_v32": V3.but(model_type="deepseek_v32"),
    "kimi_k2": V3.but(model_type="kimi_k2", prefix="language_model.model.layers.", nested=True),
    "glm4_moe": GLM.but({"routed_scaling_factor": 1.8}, {"scale": 1.8}),
    "glm4_moe_lite": GLM.but(rule={"scale": 1.8}, model_type="glm4_moe_lite"),
    "glm_moe_dsa": GLM_DSA,
    "deepseek_v4": V4,
    "deepseek_v4-hash": V4.but({"num_hash_layers": None}, hashed=True),
    "deepseek_v4-sigmoid": V4.but({"scoring_func": "sigmoid"}, {"score": "sigmoid"}),
    "deepseek_v41": V41.but({"gate_temp": 0.5}, {"temperature": 0.5}),
    "deepseek_v41-top1": V41.but(rule={"top_k": 1, "renormalize": False}),
    "deepseek_v41-no-limit": V41.but({"swiglu_limit": 0}, {"limit": 0, "shared_limit": 0}),
    "gpt_oss": GPT_OSS,
    "nemotron_h": NEMOTRON,
    "nemotron_h-block-types": NEMOTRON.but(
        {"layers_block_type": ["mamba", "moe"], "num_hidden_layers": None}
    ),
}

V4_FP4 = partial(mxfp4, suffixes=(".weight", ".scale"), dtypes=("I8", "F8_E8M0"))
V4_FP8 = partial(fp8, suffix=".scale", scale_dtype="F8_E8M0")
MLX_FP4 = partial(mxfp4, suffixes=(".weight", ".scales"), dtypes=("U32", "U8"))
FUSED_FP8 = QWEN3_VL.but(
    method("fp8", weight_block_size=[32, 32]),
    layout=partial(fp8, block=(32, 32), suffix=".weight_scale_inv", scale_dtype="F32"),
)
COLIBRI = GLM_DSA.but(method("fp8", weight_block_size=[128, 128]))


def mlx_recipe(recipe, bits):
    eight = partial(mlx, bits=8, dtype="F16")
    return recipe.but(
        {"quantization": {"bits": bits, "group_size": 32, "mode": "affine"}},
        layout=partial(mlx, bits=bits),
        shared_layout=eight,
        router_layout=eight,
        **MLX,
    )


QUANTIZED = {
    **{name: QWEN3.but(config, layout=layout) for name, (layout, config) in LAYOUTS.items()},
    **{f"mlx-{bits}": mlx_recipe(QWEN_SHARED, bits) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx-granite": mlx_recipe(GRANITE, 4),
    "mlx-gpt_oss": GPT_OSS.but(
        {"quantization": {"mode": "mxfp4"}},
        layout=MLX_FP4,
        names=PROJ,
        bare=False,
        transposed=False,
    ),
    "mlx-nvfp4-and-mxfp8": QWEN_SHARED.but(
        {"quantization": {"mode": "nvfp4", "a.module": {"mode": "mxfp8"}, "another": False}},
        layout=mlx_nvfp4,
        shared_layout=mlx_mxfp8,
        **MLX,
    ),
    "fp8-mlx": QWEN3.but({"quantization": {"mode": "mxfp8"}}, layout=mlx_mxfp8, **MLX),
    "fp8-fused": FUSED_FP8.but(hidden=80),
    "fp8-fused-square-gate-up": FUSED_FP8.but(intermediate_size=32),
    "fp8-fused-square-down": FUSED_FP8.but(intermediate_size=64),
    "fp8-fused-resaved": FUSED_FP8.but(intermediate_size=32, transposed=False),
    "mxfp4-gpt_oss": GPT_OSS.but(
        method("mxfp4"),
        layout=partial(mxfp4, suffixes=("_blocks", "_scales"), dtypes=("U8", "U8")),
        transposed=False,
    ),
    "fp8-block-granite": GRANITE.but(LAYOUTS["fp8-block"][1], layout=LAYOUTS["fp8-block"][0]),
    "fp8-tensor-granite": GRANITE.but(layout=LAYOUTS["fp8-tensor"][0]),
    "zero-point-granite": GRANITE.but(layout=LAYOUTS["int4-zero-point"][0]),
    "deepseek_v4-fp4": V4.but(
        hidden=160, layout=V4_FP4, shared_layout=partial(V4_FP8, block=(128, 128))
    ),
    "deepseek_v41-fp4": V41.but(
        method("fp8"), layout=V4_FP4, shared_layout=partial(V4_FP8, block=(32, 32))
    ),
    "colibri-int8": COLIBRI.but(layout=partial(colibri, bits=8)),
    "colibri-int4-odd": COLIBRI.but(
        intermediate_size=51,
        layout=partial(colibri, bits=4),
        shared_layout=partial(colibri, bits=8),
    ),
    "colibri-int4-grouped": COLIBRI.but(
        hidden=160, intermediate_size=128, layout=partial(colibri, bits=4, group=64)
    ),
    "colibri-int2": COLIBRI.but(intermediate_size=50, layout=partial(colibri, bits=2)),
}
