"""The command and the launcher, with what is particular to Windows."""

import json
import re
import shutil
import subprocess

import gguf_models
import hf_models
import numpy as np
import pytest
from oracle import worst_error
from packed_files import runs_of
from wine import BUILD, COMMAND, PLUGINS, UNUSUAL, path_of, run, succeed

TOKENS = 16
LAUNCHER = PLUGINS / "with-moekit.exe"


class Case:
    def __init__(self, folder, model):
        self.folder, self.path = folder, model.save(folder / "model")
        x = np.random.default_rng(3).normal(size=(TOKENS, model.layer.hidden)).astype(np.float32)
        np.save(folder / "x.npy", x)
        self.wanted = model.layer(x, range(TOKENS))
        self.output = folder / f"{UNUSUAL}.npy"

    def words(self, *options, path=None):
        files = ["--input", self.folder / "x.npy", "--output", self.output]
        return [COMMAND, "run", path or self.path, "--layer", 1, *files, *options]


@pytest.fixture
def gguf(tmp_path):
    return Case(tmp_path / UNUSUAL, gguf_models.Model(gguf_models.typed("Q8_0")))


@pytest.fixture
def folder(tmp_path):
    deep = tmp_path.joinpath(*[UNUSUAL] * 16)  # past 260 characters
    return Case(deep, hf_models.Model(hf_models.QWEN3))


def imports_of(program):
    tables = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-p", program], text=True)
    return {name.lower() for name in re.findall(r"DLL Name: (\S+)", tables)}


@pytest.mark.parametrize(
    "program", [COMMAND, BUILD / "windows/libmoekit.dll", PLUGINS / "ggml-moekit.dll", LAUNCHER]
)
def test_only_libraries_of_windows_itself_are_needed(program):
    others = {name for name in imports_of(program) if not name.startswith("api-ms-win-")}
    assert {"kernel32.dll"} <= others <= {"kernel32.dll", "advapi32.dll"}


def test_no_move_needs_more_alignment_than_the_stack_has():
    code = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-d", COMMAND], text=True)
    assert re.search(r"vmovdqu.*%ymm.*\(%rsp\)", code)
    assert not re.search(r"vmov(aps|apd|dqa\d*) .*(%[yz]mm.*\(|\(.*%[yz]mm)", code)


def test_long_paths_in_any_script_with_either_separator(folder):
    index = next(folder.path.glob("*.safetensors"))
    windows = path_of(folder.path)
    for path in [windows + "\\", windows.replace("\\", "/"), "\\\\?\\" + windows, index]:
        folder.output.unlink(missing_ok=True)
        succeed(*folder.words("--precision", "f32", path=path))
        assert worst_error(np.load(folder.output), folder.wanted) < 2e-5


def test_a_message_keeps_the_name(gguf):
    done = run(*gguf.words(path=f"{UNUSUAL}.gguf"))
    assert (done.returncode, done.stderr) == (
        1,
        f"moekit: {UNUSUAL}.gguf: No such file or directory\n",
    )


def test_a_layer_streams_under_a_budget_with_the_same_bits(gguf):
    succeed(*gguf.words())
    whole = gguf.output.read_bytes()
    least = int(re.search(r"holds an expert is (\d+)K", run(*gguf.words("--memory", 1)).stderr)[1])
    records = ["--profile", gguf.folder / "p.jsonl", "--trace", gguf.folder / "t.jsonl"]
    done = succeed(*gguf.words("--memory", f"{2 * least}K", "--counters", *records))
    assert int(re.search(r"(\d+) evict", done.stderr)[1]) > 0
    assert gguf.output.read_bytes() == whole
    report = succeed(COMMAND, "report", gguf.folder / "t.jsonl", "--json")
    assert json.loads(report.stdout)
    assert not list(gguf.folder.glob(".moekit*"))


def test_a_packed_file_is_mapped_streamed_and_checked(gguf):
    int4, packed = ("--quantize", "int4"), gguf.path.with_name(f"{UNUSUAL}.moekit")
    succeed(*gguf.words(*int4))
    wanted = gguf.output.read_bytes()
    for _ in range(2):  # the second replaces the first
        succeed(COMMAND, "pack", gguf.path, "--output", packed, *int4)
    for budget in (), ("--memory", "256K"):
        succeed(*gguf.words(*int4, *budget))
        assert gguf.output.read_bytes() == wanted
    with packed.open("r+b") as file:
        for offset in runs_of(file.read(), 1)[:4, 0, 0]:
            file.seek(offset)
            file.write(b"damage")
    assert f"{UNUSUAL}.moekit: the packed file is damaged" in run(*gguf.words(*int4)).stderr


def test_another_spelling_of_an_input_is_not_overwritten(gguf):
    before = gguf.path.read_bytes()
    gguf.output = path_of(gguf.path).replace("model.gguf", "MODEL.GGUF")
    done = run(*gguf.words())
    assert (done.returncode, gguf.path.read_bytes()) == (1, before)
    assert "a file of a model's weights" in done.stderr


def test_an_index_cannot_lead_out_of_its_folder(folder):
    index = {"weight_map": {"tensor": "..\\other.safetensors"}}
    (folder.path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "not the name of a file inside" in run(*folder.words()).stderr


def test_the_launcher_passes_on_arguments_and_the_exit_status():
    for word in ["two words", 'a "quoted" \\"one\\', "ends with\\", "", UNUSUAL]:
        done = run(LAUNCHER, COMMAND, word)
        assert done.returncode == 2
        assert f"unknown command '{word}'" in done.stderr


def test_the_launcher_names_the_plugin_and_the_options_that_it_cannot_see():
    variables = succeed(LAUNCHER, "cmd", "/c", "set", "&", "rem", "-dev", "none").stdout
    assert "ggml-moekit.dll" in re.search(r"GGML_BACKEND_PATH=(.*)", variables)[1]
    assert "MOEKIT_GPU=0" in variables
    assert "LLAMA_ARG_OVERRIDE_TENSOR" not in variables


def test_the_launcher_looks_at_how_ggml_is_linked(tmp_path):
    program = shutil.copy(COMMAND, tmp_path / "llama-cli.exe")
    (tmp_path / "ggml.dll").write_bytes(b"MZ ggml-base.dll ggml-cpu.dll")
    assert "through a tensor override" in succeed(LAUNCHER, program, "--version").stderr
    program.write_bytes(program.read_bytes() + b"GGML_BACKEND_PATH")
    done = run(LAUNCHER, program, "--version")
    assert (done.returncode, "has ggml linked into it" in done.stderr) == (1, True)
    assert "is no program" in run(LAUNCHER, "absent").stderr
