"""Times layers on a GPU beside its measured bandwidth and transformers' experts.

Weights are random. Without CUDA, torch runs on the CPU, which serves only to try the script.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import moekit

INPUTS = 16  # in turn, so that a call's experts are not in the device's cache from the last one


def torch_device(device: str) -> str:
    return device if device.startswith("cuda") else "cpu"


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds_per_call(call: Callable[[], object]) -> float:
    times: list[float] = []
    call()
    end = time.perf_counter() + 0.5
    while len(times) < 3 or time.perf_counter() < end:
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_inputs(layer: Callable[[Any], object], xs: Sequence[torch.Tensor], graph: bool) -> float:
    def run() -> None:
        for x in xs:
            layer(x)

    if not graph:
        return seconds_per_call(run) / len(xs)
    cuda: Any = torch.cuda
    stream, captured = cuda.Stream(), cuda.CUDAGraph()
    wait()
    with cuda.stream(stream):
        run()
    with cuda.graph(captured, stream=stream):
        run()
    return seconds_per_call(captured.replay) / len(xs)


def bandwidth(device: str, shrink: int) -> float:
    """Of a copy, counting the bytes read and those written."""
    source = torch.ones(2**32 // shrink**2, dtype=torch.uint8, device=torch_device(device))
    target = torch.empty_like(source)
    return 2 * source.numel() / seconds_per_call(lambda: target.copy_(source))


def random_mxfp4(rows: int, columns: int) -> moekit.Matrix:
    blocks = torch.randint(256, (rows, columns // 32, 17), dtype=torch.uint8)
    blocks[..., 0] = 120  # the scale's exponent
    return moekit.Matrix(blocks.reshape(rows, -1), format="MXFP4")


def deepseek(device: str, shrink: int, ceiling: float) -> None:
    hidden, width, experts = 4096 // shrink, 2048 // shrink, 256 // shrink
    up, down = random_mxfp4(width, hidden), random_mxfp4(hidden, width)
    layer = moekit.Layer(
        gate=[up] * experts,
        up=[up] * experts,
        down=[down] * experts,
        shared_gate=up,
        shared_up=up,
        shared_down=down,
        router=(torch.randn(experts, hidden) / hidden**0.5).bfloat16(),
        routing=moekit.Routing(experts, 6, score="sqrt_softplus", renormalize=True),
        limit=10,
        device=device,
    )
    xs = list(torch.randn(INPUTS, 1, hidden, device=torch_device(device)))
    print("DeepSeek-V4-Flash's shape in MXFP4, 1 token (the aim is 70% of the bandwidth)")
    for graph in (False, True) if xs[0].is_cuda else (False,):
        seconds = time_inputs(layer, xs, graph)
        share = layer.info.packed_bytes_per_token / seconds / ceiling
        print(
            f"  {'in a graph' if graph else 'call by call':14}{seconds * 1e6:9.1f} us{share:6.0%}"
        )


def qwen3(device: str, shrink: int) -> None:
    hidden, width, count = 2048 // shrink, 768 // shrink, 128 // shrink
    config = Qwen3MoeConfig(
        hidden_size=hidden,
        moe_intermediate_size=width,
        num_experts=count,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    )
    with torch.device(torch_device(device)):
        block = Qwen3MoeSparseMoeBlock(config).bfloat16()
    for weight in block.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    fused = block.experts.gate_up_proj.cpu()
    ours = partial(
        moekit.Layer,
        gate=fused[:, :width],
        up=fused[:, width:],
        down=block.experts.down_proj.cpu(),
        router=block.gate.weight.cpu(),
        routing=moekit.Routing(count, 8, renormalize=True),
        device=device,
    )
    layers = {"moekit bf16": ours(), "moekit int4": ours(quantize="int4")}
    print("Qwen3-30B-A3B's shape, us (the aim is 3x transformers' best at 1 token, 1x at 4096)")
    for tokens in (1, 32, 512 // shrink, 4096 // shrink):
        xs = list(
            torch.randn(INPUTS if tokens < 512 else 2, 1, tokens, hidden).to(block.gate.weight)
        )
        theirs = {}
        for name in ("eager", "grouped_mm"):
            config._experts_implementation = name
            theirs[name] = time_inputs(block, xs, graph=False)
        print(f"  {tokens} tokens:", *(f"{name} {s * 1e6:.0f}" for name, s in theirs.items()))
        want = block(xs[0]).float()
        for name, layer in layers.items():
            # The median, since a near tie in a bf16 router sends a token elsewhere.
            error = ((layer(xs[0]) - want).norm(dim=-1) / want.norm(dim=-1)).median()
            seconds = time_inputs(layer, xs, graph=False)
            ratio = min(theirs.values()) / seconds
            print(f"    {name:24}{seconds * 1e6:9.0f}{ratio:7.2f}x   differs by {error:.1%}")
            if xs[0].is_cuda and tokens == 1:  # no ratio, since theirs is not in a graph
                print(f"    {name + ' in a graph':24}{time_inputs(layer, xs, True) * 1e6:9.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    ceiling = bandwidth(arguments.device, arguments.shrink)
    print(f"{moekit.device_info(arguments.device).name}: a copy moves {ceiling / 1e9:.0f} GB/s")
    deepseek(arguments.device, arguments.shrink, ceiling)
    qwen3(arguments.device, arguments.shrink)


if __name__ == "__main__":
    main()
