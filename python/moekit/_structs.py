"""The structs and enums of include/moekit, which a test compares with the C compiler's."""

from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int16,
    c_int32,
    c_int64,
    c_size_t,
    c_void_p,
    sizeof,
)
from typing import Any, Literal, get_args

# A name's position is its value in C.
Status = Literal[
    "ok", "argument", "io", "format", "unsupported", "limit", "memory", "device", "interrupted"
]
Precision = Literal["fast", "f32", "bf16", "reference", "fine"]
Codebooks = Literal["auto", "indices", "expanded"]
Quantize = Literal[None, "int8", "int4"]
Score = Literal["softmax", "sigmoid", "sqrt_softplus", "winners_softmax", "sparsemixer"]
GroupScore = Literal["best_two", "best"]
Activation = Literal["swiglu", "gpt_oss_glu", "relu_squared", "gelu_tanh", "relu", "situ"]
Part = Literal["all", "routed", "shared"]
Projection = Literal["gate", "up", "down"]
DeviceKind = Literal["cuda", "opencl"]
ResidualKind = Literal["gated", "sinkhorn"]

MAX_THREADS = 1024
NORMS = ("router_norm", "input_norm", "output_norm", "shared_output_norm", "sum_norm", "final_norm")


def value_of(enum: Any, name: object, what: str) -> int:
    names = get_args(enum)
    if name not in names:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, names))}, not {name!r}")
    return names.index(name)


def name_of(enum: Any, value: int) -> Any:
    return get_args(enum)[value]


def _all(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Sized(Structure):
    def __init__(self, **fields: Any) -> None:
        super().__init__(size=sizeof(self), **fields)
        for name, value in fields.items():
            # ctypes would silently wrap the integer around.
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise OverflowError(f"{name} is {value}, which does not fit 64 bits")

    def values(self) -> dict[str, Any]:
        return {field[0]: getattr(self, field[0]) for field in self._fields_[1:]}


class Error(Structure):
    _fields_ = (("status", c_int), ("message", c_char * 1020))


class Options(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int, "precision quantize"),
        ("threads", c_int64),
        ("isa", c_char_p),
        *_all(c_void_p, "cache device"),
        ("device_memory", c_int64),
        ("codebooks", c_int),
        ("device_cache", c_void_p),
        ("cluster", c_void_p),
        ("packed", c_char_p),
    )


class PackOptions(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int, "quantize codebooks"),
        ("threads", c_int64),
        ("imatrix", c_char_p),
        *_all(c_void_p, "progress context"),
    )


class PackReport(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int64, "bytes matrices resumed uncalibrated"),
        ("is_beside_model", c_bool),
    )


class PackedInfo(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("path", c_char * 4096),
        *_all(c_int, "quantize codebooks"),
        ("calibrated", c_bool),
    )


class ClusterOptions(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("transport_dir", c_char_p),
        ("communicator", c_int),
        ("has_communicator", c_bool),
        ("timeout", c_double),
        ("unequal_bits", c_bool),
        ("memory", c_int64),
    )


class ClusterInfo(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int64, "ranks machines"),
        ("unequal_bits", c_bool),
        *_all(c_int64, "round_trips bytes_sent bytes_received"),
        ("seconds_waited", c_double),
    )


class CacheOptions(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int64, "memory reserve readers"),
        *_all(c_char_p, "profile trace"),
    )


class DeviceCacheOptions(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int64, "memory reserve upload_tokens"),
        ("fixed", c_bool),
    )


class DeviceCacheCounters(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int64, "budget expert_bytes reserved_bytes resident_bytes hits misses streamed"),
        *_all(c_int64, "uploads failed_uploads evictions bytes_uploaded shrinks"),
    )


class CacheCounters(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int64, "budget expert_bytes resident_bytes pinned_bytes"),
        *_all(c_int64, "hits misses prefetches evictions bytes_read"),
        ("seconds_waited", c_double),
    )


class ResidentRule(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_float, "bonus skip_below"),
        *_all(c_int64, "protect exact_tail"),
        ("resident", c_void_p),
    )


class RoutingStats(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int64, "tokens changed_tokens picks replaced skipped"),
        ("lost_weight", c_double),
    )


class StridedView(Structure):
    _fields_ = (("data", c_void_p), ("format", c_int), *_all(c_int64, "row_stride column_stride"))


class Matrix(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int64, "rows columns"),
        *_all(StridedView, "weights scales"),
        *_all(c_int64, "group_rows group_columns"),
        *_all(StridedView, "offsets column_groups factor divisor bias"),
    )


class Routing(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int64, "experts top_k"),
        *_all(c_int, "score group_score"),
        *_all(c_int64, "groups groups_used"),
        *_all(c_float, "temperature scale"),
        ("renormalize", c_bool),
        ("correction_bias", POINTER(c_float)),
        ("token_experts", POINTER(c_int32)),
        *_all(c_int64, "vocabulary fixed_experts"),
        *_all(c_float, "logit_cap jitter renormalize_epsilon"),
        ("bias_on_logits", c_bool),
    )


