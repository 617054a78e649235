"""A model from a GGUF file is the one that transformers builds, with the experts left packed."""

import gguf
import gguf_models
import pytest
import torch
import transformers
from tiny_models import PROMPT, assert_same_logits, build, config_of, plain, worst_token_error

import moekit
from moekit.transformers import from_pretrained

Q4_0, Q8_0 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q8_0
KEYS = {
    "context_length": 64,
    "block_count": 2,
    "embedding_length": 64,
    "vocab_size": 64,
    "attention.head_count": 2,
    "attention.head_count_kv": 2,
    "attention.key_length": 32,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e4,
    "feed_forward_length": 96,
    "expert_feed_forward_length": 96,
    "expert_count": 8,
    "expert_used_count": 2,
}
SHARED = {"expert_shared_feed_forward_length": 48}
LINEAR_ATTENTION = {
    "full_attention_interval": 2,
    "rope.dimension_count": 8,
    "rope.dimension_sections": [2, 1, 1, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 8,
    "ssm.group_count": 1,
    "ssm.time_step_rank": 2,
    "ssm.inner_size": 16,
}
# Each architecture's model type and its own keys.
ARCHITECTURES = {
    "qwen2moe": ("qwen2_moe", SHARED),
    "qwen3moe": ("qwen3_moe", {}),
    "qwen35moe": ("qwen3_5_moe_text", SHARED | LINEAR_ATTENTION),
    "minimax-m2": ("minimax_m2", {"expert_gating_func": 2}),
}


def tensors_of(architecture):
    """Named as llama.cpp's converter does. Both readers undo its other changes in the same way."""
    sizes = {"num_hidden_layers": 2, "mlp_only_layers": [], "head_dim": 32}
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[architecture], 2)
    model = build(config_of(ARCHITECTURES[architecture][0], **sizes))
    for name, tensor in model.state_dict().items():
        block = "blk." + name.split(".")[2] if ".layers." in name else ""
        if name.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                yield f"{block}.ffn_{part}_exps.weight", half
        elif name.endswith("experts.down_proj"):
            yield f"{block}.ffn_down_exps.weight", tensor
        elif name.endswith("e_score_correction_bias"):
            yield f"{block}.exp_probs_b.bias", tensor
        elif name.endswith("dt_bias"):
            yield f"{block}.ssm_dt.bias", tensor
        elif name.endswith("A_log"):
            yield f"{block}.ssm_a", -tensor.exp()
        else:
            offset = "norm" in name and not tensor.any()
            yield names.get_name(name, (".weight", ".bias")), tensor.squeeze() + offset


def write(path, architecture, without=None):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_token_list([str(number) for number in range(64)])
    for key, value in (KEYS | ARCHITECTURES[architecture][1]).items():
        adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        adders[type(value)](f"{architecture}.{key}", value)
    for name, tensor in tensors_of(architecture):
        kind = Q4_0 if "_exps" in name else Q8_0 if "attn_q.weight" in name else None
        values = tensor.contiguous().numpy()
        if name != without:
            writer.add_tensor(name, gguf.quantize(values, kind) if kind else values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture(tmp_path, architecture):
    path = write(tmp_path / "model.gguf", architecture)
    model, report = from_pretrained(path, precision="f32", output_loading_info=True)
    assert not any(report.values()), report
    wanted = plain(
        tmp_path,
        gguf_file=path.name,
        config=model.config,
        quantization_config=transformers.GgufConfig(dequantize=True),
    )
    assert_same_logits(model, wanted)
    assert model.model.layers[1].mlp.experts.layer.info.formats["up"] == "Q4_0"
    assert model.num_parameters() == wanted.num_parameters()
    assert model.get_memory_footprint() < wanted.get_memory_footprint() / 2


def test_streaming_and_training(tmp_path):
    write(tmp_path / "model.gguf", "qwen3moe")
    model = from_pretrained(tmp_path, gguf_file="model.gguf", dtype=torch.bfloat16, memory="64K")
    assert worst_token_error(model, from_pretrained(tmp_path / "model.gguf")) < 0.03
    model(PROMPT, labels=PROMPT).loss.backward()
    assert model.model.layers[0].mlp.gate.weight.grad.any()
    assert model.moekit.counters.evictions


def test_refusals(tmp_path):
    path = write(tmp_path / "model.gguf", "qwen3moe", without="blk.1.attn_k.weight")
    with pytest.raises(moekit.UnsupportedError, match=r"no tensor for .*1\.self_attn\.k_proj"):
        from_pretrained(path)
    with pytest.raises(moekit.UnsupportedError, match="split GGUF"):
        from_pretrained(path.rename(tmp_path / "model-00001-of-00002.gguf"))
    other = gguf_models.Model(gguf_models.ARCHITECTURES["olmoe"]).save(tmp_path / "other")
    with pytest.raises(moekit.UnsupportedError, match="architecture 'olmoe'"):
        from_pretrained(other)
