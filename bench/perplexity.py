"""Perplexity of a published model, in plain transformers and with moekit.

The text is Python's language reference, which every Python carries (copyright the Python Software
Foundation, under the PSF License). Prints a Markdown table.
"""

import argparse
import math
import sys
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW, PROMPT, CONTINUATION = 512, 32, 32
ALLOWED_CHANGE = 0.01  # without `quantize`


@dataclass
class Outcome:
    losses: torch.Tensor  # each window's mean
    guesses: torch.Tensor  # the likeliest token at each position
    greedy: torch.Tensor


def windows_of(tokenizer: Any, count: int) -> torch.Tensor:
    """Spread evenly over the whole text."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    ids = torch.tensor(tokenizer(text)["input_ids"])
    windows = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW)
    return windows[torch.linspace(0, len(windows) - 1, count).long()]


@torch.inference_mode()
def evaluate(model: Any, windows: torch.Tensor) -> Outcome:
    losses, guesses = [], []
    for window in windows:
        logits = model(window[None]).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, window[1:]))
        guesses.append(logits.argmax(-1))
    greedy = model.generate(windows[:1, :PROMPT], max_new_tokens=CONTINUATION, do_sample=False)
    return Outcome(torch.stack(losses).double(), torch.cat(guesses), greedy)


def report(name: str, outcome: Outcome, plain: Outcome) -> float:
    gaps = outcome.losses - plain.losses
    change, error = math.expm1(gaps.mean()), float(gaps.std()) / math.sqrt(len(gaps))
    agreement = float((outcome.guesses == plain.guesses).double().mean())
    same_text = "yes" if torch.equal(outcome.greedy, plain.greedy) else "no"
    perplexity = math.exp(outcome.losses.mean())
    cells = f"{perplexity:.4f}", f"{change:+.2%} ± {error:.2%}", f"{agreement:.1%}", same_text
    print("|", " | ".join([name, *cells]), "|", flush=True)
    return change


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--windows", type=int, default=16)
    arguments = parser.parse_args()
    windows = windows_of(AutoTokenizer.from_pretrained(arguments.model), arguments.windows)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    plain = evaluate(model, windows)
    del model

    print(f"{arguments.model}: {len(windows)} windows of {WINDOW} tokens\n")
    print("| | perplexity | change | same likeliest token | same greedy text |")
    print("|---|---|---|---|---|")
    report("plain transformers, float32", plain, plain)
    changes = {}
    for quantize in (None, "int8", "int4"):
        outcome = evaluate(moekit.transformers.from_pretrained(arguments.model, quantize), windows)
        changes[quantize] = report(f"moekit, `quantize={quantize!r}`", outcome, plain)
    return 0 if abs(changes[None]) <= ALLOWED_CHANGE else 1


if __name__ == "__main__":
    sys.exit(main())
