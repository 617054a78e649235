"""Times forward plus backward of one MoE layer of OLMoE's shape in float32, with every gradient.

Each way has a process of its own, so that its memory is its own, and they take turns on the same
weights and tokens. Prints a Markdown table of medians, with ratios to transformers' best.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from generate import gigabytes
from torch import Tensor, nn
from transformers import OlmoeConfig
from transformers.models.olmoe.modeling_olmoe import OlmoeSparseMoeBlock

import moekit.torch

HIDDEN, WIDTH, EXPERTS, SLOTS = 2048, 1024, 64, 8

# Much of transformers' time goes into first touching its gradients. These settings spare it that.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
ALLOCATORS = {
    "default": {},
    "huge pages": HUGE_PAGES,
    "never frees": HUGE_PAGES | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)},
}


class Way(NamedTuple):
    experts: str | None = None  # transformers' implementation; None for moekit
    allocator: str = "default"
    compiled: bool = False
    recompute: bool = False


# batched_mm is left out: it copies an expert for each slot of each token, 100 GB for 512 tokens.
WAYS = {
    "eager": Way("eager"),
    "grouped_mm": Way("grouped_mm"),
    "grouped_mm-huge-pages": Way("grouped_mm", "huge pages"),
    "grouped_mm-never-frees": Way("grouped_mm", "never frees"),
    "grouped_mm-compiled": Way("grouped_mm", "huge pages", compiled=True),
    "moekit": Way(),
    "moekit-recompute": Way(recompute=True),
}


class Step(NamedTuple):
    forward: float
    backward: float
    seconds: float
    peak: float  # resident GB
    norms: list[float]  # of the output and of each gradient, to see that all compute the same


def matrices_of(module: Any, gradients: bool = False) -> list[Tensor]:
    """The router, gate, up and down."""
    plain = isinstance(module, OlmoeSparseMoeBlock)
    if plain:
        tensors = [module.gate.weight, module.experts.gate_up_proj, module.experts.down_proj]
    else:
        tensors = [module.router, module.gate, module.up, module.down]
    tensors = [each.grad if gradients else each.detach() for each in tensors]
    return [tensors[0], *tensors[1].chunk(2, 1), tensors[2]] if plain else tensors


@cache
def module_for(way: Way) -> nn.Module:
    module: nn.Module
    if way.experts:
        config = OlmoeConfig(
            hidden_size=HIDDEN,
            intermediate_size=WIDTH,
            num_experts=EXPERTS,
            num_experts_per_tok=SLOTS,
        )
        config._experts_implementation = way.experts
        module = OlmoeSparseMoeBlock(config)
    else:
        routing = moekit.Routing(EXPERTS, SLOTS)
        module = moekit.torch.MoE(HIDDEN, WIDTH, routing, recompute=way.recompute)
    torch.manual_seed(0)
    for matrix in matrices_of(module):
        for part in matrix:
            part.uniform_(-0.035, 0.035)
    if way.compiled:
        module.compile()
    return module


def take_step(way: Way, tokens: int) -> Step:
    module = module_for(way)
    torch.manual_seed(1)
    x, dy = torch.randn(1, tokens, HIDDEN, requires_grad=True), torch.randn(1, tokens, HIDDEN)
    start = time.perf_counter()
    y = module(x)
    middle = time.perf_counter()
    y.backward(dy)
    end = time.perf_counter()
    results: list[Any] = [y.detach(), x.grad, *matrices_of(module, gradients=True)]
    norms = [float(each.norm(dim=-1).double().norm()) for each in results]
    module.zero_grad()
    return Step(middle - start, end - middle, end - start, gigabytes("VmHWM"), norms)


def take_turn(way: Way, tokens: int) -> Step:
    """A step that follows another, as in training: an idle process loses its warm memory."""
    take_step(way, tokens)
    return take_step(way, tokens)


def print_table(steps: dict[str, list[Step]], tokens: int) -> None:
    rows = {
        name: [statistics.median(column) for column in zip(*(s[:4] for s in taken), strict=True)]
        for name, taken in steps.items()
    }
    plain = [row for name, row in rows.items() if WAYS[name].experts] or list(rows.values())
    fastest, smallest = min(row[2] for row in plain), min(row[3] for row in plain)
    operations = 3 * 3 * 2 * tokens * SLOTS * HIDDEN * WIDTH
    print("| | forward, s | backward, s | both, s | GFLOP/s | speed | peak GB | memory |")
    print("|---|---|---|---|---|---|---|---|")
    for name, (forward, backward, seconds, peak) in rows.items():
        print(
            f"| {name} | {forward:.3f} | {backward:.3f} | {seconds:.3f}",
            f"| {operations / seconds / 1e9:.0f} | {fastest / seconds:.2f}x",
            f"| {peak:.2f} | {peak / smallest:.2f}x |",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--ways",
        nargs="+",
        choices=WAYS,
        default=["grouped_mm", "grouped_mm-huge-pages", "moekit"],
        help="each holds 2 to 5 GB; eager is very slow",
    )
    arguments = parser.parse_args()
    print(f"{arguments.tokens} tokens, {torch.get_num_threads()} threads,", end=" ")
    print(f"medians of {arguments.rounds} rounds\n", flush=True)

    steps: dict[str, list[Step]] = {name: [] for name in arguments.ways}
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in steps}
        for name in list(steps) * arguments.rounds:
            with patch.dict(os.environ, ALLOCATORS[WAYS[name].allocator]):  # as its process starts
                job = pools[name].submit(take_turn, WAYS[name], arguments.tokens)
            steps[name].append(job.result())
    first, *others = (taken[0].norms for taken in steps.values())
    for norms in others:
        torch.testing.assert_close(norms, first, rtol=1e-4, atol=0)
    print_table(steps, arguments.tokens)


if __name__ == "__main__":
    main()
