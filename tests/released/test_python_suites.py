"""Each release's tests of the command and of the Python package, on today's."""

import sys

import pytest
from installation import output_of
from releases import SKIPPED, TODAY

SUITES = {
    "command": "tests/python",
    "package": "tests/package",
    "mpi": "tests/mpi",
    "gpu": "tests/gpu",
}


@pytest.mark.parametrize("suite", SUITES)
def test_suite(release, suite, tmp_path):
    skips = [f"--deselect={test}" if "::" in test else f"--ignore={test}" for test in SKIPPED]
    output_of(
        *[sys.executable, "-m", "pytest", SUITES[suite], *skips],
        *["--rootdir=.", f"--basetemp={tmp_path}"],
        cwd=release.source,
        MOEKIT=TODAY.command,
        MOEKIT_BUILD=TODAY.build,
        MOEKIT_DEVICE="opencl",
        PYTHONPATH=TODAY.build / "site",
    )
