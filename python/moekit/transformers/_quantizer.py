"""Hooks into transformers' loader, to keep it from reading the weights that moekit reads."""

import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._errors import UnsupportedError
from .._options import Options
from . import _adapters, _counting, _dense, _ngrams, _targets, _versions
from ._replacement import Replacement
from ._stored import SCALE_NAMES, Catalog, StoredMatrix, not_floats
from ._targets import Target

_READ_HERE = {
    r"\.experts\.",
    r"\.ngram_embedding\.",
    rf"\.({'|'.join(SCALE_NAMES)}|input_scale|activation_scale)$",
}
# Vision towers only run large batches, which torch does well. GLM's indexer reads its `weight`.
_STAYS_IN_TORCH = re.compile(
    r"(^|\.)(visual|vision_model|vision_tower|audio_tower|weights_proj)(\.|$)"
)
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@register_quantization_config("moekit")
class Request(QuantizationConfigMixin):
    method = "moekit"

    def __init__(
        self, options: Options, packs_dense: bool, prefetch: bool, stored_as: dict[str, Any] | None
    ):
        self.quant_method = self.method
        self.options, self.packs_dense, self.stored_as = options, packs_dense, stored_as
        self.prefetch = prefetch

    def to_dict(self) -> dict[str, Any]:
        """For the loader's log, which cannot print every option."""
        return {"quant_method": self.quant_method}


@dataclass(frozen=True)
class _Deferred:
    stored: StoredMatrix
    stored_dtype: torch.dtype
    dtype: torch.dtype  # the model's own


class TakesExperts:
    """What the quantisers for safetensors and for GGUF have in common."""

    _request: Request

    def _take_experts(self, model: Any, files: list[str]) -> None:
        request = self._request
        self._replacement = Replacement(model, files, request.options)
        if request.prefetch:
            self._replacement.require_routers("prefetch")
        if request.options.get("resident_bonus") or request.options.get("skip_below"):
            self._replacement.require_routers("resident_bonus or skip_below")
        self._replacement.before_loading(request.packs_dense)

    def _finish(self, model: Any) -> None:
        self._replacement.after_loading(self._request.prefetch)
        del self._replacement, self._request
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                module.hf_quantizer = self  # so that no part saves itself without its experts
        model.is_quantized = False  # which would forbid float() and half()
        model.eval()
        vars(model.config).pop("quantization_config", None)
        _counting.count_packed_weights(model)
        _adapters.intercept(model)

    def is_serializable(self) -> bool:
        logging.get_logger("transformers").warning(
            "This model's experts are packed in moekit and are not parameters, so it cannot be "
            "saved whole. Keep the checkpoint that it came from, and save an adapter or its "
            "state_dict()."
        )
        return False

    @property
    def is_trainable(self) -> bool:
        return True


