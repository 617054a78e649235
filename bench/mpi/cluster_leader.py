"""Python programs for rank 0, which cluster.py starts."""

import sys
import time

import numpy as np

import moekit


def logits(model_path: str, output: str, memory: str | None = None) -> None:
    """Writes transformers' logits for a prompt and four more tokens. With `memory` it leads."""
    import torch

    torch.set_num_threads(1)
    cluster = moekit.Cluster() if memory else None
    model = moekit.transformers.from_pretrained(model_path, cluster=cluster, memory=memory)
    with torch.no_grad(), open(output, "wb") as file:
        out = model(torch.arange(3, 340, 7)[None])
        for _ in range(5):
            file.write(out.logits.numpy().tobytes())
            out = model(out.logits[:, -1:].argmax(-1), past_key_values=out.past_key_values)


def added_time(model_path: str) -> None:
    """Times each layer here and on the servers in turn, so that the machine's drift cancels out.

    A budget of 1 byte leaves the leader no experts. With one server, the same arithmetic then runs
    on one thread either way, and the difference is what the network and the protocol add.
    """
    cluster = moekit.Cluster()
    here = moekit.open(model_path, threads=1)
    there = moekit.open(model_path, threads=1, cluster=cluster, memory=1)
    pairs = [(here.layer(index), there.layer(index)) for index in here.moe_layers]
    for pair in pairs:
        for layer in pair:
            layer.load()
    generator = np.random.default_rng(0)
    for tokens, calls in (1, 960), (512, 120):
        seconds, before = np.zeros((calls, 2)), cluster.info
        for call in range(calls):
            pair = pairs[call % len(pairs)]
            x = generator.normal(size=(tokens, pair[0].info.hidden)).astype(np.float32)
            for side, layer in enumerate(pair):
                start = time.perf_counter()
                layer(x)
                seconds[call, side] = time.perf_counter() - start
        after = cluster.info
        moved = after.bytes_sent + after.bytes_received - before.bytes_sent - before.bytes_received
        low, added, high = np.percentile(1e6 * (seconds[:, 1] - seconds[:, 0]), (25, 50, 75))
        print(
            f"  {tokens:3} tokens: {1e6 * np.median(seconds[:, 0]):.0f} us in one process; the "
            f"server adds {added:.0f} us (quartiles {low:.0f} to {high:.0f}) for "
            f"{moved / calls / 1e3:.1f} kB"
        )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
