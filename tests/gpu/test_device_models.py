"""Models with dense layers on a simulated torch device, and a cache of experts on moekit's."""

import copy
import os
import pickle

import pytest
import torch
from simulated_device import SIMULATED
from test_families import QUANTIZED, quantized_pair
from test_finetuning import adapted, assert_same_gradients, gradients_of
from tiny_models import PROMPT, logits_of, plain, save
from transformers.integrations import hub_kernels

import moekit
from moekit.torch import FrozenMoE
from moekit.transformers import _placement, from_pretrained

DEVICE = os.environ.get("MOEKIT_DEVICE", "opencl")
GREEDY = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
THERE = PROMPT.to(SIMULATED)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("granitemoe"), "granitemoe")


@pytest.fixture(scope="module")
def wanted(folder):
    return plain(folder)


@pytest.fixture
def drivable(monkeypatch):
    """Lets the simulated device and moekit's stand for one card, as on CUDA."""
    monkeypatch.setattr(_placement, "drivable", {SIMULATED: DEVICE}.get)


def assert_runs_there(model, wanted):
    assert {each.device for each in (*model.parameters(), *model.buffers())} == {SIMULATED}
    with torch.no_grad():
        logits = model(THERE).logits
    assert logits.device == SIMULATED
    torch.testing.assert_close(logits.cpu(), logits_of(wanted), rtol=0, atol=2e-4)


def test_the_simulated_device_is_strict():
    with pytest.raises(RuntimeError, match="two devices"):
        THERE + PROMPT
    with pytest.raises((RuntimeError, TypeError), match="numpy"):
        THERE.numpy()


def test_tensors_go_to_the_host_and_back(folder):
    layer, x = moekit.open(folder).layer(0), torch.randn(3, 64, requires_grad=True)
    there, linear = x.detach().to(SIMULATED).requires_grad_(), moekit.Linear(torch.randn(5, 64))
    calls = layer, linear, lambda x: layer.route(x)[1]
    modules = FrozenMoE(layer), FrozenMoE(layer).to(SIMULATED)
    for call, moved in (*zip(calls, calls, strict=True), modules):
        expected, got = call(x), moved(there)
        gradients = [
            torch.autograd.grad(y.sin().sum(), of)[0] for y, of in ((got, there), (expected, x))
        ]
        assert got.device == gradients[0].device == SIMULATED
        torch.testing.assert_close((got.cpu(), gradients[0].cpu()), (expected, gradients[1]))


@pytest.mark.parametrize(
    "keywords",
    [
        {"device_map": "auto"},
        {"device_map": "simulated"},
        {"device_map": "sequential", "max_memory": {0: "1GB"}},
    ],
    ids=str,
)
def test_the_experts_stay_on_the_cpu_beside_a_device_that_moekit_cannot_drive(
    folder, wanted, keywords
):
    model = from_pretrained(folder, **keywords)
    assert_runs_there(model, wanted)
    assert model.moekit.device_cache is None
    assert model.num_parameters() == wanted.num_parameters()


def test_transformers_chooses_its_kernels_for_the_device(folder, monkeypatch):
    devices = []
    monkeypatch.setattr(hub_kernels, "get_device_type", lambda each: devices.append(each) or "cpu")
    from_pretrained(folder, device_map="auto")
    assert devices[-1] == SIMULATED


def test_a_model_on_two_devices(tmp_path, drivable):
    wanted = plain(save(tmp_path, "mixtral"))
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), 0)
    places |= dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), "cpu")
    model = from_pretrained(tmp_path, device_map=places, precision="f32")
    torch.testing.assert_close(logits_of(model).cpu(), logits_of(wanted), rtol=0, atol=2e-4)
    assert model.moekit.device_cache.counters.hits


@pytest.mark.parametrize("name", ["fp8-block", "fp8-ngrams"])
def test_quantised_dense_layers_move(tmp_path, name):
    wanted = quantized_pair(tmp_path, *QUANTIZED[name])
    assert_runs_there(from_pretrained(tmp_path, precision="f32").to(SIMULATED), wanted)


