"""Fine-tune a Mixture-of-Experts model with LoRA, through experts that are frozen in int4.

    python examples/finetune.py ibm-granite/granite-3.1-1b-a400m-instruct adapter --text notes.txt

Without --text it learns Python's language reference, which every Python carries (copyright the
Python Software Foundation, under the PSF License).
"""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoTokenizer

import moekit

HELD_OUT = 4  # windows
# Attention's projections in every family, but for two kinds that peft cannot adapt.
ATTENTION = re.compile(r"(attn|mixer)\.(?!out_proj|o_a_proj)\w+$")


def windows_of(tokenizer: Any, path: Path | None, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The text's tokens in shuffled windows: those to learn, and those held out."""
    text = path.read_text() if path else " ".join(" ".join(topics.values()).split())
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    count = len(ids) // length
    if count <= HELD_OUT:
        raise ValueError(f"the text has {len(ids)} tokens, and needs {(HELD_OUT + 1) * length}")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    windows = ids[: count * length].reshape(count, length)[order]
    return windows[HELD_OUT:], windows[:HELD_OUT]


def with_lora(model: Any, rank: int) -> Any:
    targets = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and ATTENTION.search(name)
    ]
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=targets)
    return get_peft_model(model, config)


def train(model: Any, windows: torch.Tensor, steps: int, rate: float) -> Iterator[float]:
    """Takes a window a step, and gives its loss."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    for step in range(steps):
        window = windows[step % len(windows)][None]
        loss = model.train()(input_ids=window, labels=window, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@torch.no_grad()
def evaluate(model: Any, windows: torch.Tensor) -> float:
    return float(model.eval()(input_ids=windows, labels=windows, use_cache=False).loss)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, help="a file of text to learn")
    parser.add_argument("--quantize", choices=["int8", "int4"], default="int4")
    parser.add_argument("--precision", choices=["f32", "fast"], default="f32")
    parser.add_argument("--steps", type=positive, default=40)
    parser.add_argument("--length", type=positive, default=128, help="tokens a step")
    parser.add_argument("--rank", type=positive, default=8)
    parser.add_argument("--rate", type=float, default=5e-4, help="the learning rate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a checkpoint folder or a Hugging Face model id")
    parser.add_argument("adapter", type=Path, help="the folder to save the adapter in")
    add_settings(parser)
    arguments = parser.parse_args()
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        windows, held_out = windows_of(tokenizer, arguments.text, arguments.length)
        model = moekit.transformers.from_pretrained(
            arguments.model, arguments.quantize, precision=arguments.precision
        )
        arguments.adapter.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    model = with_lora(model, arguments.rank)
    print(f"held-out loss before: {evaluate(model, held_out):.4f}", flush=True)
    start = time.perf_counter()
    for step, loss in enumerate(train(model, windows, arguments.steps, arguments.rate), 1):
        speed = step * arguments.length / (time.perf_counter() - start)
        print(f"step {step}: loss {loss:.4f}, {speed:.0f} tokens a second", flush=True)
    print(f"held-out loss after: {evaluate(model, held_out):.4f}")
    model.save_pretrained(arguments.adapter)


if __name__ == "__main__":
    main()