class Norm(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("gain", POINTER(Matrix)),
        *_all(c_float, "epsilon gain_offset"),
        ("gain_first", c_bool),
    )


class LayerSpec(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("routing", POINTER(Routing)),
        *_all(POINTER(Matrix), "router gate up down"),
        *_all(POINTER(Matrix), "shared_gate shared_up shared_down shared_router"),
        *_all(c_float, "limit shared_limit"),
        ("activation", c_int),
        ("padding", c_int32),
        ("index", c_int64),
        ("mappings", c_void_p),
        ("mapping_count", c_int64),
        *_all(POINTER(Matrix), "latent_in latent_out"),
        *_all(POINTER(Norm), " ".join(NORMS)),
        ("identity_experts", c_int64),
        *_all(c_float, "alpha gate_cap up_cap"),
        *_all(c_bool, "limit_after_activation weight_on_input"),
    )


class LayerInfo(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int64, "hidden intermediate_size shared_intermediate_size"),
        *_all(c_int64, "experts top_k groups groups_used vocabulary"),
        *_all(c_int, "score group_score activation"),
        *_all(c_float, "temperature scale limit shared_limit"),
        *_all(c_bool, "renormalize has_correction_bias has_shared_router"),
        ("router_format", c_int),
        *_all(c_int * 3, "formats shared_formats"),
        *_all(c_int64, "bytes bytes_per_token packed_bytes packed_bytes_per_token"),
        *_all(c_int64, "latent_size identity_experts fixed_experts"),
        *_all(c_float, "alpha gate_cap up_cap logit_cap jitter renormalize_epsilon"),
        *_all(c_bool, "gated limit_after_activation weight_on_input bias_on_logits"),
        *((f"has_{norm}", c_bool) for norm in NORMS),
    )


class MlpSpec(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int64, "input hidden output hidden_layers experts top_k"),
        ("epsilon", c_float),
        ("renormalize", c_bool),
        ("padding", c_bool * 3),
    )


class MlpParameter(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char * 64),
        *_all(c_int64, "rows columns count"),
        *_all(c_void_p, "values gradient"),
    )


class Adamw(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_double, "learning_rate beta1 beta2 epsilon weight_decay"),
    )


class MatrixGradient(Structure):
    _fields_ = (
        ("weights", c_void_p),
        *_all(c_int64, "expert_stride row_stride column_stride"),
        ("bias", c_void_p),
        *_all(c_int64, "bias_expert_stride bias_stride"),
    )


class Gradients(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_void_p, "x routing_weights"),
        *_all(MatrixGradient, "router gate up down"),
        *_all(MatrixGradient, "shared_router shared_gate shared_up shared_down"),
        ("accumulate", c_bool),
        ("padding", c_bool * 7),
        *_all(MatrixGradient, "latent_in latent_out"),
        *_all(c_void_p, " ".join(NORMS)),
    )


class FamilyInfo(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_char_p, "name model_types architectures refusal"),
        *_all(c_int, "score activation"),
        ("gated", c_bool),
    )


class ResidualSpec(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("streams", c_int64),
        ("kind", c_int),
        ("epsilon", c_float),
        *_all(POINTER(Matrix), "norm down up inject mix mix_base mix_scale"),
        ("iterations", c_int64),
        ("sinkhorn_epsilon", c_float),
        *_all(c_bool, "needs_pre norm_less_one"),
        ("padding", c_int16),
    )


class ResidualInfo(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_all(c_int64, "streams hidden gates"),
        ("kind", c_int),
        ("needs_pre", c_bool),
        ("padding", c_bool * 3),
    )


class ExpertOutputs(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("rows", c_void_p),
        *_all(c_int64, "row_count top_k"),
        *_all(c_void_p, "positions weights shared shared_weights"),
    )


class DsaQuery(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("queries", c_void_p),
        *_all(c_int64, "heads head_dim"),
        ("head_weights", c_void_p),
        ("head_weight_count", c_int64),
    )


class DeviceOptions(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("kind", c_int),
        ("index", c_int32),
        ("memory_limit", c_int64),
        ("context", c_void_p),
    )


class DeviceInfo(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char * 128),
        ("context", c_void_p),
        *_all(c_int64, "memory held_bytes launches allocations uploads downloads"),
        *_all(c_int64, "gemv_tokens gemm_tokens cpu_requests"),
        *_all(c_int64, "mma_gemv_tokens mma_gemm_tokens wgmma_tokens"),
    )


class DeviceArray(Structure):
    _fields_ = (("memory", c_void_p), ("offset", c_int64))


class DeviceCall(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("stream", c_void_p),
        ("tokens", c_int64),
        *_all(DeviceArray, "x y token_ids ids weights"),
        ("top_k", c_int64),
        ("part", c_int),
        *_all(c_bool, "routed on_host"),
        ("padding", c_int16),
        ("rule", POINTER(ResidentRule)),
        ("routing_stats", POINTER(RoutingStats)),
        ("residual", c_void_p),
        *_all(DeviceArray, "carried next_weight next_normed"),
        *_all(c_int, "x_format y_format"),
    )
