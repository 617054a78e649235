"""A peft adapter, beside the weights or by itself, which transformers applies as it loads."""

import json
import os
import warnings
from functools import partial
from typing import Any

from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
    find_adapter_config_file,
    is_peft_available,
)

from .._errors import UnsupportedError
from ._discovery import NUMBERED
from ._modules import Experts


def base_of(path: str, hub: dict[str, Any]) -> str | None:
    """The model that an adapter was trained on, or None if `path` holds no adapter."""
    keywords = {name: value for name, value in hub.items() if name != "trust_remote_code"}
    if (file := find_adapter_config_file(path, **keywords)) is None:
        return None
    if not is_peft_available():
        raise ImportError(f"{path} holds an adapter, which needs peft: run 'pip install peft'")
    with open(file, "rb") as text:
        base = json.load(text).get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise ValueError(f"{file} has no base_model_name_or_path")
    return base


def _load(model: Any, path: str, *, load_config: Any, **keywords: Any) -> Any:
    folder = os.path.join(path, load_config.download_kwargs.get("subfolder") or "")
    # In a local folder, transformers looks only for the form that it is told to prefer.
    if os.path.isdir(folder) and not os.path.exists(
        os.path.join(folder, ADAPTER_SAFE_WEIGHTS_NAME)
    ):
        keywords["use_safetensors"] = False
    report = type(model).load_adapter(model, path, load_config=load_config, **keywords)

    # Tensors without a parameter are dropped. Experts have several names, so whole layers count.
    experts = (name for name, module in model.named_modules() if isinstance(module, Experts))
    layers = tuple(match[0] for name in experts if (match := NUMBERED.match(name)))
    for key in sorted(report.unexpected_keys):
        if key.startswith(layers):
            raise UnsupportedError(
                f"the adapter has {key!r}, but moekit's packed experts are "
                "frozen: merge the adapter, or load the model with transformers and "
                'experts_implementation="moekit"'
            )
    return report


def intercept(model: Any) -> None:
    """The loader's last step is `model.load_adapter`, for which a quantiser has no hook."""
    model.load_adapter = partial(_load, model)


def finish(model: Any, folder: str) -> None:
    del model.load_adapter
    config = os.path.join(folder, ADAPTER_CONFIG_NAME)
    if os.path.exists(config) and not model._hf_peft_config_loaded:
        warnings.warn(f"{config}: the adapter is not applied, since peft is missing", stacklevel=3)
