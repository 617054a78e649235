"""Runs a real model on a cluster of network namespaces, over TCP. See docs/mpi.md.

It needs root, Open MPI, and the installed `moekit` and `with-moekit` on the path.
"""

import argparse
import filecmp
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from network import Network, Words, address, limited, network

RPC_PORT = 50052
PYTHON_LEADER = sys.executable, Path(__file__).resolve().with_name("cluster_leader.py")


def installed(name: str) -> str:
    return shutil.which(name) or sys.exit(f"{name} is not on the path")


def run(command: Words) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done


def server(model: Path, memory: str) -> Words:
    return installed("moekit"), "serve", model, "--threads", 1, "--memory", memory, "--counters"


def with_moekit(command: Words, memory: str = "auto") -> Words:
    return "env", f"MOEKIT_MEMORY={memory}", "MOEKIT_STATS=1", installed("with-moekit"), *command


def model_megabytes(model: Path) -> float:
    files = model.glob("*.safetensors") if model.is_dir() else [model]
    return sum(file.stat().st_size for file in files) / 10**6


def compare_logits(net: Network, arguments: argparse.Namespace, folder: Path) -> None:
    """Each rank gets a limit below the model's size. The leader needs most for other things."""
    model, limit = arguments.model, arguments.limit
    if limit >= model_megabytes(model):
        sys.exit(f"the model has {model_megabytes(model):.0f} MB, so give a lower --limit")

    def leader(output: Path, *memory: str) -> Words:
        if arguments.logits:
            one_thread = "--threads", 1, "--batch-threads", 1
            return with_moekit([arguments.logits, *one_thread, output, model], *memory)
        return *PYTHON_LEADER, "logits", model, output, *memory

    alone = run(limited(10**6, leader(folder / "alone")))
    print("one process:", re.findall(r"at most (\d+)", alone.stderr)[0], "MB", flush=True)
    for ranks in arguments.ranks:
        # The system holds the servers to the limit too. A host reserves more than it ever touches.
        own = "prlimit", f"--data={limit * 10**6}", *server(model, f"{limit * 0.7:.0f}M")
        commands = [leader(folder / "led", f"{limit * 0.4:.0f}M"), *[own] * (ranks - 1)]
        done = run(net.mpirun([limited(limit, command) for command in commands]))
        same = filecmp.cmp(folder / "alone", folder / "led", shallow=False)
        print(f"{ranks} ranks: the logits {'have the same bytes' if same else 'DIFFER'}")
        print(*re.findall(r"^(?:node|rank |moekit: ).*", done.stderr, re.M), sep="\n", flush=True)
        if not same:
            sys.exit(1)


def time_layers(net: Network, arguments: argparse.Namespace, folder: Path) -> None:
    ranks = (*PYTHON_LEADER, "added_time", arguments.model), server(arguments.model, "64G")
    for gbit in arguments.gbit:
        net.shape(gbit)
        print(f"{gbit} Gbit/s", run(net.mpirun(ranks)).stdout, sep="\n", end="", flush=True)


def llama_bench(arguments: argparse.Namespace, *flags: object) -> Words:
    sizes = "-p", 128, "-n", 32, "-r", 3, "-t", 1
    return arguments.llama / "llama-bench", "-m", arguments.model, *sizes, "-o", "json", *flags


def report(name: str, command: Words) -> None:
    done = run(command)
    prompt, generation = (sorted(test["samples_ts"])[1] for test in json.loads(done.stdout))
    traffic = re.findall(r"moekit: cluster: (.*)", done.stderr)
    print(f"{name:44} pp128 {prompt:6.1f}  tg32 {generation:6.1f} ", *traffic, flush=True)


def time_rpc(net: Network, arguments: argparse.Namespace, name: str, ranks: int) -> None:
    """llama.cpp gives each server whole layers, and keeps an equal number."""
    program = arguments.llama / "rpc-server", "-t", 1, "-p", RPC_PORT, "-H"
    quiet = subprocess.DEVNULL
    servers = [
        subprocess.Popen(net.on(node, [*program, address(node)]), stdout=quiet, stderr=quiet)
        for node in range(1, ranks)
    ]
    try:
        time.sleep(0.5)
        places = ",".join(f"{address(node)}:{RPC_PORT}" for node in range(1, ranks))
        layers = arguments.layers * (ranks - 1) // ranks
        report(name, net.on(0, llama_bench(arguments, "-rpc", places, "-ngl", layers)))
    finally:
        for each in servers:
            each.kill()
            each.wait()


def time_all(net: Network, arguments: argparse.Namespace, folder: Path) -> None:
    """Every process has one thread."""
    bench, model = llama_bench(arguments), arguments.model
    if "alone" in arguments.ways:
        report("one process, plain", bench)
        report("one process, moekit", with_moekit(bench))
    for gbit in arguments.gbit:
        net.shape(gbit)
        for count in arguments.ranks:
            if "moekit" in arguments.ways:
                ranks = [with_moekit(bench, "64G"), *[server(model, "64G")] * (count - 1)]
                report(f"{gbit} Gbit/s, moekit, {count} ranks", net.mpirun(ranks))
            if "rpc" in arguments.ways:
                time_rpc(net, arguments, f"{gbit} Gbit/s, RPC, {count} processes", count)


def drop_link(net: Network, arguments: argparse.Namespace, folder: Path) -> None:
    """Cuts the last server's link during generation, and times the error and the ranks' end."""
    os.environ["MOEKIT_MPI_TIMEOUT"] = "3"
    bench = llama_bench(arguments, "-n", 10**4, "--progress")
    ranks = [with_moekit(bench), *[server(arguments.model, "auto")] * (net.nodes - 1)]
    job = subprocess.Popen(net.mpirun(ranks), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    lines = iter(job.stderr or ())
    next(line for line in lines if b"generation run" in line)
    net.cut(net.nodes - 1)
    cut = time.monotonic()
    error = next(line for line in lines if b"is lost" in line)
    print(f"after {time.monotonic() - cut:.1f} s: {error.decode()}", end="")
    while net.programs() & {"moekit", "llama-bench"}:
        if time.monotonic() - cut > 60:
            sys.exit("a rank is still running")
        time.sleep(0.1)
    print(f"after {time.monotonic() - cut:.1f} s: every rank has ended")


def main() -> None:
    tasks = {"logits": compare_logits, "layer": time_layers, "speed": time_all, "drop": drop_link}
    ways = ["alone", "moekit", "rpc"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("model", type=Path)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--limit", type=int, default=700, help="each rank's memory in MB")
    parser.add_argument("--logits", help="tests/llama.cpp/logits.c, built; else transformers leads")
    parser.add_argument("--llama", type=Path, help="a folder with llama-bench and rpc-server")
    parser.add_argument("--layers", type=int, default=24, help="the model's, for RPC's split")
    parser.add_argument("--gbit", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    arguments = parser.parse_args()
    if arguments.task in ("speed", "drop") and not arguments.llama:
        parser.error("this task needs --llama")
    with network(max(arguments.ranks)) as net, tempfile.TemporaryDirectory() as folder:
        tasks[arguments.task](net, arguments, Path(folder))


if __name__ == "__main__":
    main()
