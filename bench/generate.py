"""Times `generate` in plain transformers and with moekit, on Qwen3-30B-A3B's shape.

Each way of loading runs in a process of its own, so that its memory is its own, and they take
turns. Prints a Markdown table of medians, with ratios to the best plain setting of each column.
"""

import argparse
import multiprocessing
import re
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import random_qwen3
import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

import moekit

# batched_mm is left out: it copies an expert for each slot of each token, 10 GB for this prompt.
PLAIN_EXPERTS = ("grouped_mm", "eager")
WAYS: dict[str, dict[str, Any]] = {
    "plain, bfloat16": {"dtype": torch.bfloat16},
    "moekit, int4": {"quantize": "int4"},
    "plain, float32": {"dtype": torch.float32},
    "moekit, int8": {"quantize": "int8"},
    "moekit": {},
    'moekit, int4, `dense="torch"`, bfloat16': {
        "quantize": "int4",
        "dense": "torch",
        "dtype": torch.bfloat16,
    },
}


class Figures(NamedTuple):
    seconds: float
    prompt_rate: float
    decoding_rate: float
    peak: float  # resident GB, mapped files included
    unmapped: float  # resident GB at the end, without the pages of mapped files


class Clock:
    """A streamer, which `generate` hands the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def gigabytes(key: str) -> float:
    (kibibytes,) = re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e9


@torch.inference_mode()
def time_generate(model: Any, prompt_tokens: int, new_tokens: int) -> Figures:
    torch.manual_seed(0)
    prompt, clock = torch.randint(model.config.vocab_size, (1, prompt_tokens)), Clock()
    model.generate(prompt[:, :4], max_new_tokens=3)
    start = time.perf_counter()
    length = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    model.generate(prompt, **length, do_sample=False, streamer=clock)
    seconds, first, last = time.perf_counter() - start, clock.times[1], clock.times[new_tokens]
    rates = prompt_tokens / (first - start), (new_tokens - 1) / (last - first)
    return Figures(seconds, *rates, gigabytes("VmHWM"), gigabytes("RssAnon"))


def measure(way: str, folder: Path, *sizes: int) -> dict[str, Figures]:
    disable_progress_bar()
    if way.startswith("moekit"):
        return {
            way: time_generate(moekit.transformers.from_pretrained(folder, **WAYS[way]), *sizes)
        }
    model, figures = AutoModelForCausalLM.from_pretrained(folder, **WAYS[way]), {}
    for experts in PLAIN_EXPERTS:
        model.set_experts_implementation(experts)
        figures[f"{way}, {experts}"] = time_generate(model, *sizes)
    return figures


def print_table(rounds: dict[str, list[Figures]]) -> None:
    rows = {
        name: [statistics.median(column) for column in zip(*figures, strict=True)]
        for name, figures in sorted(rounds.items(), key=lambda item: item[0].startswith("moekit"))
    }
    plain = zip(*(row for name, row in rows.items() if name.startswith("plain")), strict=True)
    best = [pick(column) for pick, column in zip((min, max, max, min, min), plain, strict=True)]
    print("| | `generate`, s | prompt, tokens/s | decoding, tokens/s | peak GB | unmapped GB |")
    print("|---|---|---|---|---|---|")
    for name, row in rows.items():
        cells = [f"{figure:.3g}" for figure in row]
        if name.startswith("moekit"):
            ratios = [figure / top for figure, top in zip(row, best, strict=True)]
            ratios[0] = 1 / ratios[0]
            cells = [f"{cell} ({ratio:.2f}x)" for cell, ratio in zip(cells, ratios, strict=True)]
        print("|", " | ".join([name, *cells]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a checkpoint, or where to write the random one")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--new", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not (arguments.folder / "config.json").exists():
        random_qwen3.write(arguments.folder, arguments.layers)
    layers = moekit.open(arguments.folder).layer_count
    print(f"{layers} layers, {arguments.prompt} + {arguments.new} tokens,", end=" ")
    print(f"{torch.get_num_threads()} threads, medians of {arguments.rounds} rounds\n", flush=True)

    rounds = defaultdict(list)
    # In a forked process, moekit could not share torch's threads, as it does in a user's script.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for way in list(WAYS) * arguments.rounds:
            job = pool.submit(measure, way, arguments.folder, arguments.prompt, arguments.new)
            for name, figures in job.result().items():
                rounds[name].append(figures)
    print_table(rounds)


if __name__ == "__main__":
    main()
