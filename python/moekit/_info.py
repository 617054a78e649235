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


def from_struct(struct: _structs.LayerInfo) -> LayerInfo:
    values = {name: getattr(struct, name) for name in LayerInfo.__annotations__}
    for name, enum in (("score", Score), ("group_score", GroupScore), ("activation", Activation)):
        values[name] = name_of(enum, values[name])
    has_no_gate = values["activation"] == "relu_squared"
    for name, intermediate_size in (
        ("formats", struct.intermediate_size),
        ("shared_formats", struct.shared_intermediate_size),
    ):
        values[name] = {
            name_of(_structs.Projection, projection): FORMATS[format]
            for projection, format in enumerate(values[name])
            if intermediate_size and not (has_no_gate and projection == 0)
        }
    return LayerInfo(**values)
