"""Times a device cache that holds a quarter of Qwen3-30B-A3B's experts.

A prompt is compared with the time that the bus needs for the experts that it uploads, and decoding
with the CPU alone. More skew makes tokens choose the same experts, which raises the hit rate.
"""

import argparse
import json
import subprocess
import time

LAYER_BYTES = 128 * 3 * 2048 * 768 * 144 // 256  # 256 weights of Q4_K take 144 bytes


def measure_bus() -> float:
    """Returns the bytes a second of a large copy from pinned memory to the first CUDA device."""
    import torch

    host = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    seconds = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        device.copy_(host, non_blocking=True)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return host.numel() / min(seconds)


def bench(program: str, tokens: int, *flags: str) -> dict[str, float]:
    command = [program, "bench", "--preset", "qwen3-30b-a3b", "--json", f"--tokens={tokens}"]
    row: dict[str, float] = json.loads(subprocess.check_output([*command, *flags]))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the moekit command")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--bus-speed", type=float, help="GB/s (default: measure it with torch)")
    parser.add_argument("--prompt", type=int, default=4096, help="its tokens")
    options = parser.parse_args()
    bus = options.bus_speed * 1e9 if options.bus_speed else measure_bus()

    print("| skew | hit rate | decoding, ms | CPU alone, ms |\n|---|---|---|---|")
    for skew in ("0", "0.5", "0.9", "1"):
        alone = bench(options.program, 1, f"--skew={skew}")
        quarter = int(alone["layers"]) * LAYER_BYTES // 4
        cache = (f"--device={options.device}", f"--device-cache={quarter}")
        row = bench(options.program, 1, f"--skew={skew}", *cache)
        print(
            f"| {skew} | {row['device_hit_rate']:.0%} | {row['ms_per_layer']:.3f} "
            f"| {alone['ms_per_layer']:.3f} |"
        )

    row = bench(options.program, options.prompt, *cache)
    uploaded = row["uploaded_bytes_per_call"]
    print(
        f"\nA prompt of {options.prompt} tokens takes {row['ms_per_layer']:.2f} ms a layer. It "
        f"uploads {uploaded / 1e6:.0f} MB, which take {1e3 * uploaded / bus:.2f} ms at "
        f"{bus / 1e9:.1f} GB/s."
    )


if __name__ == "__main__":
    main()
