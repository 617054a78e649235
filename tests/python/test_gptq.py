"""GPTQ and AutoRound as their writers really store them."""

from functools import partial
from itertools import cycle

import pytest
from conftest import INT8_BY_32
from hf_layouts import GPTQ_CONFIG, awq, compressed, fp8, gptq, method
from hf_models import GRANITE, QWEN3, QWEN_SHARED, Model

AUTO_ROUND = partial(method, "auto-round", bits=4, group_size=32, data_type="int")


def check(moekit, folder, config, layout, recipe=QWEN3):
    model = Model(recipe.but(config, layout=layout))
    moekit.check(model.save(folder), model.layer, ("reference", "f32"))


def in_turn(*layouts):
    """A layout that changes from each matrix to the next."""
    turns = cycle(layouts)
    return lambda rng, shape: next(turns)(rng, shape)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("less", [0, 1, [0, 1]], ids=str)
def test_symmetric_however_it_is_stored(moekit, tmp_path, bits, label, less):
    layout = partial(gptq, bits=bits, zeros=[1 << (bits - 1)], stored_less=less)
    check(moekit, tmp_path, GPTQ_CONFIG(bits=bits, sym=True, checkpoint_format=label), layout)


def test_symmetric_3_bits_stored_as_0(moekit, tmp_path):
    check(moekit, tmp_path, GPTQ_CONFIG(bits=3), partial(gptq, bits=3, zeros=[4], stored_less=4))


def test_only_the_label_tells_if_not_symmetric(moekit, tmp_path):
    check(moekit, tmp_path, GPTQ_CONFIG(sym=False), partial(gptq, zeros=[9]))


@pytest.mark.parametrize("sym", [False, True])
def test_symmetric_in_some_modules(moekit, tmp_path, sym):
    layout = in_turn(partial(gptq, zeros=[8], stored_less=0), partial(gptq, zeros=[8, 9]))
    dynamic = {r".*\.\d*[02468]\..*" if not sym else r".*\.\d*[13579]\..*": {"sym": not sym}}
    check(moekit, tmp_path, GPTQ_CONFIG(sym=sym, dynamic=dynamic), layout)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_zero_point_of_0_borrows(moekit, tmp_path, bits):
    layout = partial(gptq, bits=bits, zeros=[0, 1, (1 << bits) - 1])
    check(moekit, tmp_path, GPTQ_CONFIG(bits=bits, sym=False), layout)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_rows_longer_than_a_run_of_words(moekit, tmp_path, bits):
    config, recipe = (
        GPTQ_CONFIG(bits=bits, format="gptq_v2"),
        QWEN3.but(hidden=800, intermediate_size=32),
    )
    check(moekit, tmp_path, config, partial(gptq, bits=bits, stored_less=0, scattered=True), recipe)


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_fused_gate_and_up(moekit, tmp_path, bits):
    layout = partial(gptq, bits=bits, stored_less=0)
    check(moekit, tmp_path, GPTQ_CONFIG(bits=bits, format="gptq_v2"), layout, GRANITE)


def test_widths_and_groups_differ_within_a_layer(moekit, tmp_path):
    """Groups of 64 leave a short one in a row of 96, which the shapes would take for two of 48."""
    kinds = [{"bits": 4, "group": 32}, {"bits": 8, "group": 16}, {"bits": 2, "group": 64}]
    layout = in_turn(*(partial(gptq, g_idx=False, **kind) for kind in kinds))
    dynamic = {"+:a": {"bits": 8, "group_size": 16}, "b": {"bits": 2, "group_size": 64}, "-:c": {}}
    model = Model(QWEN_SHARED.but(GPTQ_CONFIG(sym=False, dynamic=dynamic), layout=layout))
    moekit.check_all_precisions(model.save(tmp_path), model.layer, INT8_BY_32)


def test_schemes_of_compressed_tensors_differ_within_a_layer(moekit, tmp_path):
    schemes = [{"num_bits": 4, "group_size": 64}, {"num_bits": 8, "block_structure": [32, 32]}]
    groups = {str(number): {"weights": weights} for number, weights in enumerate(schemes)}
    scaled = partial(fp8, suffix=".weight_scale", scale_dtype="F32")
    layout = in_turn(
        partial(compressed, group=64), *(partial(scaled, block=(n, n)) for n in (32, None))
    )
    config = method("compressed-tensors", format="mixed-precision", config_groups=groups)
    check(moekit, tmp_path, config, layout)


@pytest.mark.parametrize(
    ("packing", "bits", "layout"),
    [
        ("auto_round:auto_gptq", 4, partial(gptq, g_idx=False)),
        ("auto_round:auto_gptq", 3, partial(gptq, g_idx=False, bits=3, zeros=range(8))),
        ("auto_round", 2, partial(gptq, g_idx=False, stored_less=0, bits=2)),
        ("auto_round:gptqmodel", 8, partial(gptq, stored_less=0, bits=8)),
        ("auto_round:auto_awq", 4, awq),
    ],
)
def test_auto_round(moekit, tmp_path, packing, bits, layout):
    extra = {"model.layers.1.mlp.gate": {"bits": 16, "data_type": "fp"}}
    config = AUTO_ROUND(packing_format=packing, bits=bits, sym=False, extra_config=extra)
    check(moekit, tmp_path, config, layout, QWEN_SHARED)


@pytest.mark.parametrize(
    ("config", "options", "phrases"),
    [
        (GPTQ_CONFIG(bits=5), {}, ["'bits' is 5"]),
        (GPTQ_CONFIG(bits=3, sym=False), {"bits": 3}, ["'sym'", "gptq_v2"]),
        (GPTQ_CONFIG(dynamic={"a": {"bits": 6}}), {"bits": 6}, ["qweight", "shape"]),
        (GPTQ_CONFIG(dynamic={"a": {"adapter": {"rank": 8}}}), {}, ["adapter"]),
        (GPTQ_CONFIG(dynamic={"a": {"group_size": 40}}), {}, ["group_size", "32 and 40"]),
        (GPTQ_CONFIG(dynamic={n: {"group_size": n} for n in range(17)}), {}, ["limit of 16"]),
        (AUTO_ROUND(data_type="mx_fp"), {}, ["data_type", "mx_fp"]),
        (AUTO_ROUND(extra_config={"a": {"data_type": "nv_fp"}}), {}, ["data_type", "nv_fp"]),
        (AUTO_ROUND(packing_format="auto_round:mlx"), {}, ["packing_format", "mlx"]),
        (AUTO_ROUND(sym=False), {}, ["packing_format", "missing"]),
    ],
)
def test_refused(moekit, tmp_path, config, options, phrases):
    model = Model(QWEN3.but(config, layout=partial(gptq, **options)))
    moekit.refuses(model.save(tmp_path), *phrases)
