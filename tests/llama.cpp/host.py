"""Runs programs of the chosen llama.cpp, with and without the plug-in."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from whole_models import TOKENS

NAME = os.environ["LLAMA_HOST"]
PROGRAMS = Path(os.environ["LLAMA_PROGRAMS"]).resolve()
PLUGINS = Path(os.environ["LLAMA_PLUGINS"]).resolve()
BUILT = PLUGINS / NAME  # the tests' own programs
OWN = Path(os.environ["LLAMA_LAUNCHER"]).resolve()  # the folder of with-moekit
TREE = Path(os.environ["LLAMA_TREE"]).resolve()  # the pinned llama.cpp's source

# logits.c decodes ten batches. In one of them, the second of the two layers has no tokens.
LAYER_CALLS = 10 * 2 - 1
EXACT, ROUNDED = 1e-4, 0.01  # the second measures up to 0.8%


def environment(**settings):
    inherited = ("MOEKIT_", "LLAMA_ARG_", "GGML_")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(inherited)}
    return kept | {"OMP_DYNAMIC": "false"} | settings  # the threads that a test asks for all run


def command(program, *arguments, plugin=OWN):
    return [*([plugin / "with-moekit"] if plugin else []), program, *map(str, arguments)]


def run(program, *arguments, plugin=OWN, **settings):
    return subprocess.run(
        command(program, *arguments, plugin=plugin),
        env=environment(MOEKIT_STATS="1") | settings,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=600,
    )


def calls(log):
    """The plug-in's own counts, or None if it was not loaded."""
    found = re.search(r"moekit: calls: fused=(\d+) unfused=(\d+) dense=(\d+)", log)
    return found and dict(zip(["fused", "unfused", "dense"], map(int, found.groups()), strict=True))


@dataclass
class Result:
    logits: np.ndarray
    calls: dict
    output: str
    log: str

    def status(self, name):
        """A line of /proc/self/status at some moment, such as running.VmRSS."""
        return int(re.findall(rf"{name}:\s*(\d+)", self.output)[-1])

    def buffers(self):
        """The MiB of weights in each type of buffer, after a run with --verbose."""
        found = re.findall(r"(\S+) model buffer size = *(\S+) MiB", self.log)
        return {name: float(size) for name, size in found}

    def matmuls(self):
        return np.array(re.findall(r"matmul (\S+)", self.output), float)


def logits(model, *arguments, plugin=OWN, **settings):
    output = model.with_name("logits.bin")
    done = run(BUILT / "logits", output, model, *arguments, plugin=plugin, **settings)
    assert done.returncode == 0, done.stderr
    values = np.fromfile(output, np.float32).reshape(-1, len(TOKENS))
    return Result(values, calls(done.stderr), done.stdout, done.stderr)


def plain(model, *arguments, **settings):
    result = logits(model, *arguments, plugin=None, **settings)
    assert result.calls is None
    return result


def with_free_memory(folder, kib):
    """The settings under which a program finds that much memory free."""
    (folder / "meminfo").write_text(f"MemAvailable: {kib} kB\n")
    return {"LD_PRELOAD": str(PLUGINS / "meminfo.so"), "MEMINFO": str(folder / "meminfo")}


def errors(got, want):
    return np.linalg.norm(got.logits - want.logits, axis=1) / np.linalg.norm(want.logits, axis=1)


def assert_exact(got, want):
    assert errors(got, want).max() < EXACT


def assert_rounded(got, want, bound=ROUNDED):
    """For int8 activations, in a model whose routing they cannot change: see with_every_expert."""
    assert errors(got, want).max() < bound


def assert_fused(result, runs=1):
    assert result.calls["unfused"] == 0
    assert result.calls["fused"] == LAYER_CALLS * runs
