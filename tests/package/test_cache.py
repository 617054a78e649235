"""Memory budgets and resident routing."""

import gc
import json
import pickle

import numpy as np
import pytest
import residual_models
import torch
from hf_models import LAYER
from support import TOKENS, normal, run_python
from tiny_models import FAMILIES, logits_of, save

import moekit
from moekit._library import library
from moekit.transformers import from_pretrained, routing_stats


@pytest.fixture
def slot(path):
    """The bytes of one expert in a cache."""
    layer = moekit.open(path, memory="unlimited").layer(LAYER)
    layer.pin([0])
    return layer.counters.pinned_bytes


def test_a_models_layers_share_its_budget(path, layer, x, slot):
    model = moekit.open(path, memory=3 * slot)
    first, second = model.layer(LAYER), pickle.loads(pickle.dumps(model.layer(LAYER)))
    for streamed in (first, second, model.layer(LAYER)):
        assert np.array_equal(streamed(x), layer(x))
    counters = model.cache.counters
    assert counters == first.counters != second.counters
    assert counters.resident_bytes <= counters.budget == 3 * slot
    assert counters.evictions > 0 < counters.bytes_read
    assert layer.counters is None


def test_counters_without_a_budget(path, x):
    plain, cached = moekit.open(path), moekit.open(path, memory="unlimited")
    layers = [model.layer(LAYER) for model in (plain, plain, cached, cached)]
    for layer in layers:
        for tokens in (1, 2):
            layer(x[:tokens])
    got, wanted = plain.counters, cached.counters
    assert (got.hits, got.misses, got.budget) == (wanted.hits, wanted.misses, wanted.budget)
    assert 0 < got.resident_bytes < got.expert_bytes <= wanted.expert_bytes
    assert got.bytes_read > 0
    assert wanted == layers[2].count() == cached.cache.counters
    layers[0].close()
    assert plain.counters == layers[1].count() != got


def test_layers_that_ask_for_the_same_budget_share_it(path, x):
    model = moekit.open(path)
    first, second = model.layer(LAYER, memory="1M"), model.layer(LAYER, memory="1M")
    first(x)
    assert second.counters.misses > 0
    assert model.cache is None


def test_own_weights_outlive_their_names():
    def layer(**options):
        stacks = {name: normal(4, 32, 32, seed=i) for i, name in enumerate(("gate", "up", "down"))}
        return moekit.Layer(**stacks, **options)

    streamed, arguments = layer(memory="32K"), (normal(4, 32), [[0], [1], [2], [3]], normal(4, 1))
    gc.collect()
    assert np.array_equal(streamed.experts(*arguments), layer().experts(*arguments))
    assert streamed.counters.evictions > 0


def test_pins_and_prefetching(path, x, slot):
    layer = moekit.open(path, cache=moekit.Cache(6 * slot)).layer(LAYER)
    layer.prefetch_for(x[:1])
    layer.experts(x[:1], *layer.route(x[:1]), part="routed")
    assert (layer.counters.misses, layer.counters.hit_rate) == (0, 1)
    layer.pin([1, 6])
    layer(x)
    assert {1, 6} <= set(layer.resident())
    with pytest.raises(ValueError, match="room to read"):
        layer.pin(range(8))
    layer.unpin(np.array([1, 6]))
    assert layer.counters.pinned_bytes == 0
    with pytest.raises(ValueError, match="expert id"):
        layer.prefetch([layer.info.experts])


def test_files_are_written_at_the_end_but_not_after_a_failure(path, x, tmp_path):
    def use(cache, rows):
        with cache:
            moekit.open(path, cache=cache).layer(LAYER)(rows)

    trace = tmp_path / "trace"
    with pytest.raises(ValueError, match="shape"):
        use(moekit.Cache(trace=trace), x[:, :3])
    gc.collect()
    assert not trace.exists()
    use(kept := moekit.Cache(trace=trace), x)
    assert json.loads(trace.read_text().splitlines()[-1])["tokens"] == TOKENS
    del kept

    code = """
        import sys, moekit, numpy
        layer = moekit.open(sys.argv[1], profile=sys.argv[2]).layer(1)
        layer(numpy.ones(64))
        print(layer.counters.misses)
    """
    misses = [int(run_python(code, path, tmp_path / "usage")) for _ in range(2)]
    assert misses[0] > 0 == misses[1]