@register_quantizer("moekit")
class Quantizer(TakesExperts, HfQuantizer):
    def __init__(self, request: Request, **keywords: Any) -> None:
        # Each release has its own rule for the dtypes of a pre-quantised model's tensors.
        super().__init__(request, **keywords | {"pre_quantized": False})
        self._request = request
        self._deferred: dict[str, _Deferred] = {}
        self._targets: dict[str, Target] = {}

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **keywords: Any
    ) -> None:
        request, self._model = self._request, model
        self._take_experts(model, checkpoint_files)
        self._catalog = Catalog(checkpoint_files, request.stored_as)
        _ngrams.replace_tables(model, self._catalog)
        self._replaceable = {
            f"{name}.weight"
            for name, module in model.named_modules()
            if request.packs_dense
            and type(module) in (nn.Linear, nn.Embedding)
            and not _STAYS_IN_TORCH.search(name)
        }
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *_READ_HERE}

    def update_weight_conversions(self, conversions: list[Any], *model: Any) -> list[Any]:
        """The loader shows here how it will rename tensors, just before it reads them."""
        self._targets = _targets.find(self._model, self._catalog.kinds, conversions)
        state = self._model.state_dict(keep_vars=True)
        dtypes = {name: tensor.dtype for name, tensor in state.items()}  # before any changes
        for key, target in self._targets.items():
            self._prepare(key, target, state[target.names[0]], dtypes[target.names[0]])
        return conversions

    def _prepare(self, key: str, target: Target, empty: torch.Tensor, dtype: torch.dtype) -> None:
        """The loader casts to the dtype of the model's `empty` tensor. If that is the stored one,
        it leaves an untouched view of the file."""
        name, kind = target.names[0], self._catalog.kinds[key]
        is_fp8 = kind == "F8_E4M3" and not target.is_converted and empty.ndim == 2
        if dtype.is_floating_point and not is_fp8 and kind not in (*_FLOATS, "F64"):
            raise not_floats(key, kind)
        stored = torch.float8_e4m3fn if is_fp8 else _FLOATS.get(kind)
        if stored is None:
            return
        if is_fp8 or (not target.is_converted and name in self._replaceable):
            self._deferred[name] = _Deferred(self._catalog.find(key, is_fp8), stored, dtype)
        elif not self._replacement.will_pack(name):
            return
        empty.data = empty.data.to(stored)

    def _check_tensors_were_used(self, model: Any) -> None:
        """An untested loader may read files in another way than `_targets` expects. It would then
        cast FP8 weights to floats without their scales, and say nothing."""
        expected = {name for target in self._targets.values() for name in target.names}
        state = model.state_dict(keep_vars=True)
        filled = {id(state[name]) for name in expected if name in state}
        has_fp8 = "F8_E4M3" in self._catalog.kinds.values()
        doubts = [
            f"{name} has no known source in the checkpoint"
            for name, parameter in model.named_parameters()
            if has_fp8 and id(parameter) not in filled
        ]
        for name, deferred in self._deferred.items():
            loaded, stored = state.get(name), deferred.stored.weights
            if loaded is None or not loaded[:1].equal(stored.read()[:1].to(loaded.dtype)):
                doubts.append(f"{name} did not get the values of {stored.key!r}")
        used = {each.stored.scales.key for each in self._deferred.values() if each.stored.scales}
        for key in self._targets:
            for scale in (key.removesuffix("weight") + name for name in SCALE_NAMES):
                if scale in self._catalog.kinds and not (scale in used or scale in self._targets):
                    doubts.append(f"the scale {scale!r} was not applied")
        if doubts:
            raise UnsupportedError(
                f"moekit has not been tested with transformers {transformers.__version__}, and "
                f"after loading, {doubts[0]}; install transformers {_versions.NEWEST_TESTED[0]}."
                f"{_versions.NEWEST_TESTED[1]}"
            )

    def _take_over(self, model: Any, name: str, deferred: _Deferred) -> None:
        path, _, attribute = name.rpartition(".")
        module, stored = model.get_submodule(path), deferred.stored
        given, dtype = self._request.options, getattr(module, attribute).dtype
        if dtype == deferred.stored_dtype:  # otherwise the model keeps this one in float32
            dtype = deferred.dtype
        if name in self._replaceable and isinstance(module, nn.Linear):
            options = Options(threads=given.get("threads"), isa=given.get("isa"))
            model.set_submodule(path, _dense.Linear(stored, module.bias, dtype, options))
        elif name in self._replaceable and stored.has_one_scale():
            embedding = _dense.Embedding(stored, module.padding_idx, dtype)
            model.set_submodule(path, embedding)
        else:
            setattr(module, attribute, nn.Parameter(stored.dequantize().to(dtype)))

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> None:
        if _versions.INSTALLED > _versions.NEWEST_TESTED:
            self._check_tensors_were_used(model)
        # By identity, since a tied weight has several names and is stored under one.
        by_tensor = {id(model.get_parameter(name)): each for name, each in self._deferred.items()}
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            if id(parameter) in by_tensor:
                self._take_over(model, name, by_tensor[id(parameter)])
        del self._catalog, self._deferred, self._model, self._targets
        self._finish(model)
