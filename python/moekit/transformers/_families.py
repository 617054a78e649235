"""The families that the plug-in knows, and what their experts compute."""

from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations
from transformers.activations import ReLUSquaredActivation, SiLUActivation

from .._errors import UnsupportedError
from .._structs import Activation

# Each model type's class of experts.
FAMILIES = {
    "deepseek_v2": "DeepseekV2Experts",
    "deepseek_v3": "DeepseekV3Experts",
    "deepseek_v4": "DeepseekV4Experts",
    "glm4_moe": "Glm4MoeExperts",
    "glm_moe_dsa": "GlmMoeDsaExperts",
    "gpt_oss": "GptOssExperts",
    "granitemoe": "GraniteMoeExperts",
    "granitemoeshared": "GraniteMoeSharedExperts",
    "minimax_m2": "MiniMaxM2Experts",
    "mixtral": "MixtralExperts",
    "nemotron_h": "NemotronHExperts",
    "olmoe": "OlmoeExperts",
    "qwen2_moe": "Qwen2MoeExperts",
    "qwen3_5_moe": "Qwen3_5MoeExperts",
    "qwen3_moe": "Qwen3MoeExperts",
    "qwen3_next": "Qwen3NextExperts",
    "qwen3_vl_moe": "Qwen3VLMoeTextExperts",
    "qwen4_exp": "Qwen4ExpTextExperts",
}
_GPT_OSS_ALPHA = 1.702


def _unknown(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"moekit's plug-in for transformers does not know {what}; it runs {', '.join(FAMILIES)}"
    )


def check_model_type(model_type: object) -> None:
    if str(model_type).removesuffix("_text") not in FAMILIES:
        raise _unknown(f"the model type {model_type!r}")


def _class_name(module: nn.Module) -> str:
    """peft adapts a parameter through a parametrisation, which renames its module's class."""
    return type_before_parametrizations(module).__name__


def is_experts(module: nn.Module) -> bool:
    return _class_name(module) in FAMILIES.values()


def activation_of(experts: Any) -> tuple[Activation, float]:
    """The activation, and its clamp or 0. A config may name one that moekit lacks."""
    name = _class_name(experts)
    if not is_experts(experts):
        raise _unknown(f"{name}, of the model type {experts.config.model_type!r}")
    limit = getattr(experts, "limit", None)
    if limit is not None and limit <= 0:
        raise UnsupportedError(f"{name} has a swiglu_limit of {limit}, and moekit needs it above 0")
    if name == FAMILIES["gpt_oss"]:
        if experts.alpha != _GPT_OSS_ALPHA:
            raise UnsupportedError(f"swiglu_alpha is {experts.alpha}, not {_GPT_OSS_ALPHA}")
        return "gpt_oss_glu", limit or 0
    if experts.has_gate and isinstance(experts.act_fn, nn.SiLU | SiLUActivation):
        return "swiglu", limit or 0
    if not experts.has_gate and isinstance(experts.act_fn, ReLUSquaredActivation):
        return "relu_squared", 0
    raise UnsupportedError(f"moekit does not run {name} with {type(experts.act_fn).__name__}")


def stack_of(experts: Any, name: str) -> Any:
    """A projection's weights as [experts, outputs, inputs]."""
    weights = getattr(experts, name)
    return weights.mT if experts.is_transposed else weights
