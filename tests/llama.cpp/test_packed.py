"""Packed files: beside the model, or named by MOEKIT_PACKED."""

import subprocess

import host
import numpy as np
import pytest
from host import logits
from packed_files import runs_of
from whole_models import FAMILIES, GPT_OSS, QWEN3, Model, with_every_expert


def pack(model, output, *options):
    subprocess.run([host.OWN / "moekit", "pack", model, "--output", output, *options], check=True)
    return str(output)


@pytest.mark.parametrize("mode", [(), ("--watch=MUL_MAT_ID",)], ids=str)
@pytest.mark.parametrize("recipe", [FAMILIES["merged"], GPT_OSS], ids=["merged", "gpt-oss"])
def test_a_packed_file_changes_no_bit(tmp_path, recipe, mode):
    model = Model(recipe).save(tmp_path, split_max_tensors=5)
    wanted = logits(model, *mode).logits
    beside = pack(model, tmp_path / "experts.moekit")
    for settings in ({}, {"MOEKIT_MEMORY": "128K"}):
        result = logits(model, *mode, **settings)
        assert f"experts come from {beside}" in result.log
        np.testing.assert_array_equal(result.logits, wanted)


def test_the_file_is_chosen_by_name_or_by_quantisation(tmp_path):
    model = Model(FAMILIES["merged"]).save(tmp_path)
    wanted = logits(model, MOEKIT_QUANTIZE="int8").logits
    beside = pack(model, tmp_path / "int8.moekit", "--quantize=int8")
    for settings in ({"MOEKIT_QUANTIZE": "int8"}, {"MOEKIT_PACKED": beside}):
        result = logits(model, **settings)
        assert "experts come from" in result.log
        np.testing.assert_array_equal(result.logits, wanted)
    for settings in ({}, {"MOEKIT_QUANTIZE": "int8", "MOEKIT_PACKED": "none"}):
        assert "experts come from" not in logits(model, **settings).log


def test_a_damaged_file_fails_by_name(tmp_path):
    model = Model(FAMILIES["merged"]).save(tmp_path)
    pack(model, tmp_path / "experts.moekit")
    with (tmp_path / "experts.moekit").open("r+b") as file:
        file.seek(runs_of(file.read(), 1)[3, 2, 0])
        file.write(b"damage")
    done = host.run(host.BUILT / "logits", tmp_path / "logits", model)
    assert done.returncode != 0
    assert "experts.moekit: the packed file is damaged" in done.stderr


@pytest.mark.skipif(host.NAME != "conda", reason="only that host comes with the program")
def test_both_kinds_of_file_from_llama_imatrix_calibrate(tmp_path):
    model, text = Model(with_every_expert(QWEN3)).save(tmp_path), tmp_path / "text"
    text.write_text("Sphinx of black quartz, judge my vow. " * 4)
    uncalibrated = logits(model, MOEKIT_QUANTIZE="int4").logits
    for kind in ("gguf", "dat"):
        imatrix = tmp_path / f"imatrix.{kind}"
        arguments = "-m", model, "-f", text, "-c", 32, "--output-format", kind, "-o", imatrix
        done = host.run(host.PROGRAMS / "llama-imatrix", *arguments, plugin=None)
        assert done.returncode == 0, done.stderr
        packed = pack(model, tmp_path / "packed", "--quantize=int4", "--imatrix", imatrix)
        calibrated = logits(model, MOEKIT_PACKED=packed).logits
        assert 0 < np.linalg.norm(calibrated - uncalibrated) < 0.2 * np.linalg.norm(uncalibrated)
