"""Checkpoints as people and their tools really leave them."""

import json

import gguf_models
import pytest
from containers import safetensors_bytes, safetensors_parts, write_safetensors
from hf_layouts import LAYOUTS
from hf_models import QWEN3, Model

INDEX = "model.safetensors.index.json"


@pytest.fixture
def model():
    return Model(QWEN3)


@pytest.mark.parametrize("file", ["config.json", INDEX])
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n") + "\r\n",
        lambda text: "\n" + text.replace("  ", "\t") + "\n\n",
        lambda text: json.dumps(json.loads(text), separators=(",", ":"), sort_keys=True),
        lambda text: text.replace("model", "m\\u006fdel"),
        lambda text: text.replace(
            "{", '{"note": ["modèle 模型", Infinity, NaN], "unset": null,', 1
        ),
    ],
    ids=["bom", "crlf", "tabs", "compact", "escapes", "extras"],
)
def test_json_spelling(moekit, tmp_path, model, file, rewrite):
    path = model.save(tmp_path, shards=2) / file
    path.write_bytes(rewrite(path.read_text()).encode())
    moekit.check(tmp_path, model.layer)


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_size": 64.0, "num_experts": 8.0, "num_hidden_layers": 2.0},
        {"num_experts": None, "num_local_experts": 8},
        dict.fromkeys(["mlp_only_layers", "text_config", "quantization_config", "hidden_act"]),
        {"norm_topk_prob": 0, "hidden_act": "swish", "quantization_config": {}},
    ],
)
def test_config_values(moekit, tmp_path, model, changes):
    model.config |= changes
    moekit.check(model.save(tmp_path), model.layer)


@pytest.mark.parametrize("padding", [b" ", b"   ", b"\n", b"\0\0"])
def test_header_padding(moekit, tmp_path, model, padding):
    header, data = safetensors_parts(model.tensors)
    text = json.dumps({"__metadata__": None} | dict(reversed(header.items())), indent=1).encode()
    file = model.save(tmp_path) / "model.safetensors"
    file.write_bytes(safetensors_bytes(text + padding, data))
    moekit.check(tmp_path, model.layer)


@pytest.mark.parametrize(
    "name", [".", "./", "config.json", INDEX, "model-00002-of-00002.safetensors"]
)
def test_ways_to_name_a_checkpoint(moekit, tmp_path, model, name):
    folder = model.save(tmp_path / "my modèle [v2]", shards=2)
    moekit.check(f"{folder}/{name}", model.layer)
    moekit.check(name, model.layer, cwd=folder)


def test_hugging_face_cache(moekit, tmp_path, model):
    snapshot = model.save(tmp_path / "snapshots" / "0123abcd", shards=2)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    moekit.check(snapshot, model.layer)
    moekit.check(snapshot / "model-00001-of-00002.safetensors", model.layer)
    moekit.refuses(tmp_path, "snapshots")


@pytest.mark.parametrize("shards", [1, 2])
def test_other_copies_in_the_folder_are_left_alone(moekit, tmp_path, model, shards):
    write_safetensors(model.save(tmp_path, shards) / "consolidated.safetensors", model.tensors)
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK\3\4")
    moekit.check(tmp_path, model.layer)


def test_a_named_file_wins_over_the_folders_own(moekit, tmp_path, model):
    other = Model(QWEN3.but(intermediate_size=32))
    write_safetensors(other.save(tmp_path) / "model.safetensors", model.tensors)
    write_safetensors(tmp_path / "tuned.safetensors", other.tensors)
    moekit.check(tmp_path / "tuned.safetensors", other.layer)


def test_shards_without_an_index_beside_macos_droppings(moekit, tmp_path, model):
    model.save(tmp_path, shards=3, index=False)
    (tmp_path / "._model-00001-of-00003.safetensors").write_bytes(b"\0\5\26\7")
    moekit.check(tmp_path, model.layer)


@pytest.mark.parametrize("count", [2, 3])
def test_shards_numbered_from_zero(moekit, tmp_path, model, count):
    files = sorted(model.save(tmp_path, shards=3, index=False).glob("*.safetensors"))
    for number, file in enumerate(files):
        file.rename(tmp_path / f"part-{number:05}-of-{count:05}.safetensors")
    moekit.check(tmp_path, model.layer)


def test_gguf_without_its_extension(moekit, tmp_path):
    model = gguf_models.Model(gguf_models.QWEN3)
    moekit.check(model.save(tmp_path).rename(tmp_path / "sha256-0123abcd"), model.layer)


@pytest.fixture
def other():
    """The same shapes as `model`, with other weights."""
    return Model(QWEN3.but(layout=LAYOUTS["f16"][0]))


def notice(moekit, path):
    return moekit.run(path).stderr


def test_saved_again_as_one_file(moekit, tmp_path, model):
    for shard in model.save(tmp_path, shards=2).glob("*.safetensors"):
        shard.unlink()
    moekit.refuses(tmp_path, "model-00001-of-00002.safetensors")
    for name in (".", INDEX, "model.safetensors"):
        moekit.check(model.save(tmp_path) / name, model.layer)


def test_index_of_the_source_model(moekit, tmp_path, model):
    for shard in model.save(tmp_path, shards=5).glob("*.safetensors"):
        shard.unlink()
    write_safetensors(model.save(tmp_path, 2, index=False) / "original.safetensors", model.tensors)
    for name in (".", INDEX, "model-00002-of-00002.safetensors"):
        moekit.check(tmp_path / name, model.layer)
    assert "no shard that" in notice(moekit, tmp_path)
    (tmp_path / "model-00001-of-00002.safetensors").unlink()
    moekit.refuses(tmp_path, "model-00001-of-00002.safetensors")


def test_two_checkpoints_in_one_folder(moekit, tmp_path, model, other):
    model.save(other.save(tmp_path, shards=2))
    moekit.check(tmp_path, model.layer)
    assert "reading model.safetensors" in notice(moekit, tmp_path)
    named = {"model.safetensors": model, INDEX: other, "model-00002-of-00002.safetensors": other}
    for name, wanted in named.items():
        moekit.check(tmp_path / name, wanted.layer)
        assert not notice(moekit, tmp_path / name)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    moekit.refuses(tmp_path, "model-00002-of-00002.safetensors")


def test_an_index_that_lists_the_single_file_among_others(moekit, tmp_path, model):
    index, first = model.save(tmp_path, shards=2) / INDEX, "model-00001-of-00002.safetensors"
    (tmp_path / first).rename(tmp_path / "model.safetensors")
    index.write_text(index.read_text().replace(first, "model.safetensors"))
    moekit.check(tmp_path, model.layer)
    assert not notice(moekit, tmp_path)


def test_a_config_that_names_its_weights(moekit, tmp_path, model, other):
    model.config["transformers_weights"] = "tuned.safetensors"
    write_safetensors(model.save(tmp_path) / "tuned.safetensors", other.tensors)
    moekit.check(tmp_path, other.layer)
    moekit.check(tmp_path / "model.safetensors", model.layer)
    for value in ("../tuned.safetensors", "tuned.bin", 3):
        model.config["transformers_weights"] = value
        moekit.refuses(model.save(tmp_path), "transformers_weights")
