"""Every kind of array goes in and comes out, and no wrong one reaches C."""

import tracemalloc

import hf_models
import numpy as np
import pytest
import torch
from support import TOKENS, normal, run_python

import moekit


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": unaligned,
    "list": np.ndarray.tolist,
    "tensor": torch.from_numpy,
    "transposed tensor": lambda x: torch.from_numpy(x.T.copy()).T,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(layer, x, name):
    assert np.array_equal(layer(LAYOUTS[name](x)), layer(x))


def test_leading_dimensions(layer, x):
    assert np.array_equal(layer(x.reshape(2, 3, 2, 64)), layer(x).reshape(2, 3, 2, 64))
    assert np.array_equal(layer(x[5]), layer(x)[5])
    assert layer(x[:0]).shape == (0, 64)
    assert layer(torch.zeros(2, 0, 64)).shape == (2, 0, 64)
    assert layer.route(x.reshape(3, 4, 64))[0].shape == (3, 4, 3)
    assert layer.shared_weights(x[0]).shape == ()


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_numpy_dtypes(layer, x, dtype):
    y = layer(x.astype(dtype))
    assert y.dtype == dtype
    assert np.array_equal(y, layer(x.astype(dtype).astype(np.float32)).astype(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_torch_dtypes(layer, x, dtype):
    tensor = torch.from_numpy(x).to(dtype)
    wanted = torch.from_numpy(layer(tensor.float().numpy())).to(dtype)
    torch.testing.assert_close(layer(tensor), wanted, rtol=0, atol=0)
    assert [part.dtype for part in layer.route(tensor)] == [torch.int32, torch.float32]


OUTS = {
    "dense": lambda: np.zeros((TOKENS, 64), np.float32),
    "strided": lambda: np.zeros((64, TOKENS), np.float32).T,
    "float64": lambda: np.zeros((TOKENS, 64)),
    "tensor": lambda: torch.zeros(TOKENS, 64),
    "strided tensor": lambda: torch.zeros(64, TOKENS).T,
}


@pytest.mark.parametrize("name", OUTS)
def test_out(layer, x, name):
    out = OUTS[name]()
    assert layer(x, out=out) is out
    assert np.array_equal(out, layer(x))


def test_out_may_be_the_input_or_overlap_it(layer):
    x = normal(2100, 64)  # more than one chunk, so that a careless write would be read back
    wanted = layer(x)
    assert np.array_equal(layer(copy := x.copy(), out=copy), wanted)
    both = np.concatenate([x, x[:1]])
    assert np.array_equal(layer(both[:-1], out=both[1:]), wanted)
    half = torch.from_numpy(x).bfloat16()
    assert torch.equal(layer(half), layer(half, out=half))


def test_dense_arrays_are_not_copied(layer):
    x = normal(1000, 64)
    tracemalloc.start()
    layer(x, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


@pytest.mark.parametrize(
    ("call", "exception", "phrase"),
    [
        (lambda layer, x: layer(x[:, :63]), ValueError, r"shape \[12, 64\], not \[12, 63\]"),
        (lambda layer, x: layer(np.float32(1)), ValueError, "shape"),
        (lambda layer, x: layer(x.astype(int)), TypeError, "floats"),
        (lambda layer, x: layer(x.astype(complex)), TypeError, "floats"),
        (lambda layer, x: layer(None), TypeError, "floats"),
        (lambda layer, x: layer(x, [1, 2]), ValueError, "token_ids"),
        (lambda layer, x: layer(x, x[:, 0]), TypeError, "integers"),
        (lambda layer, x: layer(x[0], 2**32), ValueError, "4294967296"),
        (lambda layer, x: layer(x, out=x[1:]), ValueError, "out must have the shape"),
        (lambda layer, x: layer(x, out=x.astype(int)), TypeError, "out must hold floats"),
        (lambda layer, x: layer(x, out=x.tolist()), TypeError, "list"),
        (lambda layer, x: layer(x, out=unaligned(x)), ValueError, "read-only"),
        (lambda layer, x: layer(torch.empty(64, device="meta")), moekit.UnsupportedError, "meta"),
    ],
)
def test_wrong_arrays(layer, x, call, exception, phrase):
    with pytest.raises(exception, match=phrase):
        call(layer, x)


class Foreign:
    """Another library's array, which offers nothing but DLPack."""

    dtype = "its own"

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack(layer, x):
    out, halves = np.empty_like(x), x.astype(np.float16)
    assert np.array_equal(layer(Foreign(halves)), layer(halves))
    assert layer.experts(Foreign(x), *map(Foreign, layer.route(x)), out=Foreign(out))
    assert np.array_equal(out, layer(x))
    stack, router = normal(2, 64, 64), normal(2, 64, seed=1)
    plain, foreign = (
        moekit.Layer(
            **dict.fromkeys(("gate", "up", "down"), wrap(stack)),
            router=wrap(router),
            routing=moekit.Routing(2, 1),
        )
        for wrap in (np.asarray, Foreign)
    )
    assert np.array_equal(foreign(x), plain(x))


def test_autocast(path, layer, x):
    x, rule = torch.from_numpy(x).requires_grad_(), moekit.Routing(4, 2)
    cast = moekit.open(path, autocast=True).layer(hf_models.LAYER)
    others = moekit.Linear(x, autocast=True), moekit.torch.MoE(64, 8, rule, autocast=True)
    for call in (cast, lambda x: cast.experts(x, *cast.route(x)), *others):
        wanted = call(x)
        with torch.autocast("cpu"):
            got = call(x)
            assert layer(x).dtype == wanted.dtype == torch.float32
        assert torch.equal(got, wanted.bfloat16())
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, wanted)))


def test_tensors_that_need_a_gradient(layer, x):
    tensor = torch.from_numpy(x).requires_grad_()
    y = layer(tensor)
    assert np.array_equal(y.detach(), layer(x))
    y += tensor
    y.sum().backward()
    factors = layer.shared_weights(tensor)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        factors.sum().backward()
    with pytest.raises(ValueError, match="gradient"):
        layer(tensor, out=torch.empty(TOKENS, 64))
    with torch.no_grad():
        assert not layer(tensor).requires_grad
    with torch.inference_mode():
        assert np.array_equal(layer(tensor, out=torch.empty(TOKENS, 64)), layer(x))


def test_autograd_notices_a_write_to_out(layer, x):
    saved = torch.from_numpy(x)
    product = (torch.ones(64, requires_grad=True) * saved).sum()
    layer(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("order", ["moekit, torch", "torch, moekit"])
def test_workers_are_torchs(path, order):
    code = f"""
        import os, sys, {order}
        def new_threads(layer):
            before = len(os.listdir("/proc/self/task"))
            layer(x)
            return len(os.listdir("/proc/self/task")) - before
        model, x = moekit.open(sys.argv[1]), torch.ones(64, 64)
        torch.set_num_threads(3)
        torch.ones(1 << 20).exp()
        print(new_threads(model.layer(1)), new_threads(model.layer(1, threads=5)))
        torch.set_num_threads(8)
        print(new_threads(model.layer(1)))
    """
    assert run_python(code, path, OMP_NUM_THREADS=1).split() == ["0", "2", "3"]


def test_numpy_needs_no_torch(path):
    code = """
        import sys, numpy, moekit
        moekit.open(sys.argv[1]).layer(1)(numpy.ones(64))
        print({"torch", "transformers", "huggingface_hub"} & set(sys.modules))
    """
    assert run_python(code, path) == "set()\n"
