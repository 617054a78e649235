"""bitsandbytes' NF4. The decoder here is held to that of the library, and moekit to this one."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from conftest import INT8_BY_32
from containers import Tensor
from hf_layouts import method
from hf_models import FAMILIES, QWEN3, Model

VECTORS = np.load(Path(__file__).with_name("vectors") / "bitsandbytes.npz")
STATE = ".weight.quant_state.bitsandbytes__nf4"
CONFIG = partial(method, "bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type="nf4")


def decode(arrays):
    state = json.loads(arrays[STATE].tobytes())
    scales = arrays[".weight.absmax"]
    if "nested_blocksize" in state:
        outer = arrays[".weight.nested_absmax"].repeat(state["nested_blocksize"])[: len(scales)]
        scales = arrays[".weight.nested_quant_map"][scales] * outer
        scales += np.float32(state["nested_offset"])
    pairs = arrays[".weight"].reshape(-1, 1)
    values = arrays[".weight.quant_map"][np.hstack([pairs >> 4, pairs & 15]).ravel()]
    return (values * scales.repeat(state["blocksize"])[: len(values)]).reshape(state["shape"])


def text(state):
    return np.frombuffer(json.dumps(state).encode(), np.uint8)


def nf4(rng, shape, block=64, nested=0, storage="U8"):
    count, size = -(-np.prod(shape) // block), 2 / np.sqrt(shape[1])
    state = {"quant_type": "nf4", "blocksize": block, "dtype": "bfloat16", "shape": shape}
    arrays = {
        ".weight": rng.integers(0, 256, (np.prod(shape) // 2, 1), np.uint8),
        ".weight.quant_map": VECTORS[".weight.quant_map"],
        ".weight.absmax": (rng.uniform(0.5, 1.5, count) * size).astype("f4"),
    }
    if nested:
        state |= {"nested_blocksize": nested, "nested_dtype": "float32", "nested_offset": size}
        arrays |= {
            ".weight.nested_absmax": arrays[".weight.absmax"][: -(-count // nested)] / 2,
            ".weight.absmax": rng.integers(0, 256, count, np.uint8),
            ".weight.nested_quant_map": VECTORS[".weight.nested_quant_map"],
        }
    arrays[STATE] = text(state)
    tensors = {key: Tensor("U8" if a.itemsize == 1 else "F32", a) for key, a in arrays.items()}
    if storage == "BF16":
        tensors[".weight"] = Tensor(storage, arrays[".weight"].ravel().view("u2")[:, None])
    return tensors, decode(arrays).astype(np.float64)


def test_this_decoder_is_the_librarys():
    np.testing.assert_array_equal(decode(VECTORS), VECTORS["values"])


DOUBLE = partial(nf4, nested=256)
RECIPES = {
    "single": QWEN3.but(layout=nf4),
    "double, in several runs": QWEN3.but(layout=DOUBLE, hidden=320, intermediate_size=256),
    "blocks that cross rows": QWEN3.but(layout=partial(nf4, block=128, nested=7), hidden=72),
    "stored as floats": QWEN3.but(layout=partial(DOUBLE, storage="BF16")),
    "router and shared": FAMILIES["qwen2_moe"].but(shared_layout=DOUBLE, router_layout=DOUBLE),
    "fused gate and up": FAMILIES["granitemoeshared"].but(shared_layout=partial(nf4, nested=5)),
}


@pytest.mark.parametrize("name", RECIPES)
def test_nf4(moekit, tmp_path, name):
    model = Model(RECIPES[name].but(CONFIG()))
    moekit.check_all_precisions(model.save(tmp_path, shards=3), model.layer, INT8_BY_32)


@pytest.mark.parametrize("changes", [{"bnb_4bit_quant_type": "fp4"}, {"load_in_8bit": True}])
def test_other_kinds_are_refused(moekit, tmp_path, changes):
    moekit.refuses(Model(QWEN3.but(CONFIG(**changes), layout=nf4)).save(tmp_path), *changes)


def restated(**changes):
    return lambda old: text(json.loads(old.tobytes()) | changes)


@pytest.mark.parametrize(
    ("suffix", "change", "phrases"),
    [
        (STATE, restated(shape=[64, 96]), ["up_proj.weight", "[64, 96]"]),
        (STATE, restated(blocksize=32), ["weight.absmax", "shape"]),
        (STATE, restated(blocksize=0), ["blocksize", "up_proj"]),
        (STATE, restated(nested_offset=None), ["nested_offset"]),
        (STATE, restated(quant_type="fp4"), ["fp4"]),
        (STATE, lambda old: old[:-9], ["up_proj"]),
        (".weight", lambda old: old[:-1], ["up_proj.weight", "bytes"]),
        (".weight.quant_map", lambda old: old[::-1], ["quant_map", "table of NF4"]),
    ],
)
def test_damage(moekit, tmp_path, suffix, change, phrases):
    model = Model(QWEN3.but(CONFIG(), layout=DOUBLE))
    tensor = model.tensors[f"{model.block}experts.3.up_proj{suffix}"]
    tensor.data = change(tensor.data)
    moekit.refuses(model.save(tmp_path), *phrases)
