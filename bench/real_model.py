"""Compares every MoE layer of a published model with transformers, on real hidden states.

transformers runs in float32 on the checkpoint's own weights. The text is Python's language
reference, which every Python carries. Prints a Markdown table.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOPICS = ["execmodel", "objects"]
TOKENS_PER_TOPIC = 512

# The options of each row, and the error that no layer may pass.
SETTINGS = {
    "--precision f32": 1e-4,
    "--precision fast": 0.03,
    "--precision bf16": 0.03,
    "--quantize int8 --precision f32": 0.03,
    "--quantize int8": 0.03,
    "--quantize int4": 0.2,
}

Floats = NDArray[np.float32]


@dataclass
class Record:
    x: Floats
    y: Floats


def record_layers(folder: str) -> list[Record]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    records: list[Record] = []

    def keep(_module: Any, inputs: Any, output: Any) -> None:
        y = output[0] if isinstance(output, tuple) else output
        records.append(Record(*(t.flatten(0, -2).numpy().copy() for t in (inputs[0], y))))

    for layer in model.model.layers:
        layer.block_sparse_moe.register_forward_hook(keep)
    texts = [" ".join(topics[name].split()) for name in TOPICS]
    batch = tokenizer(texts, truncation=True, max_length=TOKENS_PER_TOPIC, return_tensors="pt")
    with torch.no_grad():
        model.model(**batch)
    return records


def run_layer(command: list[str], x: Floats) -> Floats:
    with tempfile.TemporaryDirectory() as name:
        source, result = Path(name) / "x.npy", Path(name) / "y.npy"
        np.save(source, x)
        subprocess.run([*command, "--input", source, "--output", result], check=True)
        y: Floats = np.load(result)
        return y


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/moekit")
    program = parser.parse_args().program
    folder = snapshot_download(MODEL)
    records = record_layers(folder)
    print(f"{MODEL}: {len(records)} layers, {len(records[0].x)} tokens, relative L2 error\n")
    print("| options | median layer | worst layer | median token | worst token |")
    print("|---|---|---|---|---|")
    passed = True
    for options, limit in SETTINGS.items():
        layers, tokens = [], []
        for index, record in enumerate(records):
            command = [program, "run", folder, "--layer", str(index), *options.split()]
            gap = run_layer(command, record.x).astype(np.float64) - record.y
            layers.append(float(np.linalg.norm(gap) / np.linalg.norm(record.y)))
            tokens.append(np.linalg.norm(gap, axis=1) / np.linalg.norm(record.y, axis=1))
        figures = (np.median(layers), np.max(layers), np.median(tokens), np.max(tokens))
        print(f"| `{options}` |", " | ".join(f"{figure:.1e}" for figure in figures), "|")
        passed &= bool(np.max(layers) <= limit)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
