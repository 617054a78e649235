"""libmoekit's functions. ctypes releases the GIL around each call."""

import operator
import os
import sys
from collections.abc import Callable, Iterator
from ctypes import CDLL, POINTER, c_bool, c_char_p, c_double, c_float, c_int, c_int64, c_void_p
from itertools import count, takewhile
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray

from . import _interrupts, _structs
from ._errors import exception_for


def _load() -> CDLL:
    """In an editable install the package has several folders, and the library is in another."""
    name = "libmoekit.dll" if sys.platform == "win32" else "libmoekit.so"
    for folder in sys.modules[__package__].__path__:
        if (path := Path(folder, name)).exists():
            return CDLL(str(path))
    raise ImportError(
        f"{Path(__file__).parent} has no {name}: build and install the package with "
        "'pip install .' or 'pip install -e .' in the repository's root"
    )


library: CDLL = _load()


class Handle(c_void_p):
    """Frees its C object with its last reference. A call in flight holds one."""

    free: ClassVar[Callable[[c_void_p], None]]

    def __del__(self) -> None:
        type(self).free(self)


class ModelHandle(Handle):
    free = library.moekit_model_close


class LayerHandle(Handle):
    free = library.moekit_layer_free


class ResidualHandle(Handle):
    free = library.moekit_residual_free


class LinearHandle(Handle):
    free = library.moekit_linear_free


class MlpHandle(Handle):
    free = library.moekit_mlp_free


class MlpTapeHandle(Handle):
    free = library.moekit_mlp_tape_free


class CacheHandle(Handle):
    free = library.moekit_cache_free


class BorrowedCache(CacheHandle):
    """A layer's cache. The layer owns it, so this handle is valid only while the layer lives."""

    def __del__(self) -> None:
        pass


class ClusterHandle(Handle):
    free = library.moekit_cluster_free


class DeviceHandle(Handle):
    free = library.moekit_device_close


class DeviceCacheHandle(Handle):
    free = library.moekit_device_cache_free


class WorkspaceHandle(Handle):
    free = library.moekit_workspace_free


class TapeHandle(Handle):
    free = library.moekit_tape_free


class Data:
    """An array that `_call` has checked, or None."""

    @staticmethod
    def from_param(array: NDArray[Any] | None) -> c_void_p:
        return c_void_p(None if array is None else array.ctypes.data)


def int64(value: int) -> int:
    """Checks the range of a caller's integer, since ctypes would silently wrap it around."""
    number = operator.index(value)
    if not -(2**63) <= number < 2**63:
        raise OverflowError(f"{number} does not fit 64 bits")
    return number


def encoded_path(path: str | os.PathLike[str]) -> bytes:
    name = os.fsencode(path)
    if b"\0" in name:
        raise ValueError("the path has a null byte")
    return name


_model, _layer, _residual, _linear = ModelHandle, LayerHandle, ResidualHandle, LinearHandle
_workspace, _tape, _int = WorkspaceHandle, TapeHandle, c_int64
_options, _routing = POINTER(_structs.Options), POINTER(_structs.Routing)
_matrix, _info = POINTER(_structs.Matrix), POINTER(_structs.LayerInfo)

