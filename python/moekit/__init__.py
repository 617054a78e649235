"""The Mixture-of-Experts layer, on NumPy arrays and torch tensors.

    layer = moekit.open(path).layer(3)
    y = layer(x)

An object that owns weights is freed with its last reference, by `close()`, or at the end of a
`with` block. An `out=` argument takes a float array or tensor of the result's shape, and may be the
input. Other libraries' arrays are read in place through DLPack.

The names of release 0.1, such as `slots` for `top_k` and `width` for `intermediate_size`, still
work. `dataclasses.asdict` and `vars` give those names, so that existing programs find their keys.
"""

import importlib
from typing import TYPE_CHECKING

from . import _library, ops
from ._cache import Cache, Counters
from ._cluster import Cluster, ClusterInfo
from ._device import DeviceInfo, device_info
from ._device_cache import DeviceCache, DeviceCounters
from ._errors import DeviceError, UnsupportedError
from ._info import LayerInfo
from ._layer import Layer
from ._library import instruction_sets
from ._linear import Linear
from ._matrix import Matrix
from ._mlp import Mlp, MlpInfo, MlpTape
from ._model import Model
from ._model import open as open
from ._norm import Norm
from ._options import Options
from ._packing import PackReport
from ._resident import Departure, RoutingStats
from ._residual import Residual, ResidualInfo
from ._routing import Routing
from ._serve import serve
from ._tape import Tape

# Without `open`, so that a star import leaves the built-in alone.
__all__ = [
    "Cache",
    "Cluster",
    "ClusterInfo",
    "Counters",
    "Departure",
    "DeviceCache",
    "DeviceCounters",
    "DeviceError",
    "DeviceInfo",
    "Layer",
    "LayerInfo",
    "Linear",
    "Matrix",
    "Mlp",
    "MlpInfo",
    "MlpTape",
    "Model",
    "Norm",
    "Options",
    "PackReport",
    "Residual",
    "ResidualInfo",
    "Routing",
    "RoutingStats",
    "Tape",
    "UnsupportedError",
    "device_info",
    "instruction_sets",
    "ops",
    "serve",
]
__version__: str = _library.library.moekit_version().decode()

if TYPE_CHECKING:
    from . import torch as torch
    from . import transformers as transformers
else:

    def __getattr__(name):
        # On first use, since importing torch and transformers takes seconds.
        if name in ("torch", "transformers"):
            return importlib.import_module("moekit." + name)
        raise AttributeError(f"module 'moekit' has no attribute {name!r}")
