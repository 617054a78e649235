"""Machines for a cluster, as network namespaces of this one. It needs root and iproute2.

Each has a name and an address of its own, and a link to a switch that is in a namespace too, so
nothing here touches this machine's own network. As a program, this is what mpirun starts in place
of ssh, or else a memory limit around a rank.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

Words = Sequence[object]
SELF = sys.executable, "-S", Path(__file__).resolve()


def address(node: int) -> str:
    return f"10.77.0.{node + 1}"


def ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


def inside(prefix: str, node: int, command: Words) -> list[str]:
    named = f'hostname node{node} && exec "$@"'
    words = "ip", "netns", "exec", f"{prefix}-{node}", "unshare", "--uts", "sh", "-c", named, "-"
    return [*words, *map(str, command)]


class Network:
    def __init__(self, nodes: int) -> None:
        self.nodes, self.prefix = nodes, f"moekit{os.getpid()}"
        self.switch = f"{self.prefix}-switch"

    def create(self) -> None:
        ip(f"netns add {self.switch}")
        ip(f"-n {self.switch} link add switch up mtu 9000 type bridge")
        for node in range(self.nodes):
            name = f"{self.prefix}-{node}"
            ip(f"netns add {name}")
            pair = f"type veth peer name port{node} mtu 9000 netns {self.switch}"
            ip(f"-n {name} link add eth0 mtu 9000 {pair}")
            ip(f"-n {self.switch} link set port{node} master switch up")
            ip(f"-n {name} address add {address(node)}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")

    def processes(self) -> Iterator[int]:
        for node in range(self.nodes):
            command = "ip", "netns", "pids", f"{self.prefix}-{node}"
            yield from map(int, subprocess.run(command, capture_output=True).stdout.split())

    def programs(self) -> set[str]:
        names = set()
        for pid in self.processes():
            with suppress(OSError):
                names.add(Path(f"/proc/{pid}/comm").read_text().strip())
        return names

    def remove(self) -> None:
        """Also ends what still runs there, such as an mpirun that waits behind a cut link."""
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for name in (self.switch, *(f"{self.prefix}-{node}" for node in range(self.nodes))):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)

    def shape(self, gbit: int) -> None:
        """Both directions of every link. The bucket holds 80 microseconds of traffic."""
        rule = f"root tbf rate {gbit}gbit burst {gbit * 10000} latency 50ms"
        for node in range(self.nodes):
            for name, device in (f"{self.prefix}-{node}", "eth0"), (self.switch, f"port{node}"):
                subprocess.run(
                    f"tc -n {name} qdisc replace dev {device} {rule}".split(), check=True
                )

    def cut(self, node: int) -> None:
        """Packets vanish, and neither end is told."""
        ip(f"-n {self.switch} link set port{node} nomaster")

    def on(self, node: int, command: Words) -> list[str]:
        return inside(self.prefix, node, command)

    def mpirun(self, ranks: Sequence[Words], *flags: str) -> list[str]:
        """Open MPI's command for one rank on each node, over TCP."""
        words: list[object] = ["mpirun", "--allow-run-as-root", "--bind-to", "none", *flags]
        agent = " ".join(map(str, [*SELF, "ssh", self.prefix]))
        settings = {"plm_rsh_agent": agent, "plm_rsh_no_tree_spawn": 1, "routed": "direct"}
        for name, value in (settings | {"pml": "ob1", "btl": "self,tcp"}).items():
            words += "--mca", name, value
        for node, command in enumerate(ranks):
            words += *([":"] if node else []), "-n", 1, "--host", address(node), *command
        return self.on(0, words)


@contextmanager
def network(nodes: int) -> Iterator[Network]:
    made = Network(nodes)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that it is removed then too
    try:
        made.create()
        yield made
    finally:
        made.remove()


def limited(megabytes: int, command: Words) -> Words:
    return *SELF, "limit", megabytes, *command


def run_limited(megabytes: int, command: list[str]) -> int:
    """Kills the command if its resident memory, mapped files included, ever passes the limit."""
    child = subprocess.Popen(command, close_fds=False)
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
        if peak and int(peak[1]) * 1024 > megabytes * 10**6:
            os.kill(child.pid, signal.SIGKILL)
        time.sleep(0.2)
    used = ended[2].ru_maxrss * 1024 / 10**6
    print(f"{os.uname().nodename}: at most {used:.0f} of {megabytes} MB", file=sys.stderr)
    return int(ended[1] != 0 or used > megabytes)


if __name__ == "__main__":
    if sys.argv[1] == "limit":
        sys.exit(run_limited(int(sys.argv[2]), sys.argv[3:]))
    node = int(sys.argv[3].rpartition(".")[2]) - 1
    os.execvp("ip", inside(sys.argv[2], node, ["sh", "-c", " ".join(sys.argv[4:])]))