# Each of these returns a status, and takes a moekit_error last.
FALLIBLE: dict[str, tuple[Any, ...]] = {
    "workspace_create": (POINTER(_workspace),),
    "workspace_set_threads": (_workspace, _int),
    "family_describe": (_int, POINTER(_structs.FamilyInfo)),
    "model_open": (c_char_p, POINTER(_model)),
    "model_describe_layer": (_model, _int, _info),
    "model_layer": (_model, _int, _options, POINTER(_layer)),
    "model_bare_layer": (_model, _int, _options, POINTER(_layer)),
    "model_pack": (_model, c_char_p, POINTER(_structs.PackOptions), POINTER(_structs.PackReport)),
    "model_find_packed": (_model, _options, POINTER(_structs.PackedInfo)),
    "model_residual": (_model, _int, _options, POINTER(_residual)),
    "layer_create": (POINTER(_structs.LayerSpec), _options, POINTER(_layer)),
    "layer_load": (_layer,),
    "layer_load_experts": (_layer, c_int),
    "layer_read_router": (_layer, Data, Data),
    "parse_memory": (c_char_p, Data),
    "cache_create": (POINTER(_structs.CacheOptions), POINTER(CacheHandle)),
    "cache_save": (CacheHandle,),
    "cluster_create": (POINTER(_structs.ClusterOptions), POINTER(ClusterHandle)),
    "cluster_close": (ClusterHandle,),
    "cluster_serve": (_model, POINTER(_structs.ClusterOptions), _options),
    "parse_device": (c_char_p, POINTER(_structs.DeviceOptions)),
    "device_open": (POINTER(_structs.DeviceOptions), POINTER(DeviceHandle)),
    "device_forward": (_layer, _workspace, POINTER(_structs.DeviceCall)),
    "device_place": (_layer, Data),
    "device_cache_create": (
        DeviceHandle,
        POINTER(_structs.DeviceCacheOptions),
        POINTER(DeviceCacheHandle),
    ),
    "device_cache_resize": (DeviceCacheHandle, _int),
    "layer_resident": (_layer, Data),
    "layer_prefetch": (_layer, Data, _int),
    "layer_prefetch_for": (_layer, _workspace, Data, Data, _int),
    "layer_wait": (_layer,),
    "layer_pin": (_layer, Data, _int),
    "layer_unpin": (_layer, Data, _int),
    "route_resident": (
        *(_layer, _workspace, POINTER(_structs.ResidentRule)),
        *(Data, Data, _int, Data, Data, POINTER(_structs.RoutingStats)),
    ),
    "forward": (_layer, _workspace, Data, Data, _int, Data),
    "route": (_layer, _workspace, Data, Data, _int, Data, Data),
    "logits": (_layer, _workspace, Data, _int, Data),
    "route_logits": (_routing, _workspace, Data, Data, _int, Data, Data),
    "scores": (_routing, Data, _int, Data, Data),
    "shared_weights": (_layer, _workspace, Data, _int, Data),
    "sort": (Data, _int, _int, _int, Data, Data, Data),
    "experts": (_layer, _workspace, c_int, Data, _int, Data, Data, _int, Data),
    "grouped_matmul": (_layer, _workspace, c_int, Data, Data, Data),
    "activate": (_layer, Data, Data, _int, Data),
    "combine": (Data, _int, _int, Data, Data, _int, _int, Data),
    "residual_create": (POINTER(_structs.ResidualSpec), _options, POINTER(_residual)),
    "residual_forward": (_residual, _layer, _workspace, Data, Data, _int),
    "residual_read": (_residual, _workspace, Data, Data, _int, Data, Data),
    "residual_write": (_residual, Data, Data, _int, Data),
    "residual_norm": (_residual, Data, Data, _int, Data),
    "residual_combine": (
        *(_residual, _workspace, POINTER(_structs.ExpertOutputs)),
        *(Data, _int, Data, Data, Data),
    ),
    "mlp_create": (POINTER(_structs.MlpSpec), _int, _options, POINTER(MlpHandle)),
    "mlp_open": (c_char_p, _options, POINTER(MlpHandle)),
    "mlp_save": (MlpHandle, c_char_p),
    "mlp_forward": (MlpHandle, _workspace, Data, _int, Data, Data),
    "mlp_route": (MlpHandle, _workspace, Data, _int, Data, Data),
    "mlp_tape_create": (c_bool, POINTER(MlpTapeHandle)),
    "mlp_tape_forward": (MlpHandle, _workspace, MlpTapeHandle, Data, _int, Data, Data),
    "mlp_tape_routing": (MlpTapeHandle, _int, Data, Data, Data),
    "mlp_backward": (MlpHandle, _workspace, MlpTapeHandle, Data, Data, Data, _int, Data),
    "mlp_parameter_at": (MlpHandle, _int, POINTER(_structs.MlpParameter)),
    "mlp_step": (MlpHandle, _workspace, POINTER(_structs.Adamw)),
    "rms_norm": (Data, _int, _int, Data, _int, c_float, Data),
    "rope": (Data, _int, _int, _int, _int, c_float, Data),
    "dsa_scores": (_options, _workspace, POINTER(_structs.DsaQuery), Data, _int, _int, Data),
    "dsa_select": (Data, _int, _int, Data, Data),
    "dequantize": (_matrix, Data, _int),
    "linear_create": (_matrix, _options, POINTER(_linear)),
    "linear_apply": (_linear, _workspace, Data, _int, _int, Data),
    "linear_backward": (_linear, _workspace, Data, _int, _int, Data),
    "layer_create_trainable": (POINTER(_structs.LayerSpec), _options, POINTER(_layer)),
    "tape_create": (c_bool, POINTER(_tape)),
    "tape_forward": (_layer, _workspace, _tape, Data, Data, _int, Data),
    "tape_experts": (_layer, _workspace, _tape, c_int, Data, _int, Data, Data, _int, Data),
    "tape_routing": (_tape, _int, Data, Data, Data),
    "backward": (_layer, _workspace, _tape, Data, Data, _int, POINTER(_structs.Gradients)),
    "route_backward": (_routing, Data, Data, Data, _int, Data),
    "balance_loss": (Data, Data, Data, _int, _int, _int, c_float, Data, Data),
    "z_loss": (Data, Data, _int, _int, c_float, Data, Data),
}

