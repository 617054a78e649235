"""Every MoE family in transformers agrees with its own code, or is refused by name."""

import copy
import dataclasses
import json
import os
import re
import subprocess
from pathlib import Path

import census
import numpy as np
import pytest
import torch
from census_plugin import compare_plug_in
from support import ROOT, assert_close, normal

COMMAND = os.environ.get("MOEKIT", Path(ROOT, "build/moekit"))
REFUSED = {
    "doge": "product keys",
    "ernie4_5_vl_moe": "modality",
    "nllb-moe": "capacity",
    "switch_transformers": "capacity",
    "zaya": "previous layer",
}
TOKENS = 24
TOKEN_IDS = torch.arange(TOKENS)[None]

# Values that no family has by default. A config gets those that it has a field for.
UNUSUAL = (
    census.each(1.7, "routed_scaling_factor route_scale router_scaling_factor")
    | census.each(1.3, "moe_routed_scaling_factor moe_router_scaling_factor")
    | census.each(3, "n_shared_experts num_shared_experts moe_num_shared_experts")
    | census.each(3, "num_experts_per_tok top_k_experts moe_k moe_topk moe_top_k")
    | census.each([1.0, 0, 0.5, 0.75], "swiglu_limits expert_swiglu_limit_list")
    | census.each([0, 1.5, 1.0, 0.25], "swiglu_limits_shared share_expert_swiglu_limit_list")
    | census.each(2, "first_k_dense_replace num_dense_layers num_dense_blocks decoder_sparse_step")
    | census.each(2, "interleave_moe_layer_step moe_layer_interval moe_layer_start_index")
    | {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"}
    | {"swiglu_limit": 0.75, "swiglu_alpha": 1.2, "mlp_gate_softcap": 0.5, "mlp_up_softcap": 1.5}
    | {"rms_norm_eps": 0.1, "post_norm_eps": 0.3, "output_multiplier": 0.7}
    | {"moe_router_logit_softcapping": 0.8, "expert_selection_fn": "sigmoid"}
    | {"moe_latent_size": 32, "mlp_bias": True, "use_expert_bias": False}
    | {"expert_layer_period": 3, "expert_layer_offset": 0, "moe_normalize_expert_weights": None}
)
OWN_UNUSUAL = {
    "cohere2_moe": {"norm_topk_prob": True},
    "deepseek_v4": {"n_shared_experts": 1, "mlp_layer_types": ["hash_moe", "moe"] * 2},
    "hunyuan_v1_moe": {"moe_topk": [1, 2, 3, 4]},
    "phimoe": {"num_experts_per_tok": 2, "router_jitter_noise": 0.2},
}


def unusual_keys(family):
    config = census.config_of(family).get_text_config()
    config = getattr(config, "ffn_config", config)
    fields = {field.name for field in dataclasses.fields(config)}
    changes = UNUSUAL | {"norm_topk_prob": not getattr(config, "norm_topk_prob", None)}
    return {key: changes[key] for key in fields & set(changes)} | OWN_UNUSUAL.get(family, {})


def moe_layers(model):
    """The decoder layers that have experts, by number, each with the module that owns them."""
    layers = {}
    for name, module in model.named_modules():
        match = re.fullmatch(r"(.*(?:layers|blocks)\.(\d+))(\.\w+)?", name)
        kind = type(module).__name__  # JetMoE's `experts` are those of its attention
        if match and (kind == "JetMoeMoE" if "JetMoe" in kind else hasattr(module, "experts")):
            layers[int(match[2])] = model.get_submodule(match[1]), module
    return layers


@torch.no_grad()
def block_output(layer, block, x):
    if block is layer:  # Gemma has no block: these are the lines of its decoder layer
        _, weights, ids = layer.router(x[0])
        return layer.experts(layer.pre_feedforward_layernorm_2(x[0]), ids, weights)
    y = block(x, TOKEN_IDS) if getattr(block, "is_hash", False) else block(x)
    y = y[0] if isinstance(y, tuple) else y
    beside = getattr(layer, "shared_mlp", None)  # Granite's shared expert
    return (y + beside(x) if beside else y).reshape(TOKENS, -1)


def command(*arguments):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True)


def compare_command(folder, model):
    done = command("inspect", folder, "--json")
    assert done.returncode == 0, done.stderr
    layers = moe_layers(model)
    assert [layer["layer"] for layer in json.loads(done.stdout)["moe_layers"]] == sorted(layers)
    x, files = normal(1, TOKENS, census.HIDDEN), [folder / f"{name}.npy" for name in "xty"]
    np.save(files[0], x[0])
    np.save(files[1], TOKEN_IDS[0].numpy())
    for number in {min(layers), max(layers)}:
        flags = ["--input", files[0], "--token-ids", files[1], "--output", files[2]]
        done = command("run", folder, "--layer", number, "--precision=f32", "--threads=1", *flags)
        assert done.returncode == 0, done.stderr
        assert_close(np.load(files[2]), block_output(*layers[number], torch.tensor(x)))


def test_the_census_is_whole():
    assert len(census.FAMILIES) >= 82
    assert set(REFUSED) < set(census.FAMILIES)


@pytest.mark.parametrize("family", census.FAMILIES)
def test_family(tmp_path, family):
    folder, model = tmp_path / "saved", census.build(family)
    model.save_pretrained(folder)
    compare_plug_in(family, folder, copy.deepcopy(model))
    if family in REFUSED:
        done = command("inspect", folder)
        assert done.returncode == 1
        assert re.search(f"model_type '{family}.*{REFUSED[family]}", done.stderr)
        return
    compare_command(folder, model)

    # With little but sizes in the config, the defaults must be those of transformers.
    (folder / "config.json").write_text(json.dumps(census.keys_of(family) | {"model_type": family}))
    compare_command(folder, model)

    # Every key must be applied. This model also keeps the names that its tensors have in memory.
    model = census.build(family, **unusual_keys(family))
    model.save_pretrained(tmp_path / "unusual", save_original_format=False)
    compare_command(tmp_path / "unusual", model)
