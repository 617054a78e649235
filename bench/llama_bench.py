"""Times one build of llama-bench with and without the plug-in, in turns."""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import llama_model
import numpy as np

PROMPT, GENERATED = 512, 128
PLAIN = {"plain, repacked": "1", "plain, not repacked": "0"}  # and the value of --repack


@dataclass
class Timing:
    prompt: float  # tokens a second
    generation: float
    peak_megabytes: float


def check_routing(probe: Path, model: Path) -> None:
    """If tokens shared their experts, the weights would stay in the cache."""
    done = subprocess.run([probe, model, str(PROMPT)], capture_output=True, text=True, check=True)
    layers = [np.array(line.split(), int).reshape(PROMPT, -1) for line in done.stdout.splitlines()]
    used = min(len(np.unique(ids)) for ids in layers)
    busiest = max(np.bincount(ids.ravel()).max() * llama_model.EXPERTS / ids.size for ids in layers)
    repeats = max((ids[1:, :, None] == ids[:-1, None]).sum() / ids[1:].size for ids in layers)
    print(
        f"Routing, worst layer: {used} of {llama_model.EXPERTS} experts used, the busiest at "
        f"{busiest:.1f} times the mean, {repeats:.0%} of picks the same as the token before."
    )
    if used < 0.9 * llama_model.EXPERTS or repeats > 0.25:
        raise SystemExit("The routing is degenerate.")


def time_once(command: list[str], settings: dict[str, str]) -> Timing:
    environment = os.environ | {"OMP_PROC_BIND": "true", "MOEKIT_STATS": "1"} | settings
    done = subprocess.run(
        ["time", "-f", "peak=%M", *command], env=environment, capture_output=True, text=True
    )
    fused = re.search(r"calls: fused=[1-9]\d* unfused=0 ", done.stderr)
    if done.returncode or bool(fused) != bool(settings):
        raise SystemExit(f"The run failed, or the wrong code ran the experts:\n{done.stderr}")
    prompt, generation = (test["avg_ts"] for test in json.loads(done.stdout))
    return Timing(prompt, generation, int(done.stderr.rpartition("peak=")[2]) * 1024 / 1e6)


def cell(rates: dict[str, list[float]], name: str) -> str:
    """The median rate; and for the plug-in, its rounds' ratios to the faster plain side."""
    text = f"{statistics.median(rates[name]):.0f}"
    if name in PLAIN:
        return text
    best = max((rates[side] for side in PLAIN), key=statistics.median)
    ratios = [ours / theirs for ours, theirs in zip(rates[name], best, strict=True)]
    return f"{text} = **{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"


def report(timings: dict[str, list[Timing]]) -> None:
    prompt = {name: [t.prompt for t in rounds] for name, rounds in timings.items()}
    generation = {name: [t.generation for t in rounds] for name, rounds in timings.items()}
    print(f"\n| | pp{PROMPT} | tg{GENERATED} | peak MB |\n| --- | --- | --- | --- |")
    for name, rounds in timings.items():
        peak = max(t.peak_megabytes for t in rounds)
        print(f"| {name} | {cell(prompt, name)} | {cell(generation, name)} | {peak:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="llama-bench")
    parser.add_argument("plugin", type=Path, help="the folder of the plug-in and the routing probe")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--type", choices=llama_model.SCALES, default="Q4_K")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, help="default: llama-bench's, one for each core")
    parser.add_argument("--flash-attn", choices=["on", "off"], default="on")
    parser.add_argument("--load-mode", choices=["mmap", "none"], default="none")
    options = parser.parse_args()

    library = {"GGML_BACKEND_PATH": str(options.plugin.resolve() / "libggml-moekit.so")}
    sides: dict[str, dict[str, str]] = {name: {} for name in PLAIN}
    sides |= {"plug-in": library, "plug-in, experts only": library | {"MOEKIT_DENSE": "0"}}
    timings: dict[str, list[Timing]] = {name: [] for name in sides}
    with tempfile.TemporaryDirectory(dir=options.plugin) as folder:
        model = Path(folder) / "model.gguf"
        llama_model.write(model, options.layers, options.type)
        os.sync()  # or the writing would go on during the first round
        print(
            f"{options.layers} layers of {options.type}, a vocabulary of "
            f"{llama_model.vocabulary(options.layers)}, {model.stat().st_size / 1e6:.0f} MB."
        )
        check_routing(options.plugin / "routing", model)
        command = [options.program, "-m", str(model), "-p", str(PROMPT), "-n", str(GENERATED)]
        command += ["-fa", options.flash_attn, "-lm", options.load_mode, "-r", "1", "-o", "json"]
        command += ["-t", str(options.threads)] if options.threads else []
        for turn in range(options.rounds):
            for name in list(sides)[:: -1 if turn % 2 else 1]:
                timing = time_once([*command, "--repack", PLAIN.get(name, "1")], sides[name])
                timings[name].append(timing)
                print(f"{name}: {timing.prompt:.0f} and {timing.generation:.1f}", flush=True)
    report(timings)


if __name__ == "__main__":
    main()
