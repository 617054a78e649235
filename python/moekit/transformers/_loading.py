"""`from_pretrained`."""

import copy
import os
import re
from typing import Any, Literal

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from .. import _options
from .._cache import to_bytes
from .._device_cache import DeviceCache
from .._errors import UnsupportedError
from .._structs import Quantize, value_of
from . import _adapters, _gguf, _placement
from ._quantizer import Request
from ._replacement import no_experts
from ._stored import check_method

Dense = Literal["moekit", "torch"]

_HUB_KEYWORDS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token", "trust_remote_code"),
)
_EXPERTS_KEY = re.compile(r"(expert|moe)\w*':")
_ROUTING_KEY = re.compile("per_tok|top_?k|n_group|scoring|routed_scal|hash")
# Each of these would load or run the experts in another way, with any value but those listed.
_ONLY: dict[str, tuple[object, ...]] = {
    "experts_implementation": (None, "moekit"),
    "use_safetensors": (None, True),
    "disable_mmap": (None, False),
    **dict.fromkeys(("quantization_config", "state_dict"), (None,)),
    **dict.fromkeys(("distributed_config", "tp_plan", "tp_size"), (None,)),
}


def _check_keywords(keywords: dict[str, Any]) -> None:
    for name, allowed in _ONLY.items():
        if keywords.pop(name, None) not in allowed:
            raise UnsupportedError(f"moekit cannot load a model with this value of {name}")


def _read_config(path: str, hub: dict[str, Any], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """The config with the caller's overrides, and the keywords that are left."""
    given = keywords.pop("config", None) or path
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), keywords
    stated, _ = PreTrainedConfig.get_config_dict(given, **hub)
    if not stated and (base := _adapters.base_of(given, hub)):
        given, hub = base, {name: value for name, value in hub.items() if name != "revision"}
        stated, _ = PreTrainedConfig.get_config_dict(given, **hub)
    if not stated:
        raise FileNotFoundError(f"{given} has no config.json")
    if stated.get("model_type") not in CONFIG_MAPPING and "auto_map" not in stated:
        raise UnsupportedError(f"transformers lacks the model type {stated.get('model_type')!r}")
    config, left = AutoConfig.from_pretrained(given, return_unused_kwargs=True, **hub, **keywords)
    return config, {name: value for name, value in keywords.items() if name in left}


def _check_routing(config: Any, path: str, hub: dict[str, Any]) -> None:
    """With a resident rule moekit routes, and it reads config.json itself."""
    stored = _read_config(path, hub, {})[0].get_text_config().to_dict()
    for name, value in config.get_text_config().to_dict().items():
        if _ROUTING_KEY.search(name) and value != stored.get(name):
            raise UnsupportedError(f"a resident rule cannot be combined with an override of {name}")


def from_pretrained(
    path: str | os.PathLike[str],
    quantize: Quantize = None,
    *,
    dtype: torch.dtype | str = torch.float32,
    dense: Dense = "moekit",
    prefetch: bool = False,
    device_map: Any = None,
    max_memory: dict[int | str, int | str] | None = None,
    auto_class: Any = AutoModelForCausalLM,
    **keywords: Any,
) -> Any:
    """Loads a checkpoint folder, a GGUF file, an adapter or a model id, with frozen experts.

    moekit reads the routed experts from the files, and torch never holds them. With
    `dense="moekit"` the other linear layers run in moekit too, in the format that they are stored
    in, and `dtype` is only that of the activations and the small parameters. With `prefetch`, a
    model that streams starts reading each layer's likely experts as the layer before ends.

    `device_map` and the model's `to` put all but the experts on torch's device. If moekit can drive
    that device, the experts get a `device_cache` there, unless `device` says otherwise. It takes
    what is free at the first call, less an eighth of the card for the KV cache. With several GPUs,
    it is on the first. A map cannot name the disk. The experts stay on the CPU in precisions that
    a device lacks, if transformers loaded them, and with a warning if moekit cannot open the card.

    Code that reads the `weight` of a packed linear layer turns it into a frozen parameter, and
    torch runs that layer from then on. `num_parameters()` and `get_memory_footprint()` count the
    packed weights. A config override that changes the experts' sizes or activation is refused.

    Keywords are `moekit.Options`, or else go to `auto_class.from_pretrained`. The model's `moekit`
    attribute is its `moekit.Model`, or None for a family whose files moekit cannot read: there
    transformers loads the experts, and moekit then packs them. Such a model cannot be pickled or
    streamed.
    """
    is_placed = "device" in keywords or keywords.get("cluster") is not None
    follows = not (is_placed or isinstance(keywords.get("device_cache"), DeviceCache))
    cache_size = (keywords.pop("device_cache", None) if follows else None) or "auto"
    to_bytes(cache_size)
    device_map = _placement.checked_map(device_map)
    options, keywords = _options.split({"quantize": quantize, **keywords})
    value_of(Dense, dense, "dense")
    _check_keywords(keywords)
    path = os.fspath(path)
    if os.path.isabs(path) and not os.path.exists(path):
        raise FileNotFoundError(f"{path}: No such file or directory")
    dtype = keywords.pop("torch_dtype", dtype)
    hub = {name: keywords.pop(name) for name in _HUB_KEYWORDS if name in keywords}
    gguf, sizes = keywords.pop("gguf_file", None), {}
    if gguf or path.endswith(".gguf"):
        gguf = _gguf.find(path, gguf, hub)
        sizes, (path, name) = _gguf.sizes_of(gguf), os.path.split(os.path.abspath(gguf))
        hub = {"gguf_file": name}
    elif os.path.isfile(path):
        raise UnsupportedError(f"{path} is a file, and transformers needs a safetensors folder")
    config, keywords = _read_config(path, hub, sizes | keywords)
    if not _EXPERTS_KEY.search(str(config.to_dict())):  # before a long download
        raise no_experts(config.model_type)
    if options.get("resident_bonus") or options.get("skip_below"):
        _check_routing(config, path, hub)

    # The loader would refuse moekit's request beside the checkpoint's own quantization_config.
    own = [
        vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())
    ]
    stored_as = own[0] or own[1]
    check_method(stored_as)
    if gguf:
        request: Request = _gguf.GgufRequest(options, False, prefetch, None)
    else:
        request = Request(options, dense == "moekit" and not device_map, prefetch, stored_as)
    wants_report = keywords.pop("output_loading_info", False)
    model, report = auto_class.from_pretrained(
        path,
        config=config,
        dtype=dtype,
        quantization_config=request,
        use_safetensors=True,
        output_loading_info=True,
        **hub,
        **keywords,
    )
    _adapters.finish(model, os.path.join(path, hub.get("subfolder") or ""))
    if gguf:
        _gguf.check_report(gguf, report)
    if device_map:
        _placement.place(model, device_map, max_memory)
    if follows:
        _placement.follow(model, cache_size)
    _placement.load_experts(model)
    return (model, report) if wants_report else model
