"""Hooks into transformers' loader, to keep it from reading the weights that moekit reads."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._options import Options
from . import _adapters, _dense, _ngrams
from ._replacement import Replacement
from ._stored import SCALE_NAMES, Catalog, StoredMatrix, not_floats

_READ_HERE = {
    r"\.experts\.",
    r"\.ngram_embedding\.",
    rf"\.({'|'.join(SCALE_NAMES)}|input_scale|activation_scale)$",
}
# Vision towers only run large batches, which torch does well. GLM's indexer reads its `weight`.
_STAYS_IN_TORCH = re.compile(
    r"(^|\.)(visual|vision_model|vision_tower|audio_tower|weights_proj)(\.|$)"
)
_FLOATS = ("F32", "F16", "BF16")


@register_quantization_config("moekit")
class Request(QuantizationConfigMixin):
    def __init__(
        self, options: Options, packs_dense: bool, prefetch: bool, stored_as: dict[str, Any] | None
    ):
        self.quant_method = "moekit"
        self.options, self.packs_dense, self.stored_as = options, packs_dense, stored_as
        self.prefetch = prefetch

    def to_dict(self) -> dict[str, Any]:
        """For the loader's log, which cannot print every option."""
        return {"quant_method": self.quant_method}


@dataclass(frozen=True)
class _Deferred:
    stored: StoredMatrix
    dtype: torch.dtype  # what the loader would have cast it to


@register_quantizer("moekit")
class Quantizer(HfQuantizer):
    quantization_config: Request
    _is_loaded = False

    def __init__(self, request: Request, **keywords: Any) -> None:
        # Only for a pre-quantised model does the loader ask `get_new_dtype` about each tensor.
        super().__init__(request, **keywords | {"pre_quantized": True})
        self._deferred: dict[str, _Deferred] = {}

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **keywords: Any
    ) -> None:
        request = self.quantization_config
        self._replacement = Replacement(model, checkpoint_files, request.options)
        if request.prefetch:
            self._replacement.require_routers("prefetch")
        if request.options.get("resident_bonus") or request.options.get("skip_below"):
            self._replacement.require_routers("resident_bonus or skip_below")
        self._catalog = Catalog(checkpoint_files, request.stored_as)
        _ngrams.replace_tables(model, self._catalog)
        self._replaceable = {
            f"{name}.weight"
            for name, module in model.named_modules()
            if request.packs_dense
            and type(module) in (nn.Linear, nn.Embedding)
            and not _STAYS_IN_TORCH.search(name)
        }
        self._replacement.before_loading(request.packs_dense)
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *_READ_HERE}

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype) -> torch.dtype | None:
        """None leaves a tensor as an untouched view of its file, for `_take_over`."""
        if self._is_loaded:  # so this is an adapter's
            return dtype
        key, name = converter._original_source_patterns[0], converter._original_target_patterns[0]
        kind, is_renamed_only = param.get_dtype(), isinstance(converter, WeightRenaming)
        if kind in _FLOATS and self._replacement.will_pack(name):
            return None
        is_fp8 = kind == "F8_E4M3" and is_renamed_only and len(param.get_shape()) == 2
        if is_fp8 or (kind in _FLOATS and is_renamed_only and name in self._replaceable):
            self._deferred[name] = _Deferred(self._catalog.find(key, is_fp8), dtype)
            return None
        if dtype.is_floating_point and kind not in (*_FLOATS, "F64"):
            raise not_floats(key, kind)
        return dtype

    def _take_over(self, model: Any, name: str, deferred: _Deferred) -> None:
        path, _, attribute = name.rpartition(".")
        module, stored = model.get_submodule(path), deferred.stored
        given = self.quantization_config.options
        if name in self._replaceable and isinstance(module, nn.Linear):
            options = Options(threads=given.get("threads"), isa=given.get("isa"))
            model.set_submodule(path, _dense.Linear(stored, module.bias, deferred.dtype, options))
        elif name in self._replaceable and stored.has_one_scale():
            embedding = _dense.Embedding(stored, module.padding_idx, deferred.dtype)
            model.set_submodule(path, embedding)
        else:
            setattr(module, attribute, nn.Parameter(stored.dequantize().to(deferred.dtype)))

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> None:
        # By identity, since a tied weight has several names and is stored under one.
        by_tensor = {id(model.get_parameter(name)): each for name, each in self._deferred.items()}
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            if id(parameter) in by_tensor:
                self._take_over(model, name, by_tensor[id(parameter)])
        self._replacement.after_loading(self.quantization_config.prefetch)
        del self._catalog, self._deferred, self._replacement
        self._is_loaded = True
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                module.hf_quantizer = self  # so that no part saves itself without its experts
        model.is_quantized = False  # which would forbid float() and half()
        model.eval()
        del model.config.quantization_config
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
