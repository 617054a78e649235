"""The Python package's `device`. Without CUDA, the code for CUDA tensors gets CPU tensors."""

import os

import numpy as np
import pytest
import torch
import transformers

import moekit
from moekit import _layer, _residual

DEVICE = os.environ.get("MOEKIT_DEVICE", "opencl")
ON_CUDA = DEVICE.startswith("cuda")
HIDDEN, WIDTH, EXPERTS, SLOTS, STREAMS = 48, 40, 6, 2, 2


def make_layer(**options):
    random = np.random.default_rng(0)
    gate, up, down = random.normal(size=(3, EXPERTS, WIDTH, HIDDEN)) / 7
    matrices = {"gate": gate, "up": up, "down": down.transpose(0, 2, 1)}
    return moekit.Layer(
        **matrices,
        **{f"shared_{name}": stack[0] for name, stack in matrices.items()},
        router=random.normal(size=(EXPERTS, HIDDEN)),
        routing=moekit.Routing(EXPERTS, SLOTS, scale=2),
        **{"precision": "f32"} | options,
    )


def make_residual(**options):
    random, width = np.random.default_rng(1), STREAMS * HIDDEN
    shapes = {"norm": width, "down": (8, width), "up": (width, 8), "inject": (STREAMS, width)}
    matrices = {name: random.normal(size=shape) / 3 for name, shape in shapes.items()}
    return moekit.Residual.gated(STREAMS, **matrices, epsilon=1e-6, **options)


def random_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


def assert_close(got, wanted, tolerance=2e-5):
    got, wanted = torch.as_tensor(got).detach().cpu().float(), torch.as_tensor(wanted).float()
    assert got.shape == wanted.shape
    assert ((got - wanted).norm(dim=-1) <= tolerance * wanted.norm(dim=-1)).all()


@pytest.fixture
def there(monkeypatch):
    """Turns a tensor into one that takes the way of CUDA tensors."""
    if ON_CUDA:
        return lambda tensor: tensor.to(DEVICE)

    class Marked(torch.Tensor):
        pass

    for module in _layer, _residual:
        monkeypatch.setattr(module, "is_on_cuda", lambda value: isinstance(value, Marked))
    return lambda tensor: tensor.as_subclass(Marked)


def test_arrays_go_to_the_device_and_back():
    x, before = random_tensor(2, 7, HIDDEN).numpy(), moekit.device_info(DEVICE)
    assert_close(make_layer(device=DEVICE)(x), make_layer(precision="reference")(x))
    assert moekit.device_info(DEVICE).gemm_tokens == before.gemm_tokens + 14


def test_a_budget_splits_the_experts():
    layer, x = make_layer(device=DEVICE, device_memory="80K"), random_tensor(9, HIDDEN)
    assert list(layer.resident()) == [0, 1]
    layer.place([0, 0, 0, 5, 0, 9])
    assert list(layer.resident()) == [3, 5]
    before = moekit.device_info(DEVICE).cpu_requests
    assert_close(layer(x), make_layer(precision="reference")(x))
    left = np.isin(layer.route(x)[0], [3, 5], invert=True).sum()
    assert moekit.device_info(DEVICE).cpu_requests == before + left


def test_a_device_cache_serves_many_layers_and_trains_on_the_cpu():
    cache, x = moekit.DeviceCache(DEVICE, "160K"), random_tensor(3, HIDDEN).requires_grad_()
    layers, reference = [make_layer(device_cache=cache) for _ in range(2)], make_layer()
    for layer in layers * 2:
        assert_close(layer(x.detach()), reference(x).detach())
    counters = cache.counters
    assert counters.hits + counters.misses == 4 * len(reference.route(x)[0].unique())
    assert counters.resident_bytes <= counters.budget == 160 << 10
    got, wanted = (torch.autograd.grad(each(x).sum(), x)[0] for each in (layers[0], reference))
    assert torch.equal(got, wanted)
    assert cache.counters.misses == counters.misses
    cache.resize("80K")
    assert (cache.counters.resident_bytes, cache.counters.budget) == (0, 80 << 10)


