"""Replaces a model's routed experts with moekit's, in one step before loading and one after.

moekit reads the experts from the files if it knows the family. Otherwise transformers loads them,
and moekit packs them afterwards.
"""

import os
from operator import attrgetter
from typing import Any

import torch

from .. import _families
from .._errors import UnsupportedError
from .._in_place import matrices
from .._layer import Layer
from .._model import HostedModel
from .._options import Options
from . import _activations, _discovery, _interface, _modules
from ._discovery import Found

_NEED_THE_FILES = ("cache", "cluster", "device_cache", "memory", "packed", "profile", "trace")


def no_experts(model_type: object) -> UnsupportedError:
    return UnsupportedError(
        f"moekit finds no experts to run in the model type {model_type!r}: it looks for modules "
        "that use transformers' experts interface"
    )


def _check_agreement(name: str, found: Found, layer: Layer) -> None:
    """moekit reads config.json itself, and so does not see what the caller overrides."""
    info, findings = layer.info, found.findings
    sizes = info.experts, info.hidden, info.intermediate_size
    if findings.sizes != sizes:
        raise UnsupportedError(f"{name} has the sizes {findings.sizes}, but the checkpoint {sizes}")
    if not _activations.is_that_of(layer, findings.activation):
        raise UnsupportedError(
            f"{name} computes {findings.keywords}, which is not the checkpoint's "
            f"{info.activation} with limit {info.limit}"
        )


def _take_parameter(module: torch.nn.Module, name: str) -> tuple[Any, str, Any]:
    path, _, attribute = name.rpartition(".")
    owner = module.get_submodule(path)
    return owner, attribute, owner._parameters.pop(attribute, None)


class Replacement:
    def __init__(self, model: Any, files: list[str], options: Options) -> None:
        self._model, self._files, self._options = model, files, options
        self._found = _discovery.find_experts(model)
        if not self._found:
            raise no_experts(model.config.model_type)
        model.moekit = None
        configs = model.config, model.config.get_text_config()
        if any(_families.can_open(config.model_type) for config in configs):
            _discovery.number_layers(model, self._found)
        own = {name: each for name, each in self._found.items() if each.tied_to is None}
        self._read = {name: each.index for name, each in own.items() if each.index is not None}
        self._packed = {name: each for name, each in own.items() if each.index is None}
        self._layers: dict[str, Layer] = {}
        if self._read:
            model.moekit = HostedModel(files[0], **options)
        for name in _NEED_THE_FILES:
            if options.get(name) not in (None, False) and not self._read:
                raise self._not_read_here(name)
        if not all(_interface.is_used_by(each.module) for each in self._packed.values()):
            raise self._not_read_here("this class of experts")

    def _not_read_here(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{what} needs experts that moekit reads from the files itself, which it cannot for "
            f"{next(iter(self._packed))} of the model type {self._model.config.model_type!r}"
        )

    def require_routers(self, option: str) -> None:
        """For the options under which moekit routes, from the input that the experts get."""
        if self._packed:
            raise self._not_read_here(option)
        for name, index in self._read.items():
            info = self._model.moekit.describe(index)
            other_input = info.latent_size or info.has_router_norm or info.has_input_norm
            if other_input or info.weight_on_input or info.identity_experts or info.fixed_experts:
                raise UnsupportedError(
                    f"{option} does not work for {name}, since the model does part of the layer's "
                    "work between its router and these experts"
                )

    def before_loading(self, packs_dense: bool) -> None:
        """Makes the layers that moekit reads, and hides their weights from the loader."""
        if self._read:
            reserve = self._other_bytes() * (1 if packs_dense else 2)  # torch may widen them
            layers = self._model.moekit._layers_beside(list(self._read.values()), reserve)
            self._layers = dict(zip(self._read, layers, strict=True))
        for name, found in self._found.items():
            if layer := self._layers.get(found.tied_to or name):
                _check_agreement(name, found, layer)
            for weight in found.weights if name not in self._packed else ():
                # It stays as a plain tensor on the meta device, which the model may initialise.
                owner, attribute, parameter = _take_parameter(found.module, weight)
                setattr(owner, attribute, parameter.detach())
                self._model.all_tied_weights_keys.pop(f"{name}.{weight}", None)

    def _other_bytes(self) -> int:
        source = self._model.moekit
        experts = source.describe(source.moe_layers[0]).bytes * len(source.moe_layers)
        return int(max(0, sum(map(os.path.getsize, self._files)) - experts))

    def will_pack(self, parameter: str) -> bool:
        name, _, weight = parameter.rpartition(".")
        return name in self._packed and weight in self._packed[name].weights

    def _pack(self, found: Found) -> Layer:
        views = _interface.split(found.module, _interface.parameters_of(found.module))
        options = {k: v for k, v in self._options.items() if k not in _NEED_THE_FILES}
        if self._options.get("device_cache") is not None:  # which is for the other layers
            options.pop("device", None)
        return Layer(**matrices(views), **found.findings.keywords, **options)  # type: ignore[arg-type]

    def after_loading(self, prefetch: bool) -> None:
        last: _modules.Experts | None = None
        for name, found in sorted(self._found.items(), key=lambda item: bool(item[1].tied_to)):
            if name in self._packed:
                self._layers[name] = self._pack(found)
            layer = self._layers[found.tied_to or name]
            if last is not None and prefetch and not layer.info.vocabulary:
                last.prefetched = layer
            last = self._stand_in(name, found, layer)

    def _stand_in(self, name: str, found: Found, layer: Layer) -> _modules.Experts:
        count = sum(attrgetter(weight)(found.module).numel() for weight in found.weights)
        for weight in found.weights:
            owner, attribute, _ = _take_parameter(found.module, weight)
            vars(owner).pop(attribute, None)
        has_norm = _interface.has_output_norm(found.module)
        experts = (
            _modules.NormedExperts(layer, found.module) if has_norm else _modules.Experts(layer)
        )
        experts.parameter_count = count
        self._model.set_submodule(name, experts)
        if type(found.module).__name__ == "Llama4TextExperts":
            from . import _llama4  # which imports that model's code

            self._model.get_submodule(name.rpartition(".")[0]).__class__ = _llama4.Moe
        return experts
