"""The program moekit-hub, which the command becomes when it is given a Hugging Face model id."""

import os
import signal
import subprocess
import sys

from . import _hub


def main() -> int:
    """Downloads the model at POSITION in COMMAND, and runs COMMAND with its path in that place."""
    position, *command = sys.argv[1:] or [""]
    if not (position.isdecimal() and int(position) < len(command)):
        print("moekit-hub is started by moekit. Try 'moekit inspect OWNER/NAME'.", file=sys.stderr)
        return 2
    try:
        # An absolute path is never taken for an id, so the command cannot come back here.
        command[int(position)] = os.path.abspath(_hub.locate(command[int(position)]))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:  # the hub's client raises those of its HTTP library too
        words = "".join(each if each.isprintable() else " " for each in str(error)).split()
        print("moekit:", *words, file=sys.stderr)
        return 1
    if sys.platform == "win32":  # where exec would return to the shell at once
        return subprocess.call(command)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], command)
