"""Made-up traces for `moekit report`."""

import json

import numpy as np

SIZE = 4096
HEADING = {"format": "moekit-trace", "version": 1}


def layer(index, experts, size=SIZE, shared=0):
    """As stored, an expert is half its size in memory."""
    sizes = {"bytes": size, "shared_bytes": shared}
    stored = {"file_bytes": size // 2, "shared_file_bytes": shared // 2}
    return {"index": index, "experts": experts, **sizes, **stored}


def call(layer, ids, tokens=1, shared=False):
    return {"layer": layer, "tokens": tokens, "shared": shared, "ids": ids}


def skewed_calls(layers, experts, top_k, sweeps, tokens=1, shared=False, seed=0):
    rng = np.random.default_rng(seed)
    liking = rng.normal(size=(layers, 1, experts))
    scores = liking + rng.gumbel(size=(sweeps, layers, tokens, experts))
    ids = np.argsort(-scores)[..., :top_k].reshape(sweeps * layers, -1).tolist()
    return [call(i % layers, picks, tokens, shared) for i, picks in enumerate(ids)]


def skewed(layers, experts, *rest, **options):
    declared = [layer(i, experts) for i in range(layers)]
    return declared + skewed_calls(layers, experts, *rest, **options)


def text_of(records):
    return "".join(f"{json.dumps(record)}\n" for record in [HEADING, *records])
