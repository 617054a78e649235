"""Starts the command on several ranks."""

import re
import subprocess
from pathlib import Path

from installation import BUILD

MPIRUN = Path(__file__).with_name("mpirun")


def build_setting(name):
    return re.search(rf"^{name}:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)[1]


def launch(*commands):
    """One rank for each command."""
    words = [str(word) for command in commands for word in (":", "-n", 1, *command)]
    return subprocess.run([MPIRUN, *words[1:]], capture_output=True, text=True, timeout=120)
