"""Puts a loaded model on torch's devices, and lets its experts follow into a cache there.

transformers always loads onto the CPU here. Placing the model afterwards means that accelerate sees
its real sizes, without the experts.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from .. import _device
from .._errors import DeviceError, UnsupportedError
from .._layer import Layer
from .._options import Options
from ._methods import Method
from ._modules import Experts

_AUTOMATIC = ("auto", "sequential", "balanced", "balanced_low_0")
_ON_A_DEVICE = ("fast", "f32")  # the precisions
DeviceMap = str | dict[str, Any]


def checked_map(device_map: Any) -> DeviceMap | None:
    """One of the automatic kinds, a place for each module, or None if all stays on the CPU."""
    if device_map is None or device_map in _AUTOMATIC:
        return device_map if torch.accelerator.is_available() else None
    places = device_map if isinstance(device_map, dict) else {"": device_map}
    if "disk" in places.values():
        raise UnsupportedError("a device_map cannot name the disk: `memory` streams the experts")
    try:
        kinds = {torch.device(place).type for place in places.values()}
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device_map must be {_AUTOMATIC}, or name devices: {error}") from None
    return places if kinds != {"cpu"} else None


def _infer_map(model: Any, kind: str, max_memory: Any) -> dict[str, Any]:
    """The kind "auto" prefers the current device alone, since the experts' cache is on one."""
    from accelerate import infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    module = torch.get_device_module()
    if max_memory is None and not hasattr(module, "mem_get_info"):  # it shares the host's memory
        return {"": torch.accelerator.current_accelerator()}
    if max_memory is None and kind == "auto":
        current = module.current_device()
        if model.get_memory_footprint() < 0.9 * module.mem_get_info(current)[0]:
            return {"": current}
    whole = {"no_split_module_classes": list(model._no_split_modules or ())}
    if kind.startswith("balanced"):
        max_memory = get_balanced_memory(model, max_memory, low_zero=kind != "balanced", **whole)
    places: dict[str, Any] = infer_auto_device_map(model, max_memory, **whole)
    if "disk" in places.values():
        raise MemoryError("even without its experts, the model does not fit in max_memory")
    return places


def place(model: Any, device_map: DeviceMap, max_memory: Any) -> None:
    is_given = isinstance(device_map, dict)
    places: Any = device_map if is_given else _infer_map(model, str(device_map), max_memory)
    if len(set(places.values())) == 1:
        model.to(torch.device(next(iter(places.values()))))
    else:
        from accelerate import dispatch_model

        dispatch_model(model, places, skip_keys=model._skip_keys_device_placement)
    if model.use_kernels:  # the loader chose its kernels for the CPU
        model.set_use_kernels(True)


def drivable(device: torch.device) -> str | None:
    """moekit's name for a torch device, if it has one. torch calls ROCm's devices "cuda" too."""
    return str(device) if device.type == "cuda" and not torch.version.hip else None


def _openable(device: torch.device) -> str | None:
    name = drivable(device)
    try:
        return name if name and _device.handle_of(name) else None
    except (DeviceError, UnsupportedError) as error:
        warnings.warn(f"the experts stay on the CPU: {error}", stacklevel=2)
        return None


def _move_experts(model: Any, device: torch.device, size: int | str) -> None:
    """A layer's device is fixed, so this makes new layers, which read the checkpoint again."""
    source, name = model.moekit, _openable(device)
    if (name or "cpu") == source._options.get("device", "cpu"):
        return
    source._change_device(Options(device=name or "cpu", device_cache=name and size))
    modules = [module for module in model.modules() if isinstance(module, Experts)]
    origins = {module.layer: module.layer._origin for module in modules}
    layers = {
        old: Layer._from_model(source, origin[1], source._options, bare=True) if origin else old
        for old, origin in origins.items()
    }
    for module in modules:
        module.layer = layers[module.layer]
        module.prefetched = module.prefetched and layers[module.prefetched]


def _apply(model: Any, size: int | str, function: Callable[..., Any], recurse: bool = True) -> Any:
    """Every way of moving a module ends in its `_apply`."""
    type(model)._apply(model, function, recurse)
    follow(model, size)
    return model


def follow(model: Any, size: int | str) -> None:
    """Gives the experts a cache of that size on the model's first GPU, now and after any move."""
    if model.moekit is None or model.moekit._options.get("precision", "fast") not in _ON_A_DEVICE:
        return
    model._apply = Method(model, _apply, size)
    devices = (each.device for each in model.parameters() if not (each.is_cpu or each.is_meta))
    _move_experts(model, next(devices, torch.device("cpu")), size)


def load_experts(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, Experts):
            module.layer._load_routed()
