"""Writes a seed folder for each fuzz target from the tests' own fixtures.

Usage: PYTHONPATH=tests/python write_seeds.py FOLDER MOEKIT. The layers are as small as their
formats allow, so that most mutations fall on a header.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf_models
import hf_models
import mlp_models
import numpy as np
import residual_models
from containers import safetensors_bytes, safetensors_parts
from packed_files import with_every_layer, write_gguf_imatrix, write_legacy_imatrix


def models_of(module, recipes):
    """Those of the recipes, and the module's models with residual streams."""
    models = {name: module.Model(recipe) for name, recipe in recipes.items()}
    for family, (_, shapes) in residual_models.CASES.items():
        model = residual_models.make_model(family)
        if isinstance(model, module.Model):
            residual_models.add_tensors(model, shapes)
            models[f"{family}-residual"] = model
    return models


def write_gguf(folder):
    recipes = {
        name: recipe.but(hidden=4, intermediate_size=2, types=("F16", "BF16", "F32"))
        for name, recipe in gguf_models.ARCHITECTURES.items()
    }
    for name, recipe in gguf_models.WEIGHT_TYPES.items():
        recipes[name] = recipe.but(intermediate_size=2, types=(*recipe.types[:2], "F16"))
    for name, model in models_of(gguf_models, recipes).items():
        with tempfile.TemporaryDirectory() as scratch:
            path = model.save(Path(scratch), add_tokens)
            (folder / "gguf" / name).write_bytes(path.read_bytes())


def add_tokens(writer):
    writer.add_token_list(["a", "bc"])


def write_safetensors_and_config(folder):
    recipes = {
        name: recipe.but(hidden=4, intermediate_size=2)
        for name, recipe in hf_models.FAMILIES.items()
    }
    for name, recipe in hf_models.QUANTIZED.items():
        recipes[name] = recipe.but(hidden=64, intermediate_size=32)
    for name, model in models_of(hf_models, recipes).items():
        config = json.dumps(model.saved_config()).encode()
        header, data = safetensors_parts(model.tensors)
        stamps = {"colibri.fmt": json.dumps({next(iter(header)): "int8-row"})}
        text = json.dumps(header | {"__metadata__": stamps}, separators=(",", ":")).encode()
        index = json.dumps({"metadata": {}, "weight_map": {"t": f"shards/{name}.safetensors"}})
        (folder / "safetensors" / name).write_bytes(b"\0".join([config, text, data]))
        (folder / "config" / name).write_bytes(b"\0".join([config, index.encode()]))
        (folder / "shards" / f"{name}.safetensors").write_bytes(safetensors_bytes(text, data))
    whole_file = safetensors_bytes(text, data)
    (folder / "safetensors" / "whole-file").write_bytes(b"\0".join([config, b"", whole_file]))


def write_mlp(folder):
    for dtype in ("F32", "BF16", "F64"):
        model = mlp_models.Model(dtype, input_size=3, hidden_size=2, hidden_layers=0, num_experts=2)
        header, data = safetensors_parts(model.tensors)
        texts = [json.dumps(each).encode() for each in (model.config, header)]
        (folder / "safetensors" / f"mlp-{dtype}").write_bytes(b"\0".join([*texts, data]))


def write_npy(folder):
    for number, dtype in enumerate(["<f2", "<f4", ">f4", "<f8", "i1", ">u2", "<i4", "<u8"]):
        for order in "CF":
            with (folder / "npy" / f"{number}{order}").open("wb") as file:
                array = np.arange(24).reshape(2, 3, 4).astype(dtype, order)
                np.lib.format.write_array(file, array, (number % 3 + 1, 0))


def write_records(folder):
    sizes = {"bytes": 4096, "shared_bytes": 0, "file_bytes": 4000, "shared_file_bytes": 0}
    shared = {"shared_bytes": 8192, "shared_file_bytes": 8000}
    layers = [{"index": 0, "experts": 5, **sizes}, {"index": 3, "experts": 5, **sizes, **shared}]
    picks = np.random.default_rng(1).integers(-1, 5, size=(10, 4)).tolist()
    calls = [
        {"layer": i % 2, "tokens": 2, "shared": i % 2 == 1, "ids": ids}
        for i, ids in enumerate(picks)
    ]
    uses = [layer | {"tokens": 9, "uses": [9, 0, 4, 4, 1, 9]} for layer in layers]
    for kind, records in {"trace": layers + calls, "profile": uses}.items():
        lines = [json.dumps(r) for r in [{"format": f"moekit-{kind}", "version": 1}, *records]]
        (folder / "records" / kind).write_bytes("".join(f"{line}\n" for line in lines).encode())
        (folder / "records" / f"{kind}-windows").write_bytes("\r\n".join(lines).encode("utf-8-sig"))


def write_packed(folder, program):
    """Model N is packed-models/N, and its first file's name begins with N too."""
    means = {"blk.1.ffn_up_exps.weight": np.arange(8.0).reshape(2, 4)}
    write_gguf_imatrix(folder / "imatrix" / "gguf", means, inputs=[1, -1])
    write_legacy_imatrix(folder / "imatrix" / "legacy", means)
    means = {"blk.1.ffn_up_exps.weight": np.arange(512.0).reshape(8, 64)}
    imatrix = write_legacy_imatrix(folder / "packed-models" / "imatrix", means)
    small = gguf_models.QWEN3.but(intermediate_size=8)
    scattered = hf_models.QUANTIZED["gptq-act-order"]
    cases = [
        (gguf_models.Model(gguf_models.GATED.but(intermediate_size=8)), ()),
        (gguf_models.Model(gguf_models.ARCHITECTURES["gpt-oss"]), ()),
        (
            gguf_models.Model(small.but(hidden=256, types=("IQ2_XS", "Q4_K", "F16"))),
            ("--quantize=int8",),
        ),
        (gguf_models.Model(small), ("--quantize=int4", f"--imatrix={imatrix}")),
        (with_every_layer(hf_models.Model(scattered.but(hidden=64, intermediate_size=32))), ()),
    ]
    for number, (model, options) in enumerate(cases):
        path = folder / "packed-models" / str(number)
        if isinstance(model, gguf_models.Model):
            model.save(path.parent).rename(path)
        else:
            (model.save(path, index=False) / "model.safetensors").rename(
                path / f"{number}.safetensors"
            )
        output = folder / "packed" / str(number)
        subprocess.run(
            [program, "pack", path, "--output", output, *options],
            check=True,
            stdout=subprocess.DEVNULL,
        )


def main():
    folder = Path(sys.argv[1])
    targets = "gguf", "safetensors", "config", "npy", "records", "packed", "imatrix"
    for name in (*targets, "shards", "packed-models"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    write_gguf(folder)
    write_safetensors_and_config(folder)
    write_mlp(folder)
    write_npy(folder)
    write_records(folder)
    write_packed(folder, sys.argv[2])


if __name__ == "__main__":
    main()
