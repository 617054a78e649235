"""Opening, describing, options, errors and lifetimes."""

import copy
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf_models
import hf_models
import numpy as np
import pytest
from hf_models import LAYER
from support import TOKENS, assert_close, normal, run_python

import moekit

MODELS = {
    "gguf": lambda: gguf_models.Model(gguf_models.ARCHITECTURES["qwen35moe"]),
    "mxfp4": lambda: hf_models.Model(hf_models.QUANTIZED["mxfp4-gpt_oss"]),
    "hashed": lambda: hf_models.Model(hf_models.FAMILIES["deepseek_v4-hash"]),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("precision", ["f32", "fast", "fine"])
def test_a_layer_computes_what_was_written(tmp_path, name, precision):
    """`fast` rounds activations only for quantised weights. The worst token measures 1.4%."""
    tolerance = 0.018 if precision != "f32" and name != "hashed" else 2e-5
    model = MODELS[name]()
    layer = moekit.open(model.save(tmp_path), precision=precision).layer(LAYER)
    x, token_ids = normal(TOKENS, layer.info.hidden), range(TOKENS)
    assert_close(layer(x, token_ids), model.layer(x, token_ids), tolerance)


def test_codebooks_change_the_size_and_no_bit(tmp_path):
    recipe = gguf_models.Recipe(hidden=256, intermediate_size=256, types=("IQ2_XXS",) * 3)
    model = moekit.open(gguf_models.Model(recipe).save(tmp_path))
    small, large = (model.layer(LAYER, codebooks=form) for form in ("indices", "expanded"))
    assert small.info.packed_bytes < 1.1 * small.info.bytes < large.info.packed_bytes
    x = normal(TOKENS, recipe.hidden)
    assert np.array_equal(small(x), large(x))


def test_description(path):
    model = moekit.open(path)
    assert (model.family, model.container, model.path) == ("deepseek_v3", "safetensors", path)
    assert (model.layer_count, model.moe_layers) == (2, (1,))
    info = model.describe(1)
    assert (info.hidden, info.intermediate_size, info.experts, info.top_k, info.groups) == (
        64,
        96,
        8,
        3,
        4,
    )
    assert (info.score, info.activation, info.scale) == ("sigmoid", "swiglu", 2.5)
    assert info.formats == info.shared_formats == dict.fromkeys(["gate", "up", "down"], "BF16")
    assert info.bytes == 2 * (9 * 3 * 64 * 96 + 8 * 64)
    assert model.layer(1).info == info


def test_a_layer_overrides_the_models_options(path, layer, x):
    model = moekit.open(path, quantize="int8")
    assert model.layer(1).info.packed_bytes < 0.6 * layer.info.packed_bytes
    assert 1e-3 < np.abs(model.layer(1)(x) - layer(x)).max() < 0.5
    assert np.array_equal(model.layer(1, quantize=None, threads=1)(x), layer(x))
    for isa in moekit.instruction_sets():
        assert_close(model.layer(1, quantize=None, isa=isa)(x), layer(x))


@pytest.mark.parametrize(
    ("options", "exception", "phrase"),
    [
        ({"quantize": "int5"}, ValueError, "None, 'int8', 'int4', not 'int5'"),
        ({"quantise": "int4"}, TypeError, "unknown option 'quantise'"),
        ({"precision": "f64"}, ValueError, "precision must be one of 'fast'"),
        ({"threads": 0}, ValueError, "threads must be"),
        ({"threads": 1.5}, TypeError, "integer"),
        ({"isa": "avx9"}, moekit.UnsupportedError, "'portable'"),
        ({"device": "tpu"}, moekit.UnsupportedError, "'tpu'"),
    ],
)
def test_wrong_options(path, options, exception, phrase):
    with pytest.raises(exception, match=phrase):
        moekit.open(path, **options)
    with pytest.raises(exception, match=phrase):
        moekit.open(path).layer(1, **options)


def test_exceptions_carry_the_librarys_message(path, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.gguf"):
        moekit.open(tmp_path / "absent.gguf")
    with pytest.raises(FileNotFoundError, match=r"models/absent\.gguf"):
        moekit.open("models/absent.gguf")
    with pytest.raises(ValueError, match="null byte"):
        moekit.open(f"{path}\0")
    with pytest.raises(ValueError, match="layer 0 is not an MoE layer"):
        moekit.open(path).layer(0)
    with pytest.raises(OverflowError):
        moekit.open(path).layer(2**64 + 1)
    with pytest.raises(moekit.UnsupportedError, match="zaya"):
        moekit.open(hf_models.Model(hf_models.QWEN3.but(model_type="zaya")).save(tmp_path))


def test_a_file_that_shrinks_later(path, x, tmp_path):
    folder = shutil.copytree(path, tmp_path / "copy")
    loaded, lazy = (moekit.open(folder).layer(1) for _ in range(2))
    loaded.load()
    os.truncate(folder / "model.safetensors", 100)
    assert np.array_equal(loaded(x), moekit.open(path).layer(1)(x))
    with pytest.raises(ValueError, match="truncated"):
        lazy(x)


def test_lack_of_memory(path):
    code = """
        import resource, sys, numpy, moekit
        weights = numpy.zeros((1 << 14, 1 << 14), numpy.float32)
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (1 << 26), -1))
        try:
            moekit.Linear(weights)
        except MemoryError as error:
            print(error)
    """
    assert "weights" in run_python(code)


def test_closing(path, x):
    descriptors = len(os.listdir("/proc/self/fd"))
    with moekit.open(path) as model:
        layer = model.layer(1)
    with pytest.raises(ValueError, match="Model is closed"):
        model.layer(1)
    wanted, twin = layer(x), copy.deepcopy(layer)
    layer.close()
    layer.close()
    with pytest.raises(ValueError, match="Layer is closed"):
        layer(x)
    assert np.array_equal(twin(x), wanted)
    assert len(os.listdir("/proc/self/fd")) > descriptors
    del twin
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_pickling_keeps_the_path_and_options(path, x, monkeypatch):
    monkeypatch.chdir(path)
    layer = moekit.open(".", quantize="int4").layer(1)
    monkeypatch.chdir("/")
    assert np.array_equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


def test_threads_share_a_layer_until_one_closes_it(layer):
    inputs = [normal(200, 64, seed=seed) for seed in range(24)]
    wanted = [layer(x) for x in inputs]

    def attempt(number):
        if number == 16:
            layer.close()
        return layer(inputs[number])

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(attempt, number) for number in range(len(inputs))]
    for future, y in zip(futures, wanted, strict=True):
        assert "closed" in str(future.exception()) or np.array_equal(future.result(), y)
    assert futures[16].exception()
    assert not all(future.exception() for future in futures)
