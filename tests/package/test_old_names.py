"""Programs and pickles that use the names of release 0.1 keep working."""

import dataclasses
import pickle

import pytest
import torch

import moekit
import moekit.transformers
from moekit.torch import MoE


def test_a_routing_takes_either_name():
    old = moekit.Routing(8, slots=2, groups=2, groups_used=1, group_rank="best")
    new = moekit.Routing(8, top_k=2, groups=2, groups_used=1, group_score="best")
    for rule in old, new, pickle.loads(pickle.dumps(new)):
        assert (rule.top_k, rule.slots, rule.group_score, rule.group_rank) == (2, 2, "best", "best")
        assert "top_k=2" in repr(rule)
        assert dataclasses.replace(rule, slots=3).top_k == 3
        assert dataclasses.replace(rule, top_k=3).slots == 3
        assert dataclasses.replace(rule, scale=2).top_k == 2
        for name in "slots", "top_k":
            assert moekit.Routing(**dataclasses.asdict(rule) | {name: 1}).top_k == 1
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(rule, name, 1)
    with pytest.raises(TypeError, match="top_k"):
        moekit.Routing(8, 2, slots=2)


def test_descriptions_keep_their_keys_and_their_order(layer):
    info = layer.info
    first = {"hidden": 64, "width": 96, "shared_width": info.shared_intermediate_size}
    assert list(dataclasses.asdict(info).items())[:3] == list(first.items())
    assert vars(info) == dataclasses.asdict(info)
    assert moekit.LayerInfo(*dataclasses.astuple(info)) == moekit.LayerInfo(**vars(info)) == info
    assert (info.intermediate_size, info.slots, info.group_rank) == (96, 3, info.group_score)
    device = moekit.DeviceInfo(*range(len(dataclasses.fields(moekit.DeviceInfo))))
    assert (device.few_tokens, device.tiled_tokens) == (device.gemv_tokens, device.gemm_tokens)


def test_an_mlp_takes_either_name_but_not_both():
    assert moekit.Mlp(4, 2, slots=3).info.top_k == moekit.Mlp(4, 2, top_k=3).info.slots == 3
    with pytest.raises(TypeError, match="give only one"):
        moekit.Mlp(4, 2, slots=3, top_k=1)


def test_a_module_takes_either_name():
    module = MoE(8, width=16, routing=moekit.Routing(4, 2), shared_width=24)
    twin = pickle.loads(pickle.dumps(module))
    assert (twin.intermediate_size, twin.shared_intermediate_size) == (16, 24)
    assert (vars(twin)["width"], twin.shared_width) == (16, 24)
    x = torch.ones(8)
    assert torch.equal(twin(x), module(x))


def test_methods_and_classes_have_both_names():
    assert moekit.Layer.grouped_product is moekit.Layer.grouped_matmul
    assert moekit.Layer.departure is moekit.Layer.routing_stats
    assert moekit.transformers.departure is moekit.transformers.routing_stats
    assert moekit.Departure is pickle.loads(b"cmoekit._resident\nDeparture\n.")
    assert moekit.Departure is moekit.RoutingStats
