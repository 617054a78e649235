"""A published model from a packed int4 file: its perplexity, its start and a second process.

It is calibrated on the GNU GPL and on one commit's docs/architecture.md. It is measured on the text
of perplexity.py, which is Python's language reference. Files that exist in FOLDER are used again.
"""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from perplexity import MODEL, PROMPT, evaluate, report, windows_of
from transformers import AutoTokenizer

import moekit
import moekit.transformers

LICENCE, PAGE = Path("/usr/share/common-licenses/GPL-3"), "0edf4c3:docs/architecture.md"
CHARACTERS, ROUNDS = 16000, 7


def prepare(name: str, folder: Path) -> Path:
    imatrix, packed = folder / "imatrix.gguf", folder / "int4.moekit"
    folder.mkdir(parents=True, exist_ok=True)
    if not imatrix.exists():
        page = subprocess.check_output(["git", "show", PAGE], cwd=Path(__file__).parent, text=True)
        texts = [" ".join(text.split())[:CHARACTERS] for text in (LICENCE.read_text(), page)]
        model = moekit.transformers.from_pretrained(name)
        moekit.transformers.write_imatrix(
            model, AutoTokenizer.from_pretrained(name), texts, imatrix
        )
    if not packed.exists():
        moekit.open(name).pack(packed, quantize="int4", imatrix=imatrix)
    return packed


def perplexity(name: str, packed: Path) -> None:
    windows = windows_of(AutoTokenizer.from_pretrained(name), 16)
    plain = evaluate(moekit.transformers.from_pretrained(name), windows)
    print("| | perplexity | change | same likeliest token | same greedy text |")
    print("|---|---|---|---|---|")
    report("unquantised", plain, plain)
    calibrated = evaluate(moekit.transformers.from_pretrained(name, packed=packed), windows)
    report("calibrated int4", calibrated, plain)


def first_token(name: str, **options: Any) -> tuple[float, Any]:
    gc.collect()  # or the time would include freeing the model before this one
    start = time.perf_counter()
    model = moekit.transformers.from_pretrained(name, **options)
    model.generate(torch.arange(PROMPT)[None] + 100, max_new_tokens=1, do_sample=False)
    return time.perf_counter() - start, model


def start(name: str, packed: Path) -> None:
    name = str(moekit.open(name).path)  # given an id, transformers would wait for the hub each time
    first_token(name, packed=packed)  # which imports the model's code
    first_token(name, quantize="int4", packed=False)  # which fills the page cache
    ratios = []
    for _ in range(ROUNDS):
        slow = first_token(name, quantize="int4", packed=False)[0]
        quick = first_token(name, packed=packed)[0]
        ratios.append(slow / quick)
        print(f'first token: {slow:.2f} s with quantize="int4", {quick:.2f} s from the packed file')
    print(f"median ratio: {statistics.median(ratios):.1f}")


# Loads all experts, and prints their bytes and how much its private memory grew.
SECOND_PROCESS = """
import json, re, sys, moekit
def private():
    sizes = re.findall(r"Private_\\w+: *(\\d+)", open("/proc/self/smaps_rollup").read())
    tables = re.findall(r"VmPTE:\\s*(\\d+)", open("/proc/self/status").read())
    return 1024 * sum(map(int, sizes + tables))
before, model = private(), moekit.open(sys.argv[1], packed=sys.argv[2])
layers = [model.layer(index) for index in model.moe_layers]
for layer in layers:
    layer.load()
print(json.dumps([model.counters.resident_bytes, private() - before]))
"""


def sharing(name: str, packed: Path) -> None:
    model = moekit.open(name, packed=packed)
    layers = [model.layer(index) for index in model.moe_layers]
    for layer in layers:
        layer.load()
    output = subprocess.check_output([sys.executable, "-c", SECOND_PROCESS, model.path, packed])
    experts, added = json.loads(output)
    print(f"a second process adds {added / 1e6:.1f} MB, {added / experts:.1%} of the experts")


def main() -> None:
    parts = {"perplexity": perplexity, "start": start, "sharing": sharing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    packed = prepare(arguments.model, arguments.folder)
    for part in arguments.parts:
        parts[part](arguments.model, packed)


if __name__ == "__main__":
    main()
