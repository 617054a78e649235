"""The losses of examples/finetune.py, beside those of plain transformers on the same weights.

Plain transformers gets moekit's quantised experts as float32. Both start from the same adapter and
see the same windows. Prints a Markdown table.
"""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import finetune
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROWS = 4
ALLOWED_GAP = 0.1  # in the held-out loss, as a share of its fall


@dataclass
class Curve:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    held_out: list[float] = field(default_factory=list)


@torch.no_grad()
def dequantized(path: str, quantize: Any) -> Any:
    """For families that stack gate above up, with no biases."""
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    source = moekit.open(path, quantize=quantize, precision="f32")
    stacks = [module for name, module in model.named_modules() if name.endswith(".experts")]
    for index, experts in zip(source.moe_layers, stacks, strict=True):
        layer, (gate, up) = source.layer(index), experts.gate_up_proj.chunk(2, dim=1)
        for name, stack in (("gate", gate), ("up", up), ("down", experts.down_proj)):
            count, _, inputs = stack.shape
            identities = torch.eye(inputs).repeat(count, 1)
            rows = layer.grouped_matmul(identities, torch.arange(count + 1) * inputs, name)  # type: ignore[arg-type]
            stack.copy_(rows.reshape(count, inputs, -1).mT)
    return model


def curves_of(path: str, settings: argparse.Namespace) -> tuple[Curve, Curve]:
    """moekit's and plain transformers', which take turns."""
    tokenizer = AutoTokenizer.from_pretrained(path)
    windows, held_out = finetune.windows_of(tokenizer, settings.text, settings.length)
    plain = dequantized(path, settings.quantize)
    packed = moekit.transformers.from_pretrained(
        path, settings.quantize, precision=settings.precision
    )
    models = [finetune.with_lora(model, settings.rank) for model in (packed, plain)]
    runs = [finetune.train(model, windows, settings.steps, settings.rate) for model in models]
    curves = Curve(), Curve()

    def evaluate() -> None:
        for curve, model in zip(curves, models, strict=True):
            curve.held_out.append(finetune.evaluate(model, held_out))

    evaluate()
    for _ in range(settings.steps):
        for curve, run in zip(curves, runs, strict=True):
            start = time.perf_counter()
            curve.losses.append(next(run))
            curve.seconds.append(time.perf_counter() - start)
    evaluate()
    return curves


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    finetune.add_settings(parser)
    settings = parser.parse_args()
    packed, plain = curves = curves_of(settings.model, settings)

    def row(name: str, *figures: float) -> None:
        print("|", " | ".join([name, *(f"{figure:.4f}" for figure in figures)]), "|")

    print(f"| | moekit, {settings.quantize} | plain transformers, dequantised |\n|---|---|---|")
    row("held-out loss before", *(curve.held_out[0] for curve in curves))
    span = -(-settings.steps // ROWS)
    for first in range(0, settings.steps, span):
        last = min(first + span, settings.steps)
        means = (statistics.mean(curve.losses[first:last]) for curve in curves)
        row(f"mean loss of steps {first + 1} to {last}", *means)
    row("held-out loss after", *(curve.held_out[1] for curve in curves))
    row("median seconds a step", *(statistics.median(curve.seconds) for curve in curves))
    gaps = (abs(a - b) for a, b in zip(packed.losses, plain.losses, strict=True))
    print(f"\nThe largest gap at any step is {max(gaps):.4f}.")
    fall = plain.held_out[0] - plain.held_out[1]
    return 0 if abs(packed.held_out[1] - plain.held_out[1]) <= ALLOWED_GAP * fall else 1


if __name__ == "__main__":
    sys.exit(main())
