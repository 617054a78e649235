"""Checkpoints."""

import os
import warnings
import weakref
from pathlib import Path
from typing import Any, Unpack, cast

from . import _device, _fork, _hub, _info, _packing, _structs
from ._cache import Cache, Counters, to_bytes
from ._device_cache import DeviceCache
from ._layer import Layer, total_counters
from ._library import ModelHandle, checked, encoded_path, int64, library
from ._options import (
    CacheKey,
    Options,
    cache_key,
    device_cache_key,
    new_cache,
    to_struct,
    without_trace,
)
from ._residual import Residual
from ._resource import Resource


class Model(Resource[ModelHandle]):
    """A checkpoint's headers, from `moekit.open`. Its layers stay usable after it is closed.

    Its attributes are `path`, `family`, `container`, `layer_count` and `moe_layers`. A pickled
    model or layer leaves out its `trace`, so that a worker does not replace its parent's.
    """

    def __init__(self, path: str | os.PathLike[str], **options: Unpack[Options]) -> None:
        to_struct(options)
        if packed := options.get("packed"):  # layers may be made in another working folder
            options["packed"] = os.path.abspath(packed)
        name, handle = encoded_path(path), ModelHandle()
        checked(library.moekit_model_open, name, handle)
        self._hold(handle, options)
        self._caches: dict[CacheKey, Cache] = {}
        self._device_caches: dict[tuple[str, int], DeviceCache] = {}
        self._layers: weakref.WeakSet[Layer] = weakref.WeakSet()
        self._reserve = 0
        self.path = Path(os.fsdecode(name)).absolute()
        self.container: str = library.moekit_model_container(handle).decode()
        self.family: str = library.moekit_model_family(handle).decode()
        self.layer_count: int = library.moekit_model_layer_count(handle)
        self.moe_layers = tuple(
            index
            for index in range(self.layer_count)
            if library.moekit_model_is_moe_layer(handle, index)
        )
        if notice := library.moekit_model_notice(handle):
            warnings.warn(f"{self.path}: {notice.decode()}", stacklevel=2)

    @property
    def cache(self) -> Cache | None:
        """The cache that the model's options ask for, or None."""
        return self._cache_for(self._options)

    @property
    def counters(self) -> Counters:
        """The sum over its layers that are still open, with a budget or without."""
        with _fork.lock:
            layers = list(self._layers)
        return total_counters(layer for layer in layers if layer._held is not None)

    @property
    def packed(self) -> Path | None:
        """The packed file that the model's options lead to, or None."""
        return _packing.find(self._handle, self._options)

    def pack(
        self,
        output: str | os.PathLike[str],
        *,
        imatrix: str | os.PathLike[str] | None = None,
        **options: Unpack[Options],
    ) -> _packing.PackReport:
        """Writes a packed file, as `moekit pack` does. After Ctrl-C, the same call goes on.

        Of the options, which override the model's, `quantize`, `codebooks` and `threads` count.
        """
        return _packing.pack(self._handle, output, imatrix, self._options | options)

    def _cache_for(self, options: Options) -> Cache | None:
        """Layers that ask for the same cache share it."""
        key = cache_key(options)
        with _fork.lock:
            if key is not None and key not in self._caches:
                self._check_trace_is_free(key[2])
                self._caches[key] = new_cache(key, self._reserve)
        return options.get("cache") if key is None else self._caches[key]

    @property
    def device_cache(self) -> DeviceCache | None:
        """The cache on a device that the model's options ask for, or None."""
        return self._device_cache_for(self._options)

    def _device_cache_for(self, options: Options) -> DeviceCache | None:
        if (key := device_cache_key(options)) is None:
            return cast(DeviceCache | None, options.get("device_cache"))
        device, size = key
        with _fork.lock:
            if key not in self._device_caches:
                reserve = self._device_reserve(device)
                self._device_caches[key] = DeviceCache(device, size or None, reserve=reserve)
            return self._device_caches[key]

    def _device_reserve(self, device: str) -> int:
        return 0

    def _check_trace_is_free(self, trace: str | os.PathLike[str] | None) -> None:
        taken = {os.path.realpath(other) for _, _, other in self._caches if other is not None}
        if trace is not None and os.path.realpath(trace) in taken:
            raise ValueError(
                f"{trace} already gets the trace of layers with another memory or profile, and "
                "this one would replace it; give this layer another trace, or trace=None"
            )

    def close(self) -> None:
        """Also saves its caches' files. A cache is freed with the last of its layers."""
        super().close()
        caches, self._device_caches = self._caches, {}
        self._caches = {key: cache._closed_copy() for key, cache in caches.items()}
        for cache in caches.values():
            cache._save_if_used()

    def _layers_beside(self, indices: list[int], reserve: int) -> list[Layer]:
        """Bare layers for a host that needs `reserve` bytes. They stream if both do not fit."""
        self._reserve = reserve
        cluster, memory = self._options.get("cluster"), self._options.get("memory")
        if cluster and self._options.get("cache") is None and not to_bytes(memory):
            self._options = self._options | {"memory": cluster._budget(reserve)}
        layers = [Layer._from_model(self, index, self._options, bare=True) for index in indices]
        needed = sum(layer.info.packed_bytes for layer in layers)
        if self.cache is not None or needed <= library.moekit_automatic_budget(reserve):
            return layers
        layers.clear()
        self._options = self._options | {"memory": "auto"}
        return [Layer._from_model(self, index, self._options, bare=True) for index in indices]

    def describe(self, index: int) -> _info.LayerInfo:
        """Describes a layer as the checkpoint stores it. Only the headers are read."""
        struct = _structs.LayerInfo()
        checked(library.moekit_model_describe_layer, self._handle, int64(index), struct)
        return _info.from_struct(struct)

    def layer(self, index: int, **options: Unpack[Options]) -> Layer:
        """A new layer, which reads each expert on its first use. Options override the model's."""
        return Layer._from_model(self, int64(index), self._options | options)

    def residual(self, index: int, **options: Unpack[Options]) -> Residual:
        """The residual streams around a layer, in the families that have them."""
        return Residual._from_model(self._handle, int64(index), self._options | options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self._options)

    def __repr__(self) -> str:
        return f"<moekit.Model {self.family}, {len(self.moe_layers)} MoE layers, {self.path}>"


