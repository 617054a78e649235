"""A layer's sizes, routing rule and formats."""

from dataclasses import dataclass

from . import _structs
from ._library import FORMATS
from ._renamed import old_attributes
from ._structs import Activation, GroupScore, Score, name_of


@old_attributes(
    slots="top_k",
    width="intermediate_size",
    shared_width="shared_intermediate_size",
    group_rank="group_score",
)
@dataclass(frozen=True)
class LayerInfo:
    hidden: int
    intermediate_size: int
    shared_intermediate_size: int  # 0 without a shared expert
    experts: int
    top_k: int
    groups: int
    groups_used: int
    vocabulary: int  # above 0 if token ids choose the experts (hash routing)
    score: Score
    group_score: GroupScore
    activation: Activation
    temperature: float
    scale: float
    limit: float  # the activation's clamp, or 0 for none
    shared_limit: float
    renormalize: bool
    has_correction_bias: bool
    has_shared_router: bool
    formats: dict[str, str]  # of the first expert's "gate", "up" and "down"
    shared_formats: dict[str, str]
    bytes: int  # of all matrices, as the source stores them
    bytes_per_token: int
    packed_bytes: int  # in memory, once loaded
    packed_bytes_per_token: int
    latent_size: int = 0  # 0 if the routed experts work in `hidden`
    identity_experts: int = 0  # these two count in `experts`
    fixed_experts: int = 0
    alpha: float = 0.0
    gate_cap: float = 0.0
    up_cap: float = 0.0
    logit_cap: float = 0.0
    jitter: float = 0.0
    renormalize_epsilon: float = 0.0
    limit_after_activation: bool = False
    weight_on_input: bool = False
    bias_on_logits: bool = False
    has_router_norm: bool = False
    has_input_norm: bool = False
    has_output_norm: bool = False
    has_shared_output_norm: bool = False
    has_sum_norm: bool = False
    has_final_norm: bool = False

    @property
    def gated(self) -> bool:
        return "gate" in self.formats


def from_struct(struct: _structs.LayerInfo) -> LayerInfo:
    values = {name: getattr(struct, name) for name in LayerInfo.__annotations__}
    for name, enum in (("score", Score), ("group_score", GroupScore), ("activation", Activation)):
        values[name] = name_of(enum, values[name])
    for name, intermediate_size in (
        ("formats", struct.intermediate_size),
        ("shared_formats", struct.shared_intermediate_size),
    ):
        values[name] = {
            name_of(_structs.Projection, projection): FORMATS[format]
            for projection, format in enumerate(values[name])
            if intermediate_size and (struct.gated or projection != 0)
        }
    return LayerInfo(**values)
