"""Forks, signals and limits, each in a Python of its own."""

import textwrap

import pytest
from support import run_python

PRELUDE = """
import os, signal, sys, threading, time, numpy as np

def make_layer(size=64, **options):
    import moekit
    stack = np.random.default_rng(0).standard_normal((8, size, size), np.float32) / size**0.5
    weights = {"router": stack[:, 0], "gate": stack, "up": stack, "down": stack}
    return moekit.Layer(routing=moekit.Routing(8, 4), **weights, **options)

def in_child(function):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not function())
    assert os.waitpid(child, 0)[1] == 0
    return True
"""


def run(code, *arguments):
    return run_python(PRELUDE + textwrap.dedent(code), *arguments)


@pytest.mark.parametrize("imported", ["import moekit", ""], ids=["before", "after"])
def test_a_child_computes_after_torch_has_started_its_threads(imported):
    run(f"""
        import torch
        {imported}
        torch.set_num_threads(2)
        torch.randn(1000, 1000).exp()
        x = np.ones((99, 64), np.float32)

        def compute():
            wanted, threads = make_layer(threads=1)(x), len(os.listdir("/proc/self/task"))
            same = np.array_equal(make_layer(threads=3)(x), wanted)
            return same and len(os.listdir("/proc/self/task")) == threads + 2

        in_child(lambda: compute() and in_child(compute))
    """)


def test_a_child_can_use_what_other_threads_were_using(path):
    run(
        """
        import moekit
        model, x, tape = moekit.open(sys.argv[1]), np.ones((9, 64), np.float32), moekit.Tape()
        layer, wanted, done = model.layer(1), model.layer(1)(x), threading.Event()
        layer(x, tape=tape)

        def load_forever():
            global layer
            while not done.is_set():
                layer = model.layer(1)
                layer.load()

        def backward_forever():
            while not done.is_set():
                tape.backward(x)

        def use_all():
            tape.backward(x)
            return all(np.array_equal(each(x), wanted) for each in (layer, model.layer(1)))

        for target in load_forever, load_forever, backward_forever:
            threading.Thread(target=target).start()
        try:
            for _ in range(30):
                in_child(use_all)
        finally:
            done.set()
        """,
        path,
    )


def test_a_signal_stops_a_long_call():
    """The handler raises only while C is waiting for it, and uses the layer itself first."""
    run("""
        import moekit
        layer, tape = make_layer(512, threads=1, precision="f32"), moekit.Tape()
        streamed = make_layer(512, threads=1, memory="4M")
        reference = make_layer(512, threads=1, precision="reference")
        linear = moekit.Linear(np.ones((512, 512), np.float32), threads=1)
        x, out = np.ones((2, 20000, 512), np.float32)
        ids, weights = layer.route(x)
        small, calls = layer(x[:9]), []

        def handler(number, frame):
            if frame.f_code.co_name == "_answers":  # within the C call
                signal.setitimer(signal.ITIMER_REAL, 0)
                calls.append(np.array_equal(layer(x[:9]), small))
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, handler)
        for call in (
            lambda: layer(x, out=out),
            lambda: layer.experts(x, ids, weights, out=out),
            lambda: layer(x, out=out, tape=tape),
            lambda: streamed(x, out=out),
            lambda: reference(x, out=out),
            lambda: linear(x, out=out),
        ):
            # The library checks every 0.1 s, and the handler waits for a check within the call.
            signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
            try:
                for _ in range(100):
                    call()
                sys.exit("not interrupted")
            except KeyboardInterrupt:
                pass
        assert calls == [True] * 6
        assert np.array_equal(layer(x[:9]), small)
        assert np.array_equal(streamed(x[:9]), make_layer(512)(x[:9]))
    """)


def test_a_cache_takes_little_address_space():
    growth = run("""
        import moekit
        size = lambda: int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
        before = size()
        layer = make_layer(memory="128K", threads=1)
        layer(np.random.default_rng(0).standard_normal((64, 64)))
        print(size() - before)
    """)
    assert int(growth) < 48 << 20  # one malloc arena would be 64 MiB, and 8 usual stacks as much


def test_a_long_streamed_call_fits_where_one_without_a_budget_does():
    run("""
        import moekit, resource
        x, y = np.ones((2, 65536, 256), np.float32)
        stack = np.ones((8, 256, 256), np.float32) / 256
        ids, weights = np.tile(np.int32([0, 1]), (len(x), 1)), x[:, :2].copy()
        size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_AS, (size + (100 << 20), resource.RLIM_INFINITY))
        for memory in None, "2M":
            layer = moekit.Layer(gate=stack, up=stack, down=stack, memory=memory, threads=1)
            layer.experts(x, ids, weights, out=y)
    """)


def test_running_out_of_memory_in_json_is_called_that(tmp_path):
    heading = '{"format": "moekit-profile", "version": 1}\n'
    large = '{"note": [' + "{}," * 60_000 + "{}]}"
    (tmp_path / "profile").write_text(heading + large)
    (tmp_path / "config.json").write_text(large)
    (tmp_path / "model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    run(
        """
        import moekit, pytest, resource
        size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_AS, (size + (16 << 20), resource.RLIM_INFINITY))
        with pytest.raises(MemoryError, match="profile: line 2: out of memory"):
            moekit.Cache(profile=sys.argv[1] + "/profile")
        with pytest.raises(MemoryError, match="config.json: out of memory"):
            moekit.open(sys.argv[1])
        """,
        tmp_path,
    )