@pytest.mark.parametrize(
    ("options", "kind", "phrase"),
    [
        ({"memory": "lots"}, ValueError, "no size of memory"),
        ({"memory": 0}, ValueError, "no size of memory"),
        ({"memory": 0.5}, TypeError, "integer"),
        ({"memory": 100}, ValueError, "too small"),
        ({"cache": "8G"}, TypeError, "moekit.Cache"),
        ({"cache": moekit.Cache(readers=1), "memory": "1G"}, TypeError, "cache's own"),
        ({"trace": "/no/such/folder/trace"}, OSError, "cannot write"),
        ({"skip_below": 2}, ValueError, "skip_below"),
        ({"protect": -1}, ValueError, "protect"),
        ({"resident": [99]}, ValueError, "ids below"),
    ],
)
def test_refusals(path, options, kind, phrase):
    with pytest.raises(kind, match=phrase):
        moekit.open(path, **options).layer(LAYER)


def test_a_rule_reaches_every_way_to_call_a_layer(tmp_path):
    written = residual_models.make_model("deepseek_v4")
    residual_models.add_tensors(written, residual_models.sinkhorn_shapes(""))
    model = moekit.open(written.save(tmp_path))
    layer = model.layer(LAYER, resident=[2, 5], resident_bonus=40, protect=0)
    x, streams = normal(TOKENS, 64), normal(TOKENS, model.residual(LAYER).info.streams * 64)
    ids, weights = layer.route(x)
    assert set(ids.ravel()) == {2, 5}
    assert np.array_equal(layer(x), layer.experts(x, ids, weights))
    model.residual(LAYER)(streams, layer)
    assert layer.routing_stats.tokens == 3 * TOKENS
    assert 0 < (layer.routing_stats + layer.routing_stats).lost_weight <= 6 * TOKENS


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_streams_and_lets_moekit_route(tmp_path, family):
    wanted = logits_of(from_pretrained(save(tmp_path, family)))
    routed = from_pretrained(tmp_path, memory="unlimited", resident_bonus=1e-12, protect=0)
    total = routed.moekit.cache.counters.expert_bytes
    streamed = from_pretrained(tmp_path, memory=total // 3, prefetch=True)
    assert torch.equal(logits_of(streamed), wanted)
    assert streamed.moekit.cache.counters.evictions > 0
    # A bonus too small to change a pick shows that moekit's router stands in for the model's.
    assert torch.allclose(logits_of(routed), wanted, atol=1e-4)
    skipping = from_pretrained(tmp_path, resident=[], skip_below=1, protect=1)
    assert not torch.allclose(logits_of(skipping), wanted, atol=1e-4)
    assert routing_stats(skipping).skipped > 0 == routing_stats(routed).changed_tokens


def test_experts_stream_unasked_if_they_do_not_fit_beside_the_rest(tmp_path, monkeypatch):
    whole = from_pretrained(save(tmp_path, "qwen3_moe"))
    assert whole.moekit.cache is None
    free = sum(whole.moekit.describe(i).packed_bytes for i in whole.moekit.moe_layers)
    monkeypatch.setattr(library, "moekit_automatic_budget", lambda reserve: free - reserve)
    streamed = from_pretrained(tmp_path)
    assert torch.equal(logits_of(streamed), logits_of(whole))
    assert streamed.moekit.cache.counters.misses > 0


def test_a_rule_refuses_overrides_that_its_router_would_miss(tmp_path):
    save(tmp_path, "qwen3_moe")
    with pytest.raises(moekit.UnsupportedError, match="num_experts_per_tok"):
        from_pretrained(tmp_path, resident_bonus=1, num_experts_per_tok=1)


def test_a_trace_survives_a_fork_and_a_failed_open(path, tmp_path):
    code = """
        import os, sys, moekit, numpy
        layer = moekit.open(sys.argv[1], trace=sys.argv[2]).layer(1)
        layer(numpy.ones(64))
        if not os.fork():
            sys.exit()
        os.wait()
    """
    run_python(code, path, trace := tmp_path / "trace")
    with pytest.raises(ValueError, match="too small"):
        moekit.open(path, memory=1, trace=trace).layer(LAYER)
    gc.collect()
    assert len(trace.read_text().splitlines()) == 3


def test_own_layers_are_numbered_in_their_cache(tmp_path):
    with moekit.Cache(profile=tmp_path / "usage") as cache:
        for experts in (2, 3):
            stack = normal(experts, 32, 32)
            moekit.Layer(gate=stack, up=stack, down=stack, cache=cache)
    lines = (tmp_path / "usage").read_text().splitlines()[1:]
    assert [json.loads(line)["index"] for line in lines] == [0, 1]
