"""The wheel in the folder that MOEKIT_WHEELS names, installed in a new environment."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import tiny_models
from support import ROOT, output_of, run_python
from test_hub import endpoint  # noqa: F401


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """It borrows torch and the other dependencies, which take minutes to install."""
    (wheel,) = Path(os.environ.get("MOEKIT_WHEELS", ROOT / "build/dist")).resolve().glob("*.whl")
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    output_of(*pip, "install", "--no-index", f"{wheel}[transformers]", PYTHONPATH=None)
    return folder


def test_it_runs_a_layer(environment, tmp_path):
    """The other files test the plug-in, on the same wheel."""
    folder = tiny_models.save(tmp_path, "qwen3_moe")
    code = """
        import sys, numpy, moekit
        assert moekit.__file__.startswith(sys.prefix)
        print(moekit.open(".").layer(0)(numpy.ones((3, 64))).size)
    """
    printed = run_python(code, python=environment / "bin/python", cwd=folder, PYTHONPATH=None)
    assert int(printed) == 3 * 64
    assert "qwen3_moe" in output_of(environment / "bin/moekit", "inspect", folder)


def test_its_command_takes_a_model_id(environment, endpoint, tmp_path):  # noqa: F811
    hub = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "secret"}

    def moekit(*arguments):
        command = environment / "bin/moekit", *arguments
        return subprocess.run(command, env=hub, cwd=tmp_path, capture_output=True, text=True)

    done = moekit("inspect", "--json", "acme/latest/model-00001-of-00002.gguf")
    assert json.loads(done.stdout)["family"] == "qwen3moe", done.stderr
    for name, phrase in (("latest", "acme/latest/FILE.gguf"), ("other", "is not a path here")):
        done = moekit("inspect", f"acme/{name}")
        assert done.returncode == 1
        assert re.fullmatch(f"moekit: .*{phrase}.*", done.stderr.splitlines()[-1])

    (tmp_path / "acme").mkdir()  # which makes the same words a path
    assert "No such file" in moekit("inspect", "acme/latest").stderr


def test_it_needs_no_json_c_and_shows_none(environment):
    (package,) = environment.glob("lib/*/site-packages/moekit")
    assert (package / "py.typed").exists()
    for binary in (package / "libmoekit.so", environment / "bin/moekit"):
        assert "json" not in output_of("readelf", "--dynamic", binary)
    exported = output_of("nm", "-Dj", "--defined-only", package / "libmoekit.so").split()
    assert {name.partition("_")[0] for name in exported} == {"moekit"}


def test_the_sources_find_a_library_that_is_installed_apart(environment):
    """That is how `pip install -e` lays out the package."""
    (package,) = environment.glob("lib/*/site-packages/moekit")
    sources = ROOT / "python/moekit"
    code = """
        import sys
        from importlib.util import module_from_spec, spec_from_file_location
        folders = {}
        spec = spec_from_file_location(
            "moekit", folders[0] + "/__init__.py", submodule_search_locations=folders
        )
        sys.modules["moekit"] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules["moekit"])
            print(sys.modules["moekit"].instruction_sets())
        except ImportError as error:
            print(error)
    """
    assert "portable" in run_python(code.format([str(sources), str(package)]))
    assert "pip install" in run_python(code.format([str(sources)]))
