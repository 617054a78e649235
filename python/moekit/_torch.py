"""Conversions between tensors and arrays. It imports torch, so it is imported on first use."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from ._errors import UnsupportedError

threads = torch.get_num_threads
_unpack_dual: Any = forward_ad.unpack_dual  # which has no annotations

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_on_cpu(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        raise UnsupportedError(f"{name} is on {tensor.device}, and must be on the CPU")


def check_storage(name: str, tensor: torch.Tensor) -> None:
    """Sharding and offloading free a parameter by resizing its storage, which leaves its shape."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + last + 1) * tensor.itemsize
    held = tensor.untyped_storage().nbytes()
    if held < needed and tensor.numel():
        raise ValueError(f"{name} needs {needed} bytes, but its storage has been resized to {held}")


def _refuse_tangent(value: object) -> None:
    """Detaching a dual tensor would drop its tangent silently, even under no_grad."""
    if isinstance(value, torch.Tensor) and _unpack_dual(value).tangent is not None:
        raise NotImplementedError("moekit has no forward-mode AD; use backward() instead")


def detached(name: str, tensor: torch.Tensor) -> torch.Tensor:
    _refuse_tangent(tensor)
    check_on_cpu(name, tensor)
    return tensor.detach()


def values(name: str, tensor: torch.Tensor) -> NDArray[Any]:
    """The tensor as an array on the host. Floats become float32, since NumPy lacks some of torch's
    dtypes."""
    _refuse_tangent(tensor)
    if tensor.is_meta:
        raise UnsupportedError(f"{name} is on meta, and so has no values")
    tensor = tensor.detach().cpu()
    array: NDArray[Any] = (tensor.float() if tensor.is_floating_point() else tensor).numpy(
        force=True
    )
    return array


def stored(name: str, tensor: torch.Tensor) -> tuple[NDArray[Any], str]:
    """A view of the tensor's own memory, and the name of its dtype."""
    tensor = detached(name, tensor)
    check_storage(name, tensor)
    tensor = tensor.resolve_neg()
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype == "bfloat16" or dtype.startswith(("float8", "float4")):
        tensor = tensor.view(_INTEGERS[tensor.element_size()])
    return tensor.numpy(), dtype


def needs_gradient(values: Sequence[object]) -> bool:
    """Whether autograd must record a call on these values. Refuses forward-mode AD."""
    for value in values:
        _refuse_tangent(value)
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in values)


def no_backward() -> NotImplementedError:
    return NotImplementedError(
        "this call of moekit has no backward pass. Routing and Linear have one, and so do a Layer "
        "and its logits, route and experts, but not with resident_bonus, skip_below, a cluster or "
        "a device without a device_cache"
    )


class _NoBackward(torch.autograd.Function):
    """Lets inference run outside no_grad, but raises in backward instead of losing a gradient."""

    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        return results[0]  # passed in a list, so that autograd does not treat it as an input

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise no_backward()


def without_backward(tensor: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    if tensor.is_floating_point() and needs_gradient(inputs):
        tensor = _NoBackward.apply([tensor], *inputs)
    return tensor


def result(
    array: NDArray[Any], inputs: Sequence[torch.Tensor], device: torch.device, dtype: Any = None
) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return without_backward(tensor.to(dtype or tensor.dtype).to(device), inputs)


def autocast(y: torch.Tensor) -> torch.Tensor:
    """In the dtype that one of torch's own matmuls would have given."""
    kind = y.device.type
    if y.dtype == torch.float64 or not torch.amp.autocast_mode.is_autocast_available(kind):
        return y
    return y.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else y


def check_out(out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
    if needs_gradient([out, *inputs]):
        raise ValueError("out cannot be used with tensors that need a gradient; use no_grad()")


def fill(out: torch.Tensor, array: NDArray[Any]) -> None:
    if array.ctypes.data == out.data_ptr():
        torch.autograd.graph.increment_version(out)
    else:
        out.copy_(torch.from_numpy(array))
