"""Loads a GGUF file. transformers dequantises all but the routed experts, which stay packed."""

import os
import re
from typing import Any

import numpy as np
import torch
from transformers import GgufConfig
from transformers import modeling_gguf_pytorch_utils as legacy
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.quantizer_gguf import GgufHfQuantizer

from .. import _hub, _model
from .._errors import UnsupportedError
from ._quantizer import Request, TakesExperts

# Those whose other tensors and keys transformers reads rightly.
_ARCHITECTURES = ("qwen2moe", "qwen3moe", "qwen35moe", "minimax-m2")
_EXPERTS = re.compile(r"\.ffn_\w+_exps\.")
_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


def find(path: str, name: str | None, hub: dict[str, Any]) -> str:
    """The local file that a path or a model id names, by itself or with `gguf_file`."""
    path, name = _hub.split_file(path, name)
    if _hub.is_split(name or path):
        raise UnsupportedError(
            f"{name or path} is a part of a split GGUF, which transformers cannot read: join the "
            "parts with llama-gguf-split --merge"
        )
    subfolder = hub.get("subfolder") or ""
    if _hub.is_model_id(path):
        keywords = {key: hub[key] for key in _HUB_KEYWORDS if key in hub}
        path = str(_hub.download(path, subfolder, name, **keywords))
    return os.path.join(path, *filter(None, (subfolder, name)))


def sizes_of(file: str) -> dict[str, int]:
    """The config's keys for the experts' sizes, which transformers would leave at its defaults."""
    with _model.Model(file) as source:
        if source.family not in _ARCHITECTURES:
            raise UnsupportedError(
                f"{file} has the architecture {source.family!r}, and transformers can build the "
                f"rest of a model only for {', '.join(_ARCHITECTURES)}"
            )
        info = source.describe(source.moe_layers[0])
    if source.family == "minimax-m2":
        return {"intermediate_size": info.intermediate_size}
    shared = {"shared_expert_intermediate_size": info.shared_intermediate_size}
    return {"moe_intermediate_size": info.intermediate_size} | (
        shared if info.shared_intermediate_size else {}
    )


@register_quantization_config("moekit-gguf")
class GgufRequest(Request):
    method = "moekit-gguf"


@register_quantizer("moekit-gguf")
class Quantizer(TakesExperts, GgufHfQuantizer):
    header: Any

    def __init__(self, request: GgufRequest, **keywords: Any) -> None:
        # Beside a GGUF file, the loader accepts only a quantiser that has GGUF's own config.
        super().__init__(GgufConfig(dequantize=True), **keywords)
        self._request = request

    def read_header(self, file: str) -> None:
        super().read_header(file)
        if self.supported:
            others = (each for each in self.header.tensors if not _EXPERTS.search(each.name))
            self.header = self.header._replace(tensors=tuple(others))

    def get_state_dict(self, file: str, model: Any) -> Any:
        """transformers' older reader cannot leave tensors out, so its steps are taken here."""
        if self.supported:
            return super().get_state_dict(file, model)
        import gguf  # which transformers has asked for by now

        kind = legacy.TENSOR_PROCESSORS[model.moekit.family]
        processor, state = kind(config=model.config.to_dict()), {}
        names = legacy.get_gguf_hf_weights_map(model, processor)
        for tensor in gguf.GGUFReader(file).tensors:
            if tensor.name in names and not _EXPERTS.search(tensor.name):
                values = gguf.dequantize(tensor.data, tensor.tensor_type)
                values = processor.process(weights=values, name=tensor.name).weights
                state[names[tensor.name]] = torch.from_numpy(np.copy(values)).to(self.dtype)
        return state

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **keywords: Any
    ) -> None:
        self._take_experts(model, checkpoint_files)
        super()._process_model_before_weight_loading(model, **keywords)

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> None:
        model._weight_conversions = None  # they hold the file's map, and are only for saving
        self._finish(model)
        self.header = None
        self.mapping: list[Any] = []


def check_report(file: str, report: dict[str, Any]) -> None:
    """transformers would make up a tensor whose name it does not know."""
    if missing := sorted(report["missing_keys"]):
        raise UnsupportedError(f"transformers finds no tensor for {missing[0]} in {file}")
