"""The released commits, taken out of git's history and built, and their tests that are skipped."""

import functools
import io
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

from installation import BUILD, ROOT, output_of

HERE = Path(__file__).resolve().parent


def listed(name):
    lines = (HERE / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


COMMITS = listed("commits")
SKIPPED = listed("lifted-refusals") + listed("internal-tests")


@dataclass(frozen=True)
class Tree:
    """A version of moekit: its sources, and the folder that they are built in."""

    source: Path
    build: Path

    @property
    def headers(self):
        return self.source / "include"

    @property
    def command(self):
        return self.build / "moekit"

    def run(self, *command, cwd=None):
        """Runs a program with this version's shared libraries."""
        return output_of(*command, cwd=cwd, LD_LIBRARY_PATH=self.build)


TODAY = Tree(ROOT, BUILD.resolve())


def extract(commit, folder):
    """With patches/COMMIT.patch, which keeps the tests' helpers to the public interfaces."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    assert archive.returncode == 0, f"{commit} is not in this clone: try 'git fetch --unshallow'"
    shutil.rmtree(folder, ignore_errors=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder)
    if (patch := HERE / "patches" / f"{commit}.patch").exists():
        output_of("patch", "--strip=1", "--directory", folder, "--input", patch)


@functools.cache
def build_release(commit):
    """With MK_SANITIZED the kernels' loops stay rolled, which compiles in a quarter of the time."""
    folder = TODAY.build / "released" / commit
    release = Tree(folder / "source", folder / "build")
    extract(commit, release.source)  # with the commit's own times, so a second build is no work
    settings = ["-DCMAKE_BUILD_TYPE=None", "-DCMAKE_C_FLAGS=-O1 -DMK_SANITIZED"]
    settings += ["-DMOEKIT_CUDA=OFF", "-DMOEKIT_MPI=ON"]
    output_of("cmake", "-S", release.source, "-B", release.build, *settings)
    output_of("cmake", "--build", release.build, "--target", "moekit_command", "moekit_shared")
    return release