class HostedModel(Model):
    """For a host that takes only the routed experts, and deals with any adapter itself."""

    def __init__(self, path: str | os.PathLike[str], **options: Unpack[Options]) -> None:
        super().__init__(path, **options)
        library.moekit_model_leave_adapter_to_host(self._handle)

    def _device_reserve(self, device: str) -> int:
        """The host's KV cache goes on growing after the first call has sized the experts' cache."""
        return _device.device_info(device).memory // 8

    def _change_device(self, options: Options) -> None:
        """For later layers. A copy of the model keeps the earlier ones, and their caches."""
        self._options = self._options | options
        self._device_caches, self._layers = {}, weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self._options, HostedModel)


def _reopen(path: Path, options: Options, kind: type[Model] = Model) -> Model:
    return kind(path, **without_trace(options))


def open(
    path: str | os.PathLike[str],
    *,
    subfolder: str = "",
    filename: str | None = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    **options: Unpack[Options],
) -> Model:
    """Opens a GGUF file, a checkpoint folder or a file in one, or a Hugging Face model id.

    An id may go on to name a GGUF file, as in "owner/name/model.gguf". The options become
    the defaults of the model's layers.

    A name of the form "owner/name" is an id unless it exists on disk. Only the files of the one
    checkpoint that `subfolder` and `filename` select are downloaded. `revision`, `cache_dir`,
    `token` and `local_files_only` are as in huggingface_hub.
    """
    to_struct(options)  # before a long download
    path = _hub.locate(
        path,
        subfolder,
        filename,
        revision=revision,
        cache_dir=cache_dir,
        token=token,
        local_files_only=local_files_only,
    )
    return Model(path, **options)
