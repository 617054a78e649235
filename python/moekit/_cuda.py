"""Calls on CUDA tensors: queued on torch's current stream, with no copy to the host.

It is imported only once such a tensor has been seen. It takes CPU tensors too, as host arrays,
which is how it is tested without a GPU.
"""

import threading
from ctypes import pointer
from typing import Any

import torch

from . import _structs, _torch
from ._call import check_shape
from ._layer_base import LayerBase
from ._library import ResidualHandle, WorkspaceHandle, checked, library

# The kernels read and write these as they are. The numbers are those of moekit_format.
_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


class _Local(threading.local):
    def __init__(self) -> None:
        self.workspaces: dict[tuple[torch.device, int], WorkspaceHandle] = {}


_local = _Local()


def _workspace(device: torch.device, stream: int) -> WorkspaceHandle:
    """A workspace is busy until its stream has done the work, so each stream has one."""
    if (device, stream) not in _local.workspaces:
        handle = WorkspaceHandle()
        checked(library.moekit_workspace_create, handle)
        _local.workspaces[device, stream] = handle
    return _local.workspaces[device, stream]


class _Call:
    def __init__(
        self, layer: LayerBase, x: torch.Tensor, *trailing: int, widen: bool = False
    ) -> None:
        self.layer, self.device = layer, x.device
        self.leading = tuple(x.shape[: -len(trailing)])
        self.inputs: list[torch.Tensor] = []
        self.arrays: dict[str, torch.Tensor] = {}
        self.dtype = x.dtype if x.dtype in _FORMATS and not widen else torch.float32
        self.take("x", x, self.dtype, *trailing)

    def take(self, name: str, value: Any, dtype: torch.dtype, *trailing: int | None) -> None:
        """Does nothing for None."""
        if value is None:
            return
        tensor = torch.as_tensor(value, device=self.device)
        if tensor.is_floating_point() != dtype.is_floating_point:
            kind = "floats" if dtype.is_floating_point else "integers"
            raise TypeError(f"{name} must hold {kind}, not {tensor.dtype}")
        check_shape(name, tuple(tensor.shape), (*self.leading, *trailing))
        self.inputs.append(tensor)
        if tensor.dtype == torch.int64:  # an id that is out of range must stay so
            tensor = tensor.clamp(-2, 2**31 - 1)
        self.arrays[name] = tensor.detach().resolve_neg().to(dtype).contiguous()

    def make(self, name: str, dtype: torch.dtype, *trailing: int) -> None:
        self.arrays[name] = torch.empty((*self.leading, *trailing), dtype=dtype, device=self.device)

    def make_output(self, out: Any) -> None:
        """A result that is bound for an `out` of another type must not be rounded twice."""
        same = out is None or getattr(out, "dtype", None) == self.dtype
        self.make("y", self.dtype if same else torch.float32, self.layer.info.hidden)

    def run(self, **fields: Any) -> None:
        on_cuda, rule = self.device.type == "cuda", self.layer._rule
        stream = torch.cuda.current_stream(self.device).cuda_stream if on_cuda else 0
        stats = _structs.RoutingStats()
        if rule.is_on and not fields.get("routed"):
            fields["rule"] = pointer(rule.struct)
            if not (on_cuda and torch.cuda.is_current_stream_capturing()):
                fields["routing_stats"] = pointer(stats)
        call = _structs.DeviceCall(
            stream=stream,
            tokens=torch.Size(self.leading).numel(),
            on_host=not on_cuda,
            x_format=_FORMATS[self.dtype],
            y_format=_FORMATS[self.arrays.get("y", self.arrays["x"]).dtype],
            **{name: _structs.DeviceArray(each.data_ptr()) for name, each in self.arrays.items()},
            **fields,
        )
        workspace = _workspace(self.device, stream)
        checked(library.moekit_device_forward, self.layer._handle, workspace, call)
        if "routing_stats" in fields:
            rule.count(stats)

    def activations(self, name: str, out: Any) -> torch.Tensor:
        result = self.arrays[name]
        if out is None:
            return _torch.without_backward(result, self.inputs).to(self.inputs[0].dtype)
        if not isinstance(out, torch.Tensor) or not out.is_floating_point():
            raise TypeError("out must be a tensor of floats")
        _torch.check_out(out, self.inputs)
        check_shape("out", tuple(out.shape), tuple(result.shape))
        return out.copy_(result)


def forward(layer: LayerBase, x: torch.Tensor, token_ids: Any, out: Any) -> torch.Tensor:
    call = _Call(layer, x, layer.info.hidden)
    call.take("token_ids", token_ids, torch.int32)
    call.make_output(out)
    call.run()
    return call.activations("y", out)


def route(layer: LayerBase, x: torch.Tensor, token_ids: Any) -> tuple[torch.Tensor, torch.Tensor]:
    call = _Call(layer, x, layer.info.hidden)
    call.take("token_ids", token_ids, torch.int32)
    call.make("ids", torch.int32, layer.info.top_k)
    call.make("weights", torch.float32, layer.info.top_k)
    call.run()
    return call.arrays["ids"], _torch.without_backward(call.arrays["weights"], call.inputs)


def experts(
    layer: LayerBase, x: torch.Tensor, ids: Any, weights: Any, part: int, out: Any
) -> torch.Tensor:
    """`ids` is None for the shared expert alone."""
    call, top_k = _Call(layer, x, layer.info.hidden), 0
    if ids is not None:
        call.take("ids", ids, torch.int32, None)
        top_k = call.arrays["ids"].shape[-1]
        call.take("weights", weights, torch.float32, top_k)
    call.make_output(out)
    call.run(routed=True, top_k=top_k, part=part)
    return call.activations("y", out)


def around(
    residual: ResidualHandle,
    split: tuple[int, int],
    layer: LayerBase,
    streams: torch.Tensor,
    token_ids: Any,
    out: Any,
) -> torch.Tensor:
    """Runs the layer within its residual. `split` is the number of streams and the hidden size."""
    trailing = split if streams.shape[-2:] == split else [split[0] * split[1]]
    call = _Call(layer, streams, *trailing, widen=True)
    if call.arrays["x"].data_ptr() == streams.data_ptr():  # C updates them in place
        call.arrays["x"] = call.arrays["x"].clone()
    call.take("token_ids", token_ids, torch.int32)
    call.run(residual=residual)
    return call.activations("x", out)
