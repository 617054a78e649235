"""Programs for rank 0, which test_cluster.py starts: python cluster_leaders.py NAME ARGUMENT..."""

import itertools
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hf_models import LAYER
from numpy.testing import assert_array_equal
from support import normal

import moekit


def check_stages(layer, whole):
    for tokens in (0, 1, 40, 700):
        x = normal(tokens, 64)
        assert_array_equal(layer(x), whole(x))
    ids = np.random.default_rng(0).integers(-1, whole.info.experts, (40, 5))  # repeats and gaps
    x, weights = normal(40, 64), normal(40, 5)
    for part in ("all", "routed", "shared"):
        got, wanted = (each.experts(x, ids, weights, part=part) for each in (layer, whole))
        assert_array_equal(got, wanted)
    offsets = np.linspace(0, 40, whole.info.experts + 1).astype(np.int64)
    for name, rows in {"up": x, "down": normal(40, whole.info.intermediate_size)}.items():
        got, wanted = (each.grouped_matmul(rows, offsets, name) for each in (layer, whole))
        assert_array_equal(got, wanted)


def layers(path, copy):
    """Rank 2 serves `copy`. Their memory is 1G and 2G."""
    cluster = moekit.Cluster()
    model = moekit.open(path, cluster=cluster, memory="1G")
    layer, whole = model.layer(LAYER), moekit.open(path).layer(LAYER)
    assert cluster.info.shares == (0.25, 0.25, 0.5)
    assert not len(layer.resident())

    # A server's failure fails one call.
    weights, x = Path(copy, "model.safetensors"), normal(50, 64)
    stored = weights.read_bytes()
    os.truncate(weights, 100)
    with pytest.raises((OSError, ValueError), match=r"rank 2: .*model\.safetensors"):
        layer(x)
    weights.write_bytes(stored)
    layer.load()
    assert len(layer.resident()) == whole.info.experts
    for precision in ("fast", "bf16"):
        plain = moekit.open(path, precision=precision).layer(LAYER)
        check_stages(model.layer(LAYER, precision=precision), plain)

    before = cluster.info.round_trips
    layer.experts(x[:1], [range(whole.info.experts)], normal(1, whole.info.experts))
    assert cluster.info.round_trips == before + 1
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(layer, x)), whole(x))

    with pytest.raises(moekit.UnsupportedError, match="no backward pass"):
        layer(x, tape=moekit.Tape())
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)
    if not (child := os.fork()):
        try:
            layer(x)
        except moekit.UnsupportedError as error:
            os._exit("forked child" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    cluster.close()
    with pytest.raises(ValueError, match="the cluster is closed"):
        layer(x)


def transformers(path):
    """Every rank runs this, and the world's last rank takes no part."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    comm = world.Split(world.rank == world.size - 1)
    if comm.rank > 0:
        moekit.serve(path, comm)
    if world.rank > 0:
        return
    import torch
    from tiny_models import logits_of

    cluster = moekit.Cluster(comm)
    model = moekit.transformers.from_pretrained(path, cluster=cluster)
    assert torch.equal(logits_of(model), logits_of(moekit.transformers.from_pretrained(path)))
    assert cluster.info.round_trips > 0
    with pytest.raises(NotImplementedError, match="no backward pass"):
        model(torch.tensor([[1, 2]])).logits.sum().backward()


def run_until_lost(path, when_running=lambda: None):
    """No call may give a wrong result, whenever a rank goes."""
    x = normal(300, 64)
    wanted = moekit.open(path).layer(LAYER)(x)
    layer = moekit.open(path, cluster=moekit.Cluster(timeout=1)).layer(LAYER)
    when_running()
    try:
        for tokens in itertools.cycle([1, 1, 300]):
            assert_array_equal(layer(x[:tokens]), wanted[:tokens])
    except OSError as error:
        print(error, flush=True)
    with pytest.raises(OSError, match="is lost"):
        layer(x[:1])


def stop_a_server(path, pid_file):
    def idle_and_stop():
        time.sleep(2.5)  # an idle rank is not a lost one
        threading.Timer(0.05, os.kill, (int(Path(pid_file).read_text()), signal.SIGSTOP)).start()

    run_until_lost(path, idle_and_stop)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