# The result, then the parameters.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    **{name: (c_int, *types, POINTER(_structs.Error)) for name, types in FALLIBLE.items()},
    "version": (c_char_p,),
    "set_interrupt_check": (None, _interrupts.Check, c_void_p),
    "isa_name": (c_char_p, _int),
    "format_name": (c_char_p, c_int),
    "row_bytes": (_int, c_int, _int),
    "family_count": (_int,),
    "model_container": (c_char_p, _model),
    "model_family": (c_char_p, _model),
    "model_notice": (c_char_p, _model),
    "model_layer_count": (_int, _model),
    "model_is_moe_layer": (c_bool, _model, _int),
    "layer_describe": (None, _layer, _info),
    "layer_cache": (BorrowedCache, _layer),
    "layer_read_counters": (None, _layer, POINTER(_structs.CacheCounters)),
    "automatic_budget": (_int, _int),
    "cache_count": (None, CacheHandle, POINTER(_structs.CacheCounters)),
    "cache_free": (None, CacheHandle),
    "cluster_budget": (_int, ClusterHandle, _int),
    "cluster_share": (c_double, ClusterHandle, _int),
    "cluster_describe": (None, ClusterHandle, POINTER(_structs.ClusterInfo)),
    "cluster_free": (None, ClusterHandle),
    "device_describe": (None, DeviceHandle, POINTER(_structs.DeviceInfo)),
    "device_close": (None, DeviceHandle),
    "device_cache_count": (None, DeviceCacheHandle, POINTER(_structs.DeviceCacheCounters)),
    "device_cache_free": (None, DeviceCacheHandle),
    "layer_routing": (_routing, _layer),
    "residual_describe": (None, _residual, POINTER(_structs.ResidualInfo)),
    "mlp_describe": (None, MlpHandle, POINTER(_structs.MlpSpec)),
    "mlp_parameter_count": (_int, MlpHandle),
    "mlp_clear_gradients": (None, MlpHandle),
    "mlp_tape_bytes": (_int, MlpTapeHandle),
    "mlp_tape_free": (None, MlpTapeHandle),
    "mlp_free": (None, MlpHandle),
    "model_close": (None, _model),
    "model_leave_adapter_to_host": (None, _model),
    "layer_free": (None, _layer),
    "residual_free": (None, _residual),
    "linear_free": (None, _linear),
    "workspace_free": (None, _workspace),
    "tape_bytes": (_int, _tape),
    "tape_free": (None, _tape),
}

for _name, (_result, *_parameters) in SIGNATURES.items():
    _function = getattr(library, "moekit_" + _name)
    _function.restype, _function.argtypes = _result, _parameters


def checked(function: Callable[..., int], *arguments: object) -> None:
    error = _structs.Error()
    if function(*arguments, error):
        raise exception_for(error)


def _names(name_at: Callable[[int], bytes | None]) -> Iterator[str]:
    return (name.decode() for name in takewhile(bool, map(name_at, count())) if name)


FORMATS = tuple(_names(library.moekit_format_name))


def instruction_sets() -> tuple[str, ...]:
    """The values of `isa` that this machine can run. The last is the default."""
    return tuple(_names(library.moekit_isa_name))
