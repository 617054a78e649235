"""Times llama-bench with and without the plug-in, and ik_llama.cpp's if given, in turns."""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

import llama_model
import numpy as np

PROMPT, GENERATED = 512, 128
TESTS = [f"pp{PROMPT}", f"tg{GENERATED}"]
PLUGIN, PLAIN, IK = "plug-in", "plain", "ik_llama.cpp"
CLOSE = 0.9  # settings that reach less of their side's best in the first round are not run again

# Tokens a second in each round, by test, side and settings.
Rates = dict[str, dict[str, dict[str, list[float]]]]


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


def contenders(options: argparse.Namespace) -> list[tuple[str, list[str], str]]:
    """Each side's program, with each of the settings that may be its best."""
    attention = ["on", "off"] if options.flash_attn == "both" else [options.flash_attn]
    ours = [options.program, "-lm", options.load_mode]
    launched = [str(options.plugin / "with-moekit"), *ours]
    found = [(PLUGIN, launched, f"-fa {fa}") for fa in attention]
    found += [(PLAIN, ours, f"--repack {repack} -fa {fa}") for repack in "10" for fa in attention]
    if options.ik:
        theirs = [options.ik, "-mmp", str(int(options.load_mode == "mmap"))]
        for settings in options.ik_settings:
            found += [(IK, theirs, f"{settings} -fa {int(fa == 'on')}") for fa in attention]
    return found


def tests_to_run(rates: Rates, side: str, settings: str) -> list[str]:
    """Those in which the first round left these settings close to the side's fastest."""

    def is_close(found: dict[str, list[float]]) -> bool:
        return found[settings][0] >= CLOSE * max(each[0] for each in found.values())

    return [test for test in TESTS if is_close(rates[test][side])]


def time_once(side: str, command: list[str], settings: str, rates: Rates) -> None:
    environment = os.environ | {"OMP_PROC_BIND": "true", "MOEKIT_STATS": "1"}
    timed = ["time", "-f", "peak=%M", *command, *settings.split()]
    done = subprocess.run(timed, env=environment, capture_output=True, text=True)
    fused = re.search(r"calls: fused=[1-9]\d* unfused=0 ", done.stderr)
    if done.returncode or bool(fused) != (side == PLUGIN):
        raise SystemExit(f"The run failed, or the wrong code ran the experts:\n{done.stderr}")
    megabytes = int(done.stderr.rpartition("peak=")[2]) * 1024 / 1e6
    for result in json.loads(done.stdout[done.stdout.index("[\n") :]):
        test = TESTS[result["n_gen"] > 0]
        rate = result["avg_ts"]
        rates[test].setdefault(side, {}).setdefault(settings, []).append(rate)
        print(f"{side} {settings}: {test} {rate:.1f}, peak {megabytes:.0f} MB", flush=True)


def cell(sides: dict[str, dict[str, list[float]]], side: str) -> str:
    """The median rate at the side's best settings; for a peer, the plug-in's ratios to that."""

    def best(name: str) -> tuple[str, list[float]]:
        return max(sides[name].items(), key=lambda item: (len(item[1]), statistics.median(item[1])))

    settings, rates = best(side)
    text = f"{statistics.median(rates):.0f} (`{settings}`)"
    if side == PLUGIN:
        return text
    ratios = [ours / theirs for ours, theirs in zip(best(PLUGIN)[1], rates, strict=True)]
    return f"{text}: **{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(options: argparse.Namespace, model: Path) -> None:
    shared = ["-m", str(model), "-r", "1", "-o", "json"]
    shared += ["-t", str(options.threads)] if options.threads else []
    rates: Rates = {test: {} for test in TESTS}
    for turn in range(options.rounds):
        for side, command, settings in contenders(options)[:: -1 if turn % 2 else 1]:
            tests = tests_to_run(rates, side, settings) if turn else TESTS
            sizes = ["-p", str(PROMPT * (TESTS[0] in tests))]
            sizes += ["-n", str(GENERATED * (TESTS[1] in tests))]
            if tests:
                time_once(side, command + shared + sizes, settings, rates)
    print(f"\n| | {' | '.join(TESTS)} |\n| --- | --- | --- |")
    for side in rates[TESTS[0]]:
        print(f"| {side} | {' | '.join(cell(rates[test], side) for test in TESTS)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="llama-bench")
    parser.add_argument("plugin", type=Path, help="the folder of the plug-in and the routing probe")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--type", choices=llama_model.SCALES, default="Q4_K")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, help="default: llama-bench's, one for each core")
    parser.add_argument("--flash-attn", choices=["on", "off", "both"], default="both")
    parser.add_argument("--load-mode", choices=["mmap", "none"], default="none")
    parser.add_argument("--model", type=Path, help="a GGUF file, in place of the random model")
    parser.add_argument("--ik", help="ik_llama.cpp's llama-bench")
    parser.add_argument("--ik-settings", nargs="+", default=["-rtr 0", "-rtr 1"], metavar="FLAGS")
    options = parser.parse_args()

    if options.model:
        compare(options, options.model)
        return
    with tempfile.TemporaryDirectory(dir=options.plugin) as folder:
        model = Path(folder) / "model.gguf"
        llama_model.write(model, options.layers, options.type)
        os.sync()  # or the writing would go on during the first round
        print(
            f"{options.layers} layers of {options.type}, a vocabulary of "
            f"{llama_model.vocabulary(options.layers)}, {model.stat().st_size / 1e6:.0f} MB."
        )
        check_routing(options.plugin / "routing", model)
        compare(options, model)


if __name__ == "__main__":
    main()
