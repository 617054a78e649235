"""Whole models train as they do in plain transformers."""

import argparse
import copy
import pickle
import sys

import finetune
import lora_curves
import peft
import pytest
import tokenizers
import torch
import transformers
from dense_moe import error
from tiny_models import FAMILIES, PROMPT, assert_same_logits, logits_of, plain, routed_as, save

import moekit
from moekit.transformers import from_pretrained

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("qwen2_moe"), "qwen2_moe")


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """With tied embeddings, and a tokenizer of characters."""
    folder = save(tmp_path_factory.mktemp("granitemoe"), "granitemoe")
    letters = {letter: index for index, letter in enumerate("? abcdefghijklmnopqrstuvwxyz")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "text").write_text("the quick brown fox jumps over the lazy dog " * 30)
    return folder


def gradients_of(model, **keywords):
    model.train().zero_grad()
    model(input_ids=PROMPT, labels=PROMPT, use_cache=False, **keywords).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_gradients(got, wanted):
    """For the parameters that `got` has."""
    largest = max(each.norm() for each in wanted.values() if each is not None)
    assert any(each is not None for each in got.values())
    for name, gradient in got.items():
        if wanted[name] is None:
            assert gradient is None, name
        else:  # some are zero but for rounding, such as that of the keys' bias
            assert (gradient - wanted[name]).norm() < 1e-4 * wanted[name].norm() + 1e-7 * largest, (
                name
            )


def adapted(model, targets=ATTENTION, **keywords):
    """Its adapters are the same for every model, and not zero."""
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=targets, **keywords)
    )
    for name, parameter in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            torch.manual_seed(sum(name.encode()))
            parameter.data.normal_(std=0 if ".experts." in name else 0.1)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family):
    reference = plain(save(tmp_path, family))
    keywords = {"output_router_logits": True} if hasattr(reference, "router_aux_loss_coef") else {}
    wanted = gradients_of(reference, **keywords)
    packed = from_pretrained(tmp_path)
    got = gradients_of(packed, **keywords)
    assert any(name.endswith(("gate.weight", "router.weight")) for name in got)
    assert_same_gradients(got, wanted)
    reference.set_experts_implementation("moekit")
    got = gradients_of(reference, **keywords)
    assert got.keys() == wanted.keys()
    assert_same_gradients(got, wanted)

    lora = gradients_of(finetune.with_lora(packed, 2))
    assert any(gradient is not None and gradient.any() for gradient in lora.values())


@pytest.mark.parametrize(
    "keywords",
    [{"dense": "torch"}, {"memory": 150_000, "prefetch": True, "recompute": True}],
    ids=str,
)
def test_ways_of_loading(folder, keywords):
    model = from_pretrained(folder, **keywords)
    assert_same_gradients(gradients_of(model), gradients_of(plain(folder)))
    assert "memory" not in keywords or model.moekit.cache.counters.evictions


def test_the_auxiliary_loss_reaches_the_router(folder):
    model = from_pretrained(folder, router_aux_loss_coef=1.0)
    name = "model.layers.2.mlp.gate.weight"
    with_loss, without = (gradients_of(model, output_router_logits=each) for each in (True, False))
    assert error(with_loss[name], without[name]) > 0.1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(folder, reentrant):
    for model in (adapted(from_pretrained(folder)), plain(folder, experts_implementation="moekit")):
        wanted = gradients_of(model)
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        assert_same_gradients(gradients_of(model), wanted)


def test_narrow_activations(folder):
    exact, cast = (adapted(from_pretrained(folder)) for _ in range(2))
    narrow = adapted(from_pretrained(folder, dtype=torch.bfloat16))
    routed_as(exact, exact, cast, narrow)
    wanted = gradients_of(exact)
    with torch.autocast("cpu"):
        under_autocast = gradients_of(cast)
        assert logits_of(cast).dtype == logits_of(plain(folder)).dtype == torch.bfloat16
    for got in (under_autocast, gradients_of(narrow)):
        assert max(error(got[name], wanted[name]) for name in wanted) < 0.08  # measured: 0.047


def test_lossy_routing_is_refused_at_backward(folder):
    with pytest.raises(NotImplementedError, match="resident_bonus"):
        gradients_of(from_pretrained(folder, resident_bonus=1.0, resident=[0]))


def test_torchs_own_experts_never_go_stale(folder):
    models = plain(folder, experts_implementation="moekit"), plain(folder)
    optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in models]
    for _ in range(3):
        assert_same_logits(*(model.eval() for model in models))
        assert_same_gradients(*map(gradients_of, models))
        for optimizer in optimizers:
            optimizer.step()


def test_experts_that_alone_need_a_gradient(folder):
    models = plain(folder, experts_implementation="moekit"), plain(folder)
    for model in models:
        model.requires_grad_(False).model.layers[2].mlp.experts.down_proj.requires_grad_()
    assert_same_gradients(*map(gradients_of, models))


def test_adapters_on_torchs_own_experts(folder):
    models = [plain(folder, experts_implementation=each) for each in ("moekit", "eager")]
    for index, model in enumerate(models):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=[],
            target_parameters=["gate_up_proj", "experts.down_proj"],
            init_lora_weights=False,
        )
        models[index] = peft.get_peft_model(model, config)
    assert_same_gradients(*map(gradients_of, models))
    assert_same_logits(*(model.eval() for model in models))


