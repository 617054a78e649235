"""Runs programs of the Windows build under Wine. tests/windows/with-wine sets Wine up."""

import os
import subprocess
from pathlib import Path

BUILD = Path(os.environ["MOEKIT_BUILD"]).resolve()
COMMAND = BUILD / "windows" / "moekit.exe"
PLUGINS = BUILD / "windows" / "llama.cpp"

# No single ANSI code page has all of these, and the last is two units of UTF-16.
UNUSUAL = "Größe 模型 модель 🦙"


def path_of(path):
    """As a Windows user would write it. Wine's drive Z: is the root."""
    return "Z:" + str(path).replace("/", "\\")


def run(*words, cwd=None, timeout=120, **settings):
    inherited = ("MOEKIT_", "LLAMA_ARG_", "GGML_", "PYTHON")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    return subprocess.run(
        ["wine", *(path_of(word) if isinstance(word, Path) else str(word) for word in words)],
        env=kept | {"OMP_DYNAMIC": "false"} | settings,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        cwd=cwd,
    )


def succeed(*words, **options):
    done = run(*words, **options)
    assert done.returncode == 0, f"status {done.returncode}: {done.stdout}{done.stderr}"
    return done
