"""What a layer is, as plain values."""

from dataclasses import dataclass, fields

from . import _structs
from ._library import FORMATS
from ._structs import Activation, GroupRank, Score, name_of


@dataclass(frozen=True)
class LayerInfo:
    hidden: int
    width: int
    shared_width: int  # 0 without a shared expert
    experts: int
    slots: int
    groups: int
    groups_used: int
    vocabulary: int  # above 0 where token ids pick the experts
    score: Score
    group_rank: GroupRank
    activation: Activation
    temperature: float
    scale: float
    limit: float  # 0: none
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
    values = {field.name: getattr(struct, field.name) for field in fields(LayerInfo)}
    for name, enum in (("score", Score), ("group_rank", GroupRank), ("activation", Activation)):
        values[name] = name_of(enum, values[name])
    gateless = values["activation"] == "relu_squared"
    for name, width in (("formats", struct.width), ("shared_formats", struct.shared_width)):
        values[name] = {
            name_of(_structs.Projection, projection): FORMATS[format]
            for projection, format in enumerate(values[name])
            if width and not (gateless and projection == 0)
        }
    return LayerInfo(**values)