def test_an_adapter_on_the_embeddings_needs_torchs(folder):
    with pytest.raises(ValueError, match='load with dense="torch"'):
        adapted(from_pretrained(folder), ["embed_tokens"])
    model = adapted(from_pretrained(folder, dense="torch"), ["embed_tokens"])
    assert any(gradient.any() for gradient in gradients_of(model).values())


@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
def test_an_adapter_for_packed_experts_is_refused(folder, tmp_path):
    adapted(plain(folder), "all-linear").save_pretrained(tmp_path)
    with pytest.raises(moekit.UnsupportedError, match="experts are frozen"):
        peft.PeftModel.from_pretrained(from_pretrained(folder), tmp_path)


@pytest.mark.filterwarnings("ignore:.*missing adapter keys")  # plain transformers' for the experts
@pytest.mark.parametrize(
    ("targets", "keywords"),
    [
        (ATTENTION, {}),
        ("all-linear", {}),
        (ATTENTION, {"use_dora": True}),
        (ATTENTION, {"modules_to_save": ["lm_head", "embed_tokens", "gate"]}),
    ],
    ids=["attention", "all-linear", "dora", "modules-to-save"],
)
def test_lora(folder, tmp_path, targets, keywords):
    model, wanted = (
        adapted(load(folder), targets, **keywords) for load in (from_pretrained, plain)
    )
    got, expected = gradients_of(model), gradients_of(wanted)
    assert set(got) == {name for name in expected if ".experts." not in name}
    assert_same_gradients(got, expected)
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.eval().save_pretrained(tmp_path)

    loaded = peft.PeftModel.from_pretrained(from_pretrained(folder), tmp_path)
    assert torch.equal(logits_of(loaded), logits_of(model))
    elsewhere = peft.PeftModel.from_pretrained(plain(folder), tmp_path)
    assert_same_logits(elsewhere, model)
    settings = {"input_ids": PROMPT, "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(loaded.generate(**settings), elsewhere.generate(**settings))
    assert_same_logits(loaded.merge_and_unload(safe_merge=targets == "all-linear"), model)


def test_only_a_use_of_its_values_unpacks_a_weight(granite):
    model = adapted(from_pretrained(granite, "int4"))
    gradients_of(model)
    model.tie_weights()
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not [
            name
            for name in twin.state_dict()
            if name.endswith(("base_layer.weight", "lm_head.weight"))
        ]
    head, wanted = model.lm_head, plain(granite).lm_head.weight
    assert (head.weight.shape, head.weight.dtype) == (wanted.shape, wanted.dtype)
    assert not list(head.parameters())
    with torch.inference_mode():
        assert torch.equal(head.weight, wanted)
    head.weight.requires_grad_()
    assert gradients_of(model)["base_model.model.lm_head.weight"].any()

    other = adapted(from_pretrained(granite, "int4"))
    head.weight.data.neg_()
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits_of(other), logits_of(model))


def test_trainer(folder, tmp_path):
    def losses(model, resume=None, **keywords):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, learning_rate=0.01, logging_steps=1, use_cpu=True, **keywords
        )
        rows = [{"input_ids": row, "labels": row} for row in PROMPT]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(resume)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    wanted = losses(adapted(plain(folder)), save_strategy="no")
    assert wanted[-1] < wanted[0] - 0.1
    got = losses(adapted(from_pretrained(folder)), save_steps=2, activation_checkpointing=True)
    assert got == pytest.approx(wanted, abs=1e-3)
    resumed = losses(adapted(from_pretrained(folder)), str(tmp_path / "checkpoint-2"))
    assert resumed == pytest.approx(wanted, abs=1e-3)
    bare = losses(from_pretrained(folder, "int4"), save_strategy="no")
    assert bare[-1] < bare[0]


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 1e-3), ("fast", 0.1)])
def test_the_loss_falls_as_with_dequantised_weights(granite, precision, tolerance):
    """Rounded activations change some picks in `fast`, so its steps stray."""
    parser = argparse.ArgumentParser()
    finetune.add_settings(parser)
    flags = f"--steps 16 --length 32 --rate 0.003 --precision {precision}".split()
    settings = parser.parse_args([*flags, "--text", str(granite / "text")])
    packed, wanted = lora_curves.curves_of(str(granite), settings)
    assert wanted.held_out[1] < wanted.held_out[0] - 0.5
    assert packed.losses == pytest.approx(wanted.losses, abs=tolerance)
    assert packed.held_out == pytest.approx(wanted.held_out, abs=tolerance)


def test_the_example(granite, tmp_path, monkeypatch, capsys):
    def run(*flags):
        arguments = granite, tmp_path, "--text", granite / "text", *flags
        monkeypatch.setattr(sys, "argv", ["finetune.py", *map(str, arguments)])
        finetune.main()

    run("--steps", 4, "--length", 32)
    lines = capsys.readouterr().out.splitlines()
    assert float(lines[-1].split()[-1]) < float(lines[0].split()[-1])
    model = peft.PeftModel.from_pretrained(from_pretrained(granite), tmp_path)
    assert not torch.equal(logits_of(model), logits_of(from_pretrained(granite)))
    with pytest.raises(SystemExit, match="the text has 1320 tokens"):
        run("--length", 1000)
