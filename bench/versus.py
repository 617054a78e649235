"""Runs bench/versus.c on each case, and makes a table and a chart of the results."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Result = dict[str, Any]


def run_case(options: argparse.Namespace, case: str) -> Iterator[Result]:
    preset, _, weights = case.partition(":")
    command = [options.program, *options.options, options.folder / "random.gguf", preset, weights]
    command += [options.tokens, options.skews, *options.engines]
    environment = os.environ | {"OMP_PROC_BIND": "true"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        for line in process.stdout or ():
            result = json.loads(line)
            print(f"{case}, skew {result['skew']}, {result['tokens']} tokens:", end=" ")
            print(*(f"{p['ratio']:.2f} times {p['name']}" for p in result["peers"]), flush=True)
            yield result
    if process.returncode:
        sys.exit(f"{case} failed")


def grouped(results: list[Result], *keys: str) -> dict[tuple[Any, ...], list[Result]]:
    groups: dict[tuple[Any, ...], list[Result]] = {}
    for result in results:
        groups.setdefault(tuple(result[key] for key in keys), []).append(result)
    return groups


def milliseconds(value: float) -> str:
    return f"{value:.{(value < 10) + (value < 100)}f}"


def cell(result: Result) -> str:
    ratios = (f"**{p['ratio']:.2f}**{'r' * p['repacked']}" for p in result["peers"])
    return f"{milliseconds(result['ms'])}: {', '.join(ratios)}"


def table(results: list[Result]) -> Iterator[str]:
    counts = [tokens for (tokens,) in grouped(results, "tokens")]
    heads = [f"{count} token{'s' * (count > 1)}" for count in counts]
    heads = ["shape", "type", *heads, *["bandwidth"] * (1 in counts), "error, %"]
    yield f"| {' | '.join(heads)} |"
    yield "|---" * len(heads) + "|"
    for (preset, weights), row in grouped(results, "preset", "type").items():
        shares = [f"{r['bandwidth_share']:.0%}" for r in row if r["tokens"] == 1]
        errors = ", ".join(f"{100 * side['error']:.2f}" for side in [row[0], *row[0]["peers"]])
        yield f"| {' | '.join([preset, weights, *map(cell, row), *shares, errors])} |"


def report(results: list[Result]) -> Iterator[str]:
    for peer in results[0]["peers"]:
        yield f"- {peer['name']} {peer['build']}"
    yield f"- {results[0]['threads']} threads"
    if rates := [r["bandwidth"] / 1e9 for r in results if "bandwidth" in r]:
        yield f"- bare reading: {min(rates):.0f} to {max(rates):.0f} GB/s"
    for (skew,), some in grouped(results, "skew").items():
        yield f"\nSkew {skew}:\n"
        yield from table(some)
        yield ""
        for index, peer in enumerate(some[0]["peers"]):
            ratios = [result["peers"][index]["ratio"] for result in some]
            mean, least = statistics.geometric_mean(ratios), min(ratios)
            yield f"Against {peer['name']}: geometric mean {mean:.2f}, lowest {least:.2f}."


def chart(results: list[Result]) -> Figure:
    """Speed as a multiple of the first peer's, at the first skew: a panel for each token count."""
    first_skew = next(iter(grouped(results, "skew").values()))
    panels = grouped(first_skew, "tokens")
    cases = [f"{preset}  {weights}" for preset, weights in grouped(first_skew, "preset", "type")]
    base, *others = (peer["name"] for peer in results[0]["peers"])
    figure = Figure(figsize=(2.4 + 2 * len(panels), 1.3 + 0.42 * len(cases)), layout="constrained")
    row = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    height = 0.8 / (1 + len(others))
    for axes, ((tokens,), some) in zip(row, panels.items(), strict=True):
        for index, name in enumerate(["moekit", *others]):
            speeds = [
                r["peers"][0]["ratio"] / (r["peers"][index]["ratio"] if index else 1) for r in some
            ]
            places = [i + height * (index - len(others) / 2) for i in range(len(some))]
            bars = axes.barh(places, speeds, height, label=name, color="#aaa" if index else "C0")
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8, label=base)
        axes.set_title(f"{tokens} token{'s' * (tokens > 1)}", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.15)
    row[0].set_yticks(range(len(cases)), cases, fontsize=9)
    row[0].invert_yaxis()
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    figure.supxlabel(f"times as fast as {base}, on {results[0]['threads']} threads", fontsize=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("folder", type=Path, help="gets versus.jsonl, versus.md and versus.png")
    parser.add_argument("cases", nargs="+", metavar="PRESET:TYPE")
    parser.add_argument("--tokens", required=True)
    parser.add_argument("--skews", required=True)
    parser.add_argument("--options", nargs="*", default=[], metavar="OPTION=VALUE")
    parser.add_argument("--engines", nargs="*", default=[], metavar="LIBRARY|OPTION=VALUE")
    options = parser.parse_args()
    results = [result for case in options.cases for result in run_case(options, case)]
    text = "\n".join(report(results)) + "\n"
    stem = options.folder / "versus"
    stem.with_suffix(".jsonl").write_text("".join(json.dumps(r) + "\n" for r in results))
    stem.with_suffix(".md").write_text(text)
    chart(results).savefig(stem.with_suffix(".png"), dpi=110)
    print(f"\n{text}\nThis is {stem}.md, and its chart {stem}.png.")


if __name__ == "__main__":
    main()
