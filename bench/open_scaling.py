"""Measures how opening a checkpoint grows with its number of tensors.

Writes sparse checkpoints with a tensor for each expert's projection, then times `moekit inspect`,
which opens one and describes every layer. Needs the standard library and GNU time.
"""

import argparse
import json
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

EXPERTS = 1000
SIZE = 32  # the hidden size and the intermediate size
F32_BYTES = 4
TENSORS_PER_LAYER = 3 * EXPERTS + 1

Entry = tuple[str, int, int]  # name, rows, offset


def entries(layers: int, router: str, expert: str) -> Iterator[Entry]:
    offset = 0
    for layer in range(layers):
        matrices = [(router.format(layer=layer), EXPERTS)] + [
            (expert.format(layer=layer, expert=number, projection=projection), SIZE)
            for number in range(EXPERTS)
            for projection in ("gate", "up", "down")
        ]
        for name, rows in matrices:
            yield name, rows, offset
            offset += rows * SIZE * F32_BYTES


def write_sparse(path: Path, header: bytes, layers: int) -> None:
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + layers * EXPERTS * (3 * SIZE + 1) * SIZE * F32_BYTES)


def write_safetensors(folder: Path, layers: int) -> Path:
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "hidden_size": SIZE,
        "moe_intermediate_size": SIZE,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 8,
    }
    (folder / "config.json").write_text(json.dumps(config))
    block = "model.layers.{layer}.mlp."
    header = {
        name: {
            "dtype": "F32",
            "shape": [rows, SIZE],
            "data_offsets": [offset, offset + rows * SIZE * F32_BYTES],
        }
        for name, rows, offset in entries(
            layers, block + "gate.weight", block + "experts.{expert}.{projection}_proj.weight"
        )
    }
    text = json.dumps(header, separators=(",", ":"), sort_keys=True).encode()
    write_sparse(folder / "model.safetensors", struct.pack("<Q", len(text)) + text, layers)
    return folder


def gguf_string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def write_gguf(folder: Path, layers: int) -> Path:
    u32, string, f32 = 4, 8, 0
    sizes = {
        "block_count": layers,
        "embedding_length": SIZE,
        "expert_count": EXPERTS,
        "expert_used_count": 8,
    }
    parts = [b"GGUF", struct.pack("<IQQ", 3, layers * TENSORS_PER_LAYER, len(sizes) + 1)]
    parts += [gguf_string("general.architecture"), struct.pack("<I", string), gguf_string("llama")]
    parts += [gguf_string(f"llama.{key}") + struct.pack("<II", u32, n) for key, n in sizes.items()]
    parts += [
        gguf_string(name) + struct.pack("<IQQIQ", 2, SIZE, rows, f32, offset)
        for name, rows, offset in entries(
            layers,
            "blk.{layer}.ffn_gate_inp.weight",
            "blk.{layer}.ffn_{projection}.{expert}.weight",
        )
    ]
    header = b"".join(parts)
    write_sparse(folder / "model.gguf", header + bytes(-len(header) % 32), layers)
    return folder / "model.gguf"


def inspect(program: Path, model: Path) -> tuple[float, float]:
    """Seconds and peak MiB. A child of this process would inherit its peak, hence GNU time."""
    command = ["time", "--format=%M", str(program.resolve()), "inspect", str(model), "--json"]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    if done.returncode != 0:
        raise SystemExit(done.stderr)
    return seconds, int(done.stderr.split()[-1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path(__file__).parents[1] / "build/moekit")
    parser.add_argument("--tensors", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts")
    arguments = parser.parse_args()
    print("| Container | Tensors | Seconds | µs a tensor | Peak MiB |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for container, write in (("GGUF", write_gguf), ("safetensors", write_safetensors)):
        for wanted in arguments.tensors:
            layers = -(-wanted // TENSORS_PER_LAYER)
            with tempfile.TemporaryDirectory() as folder:
                model = write(Path(folder), layers)
                runs = [inspect(arguments.program, model) for _ in range(arguments.repeats)]
            seconds, peak = min(runs)
            count = layers * TENSORS_PER_LAYER
            each = seconds / count * 1e6
            print(f"| {container} | {count:,} | {seconds:.2f} | {each:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
