"""The state of a layer, for the modules that `Layer` itself is built on."""

from typing import Any

from ._call import Call
from ._info import LayerInfo
from ._library import LayerHandle, checked
from ._resident import Rule
from ._resource import Resource


class LayerBase(Resource[LayerHandle]):
    _info: LayerInfo
    _rule: Rule
    _device: tuple[str, int] | None  # its kind and index
    _gain_shapes: dict[str, tuple[int, ...]]  # of the norms that the caller gave

    @property
    def info(self) -> LayerInfo:
        return self._info

    def _is_beside(self, x: Any) -> bool:
        """False for a CUDA tensor that is not on the layer's device, and so goes by the host."""
        return not x.is_cuda or self._device == ("cuda", x.device.index)

    def _run(self, function: Any, call: Call[Any], *arguments: object) -> None:
        """Calls a C function whose first two parameters are the layer and a workspace."""
        checked(function, self._handle, call.workspace(self._options), *arguments)
