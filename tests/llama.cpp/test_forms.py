"""Every form of the experts' graph and every type, against the plain host."""

import host
import numpy as np
import pytest
from gguf_models import ALL_TYPES
from host import LAYER_CALLS, assert_exact, assert_fused, assert_rounded, logits, plain
from whole_models import FAMILIES, GELU, PINNED_HOST_ONLY, QWEN3, Model, with_every_expert

NAMED = ["qwen3moe", "qwen2moe", "deepseek2", "gpt-oss"]
PINNED_HOST_TYPES = ["Q2_0", "F8_E4M3"] if host.NAME == "pinned" else []
TYPES = ALL_TYPES + PINNED_HOST_TYPES
WIDE = QWEN3.but(hidden=256, intermediate_size=256, experts=4, top_k=2)


def family(name):
    if name in PINNED_HOST_ONLY and host.NAME != "pinned":
        pytest.skip("this host is older than that family")
    return FAMILIES[name]


def layer_calls(name):
    return LAYER_CALLS + (name == "relu-squared")  # Nemotron-H drops tokens after its last layer


def stacks(recipe):
    return 2 if recipe.merged or None in recipe.types else 3


@pytest.mark.parametrize("name", FAMILIES)
def test_a_layer_is_one_call(tmp_path, name):
    model = Model(family(name)).save(tmp_path)
    result = logits(model)
    assert result.calls == {"fused": layer_calls(name), "unfused": 0, "dense": 0}
    assert_exact(result, plain(model))


@pytest.mark.parametrize("name", NAMED)
def test_quantised_models_with_default_settings(tmp_path, name):
    kind = "MXFP4" if name == "gpt-oss" else "Q4_0"
    recipe = family(name).but(types=(kind,) * 3, dense_type="Q8_0")
    model = Model(with_every_expert(recipe))
    result = logits(model.save(tmp_path / "stored"))
    assert_fused(result)
    assert result.calls["dense"] > 0
    # On floats the host rounds nothing. Measured: 1.3% to 1.7%, and 2.6% for deepseek2.
    expected = plain(model.save(tmp_path / "floats", as_floats=True))
    assert_rounded(result, expected, 0.03 if name == "deepseek2" else 0.02)


@pytest.mark.parametrize(
    "types", [*((name,) * 3 for name in TYPES), ("Q4_K", "Q5_0", "Q6_K")], ids="-".join
)
def test_types(tmp_path, types):
    # The host rounds activations for all but F32, so it gets the same values as floats.
    dense_type = "Q8_0" if "F16" in types[0] else types[0]
    model = Model(
        WIDE.but(types=types, dense_type=dense_type, scaled=types[0] in ("NVFP4", "F8_E4M3"))
    )
    result = logits(model.save(tmp_path / "stored"), MOEKIT_PRECISION="f32")
    assert_fused(result)
    assert_exact(result, plain(model.save(tmp_path / "floats", as_floats=True)))


def test_codebooks_are_expanded_only_if_memory_is_plentiful(tmp_path):
    model = Model(WIDE.but(types=("IQ2_XXS", "IQ1_M", "IQ3_XXS"))).save(tmp_path)
    plentiful = logits(model)
    assert plentiful.log.count("expanded for speed") == 1
    # Beside the other weights, this is three times the 440 KiB of experts.
    scarce = host.with_free_memory(tmp_path, model.stat().st_size // 1024 + 2 * 440)
    for settings in (scarce, {"MOEKIT_CODEBOOKS": "indices"}, {"MOEKIT_CODEBOOKS": "expanded"}):
        result = logits(model, **settings)
        assert "expanded for speed" not in result.log
        assert "have a budget" not in result.log
        assert np.array_equal(result.logits, plentiful.logits)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_callback_on_every_node_sees_the_hosts_matmuls(tmp_path, name):
    model = Model(family(name)).save(tmp_path)
    result, expected = logits(model, "--watch=all"), plain(model, "--watch=all")
    matmuls = layer_calls(name) * stacks(family(name))
    assert result.calls == {"fused": 0, "unfused": matmuls, "dense": 0}
    assert_exact(result, expected)
    assert len(result.matmuls()) >= matmuls
    np.testing.assert_allclose(result.matmuls(), expected.matmuls(), rtol=1e-4)


def test_a_scale_of_zero_does_not_hide_a_matmul(tmp_path):
    model = Model(family("scaled"))
    model.tensors["blk.0.ffn_up_exps.scale"][0][::2] = 0
    path = model.save(tmp_path)
    result, expected = logits(path, "--watch=all"), plain(path, "--watch=all")
    np.testing.assert_allclose(result.matmuls(), expected.matmuls(), rtol=1e-4)


@pytest.mark.parametrize("op", ["MUL_MAT_ID", "ADD_ID", "GLU", "MUL", "VIEW", "ADD"])
def test_a_callback_may_cut_the_layer_anywhere(tmp_path, op):
    model = Model(family("gpt-oss")).save(tmp_path)
    result = logits(model, f"--watch={op}")
    assert result.calls["unfused"] == 3 * LAYER_CALLS
    assert_exact(result, plain(model))


def test_a_layer_with_gelu_is_one_call(tmp_path):
    model = Model(with_every_expert(GELU)).save(tmp_path)
    result = logits(model)
    assert_fused(result)
    assert_rounded(result, plain(model), 0.001)


@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss", "scaled", "merged"])
def test_lora_runs_unfused_and_fusing_resumes_without_it(tmp_path, name):
    model = Model(family(name))
    path = model.save(tmp_path)
    arguments = ["--lora", model.save_lora(tmp_path / "lora.gguf"), "--drop-lora"]
    result = logits(path, *arguments)
    assert result.calls == {"fused": 2 * 8, "unfused": 3 * stacks(model.recipe), "dense": 0}
    assert_exact(result, plain(path, *arguments))
    assert host.errors(result, plain(path)).max() > 0.1


@pytest.mark.parametrize("unknown", [(0,), (1,), (2,), (0, 1), (0, 1, 2)], ids=str)
def test_unknown_types_stay_with_the_host(tmp_path, unknown):
    types = tuple("Q1_0" if i in unknown else "F32" for i in range(3))
    model = Model(with_every_expert(WIDE.but(types=types))).save(tmp_path)
    result = logits(model)
    assert result.calls == {"fused": 0, "unfused": (3 - len(unknown)) * LAYER_CALLS, "dense": 0}
    assert result.log.count("(q1_0) and its like stay with llama.cpp") == 1
    assert ("no experts to run" in result.log) == (len(unknown) == 3)
    assert_rounded(result, plain(model))


@pytest.mark.parametrize("name", NAMED)
def test_the_comparisons_notice_wrong_experts(tmp_path, name):
    model = Model(family(name))
    path = model.save(tmp_path / "right")
    expected = plain(path)
    with pytest.raises(AssertionError):
        assert_exact(logits(path, MOEKIT_QUANTIZE="int8"), expected)

    gate, up = "blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight"
    model.tensors[gate], model.tensors[up] = model.tensors[up], model.tensors[gate]
    swapped = logits(model.save(tmp_path / "wrong"))
    with pytest.raises(AssertionError):
        assert_rounded(swapped, expected, 0.03)
