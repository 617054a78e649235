"""Devices by name. Each is opened once, and stays open."""

import functools
import sys
from dataclasses import dataclass

from . import _structs
from ._errors import UnsupportedError
from ._library import DeviceHandle, checked, library
from ._renamed import old_attributes


@old_attributes(few_tokens="gemv_tokens", tiled_tokens="gemm_tokens")
@dataclass(frozen=True)
class DeviceInfo:
    """What a device is, and what moekit has done on it."""

    name: str
    memory: int
    held_bytes: int
    launches: int
    allocations: int
    uploads: int
    downloads: int
    gemv_tokens: int  # tokens that the experts' GEMV kernels have computed
    gemm_tokens: int  # and those that the GEMM kernels have
    cpu_requests: int  # pairs of a token and an expert that `device_memory` left to the CPU
    # Those of the tokens above that took the CUDA back end's kernels, not the portable ones.
    mma_gemv_tokens: int = 0
    mma_gemm_tokens: int = 0
    wgmma_tokens: int = 0


def parse(device: object) -> tuple[_structs.DeviceKind, int] | None:
    """The kind and index of a name or a torch.device; None for the CPU.

    A bare "cuda" is torch's current device, which is the first until torch has started CUDA.
    """
    if str(device) == "cpu":
        return None
    torch = sys.modules.get("torch")
    if str(device) == "cuda" and torch is not None and torch.cuda.is_initialized():
        return "cuda", torch.cuda.current_device()
    options = _structs.DeviceOptions()
    try:
        checked(library.moekit_parse_device, str(device).encode().replace(b"\0", b"?"), options)
    except ValueError as error:
        raise UnsupportedError(str(error)) from None
    return _structs.name_of(_structs.DeviceKind, options.kind), options.index


@functools.cache
def _open(kind: _structs.DeviceKind, index: int) -> DeviceHandle:
    handle, number = DeviceHandle(), _structs.value_of(_structs.DeviceKind, kind, "device")
    checked(library.moekit_device_open, _structs.DeviceOptions(kind=number, index=index), handle)
    return handle


def handle_of(device: object) -> DeviceHandle | None:
    parsed = parse(device)
    return None if parsed is None else _open(*parsed)


def device_info(device: object) -> DeviceInfo:
    """Of "cuda", "opencl:1" and the like. Raises DeviceError if there is no such device."""
    handle, struct = handle_of(device), _structs.DeviceInfo()
    if handle is None:
        raise ValueError("the CPU is no device")
    library.moekit_device_describe(handle, struct)
    values = struct.values() | {"name": struct.name.decode(errors="replace")}
    del values["context"]
    return DeviceInfo(**values)
