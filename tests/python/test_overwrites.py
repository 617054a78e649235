"""No output of any command replaces a checkpoint's file, an input or another output."""

import os
import subprocess

import gguf_models
import mlp_models
import numpy as np
import pytest
from conftest import LAYER
from hf_models import FAMILIES, Model

OUTPUTS = ["--output", "--experts-out", "--weights-out", "--trace", "--profile"]


@pytest.fixture
def folder(tmp_path):
    path = Model(FAMILIES["mixtral"]).save(tmp_path / "model", shards=2)
    (path / "tokenizer.json").write_text("{}")
    return path


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def refused(moekit, tmp_path):
    """The command must fail with the phrase, and leave every file as it was."""

    def refused(phrase, *arguments):
        before = files_under(tmp_path)
        done = moekit(*arguments)
        assert done.returncode == 1, done.stderr
        assert phrase in done.stderr
        assert files_under(tmp_path) == before

    return refused


def run(moekit, model, *options, layer=LAYER):
    """Of two --output, the last counts."""
    files = ["--input", moekit.input, "--output", moekit.output]
    return ["run", model, "--layer", layer, *files, *options]


def other_names(path, elsewhere):
    """A path with a detour, a symbolic link, a link to its folder, and a hard link."""
    elsewhere.mkdir()
    (elsewhere / "soft").symlink_to(path)
    (elsewhere / "folder").symlink_to(path.parent)
    os.link(path, elsewhere / "hard")
    detour = f"{path.parent}/../{path.parent.name}/./{path.name}"
    return [path, detour, elsewhere / "soft", elsewhere / "folder" / path.name, elsewhere / "hard"]


@pytest.mark.parametrize("flag", OUTPUTS)
def test_no_file_of_a_checkpoint_folder(moekit, refused, folder, flag):
    paths = sorted(folder.iterdir())
    assert len(paths) == 5
    for path in paths:
        refused(f"give {flag} another name", *run(moekit, folder, flag, path))


@pytest.mark.parametrize("name", ["config.json", "model-00002-of-00002.safetensors"])
def test_under_no_other_name(moekit, refused, folder, tmp_path, name):
    first_shard = folder / "model-00001-of-00002.safetensors"
    for path in other_names(folder / name, tmp_path / "elsewhere"):
        for model in (folder, first_shard, folder / "model.safetensors.index.json"):
            refused("another name", *run(moekit, model, "--trace", path))


def test_no_blob_of_a_hugging_face_cache(moekit, refused, folder, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(number)))
    for blob in (tmp_path / "blobs").iterdir():
        refused("another name", *run(moekit, folder, "--output", blob))


@pytest.mark.parametrize("name", ["model.safetensors", "other.safetensors.index.json"])
def test_no_new_file_that_would_pass_for_a_shard_or_an_index(moekit, refused, folder, name):
    refused("named like one", *run(moekit, folder, "--output", folder / name))


def test_no_part_of_a_split_gguf(moekit, refused, tmp_path):
    first = gguf_models.Model(gguf_models.Recipe()).save(tmp_path / "split", split_max_tensors=3)
    parts = sorted(first.parent.iterdir())
    assert len(parts) > 1
    for part in parts:
        refused("a model's weights", *run(moekit, first, "--output", part))
        refused("a model's weights", "bench", first, "--trace", part)


def test_no_file_of_an_mlp_model(moekit, refused, tmp_path):
    model = mlp_models.Model().save(tmp_path / "mlp")
    for path in model.iterdir():
        refused("another name", *run(moekit, model, "--output", path, layer=0))


@pytest.mark.parametrize("flag", ["--input", "--token-ids", "--resident"])
def test_no_input(moekit, refused, folder, tmp_path, flag):
    source = moekit.input if flag == "--input" else moekit.token_ids
    for output, path in zip(OUTPUTS, other_names(source, tmp_path / "elsewhere"), strict=True):
        if (flag, output) != ("--input", "--output"):
            refused(f"that {flag} reads", *run(moekit, folder, flag, source, output, path))


def test_a_layer_can_run_in_place(moekit, folder):
    assert moekit(*run(moekit, folder)).returncode == 0
    assert moekit(*run(moekit, folder, "--output", moekit.input)).returncode == 0
    assert moekit.input.read_bytes() == moekit.output.read_bytes()


def test_no_trace_that_is_being_read(moekit, refused, folder, tmp_path):
    trace = tmp_path / "trace"
    assert moekit(*run(moekit, folder, "--trace", trace)).returncode == 0
    for path in other_names(trace, tmp_path / "elsewhere"):
        refused("that --replay reads", "bench", folder, "--replay", trace, "--trace", path)
        refused("the trace itself", "report", trace, "--output", path)
    shard = next(folder.glob("*.safetensors"))
    refused("a model's weights", "report", trace, "--output", shard)


@pytest.mark.parametrize("flag", OUTPUTS[1:])
def test_no_other_output(moekit, refused, folder, tmp_path, flag):
    new = f"{moekit.output.parent}/./{moekit.output.name}"
    refused(f"--output and {flag}, would both go", *run(moekit, folder, flag, new))
    moekit.output.write_text("old")
    for path in other_names(moekit.output, tmp_path / "elsewhere"):
        refused("would both go", *run(moekit, folder, flag, path))


def test_not_through_standard_output(moekit, folder):
    before = moekit.input.read_bytes()
    command = [*moekit.program, *map(str, run(moekit, folder, "--output", "/dev/stdout"))]
    with moekit.input.open("ab") as stream:
        assert subprocess.run(command, stdout=stream, stderr=subprocess.PIPE).returncode == 1
    assert moekit.input.read_bytes() == before


def test_results_beside_a_model_may_be_replaced(moekit, folder):
    names = {"--output": "y.npy", "--trace": "trace.json", "--profile": "usage.json"}
    options = [word for flag, name in names.items() for word in (flag, folder / name)]
    discarded = ["--experts-out", "/dev/null", "--weights-out", "/dev/null"]
    for _ in range(2):
        done = moekit(*run(moekit, folder, *options, *discarded))
        assert done.returncode == 0, done.stderr
    assert np.load(folder / "y.npy").shape == np.load(moekit.input).shape