def test_a_quarter_of_the_experts_on_the_device(folder, wanted, drivable):
    model = from_pretrained(folder, device_map="auto", precision="f32")
    cache, before = model.moekit.device_cache, moekit.device_info(DEVICE)
    cache.resize(cache.counters.expert_bytes // 4)
    assert torch.equal(model.generate(THERE, **GREEDY).cpu(), wanted.generate(PROMPT, **GREEDY))
    counters, after = cache.counters, moekit.device_info(DEVICE)
    assert 0 < counters.resident_bytes <= counters.budget == counters.expert_bytes // 4
    assert 0 < counters.hit_rate < 1
    assert after.cpu_requests > before.cpu_requests


def test_the_experts_follow_the_model(folder, wanted, drivable):
    model = from_pretrained(folder, precision="f32", device_cache="256K")
    twin = copy.deepcopy(model)
    assert_runs_there(model.to(SIMULATED), wanted)
    assert model.moekit.device_cache.counters.budget == 256 << 10
    assert model.float().moekit.device_cache.counters.misses
    assert model.num_parameters() == wanted.num_parameters()
    assert twin.moekit.device_cache is None
    torch.testing.assert_close(logits_of(model.cpu()), logits_of(twin), rtol=0, atol=2e-4)
    assert model.moekit.device_cache is None
    assert pickle.loads(pickle.dumps(twin)).to(SIMULATED).moekit.device_cache


def test_a_choice_of_device_is_kept(folder, wanted, drivable):
    model = from_pretrained(folder, device="cpu", device_map="auto")
    assert model.moekit.device_cache is None
    cache = moekit.DeviceCache(DEVICE, "256K", fixed=True)
    model = from_pretrained(folder, device_cache=cache, precision="f32")
    assert torch.equal(logits_of(model), logits_of(model))
    assert_runs_there(model.to(SIMULATED), wanted)
    assert model.moekit.device_cache is cache
    assert cache.counters.hits


def test_a_device_that_does_not_open_leaves_the_experts_on_the_cpu(folder, wanted, monkeypatch):
    monkeypatch.setattr(_placement, "drivable", {SIMULATED: "opencl:99"}.get)
    with pytest.warns(UserWarning, match="experts stay on the CPU.*99"):
        model = from_pretrained(folder, device_map="auto")
    assert_runs_there(model, wanted)


def test_lora(folder, drivable):
    model = adapted(from_pretrained(folder, precision="f32", device_cache="256K")).to(SIMULATED)
    model.train()(input_ids=THERE, labels=THERE, use_cache=False).loss.backward()
    got = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    assert {each.device for each in got.values()} == {SIMULATED}
    assert model.moekit.device_cache is not None
    wanted = gradients_of(adapted(from_pretrained(folder, precision="f32")))
    assert_same_gradients({name: each.cpu() for name, each in got.items()}, wanted)


def test_a_bare_cuda_is_torchs_current_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert moekit._device.parse("cuda") == moekit._device.parse(torch.device("cuda")) == ("cuda", 3)
    assert moekit._device.parse("cuda:1") == ("cuda", 1)


@pytest.mark.parametrize(
    ("call", "exception", "phrase"),
    [
        (lambda f: moekit.DeviceCache("cpu"), ValueError, "no device"),
        (lambda f: moekit.DeviceCache(DEVICE, fixed=True), ValueError, "needs a size"),
        (lambda f: moekit.open(f, device_cache="1M"), ValueError, "needs a device"),
        (lambda f: moekit.open(f, device=DEVICE, device_cache="lots"), ValueError, "lots"),
        (lambda f: from_pretrained(f, device_map="all"), ValueError, "device_map must be"),
        (lambda f: from_pretrained(f, device_map={"": "disk"}), moekit.UnsupportedError, "disk"),
        (lambda f: from_pretrained(f, device_map="auto", max_memory={0: 9}), MemoryError, "fit"),
    ],
)
def test_refusals(folder, call, exception, phrase):
    with pytest.raises(exception, match=phrase):
        call(folder)
