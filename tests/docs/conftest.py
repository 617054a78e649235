"""A folder in which the manual's examples find the files that they name, as tiny models."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import tokenizers
import transformers
import whole_models
from installation import BUILD
from manual import ROOT

# A folder of this name is read in place of the model with this id.
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def save_tokenizer(folder):
    letters = {chr(ord("@") + number): number for number in range(tiny_models.SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="@"))
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template
    ).save_pretrained(folder)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    save_tokenizer(tiny_models.save(folder / "model", "granitemoe"))
    every_token = list(range(tiny_models.SIZES["vocab_size"]))
    short_replies = transformers.GenerationConfig(min_new_tokens=4, eos_token_id=every_token[1:])
    short_replies.save_pretrained(folder / "model")
    shutil.copytree(folder / "model", folder / GRANITE)
    whole_models.Model(whole_models.QWEN3).save(folder)
    np.save(folder / "x.npy", np.random.default_rng(0).normal(size=(8, whole_models.QWEN3.hidden)))
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "build").symlink_to(BUILD.resolve())
    # This launcher stays on this machine, and takes more processes than there are CPUs.
    (folder / "bin").mkdir()
    (folder / "bin/mpirun").symlink_to(ROOT / "tests/mpi/mpirun")
    return folder


@pytest.fixture
def folder(files, tmp_path_factory, monkeypatch):
    """A fresh copy, which is the working folder and the home folder."""
    copy = Path(shutil.copytree(files, tmp_path_factory.mktemp("page") / "home", symlinks=True))
    monkeypatch.chdir(copy)
    monkeypatch.setenv("MPIEXEC", shutil.which(os.environ.get("MPIEXEC", "mpirun")))
    monkeypatch.setenv("PATH", str(copy / "bin"), prepend=os.pathsep)
    # PoCL keeps its compiled kernels there, and other suites have made them already.
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", f"{Path.home()}/.cache"))
    monkeypatch.setenv("HOME", str(copy))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return copy
