import gc
import os

import hf_models
import pytest
from support import TOKENS, normal

import moekit

os.environ.setdefault("OMP_DYNAMIC", "false")  # the threads that a test asks for all run


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch and transformers makes a million objects that live for good. Every full
    garbage collection would walk them all."""
    gc.disable()
    result = yield
    gc.freeze()
    gc.enable()
    return result


def pytest_unconfigure():
    gc.unfreeze()  # or torch's extensions would report their objects as leaks


@pytest.fixture(scope="session")
def written():
    """Groups, a correction bias and a shared expert."""
    return hf_models.Model(hf_models.FAMILIES["deepseek_v3"])


@pytest.fixture(scope="session")
def path(written, tmp_path_factory):
    return written.save(tmp_path_factory.mktemp("deepseek_v3"))


@pytest.fixture
def layer(path):
    return moekit.open(path).layer(hf_models.LAYER)


@pytest.fixture
def x():
    return normal(TOKENS, 64)
