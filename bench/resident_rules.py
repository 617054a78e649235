"""Decodes real text from a cache that holds part of a published model, under each routing rule.

The text is that of perplexity.py, fed one token at a time, so the cache lives as it does in
generation. Prints a Markdown table.
"""

import argparse
import math
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from perplexity import MODEL, windows_of
from transformers import AutoTokenizer

import moekit

WARMING_TOKENS = 16
SETTINGS: list[dict[str, Any]] = [
    {},
    {"prefetch": True},
    {"resident_bonus": 0.5},
    {"resident_bonus": 1},
    {"resident_bonus": 4},
    {"skip_below": 0.08},
    {"skip_below": 0.11},
    {"skip_below": 1},
]


@dataclass
class Outcome:
    losses: torch.Tensor
    guesses: torch.Tensor
    seconds: float
    hit_rate: float
    bytes_read: int
    lost_weight: float


@torch.inference_mode()
def decode(model: Any, window: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each position's loss, and its likeliest next token."""
    past, losses, guesses = None, [], []
    for token, wanted in pairwise(window):
        output = model(token.reshape(1, 1), cache=past, use_cache=True)
        past, logits = output.cache, output.logits[0, 0]
        losses.append(torch.nn.functional.cross_entropy(logits, wanted))
        guesses.append(logits.argmax())
    return torch.stack(losses).double(), torch.stack(guesses)


def evaluate(name: str, memory: str, setting: dict[str, Any], windows: torch.Tensor) -> Outcome:
    model = moekit.transformers.from_pretrained(name, memory=memory, **setting)
    decode(model, windows[0, -WARMING_TOKENS:])
    before, start = model.moekit.cache.counters, time.perf_counter()
    losses, guesses = zip(*(decode(model, window) for window in windows), strict=True)
    seconds, after = time.perf_counter() - start, model.moekit.cache.counters
    hits, misses = after.hits - before.hits, after.misses - before.misses
    routing_stats = moekit.transformers.routing_stats(model)
    return Outcome(
        torch.cat(losses),
        torch.cat(guesses),
        seconds,
        hits / (hits + misses),
        after.bytes_read - before.bytes_read,
        routing_stats.lost_weight / max(1, routing_stats.tokens),
    )


def print_row(setting: dict[str, Any], outcome: Outcome, plain: Outcome) -> None:
    tokens, gaps = len(outcome.losses), outcome.losses - plain.losses
    cells = [
        ", ".join(f"`{name}={value}`" for name, value in setting.items()) or "plain",
        f"{outcome.hit_rate:.1%}",
        f"{outcome.bytes_read / tokens / 1e6:.0f}",
        f"{tokens / outcome.seconds:.1f}",
        f"{outcome.lost_weight:.1%}",
        f"{math.exp(outcome.losses.mean()):.2f}",
        f"{math.expm1(gaps.mean()):+.1%} ± {float(gaps.std()) / math.sqrt(tokens):.1%}",
        f"{float((outcome.guesses == plain.guesses).double().mean()):.1%}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--memory", default="1160M", help="the default holds half of Granite")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=192, help="of a window")
    arguments = parser.parse_args()
    windows = windows_of(AutoTokenizer.from_pretrained(arguments.model), arguments.windows)
    windows = windows[:, : arguments.tokens + 1]
    print(
        "| | hit rate | MB read a token | tokens/s | weight lost | perplexity | change "
        "| same likeliest token |\n|---|---|---|---|---|---|---|---|"
    )
    plain = None
    for setting in SETTINGS:
        outcome = evaluate(arguments.model, arguments.memory, setting, windows)
        plain = plain or outcome
        print_row(setting, outcome, plain)


if __name__ == "__main__":
    main()
