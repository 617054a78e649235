"""Times whole layers on a CUDA card beside vLLM's kernels and the card's measured bandwidth.

Both sides replay from CUDA graphs, in turns, on the same tokens and router. Each call has the next
layer and other tokens, so weights come from memory. Weights are random, and there is no shared
expert, since vLLM runs that outside its MoE kernels.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import moekit

ROUNDS = 5
cuda: Any = torch.cuda


@dataclass
class Shape:
    hidden: int
    intermediate_size: int
    experts: int
    top_k: int
    score: Any
    limit: float
    layers: int  # enough that their weights dwarf the second-level cache
    shared: bool = False
    router: Any = None


SHAPES = {
    "qwen3-30b-a3b": Shape(2048, 768, 128, 8, "softmax", 0, layers=4),
    "deepseek-v4-flash": Shape(4096, 2048, 256, 6, "sqrt_softplus", 10, layers=1),
}
CASES = [
    "qwen3-30b-a3b:bf16",
    "qwen3-30b-a3b:int4",
    "deepseek-v4-flash:bf16",
    "deepseek-v4-flash:mxfp4",
]


def random_matrix(weights: str, rows: int, columns: int) -> moekit.Matrix:
    """In the same formats as vllm_layer's."""
    if weights == "bf16":
        return moekit.Matrix((torch.randn(rows, columns) / columns**0.5).bfloat16())
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    if weights == "int4":
        scales = ((torch.rand(rows, columns // 128) + 0.5) / 4.6 / columns**0.5).bfloat16()
        return moekit.Matrix(codes, "UINT4", scales=scales, group=(1, 128))
    exponents = torch.randint(119, 121, (rows, columns // 32), dtype=torch.uint8)
    return moekit.Matrix(codes, "FP4_E2M1", scales=exponents, scale_format="E8M0", group=(1, 32))


def moekit_layers(shape: Shape, weights: str) -> tuple[list[moekit.Layer], moekit.Layer]:
    """On the card, and one on the CPU. Experts share three matrices, but not their copies there."""
    up = [random_matrix(weights, shape.intermediate_size, shape.hidden) for _ in range(3)]
    down = [random_matrix(weights, shape.hidden, shape.intermediate_size) for _ in range(3)]
    parts: dict[str, Any] = {
        "gate": [up[e % 3] for e in range(shape.experts)],
        "up": [up[(e + 1) % 3] for e in range(shape.experts)],
        "down": [down[e % 3] for e in range(shape.experts)],
        "router": shape.router.cpu(),
        "routing": moekit.Routing(shape.experts, shape.top_k, score=shape.score, renormalize=True),
        "limit": shape.limit,
    }
    layers = [moekit.Layer(**parts, device="cuda") for _ in range(shape.layers)]
    return layers, moekit.Layer(**parts, precision="f32")


def capture(work: Callable[[], object]) -> Any:
    graph = cuda.CUDAGraph()
    work()
    with cuda.graph(graph, stream=cuda.current_stream()):
        work()
    return graph


def seconds_per_replay(graph: Any) -> float:
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    graph.replay()  # keeps the card busy while the timed ones are queued
    start.record()
    for _ in range(3):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 3e3


def bandwidth() -> float:
    """The better of a sum and a copy, in bytes read and written."""
    source = torch.rand(2**30, device="cuda")
    target = torch.empty_like(source)
    read, copy = capture(source.sum), capture(lambda: target.copy_(source))
    return source.nbytes / min(seconds_per_replay(read), seconds_per_replay(copy) / 2)


def graph_of(layers: Sequence[Callable[[Tensor], Any]], xs: Sequence[Tensor]) -> Any:
    def work() -> None:
        for i, x in enumerate(xs):
            layers[i % len(layers)](x)

    return capture(work)


def print_kernels(graph: Any) -> None:
    """Kernels overlap, so each is given the time by which it ends after the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        cuda.synchronize()
    kernels = [e for e in profile.events() or [] if e.device_type.name == "CUDA"]
    kernels.sort(key=lambda e: e.time_range.end)
    added: dict[str, list[float]] = {}
    for before, kernel in pairwise(kernels):
        name = kernel.name[:24] + (" (down)" if kernel.name == before.name else "")
        added.setdefault(name, []).append(kernel.time_range.end - before.time_range.end)
    print("       ", ", ".join(f"{name} {statistics.median(us):.1f}" for name, us in added.items()))


def compare(case: str, arguments: argparse.Namespace, ceiling: float) -> None:
    name, weights = case.split(":")
    shape = SHAPES[name]
    shape.router = (
        torch.randn(shape.experts, shape.hidden, device="cuda") / shape.hidden**0.5
    ).bfloat16()
    ours, on_cpu = moekit_layers(shape, weights)
    sides: list[Sequence[Callable[[Tensor], Any]]] = [ours]
    if not arguments.alone:
        import vllm_layer

        sides.append([vllm_layer.build(shape, weights) for _ in range(shape.layers)])
    print(
        f"{name} in {weights}\n tokens   moekit us     vLLM us  ratio  of bandwidth  TFLOP/s  error"
    )
    for tokens in arguments.tokens:
        xs = list(
            torch.randn(
                32 if tokens < 32 else 8 if tokens < 512 else 4, tokens, shape.hidden, device="cuda"
            ).bfloat16()
        )
        graphs = [graph_of(layers, xs) for layers in sides]
        rounds = [[seconds_per_replay(graph) / len(xs) for graph in graphs] for _ in range(ROUNDS)]
        own, peer = (statistics.median(each[side] for each in rounds) for side in (0, -1))
        used = statistics.mean(len(ours[0].route(x)[0].unique()) for x in xs)
        share = used * ours[0].info.bytes / shape.experts / own / ceiling
        flop = 6 * tokens * shape.top_k * shape.hidden * shape.intermediate_size
        wanted = on_cpu(xs[0][-4:].cpu().float())
        error = ((ours[0](xs[0])[-4:].cpu() - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max()
        versus = " " * 19 if arguments.alone else f"{peer * 1e6:12.1f}{peer / own:7.2f}"
        print(
            f"{tokens:7}{own * 1e6:12.1f}{versus}{share:14.0%}{flop / own / 1e12:9.0f}{error:7.2%}"
        )
        for graph in graphs if arguments.kernels else []:
            print_kernels(graph)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="SHAPE:bf16, int4 or mxfp4")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 512, 4096])
    parser.add_argument("--alone", action="store_true", help="do without vLLM")
    parser.add_argument("--kernels", action="store_true", help="give each kernel's time too")
    arguments = parser.parse_args()
    with torch.no_grad(), cuda.stream(cuda.Stream()):
        ceiling = bandwidth()
        print(f"{moekit.device_info('cuda').name} moves {ceiling / 1e9:.0f} GB/s")
        if not arguments.alone:
            import vllm_layer

            for weights in sorted({case.split(":")[1] for case in arguments.cases}):
                error = vllm_layer.check(weights)
                print(f"vLLM's {weights} layer differs from torch's by {error:.2%}")
        for case in arguments.cases:
            compare(case, arguments, ceiling)


if __name__ == "__main__":
    main()