@pytest.mark.parametrize("rule", [{}, {"resident_bonus": 9, "protect": 0, "resident": [4]}])
def test_tensors_on_the_device(there, rule):
    layer, reference = make_layer(device=DEVICE, **rule), make_layer(precision="reference", **rule)
    x = random_tensor(3, HIDDEN, 2).transpose(1, 2)
    wanted = reference(x)
    assert_close(layer(there(x)), wanted)
    assert layer.routing_stats.replaced == reference.routing_stats.replaced
    ids, weights = layer.route(there(x))
    assert torch.equal(ids.cpu(), reference.route(x)[0])
    routed = layer.experts(there(x), ids.long(), weights, part="routed")
    assert_close(routed + layer.experts(there(x), part="shared"), wanted)
    out = there(torch.empty(x.shape))
    assert layer(there(x), out=out) is out
    assert_close(out, wanted)
    for dtype in torch.bfloat16, torch.float16, torch.float64:
        narrow = x.to(dtype)
        assert layer(there(narrow)).dtype == dtype
        assert_close(layer(there(narrow)), reference(narrow.float()), 4e-3)
        assert_close(layer(there(narrow), out=out), reference(narrow.float()))
    assert layer(there(x[:0])).shape == (0, 2, HIDDEN)


def test_streams_on_the_device(there):
    streams = random_tensor(5, STREAMS * HIDDEN)
    wanted = make_residual(precision="reference")(streams, make_layer(precision="reference"))
    given = there(streams.clone())
    assert_close(make_residual(device=DEVICE)(given, make_layer(device=DEVICE)), wanted)
    assert torch.equal(given.cpu(), streams)


def test_a_transformers_model_keeps_its_experts_on_the_device(tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8, "vocab_size": 50}
    config = transformers.Qwen3MoeConfig(
        **sizes, num_hidden_layers=2, num_experts_per_tok=2, initializer_range=0.2
    )
    torch.manual_seed(0)
    plain, prompt = transformers.Qwen3MoeForCausalLM(config).eval(), torch.tensor([[1, 7, 3]])
    plain.save_pretrained(tmp_path)
    model = moekit.transformers.from_pretrained(tmp_path, device=DEVICE, precision="f32")
    before = moekit.device_info(DEVICE).gemv_tokens
    assert_close(model(prompt).logits, plain(prompt).logits.detach())
    assert moekit.device_info(DEVICE).gemv_tokens == before + 2 * 3


def test_refusals(there):
    layer, x = make_layer(device=DEVICE), there(random_tensor(2, HIDDEN))
    with pytest.raises(ValueError, match="shape"):
        layer(x[:, 1:])
    with pytest.raises(TypeError, match="integers"):
        layer.experts(x, x[:, :2], x[:, :2])
    with pytest.raises(NotImplementedError, match="backward"):
        layer(x.requires_grad_()).sum().backward()
    with pytest.raises(moekit.DeviceError, match="device 99"):
        make_layer(device=DEVICE.split(":")[0] + ":99")
    with pytest.raises(moekit.UnsupportedError, match="fast or f32"):
        make_layer(device=DEVICE, precision="bf16")


@pytest.mark.skipif(not ON_CUDA, reason="graphs are CUDA's")
@pytest.mark.parametrize("tokens", [1, 40, 300])
@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 2e-5), ("fast", 0.02)])
def test_a_graph_replays_a_call(tokens, precision, tolerance):
    layer, inputs = make_layer(device=DEVICE, precision=precision), random_tensor(2, tokens, HIDDEN)
    x, stream, graph = inputs[0].to(DEVICE), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        layer(x)
    with torch.cuda.graph(graph, stream=stream):
        y = layer(x)
    x.copy_(inputs[1])
    graph.replay()
    assert_close(y, make_layer(precision="reference")(inputs[1]), tolerance)
    assert torch.equal(y, layer(x))
