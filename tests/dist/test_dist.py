"""The packages that `make dist` has built, as their users install them."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from installation import ROOT, output_of

DIST = Path(os.environ.get("MOEKIT_DIST", ROOT / "dist")).absolute()
PACKAGING = Path(os.environ.get("MOEKIT_PACKAGING", ROOT / "build/packaging")).absolute()
CHECK = ROOT / "tests/dist/check_wheel.py"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

each_architecture = pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])


def wheel_for(architecture):
    (wheel,) = DIST.glob(f"*-py3-none-manylinux*_{architecture}.whl")
    return wheel


def new_environment(folder):
    venv.create(folder, symlinks=True)
    return folder


def install(folder, *arguments, **variables):
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    output_of(*pip, "install", *arguments, **variables)


def alone(folder, *command):
    """With nothing on the path but the environment's own programs, and so with no compiler."""
    return output_of(*command, PATH=folder / "bin")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = new_environment(tmp_path_factory.mktemp("installed"))
    install(folder, wheel_for("x86_64"), PATH=folder / "bin")
    return folder


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    """It borrows torch and transformers, which take minutes to install."""
    folder = new_environment(tmp_path_factory.mktemp("with_torch"))
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install(folder, "--no-index", f"{wheel_for('x86_64')}[transformers]", PATH=folder / "bin")
    return folder


@each_architecture
def test_auditwheel_finds_nothing_outside(architecture):
    shown = output_of(sys.executable, "-m", "auditwheel", "show", "--json", wheel_for(architecture))
    report = json.loads(shown)
    tag = re.fullmatch(rf"manylinux_2_(\d+)_{architecture}", report["overall_tag"])
    assert int(tag[1]) <= 28
    assert not report["external_libs"]


@each_architecture
def test_what_a_wheel_holds(architecture):
    with zipfile.ZipFile(wheel_for(architecture)) as wheel:
        names = {Path(name).name: name for name in wheel.namelist()}
        assert {"with-moekit", "libggml-moekit.so", "libmoekit-preload.so"} <= names.keys()
        assert {"LICENSE", "LICENSE.json-c", "LICENSE.xxhash", "LICENSE.libgomp"} <= names.keys()
        assert [name for name in names if name.startswith("libgomp")] == ["libgomp.so.1"]
        kernels = list((PACKAGING / architecture).glob("cmake/gpu/*.fatbin"))
        assert kernels
        kernels.append(kernels[0].with_name("opencl.txt"))
        for name in ("libmoekit.so", "moekit"):
            binary = wheel.read(names[name])
            assert all(each.read_bytes() in binary for each in kernels)


def test_the_wheel_runs_without_a_compiler(installed):
    assert "passed on portable" in alone(installed, "python", CHECK)


def test_nothing_needs_the_systems_openmp(installed):
    libraries = [*installed.rglob("libmoekit.so"), *installed.rglob("libggml-moekit.so")]
    for binary in (installed / "bin/moekit", *libraries):
        found = re.search(r"libgomp.so.1 => (\S+)", output_of("ldd", binary))
        assert Path(found[1]).resolve().is_relative_to(installed)
        assert str(ROOT) not in output_of("readelf", "--dynamic", binary)


def test_the_command_runs_on_the_oldest_glibc(installed):
    old = PACKAGING / "compilers/x86_64-conda-linux-gnu/sysroot/lib64"
    command = old / "ld-2.28.so", "--library-path", old, installed / "bin/moekit"
    assert "instruction sets" in output_of(*command, "--version")


@pytest.mark.parametrize("order", ["moekit, torch", "torch, moekit"])
def test_a_process_with_torch_has_one_openmp_runtime(with_torch, order):
    code = f"""if True:
        import os, {order}
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        threads = len(os.listdir("/proc/self/task"))
        moekit.Linear(torch.ones(512, 512))(torch.ones(64, 512))
        assert len(os.listdir("/proc/self/task")) == threads
        print(open("/proc/self/maps").read())
    """
    maps = alone(with_torch, "python", "-c", code)
    assert len(set(re.findall(r"\S*/lib[gi]?omp\S*", maps))) == 1


def test_granite_by_its_id(installed, with_torch):
    assert "granitemoe" in alone(installed, "moekit", "inspect", GRANITE)
    done = subprocess.run(
        ["python", ROOT / "examples/chat.py", GRANITE, "--max-new-tokens=12"],
        env=os.environ | {"PATH": str(with_torch / "bin")},
        input="What is the capital of France?",
        capture_output=True,
        text=True,
    )
    assert "Paris" in done.stdout, done.stderr


def test_the_arm_wheel_under_qemu(tmp_path):
    root, version = PACKAGING / "arm-python", "3.11"
    pip = sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:"
    platform = "--platform=manylinux_2_28_aarch64", f"--python-version={version}"
    site = tmp_path / f"lib/python{version}/site-packages"
    output_of(*pip, *platform, "--no-deps", "--target", site, "numpy", wheel_for("aarch64"))
    qemu = "qemu-aarch64", "-L", root, "-cpu", "neoverse-n1"
    # pip has put the command under `site`, as if that were the environment.
    code = f"import runpy, sys; sys.prefix = '{site}'; runpy.run_path('{CHECK}')"
    python = root / f"usr/bin/python{version}"
    printed = output_of(*qemu, python, "-c", code, *qemu, PYTHONPATH=site)
    assert printed == "passed on portable neon\n"


@pytest.mark.parametrize("source", ["source package", "git URL"])
def test_it_installs_with_a_compiler(tmp_path, source):
    (package,) = DIST.glob("*.tar.gz")
    with tarfile.open(package) as archive:
        assert not [name for name in archive.getnames() if re.match(r"[^/]+/(build|dist)/", name)]
    folder = new_environment(tmp_path / "environment")
    wanted = package if source == "source package" else f"git+{ROOT.as_uri()}"
    install(folder, "--no-cache-dir", wanted, CMAKE_ARGS="-DMOEKIT_CUDA=OFF")
    assert "passed on portable" in alone(folder, "python", CHECK)
