"""Packed files from Python and in transformers, and importance matrices gathered from text."""

import pickle

import gguf
import hf_models
import numpy as np
import pytest
import safetensors
import torch
import transformers
from packed_files import with_every_layer
from tiny_models import FAMILIES, SIZES

import moekit


@pytest.fixture
def path(tmp_path):
    return with_every_layer(hf_models.Model(hf_models.QWEN3)).save(tmp_path / "model")


def test_packing_and_finding(path, x, tmp_path, monkeypatch):
    model = moekit.open(path, quantize="int8")
    wanted = model.layer(hf_models.LAYER)(x)
    assert model.packed is None
    report = model.pack(path / "int8.moekit")
    assert report == moekit.PackReport((path / "int8.moekit").stat().st_size, 48, 0, 0, True)
    assert model.packed == path / "int8.moekit"
    assert (
        moekit.open(path).packed is moekit.open(path, quantize="int8", packed=False).packed is None
    )
    with safetensors.safe_open(model.packed, "np") as file:
        assert file.metadata()["quantize"] == "int8"

    monkeypatch.chdir(path)
    named = moekit.open(".", packed="int8.moekit")
    monkeypatch.chdir(tmp_path)
    for layer in (
        model.layer(hf_models.LAYER),
        pickle.loads(pickle.dumps(named.layer(hf_models.LAYER))),
    ):
        np.testing.assert_array_equal(layer(x), wanted)
        assert layer.count().bytes_read % 4096 == 0


def test_a_mapped_layer_outlives_its_file_but_not_a_cut(path, x, tmp_path):
    model, output = moekit.open(path), tmp_path / "experts"
    model.pack(output)
    early = model.layer(hf_models.LAYER, packed=output)
    model.pack(output, quantize="int4")
    np.testing.assert_array_equal(early(x), model.layer(hf_models.LAYER)(x))
    late = model.layer(hf_models.LAYER, packed=output)
    output.write_bytes(b"")
    with pytest.raises(ValueError, match="experts: the packed file is truncated"):
        late(x)


def tokenizer(text):
    return {"input_ids": [byte % SIZES["vocab_size"] for byte in text.encode()]}


@pytest.fixture(scope="module")
def plain():
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("mixtral", **SIZES | FAMILIES["mixtral"])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def test_transformers_gathers_importance_and_loads_what_was_packed_with_it(plain, tmp_path):
    plain.save_pretrained(tmp_path)
    model, imatrix = moekit.transformers.from_pretrained(tmp_path), tmp_path / "imatrix.gguf"
    texts = ["The quick brown fox jumps over the lazy dog.", "Pack my box"]
    moekit.transformers.write_imatrix(model, tokenizer, texts, imatrix, window=32)

    experts, calls = plain.model.layers[1].mlp.experts, []
    with experts.register_forward_pre_hook(lambda _, given: calls.append(given)), torch.no_grad():
        for window in (texts[0][:32], texts[0][32:], texts[1]):
            plain(torch.tensor([tokenizer(window)["input_ids"]]))
    x, ids = (torch.cat([call[i] for call in calls]) for i in range(2))
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(imatrix).tensors}
    for expert, both in enumerate(experts.gate_up_proj.detach()):
        own = x[(ids == expert).any(-1)]
        gate, up = (own @ both.T).chunk(2, -1)
        for kind, rows in {"gate": own, "up": own, "down": gate * gate.sigmoid() * up}.items():
            name = f"blk.1.ffn_{kind}_exps.weight"
            spread = float(rows.abs().sum(0).max()) / 100
            np.testing.assert_allclose(found[f"{name}.in_sum"][expert], rows.sum(0), atol=spread)
            assert found[f"{name}.counts"][expert] == len(own)
            np.testing.assert_allclose(found[f"{name}.in_sum2"][expert], rows.square().sum(0), 1e-2)

    def logits(**options):
        with torch.no_grad():
            return moekit.transformers.from_pretrained(tmp_path, **options)(ids[None, :, 0]).logits

    rounded = logits(quantize="int4")
    model.moekit.pack(tmp_path / "int4.moekit", quantize="int4")
    assert logits(quantize="int4").equal(rounded)
    model.moekit.pack(tmp_path / "int4.moekit", quantize="int4", imatrix=imatrix)
    calibrated = logits(quantize="int4")
    assert not calibrated.equal(rounded)
    assert logits(packed=tmp_path / "int4.moekit", memory="64K").equal(calibrated)
    with pytest.raises(FileExistsError):
        moekit.transformers.write_imatrix(model, tokenizer, texts, tmp_path / "model.safetensors")
    with pytest.raises(moekit.UnsupportedError):
        moekit.transformers.write_imatrix(plain, tokenizer, texts, imatrix)
