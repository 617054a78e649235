"""When a cache's profile and trace are written, and when the cache is freed."""

import gc
import json
import os
import pickle
import shutil
import time

import pytest
from hf_models import LAYER
from support import TOKENS

import moekit


def calls_in(trace):
    return sum('"ids"' in line for line in trace.read_text().splitlines())


def open_files():
    return {os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"


@pytest.mark.parametrize("option", ["trace", "profile"])
def test_no_file_of_the_checkpoint_is_overwritten(path, tmp_path, option):
    folder = shutil.copytree(path, tmp_path / "model")
    for file in folder.iterdir():
        with pytest.raises(ValueError, match=file.name):
            moekit.open(folder, **{option: file}).layer(LAYER)


def test_closing_writes_the_files_and_frees_the_cache(path, x, trace):
    gc.collect()
    before = open_files()
    with moekit.open(path, memory="1M", trace=trace) as model, model.layer(LAYER) as layer:
        layer(x)
        counters = model.cache.counters
    assert calls_in(trace) == 1
    assert not any(str(trace.parent) in name for name in open_files() - before)
    assert model.cache.counters.misses == counters.misses > 0
    model.cache.save()
    with pytest.raises(ValueError, match="Cache is closed"):
        moekit.open(path, cache=model.cache).layer(LAYER)


def test_a_closed_layer_lets_go_of_its_model(path, x, trace):
    with moekit.open(path, trace=trace).layer(LAYER) as layer:
        layer(x)
    assert calls_in(trace) == 1


def test_a_layer_records_on_after_its_model_and_cache_are_closed(path, x, trace):
    cache = moekit.Cache(trace=trace)
    with moekit.open(path, cache=cache) as model:
        layer = model.layer(LAYER)
    layer(x)
    cache.close()
    assert calls_in(trace) == 1
    layer(x)
    layer.close()
    assert calls_in(trace) == 2


def test_readers_run_only_while_there_are_layers(path):
    def threads():
        return set(os.listdir("/proc/self/task"))

    model, before = moekit.open(path, cache=moekit.Cache(readers=3), threads=1), threads()
    for _ in range(2):
        with model.layer(LAYER):
            readers = threads() - before
        assert len(readers) == 3
        for _ in range(1000):  # a thread that has been joined may be listed a moment longer
            time.sleep(0.01 if readers & threads() else 0)
        assert not readers & threads()


@pytest.mark.parametrize(
    ("exception", "kept"), [(KeyboardInterrupt, True), (SystemExit, True), (KeyError, False)]
)
def test_an_interruption_keeps_the_calls_that_finished(path, x, trace, exception, kept):
    def record():
        with moekit.Cache(trace=trace) as cache:
            moekit.open(path, cache=cache).layer(LAYER)(x)
            raise exception

    with pytest.raises(exception):
        record()
    gc.collect()
    assert calls_in(trace) == 1 if kept else not trace.exists()


def test_a_pickled_copy_adds_to_the_profile_and_leaves_the_trace(path, x, trace, tmp_path):
    with moekit.open(path, trace=trace, profile=tmp_path / "profile") as model:
        layer = model.layer(LAYER)
        layer(x)
        layer(x)
    pickle.loads(pickle.dumps(layer))(x)
    pickle.loads(pickle.dumps(model)).layer(LAYER)(x)
    assert calls_in(trace) == 2
    assert json.loads((tmp_path / "profile").read_text().splitlines()[1])["tokens"] == 4 * TOKENS


def test_a_cache_that_has_saved_does_not_replace_a_later_trace(path, x, trace):
    models = [moekit.open(path, trace=trace) for _ in range(2)]
    for calls, model in enumerate(models, 1):
        for _ in range(calls):
            model.layer(LAYER)(x)
        model.cache.save()
    del models[0]
    assert calls_in(trace) == 2
    assert len(trace.read_text().splitlines()) == 4  # with the heading, and the layer once
    with pytest.raises(ValueError, match="already gets the trace"):
        model.layer(LAYER, memory="1M")


def test_a_trace_is_spooled_beside_its_file_or_else_in_tmpdir(trace, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    for name, folder in (trace, tmp_path), ("/dev/null", scratch):
        cache = moekit.Cache(trace=name)
        ours = [each for each in open_files() if each.startswith(f"{tmp_path}/")]
        assert list(map(os.path.dirname, ours)) == [str(folder)]
        cache.close()
    assert list(tmp_path.rglob("*")) == [scratch]
