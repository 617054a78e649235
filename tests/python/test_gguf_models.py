"""Every GGUF architecture and weight type computes what the gguf package says that it wrote."""

import struct

import gguf
import numpy as np
import pytest
from conftest import EXACT, INT8_BY_32, INT8_BY_256
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf_models import ARCHITECTURES, GATED, QWEN3, WEIGHT_TYPES, Model


def fast_tolerance(recipe):
    block = max(GGML_QUANT_SIZES[GGMLQuantizationType[name]][0] for name in recipe.types if name)
    return {1: EXACT, 256: INT8_BY_256}.get(block, INT8_BY_32)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(moekit, tmp_path, name):
    model = Model(ARCHITECTURES[name])
    moekit.check_all_precisions(model.save(tmp_path), model.layer, fast_tolerance(model.recipe))


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_weight_type(moekit, tmp_path, name):
    model = Model(WEIGHT_TYPES[name])
    moekit.check_all_precisions(model.save(tmp_path), model.layer, fast_tolerance(model.recipe))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_of_a_split_model_opens_it(moekit, tmp_path, small_first_shard):
    model = Model(GATED)
    model.save(tmp_path, split_max_tensors=3, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) >= 3
    for part in parts:
        moekit.check(part, model.layer)


@pytest.mark.parametrize("alignment", [1, 8, 4096])
def test_alignment(moekit, tmp_path, alignment):
    model = Model(QWEN3)
    path = model.save(tmp_path, lambda writer: writer.add_custom_alignment(alignment))
    moekit.check(path, model.layer)


def test_version_2(moekit, tmp_path):
    model = Model(QWEN3)
    path = model.save(tmp_path)
    path.write_bytes(b"GGUF" + struct.pack("<I", 2) + path.read_bytes()[8:])
    moekit.check(path, model.layer)


def test_a_vocabulary_and_long_strings_come_first(moekit, tmp_path):
    def add_tokenizer(writer):
        writer.add_token_list(["", "\0", *(f"token {i}" for i in range(20_000))])
        writer.add_token_scores([0.5] * 20_002)
        writer.add_chat_template("{{ text }}" * 5000)

    model = Model(QWEN3)
    moekit.check(model.save(tmp_path, add_tokenizer), model.layer)


@pytest.mark.parametrize("kind", ["UINT8", "INT8", "UINT16", "INT16", "UINT32", "UINT64", "INT64"])
def test_integer_keys_of_any_type(moekit, tmp_path, kind):
    def add_keys(writer):
        for key, value in keys.items():
            writer.add_key_value(f"qwen3moe.{key}", value, gguf.GGUFValueType[kind])

    model = Model(QWEN3)
    keys, model.keys = model.keys, {}
    moekit.check(model.save(tmp_path, add_keys), model.layer)


def test_types_and_sizes_matter_only_where_the_layer_uses_them(moekit, tmp_path):
    model = Model(QWEN3)
    model.tensors["output.weight"] = (np.zeros((2, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)
    model.tensors["wide"] = (np.zeros(1_048_577, np.float16), None)
    model.tensors["empty"] = (np.zeros((0, 4), np.float32), None)
    moekit.check(model.save(tmp_path), model.layer)


def test_both_forms_of_codebooks_give_the_same_bits(moekit, tmp_path):
    recipe = QWEN3.but(hidden=256, intermediate_size=256, types=("IQ2_XXS", "IQ1_M", "IQ3_XXS"))
    path = Model(recipe).save(tmp_path)
    moekit.write_input(recipe.hidden)
    outputs = set()
    for form in ("auto", "indices", "expanded"):
        assert moekit.run(path, "--codebooks", form).returncode == 0
        outputs.add(moekit.output.read_bytes())
    assert len(outputs) == 1
